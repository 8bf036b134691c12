/* Sends heartbeats, and drops a peer that is silent or leaves a CANCEL unanswered. */
#include <math.h>

#include "worker/peer.h"

double rt_patience(const rt_engine *engine)
{
    double timeout = engine->mover.options.peer_timeout;
    return timeout > 30 && isfinite(timeout) ? timeout / 30 : rt_sooner(timeout, 1);
}

void rt_track_pending_cancels(rt_engine *engine, rt_peer *peer)
{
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
    double next_tick = INFINITY;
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
    engine->next_tick = rt_sooner(next_tick, engine->next_beat);
}
