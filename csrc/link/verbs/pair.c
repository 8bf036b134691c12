/* Makes, connects and destroys a queue pair. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "link/verbs/verbs.h"
#include "util/error.h"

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

static size_t slots_size(const rt_pair *pair)
{
    return 2 * (size_t)pair->depth * RT_VERBS_SLOT;
}

/* Destroying or resetting it, unlike the error state, waits until the card has let go. */
static int stop_queue_pair(rt_pair *pair)
{
    int code = rt_ibv.destroy_qp(pair->queue_pair);
    /* EIO means that the kernel has removed the device, and its queue pairs with it. */
    if (code == 0 || code == EIO) {
        pair->queue_pair = NULL;
        return 0;
    }
    struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
    return rt_ibv.modify_qp(pair->queue_pair, &reset, IBV_QP_STATE);
}

static void pair_fence(rt_link *link)
{
    rt_pair *pair = rt_pair_of(link);
    int code;
    for (int attempt = 1; pair->queue_pair && (code = stop_queue_pair(pair)); attempt++) {
        /* The card could write to memory that has been reused. Only exit still stops it. */
        if (attempt == FENCE_ATTEMPTS) {
            fprintf(stderr,
                    "rdma_transport: %s can neither destroy nor reset a queue pair (%s), and may "
                    "still write to this process's memory; aborting\n",
                    pair->device->name, strerror(code));
            abort();
        }
        usleep(FENCE_PAUSE_US);
    }
}

static void pair_free(rt_link *link)
{
    rt_pair *pair = rt_pair_of(link);
    /* One that could only be reset. If it stays, so do its completion queue and channel. */
    if (pair->queue_pair)
        rt_ibv.destroy_qp(pair->queue_pair);
    if (pair->completions)
        rt_ibv.destroy_cq(pair->completions);
    if (pair->channel)
        rt_ibv.destroy_comp_channel(pair->channel);
    if (pair->slots_key)
        rt_ibv.dereg_mr(pair->slots_key);
    if (pair->slots)
        munmap(pair->slots, slots_size(pair));
    close(link->descriptors[0]);
    free(pair->posts);
    free(pair);
}

static const rt_link_table verbs_table = {
    .name = "verbs",
    .send = rt_pair_send,
    .push = rt_pair_push,
    .flush = rt_pair_flush,
    .poll = rt_pair_poll,
    .arm = rt_pair_arm,
    .wake = rt_pair_wake,
    .fence = pair_fence,
    .free = pair_free,
};

static rt_status refused(rt_pair *pair, int code, const char *what, rt_error *error)
{
    return rt_fail_errno(error, RT_UNAVAILABLE, code, "%s refused %s%s", pair->device->name, what,
                         code == ENOMEM ? " (is 'ulimit -l' too small?)" : "");
}

static rt_status make_slots(rt_pair *pair, rt_error *error)
{
    char *slots =
        mmap(NULL, slots_size(pair), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pair->slots = slots == MAP_FAILED ? NULL : slots;
    pair->posts = calloc(pair->depth, sizeof *pair->posts);
    if (!pair->slots || !pair->posts)
        return rt_fail(error, RT_NO_MEMORY, "no memory for a link");
    madvise(slots, slots_size(pair), MADV_DONTFORK);
    do {
        pair->slots_key = rt_ibv.reg_mr(pair->device->protection, slots, slots_size(pair),
                                        (uintptr_t)slots, IBV_ACCESS_LOCAL_WRITE);
    } while (!pair->slots_key && errno == ENOMEM && rt_pool_unpin_one());
    if (pair->slots_key)
        return RT_OK;
    /* A limit of 0 gives EPERM. */
    return refused(pair, errno == EPERM ? ENOMEM : errno, "to register message buffers", error);
}

/* One entry for every slot of both queues, since a failure flushes them all. */
static rt_status make_completion_queue(rt_pair *pair, rt_error *error)
{
    struct ibv_context *context = pair->device->context;
    if (!(pair->channel = rt_ibv.create_comp_channel(context)) ||
        !(pair->completions =
              rt_ibv.create_cq(context, 2 * (int)pair->depth, NULL, pair->channel, 0)))
        return refused(pair, errno, "a completion queue", error);
    fcntl(pair->channel->fd, F_SETFL, O_NONBLOCK);
    pair->link.descriptors[1] = pair->channel->fd;
    return RT_OK;
}

static rt_status make_queue_pair(rt_pair *pair, rt_error *error)
{
    /* No query tells how much a card can inline, and asking for too much fails. */
    for (uint32_t wanted = WANTED_INLINE; !pair->queue_pair; wanted = wanted / 64 * 32) {
        struct ibv_qp_init_attr request = {
            .send_cq = pair->completions,
            .recv_cq = pair->completions,
            .cap = {pair->depth, pair->depth, 1, 1, wanted},
            .qp_type = IBV_QPT_RC,
        };
        pair->queue_pair = rt_ibv.create_qp(pair->device->protection, &request);
        pair->max_inline = request.cap.max_inline_data;
        if (!pair->queue_pair && wanted == 0)
            return refused(pair, errno, "a queue pair", error);
    }
    struct ibv_qp_attr initial = {
        .qp_state = IBV_QPS_INIT,
        .pkey_index = (uint16_t)pair->options.pkey_index,
        .port_num = (uint8_t)pair->options.port,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
    };
    int code =
        rt_ibv.modify_qp(pair->queue_pair, &initial,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    return code ? refused(pair, code, "the port or partition key index", error) : RT_OK;
}

/* Under a small 'ulimit -l' each link takes a share of what is left, so that many fit. */
static uint32_t choose_depth(const rt_pair *pair)
{
    const struct ibv_device_attr *limits = &pair->device->limits;
    uint64_t affordable = rt_memlock_read().left / MEMLOCK_SHARE / (2 * RT_VERBS_SLOT);
    uint64_t wanted = rt_min((uint64_t)pair->options.queue_depth, affordable);
    uint64_t possible = rt_min((uint64_t)limits->max_qp_wr, (uint64_t)limits->max_cqe / 2);
    return (uint32_t)rt_min(rt_max(wanted, RT_VERBS_MIN_DEPTH), possible);
}

static rt_status build(rt_pair *pair, rt_error *error)
{
    uint32_t max_message;
    if (!(pair->device = rt_device_open(pair->options.device, error)) ||
        rt_device_address(pair->device, &pair->options, &pair->address, &max_message, error))
        return RT_UNAVAILABLE;
    pair->depth = choose_depth(pair);
    pair->max_write = (uint32_t)rt_min(MAX_WRITE, max_message);
    if (pair->depth < RT_VERBS_MIN_DEPTH || max_message < RT_VERBS_SLOT)
        return rt_fail(error, RT_UNAVAILABLE, "the queues of %s are too small", pair->device->name);
    if (make_slots(pair, error) || make_completion_queue(pair, error) ||
        make_queue_pair(pair, error))
        return RT_UNAVAILABLE;
    if (!rt_pair_post_receives(pair, pair->depth))
        return rt_fail(error, RT_UNAVAILABLE, "%s", pair->link.failure.text);
    pair->reposts_reported = pair->reposted;

    /* A random start keeps late packets of an earlier pair with this number from being taken. */
    if (getrandom(&pair->address.first_packet, sizeof pair->address.first_packet, 0) < 0)
        return rt_fail_errno(error, RT_UNAVAILABLE, errno, "no random numbers");
    pair->address.first_packet &= NUMBER_MASK;
    pair->address.queue_pair = pair->queue_pair->qp_num;
    pair->address.receives = pair->depth;
    pair->link.domain = &pair->device->domain;
    return RT_OK;
}

rt_link *rt_verbs_open(int socket, const rt_verbs_options *options, rt_verbs_address *mine,
                       rt_error *error)
{
    rt_pair *pair = calloc(1, sizeof *pair);
    if (!pair) {
        close(socket);
        rt_fail(error, RT_NO_MEMORY, "no memory for a link");
        return NULL;
    }
    pair->link = (rt_link){
        .table = &verbs_table,
        .descriptors = {socket, -1},
        .generation = rt_generation(),
        .max_frame = RT_VERBS_SLOT - RT_FRAME_HEAD,
        .eager_limit = RT_SMALL_SIZE,
        .best_path = RT_PATH_WRITE,
        .batches = true,
    };
    pair->options = *options;
    if (build(pair, error) != RT_OK) {
        rt_link_close(&pair->link);
        return NULL;
    }
    pair->options.device = pair->device->name;
    *mine = pair->address;
    return &pair->link;
}

/* ---- Connecting ---- */

static struct ibv_ah_attr route_to(const rt_pair *pair, const rt_verbs_address *theirs)
{
    const rt_verbs_address *mine = &pair->address;
    struct ibv_ah_attr route = {
        .dlid = (uint16_t)theirs->lid,
        .sl = (uint8_t)pair->options.service_level,
        .port_num = (uint8_t)pair->options.port,
    };
    /* The first half of a GID is its InfiniBand subnet. */
    if (mine->ethernet || mine->global || theirs->global || memcmp(mine->gid, theirs->gid, 8)) {
        route.is_global = 1;
        route.grh.sgid_index = (uint8_t)pair->options.gid_index;
        route.grh.hop_limit = HOP_LIMIT;
        route.grh.traffic_class = (uint8_t)pair->options.traffic_class;
        memcpy(route.grh.dgid.raw, theirs->gid, sizeof theirs->gid);
    }
    return route;
}

static bool is_plausible(const rt_verbs_address *address)
{
    return address->mtu >= 256 && address->mtu <= 4096 && !(address->mtu & (address->mtu - 1)) &&
           address->receives >= RT_VERBS_MIN_DEPTH && address->receives <= 1 << 24 &&
           address->lid <= 0xffff && address->queue_pair <= NUMBER_MASK &&
           address->first_packet <= NUMBER_MASK;
}

rt_status rt_verbs_connect(rt_link *link, const rt_verbs_address *theirs, rt_error *error)
{
    rt_pair *pair = rt_pair_of(link);
    if (!is_plausible(theirs))
        return rt_fail(error, RT_INVALID, "the peer's verbs address is malformed");
    if (theirs->ethernet != pair->address.ethernet)
        return rt_fail(error, RT_UNAVAILABLE, "one side is on InfiniBand and the other on RoCE");
    pair->peer_receives = theirs->receives;
    pair->path_mtu = (uint32_t)rt_min(pair->address.mtu, theirs->mtu);
    struct ibv_qp_attr receiving = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = (enum ibv_mtu)(__builtin_ctz(pair->path_mtu) - 7),
        .dest_qp_num = theirs->queue_pair,
        .rq_psn = theirs->first_packet,
        .max_dest_rd_atomic = 1,
        .min_rnr_timer = RNR_DELAY,
        .ah_attr = route_to(pair, theirs),
    };
    int code =
        rt_ibv.modify_qp(pair->queue_pair, &receiving,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (code)
        return refused(pair, code, "the route to the peer", error);
    struct ibv_qp_attr sending = {
        .qp_state = IBV_QPS_RTS,
        .timeout = (uint8_t)pair->options.timeout,
        .retry_cnt = (uint8_t)pair->options.retry_count,
        .rnr_retry = RNR_FOREVER,
        .sq_psn = pair->address.first_packet,
        .max_rd_atomic = 1,
    };
    code = rt_ibv.modify_qp(pair->queue_pair, &sending,
                            IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
    return code ? refused(pair, code, "to start sending", error) : RT_OK;
}
