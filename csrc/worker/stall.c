/* Ends a cancelled transfer whose peer has stopped in the middle of the payload. */
#include "worker/engine.h"

/* A ping unanswered for this long is enough for what loses no tensor. */
static const double stall_time = 0.5;
/* The most that one probe counts, so that a pause of this process is not held against the peer. */
static const double longest_probe = 0.2;

/* Keeps one ping outstanding, and returns for how long it has been. */
static double probe(rt_engine *engine, rt_peer *peer)
{
    double now = rt_now();
    if (peer->last_heard >= peer->pinged_at) {
        rt_protocol_ping(&engine->protocol, peer->index);
        peer->pinged_at = now;
        peer->unanswered = 0;
    } else {
        peer->unanswered += rt_sooner(now - peer->probed_at, longest_probe);
    }
    peer->probed_at = now;
    return peer->unanswered;
}

/* False if it will not end unless the link is cut. */
static bool stop_send(rt_engine *engine, rt_peer *peer, rt_transfer *send)
{
    rt_link *link = peer->link;
    rt_op *op = &send->op;
    bool streamed = op->state == RT_OP_MOVING && op->rbuf.path == RT_PATH_STREAM && !send->pipeline;
    if (!streamed && op->state != RT_OP_PUBLISHED)
        return false;
    bool in_chunk = link->inside_chunk && peer->moves.next == &send->moving;
    if (in_chunk && !link->table->copy_chunk(link, &send->move))
        return false;
    /* With nothing left to send, as in an empty tensor, it is too late to withdraw. */
    if (streamed && send->move.offset == op->size)
        rt_protocol_moved(&engine->protocol, op);
    else
        rt_protocol_withdraw(&engine->protocol, op);
    return true;
}

/* Moves what has landed in `out` to the pool, where the rest can follow. Lets go of the lock. */
static void redirect_stream(rt_engine *engine, rt_peer *peer, rt_transfer *receive)
{
    rt_op *op = &receive->op;
    uint64_t landed = op->rdesc->landed;
    rt_unlock(engine);
    rt_region *region = rt_pool_allocate(op->layout.size);
    if (region)
        rt_layout_read(&op->layout, 0, region->buffer.data, landed);
    rt_lock(engine);
    if (!region || op->state != RT_OP_MATCHED || op->rdesc->buffer || op->rdesc->landed != landed) {
        rt_region_release(region);
        return;
    }
    op->rdesc->buffer = &region->buffer;
    if (peer->link->table->sink)
        peer->link->table->sink(peer->link, NULL);
}

/* As stop_send. Lets go of the lock. */
static bool stop_receive(rt_engine *engine, rt_peer *peer, rt_transfer *receive)
{
    rt_op *op = &receive->op;
    if (op->state != RT_OP_MATCHED)
        return false;
    const rt_rdesc *rdesc = op->rdesc;
    /* A read of the peer's memory needs no help from it. */
    if (rdesc->state == RT_RDESC_MOVING && rt_path_is_pulled(rdesc->rbuf.path))
        return true;
    if (rdesc->started && !rdesc->buffer && rdesc->rbuf.path == RT_PATH_STREAM &&
        !op->layout.on_gpu)
        redirect_stream(engine, peer, receive);
    op->forced = true;
    rt_protocol_cancel(&engine->protocol, op, RT_CANCELLED);
    return op->state == RT_OP_ENDED;
}

void rt_cancel_stalled(rt_transfer *transfer)
{
    if (rt_transfer_status(transfer) != RT_PENDING)
        return;
    rt_engine *engine = transfer->engine;
    rt_op *op = &transfer->op;
    rt_lock(engine);
    bool stuck = op->state != RT_OP_ENDED && op->cancel_reason != RT_OK && op->peer != RT_ANY_PEER;
    rt_peer *peer = stuck ? &engine->peers[op->peer] : NULL;
    if (peer && peer->link && probe(engine, peer) >= stall_time) {
        transfer->holds++;
        bool stopped = (op->sending ? stop_send : stop_receive)(engine, peer, transfer);
        if (!stopped && peer->last_heard < peer->pinged_at &&
            peer->unanswered >= rt_patience(engine))
            rt_peer_fail(engine, peer,
                         "it stopped for %g s in the middle of a payload that was cancelled",
                         rt_patience(engine));
        rt_transfer_unhold(transfer);
    }
    rt_unlock(engine);
}
