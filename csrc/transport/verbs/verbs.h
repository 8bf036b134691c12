/* A reliable-connected queue pair to one peer. */
#ifndef RT_TRANSPORT_VERBS_H
#define RT_TRANSPORT_VERBS_H

#include "transport/link.h"
#include "transport/verbs/library.h"

enum {
    /* Room for the largest eager tensor with an ordinary key and shape. */
    RT_VERBS_SLOT = RT_SMALL_SIZE + 512,
    RT_VERBS_MIN_DEPTH = 8,
    RT_VERBS_BATCH = 16,
};

/* Opened once and kept, since registrations outlive links and endpoints. */
typedef struct rt_device {
    rt_domain domain;
    struct rt_device *next;
    char name[64];
    struct ibv_context *context;
    struct ibv_pd *protection;
    struct ibv_device_attr limits;
} rt_device;

/* What a slot of the send queue holds until its completion. */
typedef struct rt_posted {
    uint32_t written; /* bytes of an RDMA write */
    rt_move *ends;    /* the move whose last write this is */
} rt_posted;

typedef struct rt_qp {
    rt_link link;
    rt_device *device;
    rt_verbs_options options;
    rt_verbs_address address;
    struct ibv_comp_channel *channel;
    struct ibv_cq *completions;
    struct ibv_qp *handle;
    struct ibv_mr *slots_key;
    char *slots; /* `depth` for receiving, then `depth` for sending */
    uint32_t depth;
    uint32_t max_inline;
    uint32_t max_write;
    uint32_t path_mtu;

    /* Sending. Counters run for the life of the link. */
    rt_posted *posts;
    uint64_t posted;
    uint64_t completed;
    uint64_t last_signalled;
    uint64_t in_flight; /* bytes of RDMA writes */
    uint32_t peer_receives;
    uint32_t credits_spent;
    uint32_t credits_returned;
    /* Counted as posted, and waiting to share one doorbell. */
    struct ibv_send_wr chain[RT_VERBS_BATCH];
    struct ibv_sge chain_spans[RT_VERBS_BATCH];
    int chained;

    /* Receiving. */
    uint64_t received;
    uint64_t reposted;
    uint64_t reposts_reported;
    struct ibv_wc batch[RT_VERBS_BATCH];
    int batch_count;
    int batch_next;

    bool armed;
    bool probing;
    bool hung_up;
    bool failed;
} rt_qp;

static inline rt_qp *rt_qp_of(rt_link *link)
{
    return RT_OWNER(link, rt_qp, link);
}

/* memlock.c. Both are UINT64_MAX where no limit applies. */
typedef struct rt_memlock {
    uint64_t limit;
    uint64_t left;
} rt_memlock;

rt_memlock rt_memlock_read(void);

/* device.c */
rt_device *rt_device_open(const char *name, rt_error *error);
/* Fills in everything but the queue pair's own numbers. */
rt_status rt_device_address(rt_device *device, const rt_verbs_options *options,
                            rt_verbs_address *address, uint32_t *max_message, rt_error *error);
/* Empties the queue of asynchronous events. Returns the name of the last one, or NULL. */
const char *rt_device_last_event(rt_device *device);

/* traffic.c */
bool rt_qp_post_receives(rt_qp *qp, uint32_t count);
bool rt_qp_send(rt_link *link, rt_frame_kind kind, const rt_bytes *pieces, int count,
                size_t length);
bool rt_qp_push(rt_link *link, rt_move *move);
bool rt_qp_flush(rt_link *link);
rt_event_kind rt_qp_poll(rt_link *link, rt_event *event);
bool rt_qp_arm(rt_link *link, bool wants_room);
void rt_qp_wake(rt_link *link, int which);

#endif
