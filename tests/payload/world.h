/*
 * Members that are each a real payload layer and protocol, joined by mock lanes. There is no
 * worker, thread or clock: everything happens in `step`, in an order that follows from the seed.
 */
#ifndef TESTS_PAYLOAD_WORLD_H
#define TESTS_PAYLOAD_WORLD_H

#include "payload/pipeline.h"
#include "support/check.h"
#include "transport/bond.h"
#include "transport/mock.h"

/* The core's allocations may fail (memory.c). Ours never do. */
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *data, size_t size);
#define malloc __real_malloc
#define calloc __real_calloc
#define realloc __real_realloc

enum {
    MOST_MEMBERS = 3,
    MOST_TRANSFERS = 250,
    MOST_NETWORKS = 64,
    MOST_OPEN_GRANTS = 512,
    MOST_PARTS = 12,
    MOST_RUNNING = 4, /* tasks, at one member */
    KEYS = 3,
    LONGEST_MESSAGE = 4096,
};

/* ---- Tensors ---- */

/* What both ends agree on: matrices of bytes. With no parts it is dead. */
typedef struct shape {
    bool mapping;
    unsigned count;
    int64_t extents[MOST_PARTS][2];
} shape;

typedef enum memory_kind {
    ORDINARY,
    REGISTERED,
    SHARED, /* as from rt.empty */
} memory_kind;

/* How one end keeps it. */
typedef struct placement {
    memory_kind kind;
    unsigned strided; /* a bit for each part */
    bool scattered;   /* the strided parts are rows, in an order of their own */
    bool abutting;    /* no gap lies between the parts */
    bool on_gpu;
    bool unexportable;
    bool managed;
    bool busy; /* a kernel of the user's has yet to write it */
} placement;

typedef struct tensor {
    placement where;
    rt_buffer block;   /* all of its parts, and gaps; NULL once freed */
    rt_region *region; /* of lasting memory */
    rt_layout layout;
    char *visible;  /* on a GPU: the block as kernels see it */
    bool card_sees; /* on a GPU: it has been registered */
    char description[512];
    size_t description_length;
} tensor;

typedef struct transfer {
    rt_payload payload;
    int id;
    int rank;
    int key;
    bool has_tensor;
    tensor tensor;
    char *bytes; /* a send's payload */
    uint64_t size;
    bool ended;
    bool cancelled;
    bool gpu_failed;
    bool wants_buffer;
    int imports;                /* of a send's memory, by CUDA IPC and without a lease */
    struct transfer *other_end; /* once it has been delivered */
    uint64_t in_place;          /* bytes that were put from a send's own memory */
    unsigned registrations;     /* of its own memory */
    unsigned at_first_put;      /* how many of those there had been */
} transfer;

/* ---- Members ---- */

typedef struct member member;

typedef struct link_end {
    rt_link link;
    member *owner;
    rt_list outbox;
    bool dirty;
    bool failing;
    bool said_last;
    bool delays_frames; /* so that puts overtake them */
    char partial[LONGEST_MESSAGE];
    size_t partial_length;
    bool bonded;
    unsigned reports; /* of a card that is down or back */
    int cards_down;
    const rt_lane *reading; /* on which a get is running */
} link_end;

typedef struct running_task {
    rt_task *task;
    rt_task_queue queue;
    bool has_run;
} running_task;

struct member {
    rt_mover mover;
    int rank;
    rt_poller poller;
    link_end ends[MOST_MEMBERS];
    running_task running[MOST_RUNNING];
    int running_count;
    bool changed;
    bool has_gpu_thread;
    bool gpu_thread_is_awake;
    int idle_polls; /* of the GPU, since anything else happened */
    rt_gpu gpu;
    rt_list copies; /* that the GPU has yet to make */
};

/* Chances, in percent. */
typedef struct faults {
    unsigned heap;
    unsigned registration;
    unsigned cuda;
    unsigned mapping; /* of a peer's chunk, or reading its memory */
    unsigned delayed_frames;
} faults;

typedef enum event {
    NETWORK_MOVES,
    LANE_IS_POLLED,
    LINK_IS_SERVED,
    LINK_IS_DROPPED,
    TASK_IS_TAKEN,
    TASK_RUNS,
    TASK_ENDS,
    GPU_IS_POLLED,
    GPU_COPIES,
    KERNEL_ENDS,
    SENDER_BUFFERS,
    FRAMES_RESUME,
    EVENTS,
} event;

/* A chunk that a peer may write to, until it says FILLED. If its link is lost, that is for ever. */
typedef struct open_grant {
    const link_end *end;
    rt_rbuf rbuf;
} open_grant;

extern struct world {
    uint64_t random;
    int size;
    faults faults;
    unsigned weights[EVENTS];
    member *members[MOST_MEMBERS];
    int frozen; /* a rank, or -1 */
    bool kernels_hang;
    transfer *transfers[MOST_TRANSFERS];
    int transfer_count;
    mock_network *networks[MOST_NETWORKS];
    int network_count;
    mock_network *between[MOST_MEMBERS][MOST_MEMBERS];
    int lanes;
    rt_domain *domain; /* once a lane has had one */
    int sheltered;     /* from failed allocations, while the core works for the test itself */
    open_grant open_grants[MOST_OPEN_GRANTS]; /* oldest first */
    size_t open_grant_count;
    uint64_t steps;
    double now;
    double waits_until;    /* no later timer is run */
    unsigned early_timers; /* that may yet run while other things could happen */
    unsigned harmed[MOST_MEMBERS][MOST_MEMBERS]; /* a bit for each card; one is always spared */
    bool sockets_are_cut;
    bool has_standby; /* the last card of each bond */
    size_t heap_at_start;

    /* What excuses an error. */
    bool starved;
    bool may_fail[MOST_MEMBERS][MOST_MEMBERS];
    bool dropped[MOST_MEMBERS][MOST_MEMBERS];
    bool aborted[KEYS];
    bool forced[KEYS];
} world;

extern bool tracing;
#define TRACE(...) (tracing ? (void)(fprintf(stderr, __VA_ARGS__), fputc('\n', stderr)) : (void)0)

#define EACH_TRANSFER(each)                                                                        \
    for (transfer * each, **each##_at = world.transfers;                                           \
         each##_at < world.transfers + world.transfer_count && (each = *each##_at); each##_at++)

static inline link_end *end_of(int rank, int peer)
{
    return &world.members[rank]->ends[peer];
}

static inline member *member_of(rt_mover *mover)
{
    return RT_OWNER(mover, member, mover);
}

/* world.c */
uint64_t below(uint64_t limit);
bool chance(unsigned percent);
void world_open(int size, uint64_t seed);
/* False if nothing can happen. */
bool step(void);
/* Until nothing can happen. */
void settle(void);
/* Closes every member, and checks that nothing is left. */
void world_close(void);

/* links.c: what the worker does with lanes. */
void links_open(member *self);
void connect_members(int first, int second, mock_options options);
void flush(member *self);
void fail_link(link_end *end, const char *reason);
void drop_link(link_end *end, rt_status status, const char *reason);
void cut(int rank, int peer);
bool poll_lane(link_end *end);
void on_pushable(rt_mover *mover, rt_link *link);
void on_fail(rt_mover *mover, rt_link *link, const char *reason);

/* bonds.c */
typedef enum harm {
    LANE_FAILS,
    LANE_FAILS_AT_ONE_END,
    PATH_GOES_SILENT, /* these three hold back what is on the cable */
    PORT_GOES_DOWN,
    CARD_GIVES_UP,
    HARMS,
} harm;

struct rt_bond *bond_of(const link_end *end);
void connect_bonds(mock_network *network, const mock_options *options, rt_poller *const pollers[2],
                   rt_lane *bonds[2]);
rt_event_kind poll_bond(link_end *end, rt_event *event);
/* Lets time pass for a while, whenever nothing else can happen. */
void wait_patiently(void);
bool run_timer(void);
void harm_card(int rank, int peer, int card, harm kind);
void mend_cards(void);
/* After `mend_cards` and `settle`, with nobody frozen: every lane is back, and idle. */
void judge_bonds(void);

/* callers.c: what users do. Without a shape, a receive has no `out`. */
transfer *post_send(int rank, int peer, int key, const shape *form, placement where);
transfer *post_receive(int rank, int peer, int key, const shape *form, placement where);
void on_ended(rt_mover *mover, rt_payload *payload);
void cancel(transfer *chosen);
/* As a blocking send does. */
void want_buffer(transfer *send);
bool buffer_sends(member *self);
/* Frees the tensors of the sends that have been buffered. */
void free_promised(member *self);
/* As rt_cancel_stalled, with so many steps while it is without the lock. */
void stop_stalled(transfer *chosen, unsigned steps);
void abort_step(int rank, int key);
void leave(int rank);
void close_member(int rank);

/* tensors.c */
shape array_of(uint64_t size);
void tensor_open(tensor *self, const shape *form, placement where, bool writable);
/* Blanks it, and then writes `bytes` if they are not NULL. */
void tensor_fill(tensor *self, const char *bytes);
/* Checks that nothing but its parts was written, and blanks it. */
void tensor_check_gaps(tensor *self);
/* The CPU cannot touch memory on a GPU, except between these. */
void tensor_reach(tensor *self);
void tensor_leave(tensor *self);
void tensor_free(tensor *self);
/* The transfer whose tensor has these bytes, or NULL. */
transfer *owner_of(const void *data);

/* memory.c */
bool heap_is_exhausted(void);
size_t heap_in_use(void);
/* A new reference to the shared memory at this offset, or NULL. */
rt_region *heap_find(uint64_t offset);
int register_region(rt_region *region, rt_domain *domain);
/* How many registrations for one use overlap the block. */
int passing_registrations(rt_buffer block);

/* tasks.c */
bool take_task(member *self);
bool run_task(member *self);
bool end_task(member *self);
bool poll_gpu(member *self);
bool on_serve_gpu(rt_mover *mover);

/* gpu.c */
rt_status gpu_run(member *self, rt_task *task);
void gpu_release(rt_memory *memory);
bool gpu_copy(member *self);
bool gpu_end_kernel(member *self);

/* oracle.c */
void judge_ending(transfer *ended);
void judge_sent(const link_end *end, const rt_message *message);
void note_heard(const link_end *end, const rt_message *message);
void judge_bounds(const member *self);
/* After `settle`: a frozen member or an endless kernel holds up only its own transfers. */
void judge_independence(void);
/* After `settle`, with neither of those. */
void judge_rest(void);
/* After every tensor has been asked for. */
void judge_losses(void);
void judge_closed(const member *self);

#endif
