/* Ends a cancelled transfer whose peer has stopped in the middle of the payload. */
#include "worker/progress.h"

/* A ping unanswered for this long is enough for what loses no tensor. */
static const double stall_time = 0.5;
/* The most that one probe counts, so that a pause of this process is not held against the peer. */
static const double longest_probe = 0.2;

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

/* Without the lock: copies what has landed in `out` to the pool, where the rest can follow. */
static rt_region *copy_landed(const rt_layout *out, uint64_t landed)
{
    rt_region *copy = landed ? rt_pool_allocate(out->size) : NULL;
    if (copy)
        rt_layout_read(out, 0, copy->buffer.data, landed);
    return copy;
}

void rt_cancel_stalled(rt_transfer *transfer)
{
    if (rt_transfer_status(transfer) != RT_PENDING)
        return;
    rt_engine *engine = transfer->engine;
    rt_payload *payload = &transfer->payload;
    const rt_op *op = &payload->op;
    rt_lock(engine);
    bool stuck = op->state != RT_OP_ENDED && op->cancel_reason != RT_OK && op->peer != RT_ANY_PEER;
    rt_peer *peer = stuck ? rt_peer_at(engine, op->peer) : NULL;
    bool stalled = peer && peer->link.lane && probe(engine, peer) >= stall_time;
    uint64_t landed = stalled ? rt_payload_to_redirect(payload) : 0;
    payload->holds += stalled;
    rt_flush_and_unlock(engine);
    if (!stalled)
        return;
    rt_region *copy = copy_landed(&op->layout, landed);
    rt_lock(engine);
    if (copy)
        rt_payload_redirect(&engine->mover, payload, copy, landed);
    if (op->state != RT_OP_ENDED && !rt_payload_stop(&engine->mover, payload) &&
        peer->last_heard < peer->pinged_at && peer->unanswered >= rt_patience(engine))
        rt_peer_fail(engine, peer,
                     "it stopped for %g s in the middle of a payload that was cancelled",
                     rt_patience(engine));
    rt_payload_unhold(&engine->mover, payload);
    rt_flush_and_unlock(engine);
}
