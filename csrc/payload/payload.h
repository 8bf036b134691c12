/*
 * Moves the payloads of the tensors that the protocol has matched, on the host and on GPUs. It has
 * no I/O, threads or clock: it talks to lanes through their table, and hands slow work out as
 * tasks.
 */
#ifndef RT_PAYLOAD_PAYLOAD_H
#define RT_PAYLOAD_PAYLOAD_H

#include "base/cores.h"
#include "payload/task.h"
#include "protocol/protocol.h"

enum {
    /* Of bounce buffers in use, for sends and for receives. */
    RT_BOUNCE_BYTES = RT_SCALED(64 << 20),
    RT_MOST_IDLE_CHUNKS = 2 * RT_BOUNCE_BYTES / RT_GPU_CHUNK,
};

typedef struct rt_pipeline rt_pipeline;
typedef struct rt_mover rt_mover;

/* A send or receive, with what keeps its memory in use. Its owner zeroes it and fills in `op`. */
typedef struct rt_payload {
    rt_op op;
    int holds;         /* it does not end before these are let go */
    rt_region *region; /* that covers a flat tensor */
    rt_pipeline *pipeline;
    uint64_t buffered; /* what its copy counts against max_buffered_bytes */
    bool buffering;
    bool must_borrow;    /* it could not be buffered */
    bool sender_is_busy; /* with copies of its own, so a receive had better read */
} rt_payload;

/* The payloads to and from one peer. */
typedef struct rt_link {
    int peer;
    rt_lane *lane; /* NULL while it is not linked */
    unsigned attachments;
    cpu_set_t cpus; /* on which the peer may run, if it is on this host */
    rt_peer_stats stats;
    rt_list pushing; /* pipelines with a fragment for the lane, which take turns */
    uint64_t pushed; /* in this turn */
    rt_list getting; /* pipelines that read from the peer, likewise */
    rt_table early;  /* puts that landed before their turn */
    rt_list early_puts;
    uint64_t bounce_bytes[2]; /* by `sending` */
    uint64_t unregistrable;   /* the receive descriptor whose memory could not be registered */
} rt_link;

/* None of these may call back into this layer or the protocol. */
typedef struct rt_mover_ops {
    /* Its memory is the user's again. */
    void (*ended)(rt_mover *, rt_payload *);
    /* A send has become ready to be buffered, or its buffering is over. */
    void (*changed)(rt_mover *);
    /* rt_link_push has work. */
    void (*pushable)(rt_mover *, rt_link *);
    /* The link is to be dropped soon. */
    void (*fail)(rt_mover *, rt_link *, const char *reason);
    void (*warn)(rt_mover *, int peer, const char *text);
    /* Has the GPU's queue served. False if no thread can be had for it. */
    bool (*serve_gpu)(rt_mover *);
} rt_mover_ops;

typedef enum rt_task_queue {
    RT_HOST_TASKS, /* for any thread */
    RT_GPU_TASKS,  /* for one and the same thread */
} rt_task_queue;

/* The state of this layer. Its owner fills in the first group, and then calls rt_mover_init. */
struct rt_mover {
    const rt_mover_ops *ops;
    rt_protocol_ops protocol_ops; /* only `emit` and `discarded` */
    rt_options options;
    rt_cores cores;

    rt_protocol protocol;
    rt_link **links;
    rt_list due;      /* pipelines that can take a step */
    rt_list tasks[2]; /* that wait for their task to be run */
    rt_list polled;   /* that wait for a GPU */
    rt_list starved;  /* that wait for a bounce buffer */
    size_t pipeline_count;
    size_t large_published; /* published tensors that their receiver would read on several cores */
    uint64_t bounce_bytes[2];
    rt_memory idle_chunks[RT_MOST_IDLE_CHUNKS]; /* for the owner to release in the end */
    int idle_chunk_count;
    bool warned[RT_GPU_PATHS + 1];
    bool closed; /* so nothing waits for the user's work on a GPU any more */
};

bool rt_mover_init(rt_mover *mover);
void rt_mover_free(rt_mover *mover);
/* Gives the link the next peer's index, which the protocol gains if need be. False without memory.
 */
bool rt_mover_add_link(rt_mover *mover, rt_link *link, int peer);

void rt_link_attach(rt_link *link, rt_lane *lane);
/* After the lane has been fenced, and the protocol has lost the peer. */
void rt_link_detach(rt_link *link);

/* ---- Steps and tasks ---- */

/* Lets every pipeline that can take its next steps do so. */
void rt_mover_advance(rt_mover *mover);
/* The next task to run, or NULL. With `of`, only that of its own pipeline. */
rt_task *rt_mover_take_task(rt_mover *mover, rt_task_queue queue, const rt_payload *of);
void rt_mover_end_task(rt_task *task);
/* Has the pipelines that wait for a GPU look again. */
void rt_mover_poll_gpu(rt_mover *mover);

/* ---- The lane's side. Handlers return NULL or the peer's protocol error. ---- */

/* Gives the lane one chunk or put, and adds its size to `pushed`. False if nothing more can go. */
bool rt_link_push(rt_link *link, uint64_t *pushed);
void rt_on_put_done(void *context);
const char *rt_link_on_chunk(rt_mover *mover, rt_link *link, const rt_event *event);
const char *rt_link_on_put(rt_mover *mover, rt_link *link, uint32_t immediate);
/* Every message comes here, and goes on to the protocol. */
const char *rt_link_on_message(rt_mover *mover, rt_link *link, const rt_message *message);

/* ---- The user's side ---- */

/* Before it is posted: takes over what rt_gpu_tensor_open found. False without memory. */
bool rt_payload_adopt_gpu(rt_mover *mover, rt_payload *payload, const rt_gpu_tensor *tensor);
void rt_payload_unhold(rt_mover *mover, rt_payload *payload);
/* Hands over the pool buffer that a receive got, once. */
rt_region *rt_payload_take(rt_payload *receive);

/* Whether nobody has asked for a send yet. */
bool rt_payload_is_unmatched(const rt_payload *send);
/* Has `changed` called once the user's work on its GPU is done. */
void rt_payload_watch(rt_payload *send);
bool rt_payload_can_buffer(const rt_payload *send);
/* Copies it, so that it is `promised`, or else `must_borrow`. That may go on while `buffering`. */
void rt_payload_buffer(rt_mover *mover, rt_payload *send, uint64_t cost);

/* For a cancelled transfer whose peer has stalled. False if it will not end unless the link is cut.
 */
bool rt_payload_stop(rt_mover *mover, rt_payload *payload);
/* How much of a streamed receive's `out` must first be copied to a pool buffer, or 0. */
uint64_t rt_payload_to_redirect(const rt_payload *receive);
/* Takes that copy, to which the rest goes, unless more has landed meanwhile. */
void rt_payload_redirect(rt_mover *mover, rt_payload *receive, rt_region *copy, uint64_t length);

#endif
