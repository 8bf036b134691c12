/* Decides which pieces a reader gets from which source. None of this needs the lock. */
#ifndef RT_PUBLISH_PLAN_H
#define RT_PUBLISH_PLAN_H

#include "publish/shards.h"

typedef struct rt_numbers {
    int64_t *items;
    size_t count;
    size_t capacity;
} rt_numbers;

/* What is read from one source. */
typedef struct rt_share {
    const rt_catalog *catalog;
    rt_numbers theirs; /* pieces, as for rt_shards_draft */
    rt_numbers ours;   /* the same, with the target's positions */
    uint64_t bytes;
    size_t cursor; /* in the catalog's order */
} rt_share;

/* Its owner zeroes it, and fills in the first group and the shares' catalogs. */
typedef struct rt_plan {
    rt_share *shares;
    size_t count;
    size_t first; /* the share that wins a tie; readers differ in it, to spread over replicas */
    uint64_t dtypes;
    rt_shards target; /* `out`, or else the plan opens it on `region` */

    rt_region *region;
    /* After a failure. */
    size_t culprit; /* a share */
    rt_bytes name;
    rt_error error;
} rt_plan;

/* plan.c */
rt_status rt_plan_make(rt_plan *plan);
void rt_plan_free(rt_plan *plan);

/* result.c */
/* Makes a target of every tensor that the sources list, whole. */
rt_status rt_result_allocate(rt_plan *plan);
/* One allocation, or NULL. After a failure it has only the form and the name. */
rt_fetched *rt_result_describe(const rt_plan *plan, rt_status status, uint64_t step);

#endif
