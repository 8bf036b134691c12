/* Joins this layer to the protocol, and sees transfers from its verdict until their memory is free.
 */
#include <stdlib.h>

#include "payload/pipeline.h"

rt_region *rt_payload_take(rt_payload *receive)
{
    rt_buffer *buffer = receive->op.buffer;
    receive->op.buffer = NULL;
    return buffer ? rt_region_of(buffer) : NULL;
}

/* The payload reached the pool, and not the receive's own memory. */
static bool needs_copy_out(const rt_op *op)
{
    return op->buffer && op->description.length && op->status == RT_OK;
}

static void conclude(rt_mover *mover, rt_payload *payload)
{
    rt_op *op = &payload->op;
    if (needs_copy_out(op)) {
        if (op->size > RT_COPY_AT_ONCE && rt_pipeline_open(mover, payload, rt_receive_step))
            return;
        rt_layout_write(&op->layout, 0, op->buffer->data, op->size);
    }
    if (op->buffer && (op->description.length || op->status != RT_OK))
        rt_region_release(rt_payload_take(payload));
    if (payload->region)
        rt_region_release(payload->region);
    payload->region = NULL;
    if (payload->buffered)
        mover->links[op->peer]->stats.buffered_bytes -= payload->buffered;
    mover->ops->ended(mover, payload);
}

static void ended(rt_protocol *protocol, rt_op *op)
{
    rt_mover *mover = rt_mover_of(protocol);
    rt_payload *payload = rt_payload_of(op);
    if (op->status == RT_PEER_LOST && op->cancel_reason == RT_CLOSED)
        op->status = RT_CLOSED;
    if (op->status == RT_OK) {
        rt_peer_stats *stats = &mover->links[op->peer]->stats;
        stats->bytes_sent += op->sending ? op->size : 0;
        stats->bytes_staged += needs_copy_out(op) ? op->size : 0;
    }
    if (payload->pipeline) {
        rt_list_remove(&payload->pipeline->turn);
        rt_pipeline_kick(payload->pipeline);
    } else if (!payload->holds) {
        conclude(mover, payload);
    }
}

void rt_payload_unhold(rt_mover *mover, rt_payload *payload)
{
    if (--payload->holds == 0 && payload->op.state == RT_OP_ENDED)
        conclude(mover, payload);
}

bool rt_payload_adopt_gpu(rt_mover *mover, rt_payload *payload, const rt_gpu_tensor *tensor)
{
    rt_pipeline *pipeline =
        rt_pipeline_open(mover, payload, payload->op.sending ? rt_send_step : rt_receive_step);
    if (pipeline) {
        pipeline->tensor = *tensor;
        pipeline->ready = tensor->event_count == 0;
    }
    return pipeline != NULL;
}

static rt_buffer *allocate(rt_protocol *protocol, uint64_t size)
{
    (void)protocol;
    rt_region *region = rt_pool_allocate(size);
    return region ? &region->buffer : NULL;
}

static void release(rt_protocol *protocol, rt_buffer *buffer)
{
    (void)protocol;
    rt_region_release(rt_region_of(buffer));
}

bool rt_mover_init(rt_mover *mover)
{
    rt_protocol_ops *ops = &mover->protocol_ops;
    ops->ended = ended;
    ops->allocate = allocate;
    ops->release = release;
    ops->expose = rt_target_expose;
    ops->pull = rt_target_get;
    ops->route = rt_send_route;
    ops->push = rt_send_push;
    ops->retract = rt_send_retract;
    rt_list_init(&mover->due);
    rt_list_init(&mover->tasks[RT_HOST_TASKS]);
    rt_list_init(&mover->tasks[RT_GPU_TASKS]);
    rt_list_init(&mover->polled);
    rt_list_init(&mover->starved);
    return rt_protocol_init(&mover->protocol, ops, mover->options.size, mover->options.rank);
}

bool rt_mover_add_link(rt_mover *mover, rt_link *link, int peer)
{
    size_t count = (size_t)peer;
    /* The table doubles whenever its count reaches a power of two. */
    if ((count & (count - 1)) == 0) {
        rt_link **links = realloc(mover->links, rt_max(2 * count, 1) * sizeof *links);
        if (!links)
            return false;
        mover->links = links;
    }
    mover->links[peer] = link;
    link->peer = peer;
    rt_list_init(&link->pushing);
    rt_list_init(&link->getting);
    rt_list_init(&link->early_puts);
    return peer < mover->protocol.count || rt_protocol_add_member(&mover->protocol) == peer;
}

void rt_mover_free(rt_mover *mover)
{
    rt_protocol_free(&mover->protocol);
    free(mover->links);
}
