/* Opens and connects lanes for the owner, and attaches them to peers or takes them away. */
#include <unistd.h>

#include "transport/bond.h"
#include "worker/progress.h"

static bool lock_if_open(rt_engine *engine)
{
    if (engine->inert)
        return false;
    rt_lock(engine);
    if (!engine->mover.closed)
        return true;
    rt_unlock(engine);
    return false;
}

rt_lane *rt_lane_open(rt_engine *engine, const char *name, const rt_lane_options *options,
                      rt_error *error)
{
    const rt_transport *transport = rt_transport_find(name);
    if (!transport || !lock_if_open(engine)) {
        close(options->socket);
        rt_fail(error, RT_CLOSED, "the endpoint is closed, or has no transport named %s", name);
        return NULL;
    }
    rt_lane *lane = transport->open(&engine->poller, options, error);
    rt_unlock(engine);
    return lane;
}

rt_status rt_lane_connect(rt_engine *engine, rt_lane *lane, rt_bytes theirs, rt_address *mine,
                          rt_error *error)
{
    if (!lock_if_open(engine))
        return rt_fail(error, RT_CLOSED, "the endpoint is closed");
    rt_status status = lane->transport->connect(lane, theirs, mine, error);
    rt_unlock(engine);
    return status;
}

rt_lane *rt_lane_bond(rt_engine *engine, rt_lane *const *lanes, const int *rails, int count,
                      int active, bool calling, rt_error *error)
{
    if (!lock_if_open(engine)) {
        for (int index = 0; index < count; index++)
            rt_lane_close(engine, lanes[index]);
        rt_fail(error, RT_CLOSED, "the endpoint is closed");
        return NULL;
    }
    rt_lane *bond = rt_bond_open(lanes, rails, count, active, calling, error);
    rt_unlock(engine);
    return bond;
}

int rt_lane_get_refusal(const rt_lane *lane)
{
    return lane->get_refusal;
}

/* A forked child shares the device's descriptor, and would destroy its parent's queue pair. */
void rt_lane_close(rt_engine *engine, rt_lane *lane)
{
    if (engine->inert)
        return;
    rt_lock(engine);
    rt_lane_destroy(lane);
    rt_unlock(engine);
}

static bool has_peer(const rt_engine *engine, int peer)
{
    return !engine->inert && peer >= 0 && peer < engine->peer_count;
}

rt_status rt_engine_attach(rt_engine *engine, int peer, rt_lane *lane, const rt_attachment *terms,
                           rt_error *error)
{
    if (!has_peer(engine, peer) || peer == engine->mover.options.rank ||
        !(terms->peer_timeout > 0)) {
        rt_lane_close(engine, lane);
        return rt_fail(error, RT_INVALID, "no link can be attached for rank %d", peer);
    }
    rt_lock(engine);
    rt_status status = rt_peer_attach(engine, rt_peer_at(engine, peer), lane, terms, error);
    rt_flush_and_unlock(engine);
    return status;
}

void rt_engine_give_up(rt_engine *engine, int peer, rt_status status, const char *reason)
{
    if (!has_peer(engine, peer))
        return;
    rt_lock(engine);
    if (rt_member_at(&engine->mover.protocol, peer)->state == RT_MEMBER_UNLINKED) {
        rt_peer_at(engine, peer)->wanted = false;
        rt_protocol_lose(&engine->mover.protocol, peer, status, reason);
    }
    rt_flush_and_unlock(engine);
}

void rt_engine_drop(rt_engine *engine, int peer, const char *reason)
{
    if (!has_peer(engine, peer))
        return;
    rt_lock(engine);
    if (rt_peer_at(engine, peer)->link.lane)
        rt_peer_drop(engine, rt_peer_at(engine, peer), RT_PEER_LOST, reason);
    rt_flush_and_unlock(engine);
}
