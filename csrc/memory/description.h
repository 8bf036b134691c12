/* A tensor's form, dtypes and shapes, encoded as they travel. */
#ifndef RT_MEMORY_DESCRIPTION_H
#define RT_MEMORY_DESCRIPTION_H

#include "rdma_transport.h"

/* Checks the tensor against the limits, and gives the length of its description. */
rt_status rt_description_measure(const rt_tensor *tensor, size_t *length, rt_error *error);
rt_status rt_description_write(const rt_tensor *tensor, char *to, rt_error *error);

/* The order of a mapping's parts, as memcmp gives it. */
int rt_compare_names(rt_bytes left, rt_bytes right);

/* Whether a peer's description is well formed and accounts for exactly `size` bytes. */
bool rt_description_check(rt_bytes description, uint64_t size);
/* The rest take checked descriptions. A mapping's order and a tree's structure do not count. */
bool rt_description_equal(rt_bytes left, rt_bytes right);
bool rt_description_is_dead(rt_bytes description);
bool rt_description_is_tree(rt_bytes description);
bool rt_description_within(rt_bytes description, uint64_t dtypes);

#endif
