/*
 * What the files of the ofi transport share. It keeps to the rules of AWS EFA: nothing is ordered,
 * remote data has 32 bits, sends are small, and nothing guards a completion queue.
 */
#ifndef RT_TRANSPORT_OFI_H
#define RT_TRANSPORT_OFI_H

#include "rdma_transport_ofi.h"
#include "transport/card.h"
#include "transport/ofi/library.h"

enum {
    /* A lane's posted receives, and also its sends and puts under way. */
    RT_OFI_DEPTH = 32,
    /* Kept back, of those operations and of the peer's credit, so that credit can always go. */
    RT_OFI_RESERVE = 2,
    /* What each end has before the other starts: enough for the probe, and for no frame. */
    RT_OFI_FIRST_CREDIT = 1 + RT_OFI_RESERVE,
    /* Room for the largest eager tensor with an ordinary key and shape, within EFA's MTU. */
    RT_OFI_SLOT = RT_SMALL_SIZE + 512,
    /* Where payloads are streamed, and the provider can send that much. */
    RT_OFI_STREAMING_SLOT = 32 << 10,
    RT_OFI_BATCH = 16,
    RT_OFI_NAME = 64,
    RT_OFI_RETIRED = 1024,
};

/* Opened once and kept, since registrations outlive lanes and endpoints. */
typedef struct rt_ofi_domain {
    rt_domain base;
    struct rt_ofi_domain *next;
    rt_ofi_device device;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *handle;
    uint64_t mr_flags;
    bool splits_puts; /* into a write of the bytes, and an empty one with the immediate */
    uint64_t worth_registering;
    /* Hashes of the latest addresses to which a frozen peer may yet write. */
    atomic_uint retired_count;
    _Atomic uint64_t retired[RT_OFI_RETIRED];
} rt_ofi_domain;

/* One end of a lane, as it goes to the peer. */
typedef struct rt_ofi_address {
    uint64_t token; /* random; datagrams for this lane begin with it */
    uint32_t protocol;
    uint32_t format;
    uint32_t slot; /* the longest datagram that it takes */
    uint32_t puts;
    char name[RT_OFI_NAME]; /* the endpoint's, padded with zeros */
} rt_ofi_address;

/* The start of a datagram. Whole frames follow, or nothing if it only brings credit. */
typedef struct rt_ofi_header {
    uint64_t token;
    uint32_t sequence; /* among the datagrams with frames */
    uint32_t credit;   /* how many datagrams and puts the receiver may have sent in all */
} rt_ofi_header;

/* A receive, a send or a put, with a registered buffer of its own. */
typedef struct rt_ofi_op {
    struct fi_context2 context;    /* the provider's, until the completion */
    struct fi_context2 first_half; /* the same, for the bytes of a put that is split */
    bool first_half_due;
    rt_list node;
    char *slot;
    uint32_t length; /* of the datagram in the slot */
    rt_put put;      /* its length is 0 in the others */
    void *descriptor;
} rt_ofi_op;

typedef enum rt_ofi_state {
    RT_OFI_OPEN,
    RT_OFI_ADDRESS_GIVEN,
    RT_OFI_PROBING,
    RT_OFI_STARTED,
    RT_OFI_ENDED, /* it has given RT_EVENT_FAILED */
    RT_OFI_FENCED,
} rt_ofi_state;

/*
 * A lane has an endpoint of its own, since only closing one stops a peer's writes. Its completion
 * queue is its own too, since a put's immediate has no bits to spare for naming the lane.
 */
typedef struct rt_ofi_lane {
    rt_lane lane;
    rt_source source;
    rt_ofi_domain *domain;
    rt_ofi_state state;
    bool calling;
    bool failed;       /* nothing more is posted */
    unsigned draining; /* after that: the empty polls in a row that show that all has been read */

    struct fid_ep *endpoint;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_mr *slots_mr;
    char *slots;
    int wait_descriptor; /* the provider's, or -1 */
    int timer;
    double last_busy; /* the first arming after the latest completion */
    rt_ofi_address mine;
    rt_ofi_address theirs;
    fi_addr_t peer;

    /* Sending. The counters run for the lane's whole life. */
    rt_ofi_op sends[RT_OFI_DEPTH];
    rt_list idle;
    uint32_t idle_count;
    rt_ofi_op *filling; /* takes frames until it is full, or flushed */
    rt_list queued;     /* the provider has not taken these yet */
    uint32_t sequence;
    uint32_t datagrams_under_way;
    uint32_t spent;
    uint32_t credit;
    uint64_t put_window;
    uint64_t put_bytes;
    bool refused;
    bool has_room;

    /* Receiving. */
    rt_ofi_op receives[RT_OFI_DEPTH];
    rt_list unposted;
    rt_ofi_op *arrived[RT_OFI_DEPTH]; /* by sequence number */
    uint32_t expected;
    uint32_t read_offset; /* in the expected datagram, past its header */
    uint32_t consumed;
    uint32_t released;
    uint32_t granted;
    struct fi_cq_data_entry batch[RT_OFI_BATCH];
    int batch_count;
    int batch_next;
} rt_ofi_lane;

static inline rt_ofi_lane *rt_ofi_of(rt_lane *lane)
{
    return RT_OWNER(lane, rt_ofi_lane, lane);
}

/* providers.c */
/* A copy, for rt_fi.freeinfo. `hides_pages` is as in rt_ofi_protect_forks. */
struct fi_info *rt_ofi_find(rt_ofi_device *device, bool *hides_pages, rt_error *error);
/* Whether this is the core provider in a name such as "verbs;ofi_rxm". */
bool rt_ofi_provider_is(const char *name, const char *core);

/* domain.c */
rt_ofi_domain *rt_ofi_domain_open(const rt_ofi_device *route, rt_error *error);
/* Returns 0 or a negative code of libfabric's. */
int rt_ofi_register(rt_ofi_domain *, rt_buffer, uint64_t access, struct fid_mr **mr);
rt_status rt_ofi_refused(const rt_ofi_domain *, int code, const char *what, rt_error *error);

/* endpoint.c. Closing takes what opening has made so far, also after a failure. */
rt_status rt_ofi_endpoint_open(rt_ofi_lane *self, rt_error *error);
/* Afterwards the provider touches no memory for this lane. */
void rt_ofi_endpoint_stop(rt_ofi_lane *self);
void rt_ofi_endpoint_close(rt_ofi_lane *self);

/* send.c */
bool rt_ofi_send(rt_lane *, rt_frame_kind, const rt_bytes *pieces, int count, size_t length);
bool rt_ofi_stream(rt_lane *, rt_stream *);
bool rt_ofi_put(rt_lane *, const rt_put *);
bool rt_ofi_flush(rt_lane *);
void rt_ofi_probe(rt_ofi_lane *self);
/* Posts the receives that are free and what is queued, and sends bare credit if it is due. */
void rt_ofi_post(rt_ofi_lane *self);
void rt_ofi_on_sent(rt_ofi_lane *self, rt_ofi_op *op);

/* events.c */
rt_event_kind rt_ofi_next_event(rt_ofi_lane *self, rt_event *event);
/* Whether that has something to do without a new completion, or the queue has one now. */
bool rt_ofi_has_work(rt_ofi_lane *self);
/* Records the first cause. What has arrived is still read. */
void rt_ofi_fail(rt_ofi_lane *self, const char *what, const char *cause);
/* Fails the lane if its peer has hung up. */
void rt_ofi_check_socket(rt_ofi_lane *self);

/* source.c */
extern const rt_source_ops rt_ofi_source_ops;

#endif
