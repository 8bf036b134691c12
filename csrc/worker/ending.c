/* Ends transfers: from the state machine's verdict until the memory is the user's again. */
#include <math.h>

#include "worker/engine.h"

enum {
    COPIED_UNDER_LOCK = 256 << 10
};

static bool is_failure_to_report(const rt_op *op)
{
    return op->sending && op->status != RT_OK && op->status != RT_ABORTED &&
           op->status != RT_CANCELLED;
}

static void announce_end(rt_engine *engine, rt_transfer *transfer)
{
    rt_list_append(&engine->ended, &transfer->pending);
    rt_wake(&engine->listeners, NULL);
}

static void publish(rt_engine *engine, rt_transfer *transfer)
{
    rt_op *op = &transfer->op;
    rt_region_release(transfer->region);
    transfer->region = NULL;
    rt_list_remove(&transfer->pending);
    if (op->sending)
        engine->peers[op->peer].stats.buffered_bytes -= transfer->buffered;
    /* The owner of a promised send may release it without another look. */
    if ((transfer->released || op->promised) && is_failure_to_report(op))
        rt_note_undelivered(engine, op);
    if (engine->trace.on)
        rt_trace_transfer(engine, transfer, op->status);
    engine->completions++;
    engine->failures += op->status != RT_OK;
    rt_wake_waiters(engine, transfer);

    if (transfer->context) {
        announce_end(engine, transfer);
    } else if (transfer->released) {
        rt_transfer_free(transfer);
        return;
    }
    /* Last, since the owner may now free it without the lock. */
    transfer->status = op->status;
    rt_wake_foreign_waiters();
}

/* The payload reached the pool before this receive claimed it. */
static bool needs_copy_out(const rt_op *op)
{
    return op->buffer && op->description.length;
}

static void drop_buffer(rt_transfer *transfer)
{
    rt_region_release(rt_transfer_take(transfer));
}

static bool copy_out_slice(rt_engine *engine, rt_job *job)
{
    rt_op *op = &job->transfer->op;
    size_t length = rt_min(op->size - job->offset, RT_SLICE);
    rt_unlock(engine);
    rt_layout_write(&op->layout, job->offset, op->buffer->data + job->offset, length);
    rt_lock(engine);
    job->offset += length;
    if (job->offset == op->size)
        drop_buffer(job->transfer);
    return job->offset == op->size;
}

static bool deregister(rt_engine *engine, rt_job *job)
{
    rt_region *region = job->transfer->region;
    job->transfer->region = NULL;
    rt_unlock(engine);
    rt_region_release(region);
    rt_lock(engine);
    return true;
}

/* Each job comes back here when it is over. */
static void conclude(rt_transfer *transfer)
{
    rt_op *op = &transfer->op;
    const rt_region *region = transfer->region;
    if (needs_copy_out(op) && op->status == RT_OK && op->size > COPIED_UNDER_LOCK) {
        rt_job_for_transfer(transfer, copy_out_slice);
        return;
    }
    if (region && region->kind == RT_REGION_BORROWED && region->mrs) {
        rt_job_for_transfer(transfer, deregister);
        return;
    }
    if (needs_copy_out(op) && op->status == RT_OK)
        rt_layout_write(&op->layout, 0, op->buffer->data, op->size);
    if (needs_copy_out(op) || op->status != RT_OK)
        drop_buffer(transfer);
    publish(transfer->engine, transfer);
}

void rt_ops_ended(rt_protocol *protocol, rt_op *op)
{
    rt_transfer *transfer = rt_transfer_of(op);
    rt_list_remove(&transfer->moving);
    if (op->status == RT_PEER_LOST && op->cancel_reason == RT_CLOSED)
        op->status = RT_CLOSED;
    if (op->status == RT_OK) {
        rt_peer_stats *stats = &rt_engine_of(protocol)->peers[op->peer].stats;
        stats->bytes_sent += op->sending ? op->size : 0;
        stats->bytes_staged += needs_copy_out(op) ? op->size : 0;
    }
    if (!transfer->holds)
        conclude(transfer);
    else if (transfer->pipeline)
        rt_pipeline_kick(transfer->pipeline);
}

void rt_transfer_unhold(rt_transfer *transfer)
{
    if (--transfer->holds == 0 && transfer->op.state == RT_OP_ENDED)
        conclude(transfer);
}

/* ---- Transfers that nobody waits for ---- */

static bool is_over(const rt_engine *engine)
{
    return engine->closed && rt_list_empty(&engine->pending);
}

bool rt_transfer_notify(rt_transfer *transfer, void *context)
{
    rt_engine *engine = transfer->engine;
    if (engine->inert)
        return false;
    rt_lock(engine);
    bool heard = !is_over(engine);
    if (heard) {
        transfer->context = context;
        transfer->notified = true;
    }
    if (heard && transfer->status != RT_PENDING)
        announce_end(engine, transfer);
    rt_unlock(engine);
    return heard;
}

void *rt_engine_next_ended(rt_engine *engine)
{
    if (engine->inert)
        return NULL;
    void *context = NULL;
    rt_lock(engine);
    while (rt_list_empty(&engine->ended) && !is_over(engine))
        rt_wait_in(engine, &engine->listeners, NULL, INFINITY);
    rt_transfer *transfer = RT_FIRST(&engine->ended, rt_transfer, pending);
    if (transfer) {
        context = transfer->context;
        transfer->context = NULL;
        rt_list_remove(&transfer->pending);
        if (transfer->released)
            rt_transfer_free(transfer);
    }
    rt_unlock(engine);
    return context;
}

void rt_transfer_release(rt_transfer *transfer)
{
    rt_engine *engine = transfer->engine;
    if (engine->inert)
        return;
    if (transfer->status != RT_PENDING && !transfer->notified) {
        rt_transfer_free(transfer);
        return;
    }
    rt_lock(engine);
    transfer->released = true;
    if (transfer->status != RT_PENDING && !transfer->context)
        rt_transfer_free(transfer);
    rt_unlock(engine);
}
