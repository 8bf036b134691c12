/*
 * Pairs receives with tensors. No waiting receive could match a queued landing, except on a channel
 * whose oldest receive is still taking back its offer (rule 14).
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

void rt_receive_start_asking(rt_protocol *protocol, rt_op *receive)
{
    if (!receive->asking)
        protocol->members[receive->peer].asking++;
    receive->asking = true;
}

void rt_receive_stop_asking(rt_protocol *protocol, rt_op *receive)
{
    if (receive->asking)
        protocol->members[receive->peer].asking--;
    receive->asking = false;
}

void rt_receive_bind(rt_protocol *protocol, rt_op *receive, rt_landing *landing)
{
    rt_list_remove(&receive->queue);
    rt_landing_dequeue(landing);
    receive->state = RT_OP_MATCHED;
    receive->peer = landing->channel->peer;
    receive->landing = landing;
    landing->receive = receive;
    protocol->members[receive->peer].matched++;
    rt_note_match(&protocol->members[receive->peer], landing->lead);
}

void rt_receive_unbind(rt_protocol *protocol, rt_op *receive)
{
    if (receive->landing && receive->state == RT_OP_MATCHED)
        protocol->members[receive->peer].matched--;
    if (receive->landing)
        receive->landing->receive = NULL;
    receive->landing = NULL;
    rt_receive_stop_asking(protocol, receive);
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

/* A receive with `out` knows what it got, unless the tensor is dead. */
static bool needs_found(const rt_op *receive, rt_bytes description)
{
    return !rt_op_has_out(receive) || rt_description_is_dead(description);
}

/* The tensor has left the queue, so this must not fail: a long description changes hands. */
static void pass_description(rt_landing *landing, rt_op *receive)
{
    _Static_assert(sizeof receive->small_found >= sizeof landing->small_description, "must fit");
    if (landing->description.data == landing->small_description) {
        keep_found(receive, landing->description);
    } else {
        receive->found = landing->description;
        landing->description = (rt_bytes){0};
    }
}

static void deliver(rt_protocol *protocol, rt_landing *landing)
{
    rt_op *receive = landing->receive;
    if (needs_found(receive, landing->description))
        pass_description(landing, receive);
    receive->size = landing->size;
    receive->arrival = landing->arrival;
    receive->buffer = landing->buffer;
    landing->buffer = NULL;
    rt_receive_end(protocol, receive, RT_OK, NULL);
    rt_landing_free(protocol, landing);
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
    if (!rt_op_has_out(receive) && !(buffer = protocol->host->allocate(protocol, header->size))) {
        rt_unkeep(&receive->found, receive->small_found);
        return false;
    }
    rt_layout target = buffer ? rt_layout_flat(buffer->data, header->size) : receive->layout;
    rt_layout_write(&target, 0, header->payload, header->size);
    receive->buffer = buffer;
    receive->peer = peer;
    receive->size = header->size;
    receive->arrival = ++protocol->last_arrival;
    rt_note_match(&protocol->members[peer], protocol->members[peer].lead);
    rt_receive_end(protocol, receive, RT_OK, NULL);
    return true;
}

static void respond(rt_protocol *protocol, rt_landing *landing)
{
    int peer = landing->channel->peer;
    landing->state = RT_LANDING_ACCEPTING;
    if (!protocol->host->expose(protocol, peer, landing))
        return;
    landing->state = RT_LANDING_AWAITED;
    rt_message response = {
        .type = RT_BUFFER_RESPONSE,
        .number = landing->number,
        .size = landing->size,
        .place = landing->place,
    };
    rt_emit(protocol, peer, &response, NULL);
}

/* Rule 9: the tensor stays queued. */
static void refuse(rt_protocol *protocol, rt_op *receive, rt_landing *landing, rt_status status)
{
    receive->peer = landing->channel->peer;
    receive->size = landing->size;
    bool kept = keep_found(receive, landing->description);
    rt_receive_end(protocol, receive, kept ? status : RT_NO_MEMORY, NULL);
}

static void match(rt_protocol *protocol, rt_op *receive, rt_landing *landing)
{
    if (landing->state == RT_LANDING_LOST) {
        receive->peer = landing->channel->peer;
        receive->arrival = landing->arrival;
        rt_receive_end(protocol, receive, RT_PEER_LOST,
                       rt_member_loss(&protocol->members[receive->peer]));
        rt_landing_free(protocol, landing);
        return;
    }
    if (!rt_receive_accepts(receive, landing->description)) {
        refuse(protocol, receive, landing, RT_MISMATCH);
        return;
    }
    if (!landing->buffer && !rt_op_has_out(receive) &&
        !(landing->buffer = protocol->host->allocate(protocol, landing->size))) {
        refuse(protocol, receive, landing, RT_NO_MEMORY);
        return;
    }
    rt_receive_bind(protocol, receive, landing);
    if (landing->state == RT_LANDING_ARRIVED)
        deliver(protocol, landing);
    else if (landing->state == RT_LANDING_ANNOUNCED)
        respond(protocol, landing);
}

void rt_channel_match(rt_protocol *protocol, rt_channel *channel)
{
    while (!rt_list_empty(&channel->unclaimed)) {
        rt_op *receive = rt_oldest_receive(channel);
        if (!receive || (receive->landing && !rt_offer_take_back(protocol, receive)))
            return;
        match(protocol, receive, RT_FIRST(&channel->unclaimed, rt_landing, channel_queue));
    }
}

/* The first that no older receive is about to get. */
static rt_landing *first_for_any_source(const rt_topic *topic)
{
    RT_EACH (node, &topic->unclaimed) {
        rt_landing *landing = RT_OWNER(node, rt_landing, topic_queue);
        if (rt_list_empty(&landing->channel->receives))
            return landing;
    }
    return NULL;
}

static void receive_from_any(rt_protocol *protocol, rt_op *receive)
{
    rt_topic *topic = receive->topic;
    rt_list_append(&topic->any_source, &receive->queue);
    rt_landing *landing = first_for_any_source(topic);
    if (landing) {
        rt_channel *channel = landing->channel;
        match(protocol, receive, landing);
        rt_channel_prune(protocol, channel);
    } else if (protocol->size > 1 && protocol->absent == protocol->size - 1) {
        const rt_member *first_other = &protocol->members[protocol->rank == 0];
        rt_receive_end(protocol, receive, RT_PEER_LOST, rt_member_loss(first_other));
        rt_topic_prune(protocol, topic);
    }
}

static void receive_from(rt_protocol *protocol, rt_op *receive, rt_channel *channel)
{
    rt_member *member = &protocol->members[channel->peer];
    rt_list_append(&channel->receives, &receive->queue);
    if (!rt_list_empty(&channel->unclaimed))
        rt_channel_match(protocol, channel);
    else if (rt_member_is_absent(member))
        rt_receive_end(protocol, receive, RT_PEER_LOST, rt_member_loss(member));
    else
        rt_offer_make(protocol, channel);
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

void rt_protocol_exposed(rt_protocol *protocol, rt_landing *landing)
{
    if (landing->state == RT_LANDING_PREPARING)
        rt_offer_send(protocol, landing);
    else if (landing->state == RT_LANDING_ACCEPTING)
        respond(protocol, landing);
}

void rt_protocol_landed(rt_protocol *protocol, rt_landing *landing)
{
    rt_channel *channel = landing->channel;
    if (rt_path_is_pulled(landing->place.path)) {
        rt_message idle = {.type = RT_BUFFER_IDLE, .number = landing->number};
        rt_emit(protocol, channel->peer, &idle, NULL);
    }
    rt_landing_enter(protocol, landing, RT_LANDING_ARRIVED);
    if (landing->receive)
        deliver(protocol, landing);
    else if (!rt_landing_is_queued(landing))
        rt_landing_free(protocol, landing);
    rt_channel_prune(protocol, channel);
}
