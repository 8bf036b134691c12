/* Chooses a payload's path from what the lane can do, and says why a slower one was taken. */
#include <errno.h>
#include <stdio.h>

#include "base/error.h"
#include "memory/copy_threads.h"
#include "payload/pipeline.h"

enum {
    /* NumPy asks for huge pages from 4 MiB, but an array's two ends stay on small ones. */
    ON_HUGE_PAGES = RT_SCALED(16 << 20)
};

/*
 * Reading a process pins its pages one by one. With small pages that takes longer than a copy
 * through the ring, where the sender's core does half the work.
 */
static bool is_worth_reading(const rt_mover *mover, const rt_link *link, uint64_t size)
{
    const rt_cores *cores = &mover->cores;
    return size >= (cores->spare ? RT_WORTH_SHARING : ON_HUGE_PAGES) || !cores->suffice ||
           link->peer == mover->options.rank;
}

static bool has_long_runs(const rt_layout *layout)
{
    return rt_layout_mean_run(layout) >= RT_SHORTEST_RUN;
}

static bool is_in_heap(rt_buffer hull)
{
    rt_region *region = rt_region_find(hull.data, hull.capacity, false);
    bool found = region && region->kind == RT_REGION_HEAP;
    rt_region_release(region);
    return found;
}

/* The receiver has judged by the whole size, but each array has pages of its own kind. */
bool rt_path_publishes(const rt_mover *mover, const rt_link *link, const rt_layout *source)
{
    if (!link->lane->can.shares_heap || source->on_gpu ||
        !(rt_layout_is_flat(source) || has_long_runs(source)))
        return false;
    if (rt_layout_is_flat(source) ||
        is_worth_reading(mover, link, mover->cores.spare ? source->size : 0))
        return true;
    uint64_t quick = 0;
    for (const rt_piece *piece = source->pieces; piece < source->pieces + source->count;) {
        rt_pieces array = rt_layout_array(source, piece);
        quick += array.hull.capacity >= ON_HUGE_PAGES || is_in_heap(array.hull) ? array.size : 0;
        piece = array.end;
    }
    return quick > source->size / 2;
}

rt_path rt_path_choose(const rt_mover *mover, const rt_link *link, const rt_layout *target,
                       const rt_payload *receive)
{
    bool lasting = !receive || receive->region;
    const rt_capabilities *can = &link->lane->can;
    uint64_t size = target->size;
    bool flat = rt_layout_is_flat(target);
    /* A small tensor is not worth a grant's round trip. It lands in the pool. */
    if (target->on_gpu)
        return size > RT_MAX_EAGER ? RT_PATH_PACED : RT_PATH_STREAM;
    if (size <= RT_SMALL_SIZE)
        return RT_PATH_STREAM;
    /* What one registration or one bounce buffer cannot take is granted piece by piece. */
    if (can->puts && flat)
        return lasting || size <= RT_SEGMENT ? RT_PATH_WRITE : RT_PATH_PACED;
    if (can->puts)
        return size <= RT_BOUNCE && !rt_in_place_is_lasting(target) ? RT_PATH_WRITE : RT_PATH_PACED;
    if (!can->shares_heap || !has_long_runs(target))
        return RT_PATH_STREAM;
    bool reads = (receive && receive->sender_is_busy) || is_worth_reading(mover, link, size);
    return can->gets && reads ? RT_PATH_READ : RT_PATH_MAP;
}

static bool warns_first(rt_mover *mover, int topic)
{
    bool first = !mover->warned[topic];
    mover->warned[topic] = true;
    return first;
}

void rt_path_warn_unregistrable(rt_pipeline *pipeline)
{
    const rt_task *task = &pipeline->task;
    rt_error warning;
    if (!warns_first(pipeline->mover, RT_GPU_PATHS))
        return;
    rt_fail(&warning, RT_OK,
            "%llu bytes could not be registered for RDMA (%s). Such tensors are copied through "
            "the link's buffers, which is slower.%s",
            (unsigned long long)task->region->buffer.capacity, strerror(task->code),
            task->code == ENOMEM ? " Raise 'ulimit -l' to avoid that." : "");
    pipeline->mover->ops->warn(pipeline->mover, task->peer, warning.text);
}

/* ---- Around host memory, for a tensor on a GPU ---- */

static const char *obstacle_to_ipc(const rt_pipeline *pipeline, const rt_lane *lane)
{
    if (!pipeline->mover->options.gpu_ipc)
        return "the cuda_ipc setting is off";
    if (lane->can.same_process)
        return "a process cannot open its own memory by CUDA IPC";
    if (rt_pipeline_op(pipeline)->sending && !pipeline->tensor.allocation.exportable)
        return "CUDA cannot export its memory, which is managed, pooled or an expandable segment";
    return NULL;
}

static const char *obstacle_to_gpudirect(const rt_pipeline *pipeline)
{
    const rt_gpu *gpu = rt_pipeline_gpu(pipeline);
    if (!pipeline->mover->options.gpudirect)
        return "the gpudirect setting is off";
    if (!pipeline->tensor.allocation.resident)
        return "its memory is managed, or on the host";
    if (!rt_pipeline_op(pipeline)->sending && gpu->needs_flush && !gpu->can_flush)
        return "this GPU cannot flush what a card has written";
    return NULL;
}

const char *rt_path_obstacle(const rt_pipeline *pipeline, const rt_lane *lane)
{
    const rt_layout *layout = &rt_pipeline_op(pipeline)->layout;
    const char *obstacle = lane->can.host_only     ? lane->can.host_only
                           : lane->can.puts        ? obstacle_to_gpudirect(pipeline)
                           : lane->can.shares_heap ? obstacle_to_ipc(pipeline, lane)
                                                   : "tcp carries only host memory";
    if (obstacle)
        return obstacle;
    if (!rt_layout_is_flat(layout) && !lane->can.puts)
        return "it is strided, or a mapping";
    return layout->size <= RT_MAX_EAGER ? "it is small" : NULL;
}

void rt_path_note(rt_pipeline *pipeline, rt_gpu_path path, const char *why)
{
    pipeline->path = path;
    snprintf(pipeline->why, sizeof pipeline->why, "%s", why);
}

void rt_path_fall_back(rt_pipeline *pipeline, rt_gpu_path wanted, const char *what)
{
    rt_error warning;
    pipeline->path = RT_GPU_STAGED;
    snprintf(pipeline->why, sizeof pipeline->why, "%.60s: %.120s", what, pipeline->task.error.text);
    rt_fail(&warning, RT_OK, "%s. Such tensors are copied more often, which is slower.",
            pipeline->why);
    if (warns_first(pipeline->mover, wanted))
        pipeline->mover->ops->warn(pipeline->mover, pipeline->link->peer, warning.text);
}

void rt_path_give_up_gpudirect(rt_pipeline *pipeline)
{
    rt_fail(&pipeline->task.error, RT_OK, "%s", strerror(pipeline->task.code));
    rt_path_fall_back(pipeline, RT_GPU_DIRECT,
                      "GPUDirect failed both by dma-buf and as peer memory");
}

static void registered_on_gpu(rt_pipeline *pipeline)
{
    const rt_mr *mr = rt_region_mr(pipeline->task.region, pipeline->lane->can.domain);
    if (mr)
        rt_path_note(pipeline, RT_GPU_DIRECT,
                     mr->by_dma_buf ? "it is registered by dma-buf"
                                    : "it is registered as peer memory");
    else
        rt_path_give_up_gpudirect(pipeline);
}

rt_next rt_path_try_gpudirect(rt_pipeline *pipeline)
{
    rt_payload *payload = pipeline->payload;
    const rt_layout *layout = &payload->op.layout;
    if (rt_path_obstacle(pipeline, pipeline->lane))
        return RT_NEXT_AT_ONCE;
    if (!rt_layout_is_flat(layout)) {
        rt_path_note(pipeline, RT_GPU_DIRECT, "its long runs are registered");
        return RT_NEXT_AT_ONCE;
    }
    if (!payload->region &&
        (payload->region = rt_region_borrow(layout->flat, layout->size, !payload->op.sending)))
        payload->region->gpu = rt_pipeline_gpu(pipeline);
    pipeline->task.region = payload->region;
    return payload->region ? rt_pipeline_task(pipeline, RT_TASK_REGISTER, registered_on_gpu)
                           : RT_NEXT_AT_ONCE;
}
