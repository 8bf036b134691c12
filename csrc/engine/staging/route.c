/* Whether a tensor on a GPU can go around host memory, and if not, why. */
#include <stdio.h>

#include "engine/staging/staging.h"

static const char *obstacle_to_ipc(const rt_transfer *transfer, const rt_link *link)
{
    if (!transfer->engine->options.cuda_ipc)
        return "the cuda_ipc setting is off";
    if (link->same_process)
        return "a process cannot open its own memory by CUDA IPC";
    if (transfer->op.sending && !transfer->flow->tensor.allocation.exportable)
        return "CUDA cannot export its memory, which is managed, pooled or an expandable segment";
    return NULL;
}

static const char *obstacle_to_gpudirect(const rt_transfer *transfer)
{
    const rt_allocation *allocation = &transfer->flow->tensor.allocation;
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

void rt_route_note(rt_flow *flow, rt_gpu_path path, const char *why)
{
    flow->path = path;
    snprintf(flow->why, sizeof flow->why, "%s", why);
}

void rt_route_fall_back(rt_flow *flow, rt_gpu_path wanted, const char *what, const char *cause)
{
    rt_engine *engine = rt_flow_engine(flow);
    flow->path = RT_GPU_STAGED;
    snprintf(flow->why, sizeof flow->why, "%.60s: %.120s", what, cause);
    if (engine->stager->warned[wanted])
        return;
    engine->stager->warned[wanted] = true;
    rt_notify(engine, RT_NOTICE_WARNING, rt_flow_op(flow)->peer,
              "%s. Such tensors are copied more often, which is slower.", flow->why);
}

static rt_region *region_on_gpu(rt_flow *flow)
{
    rt_transfer *transfer = flow->transfer;
    const rt_layout *layout = &transfer->op.layout;
    if (rt_route_obstacle(transfer, flow->link))
        return NULL;
    if (!transfer->region &&
        (transfer->region = rt_region_borrow(layout->flat, layout->size, !transfer->op.sending)))
        transfer->region->gpu = rt_flow_gpu(flow);
    return transfer->region;
}

const rt_pin *rt_route_register(rt_flow *flow)
{
    rt_engine *engine = rt_flow_engine(flow);
    const rt_op *op = rt_flow_op(flow);
    rt_domain *domain = flow->link->domain;
    rt_region *region = op->layout.on_gpu ? region_on_gpu(flow) : rt_region_for(flow->transfer);
    if (!region)
        return NULL;
    if (!op->layout.on_gpu)
        return rt_region_pinned(region, domain)
                   ?: rt_pin_unlocked(engine, op->peer, region, domain);
    rt_unlock(engine);
    int code = rt_region_pin(region, domain);
    rt_lock(engine);
    const rt_pin *pin = rt_region_pinned(region, domain);
    if (pin)
        rt_route_note(flow, RT_GPU_DIRECT,
                      pin->by_dma_buf ? "it is registered by dma-buf"
                                      : "it is registered as peer memory");
    else
        rt_route_fall_back(flow, RT_GPU_DIRECT,
                           "GPUDirect failed both by dma-buf and as peer memory", strerror(code));
    return pin;
}
