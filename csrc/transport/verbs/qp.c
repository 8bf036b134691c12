/* Makes, connects and destroys a queue pair. */
#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "transport/verbs/verbs.h"

enum {
    HOP_LIMIT = 255,
    RNR_DELAY = 12,  /* 0.64 ms */
    RNR_FOREVER = 7, /* a frozen peer is for the heartbeat to judge */
    NUMBER_MASK = 0xffffff,
};

/* ---- Destroying ---- */

/* Destroying or resetting it, unlike the error state, waits until the card has let go. */
static int stop_queue_pair(rt_lane *lane)
{
    rt_qp *qp = rt_qp_of(lane);
    int code = rt_ibv.destroy_qp(qp->handle);
    /* EIO means that the kernel has removed the device, and its queue pairs with it. */
    if (code == 0 || code == EIO) {
        qp->handle = NULL;
        return 0;
    }
    struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
    return rt_ibv.modify_qp(qp->handle, &reset, IBV_QP_STATE);
}

/* Only after that event has every shared receive that it took a completion. */
static void await_flush(rt_qp *qp)
{
    double deadline = rt_now() + 5e-3;
    for (rt_alarms_read(qp->interface); !qp->flushed && rt_now() < deadline; usleep(20))
        rt_alarms_read(qp->interface);
}

static void qp_fence(rt_lane *lane)
{
    rt_qp *qp = rt_qp_of(lane);
    if (!qp->handle || qp->state == RT_QP_FENCED)
        return;
    /* Until the start, the socket also serves the handshake, which may try another route. */
    bool started = qp->state >= RT_QP_STARTED;
    bool connected = qp->state >= RT_QP_READY_TO_SEND;
    qp->state = RT_QP_FENCED;
    qp->failed = true;
    qp->chained = 0;
    rt_list_remove(&qp->ready);
    /* Destroying it purges its completions on mlx5, and with them the ids of shared receives. */
    rt_ibv.modify_qp(qp->handle, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    if (qp->interface->srq && connected)
        await_flush(qp);
    rt_verbs_drain(qp->interface);
    rt_stop_or_abort(lane, stop_queue_pair, qp->interface->device->name,
                     "can neither destroy nor reset a queue pair");
    /* Other drivers leave them, and the next queue pair may get the same number. */
    rt_verbs_drain(qp->interface);
    rt_table_remove(&qp->interface->by_number, &qp->by_number);
    rt_list_remove(&qp->of_interface);
    rt_slots_reclaim(qp);
    if (started) {
        rt_source_unwatch(lane->source, lane->socket);
        shutdown(lane->socket, SHUT_RDWR);
    }
}

static void qp_free(rt_lane *lane)
{
    rt_qp *qp = rt_qp_of(lane);
    /* One that could only be reset. */
    if (qp->handle)
        rt_ibv.destroy_qp(qp->handle);
    if (qp->interface)
        rt_qp_leave(qp);
    free(qp->posts);
    rt_lane_delete(lane);
}

/* ---- Making ---- */

static rt_status make_queue_pair(rt_qp *qp, rt_error *error)
{
    rt_verbs_interface *interface = qp->interface;
    rt_device *device = interface->device;
    /* No query tells how much a card can inline, and asking for too much fails. */
    for (uint32_t wanted = RT_VERBS_INLINE; !qp->handle; wanted = wanted / 64 * 32) {
        struct ibv_qp_init_attr request = {
            .send_cq = interface->cq,
            .recv_cq = interface->cq,
            .srq = interface->srq,
            .cap = {qp->depth, interface->srq ? 0 : qp->share, 1, !interface->srq, wanted},
            .qp_type = IBV_QPT_RC,
        };
        qp->handle = rt_ibv.create_qp(device->protection, &request);
        qp->max_inline = (uint32_t)rt_min(request.cap.max_inline_data, RT_VERBS_INLINE);
        if (!qp->handle && wanted == 0)
            return rt_device_refused(device, errno, "a queue pair", error);
    }
    rt_list_append(&interface->lanes, &qp->of_interface);
    rt_table_insert(&interface->by_number, &qp->by_number, qp->handle->qp_num);
    interface->shares += qp->share;
    struct ibv_qp_attr initial = {
        .qp_state = IBV_QPS_INIT,
        .pkey_index = (uint16_t)qp->options.pkey_index,
        .port_num = (uint8_t)qp->options.port,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
    };
    int code = rt_ibv.modify_qp(
        qp->handle, &initial, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    return code ? rt_device_refused(device, code, "the port or partition key index", error) : RT_OK;
}

static uint64_t put_window(const struct ibv_port_attr *port)
{
    /* Both fields have one bit set. A code that is newer than these tables is the fastest. */
    static const uint8_t gigabits[] = {2, 4, 8, 10, 14, 25, 50, 100, 200};
    static const uint8_t width[] = {1, 4, 8, 12, 2, 12};
    uint64_t rate = (uint64_t)gigabits[__builtin_ctz(port->active_speed | 1u << 8)] *
                    width[__builtin_ctz(port->active_width | 1u << 5)];
    return rt_put_window(rate);
}

static rt_status build(rt_qp *qp, rt_poller *poller, const rt_verbs_options *route, rt_error *error)
{
    if (!route)
        return rt_fail(error, RT_INVALID, "a verbs lane needs a route");
    qp->options = *route;
    struct ibv_port_attr port;
    rt_device *device = rt_device_open(qp->options.device, error);
    if (!device || rt_device_address(device, &qp->options, &qp->address, &port, error))
        return RT_UNAVAILABLE;
    if (device->limits.max_qp_wr < RT_VERBS_MIN_DEPTH ||
        device->limits.max_cqe < 2 * RT_VERBS_MIN_DEPTH || port.max_msg_sz < RT_VERBS_SLOT)
        return rt_fail(error, RT_UNAVAILABLE, "the queues of %s are too small", device->name);
    if (rt_qp_join(qp, poller, device, error))
        return RT_UNAVAILABLE;
    if (!(qp->posts = calloc(qp->depth, sizeof *qp->posts)))
        return rt_fail(error, RT_NO_MEMORY, "no memory for a link");
    if (make_queue_pair(qp, error) || rt_slots_provide(qp, error))
        return RT_UNAVAILABLE;
    /* A random start keeps out late packets of an earlier queue pair with this number. */
    if (getrandom(&qp->address.psn, sizeof qp->address.psn, 0) < 0)
        return rt_fail_errno(error, RT_UNAVAILABLE, errno, "no random numbers");
    qp->address.psn &= NUMBER_MASK;
    qp->address.queue_pair = qp->handle->qp_num;
    qp->lane.device = qp->options.device = device->name;
    qp->lane.route = &qp->options;
    qp->put_window = put_window(&port);
    qp->lane.can = (rt_capabilities){
        .max_frame = RT_VERBS_SLOT - RT_FRAME_HEAD,
        .eager_limit = RT_SMALL_SIZE,
        .batches = true,
        .puts = true,
        /* Large enough that the window, and not the default credit, is the limit. */
        .max_put = (uint32_t)rt_min(rt_max(qp->put_window / 32, 1 << 20), port.max_msg_sz),
        .max_copied_put = RT_SMALL_SIZE,
        .domain = &device->domain,
        .worth_registering = device->worth_registering,
    };
    return RT_OK;
}

static rt_lane *qp_open(rt_poller *poller, const rt_lane_options *options, rt_error *error)
{
    rt_qp *qp = rt_lane_new(sizeof *qp, &rt_verbs_transport, poller, options->socket, error);
    if (!qp)
        return NULL;
    qp->credit = qp->granted = RT_VERBS_FIRST_CREDIT;
    rt_list_init(&qp->ready);
    rt_list_init(&qp->receives);
    rt_list_init(&qp->arrived);
    if (build(qp, poller, options->route, error) == RT_OK)
        return &qp->lane;
    qp_fence(&qp->lane);
    qp_free(&qp->lane);
    return NULL;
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
    /* Beyond an InfiniBand router a LID means nothing. A routable GID holds the FLID to use. */
    uint16_t flid = (uint16_t)(theirs->gid[4] << 8 | theirs->gid[5]);
    if (!mine->ethernet && flid && memcmp(mine->gid + 6, theirs->gid + 6, 2))
        route.dlid = flid;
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
           address->queue_pair <= NUMBER_MASK && address->psn <= NUMBER_MASK &&
           address->ethernet <= 1 && address->global <= 1;
}

static rt_status make_ready_to_send(rt_qp *qp, rt_bytes bytes, rt_error *error)
{
    const rt_device *device = qp->interface->device;
    rt_verbs_address theirs;
    memcpy(&theirs, bytes.data, sizeof theirs);
    if (!is_plausible(&theirs))
        return rt_malformed_address(error);
    if (theirs.ethernet != qp->address.ethernet)
        return rt_fail(error, RT_UNAVAILABLE, "one side is on InfiniBand and the other on RoCE");
    qp->path_mtu = (uint32_t)rt_min(qp->address.mtu, theirs.mtu);
    struct ibv_qp_attr receiving = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = (enum ibv_mtu)(__builtin_ctz(qp->path_mtu) - 7),
        .dest_qp_num = theirs.queue_pair,
        .rq_psn = theirs.psn,
        .max_dest_rd_atomic = 1,
        .min_rnr_timer = RNR_DELAY,
        .ah_attr = route_to(qp, &theirs),
    };
    int code =
        rt_ibv.modify_qp(qp->handle, &receiving,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (code)
        return rt_device_refused(device, code, "the route to the peer", error);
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
    return code ? rt_device_refused(device, code, "to start sending", error) : RT_OK;
}

/* Three steps: the addresses, ready to send, and the probe. Only the first says anything. */
static rt_status qp_connect(rt_lane *lane, rt_bytes theirs, rt_address *mine, rt_error *error)
{
    rt_qp *qp = rt_qp_of(lane);
    *mine = (rt_address){.last = qp->state >= RT_QP_READY_TO_SEND};
    if (theirs.length && qp->state != RT_QP_ADDRESS_GIVEN)
        return rt_malformed_address(error);
    if (theirs.length != (qp->state == RT_QP_ADDRESS_GIVEN ? sizeof qp->address : 0))
        return rt_malformed_address(error);
    if (qp->state == RT_QP_OPEN) {
        mine->length = sizeof qp->address;
        memcpy(mine->bytes, &qp->address, mine->length);
    } else if (qp->state == RT_QP_ADDRESS_GIVEN) {
        rt_status status = make_ready_to_send(qp, theirs, error);
        if (status != RT_OK)
            return status;
    } else if (qp->state == RT_QP_READY_TO_SEND) {
        rt_qp_probe(qp);
    }
    qp->state += qp->state < RT_QP_PROBING;
    rt_verbs_drain(qp->interface);
    if (qp->failed)
        return rt_fail(error, RT_UNAVAILABLE, "%s", lane->failure.text);
    return mine->last && !qp->acknowledged ? RT_PENDING : RT_OK;
}

/* The peer gets its first credit for frames here, so none can come before. */
static bool qp_start(rt_lane *lane)
{
    rt_qp *qp = rt_qp_of(lane);
    if (lane->socket >= 0 && !rt_source_watch(lane->source, lane->socket, EPOLLIN))
        return false;
    qp->state = RT_QP_STARTED;
    rt_qp_make_ready(qp);
    rt_qp_grant(qp);
    return true;
}

const rt_transport rt_verbs_transport = {
    .name = "verbs",
    .open = qp_open,
    .connect = qp_connect,
    .start = qp_start,
    .send = rt_qp_send,
    .stream = rt_qp_stream,
    .flush = rt_qp_flush,
    .fence = qp_fence,
    .free = qp_free,
    .put = rt_qp_put,
};
