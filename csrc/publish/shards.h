/* The memory behind a catalog, and pieces of it as one transfer. None of this needs the lock. */
#ifndef RT_PUBLISH_SHARDS_H
#define RT_PUBLISH_SHARDS_H

#include "publish/catalog.h"
#include "publish/conversation.h"

typedef struct rt_shard {
    char *data;
    const int64_t *strides;
    const int64_t *rows;
    bool on_gpu;
} rt_shard;

typedef struct rt_shards {
    rt_catalog *catalog;
    rt_shard *memory; /* by position */
    uint64_t rows;    /* that are chosen by index, in all */
    rt_gpu_tensor gpu;
    rt_status status; /* RT_PENDING while the user's work on a GPU is */
    rt_error error;
} rt_shards;

/* On failure there is nothing to close. */
rt_status rt_shards_open(rt_shards *shards, const rt_value *value, rt_error *error);
/* Updates `status`, which giving up makes RT_CANCELLED. Never with the lock. */
void rt_shards_poll(rt_shards *shards, bool give_up);
/* With the lock only if `status` is not RT_PENDING. */
void rt_shards_close(rt_shards *shards);

/*
 * Drafts the conversation's data. Each of the `pieces` is a position, and then a box's start and
 * extent in the whole tensor. RT_INVALID unless the shards hold them all.
 */
rt_status rt_shards_draft(const rt_shards *shards, const int64_t *pieces, size_t length,
                          const rt_conversation *conversation, rt_draft *draft, rt_error *error);

#endif
