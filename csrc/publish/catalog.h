/* A catalog lists the boxes of tensors that a publication holds, or that a reader wants. */
#ifndef RT_PUBLISH_CATALOG_H
#define RT_PUBLISH_CATALOG_H

#include <stdatomic.h>

#include "rdma_transport_publish.h"

typedef struct rt_holding {
    rt_bytes name;
    const int64_t *shape; /* of the whole tensor */
    const int64_t *start; /* these two of the box */
    const int64_t *extent;
    uint32_t twin; /* a position */
    uint8_t dtype;
    uint8_t dimensions;
} rt_holding;

typedef struct rt_digest {
    uint64_t words[2];
} rt_digest;

/* It does not change once it has been parsed. */
typedef struct rt_catalog {
    atomic_int references;
    rt_holding *holdings; /* by position; NULL until it is parsed, and so are the next six unset */
    uint32_t *order;      /* the positions, by name */
    size_t count;
    rt_form form;
    rt_bytes description; /* with the whole tensors' shapes */
    rt_digest digest;
    size_t footprint;
    size_t length;
    char bytes[]; /* as it travels */
} rt_catalog;

/* Parsed. NULL on failure. */
rt_catalog *rt_catalog_make(const rt_value *value, rt_status *status, rt_error *error);
/* Not parsed. NULL without memory. */
rt_catalog *rt_catalog_copy(rt_bytes bytes);
/* RT_INVALID if it is malformed. */
rt_status rt_catalog_parse(rt_catalog *catalog);
rt_catalog *rt_catalog_hold(rt_catalog *catalog);
void rt_catalog_release(rt_catalog *catalog);

#endif
