/* Two processes on one host: a ring each way, and reads of the sender's memory. */
#ifndef RT_TRANSPORT_SHM_H
#define RT_TRANSPORT_SHM_H

#include <sys/types.h>

#include "transport/lane.h"

enum {
    RT_SHM_LINE = 64,
    RT_SHM_RING = 512 << 10,
    RT_SHM_CLAIMS = 4096,
    RT_SHM_WINDOWS = 64,
    RT_SHM_TOKEN = 16,
};

/* The values of a flag that says who sleeps. */
enum {
    RT_SHM_AWAKE,
    RT_SHM_ASLEEP,
    RT_SHM_CALLED,
};

/* What one side sends through. Both sides map it. */
typedef struct rt_segment {
    _Alignas(128) _Atomic uint64_t consumed;
    _Alignas(128) _Atomic uint32_t reader_asleep;
    _Alignas(128) _Atomic uint32_t writer_asleep;
    _Alignas(128) uint64_t cookie;
    _Atomic uint32_t cpu; /* on which its owner last woke the other side, plus 1 */
    _Alignas(4096) _Atomic uint64_t claims[RT_SHM_CLAIMS];
    _Alignas(4096) char ring[RT_SHM_RING];
} rt_segment;

typedef struct rt_window {
    const char *data;
    uint64_t index;
} rt_window;

/* Evenly spaced runs of a published payload. One with pieces is published as a table of these. */
typedef struct rt_extent {
    uint64_t offset; /* in the payload */
    uint64_t address;
    uint64_t heap_offset; /* of the same byte, or RT_NOT_IN_HEAP */
    uint32_t run;
    uint32_t count;
    int64_t stride;
} rt_extent;

#define RT_NOT_IN_HEAP UINT64_MAX

/* A published buffer's `rkey` holds its claim, and above that the length of its table, or 0. */
static inline uint32_t rt_shm_claim_of(const rt_rbuf *rbuf)
{
    return (uint32_t)rbuf->rkey;
}

static inline uint64_t rt_shm_table_length(const rt_rbuf *rbuf)
{
    return rbuf->rkey >> 32;
}

typedef struct rt_shm {
    rt_lane lane;
    rt_source source;
    int doorbell; /* written to wake the peer: the lane's socket, unless it leads to itself */
    rt_segment *out;
    rt_segment *in;

    uint64_t written;
    uint64_t writable_until;
    uint64_t refused_at; /* `writable_until` at the first refusal since RT_EVENT_ROOM, or 0 */
    uint64_t announced;  /* `written` at the last flush */
    uint64_t read;
    uint64_t reported; /* `read` as the peer knows it */
    double called_at;  /* when we last woke the peer */
    bool armed;
    bool hung_up;

    /* Connecting. */
    bool calling;
    int steps;
    int segment; /* ours, until the peer has it */
    char token[RT_SHM_TOKEN];

    /* Reading the peer's memory. */
    pid_t pid;
    uint64_t cookie;
    uint64_t peer_cookie;
    uint64_t peer_cookie_address;
    int peer_heap;
    uint64_t peer_heap_size;
    rt_window windows[RT_SHM_WINDOWS];
    unsigned claims_made;
    unsigned free_claim_count;
    uint16_t free_claims[RT_SHM_CLAIMS];
} rt_shm;

static inline rt_shm *rt_shm_of(rt_lane *lane)
{
    return RT_OWNER(lane, rt_shm, lane);
}

/* connect.c */
rt_lane *rt_shm_open(rt_poller *, const rt_lane_options *, rt_error *);
rt_lane *rt_shm_open_self(rt_poller *, const rt_lane_options *, rt_error *);
rt_status rt_shm_connect(rt_lane *, rt_bytes theirs, rt_address *mine, rt_error *);

/* ring.c */
extern const rt_source_ops rt_shm_source_ops;
bool rt_shm_send(rt_lane *, rt_frame_kind, const rt_bytes *pieces, int count, size_t length);
bool rt_shm_stream(rt_lane *, rt_stream *);
bool rt_shm_flush(rt_lane *);

/* publish.c */
bool rt_shm_publish(rt_lane *, uint64_t number, const rt_layout *, const rt_region *, rt_rbuf *);
rt_status rt_shm_retract(rt_lane *, uint64_t number, const rt_rbuf *, bool force);
bool rt_shm_advance(rt_lane *, uint64_t number, const rt_rbuf *, rt_claim from, rt_claim to);

/* get.c */
int rt_shm_get(rt_lane *, const rt_get *);
bool rt_shm_map(rt_lane *, uint64_t offset, rt_buffer *);
/* 0, or the errno with which the kernel refuses to let us read the peer. */
int rt_shm_try_reading(rt_shm *shm);
void rt_shm_unmap_windows(rt_shm *shm);

#endif
