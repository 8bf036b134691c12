/*
 * Transfers with a GPU at either end. Each has a pipeline, which holds it until no copy is left on
 * a stream. A job cannot wait for a GPU, so one thread takes the pipelines' steps, and it calls the
 * driver only while it has let go of the lock. Everything here expects the lock unless it says
 * otherwise.
 */
#ifndef RT_WORKER_STAGING_H
#define RT_WORKER_STAGING_H

#include "memory/cuda/gpu.h"
#include "worker/engine.h"

enum {
    RT_CHUNK = 2 << 20,
    RT_WINDOW = 4,       /* a pipeline's fragments under way, and its grants */
    RT_WELCOMES_IPC = 1, /* the rkey of a PACED buffer */
};

/* Pinned host memory of ours, which a peer on this host can map. */
typedef struct rt_chunk {
    rt_list idle;
    rt_region *region;
    const rt_gpu *locked_by; /* NULL if its pages are not locked */
} rt_chunk;

/* A peer's memory, mapped here: one of its chunks, or an allocation on a GPU. */
typedef struct rt_import {
    rt_list of_stager;
    int peer;
    unsigned attachment;
    uint64_t name; /* the offset in its heap, or the allocation's id */
    bool by_ipc;
    const rt_gpu *gpu; /* that opened it, or locked its pages */
    rt_buffer memory;
    int users;
    double kept_until;
} rt_import;

typedef struct rt_grant {
    rt_rbuf rbuf;
    uint64_t length;
} rt_grant;

/* A stretch of the payload, on its way through a chunk or around one. */
typedef struct rt_fragment {
    uint64_t offset;
    uint64_t length;
    rt_rbuf rbuf;
    char *data; /* where it is copied to or from; NULL if it moves in place */
    rt_chunk *chunk;
    rt_import *import;
    const rt_mr *mr;
    rt_cu_event copy;
    uint64_t crossed; /* bytes that the link has finished with */
    bool partial;     /* its grant goes on */
} rt_fragment;

struct rt_pipeline {
    rt_transfer *transfer;
    rt_list queue;
    bool due;
    rt_link *link; /* held, once the payload is moving */
    unsigned attachment;

    rt_gpu_tensor tensor;
    bool ready;        /* the user's queued work is done */
    bool wakes_sender; /* a blocking send waits for that */
    bool failed;
    rt_error failure;

    bool routed; /* the ways around staging have been tried */
    rt_gpu_path path;
    char why[RT_MAX_WHY];

    /* Fragments pass these counts in order. In a receive, the middle two are swapped. */
    rt_fragment fragments[RT_WINDOW];
    uint64_t begun;
    uint64_t copied; /* a send's copy has ended; a receive's has started */
    uint64_t linked; /* given to the link; or arrived by it */
    uint64_t freed;
    uint64_t offset; /* of the next to begin */
    uint64_t crossed;

    /* A send's. */
    rt_grant grants[RT_WINDOW];
    uint64_t grants_made;
    uint64_t grants_used;
    uint64_t granted;
    rt_layout source; /* of the transfer's move */
    bool announced;   /* READY has gone */
    bool leased;

    /* Both ends of a CUDA IPC export. */
    bool exported;
    rt_cu_handle handle;
    rt_rbuf ipc_rbuf;
    double lease;

    uint64_t rdesc; /* a receive's, once READY has come */
};

struct rt_stager {
    rt_engine *engine;
    pthread_t thread;
    bool stopping;
    rt_list sleeper;
    rt_list due;
    rt_list polled;
    rt_list starved;
    bool warned[RT_GPU_PATHS];

    /* Only its thread uses these. */
    bool relaxed;
    rt_list idle_chunks;
    int chunks_taken[2]; /* by receives, and by sends */
    rt_list imports;
    int import_count;
};

/* What a pipeline's next step waits for. */
typedef enum rt_next {
    RT_NEXT_AT_ONCE,
    RT_NEXT_KICK,
    RT_NEXT_GPU,
    RT_NEXT_CHUNK,
    RT_NEXT_NEVER,
} rt_next;

static inline rt_engine *rt_pipeline_engine(const rt_pipeline *pipeline)
{
    return pipeline->transfer->engine;
}

static inline rt_op *rt_pipeline_op(const rt_pipeline *pipeline)
{
    return &pipeline->transfer->op;
}

static inline const rt_gpu *rt_pipeline_gpu(const rt_pipeline *pipeline)
{
    return pipeline->tensor.allocation.gpu;
}

static inline rt_fragment *rt_fragment_at(rt_pipeline *pipeline, uint64_t number)
{
    return &pipeline->fragments[number % RT_WINDOW];
}

/* thread.c */
/* False if it cannot be. */
bool rt_stager_start(rt_engine *engine);
void rt_stager_feed(rt_stager *stager);

/* pipeline.c. Those that call the driver let go of the lock, and the transfer may end then. */
/* The stager must have been started. False without memory. */
bool rt_pipeline_open(rt_transfer *transfer, const rt_gpu_tensor *tensor);
void rt_pipeline_bind(rt_pipeline *pipeline);
void rt_pipeline_close(rt_pipeline *pipeline);
void rt_pipeline_fail(rt_pipeline *pipeline, const rt_error *error);
/* Both return false while the GPU is at work. */
bool rt_pipeline_poll_ready(rt_pipeline *pipeline);
bool rt_pipeline_poll_copy(rt_pipeline *pipeline, rt_fragment *fragment);
void rt_pipeline_start_copy(rt_pipeline *pipeline, rt_fragment *fragment);
/* `exposed` if the peer may yet write to its chunk. */
void rt_pipeline_free_fragment(rt_pipeline *pipeline, bool exposed);

/* route.c */
/* Why this end of a transfer can only be staged on this link, or NULL. */
const char *rt_route_obstacle(const rt_transfer *transfer, const rt_link *link);
void rt_route_note(rt_pipeline *pipeline, rt_gpu_path path, const char *why);
/* As that, for a path that was wanted and failed. It warns once. */
void rt_route_fall_back(rt_pipeline *pipeline, rt_gpu_path wanted, const char *what,
                        const char *cause);
/* Registers the tensor itself with the card, if it can. Lets go of the lock. */
const rt_mr *rt_route_register(rt_pipeline *pipeline);

/* chunks.c. All but the first may let go of the lock. */
bool rt_chunk_available(const rt_pipeline *pipeline);
/* Also registers it with the link's card, if it can. False, and the link fails, without memory. */
bool rt_chunk_take(rt_pipeline *pipeline, rt_fragment *fragment);
void rt_chunk_return(rt_pipeline *pipeline, rt_chunk *chunk, bool exposed);
rt_import *rt_import_chunk(rt_pipeline *pipeline, uint64_t address);
rt_import *rt_import_ipc(rt_pipeline *pipeline, rt_error *error);
void rt_import_release(rt_stager *stager, rt_import *import, double lease);
/* Closes those that are due, and returns when to look again. */
double rt_imports_trim(rt_stager *stager);
void rt_chunks_clear(rt_stager *stager);

/* pipeline_send.c, pipeline_recv.c */
rt_next rt_pipeline_send_step(rt_pipeline *pipeline);
const char *rt_pipeline_send_on_grant(rt_engine *engine, rt_peer *peer, const rt_message *message);
rt_next rt_pipeline_recv_step(rt_pipeline *pipeline);

#endif
