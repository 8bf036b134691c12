/* What the files of the verbs transport share: devices, interfaces and queue pairs. */
#ifndef RT_TRANSPORT_VERBS_H
#define RT_TRANSPORT_VERBS_H

#include "base/table.h"
#include "rdma_transport_verbs.h"
#include "transport/card.h"
#include "transport/verbs/library.h"

enum {
    /* Room for the largest eager tensor with an ordinary key and shape. */
    RT_VERBS_SLOT = RT_SMALL_SIZE + 512,
    RT_VERBS_MIN_DEPTH = 8,
    RT_VERBS_BATCH = 16,
    RT_VERBS_INLINE = 224,
    RT_VERBS_ALARMS = 256,
    /* Kept back, of the send queue and of the peer's credit, so that credit can always go. */
    RT_VERBS_RESERVE = 2,
    /* What each end has before the other starts: enough for the probe, and for no frame. */
    RT_VERBS_FIRST_CREDIT = 1 + RT_VERBS_RESERVE,
    /* Set in the id of a receive, which is a slot's address. A failed completion has no opcode. */
    RT_VERBS_RECEIVE = 1,
};

/* Opened once and kept, since registrations outlive lanes and endpoints. */
typedef struct rt_device {
    rt_domain domain;
    struct rt_device *next;
    char name[64];
    struct ibv_context *context;
    struct ibv_pd *protection;
    struct ibv_device_attr limits;
    uint64_t worth_registering;
    /* Its latest asynchronous events. Whichever worker reads one, the others find it here. */
    atomic_uint_fast64_t alarms_begun;
    _Atomic uint64_t alarms[RT_VERBS_ALARMS];
} rt_device;

/* One end of a lane, as it goes to the peer. */
typedef struct rt_verbs_address {
    uint8_t gid[16];
    uint32_t queue_pair;
    uint32_t psn;
    uint16_t lid;
    uint16_t mtu;
    uint16_t ethernet;
    uint16_t global; /* the port demands a global route header */
} rt_verbs_address;

/* A registered buffer for one frame, which serves any lane of its interface, in either direction.
 */
typedef struct rt_slot {
    rt_list node;
    char *data;
    uint32_t lkey;
    uint64_t number;     /* in order of posting as a receive */
    rt_event_kind event; /* these two once it has been received into */
    rt_frame frame;
} rt_slot;

typedef struct rt_qp rt_qp;

/* The completion queue, the shared receive queue and the slots of a worker's lanes on a device. */
typedef struct rt_verbs_interface {
    rt_interface base;
    rt_device *device;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_srq *srq; /* NULL where the device has none */
    uint32_t srq_capacity;
    uint32_t promised;    /* entries of the work queues that complete on `cq` */
    int alarm_descriptor; /* a duplicate of the device's */
    uint64_t alarms_seen;
    bool armed;
    bool broken;

    int references;     /* its lanes, fenced or not */
    rt_list lanes;      /* those not fenced */
    rt_table by_number; /* the same, by queue pair */
    rt_list ready;      /* those that may have an event */
    rt_slot *lent;      /* to the last event */
    rt_qp *lent_by;     /* NULL once fenced */

    struct rt_block *blocks;
    rt_list spare;
    uint32_t slot_count;
    uint32_t spare_count;
    uint32_t sending_count;
    uint32_t shares; /* the sum of the lanes' */

    /* Slots of the shared receive queue. */
    rt_list posted;
    uint32_t srq_count;
    uint64_t posts;
    uint64_t posts_at_fence;
    uint64_t next_sweep;
} rt_verbs_interface;

/* What an entry of the send queue holds until its completion. */
typedef struct rt_posted {
    rt_slot *slot;
    void *context;
    uint32_t put_length; /* 0 in a send */
} rt_posted;

typedef enum rt_qp_state {
    RT_QP_OPEN,
    RT_QP_ADDRESS_GIVEN,
    RT_QP_READY_TO_SEND,
    RT_QP_PROBING,
    RT_QP_STARTED,
    RT_QP_ENDED, /* it has given RT_EVENT_FAILED */
    RT_QP_FENCED,
} rt_qp_state;

/* A lane: one reliable-connected queue pair. Its counters run for its whole life. */
struct rt_qp {
    rt_lane lane;
    rt_verbs_interface *interface;
    rt_list of_interface;
    rt_list ready;
    rt_entry by_number;
    struct ibv_qp *handle;
    rt_verbs_options options;
    rt_verbs_address address;
    rt_qp_state state;
    bool failed;
    const char *alarm; /* the first asynchronous event that says that it is in error */
    bool flushed;      /* in error, and will take no more shared receives */
    uint32_t path_mtu;

    /* Sending. */
    rt_posted *posts;
    uint32_t depth;
    uint32_t max_inline;
    uint64_t posted;
    uint64_t last_signalled;
    uint64_t last_with_slot;
    uint64_t acknowledged; /* by the card */
    uint64_t completed;    /* of those, the ones that have been dealt with */
    uint64_t put_window;
    uint64_t put_bytes;
    uint32_t slots_held;
    uint32_t spent; /* of the peer's receives */
    uint32_t credit;
    bool refused;
    bool has_room;

    /* Receiving. */
    uint32_t share;  /* the receives that it adds to the interface */
    uint32_t window; /* the receives that the peer may have in use */
    uint32_t consumed;
    uint32_t released;
    uint32_t granted;
    uint64_t last_taken; /* the number of the slot of its latest receive */
    rt_list receives;    /* posted, where there is no shared queue */
    rt_list arrived;

    /* Counted as posted, and waiting to share one doorbell. */
    int chained;
    struct ibv_send_wr chain[RT_VERBS_BATCH];
    struct ibv_sge chain_spans[RT_VERBS_BATCH];
    char chain_inline[RT_VERBS_BATCH][RT_VERBS_INLINE];
};

static inline rt_qp *rt_qp_of(rt_lane *lane)
{
    return RT_OWNER(lane, rt_qp, lane);
}

/* device.c */
rt_device *rt_device_open(const char *name, rt_error *error);
/* Fills in everything but the queue pair's own numbers, and notes the GID in the route. */
rt_status rt_device_address(rt_device *device, rt_verbs_options *options, rt_verbs_address *address,
                            struct ibv_port_attr *port, rt_error *error);
/* Asks the device, whose event may come after the failures. False if it does not answer. */
bool rt_device_port_is_down(const rt_device *device, int port);
rt_status rt_device_refused(const rt_device *device, int code, const char *what, rt_error *error);

/* alarms.c: reads the device's asynchronous events, and fails the lanes that they condemn. */
void rt_alarms_read(rt_verbs_interface *interface);
/* The same for those that another worker has read, which takes no system call. */
void rt_alarms_catch_up(rt_verbs_interface *interface);

/* interface.c. Joining sizes the lane's queues. It must leave if `interface` was set. */
rt_status rt_qp_join(rt_qp *qp, rt_poller *poller, rt_device *device, rt_error *error);
void rt_qp_leave(rt_qp *qp);

/* slots.c */
/* Registers what the lanes' shares now call for, and posts this one's receives. */
rt_status rt_slots_provide(rt_qp *qp, rt_error *error);
/* For sending. Never NULL for a lane that holds none. */
rt_slot *rt_slot_take(rt_qp *qp);
void rt_slot_return(rt_qp *qp, rt_slot *slot);
/* Posts a used receive again. `qp` is NULL if its lane has gone. */
void rt_slot_repost(rt_verbs_interface *interface, rt_qp *qp, rt_slot *slot);
/* Takes back all that a stopped queue pair holds. */
void rt_slots_reclaim(rt_qp *qp);
/* While the completion queue is empty: posts again the receives that vanished with a lane. */
void rt_slots_sweep(rt_verbs_interface *interface);
void rt_slots_free(rt_verbs_interface *interface);

/* send.c */
bool rt_qp_send(rt_lane *, rt_frame_kind, const rt_bytes *pieces, int count, size_t length);
bool rt_qp_stream(rt_lane *, rt_stream *);
bool rt_qp_put(rt_lane *, const rt_put *);
bool rt_qp_flush(rt_lane *);
void rt_qp_probe(rt_qp *qp);
/* Sends bare credit if it is due. */
void rt_qp_grant(rt_qp *qp);

/* events.c */
extern const rt_source_ops rt_verbs_source_ops;
/* Has the next poll look at the lane, if it has started. */
void rt_qp_make_ready(rt_qp *qp);
/* Records the first cause, or that the port is down if it is, and returns false. */
bool rt_qp_fail(rt_qp *qp, const char *what, const char *cause);
void rt_verbs_fail_all(rt_verbs_interface *interface, const char *what, const char *cause);
/* Hands every completion that is in the queue now to its lane. */
void rt_verbs_drain(rt_verbs_interface *interface);

#endif
