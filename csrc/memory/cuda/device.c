/* Devices, addresses and events. */
#include <pthread.h>

#include "base/error.h"
#include "memory/cuda/gpu.h"

enum {
    MOST_GPUS = 256
};

bool rt_gpu_enter(const rt_gpu *gpu, rt_error *error)
{
    return RT_CUDA(error, cuCtxPushCurrent, gpu->context);
}

void rt_gpu_leave(void)
{
    rt_cu_context ours;
    rt_cuda.cuCtxPopCurrent(&ours);
}

static int attribute_of(int device, unsigned attribute)
{
    int value = 0;
    return rt_cuda.cuDeviceGetAttribute(&value, attribute, device) == 0 ? value : 0;
}

static bool set_up(rt_gpu *gpu, int ordinal, rt_error *error)
{
    int device;
    if (!RT_CUDA(error, cuDeviceGet, &device, ordinal) ||
        (!gpu->context && !RT_CUDA(error, cuDevicePrimaryCtxRetain, &gpu->context, device)) ||
        !rt_gpu_enter(gpu, error))
        return false;
    gpu->ordinal = ordinal;
    gpu->max_pitch = attribute_of(device, RT_CU_DEVICE_ATTRIBUTE_MAX_PITCH);
    gpu->has_dma_buf = attribute_of(device, RT_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
    gpu->needs_flush =
        attribute_of(device, RT_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
        RT_CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
    gpu->can_flush =
        attribute_of(device, RT_CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
        RT_CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
    /* A blocking stream would wait for whatever is on the default one. */
    bool made = (gpu->reading ||
                 RT_CUDA(error, cuStreamCreate, &gpu->reading, RT_CU_STREAM_NON_BLOCKING)) &&
                RT_CUDA(error, cuStreamCreate, &gpu->writing, RT_CU_STREAM_NON_BLOCKING);
    rt_gpu_leave();
    return made;
}

/* A forked child never comes to the lock, since it cannot load the driver. */
rt_status rt_gpu_open(int ordinal, rt_gpu **gpu, rt_error *error)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static rt_gpu gpus[MOST_GPUS];
    static bool opened[MOST_GPUS];
    if (rt_cuda_load(error) != RT_OK)
        return RT_UNAVAILABLE;
    if (ordinal < 0 || ordinal >= MOST_GPUS)
        return rt_fail(error, RT_INVALID, "there is no GPU %d", ordinal);
    *gpu = &gpus[ordinal];
    pthread_mutex_lock(&lock);
    bool ready = opened[ordinal] = opened[ordinal] || set_up(*gpu, ordinal, error);
    pthread_mutex_unlock(&lock);
    return ready ? RT_OK : RT_GPU_FAILED;
}

rt_status rt_gpu_find(const void *address, rt_allocation *allocation, rt_error *error)
{
    if (rt_cuda_load(error) != RT_OK)
        return RT_UNAVAILABLE;
    rt_cu_context context = NULL;
    rt_cu_address start = 0;
    unsigned long long id = 0;
    unsigned type = 0;
    unsigned managed = 0;
    unsigned exportable = 0;
    int ordinal = 0;
    size_t size = 0;
    unsigned names[] = {
        RT_CU_POINTER_ATTRIBUTE_CONTEXT,        RT_CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        RT_CU_POINTER_ATTRIBUTE_BUFFER_ID,      RT_CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        RT_CU_POINTER_ATTRIBUTE_IS_MANAGED,     RT_CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        RT_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, RT_CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    };
    void *values[] = {&context, &start, &id, &type, &managed, &exportable, &ordinal, &size};
    if (!RT_CUDA(error, cuPointerGetAttributes, sizeof names / sizeof *names, names, values,
                 (uintptr_t)address))
        return RT_GPU_FAILED;
    /* The call succeeds for any address. */
    if (type == 0)
        return rt_fail(error, RT_INVALID, "CUDA has no memory at %p; was the tensor freed?",
                       address);
    bool resident = type == RT_CU_MEMORYTYPE_DEVICE && !managed;
    *allocation = (rt_allocation){
        .id = id,
        .start = (char *)(uintptr_t)start,
        .size = size,
        .resident = resident,
        .exportable = resident && exportable,
    };
    rt_status status = rt_gpu_open(ordinal, &allocation->gpu, error);
    /* Pooled and mapped memory has no context. */
    if (status == RT_OK && context && context != allocation->gpu->context)
        return rt_fail(error, RT_INVALID, "the tensor is not in the primary context of GPU %d",
                       ordinal);
    return status;
}

rt_cu_event rt_gpu_mark(rt_cu_stream stream, rt_error *error)
{
    rt_cu_event event;
    if (!RT_CUDA(error, cuEventCreate, &event, RT_CU_EVENT_DISABLE_TIMING))
        return NULL;
    if (RT_CUDA(error, cuEventRecord, event, stream))
        return event;
    rt_cuda.cuEventDestroy(event);
    return NULL;
}

/* An error here is a fault of the context, which has then stopped all its work. */
rt_status rt_gpu_poll(const rt_gpu *gpu, rt_cu_event *event, rt_error *error)
{
    if (!*event)
        return RT_OK;
    if (!rt_gpu_enter(gpu, error)) {
        *event = NULL;
        return RT_GPU_FAILED;
    }
    unsigned code = rt_cuda.cuEventQuery(*event);
    if (code != RT_CUDA_ERROR_NOT_READY) {
        rt_cuda.cuEventDestroy(*event);
        *event = NULL;
    }
    rt_gpu_leave();
    if (*event)
        return RT_PENDING;
    return rt_cuda_check(code, "cuEventQuery", error) ? RT_OK : RT_GPU_FAILED;
}
