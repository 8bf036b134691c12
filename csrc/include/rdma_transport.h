/* The core's whole interface, for bindings and plug-ins. Every function is thread-safe. */
#ifndef RDMA_TRANSPORT_H
#define RDMA_TRANSPORT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    RT_PROTOCOL_VERSION = 2,
    RT_MAX_SCOPE = 255,
    RT_MAX_KEY = 16384,
    RT_MAX_DIMENSIONS = 64,
    RT_MAX_PARTS = 1000000,
    RT_MAX_PART_NAME = 16384,
    RT_MAX_DESCRIPTION = 64 << 20,
    RT_MAX_DEPTH = 100,      /* of a tree's containers */
    RT_MAX_VALUES = 4000000, /* in a tree, its containers included */
    RT_MAX_REASON = 1024,
    RT_MAX_RAILS = 8,   /* cards that one link uses */
    RT_MAX_BONDED = 16, /* and its lanes on them */
    RT_MAX_DEVICE = 64,
    RT_ANY_PEER = -1,
};

/* Scopes that start so are the library's own. Their tensors do not outlive a sender's restart. */
#define RT_INTERNAL_SCOPE "rdma_transport."

typedef enum rt_status {
    RT_OK,
    RT_PENDING,
    RT_CANCELLED,   /* at this end */
    RT_WITHDRAWN,   /* cancelled by the sender */
    RT_CLOSED,      /* this engine was closed */
    RT_ABORTED,     /* the step was */
    RT_MISMATCH,    /* the tensor does not fit this receive, and stays queued */
    RT_PEER_LOST,   /* died, froze, was cut off or left */
    RT_UNREACHABLE, /* never linked */
    RT_NO_MEMORY,
    RT_INVALID,
    RT_UNAVAILABLE, /* a transport cannot be had */
    RT_GPU_FAILED,  /* CUDA gave an error */
    RT_STATUSES,    /* how many there are */
} rt_status;

typedef struct rt_error {
    char text[512];
} rt_error;

typedef struct rt_bytes {
    const char *data;
    size_t length;
} rt_bytes;

/* ---- Tensors ---- */

enum {
    RT_DTYPE_COUNT = 35,
    RT_BIG_ENDIAN = 0x80, /* added to a dtype's code */
};

#define RT_ALL_DTYPES UINT64_MAX

const char *rt_dtype_name(unsigned code);
size_t rt_dtype_size(unsigned code);

typedef enum rt_form {
    RT_ARRAY,
    RT_MAPPING,
    RT_DEAD,
    RT_TREE, /* a mapping from paths, with a structure */
} rt_form;

typedef struct rt_part {
    rt_bytes name; /* in a mapping or a tree only */
    void *data;
    unsigned dtype;
    unsigned dimensions;
    const int64_t *shape;
    const int64_t *strides; /* in bytes; NULL means row-major */
    /* NULL, or shape[0] indices: row `i` is at data + rows[i] * strides[0]. It needs `strides`. */
    const int64_t *rows;
} rt_part;

typedef struct rt_tensor {
    rt_form form;
    size_t count; /* 1 for an array, 0 when dead */
    const rt_part *parts;
    rt_bytes structure; /* of a tree */
} rt_tensor;

/* Walks a description: the form, dtypes and shapes of a tensor, as they travel. */
typedef struct rt_reader {
    rt_form form;
    size_t count;
    rt_bytes structure;

    /* Of the part last read. */
    rt_part part;
    uint64_t offset; /* in the payload */
    uint64_t size;
    size_t position; /* in the sender's mapping */

    size_t index;
    const char *cursor;
    const char *end;
    int64_t extents[RT_MAX_DIMENSIONS];
} rt_reader;

bool rt_reader_open(rt_reader *reader, rt_bytes description);
bool rt_reader_next(rt_reader *reader);

/* A structure lists a tree's values, each container before its contents. */
typedef enum rt_node_kind {
    RT_NODE_DICT, /* the number counts the pairs, or the values, that follow */
    RT_NODE_LIST,
    RT_NODE_TUPLE,
    RT_NODE_TENSOR, /* the number is a part's position */
    RT_NODE_NONE,
    RT_NODE_BOOL,
    RT_NODE_INT, /* from here on, the number counts the node's bytes */
    RT_NODE_FLOAT,
    RT_NODE_TEXT,
    RT_NODE_BYTES,
    RT_NODE_SCALAR, /* a dtype's code, and one value of it */
} rt_node_kind;

typedef struct rt_node {
    rt_node_kind kind;
    uint32_t number;
    rt_bytes bytes;
} rt_node;

/* Takes the first node off `rest`. */
bool rt_structure_next(rt_bytes *rest, rt_node *node);
/* Whether it is one value within the limits, whose tensors are among so many parts. */
bool rt_structure_check(rt_bytes structure, size_t parts);

/* ---- Memory ---- */

/* A counted reference to pages that links may keep registered. */
typedef struct rt_region rt_region;

/* Memory that peers on this host can map. NULL when there is none to be had. */
rt_region *rt_region_share(size_t size);
/* The caller keeps these pages in place until rt_region_forget. */
rt_region *rt_region_adopt(void *data, size_t size, bool writable);
void rt_region_forget(rt_region *region);
void rt_region_release(rt_region *region);
void *rt_region_data(const rt_region *region);
/* How many registrations this process holds with RDMA devices, for leak checks. */
size_t rt_mr_count(void);
/* How much more 'ulimit -l' lets it register. UINT64_MAX where no limit applies. */
uint64_t rt_lockable_bytes(void);

/* ---- Engines ---- */

typedef struct rt_engine rt_engine;
typedef struct rt_lane rt_lane;

typedef struct rt_options {
    int size;
    int rank;
    double peer_timeout;
    double spin; /* seconds for which a wait polls before it sleeps; INFINITY never sleeps */
    uint64_t max_buffered_bytes;
    bool gpu_ipc;
    bool gpudirect;
} rt_options;

typedef struct rt_attachment {
    double peer_timeout; /* the peer's own, which sets how often it must hear from us */
    bool same_host;
    bool restarted;        /* another process had this rank's last link */
    int lead;              /* endpoints that its process has closed at its address, less ours */
    uint64_t headers_seen; /* by the peer, of ours */
    rt_bytes cpus;         /* a bit for each CPU on which it may run; empty if not known */
    uint32_t credits_kept; /* by the peer, for what our earlier links left there */
} rt_attachment;

rt_engine *rt_engine_open(const rt_options *options, rt_error *error);
/* Before any other use: takes over the tensors that a closed engine kept from peers with a lead. */
rt_status rt_engine_inherit(rt_engine *engine, rt_engine *predecessor);
/* Takes a connected lane, also on failure. */
rt_status rt_engine_attach(rt_engine *engine, int peer, rt_lane *lane, const rt_attachment *terms,
                           rt_error *error);
/*
 * Fails what waits for a peer that was never linked, with RT_UNREACHABLE, RT_UNAVAILABLE or
 * RT_PEER_LOST. The last also fails later transfers, until a link is attached.
 */
void rt_engine_give_up(rt_engine *engine, int peer, rt_status status, const char *reason);
/* Cuts a live link. */
void rt_engine_drop(rt_engine *engine, int peer, const char *reason);
/* Before rt_engine_leave: true when no collective or closed publication is in the background. */
bool rt_engine_await_jobs(rt_engine *engine, double timeout);
/* Refuses new transfers, declines what is unexpected, and goes on delivering what was sent. */
void rt_engine_leave(rt_engine *engine);
/* After rt_engine_leave: true when every peer has what it was sent. */
bool rt_engine_drain(rt_engine *engine, double timeout);
/* Cuts every link and ends every transfer. */
void rt_engine_close(rt_engine *engine);
/* After rt_engine_close, once every transfer is released and no thread is inside. */
void rt_engine_free(rt_engine *engine);
/* True in the child of a fork, where the engine refuses all work. */
bool rt_engine_inert(const rt_engine *engine);

/* Adds a guest: a peer outside the cluster, for one link. Its index, or -1 without memory. */
int rt_engine_add_guest(rt_engine *engine);
/* From now on, no receive from any peer fails for want of peers. */
void rt_engine_expect_guests(rt_engine *engine);
/* Refuses new sends to it, delivers the earlier ones, and ends the link. A notice tells of that. */
void rt_engine_dismiss(rt_engine *engine, int guest);
/*
 * Whether another guest can be attached at this index: the link has ended, what it delivered has
 * been received, and every transfer with it has ended and been released.
 */
bool rt_engine_vacate(rt_engine *engine, int guest);

typedef enum rt_notice_kind {
    RT_NOTICE_WANTED, /* please link this peer */
    RT_NOTICE_LOST,
    RT_NOTICE_LEFT,
    RT_NOTICE_REOPENING, /* its link has ended; please link its process's next endpoint */
    RT_NOTICE_WARNING,
    RT_NOTICE_RECOVERED, /* from what a warning told of */
} rt_notice_kind;

typedef struct rt_notice {
    rt_notice_kind kind;
    int peer;
    char text[512];
} rt_notice;

/* Readable while notices are queued. */
int rt_engine_notice_descriptor(const rt_engine *engine);
bool rt_engine_next_notice(rt_engine *engine, rt_notice *notice);

/* ---- Lanes: connections to a peer, until they are attached ---- */

typedef struct rt_lane_options {
    int socket;        /* connected to the peer; the lane takes it, also when opening fails */
    bool calling;      /* at exactly one end */
    const void *route; /* in the transport's own terms; NULL where it has no choice */
} rt_lane_options;

/* What one end tells the other in a step of connecting. Only its transport reads it. */
typedef struct rt_address {
    bool last; /* once the two have swapped these, the lane is connected */
    size_t length;
    char bytes[128];
} rt_address;

rt_lane *rt_lane_open(rt_engine *engine, const char *transport, const rt_lane_options *options,
                      rt_error *error);
/*
 * Takes the next step, and never waits. `theirs` is from the other end's last step, and empty at
 * first. After RT_PENDING it is to be called again with the same.
 */
rt_status rt_lane_connect(rt_engine *engine, rt_lane *lane, rt_bytes theirs, rt_address *mine,
                          rt_error *error);
/*
 * Makes one lane of several connected ones on cards, and takes them, also on failure. `rails` has
 * the number of each one's card, rising from 0, and is the same at both ends. Cards from number
 * `active` on stand by: they are used only while none of the others can be.
 */
rt_lane *rt_lane_bond(rt_engine *engine, rt_lane *const *lanes, const int *rails, int count,
                      int active, bool calling, rt_error *error);
/* 0, or the errno with which the kernel keeps a lane from reading a peer on this host. */
int rt_lane_get_refusal(const rt_lane *lane);
void rt_lane_close(rt_engine *engine, rt_lane *lane);

/* ---- Transfers ---- */

typedef struct rt_transfer rt_transfer;

/*
 * For a caller that holds a lock of its own, and would rather keep it through a short call.
 * This thread's next call that may block or take long first runs `let_go`, once. NULL unsets it.
 */
void rt_before_delay(void (*let_go)(void *), void *context);

typedef struct rt_key {
    rt_bytes scope;
    rt_bytes text;
    bool has_step;
    uint64_t step;
} rt_key;

/* These copy the key and the tensor's description, and borrow its memory until the end. */
rt_transfer *rt_send(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *tensor,
                     rt_status *status, rt_error *error);
/* A whole send of a small array, if it can go in one message now. False if nothing was done. */
bool rt_send_at_once(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *tensor);
/* Without `out`, the result comes from the pool, and `dtypes` has a bit for each code allowed. */
rt_transfer *rt_receive(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *out,
                        uint64_t dtypes, rt_status *status, rt_error *error);
rt_status rt_abort(rt_engine *engine, rt_bytes scope, uint64_t step, rt_bytes reason);

typedef enum rt_until {
    RT_UNTIL_ANY,
    RT_UNTIL_ALL, /* or the first failure */
} rt_until;

/* False after `timeout` seconds. A timeout of 0 makes progress once. */
bool rt_wait(rt_transfer *const *transfers, size_t count, rt_until until, double timeout);
/* Waits until a send has ended or has been copied to a buffer: either way its memory is free again.
 */
bool rt_buffer_send(rt_transfer *send, double timeout);
/*
 * RT_CANCELLED: it will end so. RT_PENDING: the peer is being asked. RT_OK: too late, though the
 * wish is remembered for rt_cancel_stalled.
 */
rt_status rt_cancel(rt_transfer *transfer);
/* Ends a receive without `out` at once, even if a younger one then holds a later tensor. */
void rt_cancel_forced(rt_transfer *receive);
/*
 * For a transfer that rt_cancel came too late for, to be called every 0.1 s or so until it ends.
 * Ends it if its peer has stopped answering, by cutting the link where nothing else frees its
 * memory.
 */
void rt_cancel_stalled(rt_transfer *transfer);

rt_status rt_transfer_status(const rt_transfer *transfer);
int rt_transfer_peer(const rt_transfer *transfer);
/* The rest are for a transfer that has ended. */
const char *rt_transfer_detail(const rt_transfer *transfer);
/* Of the tensor that a receive got or could not take. Empty when it is that of `out`. */
rt_bytes rt_transfer_found(const rt_transfer *transfer);
/* Of the tensor that was sent, or of `out`. */
rt_bytes rt_transfer_description(const rt_transfer *transfer);
/* Hands over the payload of a receive without `out`, once. */
rt_region *rt_transfer_take(rt_transfer *transfer);

/* Where what a receive used up came among all of its engine's tensors. 0 if there is none. */
uint64_t rt_transfer_arrival(const rt_transfer *receive);
/* Whether a receive has used up a tensor, or the notice of a lost one, that another could take. */
bool rt_transfer_can_restore(rt_transfer *receive);
/* A copy of what a receive has put in `out`, which must still be there. NULL on failure. */
rt_region *rt_transfer_copy_out(const rt_transfer *receive);
/*
 * Queues that tensor or notice again, for the next receive. `payload` is NULL if the receive
 * failed, and stays the caller's too. Returns an id for rt_transfer_reclaim, or 0 if nothing was
 * done.
 */
uint64_t rt_transfer_restore(rt_transfer *receive, rt_region *payload);
/* Undoes that, unless another receive has taken it meanwhile. */
bool rt_transfer_reclaim(rt_transfer *receive, uint64_t id);

/* A transfer that has not ended goes on, and its failure becomes a warning. */
void rt_transfer_release(rt_transfer *transfer);

/* ---- Completion queues ---- */

/* Gives the contexts of one engine's transfers, in the order in which they end. */
typedef struct rt_cq rt_cq;

/*
 * NULL without memory. A wait on a `passive` one only sleeps, and leaves progress to other threads.
 * It is to be closed before its engine is freed, when no thread is waiting on it.
 */
rt_cq *rt_cq_open(rt_engine *engine, bool passive);
void rt_cq_close(rt_cq *cq);
/*
 * Queues `context` once the transfer has ended, be it released or not. A transfer can be in one
 * passive queue and one other at a time, so this takes it out of any earlier one of the same kind.
 * False, with nothing done, if the engine is closed and all its transfers have ended.
 */
bool rt_cq_add(rt_cq *cq, rt_transfer *transfer, void *context);
/*
 * Stores at most `capacity` contexts, and returns how many. 0 after `timeout` or rt_cq_wake, and -1
 * once the engine is closed and every context has been returned.
 */
int rt_cq_wait(rt_cq *cq, void **contexts, int capacity, double timeout);
/* Ends the wait that is under way, or else the next. */
void rt_cq_wake(rt_cq *cq);

/* ---- Seeing inside ---- */

enum {
    RT_MESSAGE_TYPES = 16,
    RT_MAX_WHY = 192,
};

typedef enum rt_gpu_path {
    RT_GPU_STAGED,
    RT_GPU_IPC,
    RT_GPU_DIRECT,
    RT_GPU_PATHS,
} rt_gpu_path;

const char *rt_message_name(unsigned type);

typedef struct rt_rail_stats {
    char device[RT_MAX_DEVICE];
    bool up;
    uint64_t bytes_sent; /* of messages and payloads */
} rt_rail_stats;

typedef struct rt_peer_stats {
    const char *transport; /* NULL if never linked */
    bool linked;
    bool backlogged; /* it holds tensors back, for want of credit */
    double silence;  /* seconds since it was heard from, if its heartbeat is overdue; else 0 */
    uint64_t bytes_sent;
    uint64_t bytes_received;
    uint64_t bytes_staged;
    uint64_t buffered_bytes;
    uint64_t headers_seen;
    uint32_t credits_kept; /* between links, for what the earlier ones left here */
    uint64_t sent[RT_MESSAGE_TYPES];
    uint64_t received[RT_MESSAGE_TYPES];
    uint64_t gpu_bytes[RT_GPU_PATHS]; /* from or to this process's GPUs */
    rt_gpu_path gpu_path;             /* of the latest such tensor */
    char gpu_why[RT_MAX_WHY];
} rt_peer_stats;

void rt_engine_peer_stats(rt_engine *engine, int peer, rt_peer_stats *stats);
/* Of the cards that the peer's link uses now. Returns how many there are. */
int rt_engine_rail_stats(rt_engine *engine, int peer, rt_rail_stats stats[RT_MAX_RAILS]);

typedef enum rt_item_kind {
    RT_ITEM_SEND,
    RT_ITEM_RECEIVE,
    RT_ITEM_UNEXPECTED,
    RT_ITEM_FETCH,
} rt_item_kind;

typedef struct rt_item {
    rt_item_kind kind;
    rt_key key;
    int peer;
    double age;
} rt_item;

/* A snapshot of pending transfers and unexpected tensors, in one allocation to be freed. */
rt_item *rt_engine_list(rt_engine *engine, size_t *count);
/* Of the oldest unexpected tensors, the one whose key is most like this. NULL, or to be freed. */
rt_item *rt_engine_nearest(rt_engine *engine, int peer, const rt_key *key);
/* How many sends or receives with this peer and scope are pending. */
size_t rt_engine_count(rt_engine *engine, rt_item_kind kind, int peer, rt_bytes scope);

typedef enum rt_record_kind {
    RT_RECORD_SENT, /* messages */
    RT_RECORD_RECEIVED,
    RT_RECORD_SEND, /* transfers: once with RT_PENDING, and once when they end */
    RT_RECORD_RECEIVE,
    RT_RECORD_COLLECTIVE, /* likewise; its key says what was called */
} rt_record_kind;

typedef struct rt_record {
    struct rt_record *next;
    rt_record_kind kind;
    double time; /* on CLOCK_MONOTONIC */
    int peer;
    rt_key key;
    uint64_t number; /* a message's own; for a transfer, unique while it is pending */
    uint64_t size;
    const char *message;
    const char *path; /* of a TENSOR_WRITE */
    rt_status status;
} rt_record;

void rt_engine_start_trace(rt_engine *engine);
/* What was recorded since the last call, oldest first, and how many records found no room. */
rt_record *rt_engine_take_records(rt_engine *engine, uint64_t *dropped);
void rt_records_free(rt_record *first);

#ifdef __cplusplus
}
#endif
#endif
