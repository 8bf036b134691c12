/*
 * What every transport provides. A lane leads to one peer: it carries frames in order, and moves
 * payloads in any order. An interface holds what a worker's lanes on one device share. Neither
 * calls upward. All of it runs under the worker's lock, unless it says otherwise.
 */
#ifndef RT_TRANSPORT_TRANSPORT_H
#define RT_TRANSPORT_TRANSPORT_H

#include <sched.h>

#include "base/bytes.h"
#include "memory/region.h"
#include "rdma_transport_totals.h"
#include "transport/rbuf.h"

#define RT_HUNG_UP "its process ended, or it cut the link"

typedef struct rt_bonded rt_bonded;
typedef struct rt_poller rt_poller;
typedef struct rt_source rt_source;

/* ---- Frames ---- */

enum {
    RT_FRAME_HEAD = 8,
    RT_MAX_FRAME = 96 << 10,
};

typedef enum rt_frame_kind {
    RT_FRAME_MESSAGE = 1, /* a whole message, or the end of one */
    RT_FRAME_PARTIAL,     /* part of a message, with more to follow */
    RT_FRAME_CHUNK,       /* the next bytes of the streamed payload that its tag names */
    RT_FRAME_PADDING,
} rt_frame_kind;

typedef struct rt_frame {
    rt_frame_kind kind;
    uint32_t length; /* of what follows the head; under 2**24 */
    uint32_t tag;
} rt_frame;

static inline uint64_t rt_frame_pack(rt_frame_kind kind, uint64_t length, uint32_t tag)
{
    return (uint64_t)kind | length << 8 | (uint64_t)tag << 32;
}

static inline rt_frame rt_frame_unpack(uint64_t head)
{
    return (rt_frame){(rt_frame_kind)(head & 0xff), (uint32_t)head >> 8, (uint32_t)(head >> 32)};
}

static inline void rt_gather(char *to, const rt_bytes *pieces, int count)
{
    for (int index = 0; index < count; index++)
        rt_bytes_put(&to, pieces[index]);
}

/* ---- Payloads ---- */

/* Bytes of a layout that go in CHUNK frames. */
typedef struct rt_stream {
    const rt_layout *source;
    uint64_t offset; /* of the first byte that the lane has not taken */
    uint64_t end;
    uint32_t tag;
} rt_stream;

/* Where the rest of a chunk may go. */
typedef struct rt_sink {
    rt_layout target; /* of size 0 if there is none */
    uint64_t offset;
} rt_sink;

/*
 * A write to the peer's memory. It gives RT_EVENT_PUT_DONE here and RT_EVENT_LANDED there, once
 * each. Nothing of it is written after the second.
 */
typedef struct rt_put {
    const char *data;
    uint32_t length; /* never 0 */
    const rt_mr *mr; /* if NULL, the lane copies the data before it returns */
    uint64_t address;
    uint64_t rkey;
    uint32_t immediate;
    void *context;
    const uint64_t *rkeys; /* for a bond: those of the remote buffer */
} rt_put;

/* A read of part of what the peer has published. */
typedef struct rt_get {
    rt_rbuf rbuf;
    rt_layout target; /* of the whole payload */
    uint64_t offset;
    size_t length;
    uint64_t *cursor; /* the lane's, from one get of a payload to the next; 0 at first */
    uint64_t burst;   /* as rt_copy's */
    int spare_cores;
    bool may_take_senders_core; /* while it sleeps, if there are no spare ones */
    const cpu_set_t *cpus;      /* of those cores */
} rt_get;

/* A claim decides whether a published payload was delivered or withdrawn. */
typedef enum rt_claim {
    RT_CLAIM_PUBLISHED = 1,
    RT_CLAIM_READING,
    RT_CLAIM_DELIVERED,
} rt_claim;

/* Fills in where a peer's puts to `data` go. */
void rt_rbuf_point(rt_rbuf *rbuf, const rt_mr *mr, const char *data);

/* ---- Events ---- */

typedef enum rt_event_kind {
    RT_EVENT_NONE,
    RT_EVENT_FRAME,
    RT_EVENT_LANDED,    /* a put of the peer's is in our memory; `frame.tag` is its immediate */
    RT_EVENT_PUT_DONE,  /* one of ours has reached the peer, and its data is free again */
    RT_EVENT_ROOM,      /* it is worth trying again what the lane has refused, if anything */
    RT_EVENT_FAILED,    /* after all that had arrived; the lane's `failure` says why */
    RT_EVENT_RAIL_DOWN, /* a bond has lost a card; in these two, `data` is a sentence that says so
                         */
    RT_EVENT_RAIL_UP,
} rt_event_kind;

/* Valid until the next poll of its source. */
typedef struct rt_event {
    rt_lane *lane;
    rt_frame frame;
    const char *data;   /* NULL when the bytes went to the lane's sink */
    uint32_t following; /* bytes of this chunk that later events will bring */
    void *context;      /* the put's */
} rt_event;

/* ---- Lanes ---- */

/* What a connected lane can do. Paths are chosen from this alone. */
typedef struct rt_capabilities {
    uint32_t max_frame; /* the longest body that `send` takes; at most RT_MAX_FRAME */
    uint32_t eager_limit;
    bool batches;      /* a flush is dear, and no dearer for several frames than for one */
    bool same_process; /* so the two ends seldom run at once */

    bool puts;
    uint32_t max_put;
    uint32_t max_copied_put;    /* without an `mr` */
    rt_domain *domain;          /* where both ends of a put are registered */
    uint64_t worth_registering; /* for one use; below it, copying costs less on this device */
    const char *host_only;      /* why it takes no GPU's memory, or NULL */

    bool shares_heap; /* `publish`, `retract`, `advance`, `get` and `map` work on the heap */
    bool gets;        /* and the first four on all of the peer's memory */
} rt_capabilities;

/* What is refused with false, for "again", is followed by RT_EVENT_ROOM or RT_EVENT_FAILED. */
typedef struct rt_transport {
    const char *name;
    /* Takes the socket, also on failure. The lane gives no events before `start`. */
    rt_lane *(*open)(rt_poller *, const rt_lane_options *, rt_error *);
    /* As rt_lane_connect. */
    rt_status (*connect)(rt_lane *, rt_bytes theirs, rt_address *mine, rt_error *);
    /* Once connected. False without memory. */
    bool (*start)(rt_lane *);
    /* Takes the whole frame, or nothing. */
    bool (*send)(rt_lane *, rt_frame_kind, const rt_bytes *pieces, int count, size_t length);
    /* Takes at most one chunk. It may have taken part of one when it returns false. */
    bool (*stream)(rt_lane *, rt_stream *);
    /* Ends a run of those and of puts. False while the lane still holds some back. */
    bool (*flush)(rt_lane *);
    /* In place of the last `flush`, where the peer might not see the fence. NULL elsewhere. */
    bool (*hang_up)(rt_lane *);
    /*
     * Afterwards the lane gives no events, the peer sees it end, and neither the peer nor a card
     * can touch our memory. It may be called twice, and on a lane that was never connected.
     */
    void (*fence)(rt_lane *);
    /* After `fence`, once no `get` or `map` is running. */
    void (*free)(rt_lane *);
    /* In a forked child: closes the descriptors that no poller knows of. NULL if there are none. */
    void (*disown)(rt_lane *);

    /* While `inside_chunk`: copies the rest of it, to be sent by `flush`. False without memory. */
    bool (*copy_chunk)(rt_lane *, rt_stream *);

    /* With `puts`. */
    bool (*put)(rt_lane *, const rt_put *);
    /*
     * If not NULL, it may be asked just before a put how long that should be, when so many bytes of
     * the payload could follow at once. 0 is a refusal.
     */
    uint32_t (*plan_put)(rt_lane *, uint64_t ahead);

    /*
     * With `shares_heap`. The first fills in the remote buffer, or returns false if it cannot. The
     * region is that of a flat layout, or NULL.
     */
    bool (*publish)(rt_lane *, uint64_t number, const rt_layout *, const rt_region *, rt_rbuf *);
    /* RT_OK if it had been read, else RT_CANCELLED; or unless forced, RT_PENDING during a read. */
    rt_status (*retract)(rt_lane *, uint64_t number, const rt_rbuf *, bool force);
    /* The receiver changes a claim's state. False if the sender has retracted it. */
    bool (*advance)(rt_lane *, uint64_t number, const rt_rbuf *, rt_claim from, rt_claim to);
    /* Outside the lock, one at a time for a lane. Returns 0 or an errno. */
    int (*get)(rt_lane *, const rt_get *);
    /* Outside the lock: maps so much of the peer's heap, for writing, until munmap. */
    bool (*map)(rt_lane *, uint64_t offset, rt_buffer *);
} rt_transport;

struct rt_lane {
    const rt_transport *transport;
    rt_capabilities can;
    rt_source *source; /* of its events: its own, or its interface's */
    rt_poller *poller;
    rt_list of_poller;
    rt_bonded *bonded; /* its place in a bond, or NULL */
    int socket;        /* its end tells that the peer has gone; a bond makes it -1 before `start` */
    int get_refusal;   /* the errno for which `can.gets` is false, or 0 */
    bool inside_chunk; /* nothing else can be sent before `stream` has ended this chunk */
    rt_sink sink;      /* set by the user after an event: where its `following` bytes may go */
    uint64_t staged;   /* payload bytes that it has copied on their way out */
    rt_error failure;

    /* On a card; NULL or 0 otherwise. These last until `free`. */
    const char *device;
    const void *route; /* a copy of its own, by which `open` makes a lane like it */
    uint64_t sent;     /* bytes of frames and puts that it has taken */
    bool port_down;    /* as the device last reported; a change gives RT_EVENT_ROOM */

    /* The user's. */
    void *owner;
    int holds;
};

static inline void rt_lane_destroy(rt_lane *lane)
{
    lane->transport->fence(lane);
    lane->transport->free(lane);
}

/* Those that a lane can have. */
extern const rt_transport *const rt_transports[RT_TRANSPORTS];

/* NULL if there is none of that name. "self" gives a connected shm lane to this very process. */
const rt_transport *rt_transport_find(const char *name);

#endif
