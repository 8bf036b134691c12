/* Adds guests to the peer table, disconnects them, and tells when an index can be used again. */
#include "worker/progress.h"

int rt_engine_add_guest(rt_engine *engine)
{
    if (engine->inert)
        return -1;
    rt_lock(engine);
    int peer = rt_peer_add(engine);
    rt_unlock(engine);
    return peer;
}

void rt_engine_expect_guests(rt_engine *engine)
{
    if (engine->inert)
        return;
    rt_lock(engine);
    engine->mover.protocol.listening = true;
    rt_unlock(engine);
}

static bool has_guest(const rt_engine *engine, int peer)
{
    return !engine->inert && peer >= engine->mover.options.size && peer < engine->peer_count;
}

void rt_engine_dismiss(rt_engine *engine, int guest)
{
    if (!has_guest(engine, guest))
        return;
    rt_lock(engine);
    rt_protocol_dismiss(&engine->mover.protocol, guest);
    rt_flush_and_unlock(engine);
}

static bool is_named_by_a_transfer(const rt_engine *engine, const rt_peer *guest)
{
    if (guest->ended_transfers)
        return true;
    RT_EACH (node, &engine->pending) {
        if (RT_OWNER(node, rt_transfer, queue)->payload.op.peer == guest->link.peer)
            return true;
    }
    return false;
}

bool rt_engine_vacate(rt_engine *engine, int guest)
{
    if (!has_guest(engine, guest))
        return false;
    rt_lock(engine);
    const rt_peer *peer = rt_peer_at(engine, guest);
    bool vacant = !peer->link.lane && !is_named_by_a_transfer(engine, peer) &&
                  rt_protocol_vacate(&engine->mover.protocol, guest);
    rt_flush_and_unlock(engine);
    return vacant;
}
