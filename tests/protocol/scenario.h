/* Deterministic cases between two linked members. */
#ifndef TESTS_SCENARIO_H
#define TESTS_SCENARIO_H

#include "world.h"

enum {
    SENDER,
    RECEIVER,
};

enum {
    ON_VERBS = 1 << VERBS,
    ON_TCP = 1 << TCP,
    ON_SHM = 1 << SHM,
    ON_ALL = ON_VERBS | ON_TCP | ON_SHM,
};

typedef struct scenario {
    const char *name;
    void (*play)(void);
    unsigned links;
} scenario;

/* test_state_machine.py finds the cases by this macro. */
#define SCENARIO(name, links) {#name, name, links}

/* Each ends with an empty entry. */
extern const scenario races[];
extern const scenario relinking[];
extern const scenario restoring[];
extern const scenario backlog[];
extern const scenario bounds[];
extern const scenario definitions[];
extern const scenario protocol_errors[];

static inline transfer *send_one(tensor_kind kind)
{
    return post_send(SENDER, RECEIVER, STEP_KEY, kind);
}

static inline transfer *receive_one(tensor_kind kind)
{
    return post_receive(RECEIVER, SENDER, STEP_KEY, kind);
}

static inline bool link_is(link_kind kind)
{
    return end_of(SENDER, RECEIVER)->kind == kind;
}

/* The message that `rank` takes next. */
rt_message upcoming(int rank);
/* Has `rank` take its next message, which must be of this type. */
void take(int rank, rt_message_type type);
/* Moves the first piece of the only payload that is under way into its destination. */
void move_a_piece(void);
void expect_delivery(const transfer *receive, const transfer *send);

#endif
