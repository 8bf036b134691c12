/* Copies a send that nobody has asked for, so that its caller can go on. */
#include "payload/pipeline.h"

enum {
    COPY_SLICE = RT_SCALED(1 << 20)
};

bool rt_payload_is_unmatched(const rt_payload *send)
{
    return send->op.state == RT_OP_QUEUED || send->op.state == RT_OP_ANNOUNCED;
}

void rt_payload_watch(rt_payload *send)
{
    if (send->pipeline && !send->pipeline->ready) {
        send->pipeline->wakes_sender = true;
        rt_pipeline_kick(send->pipeline);
    }
}

bool rt_payload_can_buffer(const rt_payload *send)
{
    const rt_pipeline *pipeline = send->pipeline;
    return rt_payload_is_unmatched(send) && !send->must_borrow && !send->buffering &&
           (!pipeline || (pipeline->ready && !pipeline->failed));
}

static void finish(rt_mover *mover, rt_payload *send, rt_region *copy, uint64_t copied)
{
    rt_peer_stats *stats = &mover->links[send->op.peer]->stats;
    stats->bytes_staged += copied;
    send->buffering = false;
    if (copy && rt_payload_is_unmatched(send)) {
        rt_region_release(send->region);
        rt_layout_free(&send->op.layout);
        send->region = copy;
        send->op.layout = rt_layout_flat(copy->buffer.data, send->op.size);
        send->op.promised = true;
    } else {
        rt_region_release(copy);
        stats->buffered_bytes -= send->buffered;
        send->buffered = 0;
        send->must_borrow = true;
    }
    mover->ops->changed(mover);
}

/* It gives up as soon as the receiver asks, since the payload then goes from where it is. */
rt_next rt_buffered_step(rt_pipeline *pipeline)
{
    rt_payload *send = pipeline->payload;
    uint64_t offset = pipeline->buffered;
    uint64_t length = rt_min(send->op.size - offset, COPY_SLICE);
    if (!length || !rt_payload_is_unmatched(send)) {
        finish(pipeline->mover, send, pipeline->buffer, offset);
        return RT_NEXT_AT_ONCE;
    }
    pipeline->buffered += length;
    pipeline->task.memory = NULL;
    pipeline->task.copy = (rt_gpu_copy){&send->op.layout, offset, length,
                                        pipeline->buffer->buffer.data + offset, true};
    return rt_pipeline_task(pipeline, RT_TASK_COPY, rt_pipeline_check_gpu);
}

void rt_payload_buffer(rt_mover *mover, rt_payload *send, uint64_t cost)
{
    uint64_t size = send->op.size;
    rt_region *copy = rt_pool_allocate(size);
    send->buffered = cost;
    mover->links[send->op.peer]->stats.buffered_bytes += cost;
    if (copy && (send->pipeline ||
                 (size > RT_COPY_AT_ONCE && rt_pipeline_open(mover, send, rt_send_step)))) {
        send->buffering = true;
        send->pipeline->buffer = copy;
        rt_pipeline_kick(send->pipeline);
        return;
    }
    if (copy)
        rt_layout_read(&send->op.layout, 0, copy->buffer.data, size);
    finish(mover, send, copy, copy ? size : 0);
}
