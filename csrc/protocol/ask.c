/*
 * A receiver asks a sender with a backlog, by name, for what its receives wait for (rule 16).
 * Neither side remembers the other's names: whichever of the send and the receive is later speaks.
 */
#include "protocol/internal.h"

void rt_channel_ask(rt_protocol *protocol, rt_channel *channel)
{
    if (!rt_member_at(protocol, channel->peer)->backlogged || channel->asked ||
        !rt_list_empty(&channel->unexpected) || !rt_oldest_receive(channel))
        return;
    channel->asked = true;
    rt_message ask = {.type = RT_TENSOR_REQUEST, .ask = true, .key = channel->topic->key};
    rt_emit(protocol, channel->peer, &ask, NULL);
}

bool rt_topic_ask(rt_protocol *protocol, rt_topic *topic)
{
    for (int peer = 0; protocol->backlogged && peer < protocol->count; peer++) {
        if (!rt_member_at(protocol, peer)->backlogged)
            continue;
        rt_channel *channel = rt_channel_open(protocol, &topic->key, peer);
        if (!channel)
            return false;
        rt_channel_ask(protocol, channel);
    }
    return true;
}

bool rt_topic_is_asked(const rt_topic *topic)
{
    RT_EACH (node, &topic->channels) {
        if (RT_OWNER(node, rt_channel, of_topic)->asked)
            return true;
    }
    return false;
}

const char *rt_on_named_ack(rt_protocol *protocol, int peer, const rt_message *ack)
{
    rt_channel *channel = rt_channel_open(protocol, &ack->key, peer);
    if (!channel)
        return rt_out_of_memory;
    bool unasked = ack->ask && !channel->asked;
    if (!ack->ask) {
        rt_channel_ask(protocol, channel);
    } else if (channel->asked) {
        channel->asked = false;
        rt_channel_give_up(protocol, channel);
    }
    rt_channel_prune(protocol, channel);
    return unasked ? "an answer that was not asked for" : NULL;
}
