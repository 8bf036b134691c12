/* A flow's life, and the steps that sends and receives share. */
#include "engine/staging/staging.h"

bool rt_flow_open(rt_transfer *transfer, const rt_gpu_tensor *tensor)
{
    rt_flow *flow = calloc(1, sizeof *flow);
    if (!flow)
        return false;
    flow->transfer = transfer;
    flow->tensor = *tensor;
    flow->ready = tensor->event_count == 0;
    rt_list_init(&flow->queue);
    transfer->flow = flow;
    transfer->holds++;
    return true;
}

rt_status rt_flow_prepare(rt_transfer *transfer, const rt_tensor *tensor, const uintptr_t *streams,
                          rt_error *error)
{
    rt_layout *layout = &transfer->op.layout;
    rt_gpu_tensor found;
    rt_expect_delay();
    rt_status status =
        rt_gpu_tensor_open(&found, tensor, streams, transfer->op.description, layout, error);
    if (status != RT_OK || !layout->on_gpu)
        return status;
    rt_region_release(transfer->region);
    transfer->region = NULL;
    if (rt_layout_is_flat(layout) && found.allocation.exportable)
        transfer->region = rt_region_find_in(found.allocation.id, layout->flat, layout->size,
                                             !transfer->op.sending);
    if (rt_flow_open(transfer, &found))
        return RT_OK;
    rt_gpu_tensor_close(&found);
    return rt_fail(error, RT_NO_MEMORY, "no memory for a transfer");
}

rt_status rt_flow_admit(rt_transfer *transfer, rt_error *error)
{
    if (transfer->engine->closed)
        return rt_fail(error, RT_CLOSED, "the endpoint is closed");
    if (!rt_stager_start(transfer->engine))
        return rt_fail(error, RT_NO_MEMORY, "no thread can be started for GPU tensors");
    return RT_OK;
}

void rt_flow_discard(rt_flow *flow)
{
    rt_gpu_tensor_close(&flow->tensor);
    free(flow);
}

void rt_flow_bind(rt_flow *flow)
{
    const rt_peer *peer = &rt_flow_engine(flow)->peers[rt_flow_op(flow)->peer];
    flow->link = peer->link;
    flow->link->holds++;
    flow->attachment = peer->attachments;
}

static void count(rt_flow *flow)
{
    const rt_op *op = rt_flow_op(flow);
    rt_peer_stats *stats = &rt_flow_engine(flow)->peers[op->peer].stats;
    const char *why = flow->why;
    if (op->promised)
        why = "it was copied aside, as nobody had asked for it";
    else if (!*why)
        why = op->size <= RT_MAX_EAGER ? "it is small" : "it had already landed on the host";
    stats->gpu_bytes[flow->path] += op->size;
    stats->gpu_path = flow->path;
    strcpy(stats->gpu_why, why);
}

void rt_flow_close(rt_flow *flow)
{
    rt_transfer *transfer = flow->transfer;
    rt_op *op = &transfer->op;
    if (flow->failed && op->status != RT_ABORTED) {
        op->status = RT_GPU_FAILED;
        free(op->detail);
        op->detail = strdup(flow->failure.text);
    }
    if (op->status == RT_OK && op->size && rt_flow_gpu(flow))
        count(flow);
    if (flow->leased)
        rt_gpu_end_loan(transfer->region);
    if (flow->link)
        rt_link_release(flow->link);
    rt_list_remove(&flow->queue);
    transfer->flow = NULL;
    rt_unlock(transfer->engine);
    rt_flow_discard(flow);
    rt_lock(transfer->engine);
    rt_transfer_unhold(transfer);
}

/*
 * A receive absorbs the rest of its payload. A send that has begun has no way to say that its
 * payload will not come, except by cutting the link.
 */
void rt_flow_fail(rt_flow *flow, const rt_error *error)
{
    rt_engine *engine = rt_flow_engine(flow);
    rt_op *op = rt_flow_op(flow);
    if (flow->failed)
        return;
    flow->failed = true;
    flow->failure = *error;
    if (op->state == RT_OP_MOVING)
        rt_peer_fail(engine, &engine->peers[op->peer], "a send to it failed on our GPU: %s",
                     error->text);
    else if (op->sending)
        rt_protocol_cancel(&engine->protocol, op, RT_CANCELLED);
}

/* ---- The GPU's work ---- */

bool rt_flow_poll_ready(rt_flow *flow)
{
    if (flow->ready)
        return true;
    rt_engine *engine = rt_flow_engine(flow);
    rt_error error;
    rt_unlock(engine);
    rt_status status = rt_gpu_tensor_poll(&flow->tensor, &error);
    rt_lock(engine);
    if (status == RT_PENDING)
        return false;
    if (status != RT_OK)
        rt_flow_fail(flow, &error);
    flow->ready = true;
    if (flow->settles)
        rt_wake_waiters(engine, NULL);
    return true;
}

void rt_flow_start_copy(rt_flow *flow, rt_portion *portion)
{
    rt_engine *engine = rt_flow_engine(flow);
    const rt_op *op = rt_flow_op(flow);
    rt_gpu_copy copy = {&op->layout, portion->offset, portion->length, portion->data, op->sending};
    rt_error error;
    if (portion->place.path != RT_PATH_IPC && flow->link)
        engine->peers[op->peer].stats.bytes_staged += portion->length;
    rt_unlock(engine);
    if (op->layout.on_gpu)
        portion->copy = rt_gpu_start_copy(rt_flow_gpu(flow), &copy, &error);
    else
        rt_layout_read(&op->layout, portion->offset, portion->data, portion->length);
    rt_lock(engine);
    if (op->layout.on_gpu && !portion->copy)
        rt_flow_fail(flow, &error);
}

bool rt_flow_poll_copy(rt_flow *flow, rt_portion *portion)
{
    if (!portion->copy)
        return true;
    rt_error error;
    rt_unlock(rt_flow_engine(flow));
    rt_status status = rt_gpu_poll(rt_flow_gpu(flow), &portion->copy, &error);
    rt_lock(rt_flow_engine(flow));
    if (status == RT_GPU_FAILED)
        rt_flow_fail(flow, &error);
    return status != RT_PENDING;
}

void rt_flow_free_portion(rt_flow *flow, bool exposed)
{
    rt_portion *portion = rt_portion_at(flow, flow->freed++);
    if (portion->chunk)
        rt_chunk_return(flow, portion->chunk, exposed);
    if (portion->import)
        rt_import_release(rt_flow_engine(flow)->stager, portion->import, flow->lease);
}

/* ---- Copying a send aside ---- */

void rt_flow_settle(rt_flow *flow)
{
    flow->settles = true;
    rt_flow_poke(flow);
}

bool rt_flow_is_readable(const rt_flow *flow)
{
    return flow->ready && !flow->failed;
}

/* The send may end, and its flow be closed, while the lock is free. */
void rt_flow_read(rt_transfer *send, uint64_t offset, char *to, size_t length)
{
    const rt_gpu *gpu = rt_flow_gpu(send->flow);
    rt_gpu_copy copy = {&send->op.layout, offset, length, to, true};
    rt_error error;
    rt_unlock(send->engine);
    bool copied = rt_gpu_copy_now(gpu, &copy, &error);
    rt_lock(send->engine);
    if (!copied && send->flow)
        rt_flow_fail(send->flow, &error);
}
