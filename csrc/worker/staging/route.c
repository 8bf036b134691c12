/* Whether a tensor on a GPU can go around host memory, and if not, why. */
#include <stdio.h>

#include "worker/staging/staging.h"

static const char *obstacle_to_ipc(const rt_transfer *transfer, const rt_link *link)
{
    if (!transfer->engine->options.cuda_ipc)
        return "the cuda_ipc setting is off";
    if (link->same_process)
        return "a process cannot open its own memory by CUDA IPC";
    if (transfer->op.sending && !transfer->pipeline->tensor.allocation.exportable)
        return "CUDA cannot export its memory, which is managed, pooled or an expandable segment";
    return NULL;
}

static const char *obstacle_to_gpudirect(const rt_transfer *transfer)
{
    const rt_allocation *allocation = &transfer->pipeline->tensor.allocation;
    if (!transfer->engine->options.gpudirect)
        return "the gpudirect setting is off";
    if (!allocation->resident)
        return "its memory is managed, or on the host";
    if (!transfer->op.sending && allocation->gpu->needs_flush && !allocation->gpu->can_flush)
        return "this GPU cannot flush what a card has written";
    return NULL;
}

const char *rt_route_obstacle(const rt_transfer *transfer, const rt_link *link)
{
    if (!link->table->pull && !link->domain)
        return "tcp carries only host memory";
    const char *obstacle =
        link->domain ? obstacle_to_gpudirect(transfer) : obstacle_to_ipc(transfer, link);
    if (obstacle)
        return obstacle;
    if (!rt_layout_is_flat(&transfer->op.layout))
        return "it is strided, or a mapping";
    return transfer->op.layout.size <= RT_MAX_EAGER ? "it is small" : NULL;
}

void rt_route_note(rt_pipeline *pipeline, rt_gpu_path path, const char *why)
{
    pipeline->path = path;
    snprintf(pipeline->why, sizeof pipeline->why, "%s", why);
}

void rt_route_fall_back(rt_pipeline *pipeline, rt_gpu_path wanted, const char *what,
                        const char *cause)
{
    rt_engine *engine = rt_pipeline_engine(pipeline);
    pipeline->path = RT_GPU_STAGED;
    snprintf(pipeline->why, sizeof pipeline->why, "%.60s: %.120s", what, cause);
    if (engine->stager->warned[wanted])
        return;
    engine->stager->warned[wanted] = true;
    rt_notify(engine, RT_NOTICE_WARNING, rt_pipeline_op(pipeline)->peer,
              "%s. Such tensors are copied more often, which is slower.", pipeline->why);
}

static rt_region *region_on_gpu(rt_pipeline *pipeline)
{
    rt_transfer *transfer = pipeline->transfer;
    const rt_layout *layout = &transfer->op.layout;
    if (rt_route_obstacle(transfer, pipeline->link))
        return NULL;
    if (!transfer->region &&
        (transfer->region = rt_region_borrow(layout->flat, layout->size, !transfer->op.sending)))
        transfer->region->gpu = rt_pipeline_gpu(pipeline);
    return transfer->region;
}

const rt_mr *rt_route_register(rt_pipeline *pipeline)
{
    rt_engine *engine = rt_pipeline_engine(pipeline);
    const rt_op *op = rt_pipeline_op(pipeline);
    rt_domain *domain = pipeline->link->domain;
    rt_region *region =
        op->layout.on_gpu ? region_on_gpu(pipeline) : rt_region_for(pipeline->transfer);
    if (!region)
        return NULL;
    if (!op->layout.on_gpu)
        return rt_region_mr(region, domain)
                   ?: rt_register_unlocked(engine, op->peer, region, domain);
    rt_unlock(engine);
    int code = rt_region_register(region, domain);
    rt_lock(engine);
    const rt_mr *mr = rt_region_mr(region, domain);
    if (mr)
        rt_route_note(pipeline, RT_GPU_DIRECT,
                      mr->by_dma_buf ? "it is registered by dma-buf"
                                     : "it is registered as peer memory");
    else
        rt_route_fall_back(pipeline, RT_GPU_DIRECT,
                           "GPUDirect failed both by dma-buf and as peer memory", strerror(code));
    return mr;
}
