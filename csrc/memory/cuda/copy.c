/* Copies between a tensor and adjacent bytes, by the GPU's copy engines alone. */
#include "memory/cuda/gpu.h"

static rt_cu_stream stream_for(const rt_gpu *gpu, const rt_gpu_copy *copy)
{
    return copy->reading ? gpu->reading : gpu->writing;
}

static bool queue_rows(const rt_gpu *gpu, const rt_gpu_copy *copy, rt_rows rows, char *packed,
                       rt_error *error)
{
    rt_cu_stream stream = stream_for(gpu, copy);
    if (rows.count > 1 && rows.stride >= (int64_t)rows.run && rows.stride <= gpu->max_pitch) {
        rt_cu_side host = {.memory_type = RT_CU_MEMORYTYPE_HOST, .host = packed, .pitch = rows.run};
        rt_cu_side device = {.memory_type = RT_CU_MEMORYTYPE_UNIFIED,
                             .device = (uintptr_t)rows.data,
                             .pitch = (size_t)rows.stride};
        rt_cu_rows both = {copy->reading ? device : host, copy->reading ? host : device, rows.run,
                           rows.count};
        return RT_CUDA(error, cuMemcpy2DAsync, &both, stream);
    }
    for (int64_t index = 0; index < (int64_t)rows.count; index++) {
        rt_cu_address row = (uintptr_t)(rows.data + index * rows.stride);
        rt_cu_address other = (uintptr_t)(packed + index * (int64_t)rows.run);
        if (!RT_CUDA(error, cuMemcpyAsync, copy->reading ? other : row, copy->reading ? row : other,
                     rows.run, stream))
            return false;
    }
    return true;
}

static bool queue_copy(const rt_gpu *gpu, const rt_gpu_copy *copy, rt_error *error)
{
    for (uint64_t done = 0; done < copy->length;) {
        uint64_t offset = copy->offset + done;
        rt_rows rows = rt_layout_rows(copy->layout, offset, copy->length - done);
        uint64_t length = rows.run * rows.count;
        if (!rows.on_gpu && copy->reading)
            rt_layout_read(copy->layout, offset, copy->packed + done, length);
        else if (!rows.on_gpu)
            rt_layout_write(copy->layout, offset, copy->packed + done, length);
        else if (!queue_rows(gpu, copy, rows, copy->packed + done, error))
            return false;
        done += length;
    }
    return true;
}

rt_cu_event rt_gpu_start_copy(const rt_gpu *gpu, const rt_gpu_copy *copy, rt_error *error)
{
    if (!rt_gpu_enter(gpu, error))
        return NULL;
    rt_cu_stream stream = stream_for(gpu, copy);
    rt_cu_event event = queue_copy(gpu, copy, error) ? rt_gpu_mark(stream, error) : NULL;
    if (!event)
        rt_cuda.cuStreamSynchronize(stream);
    rt_gpu_leave();
    return event;
}

bool rt_gpu_copy_now(const rt_gpu *gpu, const rt_gpu_copy *copy, rt_error *error)
{
    if (!rt_gpu_enter(gpu, error))
        return false;
    bool queued = queue_copy(gpu, copy, error);
    bool ended = RT_CUDA(queued ? error : NULL, cuStreamSynchronize, stream_for(gpu, copy));
    rt_gpu_leave();
    return queued && ended;
}

bool rt_gpu_lock_pages(const rt_gpu *gpu, rt_buffer pages, rt_error *error)
{
    if (!rt_gpu_enter(gpu, error))
        return false;
    bool locked = RT_CUDA(error, cuMemHostRegister, pages.data, pages.capacity,
                          RT_CU_MEMHOSTREGISTER_PORTABLE);
    rt_gpu_leave();
    return locked;
}

void rt_gpu_unlock_pages(const rt_gpu *gpu, char *pages)
{
    if (!rt_gpu_enter(gpu, NULL))
        return;
    rt_cuda.cuMemHostUnregister(pages);
    rt_gpu_leave();
}
