/*
 * A transport in memory, as unruly as the interface allows. Nothing moves but in mock_step, whose
 * choices follow from the seed.
 *
 * Frames keep their order. A put is written in parts, and overtakes or trails frames and other
 * puts. It may be written again before its first RT_EVENT_LANDED, and that event may be repeated.
 * Its one RT_EVENT_PUT_DONE comes after all of those. A caller that breaks the interface aborts.
 */
#ifndef TESTS_TRANSPORT_MOCK_H
#define TESTS_TRANSPORT_MOCK_H

#include "transport/poller.h"

typedef struct mock_options {
    uint64_t seed;
    rt_capabilities
        can;       /* with `puts`, the mock fills in `domain`; with `batches`, it awaits flush */
    size_t window; /* bytes of frames that the peer has not polled; one frame always fits */
    unsigned put_slots;  /* puts that are not done */
    unsigned claims;     /* payloads that a lane can publish at once */
    unsigned duplicates; /* the chance of each repetition, in percent */
    bool splits_chunks;  /* as tcp does, with `inside_chunk`, `following` and `sink` */
} mock_options;

/* The `route` of its lanes, which need no socket. */
typedef struct mock_network mock_network;

extern const rt_transport mock_transport;
/* If not 0, the errno with which every registration fails. */
extern int mock_register_error;

mock_network *mock_open(const mock_options *options);
/* After its lanes are freed. It aborts if there was a violation that has not been taken. */
void mock_close(mock_network *network);
/* Two lanes that are connected, and not started. */
void mock_connect(mock_network *network, rt_poller *const pollers[2], rt_lane *lanes[2]);

/* Moves one thing on, and activates the source that gets an event. False if nothing is under way.
 */
bool mock_step(mock_network *network);
/* Drops what is under way in both directions. Each end gets RT_EVENT_FAILED at some later step. */
void mock_fail(rt_lane *lane, const char *why);
/* Why a put was refused as a card would, failing its lane: a key, a bound or a deregistration. */
const char *mock_take_violation(mock_network *network);

#endif
