/*
 * The pipeline of a receive with `out`. Where it paces the sender, that moves only what it has been
 * granted, so the lane never waits for a bounce buffer, a registration or a kernel. The protocol
 * ends the receive when the last byte has arrived, and the pipeline holds it until the last copy
 * has.
 */
#include "payload/pipeline.h"

enum {
    COPY_SLICE = RT_SCALED(2 << 20)
};

static void tell(rt_mover *mover, int peer, const rt_rdesc *rdesc, rt_rbuf rbuf, uint64_t size,
                 rt_bytes extents)
{
    rt_message message = {.type = RT_GRANT,
                          .number = rdesc->number,
                          .size = size,
                          .rbuf = rbuf,
                          .description = extents};
    message.rbuf.buffer = rdesc->rbuf.buffer;
    rt_protocol_tell(&mover->protocol, peer, &message);
}

void rt_receive_stop_pacing(rt_mover *mover, int peer, rt_rdesc *rdesc)
{
    rdesc->rbuf.path = RT_PATH_STREAM;
    tell(mover, peer, rdesc, (rt_rbuf){.path = RT_PATH_STREAM}, rdesc->size, (rt_bytes){0});
}

/* From here on the receive cannot hand its tensor back. */
static rt_next grant(rt_pipeline *pipeline, const rt_fragment *fragment)
{
    const rt_op *receive = rt_pipeline_op(pipeline);
    char room[RT_MOST_EXTENTS * RT_EXTENT_SIZE];
    rt_bytes extents = {0};
    if (fragment->mr && !fragment->staged)
        extents = rt_scatter_encode(&receive->layout, fragment->offset, fragment->length, room);
    receive->rdesc->started = true;
    tell(pipeline->mover, pipeline->link->peer, receive->rdesc, fragment->rbuf, fragment->length,
         extents);
    return RT_NEXT_AT_ONCE;
}

static rt_next grant_next(rt_pipeline *pipeline)
{
    const rt_capabilities *can = &pipeline->lane->can;
    uint64_t left = rt_pipeline_op(pipeline)->layout.size - pipeline->offset;
    rt_rbuf rbuf = {.path = can->puts          ? RT_PATH_WRITE
                            : can->shares_heap ? RT_PATH_MAP
                                               : RT_PATH_STREAM};
    rt_next next = RT_NEXT_KICK;
    rt_fragment *fragment = left ? rt_fragment_prepare(pipeline, rbuf, left, &next) : NULL;
    if (!fragment)
        return next;
    if (fragment->mr) {
        rt_rbuf_point(&fragment->rbuf, fragment->mr, fragment->memory.data);
    } else if (rbuf.path == RT_PATH_MAP) {
        fragment->rbuf.address = fragment->memory.region->heap_offset;
    } else {
        fragment->rbuf.path = RT_PATH_STREAM;
    }
    return grant(pipeline, fragment);
}

/* ---- CUDA IPC: the copy is the only fragment, and is granted once it has been made ---- */

static void imported(rt_pipeline *pipeline)
{
    pipeline->importing = true;
    if (pipeline->task.status == RT_OK)
        rt_path_note(pipeline, RT_GPU_IPC, "it was copied from the sender's process");
    else
        rt_path_fall_back(pipeline, RT_GPU_IPC, "CUDA IPC failed");
}

static rt_next try_ipc(rt_pipeline *pipeline)
{
    uint64_t size = rt_pipeline_op(pipeline)->layout.size;
    pipeline->fragments[0] = (rt_fragment){pipeline, 0, size, .rbuf.path = RT_PATH_IPC};
    pipeline->task.memory = &pipeline->fragments[0].memory;
    pipeline->task.size = size;
    return rt_pipeline_task(pipeline, RT_TASK_IMPORT, imported);
}

/* The sender may free its memory once it hears, so unless there is a lease that is closed first. */
static rt_next import_step(rt_pipeline *pipeline)
{
    const rt_op *receive = rt_pipeline_op(pipeline);
    rt_fragment *fragment = &pipeline->fragments[0];
    bool wanted = receive->state == RT_OP_MATCHED && pipeline->path == RT_GPU_IPC;
    if (wanted && !receive->rdesc->started) {
        receive->rdesc->started = true;
        return rt_pipeline_copy(pipeline, fragment);
    }
    if (fragment->memory.copy)
        return rt_pipeline_poll_copy(pipeline, fragment);
    if (fragment->memory.import) {
        pipeline->export.lease = wanted ? pipeline->export.lease : 0;
        pipeline->task.memory = &fragment->memory;
        return rt_pipeline_task(pipeline, RT_TASK_RELEASE, NULL);
    }
    pipeline->importing = false;
    if (!wanted)
        return RT_NEXT_AT_ONCE;
    pipeline->begun = pipeline->prepared = 1;
    pipeline->offset = fragment->length;
    return grant(pipeline, fragment);
}

static rt_next route(rt_pipeline *pipeline)
{
    const char *obstacle = rt_path_obstacle(pipeline, pipeline->lane);
    pipeline->routed = true;
    rt_path_note(pipeline, RT_GPU_STAGED,
                 obstacle ?: "the sender's memory is on the host, or it stages");
    if (obstacle || pipeline->failed)
        return RT_NEXT_AT_ONCE;
    if (pipeline->lane->can.puts)
        return rt_path_try_gpudirect(pipeline);
    return pipeline->exported ? try_ipc(pipeline) : RT_NEXT_AT_ONCE;
}

/* ---- Copying in ---- */

/* Starts the copy of what has arrived, or frees what has been copied. */
static rt_next copy_in(rt_pipeline *pipeline, bool wanted)
{
    if (pipeline->copied < pipeline->linked) {
        rt_fragment *fragment = rt_fragment_at(pipeline, pipeline->copied++);
        /* Also for a failed receive: a card's write must not surface after it has ended. */
        if (rt_pipeline_gpu(pipeline) && !fragment->staged && fragment->rbuf.path == RT_PATH_WRITE)
            return rt_pipeline_task(pipeline, RT_TASK_FLUSH, rt_pipeline_check_gpu);
        return fragment->staged && wanted && !pipeline->failed
                   ? rt_pipeline_copy(pipeline, fragment)
                   : RT_NEXT_AT_ONCE;
    }
    if (pipeline->freed == pipeline->copied)
        return RT_NEXT_KICK;
    rt_fragment *oldest = rt_fragment_at(pipeline, pipeline->freed);
    return oldest->memory.copy ? rt_pipeline_poll_copy(pipeline, oldest)
                               : rt_fragment_free(pipeline, false);
}

/* The payload reached the pool: it is small, or came before this receive. */
static rt_next copy_from_pool(rt_pipeline *pipeline)
{
    rt_op *receive = rt_pipeline_op(pipeline);
    if (!pipeline->ready && pipeline->mover->closed) {
        receive->status = RT_CLOSED;
    } else if (!pipeline->ready && receive->size) {
        return rt_pipeline_poll_ready(pipeline);
    } else if (pipeline->offset < receive->size) {
        uint64_t length = rt_min(receive->size - pipeline->offset, COPY_SLICE);
        *rt_fragment_at(pipeline, pipeline->begun) =
            (rt_fragment){pipeline, pipeline->offset, length, .staged = true,
                          .memory.data = receive->buffer->data + pipeline->offset};
        pipeline->offset += length;
        pipeline->linked = pipeline->prepared = ++pipeline->begun;
        return RT_NEXT_AT_ONCE;
    }
    rt_region_release(rt_payload_take(pipeline->payload));
    return RT_NEXT_AT_ONCE;
}

/* What is left was granted to a lane that is gone, or not at all. */
static rt_next end(rt_pipeline *pipeline)
{
    const rt_op *receive = rt_pipeline_op(pipeline);
    rt_next next = copy_in(pipeline, receive->status == RT_OK);
    if (next != RT_NEXT_KICK)
        return next;
    if (pipeline->linked < pipeline->begun) {
        rt_fragment *fragment = rt_fragment_at(pipeline, pipeline->linked++);
        if (!fragment->is_chunk)
            return RT_NEXT_AT_ONCE;
        pipeline->copied++;
        return rt_fragment_free(pipeline, true);
    }
    if (receive->status == RT_OK && receive->buffer)
        return copy_from_pool(pipeline);
    rt_rdesc *rdesc = rt_target_of(pipeline);
    if (rdesc && rdesc->state == RT_RDESC_MOVING && rdesc->rbuf.path == RT_PATH_PACED)
        rt_receive_stop_pacing(pipeline->mover, pipeline->link->peer, rdesc);
    return rt_pipeline_close(pipeline);
}

rt_next rt_receive_step(rt_pipeline *pipeline)
{
    if (pipeline->importing)
        return import_step(pipeline);
    if (rt_pipeline_op(pipeline)->state == RT_OP_ENDED)
        return end(pipeline);
    if (!pipeline->rdesc)
        return RT_NEXT_KICK;
    if (!pipeline->ready)
        return rt_pipeline_poll_ready(pipeline);
    if (rt_pipeline_gpu(pipeline) && !pipeline->routed)
        return route(pipeline);
    /* Granting comes first, so that the sender's work overlaps with ours. */
    rt_next granting = grant_next(pipeline);
    if (granting == RT_NEXT_AT_ONCE || granting == RT_NEXT_TASK)
        return granting;
    rt_next copying = copy_in(pipeline, true);
    return copying == RT_NEXT_KICK ? granting : copying;
}
