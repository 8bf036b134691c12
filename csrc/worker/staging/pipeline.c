/* A pipeline's life, and the steps that sends and receives share. */
#include "worker/staging/staging.h"

bool rt_pipeline_open(rt_transfer *transfer, const rt_gpu_tensor *tensor)
{
    rt_pipeline *pipeline = calloc(1, sizeof *pipeline);
    if (!pipeline)
        return false;
    pipeline->transfer = transfer;
    pipeline->tensor = *tensor;
    pipeline->ready = tensor->event_count == 0;
    rt_list_init(&pipeline->queue);
    transfer->pipeline = pipeline;
    transfer->holds++;
    return true;
}

rt_status rt_pipeline_prepare(rt_transfer *transfer, const rt_tensor *tensor,
                              const uintptr_t *streams, rt_error *error)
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
    if (rt_pipeline_open(transfer, &found))
        return RT_OK;
    rt_gpu_tensor_close(&found);
    return rt_fail(error, RT_NO_MEMORY, "no memory for a transfer");
}

rt_status rt_pipeline_admit(rt_transfer *transfer, rt_error *error)
{
    if (transfer->engine->closed)
        return rt_fail(error, RT_CLOSED, "the endpoint is closed");
    if (!rt_stager_start(transfer->engine))
        return rt_fail(error, RT_NO_MEMORY, "no thread can be started for GPU tensors");
    return RT_OK;
}

void rt_pipeline_discard(rt_pipeline *pipeline)
{
    rt_gpu_tensor_close(&pipeline->tensor);
    free(pipeline);
}

void rt_pipeline_bind(rt_pipeline *pipeline)
{
    const rt_peer *peer = &rt_pipeline_engine(pipeline)->peers[rt_pipeline_op(pipeline)->peer];
    pipeline->link = peer->link;
    pipeline->link->holds++;
    pipeline->attachment = peer->attachments;
}

static void count(rt_pipeline *pipeline)
{
    const rt_op *op = rt_pipeline_op(pipeline);
    rt_peer_stats *stats = &rt_pipeline_engine(pipeline)->peers[op->peer].stats;
    const char *why = pipeline->why;
    if (op->promised)
        why = "it was copied aside, as nobody had asked for it";
    else if (!*why)
        why = op->size <= RT_MAX_EAGER ? "it is small" : "it had already landed on the host";
    stats->gpu_bytes[pipeline->path] += op->size;
    stats->gpu_path = pipeline->path;
    strcpy(stats->gpu_why, why);
}

void rt_pipeline_close(rt_pipeline *pipeline)
{
    rt_transfer *transfer = pipeline->transfer;
    rt_op *op = &transfer->op;
    if (pipeline->failed && op->status != RT_ABORTED) {
        op->status = RT_GPU_FAILED;
        free(op->detail);
        op->detail = strdup(pipeline->failure.text);
    }
    if (op->status == RT_OK && op->size && rt_pipeline_gpu(pipeline))
        count(pipeline);
    if (pipeline->leased)
        rt_gpu_end_export(transfer->region);
    if (pipeline->link)
        rt_link_release(pipeline->link);
    rt_list_remove(&pipeline->queue);
    transfer->pipeline = NULL;
    rt_unlock(transfer->engine);
    rt_pipeline_discard(pipeline);
    rt_lock(transfer->engine);
    rt_transfer_unhold(transfer);
}

/*
 * A receive absorbs the rest of its payload. A send that has begun has no way to say that its
 * payload will not come, except by cutting the link.
 */
void rt_pipeline_fail(rt_pipeline *pipeline, const rt_error *error)
{
    rt_engine *engine = rt_pipeline_engine(pipeline);
    rt_op *op = rt_pipeline_op(pipeline);
    if (pipeline->failed)
        return;
    pipeline->failed = true;
    pipeline->failure = *error;
    if (op->state == RT_OP_MOVING)
        rt_peer_fail(engine, &engine->peers[op->peer], "a send to it failed on our GPU: %s",
                     error->text);
    else if (op->sending)
        rt_protocol_cancel(&engine->protocol, op, RT_CANCELLED);
}

/* ---- The GPU's work ---- */

bool rt_pipeline_poll_ready(rt_pipeline *pipeline)
{
    if (pipeline->ready)
        return true;
    rt_engine *engine = rt_pipeline_engine(pipeline);
    rt_error error;
    rt_unlock(engine);
    rt_status status = rt_gpu_tensor_poll(&pipeline->tensor, &error);
    rt_lock(engine);
    if (status == RT_PENDING)
        return false;
    if (status != RT_OK)
        rt_pipeline_fail(pipeline, &error);
    pipeline->ready = true;
    if (pipeline->wakes_sender)
        rt_wake_waiters(engine, NULL);
    return true;
}

void rt_pipeline_start_copy(rt_pipeline *pipeline, rt_fragment *fragment)
{
    rt_engine *engine = rt_pipeline_engine(pipeline);
    const rt_op *op = rt_pipeline_op(pipeline);
    rt_gpu_copy copy = {&op->layout, fragment->offset, fragment->length, fragment->data,
                        op->sending};
    rt_error error;
    if (fragment->rbuf.path != RT_PATH_IPC && pipeline->link)
        engine->peers[op->peer].stats.bytes_staged += fragment->length;
    rt_unlock(engine);
    if (op->layout.on_gpu)
        fragment->copy = rt_gpu_start_copy(rt_pipeline_gpu(pipeline), &copy, &error);
    else
        rt_layout_read(&op->layout, fragment->offset, fragment->data, fragment->length);
    rt_lock(engine);
    if (op->layout.on_gpu && !fragment->copy)
        rt_pipeline_fail(pipeline, &error);
}

bool rt_pipeline_poll_copy(rt_pipeline *pipeline, rt_fragment *fragment)
{
    if (!fragment->copy)
        return true;
    rt_error error;
    rt_unlock(rt_pipeline_engine(pipeline));
    rt_status status = rt_gpu_poll(rt_pipeline_gpu(pipeline), &fragment->copy, &error);
    rt_lock(rt_pipeline_engine(pipeline));
    if (status == RT_GPU_FAILED)
        rt_pipeline_fail(pipeline, &error);
    return status != RT_PENDING;
}

void rt_pipeline_free_fragment(rt_pipeline *pipeline, bool exposed)
{
    rt_fragment *fragment = rt_fragment_at(pipeline, pipeline->freed++);
    if (fragment->chunk)
        rt_chunk_return(pipeline, fragment->chunk, exposed);
    if (fragment->import)
        rt_import_release(rt_pipeline_engine(pipeline)->stager, fragment->import, pipeline->lease);
}

/* ---- Buffered sends ---- */

void rt_pipeline_wake_when_ready(rt_pipeline *pipeline)
{
    pipeline->wakes_sender = true;
    rt_pipeline_kick(pipeline);
}

bool rt_pipeline_is_readable(const rt_pipeline *pipeline)
{
    return pipeline->ready && !pipeline->failed;
}

/* The send may end, and its pipeline be closed, while the lock is free. */
void rt_pipeline_read(rt_transfer *send, uint64_t offset, char *to, size_t length)
{
    const rt_gpu *gpu = rt_pipeline_gpu(send->pipeline);
    rt_gpu_copy copy = {&send->op.layout, offset, length, to, true};
    rt_error error;
    rt_unlock(send->engine);
    bool copied = rt_gpu_copy_now(gpu, &copy, &error);
    rt_lock(send->engine);
    if (!copied && send->pipeline)
        rt_pipeline_fail(send->pipeline, &error);
}
