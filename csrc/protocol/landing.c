/* The receiver's records of tensors and offers. */
#include "protocol/internal.h"

static rt_member *member_of(rt_protocol *protocol, const rt_landing *landing)
{
    return &protocol->members[landing->channel->peer];
}

rt_landing *rt_protocol_landing(rt_protocol *protocol, int peer, uint32_t tag)
{
    rt_entry *entry = rt_table_find(&protocol->members[peer].landings_by_id, tag);
    return entry ? RT_OWNER(entry, rt_landing, by_id) : NULL;
}

rt_landing *rt_landing_by_id(rt_protocol *protocol, int peer, uint64_t id)
{
    rt_landing *landing = rt_protocol_landing(protocol, peer, (uint32_t)id);
    return landing && landing->place.buffer == id ? landing : NULL;
}

rt_landing *rt_landing_new(rt_protocol *protocol, rt_channel *channel, rt_landing_state state)
{
    rt_landing *landing = malloc(sizeof *landing);
    if (!landing)
        return NULL;
    /* Rule 4. Payload carries only the low half of an id, so that must be unique too. */
    uint64_t id = ++protocol->last_id;
    while (rt_protocol_landing(protocol, channel->peer, (uint32_t)id))
        id = ++protocol->last_id;
    *landing = (rt_landing){.state = state, .channel = channel, .place.buffer = id};
    rt_list_init(&landing->channel_queue);
    rt_list_init(&landing->topic_queue);
    rt_list_init(&landing->protocol_queue);
    rt_list_append(&channel->landings, &landing->of_channel);
    rt_table_insert(&member_of(protocol, landing)->landings_by_id, &landing->by_id, (uint32_t)id);
    return landing;
}

void rt_landing_enter(rt_protocol *protocol, rt_landing *landing, rt_landing_state state)
{
    rt_member *member = member_of(protocol, landing);
    if (landing->state == RT_LANDING_MOVING)
        member->arriving -= landing->size;
    if (state == RT_LANDING_MOVING)
        member->arriving += landing->size;
    landing->state = state;
}

bool rt_landing_describe(rt_protocol *protocol, rt_landing *landing, const rt_message *header)
{
    if (!rt_keep(&landing->description, header->description, landing->small_description,
                 sizeof landing->small_description))
        return false;
    landing->size = header->size;
    landing->number = header->number;
    landing->arrival = ++protocol->last_arrival;
    landing->lead = member_of(protocol, landing)->lead;
    rt_table_insert(&member_of(protocol, landing)->landings_by_number, &landing->by_number,
                    header->number);
    return true;
}

void rt_landing_unnumber(rt_protocol *protocol, rt_landing *landing)
{
    if (landing->number)
        rt_table_remove(&member_of(protocol, landing)->landings_by_number, &landing->by_number);
    landing->number = 0;
}

void rt_landing_enqueue(rt_protocol *protocol, rt_landing *landing)
{
    rt_list_append(&landing->channel->unclaimed, &landing->channel_queue);
    rt_list_append(&landing->channel->topic->unclaimed, &landing->topic_queue);
    rt_list_append(&protocol->unclaimed, &landing->protocol_queue);
}

/* `offset` is that of the queue's node. It looks from both ends, since its place is near one. */
static void insert_by_arrival(rt_list *queue, rt_landing *landing, size_t offset)
{
    rt_list *node = (rt_list *)((char *)landing + offset);
    rt_list *front = queue->next;
    rt_list *back = queue->previous;
    for (; front != queue; front = front->next, back = back->previous) {
        if (((rt_landing *)((char *)front - offset))->arrival > landing->arrival)
            break;
        if (((rt_landing *)((char *)back - offset))->arrival < landing->arrival) {
            front = back->next;
            break;
        }
    }
    rt_list_prepend(front->previous, node);
}

void rt_landing_requeue(rt_protocol *protocol, rt_landing *landing)
{
    rt_channel *channel = landing->channel;
    insert_by_arrival(&channel->unclaimed, landing, offsetof(rt_landing, channel_queue));
    insert_by_arrival(&channel->topic->unclaimed, landing, offsetof(rt_landing, topic_queue));
    rt_list_append(&protocol->unclaimed, &landing->protocol_queue);
}

void rt_landing_dequeue(rt_landing *landing)
{
    rt_list_remove(&landing->channel_queue);
    rt_list_remove(&landing->topic_queue);
    rt_list_remove(&landing->protocol_queue);
}

bool rt_landing_is_queued(const rt_landing *landing)
{
    return !rt_list_empty(&landing->channel_queue);
}

bool rt_landing_is_offer(const rt_landing *landing)
{
    return landing->channel->offer == landing;
}

bool rt_landing_exposes_out(const rt_landing *landing)
{
    return !landing->buffer && landing->place.path == RT_PATH_WRITE;
}

bool rt_landing_target(const rt_landing *landing, rt_layout *target)
{
    if (landing->buffer)
        *target = rt_layout_flat(landing->buffer->data, landing->size);
    else if (landing->receive)
        *target = landing->receive->layout;
    return landing->buffer || landing->receive;
}

void rt_landing_drop_buffer(rt_protocol *protocol, rt_landing *landing)
{
    if (landing->buffer)
        protocol->host->release(protocol, landing->buffer);
    landing->buffer = NULL;
}

void rt_room_release(rt_protocol *protocol, int peer, uint32_t room)
{
    rt_member *member = &protocol->members[peer];
    member->room_released += room;
    if (member->room_released - member->room_reported > protocol->room / 8)
        rt_protocol_heartbeat(protocol, peer);
}

void rt_landing_free(rt_protocol *protocol, rt_landing *landing)
{
    rt_member *member = member_of(protocol, landing);
    rt_landing_enter(protocol, landing, RT_LANDING_LOST);
    if (landing->room)
        rt_room_release(protocol, landing->channel->peer, landing->room);
    if (rt_landing_is_offer(landing))
        landing->channel->offer = NULL;
    rt_landing_unnumber(protocol, landing);
    rt_table_remove(&member->landings_by_id, &landing->by_id);
    rt_landing_dequeue(landing);
    rt_list_remove(&landing->of_channel);
    rt_landing_drop_buffer(protocol, landing);
    rt_unkeep(&landing->description, landing->small_description);
    free(landing);
}

void rt_landing_abandon(rt_protocol *protocol, rt_landing *landing)
{
    rt_landing_dequeue(landing);
    if (landing->state != RT_LANDING_AWAITED && landing->state != RT_LANDING_MOVING)
        rt_landing_free(protocol, landing);
}
