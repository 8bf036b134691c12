/* Buffered sends: a blocking send copies its tensor, and returns before anyone has asked for it. */
#include "worker/engine.h"

enum {
    COPY_SLICE = 1 << 20
};

static bool is_unmatched(const rt_transfer *send)
{
    return send->op.state == RT_OP_QUEUED || send->op.state == RT_OP_ANNOUNCED;
}

static bool is_matched(void *send)
{
    return !is_unmatched(send);
}

static rt_peer *peer_of(const rt_transfer *send)
{
    return &send->engine->peers[send->op.peer];
}

static uint64_t cost_of(const rt_transfer *send)
{
    const rt_op *op = &send->op;
    return sizeof *send + sizeof(rt_region) + rt_key_length(&op->key) + op->description.length +
           op->size;
}

static bool can_copy(const rt_transfer *send)
{
    return is_unmatched(send) && !send->must_borrow &&
           (!send->pipeline || rt_pipeline_is_readable(send->pipeline)) &&
           peer_of(send)->stats.buffered_bytes + cost_of(send) <=
               send->engine->options.max_buffered_bytes;
}

static bool has_ended_or_can_copy(void *context)
{
    const rt_transfer *send = context;
    return send->status != RT_PENDING || can_copy(send);
}

/* A receiver that is about to ask is worth part of a copy's time. One that is behind is not. */
static void await_match(rt_transfer *send, double timeout)
{
    rt_engine *engine = send->engine;
    rt_peer *peer = peer_of(send);
    send->awaited_match = true;
    if (send->op.state != RT_OP_ANNOUNCED || peer->stats.buffered_bytes ||
        send->op.size <= peer->link->eager_limit || peer->index == engine->options.rank)
        return;
    double patience = rt_sooner(100e-6 + (double)send->op.size / 4e9, 5e-3);
    rt_wait_until(engine, is_matched, send, send, rt_sooner(patience, timeout));
}

/* Gives up as soon as the receiver asks, since the payload then goes from where it is. */
static rt_region *copy_while_unmatched(rt_engine *engine, rt_transfer *send)
{
    uint64_t size = send->op.size;
    uint64_t offset = 0;
    rt_region *copy = NULL;
    bool on_gpu = send->op.layout.on_gpu;
    rt_expect_delay();
    do {
        size_t length = rt_min(size - offset, COPY_SLICE);
        rt_unlock(engine);
        if ((copy || (copy = rt_pool_allocate(size))) && !on_gpu)
            rt_layout_read(&send->op.layout, offset, copy->buffer.data + offset, length);
        rt_lock(engine);
        /* A failure here withdraws the send, so that it is unexpected no more. */
        if (copy && on_gpu && is_unmatched(send))
            rt_pipeline_read(send, offset, copy->buffer.data + offset, length);
        offset += length;
        if (offset < size)
            rt_progress(engine, rt_now());
    } while (copy && offset < size && is_unmatched(send));
    peer_of(send)->stats.bytes_staged += copy ? offset : 0;
    return copy;
}

static bool copy_to_buffer(rt_engine *engine, rt_transfer *send)
{
    uint64_t cost = cost_of(send);
    peer_of(send)->stats.buffered_bytes += cost;
    send->holds++;
    rt_region *copy = copy_while_unmatched(engine, send);
    bool copied = copy && is_unmatched(send);
    if (copied) {
        rt_region_release(send->region);
        rt_layout_free(&send->op.layout);
        send->region = copy;
        send->op.layout = rt_layout_flat(copy->buffer.data, send->op.size);
        send->buffered = cost;
        send->op.promised = true;
    } else {
        rt_region_release(copy);
        peer_of(send)->stats.buffered_bytes -= cost;
        send->must_borrow = true;
        rt_wake_waiters(engine, NULL);
    }
    rt_transfer_unhold(send);
    return copied;
}

bool rt_buffer_send(rt_transfer *send, double timeout)
{
    rt_engine *engine = send->engine;
    if (rt_transfer_status(send) != RT_PENDING)
        return true;
    rt_lock(engine);
    rt_peer_wake(engine, peer_of(send));
    if (send->pipeline)
        rt_pipeline_wake_when_ready(send->pipeline);
    if (!send->awaited_match)
        await_match(send, timeout);
    bool over = send->op.promised;
    while (!over && rt_wait_until(engine, has_ended_or_can_copy, send, NULL, timeout))
        over = send->status != RT_PENDING || copy_to_buffer(engine, send);
    rt_unlock(engine);
    return over;
}
