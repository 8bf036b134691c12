/* Hands an interface's completions to their lanes, and gives the lanes' events in turn. */
#include <arpa/inet.h>

#include "transport/verbs/verbs.h"

enum {
    MAX_CREDIT = 1 << 24,
    BATCHES_PER_POLL = 64,
};

static rt_verbs_interface *interface_of(rt_source *source)
{
    return RT_OWNER(source, rt_verbs_interface, base.source);
}

void rt_qp_make_ready(rt_qp *qp)
{
    if (qp->state != RT_QP_STARTED || !rt_list_empty(&qp->ready))
        return;
    rt_list_append(&qp->interface->ready, &qp->ready);
    rt_source_activate(qp->lane.source);
}

/* For a cause that the port's state cannot explain. */
static bool fail(rt_qp *qp, const char *what, const char *cause)
{
    if (qp->failed)
        return false;
    rt_fail(&qp->lane.failure, RT_PEER_LOST, "%s on %s: %s", what, qp->interface->device->name,
            cause);
    qp->failed = true;
    rt_qp_make_ready(qp);
    return false;
}

bool rt_qp_fail(rt_qp *qp, const char *what, const char *cause)
{
    if (!qp->failed && rt_device_port_is_down(qp->interface->device, qp->options.port))
        cause = "its port is not active";
    return fail(qp, what, cause);
}

/* ---- Completions ---- */

/* Whether the slot holds an event. */
static bool read_receive(rt_qp *qp, const struct ibv_wc *done, rt_slot *slot)
{
    const char *broke = "it broke the protocol";
    uint32_t immediate = ntohl(done->imm_data);
    if (qp->consumed++ == qp->granted)
        return fail(qp, broke, "a send without credit");
    if (!(done->wc_flags & IBV_WC_WITH_IMM))
        return fail(qp, broke, "a send without an immediate");
    if (done->opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
        slot->event = RT_EVENT_LANDED;
        slot->frame = (rt_frame){.tag = immediate};
        return true;
    }
    if (immediate - qp->credit > MAX_CREDIT || immediate - qp->spent > MAX_CREDIT)
        return fail(qp, broke, "credit that shrinks, or is too large");
    qp->has_room |= immediate != qp->credit;
    qp->credit = immediate;
    if (done->byte_len == 0)
        return false;
    slot->event = RT_EVENT_FRAME;
    slot->frame = rt_frame_unpack(rt_load(slot->data, RT_FRAME_HEAD));
    if (done->byte_len != RT_FRAME_HEAD + slot->frame.length)
        return fail(qp, broke, "a frame whose head disagrees with its length");
    return slot->frame.kind != RT_FRAME_PADDING;
}

static void release(rt_verbs_interface *interface, rt_qp *qp, rt_slot *slot)
{
    rt_slot_repost(interface, qp, slot);
    if (qp) {
        qp->released++;
        rt_qp_make_ready(qp);
    }
}

static void dispatch(rt_verbs_interface *interface, const struct ibv_wc *done)
{
    /* Fencing drains the queue, so only a removed device can name a queue pair that has gone. */
    rt_entry *entry = rt_table_find(&interface->by_number, done->qp_num);
    if (!entry)
        return;
    rt_qp *qp = RT_OWNER(entry, rt_qp, by_number);
    bool is_receive = done->wr_id & RT_VERBS_RECEIVE;
    if (done->status != IBV_WC_SUCCESS)
        rt_qp_fail(qp, is_receive ? "an RDMA receive failed" : "an RDMA send failed",
                   rt_ibv.wc_status_str(done->status));
    if (is_receive) {
        rt_slot *slot = (rt_slot *)(uintptr_t)(done->wr_id - RT_VERBS_RECEIVE);
        rt_list_remove(&slot->node);
        qp->last_taken = slot->number;
        if (!qp->failed && read_receive(qp, done, slot))
            rt_list_append(&qp->arrived, &slot->node);
        else
            release(interface, qp, slot);
    } else if (done->status == IBV_WC_SUCCESS) {
        /* It also stands for the unsignalled requests before it. */
        qp->acknowledged = done->wr_id >> 1;
        qp->has_room = true;
    }
    rt_qp_make_ready(qp);
}

void rt_verbs_fail_all(rt_verbs_interface *interface, const char *what, const char *cause)
{
    interface->broken = true;
    RT_EACH (node, &interface->lanes)
        fail(RT_OWNER(node, rt_qp, of_interface), what, cause);
}

/* False if there was none. */
static bool dispatch_batch(rt_verbs_interface *interface)
{
    struct ibv_wc batch[RT_VERBS_BATCH];
    int count = ibv_poll_cq(interface->cq, RT_VERBS_BATCH, batch);
    if (count < 0)
        rt_verbs_fail_all(interface, "polling failed", "the completion queue is in error");
    for (int index = 0; index < count; index++)
        dispatch(interface, &batch[index]);
    return count > 0;
}

/* Bounded, since other lanes may keep the queue from ever being empty. */
void rt_verbs_drain(rt_verbs_interface *interface)
{
    for (uint32_t left = interface->promised / RT_VERBS_BATCH + 1;
         left && dispatch_batch(interface); left--) {
    }
}

/* ---- Events ---- */

static rt_event_kind next_event(rt_qp *qp, rt_event *event)
{
    *event = (rt_event){.lane = &qp->lane};
    /* What arrived before is still read, and a failed completion tells more than the alarm. */
    if (qp->alarm && !qp->failed) {
        rt_verbs_drain(qp->interface);
        rt_qp_fail(qp, "the queue pair failed", qp->alarm);
    }
    while (qp->completed < qp->acknowledged) {
        const rt_posted *record = &qp->posts[qp->completed++ % qp->depth];
        if (record->slot)
            rt_slot_return(qp, record->slot);
        qp->put_bytes -= record->put_length;
        event->context = record->context;
        if (record->put_length)
            return RT_EVENT_PUT_DONE;
    }
    rt_qp_grant(qp);
    rt_slot *slot = RT_FIRST(&qp->arrived, rt_slot, node);
    if (slot) {
        rt_list_remove(&slot->node);
        qp->interface->lent = slot;
        qp->interface->lent_by = qp;
        event->frame = slot->frame;
        event->data = slot->data + RT_FRAME_HEAD;
        return slot->event;
    }
    if (qp->failed) {
        qp->state = RT_QP_ENDED;
        rt_source_unwatch(qp->lane.source, qp->lane.socket);
        return RT_EVENT_FAILED;
    }
    bool is_owed_room = qp->refused && qp->has_room;
    qp->refused &= !qp->has_room;
    qp->has_room = false;
    return is_owed_room ? RT_EVENT_ROOM : RT_EVENT_NONE;
}

static rt_event_kind poll_interface(rt_source *source, rt_event *event)
{
    rt_verbs_interface *interface = interface_of(source);
    if (interface->lent)
        release(interface, interface->lent_by, interface->lent);
    interface->lent = NULL;
    rt_alarms_catch_up(interface);
    /* Bounded, since a peer may send without end what makes no event. */
    for (int left = BATCHES_PER_POLL; left; left--) {
        for (rt_qp *qp; (qp = RT_FIRST(&interface->ready, rt_qp, ready));) {
            rt_event_kind kind = next_event(qp, event);
            rt_list_remove(&qp->ready);
            if (kind != RT_EVENT_NONE) {
                rt_qp_make_ready(qp);
                return kind;
            }
        }
        if (!dispatch_batch(interface)) {
            rt_slots_sweep(interface);
            break;
        }
    }
    return RT_EVENT_NONE;
}

static bool arm(rt_source *source)
{
    rt_verbs_interface *interface = interface_of(source);
    int code = interface->armed ? 0 : ibv_req_notify_cq(interface->cq, 0);
    if (code)
        rt_verbs_fail_all(interface, "arming the completion queue failed", strerror(code));
    interface->armed = true;
    /* A completion from before the arming raises no event. */
    return !dispatch_batch(interface) && rt_list_empty(&interface->ready);
}

static void check_socket(rt_qp *qp)
{
    if (qp->failed || rt_lane_drain_socket(&qp->lane))
        return;
    /* What arrived before the peer went is still read, and an error in it is not the cause. */
    rt_error cause = qp->lane.failure;
    rt_verbs_drain(qp->interface);
    qp->lane.failure = cause;
    qp->failed = true;
    rt_qp_make_ready(qp);
}

static void ready(rt_source *source, int descriptor)
{
    rt_verbs_interface *interface = interface_of(source);
    struct ibv_cq *queue;
    void *context;
    if (descriptor == interface->alarm_descriptor) {
        rt_alarms_read(interface);
    } else if (descriptor != interface->channel->fd) {
        RT_EACH (node, &interface->lanes) {
            rt_qp *qp = RT_OWNER(node, rt_qp, of_interface);
            if (qp->lane.socket == descriptor && qp->state == RT_QP_STARTED)
                check_socket(qp);
        }
    } else if (rt_ibv.get_cq_event(interface->channel, &queue, &context) == 0) {
        rt_ibv.ack_cq_events(queue, 1);
        interface->armed = false;
    }
}

const rt_source_ops rt_verbs_source_ops = {.poll = poll_interface, .arm = arm, .ready = ready};
