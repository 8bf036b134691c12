/*
 * A transport in memory, as unruly as the interface allows. Nothing moves but in mock_step, whose
 * choices follow from the seed.
 *
 * Frames keep their order. A put is written in parts, and overtakes or trails frames and other
 * puts. It may be written again before its RT_EVENT_LANDED. A caller that breaks the interface
 * aborts.
 */
#ifndef TESTS_TRANSPORT_MOCK_H
#define TESTS_TRANSPORT_MOCK_H

#include "transport/poller.h"

enum {
    MOCK_CARDS = 3
};

typedef struct mock_options {
    uint64_t seed;
    rt_capabilities
        can;       /* with `puts`, the mock fills in `domain`; with `batches`, it awaits flush */
    size_t window; /* bytes of frames that the peer has not polled; one frame always fits */
    unsigned put_slots;  /* puts that are not done */
    unsigned claims;     /* payloads that a lane can publish at once */
    unsigned duplicates; /* the chance of each new write, in percent */
    bool splits_chunks;  /* as tcp does, with `inside_chunk`, `following` and `sink` */
    int cards;           /* if not 0, lanes are on a device, and can be bonded */
    bool ends_alone;     /* the peer does not see a fence, and what was on its way still arrives */
} mock_options;

/* A network's first card is its first member, so either serves as a lane's `route`. */
typedef struct mock_network mock_network;
typedef struct mock_route mock_route;

extern const rt_transport mock_transport;
/* If not 0, the errno with which every registration fails. */
extern int mock_register_error;

mock_network *mock_open(const mock_options *options);
/* After its lanes are freed. It aborts if there was a violation that has not been taken. */
void mock_close(mock_network *network);
/* A route by another card, which has a domain and a cable of its own. */
mock_route *mock_card(mock_network *network, int index);
rt_domain *mock_domain(int card);
/* Nothing moves on that card's cable meanwhile, and nothing is lost. */
void mock_stall(mock_route *card, bool stalled);
/* It then takes about so many times as many steps to move anything. */
void mock_throttle(mock_route *card, unsigned factor);
unsigned mock_puts_under_way(mock_route *card);
/* Two lanes that are connected, and not started. */
void mock_connect(const void *route, rt_poller *const pollers[2], rt_lane *lanes[2]);

/* Moves one thing on, and activates the source that gets an event. False if nothing is under way.
 */
bool mock_step(mock_network *network);
/* Drops what is under way in both directions. Each end gets RT_EVENT_FAILED at some later step. */
void mock_fail(rt_lane *lane, const char *why);
/* The same for one end, of which the other hears nothing. */
void mock_fail_end(rt_lane *lane, const char *why);
/* After `skipped` more steps of connecting, `count` fail. */
void mock_refuse_steps(mock_network *network, unsigned skipped, unsigned count);
void mock_fail_all(mock_network *network, const char *why);
void mock_report_port_down(rt_lane *lane);
/* Why a put was refused as a card would, failing its lane: a key, a bound or a deregistration. */
const char *mock_take_violation(mock_network *network);

#endif
