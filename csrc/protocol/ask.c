/*
 * A receiver asks a sender with a backlog, by name, for what its receives wait for (rule 16).
 * Neither side remembers the other's names: whichever of the send and the receive is later speaks.
 */
#include "protocol/internal.h"

static bool needs_ask(const rt_member *member, const rt_channel *channel)
{
    return member->heard_its_backlog && !channel->asked && rt_list_empty(&channel->unexpected) &&
           rt_oldest_receive(channel);
}

/*
 * Sends a deferred ask, unless too many are unanswered. An answer costs no credits and may outlive
 * its receive, so while too many are kept, the receive must first outlast a ping.
 */
static bool try_ask(rt_protocol *protocol, rt_member *member, rt_channel *channel)
{
    if (member->asks >= protocol->most_asks)
        return false;
    if (member->answers_kept > protocol->credits &&
        member->pings_answered <= channel->deferred_at) {
        if (member->pings_answered == member->pings)
            rt_protocol_ping(protocol, channel->peer);
        return false;
    }
    rt_list_remove(&channel->of_deferred_asks);
    channel->asked = true;
    member->asks++;
    rt_message ask = {.type = RT_TENSOR_REQUEST, .ask = true, .key = channel->topic->key};
    rt_emit(protocol, channel->peer, &ask, NULL);
    return true;
}

void rt_channel_ask(rt_protocol *protocol, rt_channel *channel)
{
    rt_member *member = rt_member_at(protocol, channel->peer);
    if (!needs_ask(member, channel) || rt_channel_is_asked(channel))
        return;
    channel->deferred_at = member->pings;
    rt_list_append(&member->deferred_asks, &channel->of_deferred_asks);
    if (member->deferred_asks.next == &channel->of_deferred_asks)
        try_ask(protocol, member, channel);
}

void rt_channel_end_ask(rt_protocol *protocol, rt_channel *channel)
{
    rt_member_at(protocol, channel->peer)->asks -= channel->asked;
    channel->asked = false;
    rt_list_remove(&channel->of_deferred_asks);
}

void rt_asks_resume(rt_protocol *protocol, int peer)
{
    rt_member *member = rt_member_at(protocol, peer);
    rt_channel *channel;
    while ((channel = RT_FIRST(&member->deferred_asks, rt_channel, of_deferred_asks))) {
        if (!needs_ask(member, channel)) {
            rt_channel_end_ask(protocol, channel);
            rt_channel_give_up(protocol, channel);
            rt_channel_prune(protocol, channel);
        } else if (!try_ask(protocol, member, channel)) {
            return;
        }
    }
}

bool rt_topic_ask(rt_protocol *protocol, rt_topic *topic)
{
    for (int peer = 0; protocol->backlogs_heard && peer < protocol->count; peer++) {
        if (!rt_member_at(protocol, peer)->heard_its_backlog)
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
        if (rt_channel_is_asked(RT_OWNER(node, rt_channel, of_topic)))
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
        rt_channel_end_ask(protocol, channel);
        rt_channel_give_up(protocol, channel);
    }
    rt_channel_prune(protocol, channel);
    return unasked ? "an answer that was not asked for" : NULL;
}
