/* Versions of a value that any number of readers fetch, resharded. All of it is thread-safe. */
#ifndef RDMA_TRANSPORT_PUBLISH_H
#define RDMA_TRANSPORT_PUBLISH_H

#include "rdma_transport_gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    RT_MAX_FETCHES = 16384, /* that one engine has pending */
};

/* Where a part lies in a larger tensor. The caller has checked that it lies within it. */
typedef struct rt_placement {
    const int64_t *offset; /* NULL if it is the whole, and then `shape` is not read */
    const int64_t *shape;
    size_t twin; /* the first part that it is tied to, or itself */
} rt_placement;

typedef struct rt_value {
    rt_tensor tensor;
    const rt_placement *placements; /* one for each part */
    const uintptr_t *streams;       /* as for rt_gpu_send, or NULL */
} rt_value;

/*
 * An engine has one of each. Opening gives NULL without memory. They are freed after
 * rt_engine_close, and before rt_engine_free.
 */
typedef struct rt_publisher rt_publisher;
typedef struct rt_fetcher rt_fetcher;

rt_publisher *rt_publisher_open(rt_engine *engine);
void rt_publisher_free(rt_publisher *publisher);
rt_fetcher *rt_fetcher_open(rt_engine *engine);
void rt_fetcher_free(rt_fetcher *fetcher);

/*
 * Borrows the value's memory and `rows` until the transfer ends, which is when the publication is
 * closed and has no readers. Its status is RT_WITHDRAWN if it failed any of them. While it waits
 * for them, its peer is one of them. A key with no step is given the one after its last.
 */
rt_transfer *rt_publish(rt_publisher *publisher, rt_key *key, const rt_value *value,
                        rt_status *status, rt_error *error);
/* Turns new readers away, and fails the others after `timeout`. It does not wait. */
void rt_unpublish(rt_transfer *publication, double timeout);
/* Does so for every one, with no timeout. rt_engine_await_jobs then waits for them. */
void rt_unpublish_all(rt_publisher *publisher);

/*
 * Gets one version from distinct `sources`, whose step is at least the key's. Without `out`, the
 * result comes from the pool, as for rt_receive. The transfer's peer is the source that it waits
 * for, or that it failed by.
 */
rt_transfer *rt_fetch(rt_fetcher *fetcher, const rt_key *key, const int *sources, size_t count,
                      const rt_value *out, uint64_t dtypes, rt_status *status, rt_error *error);
/* If a source has answered that it has no version to give, says which it has had. */
bool rt_fetch_explain(rt_transfer *fetch, rt_error *explanation);

typedef struct rt_fetched_tree {
    rt_bytes description;
    const uint32_t *twins; /* by position */
} rt_fetched_tree;

typedef struct rt_fetched {
    uint64_t step;
    rt_form form;
    rt_bytes description; /* of a result from the pool; a tree's is a mapping without its twins */
    size_t tree_count;
    const rt_fetched_tree *trees; /* those that the sources have published */
    rt_bytes name;                /* after RT_MISMATCH, of the part that the detail is about */
} rt_fetched;

/* For a fetch that has ended with RT_OK or RT_MISMATCH. It lives as long as the transfer. */
const rt_fetched *rt_fetch_result(const rt_transfer *fetch);

#ifdef __cplusplus
}
#endif
#endif
