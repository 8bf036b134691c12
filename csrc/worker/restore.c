/* Gives what a receive got to the next receive, when its own caller cannot take it. */
#include "memory/cuda/gpu.h"
#include "worker/progress.h"

uint64_t rt_transfer_arrival(const rt_transfer *receive)
{
    return receive->status == RT_PENDING ? 0 : receive->payload.op.arrival;
}

bool rt_transfer_can_restore(rt_transfer *receive)
{
    rt_engine *engine = receive->engine;
    if (engine->inert || !rt_transfer_arrival(receive))
        return false;
    rt_lock(engine);
    bool possible = rt_protocol_can_receive(&engine->mover.protocol, &receive->payload.op.key);
    rt_unlock(engine);
    return possible;
}

static const char *address_on_gpu(const rt_layout *layout)
{
    for (size_t index = 0; index < layout->count; index++) {
        if (layout->pieces[index].on_gpu && layout->pieces[index].size)
            return layout->pieces[index].data;
    }
    return layout->flat;
}

static bool read_from_gpu(const rt_layout *layout, uint64_t size, char *to)
{
    rt_allocation allocation;
    rt_error error;
    rt_gpu_copy copy = {layout, 0, size, to, true};
    return rt_gpu_find(address_on_gpu(layout), &allocation, &error) == RT_OK &&
           rt_gpu_copy_now(allocation.gpu, &copy, &error);
}

rt_region *rt_transfer_copy_out(const rt_transfer *receive)
{
    const rt_op *op = &receive->payload.op;
    rt_region *copy = rt_pool_allocate(op->size);
    if (!copy || !op->size)
        return copy;
    if (!op->layout.on_gpu) {
        rt_layout_read(&op->layout, 0, copy->buffer.data, op->size);
    } else if (!read_from_gpu(&op->layout, op->size, copy->buffer.data)) {
        rt_region_release(copy);
        return NULL;
    }
    return copy;
}

uint64_t rt_transfer_restore(rt_transfer *receive, rt_region *payload)
{
    rt_engine *engine = receive->engine;
    rt_buffer *buffer = payload ? &rt_region_hold(payload)->buffer : NULL;
    rt_lock(engine);
    uint64_t id = rt_protocol_restore(&engine->mover.protocol, &receive->payload.op, buffer);
    rt_flush_and_unlock(engine);
    if (!id)
        rt_region_release(payload);
    return id;
}

bool rt_transfer_reclaim(rt_transfer *receive, uint64_t id)
{
    rt_engine *engine = receive->engine;
    if (engine->inert)
        return false;
    rt_lock(engine);
    bool reclaimed = rt_protocol_reclaim(&engine->mover.protocol, receive->payload.op.peer, id);
    rt_flush_and_unlock(engine);
    return reclaimed;
}
