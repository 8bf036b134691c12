/*
 * A libfabric.so.1 whose one provider, "efa", runs on the real library's tcp provider on loopback.
 * It has the limits of both of EFA's fabrics, and aborts a caller that breaks one of their rules.
 *
 * Sends and writes arrive in any order, a write uses up a receive, posting may be refused at any
 * time, queues have no wait object, and a new endpoint gets the address of the last one closed.
 *
 * STRICT_EFA may name: "no-write" (the card cannot write), "old-kernel" (no copy-on-fork),
 * "two-cards", and "blocked" (no packet passes). Violations are appended to STRICT_EFA_REPORT.
 */
#ifndef TESTS_OFI_STRICT_H
#define TESTS_OFI_STRICT_H

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/list.h"
#include "transport/ofi/library.h"

enum {
    MTU = 8928,
    QUEUE = 128,
    /* A key holds its region's address, since the tcp provider's writes count from 0. */
    ADDRESS_BITS = 48,
};

typedef struct domain {
    struct fid_domain facade;
    struct fid_domain *real;
    bool shared_memory; /* was asked for */
} domain;

typedef struct region {
    struct fid_mr facade; /* is also its descriptor */
    rt_list node;
    struct fid_mr *real;
    domain *domain;
    const char *data;
    size_t size;
    uint64_t access;
    _Atomic int users;
} region;

typedef struct vector {
    struct fid_av facade;
    struct fid_av *real;
    int count;
} vector;

/* provider.c */
extern struct fi_info *real_info;
struct fi_info *copy_real_info(void);
void free_real_info(struct fi_info *);
bool has(const char *trait);
void violation(const char *format, ...) __attribute__((noreturn, format(printf, 1, 2)));

/* domain.c */
extern pthread_mutex_t regions_lock;
/* For each real call that can make progress or register. Before 1.18.2 its regions have no lock. */
#define LOCKED(call)                                                                               \
    ({                                                                                             \
        pthread_mutex_lock(&regions_lock);                                                         \
        __auto_type result = (call);                                                               \
        pthread_mutex_unlock(&regions_lock);                                                       \
        result;                                                                                    \
    })
int open_domain(struct fid_domain *real, const struct fi_info *, struct fid_domain **);
/* Checks a descriptor, and counts one more user of its region. */
region *use_region(domain *, void *descriptor, const void *data, size_t size, uint64_t access);

/* endpoint.c */
int open_queue(struct fid_domain *, struct fi_cq_attr *, struct fid_cq **, void *context);
int open_endpoint(struct fid_domain *, struct fi_info *, struct fid_ep **, void *context);

#endif
