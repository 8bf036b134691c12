/* Ends a cancelled transfer whose peer has stopped in the middle of the payload. */
#include "worker/job.h"
#include "worker/progress.h"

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
    if (transfer->is_proxy) {
        rt_job_cancel_proxy(transfer, RT_CANCEL_STALLED);
        return;
    }
    rt_engine *engine = transfer->engine;
    rt_payload *payload = &transfer->payload;
    const rt_op *op = &payload->op;
    rt_lock(engine);
    bool stalled = rt_has_stalled(engine, op);
    uint64_t landed = stalled ? rt_payload_to_redirect(payload) : 0;
    payload->holds += stalled;
    rt_flush_and_unlock(engine);
    if (!stalled)
        return;
    rt_region *copy = copy_landed(&op->layout, landed);
    rt_lock(engine);
    if (copy)
        rt_payload_redirect(&engine->mover, payload, copy, landed);
    rt_stop_stalled(engine, payload);
    rt_payload_unhold(&engine->mover, payload);
    rt_flush_and_unlock(engine);
}
