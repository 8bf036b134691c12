/* A whole engine with transfers pending, an honest peer, and a peer that says what it is given. */
#ifndef TESTS_FAKE_PEER_H
#define TESTS_FAKE_PEER_H

#include "core/request.h"
#include "input.h"

enum {
    VICTIM,
    BYSTANDER,
    FAKE_PEER,
};

/* fake_transport.c: the fake peer's end of the link, written from docs/protocol.md. */
rt_lane *transport_open(bool shm);
void transport_say(const input *frame);
bool transport_flickers(void);
void transport_hang_up(void);
/* Passes a moment. False once the victim has cut the link. */
bool transport_pause(void);
void transport_close(void);

/* fake_peer.c */
/* Seconds for which it awaits a reply. After a mutation, there may be none. */
extern double reply_time;
void meet_fake_peer(bool shm);
void lie(const uint8_t *data, size_t size);
/*
 * Waits until the victim has dropped the fake peer, checks that nothing else was harmed, and frees
 * all. With `report`, writes there what became of the link and of each transfer.
 */
void part_from_fake_peer(FILE *report);

static inline int fuzz_engine(bool shm, const uint8_t *data, size_t size)
{
    meet_fake_peer(shm);
    lie(data, size);
    transport_hang_up();
    part_from_fake_peer(NULL);
    return 0;
}

#endif
