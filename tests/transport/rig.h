/* The two ends of a lane, each with a loop like a worker's that records its events. */
#ifndef TESTS_TRANSPORT_RIG_H
#define TESTS_TRANSPORT_RIG_H

#include "rdma_transport_ofi.h"
#include "support/lanes.h"
#include "transport/mock.h"

enum {
    TAGS = 1024,
    PAYLOAD = 3 << 20,
    REGISTERED = 512 << 10,
};

typedef struct end {
    rt_poller poller;
    rt_lane *lane;
    bool paused; /* nothing polls it */

    /* Frames, which are checked against `frame_length` and `pattern` as they come. */
    unsigned sent, received;
    size_t (*frame_length)(unsigned number);
    unsigned rooms;
    bool holds_back; /* the last flush returned false */
    bool failed;

    /* Streams with tags 0 and 1. */
    char *payload[2];
    uint64_t streamed[2];
    bool uses_sink;

    /* Puts, by immediate. A put's context is its entry in `done`. */
    unsigned landed[TAGS], done[TAGS];
    void (*on_landed)(uint32_t immediate);
} end;

extern end a, b;
/* NULL on a real transport. */
extern mock_network *network;
extern const rt_transport *transport;
extern const void *route;
/* Whether idle ends arm their sources and sleep, so that a missed wake-up fails the case. */
extern bool sleeping;
/* Of a case's puts or gets. They are released after it. */
extern rt_region *source, *target;

/* Never 0. */
static inline char pattern(uint64_t stream, uint64_t offset)
{
    return (char)(1 + (stream * 101 + offset + offset / 251) % 255);
}

void fill(char *data, uint64_t stream, uint64_t length);
bool matches(const char *data, uint64_t stream, uint64_t from, uint64_t length);

/* From a provider, a device and a host. */
rt_ofi_device ofi_route(char **words);

/* Gives `a` and `b` pollers and lanes, which are not connected. */
void open_ends(void);
void start_ends(void);
void close_ends(void);
void drop_lane(end *self);

/* One turn for each active source. False if nothing but RT_EVENT_ROOM came. */
bool progress(end *self);
/* Makes progress at both ends, and fails if none has been possible for long. */
void await_event(const char *what);
#define AWAIT(condition)                                                                           \
    while (!(condition))                                                                           \
    await_event(#condition)
/* Gives what must not happen the time to. */
void linger(void);

void flush(end *self);
/* After a refusal. */
void await_room(end *self);
/* The next frame of `frame_length`, in several pieces. False if it is refused. */
bool try_frame(end *self);
void send_frames(end *self, unsigned count);

#endif
