/* A few members, each a real state machine, joined by pretended links. */
#ifndef TESTS_WORLD_H
#define TESTS_WORLD_H

#include <stdio.h>

#include "heap.h"
#include "protocol/internal.h"
#include "support/check.h"
#include "tensors.h"

enum {
    MAX_MEMBERS = 3,
    MAX_TRANSFERS = 200, /* an id must fit a tensor's mark */
    MAX_JOBS = 256,
    MAX_GENERATIONS = 8,
    LONGEST_FRAME = 512,
    LONGEST_BUFFER = 1 << 16,
};

enum {
    PLAIN_KEY,
    COLLIDING_KEY, /* shares PLAIN_KEY's entry in last_header, and its place in the cache */
    STEP_KEY,
    SAME_STEP_KEY,
    NEXT_STEP_KEY,
    SCOPED_KEY, /* STEP_KEY's text and step, in another scope */
    KEY_COUNT,
};

typedef enum link_kind {
    VERBS,
    TCP,
    SHM,
    LINK_KINDS,
} link_kind;

typedef enum claim_state {
    CLAIM_NONE,
    CLAIM_PUBLISHED,
    CLAIM_READING,
    CLAIM_DELIVERED,
    CLAIM_WITHDRAWN,
} claim_state;

/* All that a transfer lends. It is freed when the transfer ends, so a later touch is caught. */
typedef struct loan {
    rt_op op;
    tensor tensor;
    struct transfer *transfer;
    char key_text[];
} loan;

/* The oracle's record of a send or a receive. */
typedef struct transfer {
    int id;
    bool sending;
    int rank;
    int peer;
    int key;
    tensor_kind kind;
    loan *loan; /* NULL once it has ended */
    rt_status status;
    bool cancelled;
    int generation; /* of the incarnations that it passed between, or 0 */

    claim_state claim;
    bool arrived; /* a send whose last byte has reached the receiver */

    int source;
    bool source_present; /* when it ended */
    tensor_kind found;
    int mark;
    uint64_t arrival;
    bool reordered; /* it gave up a tensor that a later one may then have overtaken */
} transfer;

typedef enum frame_kind {
    FRAME_MESSAGE,
    FRAME_PIECE,   /* of a streamed payload */
    FRAME_WRITTEN, /* the immediate that follows an RDMA write */
} frame_kind;

typedef struct frame {
    rt_list of_lane;
    frame_kind kind;
    transfer *send; /* whose payload it carries */
    uint32_t tag;
    size_t length;
    char bytes[];
} frame;

typedef enum end_state {
    END_DOWN, /* never dialled, or fenced */
    END_DIALLED,
    END_UP,
} end_state;

/* One member's end of a link. */
typedef struct link_end {
    end_state state;
    link_kind kind;
    int generation;               /* counts the peer's incarnations that it has linked to */
    bool reincarnated;            /* the next link is to a new one */
    bool resumed;                 /* it has linked to this one more than once */
    uint64_t seen;                /* what the peer said in the handshake */
    uint32_t kept;                /* likewise */
    bool severed;                 /* this link was cut, rather than closed in good order */
    bool broken[MAX_GENERATIONS]; /* so was some link of that generation */
    bool heard_goodbye;
    bool lost;
    bool unreachable;
    rt_list outgoing;
} link_end;

typedef enum job_kind {
    JOB_EXPOSE,
    JOB_PUSH,
    JOB_PULL,
} job_kind;

/* Work that an engine has taken on and does later. */
typedef struct job {
    job_kind kind;
    int rank;
    int peer;
    uint32_t tag;
    transfer *send;
    rt_rbuf rbuf;
    uint64_t done;
    bool begun;
} job;

typedef struct member {
    rt_protocol protocol;
    link_end ends[MAX_MEMBERS];
    bool closing;
    bool aborted[KEY_COUNT]; /* as far as it has heard */
    bool aborted_here[KEY_COUNT];
    int buffers;
    int discarded;
} member;

/* The chances, in percent, of what an engine may do. */
typedef struct habits {
    unsigned defer;
    unsigned stream;
    unsigned starve;  /* the pool */
    unsigned exhaust; /* the heap */
    unsigned promise;
    unsigned scatter;
    unsigned roomy_buffer;
} habits;

extern struct world {
    int size;
    uint64_t random;
    habits habits;
    bool starved; /* an allocation has failed */
    bool forged;  /* a peer has lied, so only memory safety is promised */
    member members[MAX_MEMBERS];
    int transfer_count;
    transfer transfers[MAX_TRANSFERS];
    int job_count;
    job jobs[MAX_JOBS];
    size_t heap_at_start;
} world;

extern bool tracing;

#define TRACE(...) (tracing ? (void)(fprintf(stderr, __VA_ARGS__), fputc('\n', stderr)) : (void)0)

/* report.c */
const char *status_name(rt_status status);
void trace_message(const char *verb, int from, int to, const rt_message *message);

/* world.c: what callers do. */
unsigned below(unsigned bound);
bool chance(unsigned percent);
const rt_key *key_at(int key);
int key_index(const rt_key *key);
void world_open(int size, uint64_t seed);
/* Closes and cuts whatever is left, and has the oracle judge the whole history. */
void world_close(void);
transfer *post_send(int rank, int peer, int key, tensor_kind kind);
transfer *post_receive(int rank, int peer, int key, tensor_kind kind);
void end_transfer(rt_protocol *protocol, rt_op *op);
rt_status cancel(transfer *pending);
/* As for a transfer whose peer has stalled, or that nobody can wait for any more. */
void cancel_by_force(transfer *pending);
/* For a receive that has used something up. The oracle then takes it for cancelled. */
uint64_t restore(transfer *ended);
void learn_abort(bool *aborted, const rt_key *step);
void abort_step(int rank, int key);
size_t topics_in_use(int rank);
void close_member(int rank);

/* ops.c: what the state machine asks for. */
extern const rt_protocol_ops ops;
bool job_ready(const job *work);
/* Does one piece of the job. */
void job_advance(job *work);
/* False unless its payload is being streamed, and some is left. */
bool stop_stream(const transfer *send);
void jobs_drop(int rank, int peer);

/* links.c */
void dial(int rank, int peer, link_kind kind);
/* Between links: each of the two will take the other for a new process. */
void reincarnate(int rank, int peer);
void attach(int rank, int peer);
void cut(int rank, int peer);
void give_up(int rank, int peer, rt_status status);
frame *frame_append(int from, int to, frame_kind kind, size_t length);
size_t message_pack(const rt_message *message, char *bytes);
/* Decodes and handles a message. Returns the protocol error, if any. */
const char *message_feed(int from, int to, rt_bytes bytes);
frame *next_frame(int from, int to);
void deliver(int from, int to);
void frames_drop(int from, int to);
/* Lets one thing happen, at any member but `frozen`. False if nothing can. */
bool advance(int frozen);
void run_until_idle(void);

/* oracle.c */
void judge_ending(transfer *ended);
void judge_quiescence(void);
void judge_nothing_left(void);
/* `drained`: every tensor that could still be received has been asked for. */
void judge_history(bool drained);
void drain(void);

static inline rt_protocol *protocol_of(int rank)
{
    return &world.members[rank].protocol;
}

static inline link_end *end_of(int rank, int peer)
{
    return &world.members[rank].ends[peer];
}

#define EACH_TRANSFER(each)                                                                        \
    for (transfer *each = world.transfers; each < world.transfers + world.transfer_count; each++)

#endif
