/* Collectives. The worker advances them from start to end, so they need no thread of the caller's.
 */
#ifndef RDMA_TRANSPORT_COLLECTIVE_H
#define RDMA_TRANSPORT_COLLECTIVE_H

#include "rdma_transport_gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Groups. A member's position is its index in the group. ---- */

typedef struct rt_group rt_group;

typedef struct rt_group_member {
    int rank;
    int host; /* equal for those that share one; below the group's size */
    const char *name;
} rt_group_member;

/* All of it is copied, and must be the same on every member. */
typedef struct rt_group_options {
    rt_bytes scope; /* the group's alone */
    const rt_group_member *members;
    int size;
    int position;   /* this member's, which alone differs */
    int fan_out;    /* so many members all talk to each other; more hang below, in trees as wide */
    uint64_t small; /* the most bytes that are sent before the members have agreed */
    uint64_t segment; /* of what is reduced or passed on at a time; a multiple of 512 */
} rt_group_options;

/* NULL without memory. */
rt_group *rt_group_open(rt_engine *engine, const rt_group_options *options);
/* Once all of its calls are released. */
void rt_group_close(rt_group *group);

/* ---- Calls ---- */

typedef struct rt_call rt_call;

typedef enum rt_collective {
    RT_BARRIER,
    RT_ALL_REDUCE,
    RT_REDUCE,
    RT_REDUCE_SCATTER,
    RT_BROADCAST,
    RT_ALL_GATHER,
    RT_GATHER,
    RT_SCATTER,
    RT_ALL_TO_ALL,        /* every member has the same shape */
    RT_ALL_TO_ALL_UNEVEN, /* each pair of members has its own */
    RT_COLLECTIVES,
} rt_collective;

typedef enum rt_operator {
    RT_SUM,
    RT_MEAN,
    RT_PRODUCT,
    RT_MINIMUM,
    RT_MAXIMUM,
    RT_AND,
    RT_OR,
    RT_XOR,
    RT_OPERATORS,
} rt_operator;

const char *rt_collective_name(rt_collective collective);
const char *rt_operator_name(rt_operator operation);

typedef struct rt_operand {
    rt_part part;
    uintptr_t stream; /* or RT_ON_HOST */
} rt_operand;

/* One tensor, or none. Where there is a part for each member, one that holds them all, or a list.
 */
typedef struct rt_operands {
    const rt_operand *items;
    size_t count;
    bool listed;
    const uint64_t *rows; /* of the one, for each member; NULL for equal parts */
} rt_operands;

/* What works in place takes only `in`, and writes to it where that member gets a result. */
typedef struct rt_request {
    rt_collective collective;
    rt_operands in;
    rt_operands out;
    rt_operator operation;
    int root;      /* a position */
    rt_bytes text; /* on which the members of a barrier must agree, if any */
    /*
     * If not 0, as rt_receive's: the others' parts of an uneven all_to_all are results of any
     * shape, and `out` takes only this member's.
     */
    uint64_t dtypes;
} rt_request;

/* Takes the next number of the group's. NULL without memory, and then the others are told. */
rt_call *rt_call_open(rt_group *group);
/*
 * Adds a collective to the call, and borrows the tensors' memory, but no more, until its end. That
 * is not touched before its turn. RT_UNAVAILABLE if the dtype has no such operator.
 */
rt_status rt_call_add(rt_call *call, const rt_request *request, rt_error *error);
/*
 * A group's calls run in the order of their starts. `timeout` counts from its turn, or if
 * `for_each_wait`, from its last progress. With `awaited`, the caller is about to wait for it.
 */
void rt_call_start(rt_call *call, double timeout, bool for_each_wait, bool awaited);
/*
 * Fails it on every member, at any time before its end. A reason is `kind|peer|text`, where the
 * kind is `lost`, `timeout`, `mismatch` or `other`, and the peer is a name or empty.
 */
void rt_call_abandon(rt_call *call, rt_bytes reason);
/* Once it has been started and has ended, or has been abandoned instead. */
void rt_call_release(rt_call *call);

/*
 * Stands for the call in rt_wait, rt_cq_add, rt_transfer_status and rt_transfer_detail. After
 * RT_ABORTED, that detail is the first reason that any member gave.
 */
rt_transfer *rt_call_transfer(const rt_call *call);
uint64_t rt_call_number(const rt_call *call);
/* The receives of what came without `out`, in order, and then NULL. They stay the call's. */
rt_transfer *rt_call_result(const rt_call *call, size_t index);
/* What the group's running call waits for. The keys last as long as the group. */
size_t rt_group_awaited(rt_group *group, rt_item *items, size_t capacity);

#ifdef __cplusplus
}
#endif
#endif
