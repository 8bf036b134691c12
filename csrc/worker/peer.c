/* Attaches a peer's lane, says goodbye on it, and drops it. */
#include "worker/peer.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "worker/lock.h"
#include "worker/report.h"
#include "worker/totals.h"

/* A beat is skipped after other traffic, so silence lasts at most two of them. */
enum {
    BEATS_PER_TIMEOUT = 8
};

/* The peer names its own time-out, and must not keep this process spinning by it. */
static const double shortest_beat = 1e-3;

int rt_peer_add(rt_engine *engine)
{
    rt_peer *peer = calloc(1, sizeof *peer);
    if (!peer || !rt_mover_add_link(&engine->mover, &peer->link, engine->peer_count)) {
        free(peer);
        return -1;
    }
    rt_list_init(&peer->dirty);
    rt_list_init(&peer->outbox);
    rt_list_init(&peer->failing);
    return engine->peer_count++;
}

static void count_link(rt_engine *engine, const rt_peer *peer, int change)
{
    engine->link_count += change;
    if (peer->same_host && peer->link.peer != engine->mover.options.rank)
        rt_cores_count_peer(&engine->mover.cores, &peer->link.cpus, change);
}

rt_status rt_peer_attach(rt_engine *engine, rt_peer *peer, rt_lane *lane,
                         const rt_attachment *terms, rt_error *error)
{
    rt_protocol *protocol = &engine->mover.protocol;
    if (engine->mover.closed || peer->link.lane) {
        rt_lane_destroy(lane);
        return rt_fail(error, RT_CLOSED, "the endpoint is closed, or has this link already");
    }
    if (terms->restarted || !peer->link.attachments) {
        rt_member_of(engine, peer)->lead = terms->lead > 0 ? (uint32_t)terms->lead : 0;
        rt_member_of(engine, peer)->behind = terms->lead < 0;
    }
    rt_member_of(engine, peer)->kept_by_peer = terms->credits_kept;
    bool guest = rt_member_of(engine, peer)->guest;
    if (terms->restarted || guest)
        rt_protocol_forget(protocol, peer->link.peer, guest);
    rt_count_bytes(engine, peer);
    if (guest) {
        peer->link.stats = (rt_peer_stats){0};
        peer->counted = (rt_byte_counts){0};
    }
    rt_link_attach(&peer->link, lane);
    peer->same_host = terms->same_host;
    peer->link.cpus = rt_cores_read_mask(&engine->mover.cores, terms->cpus);
    peer->beat_interval = fmax(terms->peer_timeout / BEATS_PER_TIMEOUT, shortest_beat);
    peer->last_heard = rt_now();
    peer->wanted = peer->said_last = false;
    count_link(engine, peer, 1);
    engine->next_tick = engine->next_beat = rt_sooner(engine->next_tick, peer->last_heard);
    if (lane->transport->start(lane) &&
        rt_protocol_link(protocol, peer->link.peer, lane->can.eager_limit, terms->headers_seen)) {
        rt_peer_activate(peer);
        return RT_OK;
    }
    rt_fail(error, RT_NO_MEMORY, "memory ran out, or it miscounts what it was sent");
    rt_peer_drop(engine, peer, RT_PEER_LOST, error->text);
    return RT_NO_MEMORY;
}

void rt_peer_want(rt_engine *engine, rt_peer *peer)
{
    rt_member *member = rt_member_of(engine, peer);
    if (member->state != RT_MEMBER_UNLINKED || peer->wanted || engine->mover.protocol.closing)
        return;
    peer->wanted = true;
    member->unreachable = false;
    rt_notify(engine, RT_NOTICE_WANTED, peer->link.peer, "");
}

void rt_peer_fail(rt_engine *engine, rt_peer *peer, const char *format, ...)
{
    if (rt_peer_is_failing(peer) || !peer->link.lane)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(peer->failure.text, sizeof peer->failure.text, format, arguments);
    va_end(arguments);
    peer->failing_turns = 0;
    rt_list_append(&engine->failing, &peer->failing);
    rt_peer_activate(peer);
}

void rt_peer_drop(rt_engine *engine, rt_peer *peer, rt_status status, const char *reason)
{
    int index = peer->link.peer;
    const rt_member *member = rt_member_of(engine, peer);
    bool left = member->state == RT_MEMBER_LEAVING || member->dismissed;
    if (left && strcmp(reason, RT_HUNG_UP) == 0)
        reason = rt_member_parting(member);
    rt_expect_delay();
    peer->link.lane->transport->fence(peer->link.lane);
    rt_protocol_lose(&engine->mover.protocol, index, status, reason);
    if (member->state == RT_MEMBER_UNLINKED) {
        rt_notify(engine, RT_NOTICE_REOPENING, index, "");
    } else if (status != RT_CLOSED && (member->dismissed || !peer->said_last) &&
               index != engine->mover.options.rank) {
        rt_notify(engine, left ? RT_NOTICE_LEFT : RT_NOTICE_LOST, index, reason);
        engine->totals.lost_peers += !left;
    }

    /* A queued message begins with its node. */
    RT_EACH (node, &peer->outbox)
        free(node);
    rt_list_init(&peer->outbox);
    free(peer->partial.data);
    peer->partial = (rt_buffer){0};
    peer->partial_length = peer->answer_bytes = 0;
    peer->cancel_pending_since = 0;
    rt_list_remove(&peer->failing);
    rt_link_detach(&peer->link);
    count_link(engine, peer, -1);
    rt_peer_touch(engine, peer);
    rt_wake_callers(engine, NULL);
}

/*
 * The side that stays is the one that hangs up, which tells the leaver that all has been read.
 * It first sees its own sends leave and complete, as they may trail the last GOODBYE.
 */
void rt_peer_part(rt_engine *engine, rt_peer *peer)
{
    rt_protocol *protocol = &engine->mover.protocol;
    bool finished = rt_member_of(engine, peer)->finished;
    if (!rt_protocol_is_parting(protocol, peer->link.peer) ||
        rt_protocol_busy(protocol, peer->link.peer))
        return;
    rt_lane *lane = peer->link.lane;
    if (finished) {
        if (rt_list_empty(&peer->outbox) &&
            (lane->transport->hang_up ?: lane->transport->flush)(lane))
            rt_peer_fail(engine, peer, "%s", rt_member_parting(rt_member_of(engine, peer)));
    } else if (!peer->said_last) {
        peer->said_last = true;
        rt_protocol_finish(protocol, peer->link.peer);
    }
}
