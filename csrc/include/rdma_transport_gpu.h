/* Tensors on a CUDA device. Every function here loads the driver, and is thread-safe. */
#ifndef RDMA_TRANSPORT_GPU_H
#define RDMA_TRANSPORT_GPU_H

#include "rdma_transport.h"

#ifdef __cplusplus
extern "C" {
#endif

/*
 * `streams` has an entry for each part of a tensor: the CUDA stream whose queued work comes before
 * ours, or this for a part in host memory. The others must all be on one GPU.
 */
#define RT_ON_HOST UINTPTR_MAX
/* For a part on a GPU that waits for no work. */
#define RT_NO_STREAM (UINTPTR_MAX - 1)

/* As rt_send and rt_receive. When one has ended, no stream has any of its work left. */
rt_transfer *rt_gpu_send(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *tensor,
                         const uintptr_t *streams, rt_status *status, rt_error *error);
rt_transfer *rt_gpu_receive(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *out,
                            const uintptr_t *streams, rt_status *status, rt_error *error);

/* As rt_region_adopt. */
rt_region *rt_gpu_adopt(void *data, size_t size, bool writable, rt_status *status, rt_error *error);
/* Keeps later transfers from using it. Returns for how many seconds a peer may have it open. */
double rt_gpu_retire(rt_region *region);

/* ---- Blocking copies, for work that is done on the host ---- */

typedef struct rt_gpu_array rt_gpu_array;

/* Notes what is queued on `stream` now. */
rt_gpu_array *rt_gpu_array_open(const rt_part *part, uintptr_t stream, rt_status *status,
                                rt_error *error);
/* RT_PENDING until that work is done. One thread at a time. */
rt_status rt_gpu_array_poll(rt_gpu_array *array, rt_error *error);
/* All of it, to or from row-major host memory. */
rt_status rt_gpu_array_copy(rt_gpu_array *array, char *host, bool reading, rt_error *error);
void rt_gpu_array_close(rt_gpu_array *array);

/* ---- For the doctor and the benchmark, which have no framework ---- */

typedef struct rt_gpu_facts {
    int driver; /* 1000 times the major version, plus 10 times the minor */
    int count;
    char name[128];
    char bus[32];
} rt_gpu_facts;

/* Of device `number`, modulo their count. It makes no context. */
rt_status rt_gpu_survey(int number, rt_gpu_facts *facts, rt_error *error);
rt_status rt_gpu_allocate(int ordinal, size_t size, uintptr_t *address, rt_error *error);
void rt_gpu_free(int ordinal, uintptr_t address);

typedef enum rt_gpu_direction {
    RT_GPU_TO_HOST,
    RT_HOST_TO_GPU,
    RT_GPU_TO_GPU,
} rt_gpu_direction;

/* The best time of several for `count` copies in a row. Host memory is pinned. */
rt_status rt_gpu_time_copies(int ordinal, rt_gpu_direction direction, size_t size, int count,
                             double *seconds, rt_error *error);

#ifdef __cplusplus
}
#endif
#endif
