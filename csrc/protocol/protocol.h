/*
 * The rendezvous state machine. It has no I/O, threads or clock: the worker feeds it events, one at
 * a time, and carries out what it asks. The rules cited by number are those of docs/protocol.md.
 */
#ifndef RT_PROTOCOL_PROTOCOL_H
#define RT_PROTOCOL_PROTOCOL_H

#include "base/list.h"
#include "base/table.h"
#include "memory/layout.h"
#include "protocol/steps.h"
#include "protocol/wire.h"

enum {
    RT_CREDITS = 16 << 20,     /* for the headers of one peer that have not been received */
    RT_HEADER_OVERHEAD = 1024, /* charged for each beyond its bytes: our records of it */
    RT_BACKLOG_OVERHEAD = 512, /* our records of a send in the backlog, beside its op */
    RT_HEADER_SLOTS = 1024,    /* rule 2 */
    RT_SIZE_HINTS = 8192,      /* keys whose last size is remembered */
    RT_HINT_WAYS = 4,
    RT_CLAIMED_SETS = 2048,
    RT_CLAIMED_WAYS = 8,
    RT_CACHED_TOPICS = 2048,
    RT_LONGEST_CACHED_KEY = 256,
    RT_SPARE_RDESCS = 1024,
    RT_DEFINITIONS = 2048,       /* for each link and direction */
    RT_LONGEST_DEFINITION = 512, /* its scope, key and description */
    RT_UNDEFINED_SETS = 4096,
    RT_REMEMBERED_ABORTS = 65536,
    RT_HEADERS_PER_ACK = 256,
    RT_ASKS = 16,     /* that one peer has not answered */
    RT_TAG_BITS = 22, /* the low bits of a buffer's id, by which payload names it */
    RT_TAGS = 1 << RT_TAG_BITS,
};

typedef struct rt_channel rt_channel;
typedef struct rt_definition rt_definition;
typedef struct rt_rdesc rt_rdesc;
typedef struct rt_topic rt_topic;

typedef enum rt_op_state {
    RT_OP_QUEUED,    /* a send in the backlog: it waits for a link, or for credits */
    RT_OP_ANNOUNCED, /* a send that waits for BUFFER_RESPONSE */
    RT_OP_MOVING,    /* a send whose payload is being pushed */
    RT_OP_PUBLISHED, /* a send whose payload the receiver may read */
    RT_OP_WAITING,   /* a receive that can match */
    RT_OP_RECALLING, /* a receive whose exposed `out` is being taken back (rule 6) */
    RT_OP_MATCHED,
    RT_OP_ENDED,
} rt_op_state;

/* A send or a receive. The worker owns it, zeroes it, and fills in the first group. */
typedef struct rt_op {
    bool sending;
    int peer;
    rt_key key;
    rt_bytes description; /* of the tensor or of `out`; empty in a receive without one */
    rt_layout layout;
    uint64_t dtypes;
    bool promised; /* a send whose caller has been told that it is on its way */

    /* Results. */
    rt_status status;
    char *detail;
    rt_buffer *buffer; /* the payload, when it did not go straight to `out` */
    rt_bytes found;
    uint64_t size;
    uint64_t arrival; /* of the tensor, or the tombstone, that a receive used up; else 0 */

    rt_op_state state;
    rt_status cancel_reason; /* why it was asked to end, or RT_OK */
    bool forced;             /* cancelled even if a younger receive has matched (rule 8) */
    bool cancel_pending;     /* a CANCEL is out for its exposed memory */
    uint64_t number;         /* a send's header; a receive's place in line */
    rt_rbuf rbuf;
    rt_list queue;
    union {
        rt_entry by_number; /* of a send with a header */
        rt_list of_backlog; /* of one without */
    };
    rt_step_entry by_step; /* of a send */
    rt_topic *topic;
    rt_channel *channel;
    rt_rdesc *rdesc;
    char small_found[48];
} rt_op;

typedef enum rt_rdesc_state {
    RT_RDESC_PREPARING, /* an offer whose memory the payload layer is still exposing */
    RT_RDESC_OFFERED,
    RT_RDESC_RECALLED,  /* an offer whose CANCEL is unanswered */
    RT_RDESC_ANNOUNCED, /* a BUFFER_REQUEST with no buffer yet */
    RT_RDESC_ACCEPTING, /* matched; the payload layer is still exposing its memory */
    RT_RDESC_AWAITED,   /* BUFFER_RESPONSE is out */
    RT_RDESC_MOVING,
    RT_RDESC_ARRIVED,
    RT_RDESC_LOST, /* will never be delivered (rule 12) */
} rt_rdesc_state;

/*
 * A receive descriptor: the receiver's record of one tensor, or of an offer for one. With neither a
 * receive nor a place in the queues it is abandoned: its payload is absorbed and dropped.
 */
struct rt_rdesc {
    rt_rdesc_state state;
    rt_channel *channel;
    rt_op *receive;
    rt_buffer *buffer; /* NULL when the payload goes to the receive's `out` */
    rt_rbuf rbuf;
    uint64_t number;  /* of its header; 0 once that can no longer be referred to */
    uint64_t arrival; /* its place among all tensors, from any peer */
    uint64_t size;
    uint64_t landed; /* bytes of a stream; the payload layer keeps this and the next two */
    uint64_t puts;
    bool started;  /* its target may have been written to */
    uint32_t lead; /* its sender's, when it came (rule 15) */
    uint32_t credits;
    uint32_t answer_cost; /* what its header would have cost, if it answered an ask */
    rt_bytes description;
    rt_list of_channel;
    rt_list channel_queue;
    rt_list topic_queue;
    rt_list protocol_queue;
    rt_entry by_id;
    rt_entry by_number;
    char small_description[48];
};

typedef enum rt_member_state {
    RT_MEMBER_UNLINKED,
    RT_MEMBER_LINKED,
    RT_MEMBER_LEAVING,   /* said GOODBYE, and still delivers what it announced */
    RT_MEMBER_REOPENING, /* said GOODBYE, and what it has not taken waits for its successor */
    RT_MEMBER_LOST,
} rt_member_state;

/* The keys of the headers after `confirmed`. */
typedef struct rt_journal {
    uint64_t confirmed;
    char *bytes;
    size_t start;
    size_t end;
    size_t reserved; /* beyond the end, for the backlog */
    size_t capacity;
} rt_journal;

typedef struct rt_definitions {
    rt_definition **by_id; /* from 1 */
    size_t count;
    rt_table by_hash; /* these two at the sender only */
    size_t hand;
} rt_definitions;

static inline bool rt_key_is_internal(const rt_key *key)
{
    size_t length = sizeof RT_INTERNAL_SCOPE - 1;
    return key->scope.length >= length && memcmp(key->scope.data, RT_INTERNAL_SCOPE, length) == 0;
}

/* A fetch ends with its link, so neither a tensor nor a tombstone in this scope outlives one. */
#define RT_FETCH_SCOPE RT_INTERNAL_SCOPE "fetch"

typedef struct rt_member {
    rt_member_state state;
    bool unreachable;
    bool finished; /* said its last GOODBYE */
    bool guest;
    bool dismissed; /* a guest to which we have said GOODBYE, without closing */
    bool declining; /* one of its tensors was declined since, so no later one may be kept */
    char *loss;
    uint64_t
        losses; /* how often its pending transfers have failed with a link, or for want of one */
    uint64_t eager_limit;
    uint64_t last_abort_told;
    rt_list channels;

    /* Rule 15. The worker sets the first two for each link. */
    uint32_t lead;         /* how many endpoints it has opened beyond the one that we are at */
    bool behind;           /* the reverse, until it claims a tensor */
    uint32_t matched_lead; /* the highest of any tensor of its that a receive has matched */
    bool told_reopening;

    /* As a sender. */
    uint64_t headers_sent;
    uint64_t *last_header;
    rt_journal journal;
    rt_definitions our_definitions;
    uint32_t credits_used; /* cumulative, and wraps */
    uint32_t credits_returned;
    uint32_t kept_by_peer; /* its `credits_taken` as a link begins; the worker sets it */
    size_t held_offers;    /* their cost, as for headers */
    rt_list backlog;       /* of channels */
    bool told_our_backlog; /* it has been told of that backlog */
    rt_list sends;
    rt_table sends_by_number;

    /* As a receiver. */
    uint64_t headers_seen;
    uint64_t headers_reported;
    rt_definitions its_definitions;
    bool heard_its_backlog; /* it says that it holds headers back */
    uint32_t credits_taken; /* between links: the cost of what the last one left here */
    uint32_t credits_released;
    uint32_t credits_reported;
    size_t asks;           /* unanswered */
    rt_list deferred_asks; /* channels, oldest first */
    uint64_t answers_kept; /* the `answer_cost` of its receive descriptors */
    uint64_t pings;
    uint64_t pings_answered;
    size_t cancel_pending;
    size_t matched;
    uint64_t arriving; /* bytes of the receive descriptors that are moving */
    rt_table rdescs_by_id;
    rt_table rdescs_by_number;
} rt_member;

typedef struct rt_protocol rt_protocol;

/* What the state machine asks of the payload layer and the worker. None may call back into it. */
typedef struct rt_protocol_ops {
    /* Copies the message, and the payload of an eager one, for delivery in order. */
    void (*emit)(rt_protocol *, int peer, const rt_message *, const rt_layout *payload);
    void (*ended)(rt_protocol *, rt_op *);
    /* Closing drops a tensor that its sender takes for delivered. */
    void (*discarded)(rt_protocol *, int peer, const rt_key *);
    rt_buffer *(*allocate)(rt_protocol *, uint64_t size);
    void (*release)(rt_protocol *, rt_buffer *);

    /* Fills in its `rbuf`. If it cannot yet, returns false and calls rt_protocol_exposed later. */
    bool (*expose)(rt_protocol *, int peer, rt_rdesc *);
    /* Reads a published payload, and calls rt_protocol_landed unless it was retracted. */
    void (*pull)(rt_protocol *, int peer, rt_rdesc *);

    /* Turns the send's remote buffer from what the receiver can do into what will be done. */
    void (*route)(rt_protocol *, rt_op *);
    /* Pushes the payload behind what was emitted so far, and calls rt_protocol_moved. */
    void (*push)(rt_protocol *, rt_op *);
    /*
     * Ends a publication: RT_OK if it had been read, RT_CANCELLED if it never will be. Unless
     * forced, one that is being read stays, and the answer is RT_PENDING.
     */
    rt_status (*retract)(rt_protocol *, rt_op *, bool force);
} rt_protocol_ops;

typedef struct rt_size_hint {
    uint64_t hash;
    uint64_t size;
} rt_size_hint;

struct rt_protocol {
    const rt_protocol_ops *ops;
    int size;  /* of the cluster */
    int count; /* of members: the cluster's, and then the guests */
    int rank;
    uint32_t credits;        /* RT_CREDITS, except in tests */
    size_t most_definitions; /* RT_DEFINITIONS, except in tests */
    size_t most_asks;        /* RT_ASKS, except in tests */
    bool closing;
    bool listening;     /* so more guests may come */
    int guests_linked;  /* and not leaving */
    int absent;         /* other members of the cluster that are lost or leaving */
    int backlogs_heard; /* members with `heard_its_backlog` */
    rt_member **members;
    uint64_t last_ticket;
    uint64_t last_id;
    uint64_t last_arrival;
    uint64_t last_abort;
    rt_table topics; /* those that are not in the cache */
    rt_list all_topics;
    rt_list unexpected; /* every queued receive descriptor */
    rt_step_index topics_by_step;
    rt_step_index sends_by_step;
    rt_table aborts;
    rt_list aborts_by_age;
    rt_size_hint *hints;
    rt_list spare_rdescs;
    size_t room_for_spares;
    rt_topic *cache[RT_CACHED_TOPICS]; /* by the hash of the scope and key */
    size_t last_retired;               /* the place there whose topic last became idle */
    /* Marks of the latest eager tensors that went without a definition. */
    uint16_t undefined[RT_UNDEFINED_SETS][2];
    /* Marks of small tensors' keys that a peer has asked for, the latest first. */
    uint16_t claimed[RT_CLAIMED_SETS][RT_CLAIMED_WAYS];
};

/* A member never moves. */
static inline rt_member *rt_member_at(const rt_protocol *protocol, int peer)
{
    return protocol->members[peer];
}

/* Whether the peer's link is to end as soon as it is not busy. */
static inline bool rt_protocol_is_parting(const rt_protocol *protocol, int peer)
{
    const rt_member *member = rt_member_at(protocol, peer);
    return protocol->closing || member->finished || member->dismissed;
}

bool rt_protocol_init(rt_protocol *protocol, const rt_protocol_ops *ops, int size, int rank);
/* Past the cluster's size, it adds a guest. Its index, or -1 without memory. */
int rt_protocol_add_member(rt_protocol *protocol);
/* After rt_protocol_close, and rt_protocol_lose for every member. */
void rt_protocol_free(rt_protocol *protocol);

/* Of a key's scope and text. */
uint64_t rt_text_hash(const rt_key *key);

/* ---- From callers ---- */

void rt_protocol_send(rt_protocol *protocol, rt_op *send);
void rt_protocol_receive(rt_protocol *protocol, rt_op *receive);
/* Asks an operation to end with `cancel_reason`. Returns as rt_cancel does. */
rt_status rt_protocol_cancel(rt_protocol *protocol, rt_op *op, rt_status cancel_reason);
/* False without memory. */
bool rt_protocol_abort(rt_protocol *protocol, rt_bytes scope, uint64_t step, rt_bytes reason);
/* Why the step of this key was aborted, or NULL. */
const char *rt_protocol_abort_reason(rt_protocol *protocol, const rt_key *key);
void rt_protocol_close(rt_protocol *protocol);
/* Says GOODBYE to one guest. What has arrived from it stays queued. */
void rt_protocol_dismiss(rt_protocol *protocol, int peer);
/* For a guest that is lost: whether nothing of its is left to receive. */
bool rt_protocol_vacate(rt_protocol *protocol, int peer);
/* Whether a send could go in one message now. */
bool rt_protocol_fits_eager(const rt_protocol *protocol, const rt_op *send);
/* Frees the results that the worker has not taken. */
void rt_protocol_clear(rt_protocol *protocol, rt_op *op);

/*
 * Queues again what an ended receive used up (rule 14): the tensor in `buffer`, which it takes, or
 * without one the tombstone. Returns an id for rt_protocol_reclaim, or 0 if nothing was done.
 */
uint64_t rt_protocol_restore(rt_protocol *protocol, const rt_op *receive, rt_buffer *buffer);
/* Undoes that. False if another receive has taken it, or it has been dropped. */
bool rt_protocol_reclaim(rt_protocol *protocol, int peer, uint64_t id);
/* Whether a receive of this key could still be served. */
bool rt_protocol_can_receive(rt_protocol *protocol, const rt_key *key);
/* Moves over what a closed protocol has kept (rule 15). False without memory. */
bool rt_protocol_inherit(rt_protocol *protocol, rt_protocol *predecessor);

/* For a cancelled send that is published, or whose stream the payload layer has stopped (rule 10).
 */
void rt_protocol_withdraw(rt_protocol *protocol, rt_op *send);
/* Asks the peer for an answer, which changes nothing (rule 5). */
void rt_protocol_ping(rt_protocol *protocol, int peer);

/* ---- From links ---- */

/*
 * Before a link to a new process: counts from 0 again. What its predecessor left stays queued,
 * except in the library's own scopes, or with `drop_all`.
 */
void rt_protocol_forget(rt_protocol *protocol, int peer, bool drop_all);
/* `seen` is how many of our headers the peer has had. False if it cannot be, or without memory. */
bool rt_protocol_link(rt_protocol *protocol, int peer, uint64_t eager_limit, uint64_t seen);
/*
 * Decodes the peer's next message. Returns NULL, or what is wrong. The message points into `bytes`.
 * If the peer could change those after they were checked, give `spare`: all but the payload is then
 * copied there first.
 */
const char *rt_protocol_decode(const rt_protocol *protocol, int peer, rt_bytes bytes, char *spare,
                               size_t capacity, rt_message *message);
/* Returns NULL, or the peer's protocol error, after which the link must be dropped. */
const char *rt_protocol_handle(rt_protocol *protocol, int peer, const rt_message *message);
/* How a peer's link ended, if it was by a GOODBYE. */
const char *rt_member_parting(const rt_member *member);
/* The link must be fenced. After RT_UNREACHABLE or RT_UNAVAILABLE, later transfers wait again. */
void rt_protocol_lose(rt_protocol *protocol, int peer, rt_status status, const char *reason);
void rt_protocol_heartbeat(rt_protocol *protocol, int peer);
/* Whether a payload is still owed to the peer or expected by a receive. */
bool rt_protocol_busy(const rt_protocol *protocol, int peer);
/* Says the last GOODBYE. */
void rt_protocol_finish(rt_protocol *protocol, int peer);

/* Finds a receive descriptor by the tag in these bits. */
rt_rdesc *rt_protocol_rdesc(rt_protocol *protocol, int peer, uint32_t tag);
/* Where a receive descriptor's payload goes. False when it is to be dropped. */
bool rt_rdesc_target(const rt_rdesc *rdesc, rt_layout *target);
void rt_protocol_exposed(rt_protocol *protocol, rt_rdesc *rdesc);
void rt_protocol_landed(rt_protocol *protocol, rt_rdesc *rdesc);
void rt_protocol_moved(rt_protocol *protocol, rt_op *send);
/* For the payload layer's own messages, which pace a payload. */
void rt_protocol_tell(rt_protocol *protocol, int peer, rt_message *message);
/* The send whose header has this number, or NULL. */
rt_op *rt_protocol_sending(rt_protocol *protocol, int peer, uint64_t number);

/* Visits the tensors that wait for a receive: the oldest, and at most `limit` of them. */
void rt_protocol_unexpected(rt_protocol *protocol, size_t limit,
                            void (*visit)(void *context, int peer, const rt_key *key),
                            void *context);

#endif
