/* Queues tensors that come from no header: from an ended receive, or from a closed endpoint. */
#include "protocol/internal.h"

bool rt_protocol_can_receive(rt_protocol *protocol, const rt_key *key)
{
    return !protocol->closing && !rt_aborted_find(protocol, key);
}

/* A descriptor that is in no queue yet: a tombstone, if there is no buffer. NULL without memory. */
static rt_rdesc *make(rt_protocol *protocol, int peer, const rt_key *key, rt_bytes description,
                      rt_buffer *buffer, uint64_t size)
{
    rt_channel *channel = rt_channel_open(protocol, key, peer);
    if (!channel)
        return NULL;
    rt_rdesc *rdesc = rt_rdesc_new(protocol, channel, buffer ? RT_RDESC_ARRIVED : RT_RDESC_LOST);
    if (rdesc && rt_keep(&rdesc->description, description, rdesc->small_description,
                         sizeof rdesc->small_description)) {
        rdesc->buffer = buffer;
        rdesc->size = size;
        return rdesc;
    }
    if (rdesc)
        rt_rdesc_free(protocol, rdesc);
    rt_channel_prune(protocol, channel);
    return NULL;
}

/* Rule 14. */
uint64_t rt_protocol_restore(rt_protocol *protocol, const rt_op *receive, rt_buffer *buffer)
{
    if (!rt_protocol_can_receive(protocol, &receive->key))
        return 0;
    rt_bytes description = receive->found.length ? receive->found : receive->description;
    rt_rdesc *rdesc =
        make(protocol, receive->peer, &receive->key, description, buffer, receive->size);
    if (!rdesc)
        return 0;
    uint64_t id = rdesc->rbuf.buffer;
    rdesc->arrival = receive->arrival;
    rt_rdesc_requeue(protocol, rdesc);
    rt_topic_progress(protocol, rdesc->channel->topic);
    return id;
}

bool rt_protocol_reclaim(rt_protocol *protocol, int peer, uint64_t id)
{
    rt_rdesc *rdesc = rt_rdesc_by_id(protocol, peer, id);
    if (!rdesc)
        return false;
    rt_topic *topic = rdesc->channel->topic;
    rt_rdesc_free(protocol, rdesc);
    rt_topic_progress(protocol, topic);
    return true;
}

/* Rule 15. Nothing can have been posted or linked yet. */
bool rt_protocol_inherit(rt_protocol *protocol, rt_protocol *predecessor)
{
    RT_EACH (node, &predecessor->unexpected) {
        rt_rdesc *old = RT_OWNER(node, rt_rdesc, protocol_queue);
        rt_channel *channel = old->channel;
        rt_rdesc *rdesc = make(protocol, channel->peer, &channel->topic->key, old->description,
                               old->buffer, old->size);
        if (!rdesc)
            return false;
        rdesc->arrival = ++protocol->last_arrival;
        rdesc->lead = old->lead - 1;
        rdesc->credits = old->credits;
        rt_member_at(protocol, channel->peer)->credits_taken += old->credits;
        rt_rdesc_enqueue(protocol, rdesc);
        old->buffer = NULL;
        rt_rdesc_free(predecessor, old);
        rt_channel_prune(predecessor, channel);
    }
    return true;
}
