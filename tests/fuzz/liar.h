/* A whole engine with transfers pending, an honest peer, and a peer that says what it is given. */
#ifndef TESTS_LIAR_H
#define TESTS_LIAR_H

#include "core/parcel.h"
#include "input.h"

enum {
    VICTIM,
    BYSTANDER,
    LIAR,
};

/* mouth.c: the liar's end of the link, written from docs/protocol.md. */
rt_link *mouth_open(bool shm);
void mouth_say(const input *frame);
bool mouth_flickers(void);
void mouth_hang_up(void);
/* Passes a moment. False once the victim has cut the link. */
bool mouth_linger(void);
void mouth_close(void);

/* liar.c */
/* Seconds for which it awaits a reply. After a mutation, there may be none. */
extern double reply_time;
void meet_liar(bool shm);
void lie(const uint8_t *data, size_t size);
/*
 * Waits until the victim has dropped the liar, checks that nothing else was harmed, and frees
 * all. With `report`, writes there what became of the link and of each transfer.
 */
void part_from_liar(FILE *report);

static inline int fuzz_engine(bool shm, const uint8_t *data, size_t size)
{
    meet_liar(shm);
    lie(data, size);
    mouth_hang_up();
    part_from_liar(NULL);
    return 0;
}

#endif
