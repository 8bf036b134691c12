/*
 * A call is a schedule: a list of actions that are taken in order. A transfer is only started, and
 * goes on beside later actions until a wait names it. The algorithms write schedules, without the
 * lock, and run.c carries them out.
 */
#ifndef RT_COLLECTIVE_SCHEDULE_H
#define RT_COLLECTIVE_SCHEDULE_H

#include "collective/group.h"
#include "collective/reduction.h"
#include "memory/text.h"
#include "worker/job.h"

enum {
    RT_SIGNATURE_HEAD = 5,
    /* The most that one task copies. Whichever thread takes it does nothing else meanwhile. */
    RT_COPY_SLICE = 2 << 20,
};

/* A tensor that is not dense host memory of this processor's byte order, and its copy that is. */
typedef struct rt_staging {
    struct rt_staging *next;
    rt_layout layout;
    char *copy;
    unsigned swapped; /* the bytes of each number that are reversed, or 0 */
} rt_staging;

/* The first three are transfers. */
typedef enum rt_action_kind {
    RT_ACTION_SEND,    /* `bytes`, or with a `draft`, what that says */
    RT_ACTION_RECEIVE, /* likewise */
    RT_ACTION_HEAR,    /* receives so many bytes as input `first`, followed by `signature` */
    RT_ACTION_WAIT,    /* for the transfers of the actions from `first` to before `end`; it moves
                          `first` on */
    RT_ACTION_FOLD,    /* the inputs from `first` to before `end` into `bytes`; one is copied */
    RT_ACTION_PACK,    /* bytes `first` to before `end` of a `staging` */
    RT_ACTION_UNPACK,
} rt_action_kind;

typedef struct rt_action {
    rt_action_kind kind;
    int peer; /* a position */
    const char *key;
    rt_buffer bytes;
    size_t first;
    size_t end;
    rt_transfer *transfer; /* from its start, for as long as it is needed */
    union {
        rt_draft *draft;
        const rt_text *signature;
        const rt_staging *staging;
        rt_reduction how;
    };
} rt_action;

/* An array that starts in the call's own memory. */
typedef struct rt_array {
    void *items;
    size_t count;
    size_t capacity;
} rt_array;

typedef enum rt_call_state {
    RT_CALL_OPEN,
    RT_CALL_QUEUED,
    RT_CALL_RUNNING,
    RT_CALL_ENDED,
} rt_call_state;

struct rt_call {
    rt_job job;
    rt_group *group;
    uint64_t number;
    rt_transfer *handle;
    rt_call_state state;
    rt_list of_group;
    double timeout;
    bool for_each_wait;
    double began;         /* its turn, or its last progress */
    const rt_text *title; /* its first signature */

    rt_array actions;
    rt_array inputs;  /* const char *, for folds */
    rt_array results; /* the indexes of receives without `out` */
    size_t next;      /* action */
    bool progressed;  /* since its clock was last started */
    rt_status failure;

    rt_status unwritten; /* why its schedule is incomplete, or RT_OK */
    rt_action discarded; /* what is written then */
    uint64_t bytes;      /* of its tensors */
    struct rt_scratch *scratch;
    struct rt_record_block *records;
    rt_staging *stagings;
    size_t spare_used;
    /* Not cleared. Enough for a small collective of a few members. */
    _Alignas(16) char spare[2048];
};

static inline rt_action *rt_action_at(const rt_call *call, size_t index)
{
    return (rt_action *)call->actions.items + index;
}

static inline rt_key rt_call_key(const rt_call *call, const char *text)
{
    return (rt_key){call->group->options.scope, {text, strlen(text)}, true, call->number};
}

/* ---- schedule.c. Without memory these set `unwritten`, and the two first return NULL. ---- */

/* Until the call is released. */
void *rt_call_record(rt_call *call, size_t size);
/* For payloads, until the call ends. */
char *rt_call_scratch(rt_call *call, uint64_t size);
void rt_call_free_scratch(rt_call *call);
void rt_call_free_records(rt_call *call);

/* The action is valid until the next is written. */
rt_action *rt_write(rt_call *call, rt_action_kind kind);
/* These return the action's index. */
size_t rt_write_send(rt_call *call, const char *key, int peer, rt_buffer bytes);
size_t rt_write_receive(rt_call *call, const char *key, int peer, rt_buffer bytes);
void rt_write_wait(rt_call *call, size_t first, size_t end);
/* Returns the input's index. */
size_t rt_write_input(rt_call *call, const char *data);
void rt_write_fold(rt_call *call, rt_reduction how, size_t first, size_t end, rt_buffer out);
void rt_write_copy(rt_call *call, rt_buffer to, const char *from);
/* A transfer of a described tensor. A receive that has no `part` gives a result. */
void rt_write_described(rt_call *call, rt_action_kind kind, const char *key, int peer,
                        const rt_operand *operand, uint64_t dtypes, rt_error *error);

/* ---- staging.c ---- */

typedef enum rt_access {
    RT_READS = 1,
    RT_WRITES = 2,
} rt_access;

/* Tensors whose copies are to be written back when a collective is over. */
typedef struct rt_write_back {
    struct rt_write_back *next;
    const rt_operand *operand;
    rt_staging *staging; /* NULL on a GPU */
    char *copy;
} rt_write_back;

uint64_t rt_operand_size(const rt_operand *operand);
/* The same dtype and shape at another place in host memory, in this processor's byte order. */
rt_operand rt_operand_at(const rt_operand *like, char *data);
/* Its own memory if that is dense and aligned, or else a copy. */
rt_buffer rt_stage(rt_call *call, const rt_operand *operand, rt_access access,
                   rt_write_back **write_backs, rt_error *error);
void rt_write_backs(rt_call *call, const rt_write_back *first, rt_error *error);
void rt_staging_run(const rt_action *action);

/* ---- The algorithms. None writes to a tensor before the members have agreed. ---- */

/* agree.c: goes on once every member is known to have come with this signature. */
void rt_agree(rt_call *call, const rt_text *signature);
/* The same messages reduce `values`. `out` is NULL at a member that wants no result. */
void rt_agree_and_reduce(rt_call *call, const rt_text *signature, rt_reduction how,
                         rt_buffer values, char *out);

/* reduce.c: reduces every member's `parts`, one for each position. The results go to: */
enum {
    RT_TO_ALL = -1,    /* everyone, over their parts; or with a position, that member alone */
    RT_TO_OWNERS = -2, /* `out` at the member of that position */
};
void rt_reduce_parts(rt_call *call, const rt_text *signature, rt_reduction how,
                     const rt_buffer *parts, int to, char *out);

/* move.c. `sources` and `targets` have an entry for each position; empty ones do not travel. */
void rt_exchange(rt_call *call, const rt_text *signature, const rt_buffer *sources,
                 const rt_buffer *targets);
void rt_gather_all(rt_call *call, const rt_text *signature, rt_buffer source,
                   const rt_buffer *targets);
void rt_relay(rt_call *call, const rt_text *signature, rt_buffer values, int root);

#endif
