/* Decides when a blocking send copies its tensor, and returns before anyone has asked for it. */
#include <math.h>

#include "worker/progress.h"

static bool is_matched(void *send)
{
    return !rt_payload_is_unmatched(&((rt_transfer *)send)->payload);
}

static rt_peer *peer_of(const rt_transfer *send)
{
    return rt_peer_at(send->engine, send->payload.op.peer);
}

static uint64_t cost_of(const rt_transfer *send)
{
    const rt_op *op = &send->payload.op;
    return sizeof *send + sizeof(rt_region) + RT_BACKLOG_OVERHEAD + rt_key_length(&op->key) +
           op->description.length + op->size;
}

static bool is_free(const rt_transfer *send)
{
    return send->status != RT_PENDING || send->payload.op.promised;
}

static bool is_free_or_can_copy(void *context)
{
    rt_transfer *send = context;
    return is_free(send) || (rt_payload_can_buffer(&send->payload) &&
                             peer_of(send)->link.stats.buffered_bytes + cost_of(send) <=
                                 send->engine->mover.options.max_buffered_bytes);
}

static bool is_not_buffering(void *send)
{
    return !((rt_transfer *)send)->payload.buffering;
}

/* A receiver that is about to ask is worth part of a copy's time. One that is behind is not. */
static void await_match(rt_transfer *send, double timeout)
{
    rt_engine *engine = send->engine;
    const rt_op *op = &send->payload.op;
    const rt_link *link = &peer_of(send)->link;
    send->awaited_match = true;
    if (op->state != RT_OP_ANNOUNCED || link->stats.buffered_bytes ||
        op->size <= link->lane->can.eager_limit || op->peer == engine->mover.options.rank)
        return;
    double patience = rt_sooner(100e-6 + (double)op->size / 4e9, 5e-3);
    rt_wait_until(engine, is_matched, send, send, rt_sooner(patience, timeout));
}

/* The caller copies, so that several threads' sends are copied side by side. */
static void copy(rt_engine *engine, rt_transfer *send)
{
    rt_payload_buffer(&engine->mover, &send->payload, cost_of(send));
    rt_flush(engine);
    while (send->payload.buffering && rt_run_task(engine, send))
        rt_progress(engine, rt_now());
    rt_wait_until(engine, is_not_buffering, send, NULL, INFINITY);
}

bool rt_buffer_send(rt_transfer *send, double timeout)
{
    rt_engine *engine = send->engine;
    if (rt_transfer_status(send) != RT_PENDING)
        return true;
    rt_lock(engine);
    rt_peer_activate(peer_of(send));
    rt_payload_watch(&send->payload);
    rt_flush(engine);
    if (!send->awaited_match)
        await_match(send, timeout);
    while (rt_wait_until(engine, is_free_or_can_copy, send, NULL, timeout) && !is_free(send))
        copy(engine, send);
    bool over = is_free(send);
    rt_flush_and_unlock(engine);
    return over;
}
