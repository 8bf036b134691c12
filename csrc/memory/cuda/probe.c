/* What the doctor and the benchmark ask of a GPU. */
#include <math.h>

#include "base/clock.h"
#include "base/error.h"
#include "memory/cuda/gpu.h"

enum {
    TIMINGS = 6
};

rt_status rt_gpu_survey(int number, rt_gpu_facts *facts, rt_error *error)
{
    int device;
    *facts = (rt_gpu_facts){0};
    if (rt_cuda_load(error) != RT_OK || !RT_CUDA(error, cuDeviceGetCount, &facts->count))
        return RT_UNAVAILABLE;
    if (facts->count == 0)
        return rt_fail(error, RT_UNAVAILABLE, "the CUDA driver has no device");
    bool known = RT_CUDA(error, cuDriverGetVersion, &facts->driver) &&
                 RT_CUDA(error, cuDeviceGet, &device, number % facts->count) &&
                 RT_CUDA(error, cuDeviceGetName, facts->name, sizeof facts->name - 1, device) &&
                 RT_CUDA(error, cuDeviceGetPCIBusId, facts->bus, sizeof facts->bus - 1, device);
    return known ? RT_OK : RT_UNAVAILABLE;
}

static rt_status enter(int ordinal, rt_gpu **gpu, rt_error *error)
{
    rt_status status = rt_gpu_open(ordinal, gpu, error);
    return status != RT_OK || rt_gpu_enter(*gpu, error) ? status : RT_GPU_FAILED;
}

rt_status rt_gpu_allocate(int ordinal, size_t size, uintptr_t *address, rt_error *error)
{
    rt_gpu *gpu;
    rt_status status = enter(ordinal, &gpu, error);
    if (status != RT_OK)
        return status;
    rt_cu_address start = 0;
    bool made = RT_CUDA(error, cuMemAlloc, &start, size);
    rt_gpu_leave();
    *address = (uintptr_t)start;
    return made ? RT_OK : RT_GPU_FAILED;
}

void rt_gpu_free(int ordinal, uintptr_t address)
{
    rt_gpu *gpu;
    if (!address || enter(ordinal, &gpu, &(rt_error){0}) != RT_OK)
        return;
    rt_cuda.cuMemFree(address);
    rt_gpu_leave();
}

static bool time_copies(const rt_gpu *gpu, uintptr_t to, uintptr_t from, size_t size, int count,
                        double *seconds, rt_error *error)
{
    bool copied = true;
    *seconds = INFINITY;
    for (int timing = 0; timing < TIMINGS && copied; timing++) {
        double started = rt_now();
        for (int index = 0; index < count && copied; index++)
            copied = RT_CUDA(error, cuMemcpyAsync, to, from, size, gpu->writing);
        copied &= RT_CUDA(error, cuStreamSynchronize, gpu->writing);
        *seconds = rt_sooner(*seconds, rt_now() - started);
    }
    return copied;
}

static bool time_with_host(const rt_gpu *gpu, uintptr_t device, bool reading, size_t size,
                           int count, double *seconds, rt_error *error)
{
    rt_region *host = rt_region_share(size);
    bool locked = host && rt_gpu_lock_pages(gpu, host->buffer, error);
    if (!host)
        rt_fail(error, RT_NO_MEMORY, "no memory to copy to");
    uintptr_t pages = locked ? (uintptr_t)host->buffer.data : 0;
    bool timed = locked && time_copies(gpu, reading ? pages : device, reading ? device : pages,
                                       size, count, seconds, error);
    if (locked)
        rt_gpu_unlock_pages(gpu, host->buffer.data);
    rt_region_release(host);
    return timed;
}

rt_status rt_gpu_time_copies(int ordinal, rt_gpu_direction direction, size_t size, int count,
                             double *seconds, rt_error *error)
{
    rt_gpu *gpu;
    uintptr_t device = 0;
    rt_status status = rt_gpu_allocate(ordinal, 2 * size, &device, error);
    if (status == RT_OK && (status = enter(ordinal, &gpu, error)) == RT_OK) {
        bool timed = direction == RT_GPU_TO_GPU
                         ? time_copies(gpu, device + size, device, size, count, seconds, error)
                         : time_with_host(gpu, device, direction == RT_GPU_TO_HOST, size, count,
                                          seconds, error);
        rt_gpu_leave();
        status = timed ? RT_OK : RT_GPU_FAILED;
    }
    rt_gpu_free(ordinal, device);
    return status;
}
