/*
 * Topics and channels. Each scope and key has one place in a cache, where its topic and one channel
 * outlast their use and serve the next step. The rest exist only while something refers to them.
 */
#include "protocol/internal.h"

uint64_t rt_text_hash(const rt_key *key)
{
    uint64_t hash = key->scope.length ? rt_hash_bytes(0, key->scope.data, key->scope.length) : 0;
    return rt_hash_bytes(hash, key->text.data, key->text.length);
}

uint64_t rt_key_hash(const rt_key *key, uint64_t text_hash)
{
    return key->has_step ? rt_hash_number(text_hash + 1, key->step) : text_hash;
}

static bool same_key(const rt_key *left, const rt_key *right)
{
    return left->has_step == right->has_step && (!left->has_step || left->step == right->step) &&
           rt_same_text(left, right);
}

static rt_topic *find_topic(rt_protocol *protocol, const rt_key *key, uint64_t hash)
{
    rt_topic *topic = protocol->cache[hash % RT_CACHED_TOPICS];
    if (topic && !topic->idle && topic->text_hash == hash && same_key(&topic->key, key))
        return topic;
    if (protocol->topics.count == 0)
        return NULL;
    rt_entry *entry = rt_table_find(&protocol->topics, rt_key_hash(key, hash));
    for (; entry; entry = rt_table_next(entry)) {
        topic = RT_OWNER(entry, rt_topic, by_key);
        if (same_key(&topic->key, key))
            return topic;
    }
    return NULL;
}

static void free_channel(rt_channel *channel)
{
    rt_list_remove(&channel->of_topic);
    rt_list_remove(&channel->of_member);
    free(channel);
}

static void free_topic(rt_topic *topic)
{
    RT_EACH (node, &topic->channels)
        free_channel(RT_OWNER(node, rt_channel, of_topic));
    rt_list_remove(&topic->of_protocol);
    free(topic);
}

void rt_topics_free(rt_protocol *protocol)
{
    RT_EACH (node, &protocol->all_topics)
        free_topic(RT_OWNER(node, rt_topic, of_protocol));
}

static rt_topic *make_topic(rt_protocol *protocol, const rt_key *key, uint64_t hash)
{
    rt_topic **place = &protocol->cache[hash % RT_CACHED_TOPICS];
    size_t capacity = rt_round_up(rt_key_length(key), 32);
    bool cached = (!*place || (*place)->idle) && capacity <= RT_LONGEST_CACHED_KEY;
    rt_topic *topic = malloc(sizeof *topic + capacity);
    if (!topic)
        return NULL;
    topic->capacity = cached ? capacity : 0;
    rt_list_init(&topic->channels);
    rt_list_init(&topic->any_source);
    rt_list_init(&topic->unexpected);
    topic->unsorted = false;
    rt_list_append(&protocol->all_topics, &topic->of_protocol);
    if (cached && *place)
        free_topic(*place);
    if (cached)
        *place = topic;
    else
        rt_table_insert(&protocol->topics, &topic->by_key, rt_key_hash(key, hash));
    return topic;
}

static rt_topic *open_topic(rt_protocol *protocol, const rt_key *key, uint64_t hash)
{
    rt_topic *topic = find_topic(protocol, key, hash);
    if (topic)
        return topic;
    rt_topic **place = &protocol->cache[hash % RT_CACHED_TOPICS];
    rt_topic **last = &protocol->cache[protocol->last_retired];
    /* Keys that are used once would otherwise fill the cache, and each touch cold memory. */
    if (!*place && *last && (*last)->idle) {
        *place = *last;
        *last = NULL;
    }
    topic = *place;
    if ((!topic || !topic->idle || topic->capacity < rt_key_length(key)) &&
        !(topic = make_topic(protocol, key, hash)))
        return NULL;
    topic->key = rt_key_put(&(char *){topic->text}, key);
    topic->text_hash = hash;
    topic->idle = false;
    topic->last_ticket = 0;
    rt_steps_add(&protocol->topics_by_step, &topic->by_step, &topic->key);
    return topic;
}

rt_topic *rt_topic_open(rt_protocol *protocol, const rt_key *key)
{
    return open_topic(protocol, key, rt_text_hash(key));
}

static bool is_unused(const rt_channel *channel)
{
    return rt_list_empty(&channel->receives) && rt_list_empty(&channel->rdescs) && !channel->held &&
           !rt_channel_is_asked(channel) && !rt_channel_in_our_backlog(channel);
}

/* The one that a cached topic keeps, or NULL. */
static rt_channel *spare_channel(const rt_topic *topic)
{
    rt_channel *channel = RT_FIRST(&topic->channels, rt_channel, of_topic);
    bool sole = channel && topic->channels.previous == &channel->of_topic;
    return topic->capacity && sole && is_unused(channel) ? channel : NULL;
}

static void retire(rt_protocol *protocol, rt_topic *topic)
{
    if (!rt_list_empty(&topic->any_source))
        return;
    rt_steps_remove(&protocol->topics_by_step, &topic->by_step);
    topic->idle = true;
    if (topic->capacity) {
        protocol->last_retired = topic->text_hash % RT_CACHED_TOPICS;
    } else {
        rt_table_remove(&protocol->topics, &topic->by_key);
        free_topic(topic);
    }
}

void rt_topic_prune(rt_protocol *protocol, rt_topic *topic)
{
    if (rt_list_empty(&topic->channels) || spare_channel(topic))
        retire(protocol, topic);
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
    rt_topic *topic = find_topic(protocol, key, rt_text_hash(key));
    return topic ? find_channel(topic, peer) : NULL;
}

rt_channel *rt_channel_open_hashed(rt_protocol *protocol, const rt_key *key, uint64_t text_hash,
                                   int peer)
{
    rt_topic *topic = open_topic(protocol, key, text_hash);
    if (!topic)
        return NULL;
    rt_channel *channel = find_channel(topic, peer);
    if (channel)
        return channel;
    if ((channel = spare_channel(topic))) {
        rt_list_remove(&channel->of_member);
    } else if ((channel = malloc(sizeof *channel))) {
        *channel = (rt_channel){.topic = topic};
        rt_list_init(&channel->receives);
        rt_list_init(&channel->unexpected);
        rt_list_init(&channel->rdescs);
        rt_list_init(&channel->sends);
        rt_list_init(&channel->of_backlog);
        rt_list_init(&channel->of_deferred_asks);
        rt_list_append(&topic->channels, &channel->of_topic);
    } else {
        rt_topic_prune(protocol, topic);
        return NULL;
    }
    channel->peer = peer;
    rt_list_append(&rt_member_at(protocol, peer)->channels, &channel->of_member);
    return channel;
}

rt_channel *rt_channel_open(rt_protocol *protocol, const rt_key *key, int peer)
{
    return rt_channel_open_hashed(protocol, key, rt_text_hash(key), peer);
}

/* A deferred ask lasts only as long as its receives. */
static void drop_stale_ask(rt_channel *channel)
{
    if (!rt_list_empty(&channel->of_deferred_asks) && !rt_oldest_receive(channel))
        rt_list_remove(&channel->of_deferred_asks);
}

void rt_channel_prune(rt_protocol *protocol, rt_channel *channel)
{
    rt_topic *topic = channel->topic;
    drop_stale_ask(channel);
    if (!is_unused(channel))
        return;
    if (spare_channel(topic)) {
        retire(protocol, topic);
    } else {
        free_channel(channel);
        rt_topic_prune(protocol, topic);
    }
}

void rt_topic_progress(rt_protocol *protocol, rt_topic *topic)
{
    RT_EACH (node, &topic->channels) {
        rt_channel *channel = RT_OWNER(node, rt_channel, of_topic);
        rt_channel_match(protocol, channel);
        rt_offer_make(protocol, channel);
        drop_stale_ask(channel);
        if (is_unused(channel) && !spare_channel(topic))
            free_channel(channel);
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
