/* Ends receives early: on cancel, abort, close and the loss of a peer. */
#include "protocol/internal.h"

static rt_status cancel_waiting(rt_protocol *protocol, rt_op *receive)
{
    if (receive->rdesc && !rt_offer_take_back(protocol, receive)) {
        /* Rule 6. */
        rt_list_remove(&receive->queue);
        receive->state = RT_OP_RECALLING;
        return RT_PENDING;
    }
    /* Rule 7. */
    rt_receive_end(protocol, receive, receive->cancel_reason, NULL);
    return RT_CANCELLED;
}

/* Rule 8: a younger receive may already hold the next tensor. */
static bool may_hand_back(const rt_op *receive)
{
    return receive->cancel_reason == RT_CANCELLED &&
           (receive->forced || receive->topic->last_ticket == receive->number);
}

/* Whether the receive's own memory is free of the payload, or can still be kept free. */
static bool is_separable(const rt_rdesc *rdesc)
{
    return rdesc->buffer || rdesc->state == RT_RDESC_ACCEPTING ||
           (!rt_rdesc_exposes_out(rdesc) && !rdesc->started);
}

static bool hand_back(rt_protocol *protocol, rt_op *receive)
{
    rt_rdesc *rdesc = receive->rdesc;
    if (rdesc->state == RT_RDESC_ACCEPTING) {
        rt_rdesc_drop_buffer(protocol, rdesc);
        rdesc->state = RT_RDESC_ANNOUNCED;
    } else if (!rdesc->buffer &&
               !(rdesc->buffer = protocol->ops->allocate(protocol, rdesc->size))) {
        return false;
    }
    rt_receive_end(protocol, receive, RT_CANCELLED, NULL);
    rt_rdesc_requeue(protocol, rdesc);
    return true;
}

static rt_status cancel_matched(rt_protocol *protocol, rt_op *receive)
{
    rt_rdesc *rdesc = receive->rdesc;
    if (is_separable(rdesc) && receive->cancel_reason != RT_CANCELLED) {
        rt_receive_end(protocol, receive, receive->cancel_reason, NULL);
        rt_rdesc_abandon(protocol, rdesc);
        return RT_CANCELLED;
    }
    if (is_separable(rdesc))
        return may_hand_back(receive) && hand_back(protocol, receive) ? RT_CANCELLED : RT_OK;
    if (rdesc->state != RT_RDESC_AWAITED)
        return RT_OK;
    /* A live sender is about to write, and one that does not answer is fenced. */
    if (!receive->cancel_pending)
        rt_protocol_ping(protocol, receive->peer);
    rt_receive_set_cancel_pending(protocol, receive);
    return RT_PENDING;
}

rt_status rt_receive_cancel(rt_protocol *protocol, rt_op *receive)
{
    if (receive->state == RT_OP_RECALLING)
        return RT_PENDING;
    if (receive->state == RT_OP_WAITING)
        return cancel_waiting(protocol, receive);
    return cancel_matched(protocol, receive);
}

static void cancel_receive(rt_protocol *protocol, rt_op *receive, rt_status cancel_reason,
                           const char *detail)
{
    rt_op_set_cancel_reason(receive, cancel_reason, detail);
    rt_receive_cancel(protocol, receive);
}

static void drop_unexpected(rt_protocol *protocol, rt_rdesc *rdesc, rt_status cancel_reason)
{
    rt_channel *channel = rdesc->channel;
    if (cancel_reason == RT_CLOSED &&
        rt_outlives_close(rt_member_at(protocol, channel->peer), rdesc->lead,
                          rdesc->state == RT_RDESC_ANNOUNCED))
        return;
    if (cancel_reason == RT_CLOSED && rdesc->buffer)
        rt_report_discarded(protocol, channel->peer, &channel->topic->key);
    rt_rdesc_abandon(protocol, rdesc);
}

void rt_topic_clear(rt_protocol *protocol, rt_topic *topic, rt_status cancel_reason,
                    const char *detail)
{
    RT_EACH (node, &topic->any_source)
        cancel_receive(protocol, RT_OWNER(node, rt_op, queue), cancel_reason, detail);
    RT_EACH (of_topic, &topic->channels) {
        rt_channel *channel = RT_OWNER(of_topic, rt_channel, of_topic);
        RT_EACH (node, &channel->receives)
            cancel_receive(protocol, RT_OWNER(node, rt_op, queue), cancel_reason, detail);
        RT_EACH (node, &channel->rdescs) {
            rt_rdesc *rdesc = RT_OWNER(node, rt_rdesc, of_channel);
            if (rdesc->receive)
                cancel_receive(protocol, rdesc->receive, cancel_reason, detail);
            else if (rt_rdesc_is_queued(rdesc))
                drop_unexpected(protocol, rdesc, cancel_reason);
        }
        rt_held_offer_drop(protocol, channel);
        if (cancel_reason == RT_ABORTED)
            rt_backlog_drop_tombstones(protocol, channel, false);
    }
    rt_topic_progress(protocol, topic);
}

/* Rule 12: a tensor that will never come keeps its place, so that no later one is taken for it. */
void rt_rdesc_lose(rt_protocol *protocol, rt_rdesc *rdesc)
{
    rt_op *receive = rdesc->receive;
    if (receive && receive->cancel_pending && may_hand_back(receive)) {
        rt_receive_end(protocol, receive, RT_CANCELLED, NULL);
        rt_rdesc_requeue(protocol, rdesc);
    } else if (receive) {
        receive->arrival = rdesc->arrival;
        rt_receive_end(protocol, receive, RT_PEER_LOST,
                       rt_member_loss(rt_member_at(protocol, receive->peer)));
    }
    rt_rdesc_enter(protocol, rdesc, RT_RDESC_LOST);
    rt_rdesc_drop_buffer(protocol, rdesc);
    if (!rt_rdesc_is_queued(rdesc))
        rt_rdesc_free(protocol, rdesc);
}

void rt_channel_lose(rt_protocol *protocol, rt_channel *channel)
{
    RT_EACH (node, &channel->rdescs) {
        rt_rdesc *rdesc = RT_OWNER(node, rt_rdesc, of_channel);
        if (rdesc->state != RT_RDESC_ARRIVED)
            rt_rdesc_lose(protocol, rdesc);
    }
}
