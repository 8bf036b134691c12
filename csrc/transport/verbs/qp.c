/* Makes, connects and destroys a queue pair. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/error.h"
#include "transport/verbs/verbs.h"

enum {
    MAX_WRITE = 1 << 20,
    MEMLOCK_SHARE = 16,
    WANTED_INLINE = 224,
    HOP_LIMIT = 255,
    RNR_DELAY = 12,  /* 0.64 ms */
    RNR_FOREVER = 7, /* a frozen peer is for the heartbeat to judge */
    NUMBER_MASK = 0xffffff,
    FENCE_ATTEMPTS = 100,
    FENCE_PAUSE_US = 50000,
};

static size_t slots_size(const rt_qp *qp)
{
    return 2 * (size_t)qp->depth * RT_VERBS_SLOT;
}

/* Destroying or resetting it, unlike the error state, waits until the card has let go. */
static int stop_queue_pair(rt_qp *qp)
{
    int code = rt_ibv.destroy_qp(qp->handle);
    /* EIO means that the kernel has removed the device, and its queue pairs with it. */
    if (code == 0 || code == EIO) {
        qp->handle = NULL;
        return 0;
    }
    struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
    return rt_ibv.modify_qp(qp->handle, &reset, IBV_QP_STATE);
}

static void qp_fence(rt_link *link)
{
    rt_qp *qp = rt_qp_of(link);
    int code;
    for (int attempt = 1; qp->handle && (code = stop_queue_pair(qp)); attempt++) {
        /* The card could write to memory that has been reused. Only exit still stops it. */
        if (attempt == FENCE_ATTEMPTS) {
            fprintf(stderr,
                    "rdma_transport: %s can neither destroy nor reset a queue pair (%s), and may "
                    "still write to this process's memory; aborting\n",
                    qp->device->name, strerror(code));
            abort();
        }
        usleep(FENCE_PAUSE_US);
    }
}

static void qp_free(rt_link *link)
{
    rt_qp *qp = rt_qp_of(link);
    /* One that could only be reset. If it stays, so do its completion queue and channel. */
    if (qp->handle)
        rt_ibv.destroy_qp(qp->handle);
    if (qp->completions)
        rt_ibv.destroy_cq(qp->completions);
    if (qp->channel)
        rt_ibv.destroy_comp_channel(qp->channel);
    if (qp->slots_key)
        rt_ibv.dereg_mr(qp->slots_key);
    if (qp->slots)
        munmap(qp->slots, slots_size(qp));
    close(link->descriptors[0]);
    free(qp->posts);
    free(qp);
}

static const rt_link_table verbs_table = {
    .name = "verbs",
    .send = rt_qp_send,
    .push = rt_qp_push,
    .flush = rt_qp_flush,
    .poll = rt_qp_poll,
    .arm = rt_qp_arm,
    .wake = rt_qp_wake,
    .fence = qp_fence,
    .free = qp_free,
};

static rt_status refused(rt_qp *qp, int code, const char *what, rt_error *error)
{
    return rt_fail_errno(error, RT_UNAVAILABLE, code, "%s refused %s%s", qp->device->name, what,
                         code == ENOMEM ? " (is 'ulimit -l' too small?)" : "");
}

static rt_status make_slots(rt_qp *qp, rt_error *error)
{
    char *slots =
        mmap(NULL, slots_size(qp), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    qp->slots = slots == MAP_FAILED ? NULL : slots;
    qp->posts = calloc(qp->depth, sizeof *qp->posts);
    if (!qp->slots || !qp->posts)
        return rt_fail(error, RT_NO_MEMORY, "no memory for a link");
    madvise(slots, slots_size(qp), MADV_DONTFORK);
    do {
        qp->slots_key = rt_ibv.reg_mr(qp->device->protection, slots, slots_size(qp),
                                      (uintptr_t)slots, IBV_ACCESS_LOCAL_WRITE);
    } while (!qp->slots_key && errno == ENOMEM && rt_pool_deregister_one());
    if (qp->slots_key)
        return RT_OK;
    /* A limit of 0 gives EPERM. */
    return refused(qp, errno == EPERM ? ENOMEM : errno, "to register message buffers", error);
}

/* One entry for every slot of both queues, since a failure flushes them all. */
static rt_status make_completion_queue(rt_qp *qp, rt_error *error)
{
    struct ibv_context *context = qp->device->context;
    if (!(qp->channel = rt_ibv.create_comp_channel(context)) ||
        !(qp->completions = rt_ibv.create_cq(context, 2 * (int)qp->depth, NULL, qp->channel, 0)))
        return refused(qp, errno, "a completion queue", error);
    fcntl(qp->channel->fd, F_SETFL, O_NONBLOCK);
    qp->link.descriptors[1] = qp->channel->fd;
    return RT_OK;
}

static rt_status make_queue_pair(rt_qp *qp, rt_error *error)
{
    /* No query tells how much a card can inline, and asking for too much fails. */
    for (uint32_t wanted = WANTED_INLINE; !qp->handle; wanted = wanted / 64 * 32) {
        struct ibv_qp_init_attr request = {
            .send_cq = qp->completions,
            .recv_cq = qp->completions,
            .cap = {qp->depth, qp->depth, 1, 1, wanted},
            .qp_type = IBV_QPT_RC,
        };
        qp->handle = rt_ibv.create_qp(qp->device->protection, &request);
        qp->max_inline = request.cap.max_inline_data;
        if (!qp->handle && wanted == 0)
            return refused(qp, errno, "a queue pair", error);
    }
    struct ibv_qp_attr initial = {
        .qp_state = IBV_QPS_INIT,
        .pkey_index = (uint16_t)qp->options.pkey_index,
        .port_num = (uint8_t)qp->options.port,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
    };
    int code = rt_ibv.modify_qp(
        qp->handle, &initial, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    return code ? refused(qp, code, "the port or partition key index", error) : RT_OK;
}

/* Under a small 'ulimit -l' each link takes a share of what is left, so that many fit. */
static uint32_t choose_depth(const rt_qp *qp)
{
    const struct ibv_device_attr *limits = &qp->device->limits;
    uint64_t affordable = rt_memlock_read().left / MEMLOCK_SHARE / (2 * RT_VERBS_SLOT);
    uint64_t wanted = rt_min((uint64_t)qp->options.queue_depth, affordable);
    uint64_t possible = rt_min((uint64_t)limits->max_qp_wr, (uint64_t)limits->max_cqe / 2);
    return (uint32_t)rt_min(rt_max(wanted, RT_VERBS_MIN_DEPTH), possible);
}

static rt_status build(rt_qp *qp, rt_error *error)
{
    uint32_t max_message;
    if (!(qp->device = rt_device_open(qp->options.device, error)) ||
        rt_device_address(qp->device, &qp->options, &qp->address, &max_message, error))
        return RT_UNAVAILABLE;
    qp->depth = choose_depth(qp);
    qp->max_write = (uint32_t)rt_min(MAX_WRITE, max_message);
    if (qp->depth < RT_VERBS_MIN_DEPTH || max_message < RT_VERBS_SLOT)
        return rt_fail(error, RT_UNAVAILABLE, "the queues of %s are too small", qp->device->name);
    if (make_slots(qp, error) || make_completion_queue(qp, error) || make_queue_pair(qp, error))
        return RT_UNAVAILABLE;
    if (!rt_qp_post_receives(qp, qp->depth))
        return rt_fail(error, RT_UNAVAILABLE, "%s", qp->link.failure.text);
    qp->reposts_reported = qp->reposted;

    /* A random start keeps late packets of an earlier queue pair with this number from being taken.
     */
    if (getrandom(&qp->address.psn, sizeof qp->address.psn, 0) < 0)
        return rt_fail_errno(error, RT_UNAVAILABLE, errno, "no random numbers");
    qp->address.psn &= NUMBER_MASK;
    qp->address.queue_pair = qp->handle->qp_num;
    qp->address.receives = qp->depth;
    qp->link.domain = &qp->device->domain;
    return RT_OK;
}

rt_link *rt_verbs_open(int socket, const rt_verbs_options *options, rt_verbs_address *mine,
                       rt_error *error)
{
    rt_qp *qp = calloc(1, sizeof *qp);
    if (!qp) {
        close(socket);
        rt_fail(error, RT_NO_MEMORY, "no memory for a link");
        return NULL;
    }
    qp->link = (rt_link){
        .table = &verbs_table,
        .descriptors = {socket, -1},
        .generation = rt_generation(),
        .max_frame = RT_VERBS_SLOT - RT_FRAME_HEAD,
        .eager_limit = RT_SMALL_SIZE,
        .best_path = RT_PATH_WRITE,
        .batches = true,
    };
    qp->options = *options;
    if (build(qp, error) != RT_OK) {
        rt_link_close(&qp->link);
        return NULL;
    }
    qp->options.device = qp->device->name;
    *mine = qp->address;
    return &qp->link;
}

/* ---- Connecting ---- */

static struct ibv_ah_attr route_to(const rt_qp *qp, const rt_verbs_address *theirs)
{
    const rt_verbs_address *mine = &qp->address;
    struct ibv_ah_attr route = {
        .dlid = (uint16_t)theirs->lid,
        .sl = (uint8_t)qp->options.service_level,
        .port_num = (uint8_t)qp->options.port,
    };
    /* The first half of a GID is its InfiniBand subnet. */
    if (mine->ethernet || mine->global || theirs->global || memcmp(mine->gid, theirs->gid, 8)) {
        route.is_global = 1;
        route.grh.sgid_index = (uint8_t)qp->options.gid_index;
        route.grh.hop_limit = HOP_LIMIT;
        route.grh.traffic_class = (uint8_t)qp->options.traffic_class;
        memcpy(route.grh.dgid.raw, theirs->gid, sizeof theirs->gid);
    }
    return route;
}

static bool is_plausible(const rt_verbs_address *address)
{
    return address->mtu >= 256 && address->mtu <= 4096 && !(address->mtu & (address->mtu - 1)) &&
           address->receives >= RT_VERBS_MIN_DEPTH && address->receives <= 1 << 24 &&
           address->lid <= 0xffff && address->queue_pair <= NUMBER_MASK &&
           address->psn <= NUMBER_MASK;
}

rt_status rt_verbs_connect(rt_link *link, const rt_verbs_address *theirs, rt_error *error)
{
    rt_qp *qp = rt_qp_of(link);
    if (!is_plausible(theirs))
        return rt_fail(error, RT_INVALID, "the peer's verbs address is malformed");
    if (theirs->ethernet != qp->address.ethernet)
        return rt_fail(error, RT_UNAVAILABLE, "one side is on InfiniBand and the other on RoCE");
    qp->peer_receives = theirs->receives;
    qp->path_mtu = (uint32_t)rt_min(qp->address.mtu, theirs->mtu);
    struct ibv_qp_attr receiving = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = (enum ibv_mtu)(__builtin_ctz(qp->path_mtu) - 7),
        .dest_qp_num = theirs->queue_pair,
        .rq_psn = theirs->psn,
        .max_dest_rd_atomic = 1,
        .min_rnr_timer = RNR_DELAY,
        .ah_attr = route_to(qp, theirs),
    };
    int code =
        rt_ibv.modify_qp(qp->handle, &receiving,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (code)
        return refused(qp, code, "the route to the peer", error);
    struct ibv_qp_attr sending = {
        .qp_state = IBV_QPS_RTS,
        .timeout = (uint8_t)qp->options.timeout,
        .retry_cnt = (uint8_t)qp->options.retry_count,
        .rnr_retry = RNR_FOREVER,
        .sq_psn = qp->address.psn,
        .max_rd_atomic = 1,
    };
    code = rt_ibv.modify_qp(qp->handle, &sending,
                            IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
    return code ? refused(qp, code, "to start sending", error) : RT_OK;
}
