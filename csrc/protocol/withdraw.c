/* Ends receives early: on cancel, abort, close and the loss of a peer. */
#include "protocol/internal.h"

static rt_status cancel_waiting(rt_protocol *protocol, rt_op *receive)
{
    if (receive->landing && !rt_offer_take_back(protocol, receive)) {
        /* Rule 6. */
        rt_list_remove(&receive->queue);
        receive->state = RT_OP_RECALLING;
        return RT_PENDING;
    }
    /* Rule 7. */
    rt_receive_end(protocol, receive, receive->doom, NULL);
    return RT_CANCELLED;
}

/* Rule 8: a younger receive may already hold the next tensor. */
static bool may_hand_back(const rt_op *receive)
{
    return receive->doom == RT_CANCELLED &&
           (receive->forced || receive->topic->last_ticket == receive->number);
}

/* Whether the receive's own memory is free of the payload, or can still be kept free. */
static bool is_separable(const rt_landing *landing)
{
    return landing->buffer || landing->state == RT_LANDING_ACCEPTING ||
           (!rt_landing_exposes_out(landing) && !landing->started);
}

static bool hand_back(rt_protocol *protocol, rt_op *receive)
{
    rt_landing *landing = receive->landing;
    if (landing->state == RT_LANDING_ACCEPTING) {
        rt_landing_drop_buffer(protocol, landing);
        landing->state = RT_LANDING_ANNOUNCED;
    } else if (!landing->buffer &&
               !(landing->buffer = protocol->host->allocate(protocol, landing->size))) {
        return false;
    }
    rt_receive_end(protocol, receive, RT_CANCELLED, NULL);
    rt_landing_requeue(protocol, landing);
    return true;
}

static rt_status cancel_matched(rt_protocol *protocol, rt_op *receive)
{
    rt_landing *landing = receive->landing;
    if (is_separable(landing) && receive->doom != RT_CANCELLED) {
        rt_receive_end(protocol, receive, receive->doom, NULL);
        rt_landing_abandon(protocol, landing);
        return RT_CANCELLED;
    }
    if (is_separable(landing))
        return may_hand_back(receive) && hand_back(protocol, receive) ? RT_CANCELLED : RT_OK;
    if (landing->state != RT_LANDING_AWAITED)
        return RT_OK;
    /* A live sender is about to write, and one that does not answer is fenced. */
    if (!receive->asking)
        rt_protocol_ping(protocol, receive->peer);
    rt_receive_start_asking(protocol, receive);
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

static void doom_receive(rt_protocol *protocol, rt_op *receive, rt_status doom, const char *detail)
{
    rt_op_doom(receive, doom, detail);
    rt_receive_cancel(protocol, receive);
}

static void drop_unclaimed(rt_protocol *protocol, rt_landing *landing, rt_status doom)
{
    rt_channel *channel = landing->channel;
    if (doom == RT_CLOSED && rt_outlives_close(&protocol->members[channel->peer], landing->lead,
                                               landing->state == RT_LANDING_ANNOUNCED))
        return;
    if (doom == RT_CLOSED && landing->buffer)
        rt_report_discarded(protocol, channel->peer, &channel->topic->key);
    rt_landing_abandon(protocol, landing);
}

void rt_topic_clear(rt_protocol *protocol, rt_topic *topic, rt_status doom, const char *detail)
{
    RT_EACH (node, &topic->any_source)
        doom_receive(protocol, RT_OWNER(node, rt_op, queue), doom, detail);
    RT_EACH (of_topic, &topic->channels) {
        rt_channel *channel = RT_OWNER(of_topic, rt_channel, of_topic);
        RT_EACH (node, &channel->receives)
            doom_receive(protocol, RT_OWNER(node, rt_op, queue), doom, detail);
        RT_EACH (node, &channel->landings) {
            rt_landing *landing = RT_OWNER(node, rt_landing, of_channel);
            if (landing->receive)
                doom_receive(protocol, landing->receive, doom, detail);
            else if (rt_landing_is_queued(landing))
                drop_unclaimed(protocol, landing, doom);
        }
        rt_held_offer_drop(protocol, channel);
    }
    rt_topic_settle(protocol, topic);
}

/* Rule 12: a tensor that will never come keeps its place, so that no later one is taken for it. */
static void lose_landing(rt_protocol *protocol, rt_landing *landing)
{
    rt_op *receive = landing->receive;
    if (receive && receive->asking && may_hand_back(receive)) {
        rt_receive_end(protocol, receive, RT_CANCELLED, NULL);
        rt_landing_requeue(protocol, landing);
    } else if (receive) {
        receive->arrival = landing->arrival;
        rt_receive_end(protocol, receive, RT_PEER_LOST,
                       rt_member_loss(&protocol->members[receive->peer]));
    }
    rt_landing_enter(protocol, landing, RT_LANDING_LOST);
    rt_landing_drop_buffer(protocol, landing);
    if (!rt_landing_is_queued(landing))
        rt_landing_free(protocol, landing);
}

void rt_channel_lose(rt_protocol *protocol, rt_channel *channel)
{
    RT_EACH (node, &channel->landings) {
        rt_landing *landing = RT_OWNER(node, rt_landing, of_channel);
        if (landing->state != RT_LANDING_ARRIVED)
            lose_landing(protocol, landing);
    }
}
