/* Topics and channels exist only while something refers to them. */
#include "protocol/internal.h"

uint64_t rt_text_hash(const rt_key *key)
{
    uint64_t hash = key->scope.length ? rt_hash_bytes(0, key->scope.data, key->scope.length) : 0;
    return rt_hash_bytes(hash, key->text.data, key->text.length);
}

static uint64_t with_step(uint64_t hash, const rt_key *key)
{
    return key->has_step ? rt_hash_number(hash + 1, key->step) : hash;
}

uint64_t rt_key_hash(const rt_key *key)
{
    return with_step(rt_text_hash(key), key);
}

static bool same_key(const rt_key *left, const rt_key *right)
{
    return left->has_step == right->has_step && (!left->has_step || left->step == right->step) &&
           rt_bytes_equal(left->text, right->text) && rt_bytes_equal(left->scope, right->scope);
}

static rt_topic *find_topic(rt_protocol *protocol, const rt_key *key, uint64_t hash)
{
    rt_entry *entry = rt_table_find(&protocol->topics, hash);
    for (; entry; entry = rt_table_next(entry)) {
        rt_topic *topic = RT_OWNER(entry, rt_topic, by_key);
        if (same_key(&topic->key, key))
            return topic;
    }
    return NULL;
}

rt_topic *rt_topic_open(rt_protocol *protocol, const rt_key *key)
{
    uint64_t hash = rt_text_hash(key);
    rt_topic *topic = find_topic(protocol, key, with_step(hash, key));
    if (topic || !(topic = malloc(sizeof *topic + rt_key_length(key))))
        return topic;
    char *cursor = topic->text;
    topic->key = rt_key_put(&cursor, key);
    topic->text_hash = hash;
    topic->last_ticket = 0;
    rt_list_init(&topic->channels);
    rt_list_init(&topic->any_source);
    rt_list_init(&topic->unexpected);
    rt_list_append(&protocol->all_topics, &topic->of_protocol);
    rt_steps_add(&protocol->topics_by_step, &topic->by_step, &topic->key);
    rt_table_insert(&protocol->topics, &topic->by_key, with_step(hash, key));
    return topic;
}

void rt_topic_prune(rt_protocol *protocol, rt_topic *topic)
{
    if (!rt_list_empty(&topic->channels) || !rt_list_empty(&topic->any_source))
        return;
    rt_table_remove(&protocol->topics, &topic->by_key);
    rt_list_remove(&topic->of_protocol);
    rt_steps_remove(&protocol->topics_by_step, &topic->by_step);
    free(topic);
}

static rt_channel *find_channel(rt_topic *topic, int peer)
{
    RT_EACH (node, &topic->channels) {
        rt_channel *channel = RT_OWNER(node, rt_channel, of_topic);
        if (channel->peer == peer)
            return channel;
    }
    return NULL;
}

rt_channel *rt_channel_find(rt_protocol *protocol, const rt_key *key, int peer)
{
    rt_topic *topic = find_topic(protocol, key, rt_key_hash(key));
    return topic ? find_channel(topic, peer) : NULL;
}

rt_channel *rt_channel_open(rt_protocol *protocol, const rt_key *key, int peer)
{
    rt_topic *topic = rt_topic_open(protocol, key);
    if (!topic)
        return NULL;
    rt_channel *channel = find_channel(topic, peer);
    if (channel)
        return channel;
    channel = malloc(sizeof *channel);
    if (!channel) {
        rt_topic_prune(protocol, topic);
        return NULL;
    }
    *channel = (rt_channel){.topic = topic, .peer = peer};
    rt_list_init(&channel->receives);
    rt_list_init(&channel->unexpected);
    rt_list_init(&channel->rdescs);
    rt_list_init(&channel->sends);
    rt_list_init(&channel->of_backlog);
    rt_list_append(&topic->channels, &channel->of_topic);
    rt_list_append(&rt_member_at(protocol, peer)->channels, &channel->of_member);
    return channel;
}

static bool free_if_unused(rt_channel *channel)
{
    if (channel->held || channel->asked || rt_channel_has_backlog(channel) ||
        !rt_list_empty(&channel->receives) || !rt_list_empty(&channel->rdescs))
        return false;
    rt_list_remove(&channel->of_topic);
    rt_list_remove(&channel->of_member);
    free(channel);
    return true;
}

void rt_channel_prune(rt_protocol *protocol, rt_channel *channel)
{
    rt_topic *topic = channel->topic;
    if (free_if_unused(channel))
        rt_topic_prune(protocol, topic);
}

void rt_topic_progress(rt_protocol *protocol, rt_topic *topic)
{
    RT_EACH (node, &topic->channels) {
        rt_channel *channel = RT_OWNER(node, rt_channel, of_topic);
        rt_channel_match(protocol, channel);
        rt_offer_make(protocol, channel);
        free_if_unused(channel);
    }
    rt_topic_prune(protocol, topic);
}

void rt_protocol_unexpected(rt_protocol *protocol, size_t limit,
                            void (*visit)(void *context, int peer, const rt_key *key),
                            void *context)
{
    RT_EACH (node, &protocol->unexpected) {
        const rt_channel *channel = RT_OWNER(node, rt_rdesc, protocol_queue)->channel;
        if (limit-- == 0)
            return;
        visit(context, channel->peer, &channel->topic->key);
    }
}
