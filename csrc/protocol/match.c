/*
 * Pairs receives with tensors. No waiting receive could match a queued receive descriptor, except
 * on a channel whose oldest receive is still taking back its offer (rule 14).
 */
#include "protocol/internal.h"

rt_op *rt_oldest_receive(const rt_channel *channel)
{
    rt_op *named = RT_FIRST(&channel->receives, rt_op, queue);
    rt_op *any = RT_FIRST(&channel->topic->any_source, rt_op, queue);
    return !named || (any && any->number < named->number) ? any : named;
}

bool rt_receive_accepts(const rt_op *receive, rt_bytes description)
{
    if (!rt_op_has_out(receive))
        return receive->dtypes == RT_ALL_DTYPES ||
               rt_description_within(description, receive->dtypes);
    return rt_description_is_dead(description) ||
           rt_description_equal(receive->description, description);
}

void rt_receive_set_cancel_pending(rt_protocol *protocol, rt_op *receive)
{
    if (!receive->cancel_pending)
        rt_member_at(protocol, receive->peer)->cancel_pending++;
    receive->cancel_pending = true;
}

void rt_receive_clear_cancel_pending(rt_protocol *protocol, rt_op *receive)
{
    if (receive->cancel_pending)
        rt_member_at(protocol, receive->peer)->cancel_pending--;
    receive->cancel_pending = false;
}

void rt_receive_bind(rt_protocol *protocol, rt_op *receive, rt_rdesc *rdesc)
{
    rt_list_remove(&receive->queue);
    rt_rdesc_dequeue(rdesc);
    receive->state = RT_OP_MATCHED;
    receive->peer = rdesc->channel->peer;
    receive->rdesc = rdesc;
    rdesc->receive = receive;
    rt_member_at(protocol, receive->peer)->matched++;
    rt_note_match(rt_member_at(protocol, receive->peer), rdesc->lead);
}

void rt_receive_unbind(rt_protocol *protocol, rt_op *receive)
{
    if (receive->rdesc && receive->state == RT_OP_MATCHED)
        rt_member_at(protocol, receive->peer)->matched--;
    if (receive->rdesc)
        receive->rdesc->receive = NULL;
    receive->rdesc = NULL;
    rt_receive_clear_cancel_pending(protocol, receive);
}

void rt_receive_end(rt_protocol *protocol, rt_op *receive, rt_status status, const char *detail)
{
    rt_receive_unbind(protocol, receive);
    rt_list_remove(&receive->queue);
    rt_op_end(protocol, receive, status, detail);
}

static bool keep_found(rt_op *receive, rt_bytes description)
{
    return rt_keep(&receive->found, description, receive->small_found, sizeof receive->small_found);
}

/* A receive with `out` knows what it got, unless the tensor is dead or has plain values. */
static bool needs_found(const rt_op *receive, rt_bytes description)
{
    return !rt_op_has_out(receive) || rt_description_is_dead(description) ||
           rt_description_is_tree(description);
}

/* The tensor has left the queue, so this must not fail: a long description changes hands. */
static void pass_description(rt_rdesc *rdesc, rt_op *receive)
{
    _Static_assert(sizeof receive->small_found >= sizeof rdesc->small_description, "must fit");
    if (rdesc->description.data == rdesc->small_description) {
        keep_found(receive, rdesc->description);
    } else {
        receive->found = rdesc->description;
        rdesc->description = (rt_bytes){0};
    }
}

static void deliver(rt_protocol *protocol, rt_rdesc *rdesc)
{
    rt_op *receive = rdesc->receive;
    if (needs_found(receive, rdesc->description))
        pass_description(rdesc, receive);
    receive->size = rdesc->size;
    receive->arrival = rdesc->arrival;
    receive->buffer = rdesc->buffer;
    rdesc->buffer = NULL;
    rt_receive_end(protocol, receive, RT_OK, NULL);
    rt_rdesc_free(protocol, rdesc);
}

/* The short way for an eager tensor that is expected. False leaves it to the long way. */
bool rt_receive_take_eager(rt_protocol *protocol, rt_op *receive, int peer,
                           const rt_message *header)
{
    if (receive->layout.on_gpu || !rt_receive_accepts(receive, header->description))
        return false;
    rt_buffer *buffer = NULL;
    if (needs_found(receive, header->description) && !keep_found(receive, header->description))
        return false;
    if (!rt_op_has_out(receive) && !(buffer = protocol->ops->allocate(protocol, header->size))) {
        rt_unkeep(&receive->found, receive->small_found);
        return false;
    }
    rt_layout target = buffer ? rt_layout_flat(buffer->data, header->size) : receive->layout;
    rt_layout_write(&target, 0, header->payload, header->size);
    receive->buffer = buffer;
    receive->peer = peer;
    receive->size = header->size;
    receive->arrival = ++protocol->last_arrival;
    rt_note_match(rt_member_at(protocol, peer), rt_member_at(protocol, peer)->lead);
    rt_receive_end(protocol, receive, RT_OK, NULL);
    return true;
}

static void respond(rt_protocol *protocol, rt_rdesc *rdesc)
{
    int peer = rdesc->channel->peer;
    rdesc->state = RT_RDESC_ACCEPTING;
    if (!protocol->ops->expose(protocol, peer, rdesc))
        return;
    rdesc->state = RT_RDESC_AWAITED;
    rt_message response = {
        .type = RT_BUFFER_RESPONSE,
        .number = rdesc->number,
        .size = rdesc->size,
        .rbuf = rdesc->rbuf,
    };
    rt_emit(protocol, peer, &response, NULL);
}

/* Rule 9: the tensor stays queued. */
static void refuse(rt_protocol *protocol, rt_op *receive, rt_rdesc *rdesc, rt_status status)
{
    receive->peer = rdesc->channel->peer;
    receive->size = rdesc->size;
    bool kept = keep_found(receive, rdesc->description);
    rt_receive_end(protocol, receive, kept ? status : RT_NO_MEMORY, NULL);
}

static void match(rt_protocol *protocol, rt_op *receive, rt_rdesc *rdesc)
{
    if (rdesc->state == RT_RDESC_LOST) {
        receive->peer = rdesc->channel->peer;
        receive->arrival = rdesc->arrival;
        rt_receive_end(protocol, receive, RT_PEER_LOST,
                       rt_member_loss(rt_member_at(protocol, receive->peer)));
        rt_rdesc_free(protocol, rdesc);
        return;
    }
    if (!rt_receive_accepts(receive, rdesc->description)) {
        refuse(protocol, receive, rdesc, RT_MISMATCH);
        return;
    }
    if (!rdesc->buffer && !rt_op_has_out(receive) &&
        !(rdesc->buffer = protocol->ops->allocate(protocol, rdesc->size))) {
        refuse(protocol, receive, rdesc, RT_NO_MEMORY);
        return;
    }
    rt_receive_bind(protocol, receive, rdesc);
    if (rdesc->state == RT_RDESC_ARRIVED)
        deliver(protocol, rdesc);
    else if (rdesc->state == RT_RDESC_ANNOUNCED)
        respond(protocol, rdesc);
}

void rt_channel_match(rt_protocol *protocol, rt_channel *channel)
{
    while (!rt_list_empty(&channel->unexpected)) {
        rt_op *receive = rt_oldest_receive(channel);
        if (!receive || (receive->rdesc && !rt_offer_take_back(protocol, receive)))
            return;
        if (channel->topic->unsorted)
            rt_topic_sort(protocol, channel->topic);
        match(protocol, receive, RT_FIRST(&channel->unexpected, rt_rdesc, channel_queue));
    }
    rt_channel_ask(protocol, channel);
}

/* The first that no older receive is about to get. */
static rt_rdesc *first_for_any_source(const rt_topic *topic)
{
    RT_EACH (node, &topic->unexpected) {
        rt_rdesc *rdesc = RT_OWNER(node, rt_rdesc, topic_queue);
        if (rt_list_empty(&rdesc->channel->receives))
            return rdesc;
    }
    return NULL;
}

static void receive_from_any(rt_protocol *protocol, rt_op *receive)
{
    rt_topic *topic = receive->topic;
    rt_list_append(&topic->any_source, &receive->queue);
    if (topic->unsorted)
        rt_topic_sort(protocol, topic);
    rt_rdesc *rdesc = first_for_any_source(topic);
    if (rdesc) {
        rt_channel *channel = rdesc->channel;
        match(protocol, receive, rdesc);
        rt_channel_prune(protocol, channel);
    } else if (!rt_topic_ask(protocol, topic)) {
        rt_receive_end(protocol, receive, RT_NO_MEMORY, NULL);
        rt_topic_prune(protocol, topic);
    } else if (rt_why_deserted(protocol) && !rt_topic_is_asked(topic)) {
        rt_receive_end(protocol, receive, RT_PEER_LOST, rt_why_deserted(protocol));
        rt_topic_prune(protocol, topic);
    }
}

static void receive_from(rt_protocol *protocol, rt_op *receive, rt_channel *channel)
{
    rt_member *member = rt_member_at(protocol, channel->peer);
    rt_list_append(&channel->receives, &receive->queue);
    if (!rt_list_empty(&channel->unexpected)) {
        rt_channel_match(protocol, channel);
    } else {
        rt_offer_make(protocol, channel);
        rt_channel_ask(protocol, channel);
        if (rt_member_is_absent(member) && !rt_channel_is_asked(channel))
            rt_receive_end(protocol, receive, RT_PEER_LOST, rt_member_loss(member));
    }
    rt_channel_prune(protocol, channel);
}

void rt_protocol_receive(rt_protocol *protocol, rt_op *receive)
{
    receive->state = RT_OP_WAITING;
    if (rt_op_refused(protocol, receive))
        return;
    rt_channel *channel = NULL;
    if (receive->peer == RT_ANY_PEER)
        receive->topic = rt_topic_open(protocol, &receive->key);
    else if ((channel = rt_channel_open(protocol, &receive->key, receive->peer)))
        receive->topic = channel->topic;
    if (!receive->topic) {
        rt_op_end(protocol, receive, RT_NO_MEMORY, NULL);
        return;
    }
    receive->channel = channel;
    receive->number = ++protocol->last_ticket;
    receive->topic->last_ticket = receive->number;
    if (channel)
        receive_from(protocol, receive, channel);
    else
        receive_from_any(protocol, receive);
}

void rt_protocol_exposed(rt_protocol *protocol, rt_rdesc *rdesc)
{
    if (rdesc->state == RT_RDESC_PREPARING)
        rt_offer_send(protocol, rdesc);
    else if (rdesc->state == RT_RDESC_ACCEPTING)
        respond(protocol, rdesc);
}

void rt_protocol_landed(rt_protocol *protocol, rt_rdesc *rdesc)
{
    rt_channel *channel = rdesc->channel;
    if (rt_path_is_pulled(rdesc->rbuf.path)) {
        rt_message idle = {.type = RT_BUFFER_IDLE, .number = rdesc->number};
        rt_emit(protocol, channel->peer, &idle, NULL);
    }
    rt_rdesc_enter(protocol, rdesc, RT_RDESC_ARRIVED);
    if (rdesc->receive)
        deliver(protocol, rdesc);
    else if (!rt_rdesc_is_queued(rdesc))
        rt_rdesc_free(protocol, rdesc);
    rt_channel_prune(protocol, channel);
}
