/* Snapshots, for stats() and for messages that say what is awaited. */
#include "transport/bond.h"
#include "worker/job.h"
#include "worker/lock.h"

void rt_engine_peer_stats(rt_engine *engine, int index, rt_peer_stats *stats)
{
    *stats = (rt_peer_stats){0};
    if (engine->inert || index < 0 || index >= engine->peer_count)
        return;
    rt_lock(engine);
    rt_peer *peer = rt_peer_at(engine, index);
    *stats = peer->link.stats;
    stats->linked = rt_member_of(engine, peer)->state == RT_MEMBER_LINKED &&
                    !rt_member_of(engine, peer)->dismissed;
    stats->backlogged = rt_member_of(engine, peer)->heard_its_backlog;
    stats->headers_seen = rt_member_of(engine, peer)->headers_seen;
    stats->credits_kept = rt_member_of(engine, peer)->credits_taken;
    /* A live peer speaks at least four times in each time-out. */
    double silence = rt_now() - peer->last_heard;
    if (peer->link.lane && silence > 0.3 * engine->mover.options.peer_timeout)
        stats->silence = silence;
    stats->bytes_staged += peer->link.lane ? peer->link.lane->staged : 0;
    rt_unlock(engine);
}

int rt_engine_rail_stats(rt_engine *engine, int index, rt_rail_stats stats[RT_MAX_RAILS])
{
    if (engine->inert || index < 0 || index >= engine->peer_count)
        return 0;
    rt_lock(engine);
    const rt_lane *lane = rt_peer_at(engine, index)->link.lane;
    int count = lane ? rt_lane_rail_stats(lane, stats) : 0;
    rt_unlock(engine);
    return count;
}

/* Without `items` it only measures. */
typedef struct listing {
    rt_item *items;
    char *text;
    size_t count;
    size_t text_length;
} listing;

static void add(listing *listing, rt_item item)
{
    if (listing->items) {
        item.key = rt_key_put(&listing->text, &item.key);
        listing->items[listing->count] = item;
    }
    listing->count++;
    listing->text_length += rt_key_length(&item.key);
}

static void add_unexpected(void *listing, int peer, const rt_key *key)
{
    add(listing, (rt_item){RT_ITEM_UNEXPECTED, *key, peer, 0});
}

static void add_all(rt_engine *engine, listing *listing)
{
    double now = rt_now();
    RT_EACH (node, &engine->pending) {
        const rt_transfer *transfer = RT_OWNER(node, rt_transfer, queue);
        const rt_op *op = &transfer->payload.op;
        rt_item_kind kind = op->sending ? RT_ITEM_SEND : RT_ITEM_RECEIVE;
        if (!transfer->unlisted)
            add(listing, (rt_item){kind, op->key, op->peer, now - transfer->started});
    }
    RT_EACH (node, &engine->jobs) {
        const rt_job *job = RT_OWNER(node, rt_job, of_engine);
        const rt_op *op = job->cancel && job->proxy ? &job->proxy->payload.op : NULL;
        if (op)
            add(listing, (rt_item){RT_ITEM_FETCH, op->key, op->peer, now - job->proxy->started});
    }
    rt_protocol_unexpected(&engine->mover.protocol, SIZE_MAX, add_unexpected, listing);
}

rt_item *rt_engine_list(rt_engine *engine, size_t *count)
{
    listing measured = {0};
    listing filled = {0};
    *count = 0;
    if (engine->inert)
        return NULL;
    rt_lock(engine);
    add_all(engine, &measured);
    filled.items = malloc(measured.count * sizeof(rt_item) + measured.text_length + 1);
    if (filled.items) {
        filled.text = (char *)(filled.items + measured.count);
        add_all(engine, &filled);
    }
    rt_unlock(engine);
    *count = filled.count;
    return filled.items;
}

size_t rt_engine_count(rt_engine *engine, rt_item_kind kind, int peer, rt_bytes scope)
{
    size_t count = 0;
    if (engine->inert)
        return 0;
    rt_lock(engine);
    RT_EACH (node, &engine->pending) {
        const rt_op *op = &RT_OWNER(node, rt_transfer, queue)->payload.op;
        count += op->sending == (kind == RT_ITEM_SEND) && op->peer == peer &&
                 rt_bytes_equal(op->key.scope, scope);
    }
    rt_unlock(engine);
    return count;
}
