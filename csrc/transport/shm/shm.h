/* Two processes on one host: a ring each way, and reads of the sender's memory. */
#ifndef RT_TRANSPORT_SHM_H
#define RT_TRANSPORT_SHM_H

#include <sys/types.h>

#include "transport/link.h"

enum {
    RT_SHM_LINE = 64,
    RT_SHM_RING = 512 << 10,
    RT_SHM_CLAIMS = 4096,
    RT_SHM_WINDOWS = 64,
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
    _Alignas(4096) _Atomic uint64_t claims[RT_SHM_CLAIMS];
    _Alignas(4096) char ring[RT_SHM_RING];
} rt_segment;

typedef struct rt_window {
    const char *data;
    uint64_t index;
} rt_window;

typedef struct rt_shm {
    rt_link link;
    int bell;    /* written to wake the peer */
    int segment; /* ours, until the peer has it */
    rt_segment *out;
    rt_segment *in;

    uint64_t written;
    uint64_t writable_until;
    uint64_t announced; /* `written` at the last flush */
    uint64_t read;
    uint64_t reported; /* `read` as the peer knows it */
    double called_at;  /* when we last woke the peer */
    bool armed;
    bool hung_up;

    /* Reading the peer's memory. */
    pid_t pid;
    int refusal;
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

static inline rt_shm *rt_shm_of(rt_link *link)
{
    return RT_OWNER(link, rt_shm, link);
}

/* ring.c */
bool rt_shm_send(rt_link *link, rt_frame_kind kind, const rt_bytes *pieces, int count,
                 size_t length);
bool rt_shm_push(rt_link *link, rt_move *move);
bool rt_shm_flush(rt_link *link);
rt_event_kind rt_shm_poll(rt_link *link, rt_event *event);
bool rt_shm_has_event(rt_link *link);
bool rt_shm_peer_is_waking(rt_link *link, double since);
bool rt_shm_arm(rt_link *link, bool wants_room);

/* pull.c */
extern const rt_pull_table rt_shm_pull_table;
/* 0, or the errno with which the kernel refuses to let us read the peer. */
int rt_shm_try_reading(rt_shm *shm);
void rt_shm_unmap_windows(rt_shm *shm);

#endif
