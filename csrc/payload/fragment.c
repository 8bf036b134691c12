/*
 * Cuts a payload into fragments, at either end. Long runs of the tensor move in place. What lies
 * between them, or on a GPU, goes through a bounce buffer.
 */
#include <stdlib.h>

#include "payload/pipeline.h"

enum {
    /* One frozen peer cannot use up the bounce buffers, nor one transfer those of its peer. */
    BOUNCE_BYTES_OF_PEER = RT_BOUNCE_BYTES / 4,
    GPU_WINDOW = BOUNCE_BYTES_OF_PEER / RT_GPU_CHUNK / 2,
    SHORTEST_BOUNCE = RT_SCALED(64 << 10),
};

/* ---- Bounce buffers ---- */

/* Sends and receives have a share each, so that neither waits for the other. */
static bool charge(rt_pipeline *pipeline, rt_fragment *fragment, uint64_t size)
{
    bool sending = rt_pipeline_op(pipeline)->sending;
    uint64_t *all = &pipeline->mover->bounce_bytes[sending];
    uint64_t *of_peer = &pipeline->link->bounce_bytes[sending];
    bool first_on_host = *of_peer == 0 && !fragment->is_chunk;
    if (!first_on_host && (*all + size > RT_BOUNCE_BYTES || *of_peer + size > BOUNCE_BYTES_OF_PEER))
        return false;
    fragment->charge = size;
    *all += size;
    *of_peer += size;
    return true;
}

static void refund(rt_pipeline *pipeline, const rt_fragment *fragment)
{
    bool sending = rt_pipeline_op(pipeline)->sending;
    pipeline->mover->bounce_bytes[sending] -= fragment->charge;
    pipeline->link->bounce_bytes[sending] -= fragment->charge;
    rt_pipelines_kick(&pipeline->mover->starved);
}

static void got_bounce(rt_pipeline *pipeline)
{
    const rt_task *task = &pipeline->task;
    if (!task->memory->data)
        rt_pipeline_fail_link(pipeline, task->kind == RT_TASK_MAP_CHUNK
                                            ? "memory that it granted cannot be mapped"
                                            : "there was no memory to stage a tensor");
    else if (task->status != RT_OK)
        rt_path_fall_back(pipeline, RT_GPU_STAGED, "host memory cannot be pinned");
}

static rt_next take_chunk(rt_pipeline *pipeline, rt_fragment *fragment)
{
    rt_mover *mover = pipeline->mover;
    fragment->is_chunk = true;
    fragment->length = rt_min(fragment->length, RT_GPU_CHUNK);
    if (pipeline->path == RT_GPU_DIRECT)
        fragment->length = rt_in_place_distance(pipeline, fragment->offset, fragment->length);
    pipeline->window = (unsigned)rt_min(pipeline->window, GPU_WINDOW);
    if (!charge(pipeline, fragment, RT_GPU_CHUNK))
        return RT_NEXT_BOUNCE;
    if (!mover->idle_chunk_count)
        return rt_pipeline_task(pipeline, RT_TASK_MAKE_CHUNK, got_bounce);
    fragment->memory = mover->idle_chunks[--mover->idle_chunk_count];
    return RT_NEXT_AT_ONCE;
}

/* Pool blocks stay registered, so a bounce buffer is registered only on its first use. */
static rt_next take_bounce(rt_pipeline *pipeline, rt_fragment *fragment)
{
    fragment->length =
        rt_in_place_distance(pipeline, fragment->offset, rt_min(fragment->length, RT_BOUNCE));
    uint64_t size = fragment->length > SHORTEST_BOUNCE ? RT_BOUNCE : SHORTEST_BOUNCE;
    if (!charge(pipeline, fragment, size))
        return RT_NEXT_BOUNCE;
    if ((fragment->memory.region = rt_pool_allocate(size)))
        fragment->memory.data = fragment->memory.region->buffer.data;
    else
        rt_pipeline_fail_link(pipeline, "there was no memory to stage a tensor");
    return RT_NEXT_AT_ONCE;
}

static rt_next begin(rt_pipeline *pipeline, rt_fragment *fragment)
{
    bool on_gpu = rt_pipeline_op(pipeline)->layout.on_gpu;
    rt_path path = fragment->rbuf.path;
    bool may_put = path == RT_PATH_WRITE && (!on_gpu || pipeline->path == RT_GPU_DIRECT);
    if ((path == RT_PATH_STREAM && !on_gpu) || (may_put && rt_in_place_take(pipeline, fragment)))
        return RT_NEXT_AT_ONCE;
    fragment->staged = true;
    pipeline->task.memory = &fragment->memory;
    pipeline->task.address = fragment->rbuf.address;
    if (path == RT_PATH_MAP && rt_pipeline_op(pipeline)->sending)
        return rt_pipeline_task(pipeline, RT_TASK_MAP_CHUNK, got_bounce);
    return on_gpu ? take_chunk(pipeline, fragment) : take_bounce(pipeline, fragment);
}

/* ---- Registering ---- */

/* A fragment holds the region too, so this deregisters nothing. */
static void leave_span(rt_span *span)
{
    rt_region_release(span->region);
    span->region = NULL;
}

/* This is quick, unless the registration succeeded with some of several cards. */
static void undo(rt_pipeline *pipeline, rt_fragment *fragment)
{
    rt_mover *mover = pipeline->mover;
    if (fragment->is_chunk)
        mover->idle_chunks[mover->idle_chunk_count++] = fragment->memory;
    else
        rt_region_release(fragment->memory.region);
    refund(pipeline, fragment);
    pipeline->begun--;
}

/* Under a limit on locked memory, fewer fragments at a time may fit. Otherwise it is copied. */
static void registered(rt_pipeline *pipeline)
{
    rt_fragment *fragment = rt_fragment_at(pipeline, pipeline->prepared);
    uint64_t others = pipeline->prepared - pipeline->freed;
    if (!pipeline->task.code)
        return;
    if (others) {
        pipeline->window = (unsigned)others;
        undo(pipeline, fragment);
        return;
    }
    if (rt_pipeline_gpu(pipeline) && !fragment->staged)
        rt_path_give_up_gpudirect(pipeline);
    else
        rt_path_warn_unregistrable(pipeline);
    /* A bounce buffer serves even so: the lane then copies from it, or streams into it. */
    fragment->unregistrable = true;
    if (fragment->staged)
        return;
    if (fragment->span)
        leave_span(fragment->span);
    /* The pieces of a shared span may yet fit one by one. */
    if (fragment->span && fragment->span != &pipeline->segment)
        fragment->span->refused = true;
    else
        pipeline->stages_all = true;
    undo(pipeline, fragment);
}

rt_fragment *rt_fragment_prepare(rt_pipeline *pipeline, rt_rbuf rbuf, uint64_t limit, rt_next *next)
{
    rt_fragment *fragment = rt_fragment_at(pipeline, pipeline->prepared);
    bool has_begun = pipeline->begun > pipeline->prepared;
    *next = RT_NEXT_KICK;
    if (pipeline->stuck || (!has_begun && pipeline->begun - pipeline->freed >= pipeline->window))
        return NULL;
    if (!has_begun) {
        *fragment = (rt_fragment){pipeline, pipeline->offset, limit, .rbuf = rbuf};
        *next = begin(pipeline, fragment);
        pipeline->begun += *next != RT_NEXT_BOUNCE;
        return NULL;
    }
    rt_region *region = fragment->memory.region;
    if (rbuf.path == RT_PATH_WRITE && !fragment->unregistrable &&
        !(fragment->mr = rt_region_mr(region, pipeline->lane->can.domain))) {
        pipeline->task.region = region;
        *next = rt_pipeline_task(pipeline, RT_TASK_REGISTER, registered);
        return NULL;
    }
    pipeline->offset += fragment->length;
    pipeline->prepared++;
    pipeline->put_in_place += fragment->mr && !fragment->staged ? fragment->length : 0;
    if (fragment->span && pipeline->offset >= fragment->span->end)
        leave_span(fragment->span);
    return fragment;
}

/* A lost peer's write to a chunk cannot be revoked, but its offset in the heap is never used again.
 */
rt_next rt_fragment_free(rt_pipeline *pipeline, bool exposed)
{
    rt_mover *mover = pipeline->mover;
    rt_fragment *fragment = rt_fragment_at(pipeline, pipeline->freed++);
    rt_memory *memory = pipeline->task.memory = &fragment->memory;
    if (fragment->ends_grant)
        free(fragment->scatter);
    if (fragment->charge)
        refund(pipeline, fragment);
    if (fragment->is_chunk && memory->region && !exposed)
        mover->idle_chunks[mover->idle_chunk_count++] = *memory;
    else if (memory->import || fragment->is_chunk ||
             (memory->region && memory->region->kind == RT_REGION_BORROWED))
        return rt_pipeline_task(pipeline, RT_TASK_RELEASE, NULL);
    else
        rt_region_release(memory->region);
    return RT_NEXT_AT_ONCE;
}
