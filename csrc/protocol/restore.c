/* Queues tensors that come from no header: from an ended receive, or from a closed endpoint. */
#include "protocol/internal.h"

bool rt_protocol_can_receive(rt_protocol *protocol, const rt_key *key)
{
    return !protocol->closing && !rt_aborted_find(protocol, key);
}

/* A landing that is in no queue yet. Without a buffer it is a tombstone. NULL without memory. */
static rt_landing *make(rt_protocol *protocol, int peer, const rt_key *key, rt_bytes description,
                        rt_buffer *buffer, uint64_t size)
{
    rt_channel *channel = rt_channel_open(protocol, key, peer);
    if (!channel)
        return NULL;
    rt_landing *landing =
        rt_landing_new(protocol, channel, buffer ? RT_LANDING_ARRIVED : RT_LANDING_LOST);
    if (landing && rt_keep(&landing->description, description, landing->small_description,
                           sizeof landing->small_description)) {
        landing->buffer = buffer;
        landing->size = size;
        return landing;
    }
    if (landing)
        rt_landing_free(protocol, landing);
    rt_channel_prune(protocol, channel);
    return NULL;
}

/* Rule 14. */
uint64_t rt_protocol_restore(rt_protocol *protocol, const rt_op *receive, rt_buffer *buffer)
{
    if (!rt_protocol_can_receive(protocol, &receive->key))
        return 0;
    rt_bytes description = receive->found.length ? receive->found : receive->description;
    rt_landing *landing =
        make(protocol, receive->peer, &receive->key, description, buffer, receive->size);
    if (!landing)
        return 0;
    uint64_t id = landing->place.buffer;
    landing->arrival = receive->arrival;
    rt_landing_requeue(protocol, landing);
    rt_topic_settle(protocol, landing->channel->topic);
    return id;
}

bool rt_protocol_reclaim(rt_protocol *protocol, int peer, uint64_t id)
{
    rt_landing *landing = rt_landing_by_id(protocol, peer, id);
    if (!landing)
        return false;
    rt_topic *topic = landing->channel->topic;
    rt_landing_free(protocol, landing);
    rt_topic_settle(protocol, topic);
    return true;
}

/* Rule 15. Nothing can have been posted or linked yet. */
bool rt_protocol_inherit(rt_protocol *protocol, rt_protocol *predecessor)
{
    RT_EACH (node, &predecessor->unclaimed) {
        rt_landing *old = RT_OWNER(node, rt_landing, protocol_queue);
        rt_channel *channel = old->channel;
        rt_landing *landing = make(protocol, channel->peer, &channel->topic->key, old->description,
                                   old->buffer, old->size);
        if (!landing)
            return false;
        landing->arrival = ++protocol->last_arrival;
        landing->lead = old->lead - 1;
        rt_landing_enqueue(protocol, landing);
        old->buffer = NULL;
        rt_landing_free(predecessor, old);
        rt_channel_prune(predecessor, channel);
    }
    return true;
}
