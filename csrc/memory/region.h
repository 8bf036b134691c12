/* Spans of memory whose pages are known to stay put, and their registrations with devices. */
#ifndef RT_MEMORY_REGION_H
#define RT_MEMORY_REGION_H

#include <stdatomic.h>

#include "base/list.h"
#include "base/scale.h"
#include "base/table.h"
#include "memory/layout.h"

/* At or below this size, memory is copied and never worth registering. */
enum {
    RT_SMALL_SIZE = RT_SCALED(8 << 10)
};

typedef struct rt_allocator rt_allocator;
typedef struct rt_domain rt_domain;
typedef struct rt_gpu rt_gpu;

/* A memory region in the sense of verbs: one registration of a span with one device. */
typedef struct rt_mr {
    struct rt_mr *next;
    rt_domain *domain;
    void *handle;
    uint32_t lkey;
    bool by_dma_buf;
    uint64_t rkey;
    uint64_t origin; /* the address that a peer's writes call 0; itself 0 on most devices */
} rt_mr;

/* A device's protection domain. It lives as long as the process. */
struct rt_domain {
    /* Returns 0 or an errno. */
    int (*register_mr)(rt_domain *, const rt_region *, rt_mr *);
    void (*deregister_mr)(rt_mr *);
    /* Older kernels hide registered pages from a forked child, and a user's data with them. */
    bool own_pages_only;
    unsigned generation;
    int part_count; /* 0 in a device's own */
    rt_domain *parts[RT_MAX_RAILS];
};

typedef enum rt_region_kind {
    RT_REGION_SMALL,
    RT_REGION_POOL,
    RT_REGION_HEAP,
    RT_REGION_INHERITED, /* a parent's heap memory, after fork */
    RT_REGION_ADOPTED,
    RT_REGION_BORROWED, /* a user's memory, for one transfer */
} rt_region_kind;

struct rt_region {
    rt_buffer buffer;
    rt_region_kind kind;
    bool writable;
    bool listed;
    atomic_int references;
    _Atomic(rt_mr *) mrs;
    rt_entry by_address; /* these two while it is listed */
    rt_list of_process;
    struct rt_arena *arena; /* of pool and heap memory */
    uint64_t heap_offset;
    uint64_t first_fork;    /* the number of the first fork that could inherit this heap memory */
    bool hidden_from_child; /* libibverbs has marked its pages MADV_DONTFORK */
    char *copy_for_child;   /* of those pages, during a fork */
    rt_list by_class;       /* these three while it rests in the pool */
    rt_list by_age;
    double idle_since;

    /* Memory on a GPU. */
    const rt_gpu *gpu;
    uint64_t allocation; /* CUDA's id, by which a reused address is told apart; 0 on the host */
    int exports;         /* these two under the memory lock */
    double exported_until;
};

static inline rt_region *rt_region_of(rt_buffer *buffer)
{
    return RT_OWNER(buffer, rt_region, buffer);
}

static inline rt_region *rt_region_hold(rt_region *region)
{
    atomic_fetch_add_explicit(&region->references, 1, memory_order_relaxed);
    return region;
}

/* Counts forks: what was made under another number belongs to the parent. */
unsigned rt_generation(void);

/* A new reference to the listed region that covers these bytes, or NULL. */
rt_region *rt_region_find(const void *data, uint64_t size, bool writing);
rt_region *rt_region_find_in(uint64_t allocation, const void *data, uint64_t size, bool writing);
rt_region *rt_region_borrow(void *data, uint64_t size, bool writable);
const rt_mr *rt_region_mr(const rt_region *region, const rt_domain *domain);
/* Slow, so never under an engine's lock. Returns 0 or an errno. */
int rt_region_register(rt_region *region, rt_domain *domain);

/* domain.c: the one that stands for these. NULL without memory. */
rt_domain *rt_domain_join(rt_domain *const *parts, int count);
/* The registration with one part of its domain. A device's own domain is its only part. */
const rt_mr *rt_mr_part(const rt_mr *mr, int index);

/* pool.c: private memory, 64-byte aligned and kept warm. */
rt_region *rt_pool_allocate(uint64_t size);
/* Gives back what has been idle for `age` seconds. */
void rt_pool_trim(double age);
/* Gives back one idle block that counts against the limit on locked pages, if there is one. */
bool rt_pool_deregister_one(void);

/* heap.c: one sparse file behind all of rt_region_share. -1 if it cannot be made. */
int rt_heap_descriptor(void);

/* ---- Within memory/ ---- */

void rt_memory_lock(void);
void rt_memory_unlock(void);
rt_region *rt_region_new(rt_region_kind kind, void *data, uint64_t size, bool writable);
void rt_region_list(rt_region *region);
void rt_region_unlist(rt_region *region);
/* Unlists, deregisters and frees the record, but not the memory. */
void rt_region_free(rt_region *region);
/* Whether `size` bytes exceed the host's memory or the cgroup's limit. */
bool rt_exceeds_memory(uint64_t size);
/* As rt_arena_allocate, but the pool's idle blocks make room for it. */
rt_region *rt_pool_allocate_fresh(rt_allocator *from, rt_region_kind kind, uint64_t capacity);
void rt_pool_return(rt_region *region);
void rt_heap_return(rt_region *region);
/* Frees the pages that were kept for forked children which have since let go. */
void rt_heap_trim(void);

/* The steps of a fork, under the memory lock. */
void rt_pool_before_fork(rt_region *region);
void rt_pool_after_fork(rt_region *region, bool in_child);
void rt_heap_before_fork(void);
void rt_heap_after_fork(bool in_child);

#endif
