/*
 * What a reader and one publisher say during one fetch, as ordinary transfers whose step is the
 * fetch's id. docs/protocol.md has the rules. These need the lock, unless they say otherwise.
 */
#ifndef RT_PUBLISH_CONVERSATION_H
#define RT_PUBLISH_CONVERSATION_H

#include "publish/catalog.h"
#include "worker/job.h"

/* The key under which readers open conversations. */
extern const rt_key rt_open_key;

typedef enum rt_note_type {
    RT_NOTE_NONE,
    /* From the reader. */
    RT_NOTE_OPEN,
    RT_NOTE_ASK,
    RT_NOTE_READ,
    RT_NOTE_END,
    /* From the publisher. */
    RT_NOTE_UNPUBLISHED,
    RT_NOTE_WAITING,
    RT_NOTE_LEASE,
    RT_NOTE_REVOKED,
    RT_NOTE_FAILED,
    RT_NOTE_BYE,
} rt_note_type;

/* The head of a message, as it travels. A body may follow. */
typedef struct rt_note {
    uint32_t type;
    uint32_t round;        /* counts the ASKs; an answer repeats it */
    uint64_t number;       /* OPEN: the id. FAILED: a status. Otherwise a step. */
    rt_digest known;       /* ASK: of the catalog that the reader has */
    uint64_t scope_length; /* ASK */
    uint64_t unused[3];
} rt_note;

typedef struct rt_conversation {
    rt_engine *engine;
    rt_job *job;
    int peer;
    uint64_t id;
    bool of_reader;
    rt_transfer *sent; /* the latest of each; one that has ended keeps a guest's index in use */
    rt_transfer *heard;
    rt_transfer *data;
    uint64_t losses; /* the member's, when it began */
    bool broken;     /* the link is being cut, or was lost while no receive was pending */
    rt_note note;
} rt_conversation;

static inline bool rt_is_pending(const rt_transfer *transfer)
{
    return transfer && transfer->status == RT_PENDING;
}

/* Binds it to the present link, or to the first if there has been none. */
void rt_conversation_begin(rt_conversation *self);
/* Posts the receive of the next message, which frees the last. */
void rt_conversation_listen(rt_conversation *self);
/* RT_OK with a message, RT_PENDING, or why there will be no more. */
rt_status rt_conversation_hear(rt_conversation *self, rt_note *note, rt_bytes *body);
/* The detail of that, or NULL. */
const char *rt_conversation_failure(const rt_conversation *self);
/* For when `sent` is not pending. It borrows `body` until that is so again. */
void rt_conversation_say(rt_conversation *self, rt_note note, rt_bytes body);
/* Cuts the link, for the peer's protocol error or for want of memory. */
void rt_conversation_break(rt_conversation *self, const char *reason);

/* Needs no lock. The parts travel as one array of bytes, each from a multiple of 64. */
rt_status rt_conversation_draft_data(const rt_conversation *self, rt_part *parts, size_t count,
                                     const uintptr_t *streams, rt_draft *draft, rt_error *error);
/* Takes the draft, also on failure. */
rt_status rt_conversation_post_data(rt_conversation *self, rt_draft *draft, rt_error *error);
/* Replaces a `data` that has failed with a receive that drops whatever has come for it since. */
void rt_conversation_drop_data(rt_conversation *self);
/* When none of its transfers is pending. */
void rt_conversation_free(rt_conversation *self);

#endif
