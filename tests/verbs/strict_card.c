/*
 * Makes the real libibverbs as unforgiving as real cards are, where soft-RoCE lets things pass.
 *
 * Preloaded, it stands in for dlvsym, by which the core finds the library's functions. Posting and
 * polling are inline calls through the context, whose table it rewrites. Each violation fails as
 * on a card, and is also appended to the file $STRICT_CARD_REPORT, since a test may expect an
 * error.
 *
 * $STRICT_CARD_FAULTS lists faults to add, which are named where `has_fault` is called. The
 * device $STRICT_CARD_WITHOUT_SRQ has no shared receive queues.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "transport/verbs/library.h"

enum {
    MAX_INLINE = 48,
    MAX_GATHER = 3,
    MAX_DEPTH = 256,
    MAX_COMPLETIONS = 400,
    MAX_MESSAGE = 64 << 10,
    /* The real queue is larger, so that an overrun is seen and not dropped. */
    REAL_COMPLETIONS = 2 * MAX_DEPTH + MAX_COMPLETIONS,
};

typedef struct completions {
    struct ibv_cq *real;
    struct ibv_wc waiting[MAX_COMPLETIONS];
    int count;
    int size;
    int promised; /* slots of the work queues that complete here */
    bool overrun;
    uint32_t late; /* the queue pair whose completions are held back, or 0 */
} completions;

typedef struct queue {
    uint64_t posted;
    uint64_t freed;
    struct slot {
        struct queue *queue;
        struct shared_queue *shared; /* in place of that, and NULL again once it is free */
        uint64_t number;
        uint64_t id;
    } slots[MAX_DEPTH];
} queue;

/* Its entries complete in any order, since each goes to whichever queue pair needs one. */
typedef struct shared_queue {
    struct ibv_srq_attr granted;
    struct ibv_cq *promised_to;
    uint64_t posted;
    uint64_t last_taken;
    struct slot slots[MAX_DEPTH];
} shared_queue;

typedef struct pair {
    struct ibv_qp_cap granted;
    queue sends;
    queue receives;
} pair;

static rt_verbs_library real;
static struct ibv_cq *last_polled;
static struct ibv_context_ops provider;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

__attribute__((format(printf, 1, 2))) static void report(const char *format, ...)
{
    char line[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    const char *path = getenv("STRICT_CARD_REPORT");
    int file = path ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC) : dup(STDERR_FILENO);
    /* With no descriptor left for the report, standard error has to do. */
    dprintf(file < 0 ? STDERR_FILENO : file, "%s\n", line);
    close(file);
}

#define VIOLATION(code, ...) (report("violation: " __VA_ARGS__), errno = (code))

static bool has_fault(const char *name)
{
    const char *faults = getenv("STRICT_CARD_FAULTS");
    return faults && strstr(faults, name);
}

/* ---- Completions. The core uses neither kind of user context, so they hold our state. ---- */

static void drain(completions *queue)
{
    struct ibv_wc done;
    while (!queue->overrun && provider.poll_cq(queue->real, 1, &done) == 1) {
        queue->overrun = queue->count == queue->size;
        if (queue->overrun)
            VIOLATION(EOVERFLOW, "a completion queue of %d overran", queue->size);
        else
            queue->waiting[queue->count++] = done;
    }
}

static void free_shared(struct slot *slot)
{
    if (slot->shared && slot->number > slot->shared->last_taken)
        slot->shared->last_taken = slot->number;
    slot->shared = NULL;
}

static struct ibv_wc hand_over(struct ibv_wc done)
{
    struct slot *slot = (struct slot *)(uintptr_t)done.wr_id;
    free_shared(slot);
    /* Only now are the unsignalled slots before this one free. */
    if (slot->queue)
        slot->queue->freed = slot->number + 1;
    done.wr_id = slot->id;
    if (done.status != IBV_WC_SUCCESS) {
        done.opcode = done.opcode & IBV_WC_RECV ? IBV_WC_SEND : IBV_WC_RECV;
        done.byte_len = done.imm_data = done.wc_flags = ~0u;
    }
    return done;
}

static int strict_poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *out)
{
    completions *queue = cq->cq_context;
    pthread_mutex_lock(&lock);
    last_polled = cq;
    drain(queue);
    int count = 0, kept = 0;
    for (int index = 0; index < queue->count; index++) {
        if (count < room && queue->waiting[index].qp_num != queue->late)
            out[count++] = hand_over(queue->waiting[index]);
        else
            queue->waiting[kept++] = queue->waiting[index];
    }
    queue->count = kept;
    count = queue->overrun ? -1 : count;
    pthread_mutex_unlock(&lock);
    return count;
}

/* As on mlx5, the entries of a shared receive queue are free again, and their ids are lost. */
static void purge(completions *queue, uint32_t pair_number)
{
    drain(queue);
    int kept = 0;
    for (int index = 0; index < queue->count; index++) {
        if (queue->waiting[index].qp_num != pair_number)
            queue->waiting[kept++] = queue->waiting[index];
        else if (!has_fault("lost_receives"))
            free_shared((struct slot *)(uintptr_t)queue->waiting[index].wr_id);
    }
    queue->count = kept;
    queue->late = 0;
}

static struct ibv_cq *strict_create_cq(struct ibv_context *context, int size, void *user,
                                       struct ibv_comp_channel *channel, int vector)
{
    if (user)
        abort();
    if (size > MAX_COMPLETIONS) {
        VIOLATION(EINVAL, "a completion queue of %d is over max_cqe", size);
        return NULL;
    }
    completions *queue = calloc(1, sizeof *queue);
    queue->size = size;
    struct ibv_cq *cq = real.create_cq(context, REAL_COMPLETIONS, queue, channel, vector);
    if (!(queue->real = cq))
        free(queue);
    else
        cq->cqe = size;
    return cq;
}

static int strict_resize_cq(struct ibv_cq *cq, int size)
{
    completions *queue = cq->cq_context;
    if (has_fault("no_resize"))
        return EOPNOTSUPP;
    if (size > MAX_COMPLETIONS)
        return VIOLATION(EINVAL, "a completion queue of %d is over max_cqe", size);
    pthread_mutex_lock(&lock);
    /* What has overrun already is not saved by this. */
    drain(queue);
    cq->cqe = queue->size = size;
    pthread_mutex_unlock(&lock);
    return 0;
}

static int strict_destroy_cq(struct ibv_cq *cq)
{
    completions *queue = cq->cq_context;
    int code = real.destroy_cq(cq);
    if (!code)
        free(queue);
    return code;
}

/* ---- Posting ---- */

static int take_slot(queue *queue, uint32_t depth, const char *name, uint64_t *id)
{
    if (queue->posted - queue->freed >= depth)
        return VIOLATION(ENOMEM, "the %s queue of %u is full", name, depth);
    struct slot *slot = &queue->slots[queue->posted % MAX_DEPTH];
    *slot = (struct slot){queue, NULL, queue->posted, *id};
    *id = (uintptr_t)slot;
    return 0;
}

static int post_one_send(struct ibv_qp *qp, struct ibv_send_wr request)
{
    pair *pair = qp->qp_context;
    if (request.num_sge > (int)pair->granted.max_send_sge)
        return VIOLATION(EINVAL, "a send has %d gather entries", request.num_sge);
    unsigned long length = 0;
    for (int index = 0; index < request.num_sge; index++)
        length += request.sg_list[index].length ? request.sg_list[index].length : 1ul << 31;
    if (length > MAX_MESSAGE)
        return VIOLATION(EINVAL, "a message of %lu bytes is over max_msg_sz", length);
    if (request.send_flags & IBV_SEND_INLINE && length > pair->granted.max_inline_data)
        return VIOLATION(ENOMEM, "%lu bytes are too many to inline", length);
    struct ibv_send_wr *refused;
    request.next = NULL;
    int code = take_slot(&pair->sends, pair->granted.max_send_wr, "send", &request.wr_id);
    if (!code && !(code = provider.post_send(qp, &request, &refused)))
        pair->sends.posted++;
    return code;
}

static int post_one_receive(struct ibv_qp *qp, struct ibv_recv_wr request)
{
    pair *pair = qp->qp_context;
    if (qp->srq)
        return VIOLATION(EINVAL, "a queue pair with a shared receive queue has none of its own");
    if (request.num_sge > (int)pair->granted.max_recv_sge)
        return VIOLATION(EINVAL, "a receive has %d scatter entries", request.num_sge);
    struct ibv_recv_wr *refused;
    request.next = NULL;
    int code = take_slot(&pair->receives, pair->granted.max_recv_wr, "receive", &request.wr_id);
    if (!code && !(code = provider.post_recv(qp, &request, &refused)))
        pair->receives.posted++;
    return code;
}

static int strict_post_send(struct ibv_qp *qp, struct ibv_send_wr *next, struct ibv_send_wr **bad)
{
    int code = has_fault("no_send") ? EIO : 0;
    pthread_mutex_lock(&lock);
    while (!code && next && !(code = post_one_send(qp, *next)))
        next = next->next;
    pthread_mutex_unlock(&lock);
    *bad = next;
    return code;
}

static int strict_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *next, struct ibv_recv_wr **bad)
{
    int code = 0;
    pthread_mutex_lock(&lock);
    while (next && !(code = post_one_receive(qp, *next)))
        next = next->next;
    pthread_mutex_unlock(&lock);
    *bad = next;
    return code;
}

/* ---- Shared receive queues ---- */

static bool has_shared_queues(const struct ibv_context *context)
{
    const char *without = getenv("STRICT_CARD_WITHOUT_SRQ");
    return !has_fault("no_srq") && !(without && strcmp(without, context->device->name) == 0);
}

static struct ibv_srq *strict_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *request)
{
    if (request->srq_context)
        abort();
    if (!has_shared_queues(domain->context)) {
        VIOLATION(EOPNOTSUPP, "the card has no shared receive queues");
        return NULL;
    }
    if (request->attr.max_wr > MAX_DEPTH || request->attr.max_sge > MAX_GATHER) {
        VIOLATION(EINVAL, "a shared receive queue is over max_srq_wr or max_srq_sge");
        return NULL;
    }
    shared_queue *queue = calloc(1, sizeof *queue);
    queue->granted = request->attr;
    struct ibv_srq *srq =
        real.create_srq(domain, &(struct ibv_srq_init_attr){queue, request->attr});
    if (!srq)
        free(queue);
    return srq;
}

static int strict_destroy_srq(struct ibv_srq *srq)
{
    shared_queue *queue = srq->srq_context;
    int code = real.destroy_srq(srq);
    if (!code)
        free(queue);
    return code;
}

static int post_one_shared(struct ibv_srq *srq, struct ibv_recv_wr request)
{
    shared_queue *queue = srq->srq_context;
    if (request.num_sge > (int)queue->granted.max_sge)
        return VIOLATION(EINVAL, "a receive has %d scatter entries", request.num_sge);
    struct slot *unused = NULL;
    for (struct slot *slot = queue->slots; slot < queue->slots + queue->granted.max_wr; slot++) {
        bool same = slot->shared && slot->id == request.wr_id;
        /* One that the card has passed may have gone with a queue pair, inside a message. */
        if (same && slot->number > queue->last_taken)
            return VIOLATION(EINVAL, "a shared receive is posted twice");
        /* As on mlx5, where only a completion gives an entry back to the driver. */
        if (same && has_fault("lost_receives"))
            slot->id = 0;
        else if (same || (!slot->shared && !unused))
            unused = slot;
    }
    if (!unused && has_fault("lost_receives"))
        return ENOMEM;
    if (!unused)
        return VIOLATION(ENOMEM, "the shared receive queue of %u is full", queue->granted.max_wr);
    *unused = (struct slot){NULL, queue, ++queue->posted, request.wr_id};
    struct ibv_recv_wr *refused;
    request.wr_id = (uintptr_t)unused;
    request.next = NULL;
    return provider.post_srq_recv(srq, &request, &refused);
}

static int strict_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *next,
                                struct ibv_recv_wr **bad)
{
    int code = 0;
    pthread_mutex_lock(&lock);
    while (next && !(code = post_one_shared(srq, *next)))
        next = next->next;
    pthread_mutex_unlock(&lock);
    *bad = next;
    return code;
}

/* ---- Queue pairs ---- */

static void promise(struct ibv_cq *cq, int slots)
{
    completions *queue = cq->cq_context;
    queue->promised += slots;
    /* A card would allow this, and overrun on the day that a failure flushes every slot. */
    if (slots > 0 && queue->promised > queue->size)
        report("violation: a completion queue of %d serves %d slots", queue->size, queue->promised);
}

static bool is_granted(const struct ibv_qp_cap *wanted)
{
    if (wanted->max_send_wr > MAX_DEPTH || wanted->max_recv_wr > MAX_DEPTH)
        return !VIOLATION(EINVAL, "a queue pair is deeper than max_qp_wr");
    if (wanted->max_send_sge > MAX_GATHER || wanted->max_recv_sge > MAX_GATHER)
        return !VIOLATION(EINVAL, "a queue pair has more gather entries than max_sge");
    /* No violation: trying is the only way to learn this limit. */
    errno = EINVAL;
    return wanted->max_inline_data <= MAX_INLINE;
}

static struct ibv_qp *strict_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *request)
{
    if (request->qp_context)
        abort();
    if (!is_granted(&request->cap))
        return NULL;
    pair *pair = calloc(1, sizeof *pair);
    pair->granted = request->cap;
    if (request->srq)
        pair->granted.max_recv_wr = 0;
    /* The driver rounds the limits up in its copy, and the caller gets what it asked for. */
    struct ibv_qp_init_attr copy = *request;
    copy.qp_context = pair;
    struct ibv_qp *qp = real.create_qp(domain, &copy);
    if (!qp) {
        free(pair);
        return NULL;
    }
    pthread_mutex_lock(&lock);
    promise(qp->send_cq, (int)pair->granted.max_send_wr);
    promise(qp->recv_cq, (int)pair->granted.max_recv_wr);
    shared_queue *shared = qp->srq ? qp->srq->srq_context : NULL;
    if (shared && shared->promised_to != qp->recv_cq)
        promise(shared->promised_to = qp->recv_cq, (int)shared->granted.max_wr);
    pthread_mutex_unlock(&lock);
    return qp;
}

static int strict_destroy_qp(struct ibv_qp *qp)
{
    if (has_fault("no_destroy") || has_fault("unplugged"))
        return has_fault("unplugged") ? EIO : EBUSY;
    pair *pair = qp->qp_context;
    struct ibv_cq *sends = qp->send_cq;
    struct ibv_cq *receives = qp->recv_cq;
    uint32_t number = qp->qp_num;
    pthread_mutex_lock(&lock);
    int code = real.destroy_qp(qp);
    if (!code) {
        purge(sends->cq_context, number);
        purge(receives->cq_context, number);
        promise(sends, -(int)pair->granted.max_send_wr);
        promise(receives, -(int)pair->granted.max_recv_wr);
        free(pair);
    }
    pthread_mutex_unlock(&lock);
    return code;
}

static int strict_query_port(struct ibv_context *context, uint8_t port,
                             struct _compat_ibv_port_attr *attributes)
{
    int code = real.query_port(context, port, attributes);
    ((struct ibv_port_attr *)attributes)->max_msg_sz = MAX_MESSAGE;
    if (has_fault("port_down"))
        ((struct ibv_port_attr *)attributes)->state = IBV_PORT_DOWN;
    return code;
}

static int strict_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *change, int mask)
{
    struct ibv_port_attr port = {0};
    if (change->qp_state == IBV_QPS_RESET && (has_fault("no_reset") || has_fault("unplugged")))
        return has_fault("unplugged") ? EIO : ETIMEDOUT;
    /* Completions that are still on their way when the queue pair is destroyed. */
    if (change->qp_state == IBV_QPS_ERR && has_fault("late_flush"))
        ((completions *)qp->recv_cq->cq_context)->late = qp->qp_num;
    if (mask & IBV_QP_PATH_MTU) {
        strict_query_port(qp->context, change->ah_attr.port_num, (void *)&port);
        if (change->path_mtu > port.active_mtu)
            return VIOLATION(EINVAL, "the path's MTU is over the port's");
    }
    int code = real.modify_qp(qp, change, mask);
    if (!code && change->qp_state == IBV_QPS_RESET)
        report("reset: queue pair %u", qp->qp_num);
    if (mask & IBV_QP_AV)
        report("route: %s GID %d, service level %d, traffic class %d", qp->context->device->name,
               change->ah_attr.grh.sgid_index, change->ah_attr.sl,
               change->ah_attr.grh.traffic_class);
    if (mask & IBV_QP_TIMEOUT)
        report("sending: depth %u, time-out %d, %d retries",
               ((pair *)qp->qp_context)->granted.max_send_wr, change->timeout, change->retry_cnt);
    if (!code && mask & IBV_QP_PATH_MTU)
        report("connected: port MTU %d, path MTU %d", 128 << port.active_mtu,
               128 << change->path_mtu);
    return code;
}

/* ---- Devices ---- */

/* The last completion queue to have been polled breaks, in silence but for the event. */
static int strict_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    static bool told;
    if (told || !has_fault("cq_error"))
        return real.get_async_event(context, event);
    told = true;
    *event = (struct ibv_async_event){.element.cq = last_polled, .event_type = IBV_EVENT_CQ_ERR};
    return 0;
}

static void strict_ack_async_event(struct ibv_async_event *event)
{
    if (event->event_type != IBV_EVENT_CQ_ERR || !has_fault("cq_error"))
        real.ack_async_event(event);
}

static int strict_query_device(struct ibv_context *context, struct ibv_device_attr *limits)
{
    int code = real.query_device(context, limits);
    limits->max_qp_wr = MAX_DEPTH;
    limits->max_cqe = MAX_COMPLETIONS;
    limits->max_sge = limits->max_srq_sge = MAX_GATHER;
    limits->max_srq_wr = MAX_DEPTH;
    if (!has_shared_queues(context))
        limits->max_srq = limits->max_srq_wr = limits->max_srq_sge = 0;
    return code;
}

static struct ibv_context *strict_open_device(struct ibv_device *device)
{
    struct ibv_context *context = real.open_device(device);
    if (!context)
        return NULL;
    pthread_mutex_lock(&lock);
    /* Every device of the guest has the same provider. */
    if (!provider.poll_cq)
        provider = context->ops;
    pthread_mutex_unlock(&lock);
    context->ops.poll_cq = strict_poll_cq;
    context->ops.post_send = strict_post_send;
    context->ops.post_recv = strict_post_recv;
    context->ops.post_srq_recv = strict_post_srq_recv;
    return context;
}

/* ---- A kernel without copy-on-fork ---- */

static enum ibv_fork_status fork_status = IBV_FORK_DISABLED;

static enum ibv_fork_status strict_is_fork_initialized(void)
{
    return has_fault("old_kernel") ? fork_status : real.is_fork_initialized();
}

static int strict_fork_init(void)
{
    if (has_fault("no_fork_init"))
        return EINVAL;
    fork_status = IBV_FORK_ENABLED;
    return has_fault("old_kernel") ? 0 : real.fork_init();
}

static struct ibv_mr *strict_reg_mr(struct ibv_pd *domain, void *data, size_t size,
                                    uint64_t address, unsigned access)
{
    size_t before = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    if (has_fault("old_kernel") && fork_status == IBV_FORK_ENABLED)
        madvise((char *)data - before, before + size, MADV_DONTFORK);
    return real.reg_mr(domain, data, size, address, access);
}

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void release_lock(void)
{
    pthread_mutex_unlock(&lock);
}

/* Registered before the core's handlers, so that this lock is taken after the core's. */
__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(take_lock, release_lock, release_lock);
}

void *dlvsym(void *restrict library, const char *restrict symbol, const char *restrict version)
{
    __typeof__(dlvsym) *find = (__typeof__(dlvsym) *)dlsym(RTLD_NEXT, "dlvsym");
    void *function = find(library, symbol, version);
#define WRAP(name) WRAP_SYMBOL(name, "ibv_" #name)
#define WRAP_SYMBOL(name, text)                                                                    \
    if (function && strcmp(symbol, text) == 0) {                                                   \
        real.name = (__typeof__(real.name))function;                                               \
        return (void *)strict_##name;                                                              \
    }
    WRAP(open_device)
    WRAP(query_device)
    WRAP(get_async_event)
    WRAP(ack_async_event)
    WRAP(query_port)
    WRAP(create_cq)
    WRAP(resize_cq)
    WRAP(destroy_cq)
    WRAP(create_srq)
    WRAP(destroy_srq)
    WRAP(create_qp)
    WRAP(modify_qp)
    WRAP(destroy_qp)
    WRAP(is_fork_initialized)
    WRAP(fork_init)
    WRAP_SYMBOL(reg_mr, "ibv_reg_mr_iova2")
    return function;
}
