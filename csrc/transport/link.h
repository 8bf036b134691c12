/*
 * A link carries frames to one peer, in order, and moves payloads. It returns events and never
 * calls upward. Every function runs under the engine's lock, unless it says otherwise.
 */
#ifndef RT_TRANSPORT_LINK_H
#define RT_TRANSPORT_LINK_H

#include "base/bytes.h"
#include "memory/region.h"
#include "transport/rbuf.h"

enum {
    RT_FRAME_HEAD = 8
};

#define RT_HUNG_UP "its process ended, or it cut the link"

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

/* A payload on its way out. */
typedef struct rt_move {
    const rt_layout *source;
    const rt_mr *mr; /* covers a flat source, or is NULL */
    rt_rbuf rbuf;
    uint64_t offset; /* bytes handed to the link */
    bool partial;    /* more follows, so its last write has no immediate */
} rt_move;

typedef enum rt_event_kind {
    RT_EVENT_NONE,
    RT_EVENT_FRAME,
    RT_EVENT_LANDED, /* an RDMA write to the buffer that `frame.tag` names is complete */
    RT_EVENT_MOVED,  /* so is ours */
    RT_EVENT_ROOM,   /* nothing came, but it is worth sending again */
    RT_EVENT_FAILED, /* the link's `failure` says why */
} rt_event_kind;

/* Valid until the next poll. */
typedef struct rt_event {
    rt_frame frame;
    const char *data;   /* NULL when the bytes went to the sink */
    uint32_t following; /* bytes of this chunk that later events will bring */
    rt_move *move;
} rt_event;

typedef enum rt_claim {
    RT_CLAIM_PUBLISHED = 1,
    RT_CLAIM_READING,
    RT_CLAIM_DELIVERED,
} rt_claim;

/* One slice of a published payload. */
typedef struct rt_read {
    rt_rbuf rbuf;
    char *target; /* of the whole payload */
    uint64_t offset;
    size_t length;
    uint64_t burst; /* as rt_copy's */
    int spare_cores;
    bool may_take_senders_core; /* while it sleeps */
} rt_read;

/* For links whose receiver reads the sender's memory. */
typedef struct rt_pull_table {
    /* Fills in the remote buffer, or returns false if this source must be streamed. */
    bool (*publish)(rt_link *, uint64_t number, const char *data, const rt_region *, rt_rbuf *);
    /* As rt_protocol_ops's. */
    rt_status (*retract)(rt_link *, uint64_t number, const rt_rbuf *, bool force);
    /* The receiver changes a claim's state. False if the sender has retracted it. */
    bool (*advance)(rt_link *, uint64_t number, const rt_rbuf *, rt_claim from, rt_claim to);
    /* Outside the lock, one at a time for a link. Returns 0 or an errno. */
    int (*read)(rt_link *, const rt_read *);
    /* Outside the lock: maps so much of the peer's heap, for writing, until munmap. */
    bool (*map)(rt_link *, uint64_t offset, rt_buffer *);
} rt_pull_table;

typedef struct rt_link_table {
    const char *name;
    /* Takes the whole frame, or returns false for "again". */
    bool (*send)(rt_link *, rt_frame_kind, const rt_bytes *pieces, int count, size_t length);
    /* Moves the offset on by at most one chunk. False for "again". */
    bool (*push)(rt_link *, rt_move *);
    /* Ends a run of sends and pushes. False while the link still holds some back. */
    bool (*flush)(rt_link *);
    rt_event_kind (*poll)(rt_link *, rt_event *);
    void (*free)(rt_link *);

    /* The rest are NULL in a link that has no use for them. */

    /* A hint, far cheaper than a poll. */
    bool (*has_event)(rt_link *);
    /* Whether the peer was woken after `since`, and has yet to run. */
    bool (*peer_is_waking)(rt_link *, double since);
    /* Where the `following` bytes may be put. NULL takes that back. */
    void (*sink)(rt_link *, char *to);
    /* While `inside_chunk`: copies the rest of it, to be sent by `flush`. False without memory. */
    bool (*copy_chunk)(rt_link *, rt_move *);
    /* After an empty poll: makes a descriptor readable at the next event, or returns false. */
    bool (*arm)(rt_link *, bool wants_room);
    /* Tells that the socket (0) or the other descriptor (1) is ready. */
    void (*wake)(rt_link *, int which);
    /* Afterwards neither the peer nor the card can touch our memory. */
    void (*fence)(rt_link *);
    const rt_pull_table *pull;
} rt_link_table;

struct rt_link {
    const rt_link_table *table;
    int descriptors[2]; /* the second is -1 if unused */
    unsigned generation;
    uint32_t max_frame;
    uint32_t eager_limit;
    rt_path best_path; /* by which this end can receive into flat memory */
    rt_domain *domain; /* with RT_PATH_WRITE */
    bool same_process; /* so the two ends seldom run at once */
    bool batches;      /* a flush is dear, and no dearer for several frames than for one */
    bool room_by_poll; /* room is signalled by the socket becoming writable */
    bool inside_chunk; /* nothing else can be sent before `push` ends this chunk */
    uint64_t staged;   /* payload bytes that it copied and the engine has not counted yet */
    rt_error failure;

    /* The engine's. */
    int holds;
    bool busy; /* a job is using it outside the lock */
};

static inline void rt_gather(char *to, const rt_bytes *pieces, int count)
{
    for (int index = 0; index < count; index++)
        rt_bytes_put(&to, pieces[index]);
}

/* Reads and drops what a peer wrote to wake us. False once it has gone. */
bool rt_link_drain_socket(rt_link *link);
/* A link whose two ends are this process. */
rt_link *rt_shm_open_loop(rt_error *error);

#endif
