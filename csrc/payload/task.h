/*
 * A task is work that is too slow for the lock, or that calls CUDA. A pipeline describes it, and
 * whoever drives this layer runs it. Meanwhile nothing else touches what the task points to.
 */
#ifndef RT_PAYLOAD_TASK_H
#define RT_PAYLOAD_TASK_H

#include "memory/cuda/gpu.h"
#include "transport/transport.h"

enum {
    RT_GPU_CHUNK = RT_SCALED(2 << 20)
};

/* A peer's memory, mapped here. */
typedef struct rt_import rt_import;

/* What a fragment holds of memory while it moves. */
typedef struct rt_memory {
    char *data;
    rt_region *region;       /* a segment of the tensor, or a bounce buffer */
    const rt_gpu *locked_by; /* if that is a chunk whose pages CUDA has locked */
    rt_import *import;
    rt_cu_event copy; /* between `data` and a GPU, until it has ended */
} rt_memory;

/* An allocation on a GPU that a sender lends by CUDA IPC. */
typedef struct rt_export {
    rt_cu_handle handle;
    uint64_t allocation;
    uint64_t offset; /* of the tensor */
    double lease;    /* for how long it may stay open after use */
} rt_export;

typedef enum rt_task_kind {
    RT_TASK_REGISTER, /* `region` with the lane's domain */
    RT_TASK_RELEASE,  /* all that `memory` holds */
    RT_TASK_COPY,     /* `copy`; on a GPU it only starts, unless there is no `memory` */
    RT_TASK_GET,      /* `get` */
    RT_TASK_CLOSE,    /* `tensor`, its export if that has a lease, and then `region` */

    RT_TASK_POLL_READY, /* the user's work on `tensor`: RT_PENDING until it is done */
    RT_TASK_POLL_COPY,  /* likewise `memory`'s copy */
    RT_TASK_FLUSH,      /* what a card has written to the GPU */
    RT_TASK_EXPORT,     /* `tensor` into `export`, with a lease if `region` allows one */

    /* These three fill in `memory`. RT_GPU_FAILED from the first two: it could not be pinned. */
    RT_TASK_MAKE_CHUNK,
    RT_TASK_MAP_CHUNK, /* at `address` in the peer's heap */
    RT_TASK_IMPORT,    /* `export`, for a tensor of `size` bytes */
} rt_task_kind;

typedef struct rt_task {
    rt_task_kind kind;
    rt_lane *lane;
    int peer;
    unsigned attachment; /* tells the lane from the peer's earlier ones */
    rt_gpu_tensor *tensor;
    rt_export *export;
    rt_memory *memory;
    union {
        rt_region *region;
        rt_gpu_copy copy;
        rt_get get;
        uint64_t address;
        uint64_t size;
    };

    /* Results: an errno from the first and fourth kinds, and a status from the others. */
    int code;
    rt_status status;
    rt_error error;
} rt_task;

#endif
