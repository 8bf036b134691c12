/* Endpoints and completion queues. Their user is a worker, which calls them under its lock. */
#include <netinet/in.h>

#include "strict.h"
#include "transport/ofi/callers.h"

enum {
    SCRIBBLE = 0xa5,
    BOUNCES = 64,
};

/* One of the user's operations, from posting until its completion has been read. */
typedef struct operation {
    rt_list of_endpoint;
    rt_list waiting; /* as a posted receive, or as a write that is held back */
    uint64_t kind;
    void *context;
    region *region;
    struct iovec bytes;
    fi_addr_t peer;
    struct fi_rma_iov target;
    uint64_t data, flags;
} operation;

typedef struct queue {
    struct fid_cq facade;
    size_t size;
    struct endpoint *endpoint;
} queue;

typedef struct endpoint {
    struct fid_ep facade;
    domain *domain;
    queue *queue;
    vector *vector;
    struct fid_ep *real;
    struct fid_cq *real_cq;
    bool shared_memory, writes_use_receives;
    unsigned seed;
    rt_list operations, receives, held;
    size_t operation_count, receive_count;
    /* What the real queue has given, and the user has not read. */
    struct fi_cq_data_entry done[4 * QUEUE];
    size_t done_count;
    char bounces[BOUNCES][MTU];
} endpoint;

/* That of the last endpoint closed, until another takes it. */
static _Atomic in_port_t last_port;

static bool by_chance(endpoint *self, int one_in)
{
    return rand_r(&self->seed) % one_in == 0;
}

/* ---- Posting ---- */

/* No more can be allowed than the completion queue could hold, if all completed at once. */
static void check_overrun(const endpoint *self)
{
    size_t entries = self->operation_count;
    for (size_t index = 0; index < self->done_count && !self->writes_use_receives; index++)
        entries += (self->done[index].flags & FI_REMOTE_WRITE) != 0;
    if (entries > self->queue->size)
        violation("a completion queue of %zu can overrun", self->queue->size);
}

static operation *begin(endpoint *self, uint64_t kind, struct iovec bytes, void *descriptor,
                        void *context)
{
    if (!context)
        violation("an operation has no context");
    RT_EACH (node, &self->operations) {
        if (RT_OWNER(node, operation, of_endpoint)->context == context)
            violation("a context is in use twice");
    }
    operation *op = malloc(sizeof *op);
    *op = (operation){.kind = kind, .context = context, .bytes = bytes};
    op->region = use_region(self->domain, descriptor, bytes.iov_base, bytes.iov_len, kind);
    memset(context, SCRIBBLE, sizeof(struct fi_context2));
    rt_list_init(&op->waiting);
    rt_list_append(&self->operations, &op->of_endpoint);
    self->operation_count++;
    check_overrun(self);
    return op;
}

static void *end(endpoint *self, operation *op)
{
    unsigned char *context = op->context;
    for (size_t index = 0; index < sizeof(struct fi_context2); index++) {
        if (context[index] != SCRIBBLE)
            violation("a context was changed before its completion");
    }
    op->region->users--;
    self->operation_count--;
    self->receive_count -= op->kind == FI_RECV;
    rt_list_remove(&op->of_endpoint);
    rt_list_remove(&op->waiting);
    free(op);
    return context;
}

static size_t under_way(const endpoint *self)
{
    return self->operation_count - self->receive_count;
}

/* An idle card takes what it is given, and sends it at once. */
static bool is_busy(endpoint *self)
{
    return under_way(self) >= QUEUE || (under_way(self) > 2 && by_chance(self, 16));
}

static ssize_t post_receive(struct fid_ep *facade, void *data, size_t size, void *descriptor,
                            fi_addr_t source, void *context)
{
    endpoint *self = (endpoint *)facade;
    (void)source;
    if (self->receive_count == QUEUE)
        return -FI_EAGAIN;
    operation *op = begin(self, FI_RECV, (struct iovec){data, size}, descriptor, context);
    rt_list_append(&self->receives, &op->waiting);
    self->receive_count++;
    return 0;
}

static ssize_t post_send(struct fid_ep *facade, const void *data, size_t size, void *descriptor,
                         fi_addr_t peer, void *context)
{
    endpoint *self = (endpoint *)facade;
    if (size > MTU)
        violation("a send of %zu bytes is over the MTU", size);
    if (is_busy(self))
        return -FI_EAGAIN;
    operation *op = begin(self, FI_SEND, (struct iovec){(void *)data, size}, descriptor, context);
    ssize_t code = has("blocked") ? 0 : LOCKED(fi_send(self->real, data, size, NULL, peer, op));
    if (code)
        end(self, op);
    return code;
}

static ssize_t write_now(endpoint *self, operation *op)
{
    struct fi_msg_rma write = {&op->bytes, NULL, 1, op->peer, &op->target, 1, op, op->data};
    return LOCKED(fi_writemsg(self->real, &write, op->flags));
}

static ssize_t post_write(struct fid_ep *facade, const struct fi_msg_rma *write, uint64_t flags)
{
    endpoint *self = (endpoint *)facade;
    if (has("no-write"))
        violation("the card cannot write");
    if (write->data >> 32)
        violation("remote data has over 32 bits");
    if (flags & FI_FENCE || write->iov_count != 1 || write->rma_iov_count != 1)
        violation("a write has a fence, or several pieces");
    if (!(flags & FI_DELIVERY_COMPLETE))
        violation("a write would complete before it is visible");
    if (is_busy(self))
        return -FI_EAGAIN;
    operation *op =
        begin(self, FI_WRITE, *write->msg_iov, write->desc ? *write->desc : NULL, write->context);
    op->peer = write->addr;
    op->target = *write->rma_iov;
    op->target.addr -= op->target.key & ((1ULL << ADDRESS_BITS) - 1);
    op->data = write->data;
    op->flags = flags;
    if (under_way(self) > 2 && by_chance(self, 2)) {
        rt_list_prepend(&self->held, &op->waiting);
        return 0;
    }
    ssize_t code = write_now(self, op);
    if (code)
        end(self, op);
    return code;
}

/* ---- Completing ---- */

static void release_a_write(endpoint *self)
{
    operation *op = RT_FIRST(&self->held, operation, waiting);
    /* One that the real provider refuses for good never completes, as on a dead path. */
    if (op && write_now(self, op) != -FI_EAGAIN)
        rt_list_remove(&op->waiting);
}

static operation *take_receive(endpoint *self)
{
    if (rt_list_empty(&self->receives))
        violation("a message finds no receive posted");
    return RT_OWNER(self->receives.next, operation, waiting);
}

static struct fi_cq_data_entry translate(endpoint *self, struct fi_cq_data_entry done)
{
    if (done.flags & FI_REMOTE_WRITE) {
        if (!self->vector->count)
            violation("a write comes from an address that was not inserted");
        done.op_context = self->writes_use_receives ? end(self, take_receive(self)) : NULL;
    } else if (done.flags & FI_RECV) {
        operation *receive = take_receive(self);
        if (done.len > receive->bytes.iov_len)
            violation("a message is longer than its receive");
        memcpy(receive->bytes.iov_base, done.op_context, done.len);
        LOCKED(fi_recv(self->real, done.op_context, MTU, NULL, FI_ADDR_UNSPEC, done.op_context));
        done.op_context = end(self, receive);
    } else {
        done.op_context = end(self, done.op_context);
    }
    return done;
}

static ssize_t read_queue(struct fid_cq *facade, void *entries, size_t capacity)
{
    endpoint *self = ((queue *)facade)->endpoint;
    release_a_write(self);
    ssize_t got = 1;
    while (got > 0 && self->done_count < sizeof self->done / sizeof *self->done) {
        got = LOCKED(fi_cq_read(self->real_cq, self->done + self->done_count, 1));
        self->done_count += got > 0;
    }
    check_overrun(self);
    size_t count = 0;
    for (; count < capacity && self->done_count; count++) {
        struct fi_cq_data_entry *any = &self->done[rand_r(&self->seed) % self->done_count];
        ((struct fi_cq_data_entry *)entries)[count] = translate(self, *any);
        *any = self->done[--self->done_count];
    }
    return count ? (ssize_t)count : got;
}

static ssize_t read_error(struct fid_cq *facade, struct fi_cq_err_entry *entry, uint64_t flags)
{
    endpoint *self = ((queue *)facade)->endpoint;
    ssize_t count = fi_cq_readerr(self->real_cq, entry, flags);
    void *context = NULL;
    RT_EACH (node, &self->operations) {
        if (count == 1 && RT_OWNER(node, operation, of_endpoint) == entry->op_context)
            context = end(self, entry->op_context);
    }
    entry->op_context = context;
    entry->prov_errno = 0;
    return count;
}

static int close_queue(struct fid *fid)
{
    if (((queue *)fid)->endpoint)
        return -FI_EBUSY;
    free(fid);
    return 0;
}

int open_queue(struct fid_domain *owner, struct fi_cq_attr *attributes, struct fid_cq **made,
               void *context)
{
    static struct fi_ops closing = {.size = sizeof closing, .close = close_queue};
    static struct fi_ops_cq operations = {
        .size = sizeof operations, .read = read_queue, .readerr = read_error};
    (void)owner;
    if (attributes->wait_obj != FI_WAIT_NONE || attributes->format != FI_CQ_FORMAT_DATA)
        return -FI_ENOSYS;
    queue *self = malloc(sizeof *self);
    *self = (queue){{{FI_CLASS_CQ, context, &closing}, &operations}, attributes->size, NULL};
    *made = &self->facade;
    return 0;
}

/* ---- Endpoints ---- */

static int get_name(fid_t fid, void *name, size_t *length)
{
    return fi_getname(&((endpoint *)fid)->real->fid, name, length);
}

static int get_option(fid_t fid, int level, int name, void *value, size_t *length)
{
    (void)fid, (void)level;
    if (name == RT_FI_OPT_EFA_EMULATED_WRITE && *length == sizeof(bool))
        *(bool *)value = has("no-write");
    else if (name == RT_FI_OPT_MAX_MSG_SIZE && *length == sizeof(size_t))
        *(size_t *)value = MTU;
    else
        return -FI_ENOPROTOOPT;
    return 0;
}

static int set_option(fid_t fid, int level, int name, const void *value, size_t length)
{
    (void)level;
    if (name != RT_FI_OPT_SHARED_MEMORY_PERMITTED || length != sizeof(bool))
        return -FI_ENOPROTOOPT;
    ((endpoint *)fid)->shared_memory = *(const bool *)value;
    return 0;
}

static int bind_to(struct fid *fid, struct fid *other, uint64_t flags)
{
    endpoint *self = (endpoint *)fid;
    (void)flags;
    if (other->fclass == FI_CLASS_AV)
        self->vector = (vector *)other;
    else
        (self->queue = (queue *)other)->endpoint = self;
    return 0;
}

static int enable_at(endpoint *self, in_port_t port)
{
    struct fi_info *info = copy_real_info();
    ((struct sockaddr_in *)info->src_addr)->sin_port = port;
    self->real = NULL;
    int code = fi_endpoint(self->domain->real, info, &self->real, NULL)
                   ?: fi_ep_bind(self->real, &self->vector->real->fid, 0)
                   ?: fi_ep_bind(self->real, &self->real_cq->fid, FI_TRANSMIT | FI_RECV)
                   ?: fi_enable(self->real);
    if (code && self->real)
        fi_close(&self->real->fid);
    free_real_info(info);
    return code;
}

static int enable(struct fid *fid, int command, void *argument)
{
    endpoint *self = (endpoint *)fid;
    (void)argument;
    if (command != FI_ENABLE)
        return -FI_ENOSYS;
    if (self->shared_memory)
        violation("an endpoint would use shared memory");
    struct fi_cq_attr attributes = {.size = 4 * QUEUE, .format = FI_CQ_FORMAT_DATA};
    int code = fi_cq_open(self->domain->real, &attributes, &self->real_cq, NULL);
    in_port_t port = __atomic_exchange_n(&last_port, 0, __ATOMIC_SEQ_CST);
    if (!code && LOCKED(enable_at(self, port)))
        code = LOCKED(enable_at(self, 0));
    for (int index = 0; index < BOUNCES && !code; index++)
        code = (int)LOCKED(fi_recv(self->real, self->bounces[index], MTU, NULL, FI_ADDR_UNSPEC,
                                   self->bounces[index]));
    if (code)
        violation("the real provider has no endpoint to give: %d", code);
    return 0;
}

static int close_endpoint(struct fid *fid)
{
    endpoint *self = (endpoint *)fid;
    struct sockaddr_in name;
    if (self->real) {
        get_name(fid, &name, &(size_t){sizeof name});
        pthread_mutex_lock(&regions_lock);
        rt_ofi_drop_callers(self->real, self->real_cq);
        fi_close(&self->real->fid);
        pthread_mutex_unlock(&regions_lock);
        fi_close(&self->real_cq->fid);
        last_port = name.sin_port;
    }
    RT_EACH (node, &self->operations)
        end(self, RT_OWNER(node, operation, of_endpoint));
    if (self->queue)
        self->queue->endpoint = NULL;
    free(self);
    return 0;
}

int open_endpoint(struct fid_domain *owner, struct fi_info *info, struct fid_ep **made,
                  void *context)
{
    static struct fi_ops base = {
        .size = sizeof base, .close = close_endpoint, .bind = bind_to, .control = enable};
    static struct fi_ops_ep options = {
        .size = sizeof options, .getopt = get_option, .setopt = set_option};
    static struct fi_ops_cm naming = {.size = sizeof naming, .getname = get_name};
    static struct fi_ops_msg messages = {
        .size = sizeof messages, .recv = post_receive, .send = post_send};
    static struct fi_ops_rma writes = {.size = sizeof writes, .writemsg = post_write};
    static _Atomic unsigned seeds;
    endpoint *self = calloc(1, sizeof *self);
    self->facade = (struct fid_ep){.fid = {FI_CLASS_EP, context, &base},
                                   .ops = &options,
                                   .cm = &naming,
                                   .msg = &messages,
                                   .rma = &writes};
    self->domain = (domain *)owner;
    self->shared_memory = self->domain->shared_memory;
    self->writes_use_receives = info->mode & FI_RX_CQ_DATA;
    self->seed = ++seeds;
    rt_list_init(&self->operations);
    rt_list_init(&self->receives);
    rt_list_init(&self->held);
    *made = &self->facade;
    return 0;
}
