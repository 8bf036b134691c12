/* Receive descriptors: the receiver's records of tensors and offers. */
#include "protocol/internal.h"

enum {
    NEAR_AN_END = 64
};

static rt_member *member_of(rt_protocol *protocol, const rt_rdesc *rdesc)
{
    return rt_member_at(protocol, rdesc->channel->peer);
}

rt_rdesc *rt_protocol_rdesc(rt_protocol *protocol, int peer, uint32_t tag)
{
    rt_entry *entry = rt_table_find(&rt_member_at(protocol, peer)->rdescs_by_id, tag % RT_TAGS);
    return entry ? RT_OWNER(entry, rt_rdesc, by_id) : NULL;
}

rt_rdesc *rt_rdesc_by_id(rt_protocol *protocol, int peer, uint64_t id)
{
    rt_rdesc *rdesc = rt_protocol_rdesc(protocol, peer, (uint32_t)id);
    return rdesc && rdesc->rbuf.buffer == id ? rdesc : NULL;
}

rt_rdesc *rt_rdesc_new(rt_protocol *protocol, rt_channel *channel, rt_rdesc_state state)
{
    if (rt_member_at(protocol, channel->peer)->rdescs_by_id.count >= RT_TAGS - RT_TAGS / 8)
        return NULL;
    rt_rdesc *rdesc = RT_FIRST(&protocol->spare_rdescs, rt_rdesc, of_channel);
    if (rdesc) {
        rt_list_remove(&rdesc->of_channel);
        protocol->room_for_spares++;
    } else if (!(rdesc = malloc(sizeof *rdesc))) {
        return NULL;
    }
    /* Rule 4. Payload carries only the tag of an id, so that must be unique too. */
    uint64_t id = ++protocol->last_id;
    while (rt_protocol_rdesc(protocol, channel->peer, (uint32_t)id))
        id = ++protocol->last_id;
    *rdesc = (rt_rdesc){.state = state, .channel = channel, .rbuf.buffer = id};
    rt_list_init(&rdesc->channel_queue);
    rt_list_init(&rdesc->topic_queue);
    rt_list_init(&rdesc->protocol_queue);
    rt_list_append(&channel->rdescs, &rdesc->of_channel);
    rt_table_insert(&member_of(protocol, rdesc)->rdescs_by_id, &rdesc->by_id, id % RT_TAGS);
    return rdesc;
}

void rt_rdesc_enter(rt_protocol *protocol, rt_rdesc *rdesc, rt_rdesc_state state)
{
    rt_member *member = member_of(protocol, rdesc);
    if (rdesc->state == RT_RDESC_MOVING)
        member->arriving -= rdesc->size;
    if (state == RT_RDESC_MOVING)
        member->arriving += rdesc->size;
    rdesc->state = state;
}

bool rt_rdesc_describe(rt_protocol *protocol, rt_rdesc *rdesc, const rt_message *header)
{
    if (!rt_keep(&rdesc->description, header->description, rdesc->small_description,
                 sizeof rdesc->small_description))
        return false;
    if (header->ask) {
        rdesc->answer_cost = rt_credit_cost(&header->key, header->description, 0);
        member_of(protocol, rdesc)->answers_kept += rdesc->answer_cost;
    }
    rdesc->size = header->size;
    rdesc->number = header->number;
    rdesc->arrival = ++protocol->last_arrival;
    rdesc->lead = member_of(protocol, rdesc)->lead;
    rt_table_insert(&member_of(protocol, rdesc)->rdescs_by_number, &rdesc->by_number,
                    header->number);
    return true;
}

void rt_rdesc_unnumber(rt_protocol *protocol, rt_rdesc *rdesc)
{
    if (rdesc->number)
        rt_table_remove(&member_of(protocol, rdesc)->rdescs_by_number, &rdesc->by_number);
    rdesc->number = 0;
}

void rt_rdesc_enqueue(rt_protocol *protocol, rt_rdesc *rdesc)
{
    rt_list_append(&rdesc->channel->unexpected, &rdesc->channel_queue);
    rt_list_append(&rdesc->channel->topic->unexpected, &rdesc->topic_queue);
    rt_list_append(&protocol->unexpected, &rdesc->protocol_queue);
}

static uint64_t arrival_at(const rt_list *node, size_t offset)
{
    return ((const rt_rdesc *)((const char *)node - offset))->arrival;
}

/* `offset` is that of the queue's node. False if its place is near neither end, and it went last.
 */
static bool insert_by_arrival(rt_list *queue, rt_rdesc *rdesc, size_t offset)
{
    rt_list *node = (rt_list *)((char *)rdesc + offset);
    rt_list *front = queue->next;
    rt_list *back = queue->previous;
    for (int steps = 0; steps < NEAR_AN_END; steps++, front = front->next, back = back->previous) {
        bool at_front = front == queue || arrival_at(front, offset) > rdesc->arrival;
        if (at_front || arrival_at(back, offset) < rdesc->arrival) {
            rt_list_prepend(at_front ? front->previous : back, node);
            return true;
        }
    }
    rt_list_append(queue, node);
    return false;
}

void rt_rdesc_requeue(rt_protocol *protocol, rt_rdesc *rdesc)
{
    rt_topic *topic = rdesc->channel->topic;
    topic->unsorted |=
        !insert_by_arrival(&rdesc->channel->unexpected, rdesc, offsetof(rt_rdesc, channel_queue));
    topic->unsorted |=
        !insert_by_arrival(&topic->unexpected, rdesc, offsetof(rt_rdesc, topic_queue));
    rt_list_append(&protocol->unexpected, &rdesc->protocol_queue);
}

/* A radix sort, which needs no memory. */
void rt_topic_sort(rt_protocol *protocol, rt_topic *topic)
{
    rt_list ones;
    for (uint64_t bit = 1; bit && bit <= protocol->last_arrival; bit <<= 1) {
        rt_list_init(&ones);
        RT_EACH (node, &topic->unexpected) {
            if (RT_OWNER(node, rt_rdesc, topic_queue)->arrival & bit)
                rt_list_move(&ones, node);
        }
        RT_EACH (node, &ones)
            rt_list_move(&topic->unexpected, node);
    }
    RT_EACH (node, &topic->unexpected) {
        rt_rdesc *rdesc = RT_OWNER(node, rt_rdesc, topic_queue);
        rt_list_move(&rdesc->channel->unexpected, &rdesc->channel_queue);
    }
    topic->unsorted = false;
}

void rt_rdesc_dequeue(rt_rdesc *rdesc)
{
    rt_list_remove(&rdesc->channel_queue);
    rt_list_remove(&rdesc->topic_queue);
    rt_list_remove(&rdesc->protocol_queue);
}

bool rt_rdesc_is_queued(const rt_rdesc *rdesc)
{
    return !rt_list_empty(&rdesc->channel_queue);
}

bool rt_rdesc_is_offer(const rt_rdesc *rdesc)
{
    return rdesc->channel->offer == rdesc;
}

bool rt_rdesc_exposes_out(const rt_rdesc *rdesc)
{
    return !rdesc->buffer && rdesc->rbuf.path == RT_PATH_WRITE;
}

bool rt_rdesc_target(const rt_rdesc *rdesc, rt_layout *target)
{
    if (rdesc->buffer)
        *target = rt_layout_flat(rdesc->buffer->data, rdesc->size);
    else if (rdesc->receive)
        *target = rdesc->receive->layout;
    return rdesc->buffer || rdesc->receive;
}

void rt_rdesc_drop_buffer(rt_protocol *protocol, rt_rdesc *rdesc)
{
    if (rdesc->buffer)
        protocol->ops->release(protocol, rdesc->buffer);
    rdesc->buffer = NULL;
}

void rt_rdesc_free(rt_protocol *protocol, rt_rdesc *rdesc)
{
    rt_member *member = member_of(protocol, rdesc);
    rt_rdesc_enter(protocol, rdesc, RT_RDESC_LOST);
    member->answers_kept -= rdesc->answer_cost;
    if (rdesc->credits)
        rt_credits_release(protocol, rdesc->channel->peer, rdesc->credits);
    if (rt_rdesc_is_offer(rdesc))
        rdesc->channel->offer = NULL;
    rt_rdesc_unnumber(protocol, rdesc);
    rt_table_remove(&member->rdescs_by_id, &rdesc->by_id);
    rt_rdesc_dequeue(rdesc);
    rt_list_remove(&rdesc->of_channel);
    rt_rdesc_drop_buffer(protocol, rdesc);
    rt_unkeep(&rdesc->description, rdesc->small_description);
    if (protocol->room_for_spares) {
        protocol->room_for_spares--;
        rt_list_prepend(&protocol->spare_rdescs, &rdesc->of_channel);
    } else {
        free(rdesc);
    }
}

void rt_rdesc_abandon(rt_protocol *protocol, rt_rdesc *rdesc)
{
    rt_rdesc_dequeue(rdesc);
    if (rdesc->state != RT_RDESC_AWAITED && rdesc->state != RT_RDESC_MOVING)
        rt_rdesc_free(protocol, rdesc);
}
