/* The receiver's offers of a buffer, made before the tensor is known to exist. */
#include "protocol/internal.h"

static rt_size_hint *set_of(rt_protocol *protocol, const rt_channel *channel, uint64_t *hash)
{
    *hash = rt_hash_number(channel->topic->text_hash, (uint64_t)channel->peer);
    return &protocol->hints[*hash % (RT_SIZE_HINTS / RT_HINT_WAYS) * RT_HINT_WAYS];
}

static rt_size_hint *hint_in(rt_size_hint *set, uint64_t hash)
{
    for (int way = 0; way < RT_HINT_WAYS; way++) {
        if (set[way].hash == hash)
            return &set[way];
    }
    return NULL;
}

void rt_hint_record(rt_protocol *protocol, const rt_channel *channel, uint64_t size)
{
    uint64_t hash;
    rt_size_hint *set = set_of(protocol, channel, &hash);
    rt_size_hint *hint = hint_in(set, hash);
    /* A small tensor needs no offer, so it evicts no other key's hint. */
    if (!hint && size > rt_member_at(protocol, channel->peer)->eager_limit) {
        memmove(set + 1, set, (RT_HINT_WAYS - 1) * sizeof *set);
        hint = set;
    }
    if (hint)
        *hint = (rt_size_hint){hash, size};
}

static uint64_t expected_size(rt_protocol *protocol, const rt_op *receive)
{
    if (rt_op_has_out(receive))
        return receive->layout.size;
    uint64_t hash;
    rt_size_hint *set = set_of(protocol, receive->channel, &hash);
    const rt_size_hint *hint = hint_in(set, hash);
    return hint ? hint->size : 0;
}

void rt_offer_send(rt_protocol *protocol, rt_rdesc *offer)
{
    rt_channel *channel = offer->channel;
    if (!protocol->ops->expose(protocol, channel->peer, offer))
        return;
    offer->state = RT_RDESC_OFFERED;
    rt_message request = {
        .type = RT_TENSOR_REQUEST,
        .key = channel->topic->key,
        .number = rt_member_at(protocol, channel->peer)->headers_seen,
        .size = offer->size,
        .rbuf = offer->rbuf,
        .description = offer->receive->description,
    };
    /* No offer may follow our GOODBYE. */
    if (!rt_member_at(protocol, channel->peer)->dismissed)
        rt_emit(protocol, channel->peer, &request, NULL);
}

/* Rule 4. An offer only saves time, so one that cannot be made is no error. */
void rt_offer_make(rt_protocol *protocol, rt_channel *channel)
{
    rt_member *member = rt_member_at(protocol, channel->peer);
    rt_op *receive = rt_oldest_receive(channel);
    if (channel->offer || !receive || receive->peer == RT_ANY_PEER ||
        member->state != RT_MEMBER_LINKED)
        return;
    uint64_t size = expected_size(protocol, receive);
    if (size <= member->eager_limit)
        return;
    rt_rdesc *offer = rt_rdesc_new(protocol, channel, RT_RDESC_PREPARING);
    if (!offer)
        return;
    if (!rt_op_has_out(receive) && !(offer->buffer = protocol->ops->allocate(protocol, size))) {
        rt_rdesc_free(protocol, offer);
        return;
    }
    offer->size = offer->buffer ? offer->buffer->capacity : size;
    offer->receive = receive;
    receive->rdesc = offer;
    channel->offer = offer;
    rt_offer_send(protocol, offer);
}

static void recall(rt_protocol *protocol, rt_rdesc *offer)
{
    offer->state = RT_RDESC_RECALLED;
    rt_message cancel = {
        .type = RT_CANCEL,
        .key = offer->channel->topic->key,
        .rbuf.buffer = offer->rbuf.buffer,
    };
    rt_emit(protocol, offer->channel->peer, &cancel, NULL);
}

bool rt_offer_take_back(rt_protocol *protocol, rt_op *receive)
{
    rt_rdesc *offer = receive->rdesc;
    if (offer->state == RT_RDESC_PREPARING) {
        rt_offer_void(protocol, offer->channel);
        return true;
    }
    if (offer->state == RT_RDESC_OFFERED)
        recall(protocol, offer);
    if (rt_rdesc_exposes_out(offer)) {
        rt_receive_set_cancel_pending(protocol, receive);
        return false;
    }
    rt_receive_unbind(protocol, receive);
    return true;
}

/* For an offer that the sender can no longer use. */
void rt_offer_void(rt_protocol *protocol, rt_channel *channel)
{
    rt_rdesc *offer = channel->offer;
    if (!offer)
        return;
    rt_op *receive = offer->receive;
    /* Rule 6. */
    if (receive && receive->state == RT_OP_RECALLING)
        rt_receive_end(protocol, receive, receive->cancel_reason, NULL);
    else if (receive)
        rt_receive_unbind(protocol, receive);
    rt_rdesc_free(protocol, offer);
}

void rt_on_cancel_ack(rt_protocol *protocol, int peer, const rt_message *message)
{
    rt_member *member = rt_member_at(protocol, peer);
    if (message->rbuf.buffer == 0 && member->pings_answered < member->pings)
        member->pings_answered++;
    rt_rdesc *offer = rt_rdesc_by_id(protocol, peer, message->rbuf.buffer);
    /* Rule 5. */
    if (!offer || offer->state != RT_RDESC_RECALLED)
        return;
    rt_channel *channel = offer->channel;
    rt_offer_void(protocol, channel);
    rt_topic_progress(protocol, channel->topic);
}
