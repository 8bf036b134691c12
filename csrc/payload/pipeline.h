/*
 * A pipeline moves one payload, a fragment at a time. Its step function never waits: it says what
 * it waits for, and is called again then. It is freed only by rt_mover_advance. There are four:
 *
 *   send.c     a send's own: buffers it, or fills grants.     prepared -> copied -> linked -> freed
 *   receive.c  a receive's own: grants, and copies to `out`.  prepared -> linked -> copied -> freed
 *   target.c   two for a receive descriptor: one registers its memory, and one reads into it
 */
#ifndef RT_PAYLOAD_PIPELINE_H
#define RT_PAYLOAD_PIPELINE_H

#include "payload/payload.h"

enum {
    RT_WINDOW = 16, /* a pipeline's fragments under way, and its unfilled grants */
    RT_BOUNCE = RT_SCALED(512 << 10),       /* the longest fragment that is copied on the host */
    RT_SEGMENT = RT_SCALED(4 << 20),        /* the usual length of one that is registered */
    RT_COPY_AT_ONCE = RT_SCALED(256 << 10), /* a copy that is not worth a task */
    RT_SHORTEST_RUN = RT_SCALED(4 << 10),   /* that is worth a put, or a read, of its own */
    RT_MOST_EXTENTS = 64,                   /* in a GRANT, and pieces in a fragment */
    RT_EXTENT_SIZE = 32,                    /* on the wire */
    RT_WELCOMES_IPC = 1,                    /* the rkey of a PACED buffer */

    /* A put's immediate is its buffer's tag, a flag, and its number among the payload's puts. */
    RT_PUT_NUMBERS = 1 << 9,
    /* Beyond the receiver's count. A completion would not do: its other lane may be read first. */
    RT_PUT_SPAN = RT_PUT_NUMBERS / 2,
    RT_PUTS_PER_COUNT = RT_PUT_SPAN / 4,
    RT_PUT_ENDS_GRANT = RT_PUT_NUMBERS,
    RT_PUT_TAG_SHIFT = 32 - RT_TAG_BITS,
};

/* What a pipeline's next step waits for. */
typedef enum rt_next {
    RT_NEXT_AT_ONCE,
    RT_NEXT_KICK,
    RT_NEXT_TASK,
    RT_NEXT_GPU,
    RT_NEXT_BOUNCE,
    RT_NEXT_NEVER,
} rt_next;

/* A stretch of the user's memory that is registered for this transfer, for several fragments. */
typedef struct rt_span {
    rt_buffer hull;
    uint64_t end;      /* the offset in the payload from which it is needed no more */
    rt_region *region; /* from its first use until then */
    bool refused;      /* it could not be registered */
} rt_span;

typedef struct rt_spans rt_spans;
/* Where the rest of a scattered grant goes. */
typedef struct rt_scatter rt_scatter;

/* A stretch of the payload, which moves in place or through a bounce buffer. */
typedef struct rt_fragment {
    rt_pipeline *pipeline;
    uint64_t offset;
    uint64_t length;
    rt_rbuf rbuf;
    rt_memory memory;
    const rt_mr *mr;
    rt_span *span;       /* whose region it shares, or NULL */
    rt_scatter *scatter; /* its grant's, which the fragment that ends the grant frees */
    bool staged;         /* `memory` is not the tensor's own, so it is copied */
    bool is_chunk;       /* a bounce buffer that a GPU and a peer on this host can reach */
    bool unregistrable;
    bool ends_grant;
    uint64_t charge; /* against the limits on bounce buffers */
    uint64_t moved;  /* bytes that the lane has taken, or that have arrived */
    unsigned puts;   /* under way */
    bool crossed;
} rt_fragment;

typedef struct rt_grant {
    rt_rbuf rbuf;
    uint64_t length;
    rt_scatter *scatter;
} rt_grant;

struct rt_pipeline {
    rt_mover *mover;
    rt_next (*step)(rt_pipeline *);
    void (*resume)(rt_pipeline *); /* reads the results of its task */
    rt_next waits_for;
    rt_list queue;       /* one of the mover's */
    rt_list turn;        /* one of the link's */
    rt_payload *payload; /* held; NULL in one that serves a receive descriptor */
    rt_link *link;       /* these three once it is bound to a lane, which it holds */
    rt_lane *lane;
    unsigned attachment;
    uint64_t rdesc;         /* an id, since a receive descriptor may end during a task */
    rt_region *held_region; /* these two keep that descriptor's target in place during a task */
    rt_payload *held_receive;

    /* Fragments pass these counts in order. In a receive, `linked` comes before `copied`. */
    uint64_t begun;
    uint64_t prepared; /* its memory is ready; in a receive, it is granted */
    uint64_t copied;   /* a send's copy has ended; a receive's has started */
    uint64_t linked;   /* given to the lane; or arrived by it */
    uint64_t freed;
    uint64_t offset; /* of the next to be prepared */
    uint64_t crossed;
    uint64_t put_in_place;
    uint64_t cursor; /* of its gets */
    unsigned window;
    rt_span segment; /* of the piece at `offset` */
    rt_spans *spans; /* that pieces share */
    bool has_planned_spans;
    bool stages_all; /* its tensor could not be registered */
    bool stuck;      /* its link is about to be dropped */

    /* A send's. */
    bool announced; /* READY has gone, or is not needed */
    uint64_t grants_made;
    uint64_t grants_used;
    uint64_t granted;
    uint64_t puts_made;
    uint64_t puts_counted; /* by the receiver, as far as it has said */
    rt_region *buffer;     /* while it is being buffered */
    uint64_t buffered;

    /* With a GPU. */
    rt_gpu_tensor tensor;
    bool ready;        /* the user's queued work is done */
    bool wakes_sender; /* a blocking send waits for that */
    bool gpu_is_busy;  /* as the last poll found */
    bool routed;       /* the ways around staging have been tried */
    bool exported;
    bool importing;
    bool failed;
    bool closing;
    rt_gpu_path path;
    rt_export export;

    /* The rest is not cleared when it is opened. */
    char why[RT_MAX_WHY];
    rt_error failure;
    rt_task task;
    cpu_set_t cpus; /* for the threads that help with a get */
    rt_grant grants[RT_WINDOW];
    rt_fragment fragments[RT_WINDOW];
};

static inline rt_mover *rt_mover_of(rt_protocol *protocol)
{
    return RT_OWNER(protocol, rt_mover, protocol);
}

static inline rt_payload *rt_payload_of(rt_op *op)
{
    return RT_OWNER(op, rt_payload, op);
}

static inline rt_op *rt_pipeline_op(const rt_pipeline *pipeline)
{
    return &pipeline->payload->op;
}

static inline const rt_gpu *rt_pipeline_gpu(const rt_pipeline *pipeline)
{
    return pipeline->tensor.allocation.gpu;
}

static inline rt_fragment *rt_fragment_at(rt_pipeline *pipeline, uint64_t number)
{
    return &pipeline->fragments[number % RT_WINDOW];
}

/* pipeline.c */
/* Due at once. With a payload, it becomes that payload's. NULL without memory. */
rt_pipeline *rt_pipeline_open(rt_mover *mover, rt_payload *payload, rt_next (*step)(rt_pipeline *));
void rt_pipeline_bind(rt_pipeline *pipeline, rt_link *link);
void rt_pipeline_kick(rt_pipeline *pipeline);
void rt_pipelines_kick(rt_list *queue);
/* The caller has set what the kind needs beyond the pipeline's own lane, tensor and export. */
rt_next rt_pipeline_task(rt_pipeline *pipeline, rt_task_kind kind, void (*resume)(rt_pipeline *));
/* The last steps of a payload's own pipeline. */
rt_next rt_pipeline_close(rt_pipeline *pipeline);
/* Fails its link, if that is still the lane that it is bound to. */
void rt_pipeline_fail_link(rt_pipeline *pipeline, const char *reason);
/* Fails the transfer if the last task failed on the GPU. */
void rt_pipeline_check_gpu(rt_pipeline *pipeline);
rt_next rt_pipeline_poll_ready(rt_pipeline *pipeline);
rt_next rt_pipeline_poll_copy(rt_pipeline *pipeline, rt_fragment *fragment);
rt_next rt_pipeline_copy(rt_pipeline *pipeline, rt_fragment *fragment);

/* path.c */
/* The best path by which this end can receive into `target`. `receive` is NULL for a pool block. */
rt_path rt_path_choose(const rt_mover *mover, const rt_link *link, const rt_layout *target,
                       const rt_payload *receive);
/* Whether a receiver that has offered to read this had better do so than have it streamed. */
bool rt_path_publishes(const rt_mover *mover, const rt_link *link, const rt_layout *source);
/* Why this end of a transfer on a GPU can only be staged on this lane, or NULL. */
const char *rt_path_obstacle(const rt_pipeline *pipeline, const rt_lane *lane);
void rt_path_note(rt_pipeline *pipeline, rt_gpu_path path, const char *why);
/* As that, for a path that was wanted and failed, with the last task's error. It warns once. */
void rt_path_fall_back(rt_pipeline *pipeline, rt_gpu_path wanted, const char *what);
/* Warns once that the last task could not register its region. */
void rt_path_warn_unregistrable(rt_pipeline *pipeline);
/* For the last task, which could not register memory on a GPU. */
void rt_path_give_up_gpudirect(rt_pipeline *pipeline);
/* Registers a tensor on a GPU with the card, if it can. Its path is RT_GPU_DIRECT then. */
rt_next rt_path_try_gpudirect(rt_pipeline *pipeline);

/* fragment.c */
/*
 * Takes a step in finding memory for the fragment at `prepared`, of at most `limit` bytes that go
 * by `rbuf`. NULL, with what to wait for, until it has.
 */
rt_fragment *rt_fragment_prepare(rt_pipeline *pipeline, rt_rbuf rbuf, uint64_t limit,
                                 rt_next *next);
/* Frees the oldest. `exposed` if the peer may yet write to its chunk. */
rt_next rt_fragment_free(rt_pipeline *pipeline, bool exposed);

/* in_place.c */
/* Gives the fragment the tensor's own memory, and may shorten it. False if it must be staged. */
bool rt_in_place_take(rt_pipeline *pipeline, rt_fragment *fragment);
/* How many bytes from `offset` on, up to `length`, come before a later piece that moves in place.
 */
uint64_t rt_in_place_distance(rt_pipeline *pipeline, uint64_t offset, uint64_t length);
/* Whether most of it lies in long runs of memory that stays registered. */
bool rt_in_place_is_lasting(const rt_layout *target);
/* Hands over a region that is left at the end, or NULL once there is none. */
rt_region *rt_in_place_leftover(rt_pipeline *pipeline);

/* scatter.c */
/* How many bytes from `offset` on, up to `length`, one GRANT can describe. */
uint64_t rt_scatter_reach(const rt_layout *target, uint64_t offset, uint64_t length);
/* The description for a GRANT of those. `room` is for RT_MOST_EXTENTS. */
rt_bytes rt_scatter_encode(const rt_layout *target, uint64_t offset, uint64_t length, char *room);
/* NULL, or the peer's protocol error. */
const char *rt_scatter_decode(const rt_message *grant, rt_scatter **scatter);
/* The address of the next byte, and how many are adjacent there. */
uint64_t rt_scatter_next(const rt_scatter *scatter, uint64_t *address);
void rt_scatter_advance(rt_scatter *scatter, uint64_t length);

/* send.c */
rt_next rt_send_step(rt_pipeline *pipeline);
void rt_send_route(rt_protocol *protocol, rt_op *send);
void rt_send_push(rt_protocol *protocol, rt_op *send);
rt_status rt_send_retract(rt_protocol *protocol, rt_op *send, bool force);
const char *rt_send_on_grant(rt_mover *mover, rt_link *link, const rt_message *message);

/* push.c */
/* Offers the lane the fragments whose copies have ended. */
void rt_push_hand_on(rt_pipeline *pipeline);
const char *rt_push_on_counted(rt_mover *mover, rt_link *link, const rt_message *message);
/* As rt_payload_stop. */
bool rt_push_stop(rt_mover *mover, rt_payload *send);
void rt_push_tell(rt_pipeline *pipeline, rt_message message);

/* buffered.c */
rt_next rt_buffered_step(rt_pipeline *pipeline);

/* target.c */
bool rt_target_expose(rt_protocol *protocol, int peer, rt_rdesc *rdesc);
void rt_target_get(rt_protocol *protocol, int peer, rt_rdesc *rdesc);
/* The receive descriptor that a pipeline serves. NULL once that, or the lane, has ended. */
rt_rdesc *rt_target_of(const rt_pipeline *pipeline);
void rt_target_landed(rt_mover *mover, rt_link *link, rt_rdesc *rdesc);

/* receive.c */
rt_next rt_receive_step(rt_pipeline *pipeline);
/* For a paced receive descriptor that has lost its receive, and goes to the pool or nowhere. */
void rt_receive_stop_pacing(rt_mover *mover, int peer, rt_rdesc *rdesc);

/* arrival.c */
void rt_arrival_clear(rt_link *link);

#endif
