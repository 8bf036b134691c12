/*
 * Memory on a GPU. These functions call the driver, so they never run under an engine's lock. Each
 * leaves the thread's context as it found it, and none waits for a stream of the user's.
 */
#ifndef RT_MEMORY_CUDA_GPU_H
#define RT_MEMORY_CUDA_GPU_H

#include "memory/cuda/driver.h"
#include "memory/region.h"
#include "rdma_transport_gpu.h"

/* A device's primary context, which the frameworks share. It lives as long as the process. */
struct rt_gpu {
    int ordinal;
    rt_cu_context context;
    rt_cu_stream reading; /* ours, on which nothing ever waits for the user's work */
    rt_cu_stream writing;
    int max_pitch;
    bool has_dma_buf;
    bool needs_flush; /* before kernels see what a card has written */
    bool can_flush;
};

/* What the driver knows of an address. */
typedef struct rt_allocation {
    rt_gpu *gpu;
    uint64_t id; /* never reused, as addresses are */
    char *start;
    size_t size;
    bool resident;   /* neither managed nor on the host */
    bool exportable; /* by CUDA IPC */
} rt_allocation;

/* device.c */
rt_status rt_gpu_open(int ordinal, rt_gpu **gpu, rt_error *error);
bool rt_gpu_enter(const rt_gpu *gpu, rt_error *error);
void rt_gpu_leave(void);
rt_status rt_gpu_find(const void *address, rt_allocation *allocation, rt_error *error);
/* Inside the context: an event for what is queued on the stream now, or NULL. */
rt_cu_event rt_gpu_mark(rt_cu_stream stream, rt_error *error);
/* RT_PENDING, or else the event is destroyed and set to NULL. One that is NULL is over. */
rt_status rt_gpu_poll(const rt_gpu *gpu, rt_cu_event *event, rt_error *error);

/* tensor.c */
typedef struct rt_gpu_tensor {
    /* Of its first part on a GPU, but `resident` only if all are. All zero if it has none. */
    rt_allocation allocation;
    rt_cu_event *events; /* the user's work that may be unfinished */
    size_t event_count;
} rt_gpu_tensor;

/* Also marks what of the tensor's layout is on the GPU. */
rt_status rt_gpu_tensor_open(rt_gpu_tensor *self, const rt_tensor *tensor, const uintptr_t *streams,
                             rt_bytes description, rt_layout *layout, rt_error *error);
rt_status rt_gpu_tensor_poll(rt_gpu_tensor *self, rt_error *error);
void rt_gpu_tensor_close(rt_gpu_tensor *self);

/* copy.c */
typedef struct rt_gpu_copy {
    const rt_layout *layout;
    uint64_t offset;
    uint64_t length;
    char *packed; /* on the host, or on a GPU if the layout is flat */
    bool reading; /* from the layout */
} rt_gpu_copy;

/* The event that ends it. After NULL, nothing of it is left on the stream. */
rt_cu_event rt_gpu_start_copy(const rt_gpu *gpu, const rt_gpu_copy *copy, rt_error *error);
bool rt_gpu_copy_now(const rt_gpu *gpu, const rt_gpu_copy *copy, rt_error *error);
/* Copies work without this, but more slowly, and they block. */
bool rt_gpu_lock_pages(const rt_gpu *gpu, rt_buffer pages, rt_error *error);
void rt_gpu_unlock_pages(const rt_gpu *gpu, char *pages);

/* sharing.c: with other processes, and with cards. */
bool rt_gpu_export(const rt_allocation *allocation, rt_cu_handle *handle, rt_error *error);
bool rt_gpu_import(const rt_gpu *gpu, const rt_cu_handle *handle, rt_buffer *memory,
                   rt_error *error);
void rt_gpu_close_import(const rt_gpu *gpu, char *data);
/* Whether a peer may keep this region's allocation open for RT_GPU_LEASE after the export. */
bool rt_gpu_begin_export(rt_region *region);
void rt_gpu_end_export(rt_region *region);
/* A descriptor for the pages around the region, and its offset in them. -1 if there is none. */
int rt_gpu_dma_buf(const rt_region *region, uint64_t *offset);
bool rt_gpu_flush(const rt_gpu *gpu, rt_error *error);

#define RT_GPU_LEASE 0.5

#endif
