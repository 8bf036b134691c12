/* Sends heartbeats, and deals with a peer that is silent, or stalls what was asked to end. */
#include <math.h>

#include "worker/job.h"
#include "worker/peer.h"

/* A ping unanswered for this long is enough for what loses no tensor. */
static const double stall_time = 0.5;
/* The most that one probe counts, so that a pause of this process is not held against the peer. */
static const double longest_probe = 0.2;
static const double stall_check_interval = 0.1;

double rt_patience(const rt_engine *engine)
{
    double timeout = engine->mover.options.peer_timeout;
    return timeout > 30 && isfinite(timeout) ? timeout / 30 : rt_sooner(timeout, 1);
}

void rt_track_pending_cancels(rt_engine *engine, rt_peer *peer)
{
    if (engine->aborts_seen != engine->mover.protocol.last_abort) {
        engine->aborts_seen = engine->mover.protocol.last_abort;
        engine->next_stall_check =
            rt_sooner(engine->next_stall_check, rt_now() + stall_check_interval);
        engine->next_tick = rt_sooner(engine->next_tick, engine->next_stall_check);
        rt_peer_activate(peer);
    }
    if (!rt_member_of(engine, peer)->cancel_pending) {
        peer->cancel_pending_since = 0;
    } else if (peer->cancel_pending_since == 0) {
        peer->cancel_pending_since = rt_now();
        engine->next_tick =
            rt_sooner(engine->next_tick, peer->cancel_pending_since + rt_patience(engine));
        /* Whoever sleeps must learn of the nearer deadline. */
        rt_peer_activate(peer);
    }
}

/* Keeps one ping outstanding, and returns for how long it has been. */
static double probe(rt_engine *engine, rt_peer *peer)
{
    double now = rt_now();
    if (peer->last_heard >= peer->pinged_at) {
        rt_protocol_ping(&engine->mover.protocol, peer->link.peer);
        peer->pinged_at = now;
        peer->unanswered = 0;
    } else {
        peer->unanswered += rt_sooner(now - peer->probed_at, longest_probe);
    }
    peer->probed_at = now;
    return peer->unanswered;
}

bool rt_peer_has_stalled(rt_engine *engine, rt_peer *peer)
{
    return peer->link.lane && probe(engine, peer) >= stall_time;
}

bool rt_has_stalled(rt_engine *engine, const rt_op *op)
{
    bool stuck = op->state != RT_OP_ENDED && op->cancel_reason != RT_OK && op->peer != RT_ANY_PEER;
    return stuck && rt_peer_has_stalled(engine, rt_peer_at(engine, op->peer));
}

void rt_stop_stalled(rt_engine *engine, rt_payload *payload)
{
    rt_peer *peer = rt_peer_at(engine, payload->op.peer);
    if (payload->op.state != RT_OP_ENDED && !rt_payload_stop(&engine->mover, payload) &&
        peer->last_heard < peer->pinged_at && peer->unanswered >= rt_patience(engine))
        rt_peer_fail(engine, peer,
                     "it stopped for %g s in the middle of a payload that was cancelled",
                     rt_patience(engine));
}

/* No caller watches over an aborted transfer. Its tensor is dropped, so none of it is kept. */
static void check_aborted(rt_engine *engine, double now)
{
    engine->next_stall_check = INFINITY;
    for (rt_list *node = engine->pending.next; node != &engine->pending;) {
        rt_payload *payload = &RT_OWNER(node, rt_transfer, queue)->payload;
        payload->holds++;
        if (payload->op.cancel_reason == RT_ABORTED && payload->op.state != RT_OP_ENDED) {
            engine->next_stall_check = now + stall_check_interval;
            bool stalled = rt_has_stalled(engine, &payload->op);
            uint64_t landed = stalled ? rt_payload_to_redirect(payload) : 0;
            rt_region *sink = landed ? rt_pool_allocate(payload->op.layout.size) : NULL;
            if (sink)
                rt_payload_redirect(&engine->mover, payload, sink, landed);
            if (stalled)
                rt_stop_stalled(engine, payload);
        }
        /* Only now, and while it is held: stopping one may end others. */
        node = node->next;
        rt_payload_unhold(&engine->mover, payload);
    }
}

/* Returns when to look again. */
static double judge_silence(rt_engine *engine, rt_peer *peer, double now)
{
    double lost_at = peer->last_heard + engine->mover.options.peer_timeout;
    double fence_at = INFINITY;
    if (peer->cancel_pending_since != 0)
        fence_at = fmax(peer->cancel_pending_since, peer->last_heard) + rt_patience(engine);
    if (now >= lost_at)
        rt_peer_fail(engine, peer,
                     "it was silent for %g s (peer_timeout), so it is frozen or cut off",
                     engine->mover.options.peer_timeout);
    else if (now >= fence_at)
        rt_peer_fail(engine, peer,
                     "it left a cancel unanswered for %g s while it could write to our memory",
                     rt_patience(engine));
    return rt_peer_is_failing(peer) ? INFINITY : rt_sooner(lost_at, fence_at);
}

void rt_tick(rt_engine *engine, double now)
{
    /* If this process was suspended, its peers probably were too. */
    bool overslept = now - engine->next_tick > rt_patience(engine) / 2;
    bool beat = now >= engine->next_beat;
    double next_tick = rt_jobs_tick(engine, now);
    engine->last_tick = now;
    if (beat)
        engine->next_beat = INFINITY;
    for (int index = 0; index < engine->peer_count; index++) {
        rt_peer *peer = rt_peer_at(engine, index);
        if (!peer->link.lane || index == engine->mover.options.rank)
            continue;
        if (overslept)
            peer->last_heard = fmin(now, peer->last_heard + now - engine->next_tick);
        if (beat && !peer->spoke && rt_list_empty(&peer->outbox))
            rt_protocol_heartbeat(&engine->mover.protocol, index);
        if (beat)
            peer->spoke = false;
        engine->next_beat = rt_sooner(engine->next_beat, now + peer->beat_interval);
        next_tick = rt_sooner(next_tick, judge_silence(engine, peer, now));
    }
    if (now >= engine->next_stall_check)
        check_aborted(engine, now);
    engine->next_tick =
        rt_sooner(rt_sooner(next_tick, engine->next_beat), engine->next_stall_check);
}
