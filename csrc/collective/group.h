/* A group: its members, which of them share hosts, and its calls. */
#ifndef RT_COLLECTIVE_GROUP_H
#define RT_COLLECTIVE_GROUP_H

#include <stdatomic.h>

#include "base/list.h"
#include "rdma_transport_collective.h"

/* Positions, in sets. Set n is `positions[starts[n]]` up to that of `starts[n + 1]`. */
typedef struct rt_partition {
    int count;
    int *starts;
    int *positions;
    int *set_of; /* these two by position */
    int *index_of;
} rt_partition;

struct rt_group {
    rt_engine *engine;
    rt_group_options options;
    int size;
    int me;
    rt_partition hosts;
    /* Neighbours in the group that share a host. One run of all, where that would save little. */
    rt_partition runs;
    uint32_t members_hash; /* of their ranks, in order */
    uint64_t hosts_hash;   /* 0 unless the algorithms depend on `hosts` */
    atomic_uint_fast64_t calls_opened;
    rt_list started; /* under the engine's lock; the first is running */
};

static inline int rt_set_size(const rt_partition *sets, int set)
{
    return sets->starts[set + 1] - sets->starts[set];
}

/* The index wraps around. */
static inline int rt_set_member(const rt_partition *sets, int set, int index)
{
    return sets->positions[sets->starts[set] + index % rt_set_size(sets, set)];
}

static inline const char *rt_name_at(const rt_group *group, int position)
{
    return group->options.members[position].name;
}

#endif
