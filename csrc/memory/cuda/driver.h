/*
 * What we use of libcuda, declared here so that building needs no toolkit. A test compares all of
 * it with cuda.h, whose enumerations are `unsigned` here.
 */
#ifndef RT_MEMORY_CUDA_DRIVER_H
#define RT_MEMORY_CUDA_DRIVER_H

#include "rdma_transport.h"

typedef struct CUctx_st *rt_cu_context;
typedef struct CUstream_st *rt_cu_stream;
typedef struct CUevent_st *rt_cu_event;
typedef unsigned long long rt_cu_address;

typedef struct rt_cu_handle {
    char bytes[64];
} rt_cu_handle;

typedef struct rt_cu_side {
    size_t x;
    size_t y;
    unsigned memory_type;
    void *host;
    rt_cu_address device;
    void *array;
    size_t pitch;
} rt_cu_side;

typedef struct rt_cu_rows {
    rt_cu_side from;
    rt_cu_side to;
    size_t width;
    size_t height;
} rt_cu_rows;

#define RT_CUDA_CONSTANTS(X)                                                                       \
    X(CUDA_ERROR_NOT_READY, 600)                                                                   \
    X(CU_STREAM_NON_BLOCKING, 1)                                                                   \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                           \
    X(CU_EVENT_DISABLE_TIMING, 2)                                                                  \
    X(CU_MEMORYTYPE_HOST, 1)                                                                       \
    X(CU_MEMORYTYPE_DEVICE, 2)                                                                     \
    X(CU_MEMORYTYPE_UNIFIED, 4)                                                                    \
    X(CU_MEMHOSTREGISTER_PORTABLE, 1)                                                              \
    X(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1)                                                       \
    X(CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 1)                                                      \
    X(CU_POINTER_ATTRIBUTE_CONTEXT, 1)                                                             \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                                         \
    X(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7)                                                           \
    X(CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)                                                          \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                                      \
    X(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10)                                         \
    X(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)                                                   \
    X(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                                                         \
    X(CU_DEVICE_ATTRIBUTE_MAX_PITCH, 11)                                                           \
    X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS, 117)                               \
    X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 118)                                    \
    X(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 124)                                                  \
    X(CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER, 100)                                               \
    X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST, 1)                                              \
    X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, 0)                                       \
    X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER, 100)

enum {
#define RT_DECLARE(name, value) RT_##name = value,
    RT_CUDA_CONSTANTS(RT_DECLARE)
#undef RT_DECLARE
};

/* The name, the suffix of its symbol, and the parameters. Each returns 0 or an error's code. */
#define RT_CUDA_FUNCTIONS(X)                                                                       \
    X(cuInit, "", (unsigned))                                                                      \
    X(cuGetErrorName, "", (unsigned, const char **))                                               \
    X(cuDriverGetVersion, "", (int *))                                                             \
    X(cuDeviceGetCount, "", (int *))                                                               \
    X(cuDeviceGet, "", (int *, int))                                                               \
    X(cuDeviceGetName, "", (char *, int, int))                                                     \
    X(cuDeviceGetPCIBusId, "", (char *, int, int))                                                 \
    X(cuDeviceGetAttribute, "", (int *, unsigned, int))                                            \
    X(cuDevicePrimaryCtxRetain, "", (rt_cu_context *, int))                                        \
    X(cuCtxPushCurrent, "_v2", (rt_cu_context))                                                    \
    X(cuCtxPopCurrent, "_v2", (rt_cu_context *))                                                   \
    X(cuThreadExchangeStreamCaptureMode, "", (unsigned *))                                         \
    X(cuStreamCreate, "", (rt_cu_stream *, unsigned))                                              \
    X(cuStreamIsCapturing, "", (rt_cu_stream, unsigned *))                                         \
    X(cuStreamSynchronize, "", (rt_cu_stream))                                                     \
    X(cuEventCreate, "", (rt_cu_event *, unsigned))                                                \
    X(cuEventRecord, "", (rt_cu_event, rt_cu_stream))                                              \
    X(cuEventQuery, "", (rt_cu_event))                                                             \
    X(cuEventDestroy, "_v2", (rt_cu_event))                                                        \
    X(cuPointerGetAttributes, "", (unsigned, unsigned *, void **, rt_cu_address))                  \
    X(cuMemAlloc, "_v2", (rt_cu_address *, size_t))                                                \
    X(cuMemFree, "_v2", (rt_cu_address))                                                           \
    X(cuMemHostRegister, "_v2", (void *, size_t, unsigned))                                        \
    X(cuMemHostUnregister, "", (void *))                                                           \
    X(cuMemcpyAsync, "", (rt_cu_address, rt_cu_address, size_t, rt_cu_stream))                     \
    X(cuMemcpy2DAsync, "_v2", (const rt_cu_rows *, rt_cu_stream))                                  \
    X(cuIpcGetMemHandle, "", (rt_cu_handle *, rt_cu_address))                                      \
    X(cuIpcOpenMemHandle, "_v2", (rt_cu_address *, rt_cu_handle, unsigned))                        \
    X(cuIpcCloseMemHandle, "", (rt_cu_address))                                                    \
    X(cuMemGetHandleForAddressRange, "",                                                           \
      (void *, rt_cu_address, size_t, unsigned, unsigned long long))                               \
    X(cuFlushGPUDirectRDMAWrites, "", (unsigned, unsigned))

typedef struct rt_cuda_driver {
#define RT_DECLARE(name, suffix, parameters) unsigned(*name) parameters;
    RT_CUDA_FUNCTIONS(RT_DECLARE)
#undef RT_DECLARE
} rt_cuda_driver;

extern rt_cuda_driver rt_cuda;

rt_status rt_cuda_load(rt_error *error);
/* True if `code` is 0. Otherwise it describes the failure, unless `error` is NULL. */
bool rt_cuda_check(unsigned code, const char *function, rt_error *error);

#define RT_CUDA(error, function, ...) rt_cuda_check(rt_cuda.function(__VA_ARGS__), #function, error)

#endif
