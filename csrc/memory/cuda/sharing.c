/* Lets another process, or an RDMA card, reach a GPU's memory. */
#include <unistd.h>

#include "base/bytes.h"
#include "base/clock.h"
#include "base/error.h"
#include "memory/cuda/gpu.h"

/* The owner waits well beyond the lease, since the peer's thread may be late. */
static const double export_time = 4 * RT_GPU_LEASE;

/* ---- CUDA IPC ---- */

bool rt_gpu_export(const rt_allocation *allocation, rt_cu_handle *handle, rt_error *error)
{
    if (!rt_gpu_enter(allocation->gpu, error))
        return false;
    bool exported = RT_CUDA(error, cuIpcGetMemHandle, handle, (uintptr_t)allocation->start);
    rt_gpu_leave();
    return exported;
}

bool rt_gpu_import(const rt_gpu *gpu, const rt_cu_handle *handle, rt_buffer *memory,
                   rt_error *error)
{
    if (!rt_gpu_enter(gpu, error))
        return false;
    rt_cu_address start = 0;
    size_t size = 0;
    bool opened =
        RT_CUDA(error, cuIpcOpenMemHandle, &start, *handle, RT_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (opened)
        rt_cuda.cuPointerGetAttributes(1, &(unsigned){RT_CU_POINTER_ATTRIBUTE_RANGE_SIZE},
                                       &(void *){&size}, start);
    rt_gpu_leave();
    *memory = (rt_buffer){(char *)(uintptr_t)start, size};
    return opened;
}

void rt_gpu_close_import(const rt_gpu *gpu, char *data)
{
    if (!rt_gpu_enter(gpu, NULL))
        return;
    rt_cuda.cuIpcCloseMemHandle((uintptr_t)data);
    rt_gpu_leave();
}

/* ---- Registered tensors ---- */

rt_region *rt_gpu_adopt(void *data, size_t size, bool writable, rt_status *status, rt_error *error)
{
    rt_allocation allocation;
    if ((*status = rt_gpu_find(data, &allocation, error)) != RT_OK)
        return NULL;
    rt_region *region = rt_region_new(RT_REGION_ADOPTED, data, size, writable);
    if (!region) {
        *status = rt_fail(error, RT_NO_MEMORY, "no memory for a registration");
        return NULL;
    }
    region->gpu = allocation.gpu;
    region->allocation = allocation.id;
    /* Any other kind may be given new pages in its middle, under the id of its start. */
    if (allocation.exportable)
        rt_region_list(region);
    return region;
}

bool rt_gpu_begin_export(rt_region *region)
{
    rt_memory_lock();
    bool kept = region->listed;
    region->exports += kept;
    rt_memory_unlock();
    return kept;
}

void rt_gpu_end_export(rt_region *region)
{
    rt_memory_lock();
    region->exports--;
    region->exported_until = rt_now() + export_time;
    rt_memory_unlock();
}

double rt_gpu_retire(rt_region *region)
{
    rt_region_unlist(region);
    rt_memory_lock();
    double left = region->exports ? export_time : region->exported_until - rt_now();
    rt_memory_unlock();
    return left > 0 ? left : 0;
}

/* ---- GPUDirect RDMA ---- */

int rt_gpu_dma_buf(const rt_region *region, uint64_t *offset)
{
    if (!region->gpu->has_dma_buf || !rt_gpu_enter(region->gpu, NULL))
        return -1;
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uintptr_t address = (uintptr_t)region->buffer.data;
    int descriptor;
    *offset = address % page;
    bool exported = RT_CUDA(NULL, cuMemGetHandleForAddressRange, &descriptor, address - *offset,
                            rt_round_up(*offset + region->buffer.capacity, page),
                            RT_CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
    rt_gpu_leave();
    return exported ? descriptor : -1;
}

bool rt_gpu_flush(const rt_gpu *gpu, rt_error *error)
{
    if (!gpu->needs_flush)
        return true;
    if (!rt_gpu_enter(gpu, error))
        return false;
    bool flushed = RT_CUDA(error, cuFlushGPUDirectRDMAWrites,
                           RT_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                           RT_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
    rt_gpu_leave();
    return flushed;
}
