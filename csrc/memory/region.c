#include "memory/region.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/bytes.h"

enum {
    /* Where libibverbs hides registered pages from a child, each registration splits a mapping. */
    MOST_HIDDEN_MRS = 8192,
    LOWEST_LEVEL = 6, /* leaves room for the level in a key */
    HIGHEST_LEVEL = 63,
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned generation;
static atomic_size_t mr_count;

static struct {
    rt_list regions;
    rt_table by_address;
    uint64_t levels; /* a bit for each level at which a region has been listed */
} listed = {.regions = {&listed.regions, &listed.regions}};

void rt_memory_lock(void)
{
    pthread_mutex_lock(&lock);
}

void rt_memory_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

static void before_fork(void)
{
    rt_memory_lock();
    rt_heap_before_fork();
    RT_EACH (node, &listed.regions) {
        rt_region *region = RT_OWNER(node, rt_region, of_process);
        if (region->hidden_from_child)
            rt_pool_before_fork(region);
    }
}

static void after_fork(bool in_child)
{
    RT_EACH (node, &listed.regions) {
        rt_region *region = RT_OWNER(node, rt_region, of_process);
        if (region->hidden_from_child)
            rt_pool_after_fork(region, in_child);
        else if (in_child && region->kind == RT_REGION_HEAP)
            region->kind = RT_REGION_INHERITED;
    }
    rt_heap_after_fork(in_child);
    rt_memory_unlock();
}

static void after_fork_in_parent(void)
{
    after_fork(false);
}

static void after_fork_in_child(void)
{
    generation++;
    mr_count = 0;
    after_fork(true);
}

/* Being first to register makes this lock the last taken before a fork, as it is elsewhere. */
__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

unsigned rt_generation(void)
{
    return generation;
}

/* ---- Finding regions by address ---- */

/*
 * A region's level is that of the first power of two above its size. It is hashed by the cell of
 * that width in which it starts, so whatever it covers lies in that cell or the next.
 */
static unsigned level_of(uint64_t size)
{
    uint64_t level = 64 - (uint64_t)__builtin_clzll(size | 1);
    return (unsigned)rt_min(rt_max(level, LOWEST_LEVEL), HIGHEST_LEVEL);
}

static uint64_t cell_key(unsigned level, uint64_t address)
{
    return address >> level << LOWEST_LEVEL | level;
}

void rt_region_list(rt_region *region)
{
    unsigned level = level_of(region->buffer.capacity);
    rt_memory_lock();
    rt_table_insert(&listed.by_address, &region->by_address,
                    cell_key(level, (uintptr_t)region->buffer.data));
    rt_list_append(&listed.regions, &region->of_process);
    listed.levels |= (uint64_t)1 << level;
    region->listed = true;
    rt_memory_unlock();
}

void rt_region_unlist(rt_region *region)
{
    rt_memory_lock();
    if (region->listed) {
        rt_table_remove(&listed.by_address, &region->by_address);
        rt_list_remove(&region->of_process);
        region->listed = false;
    }
    rt_memory_unlock();
}

static rt_region *covering(uint64_t allocation, const void *data, uint64_t size, bool writing)
{
    uint64_t levels = listed.levels & UINT64_MAX << level_of(size);
    for (; levels; levels &= levels - 1) {
        unsigned level = (unsigned)__builtin_ctzll(levels);
        for (uint64_t back = 0; back < 2; back++) {
            uint64_t key = cell_key(level, (uintptr_t)data - (back << level));
            for (rt_entry *entry = rt_table_find(&listed.by_address, key); entry;
                 entry = rt_table_next(entry)) {
                rt_region *region = RT_OWNER(entry, rt_region, by_address);
                uint64_t offset = (uintptr_t)data - (uintptr_t)region->buffer.data;
                if (offset <= region->buffer.capacity && size <= region->buffer.capacity - offset &&
                    (region->writable || !writing) && region->allocation == allocation)
                    return region;
            }
        }
    }
    return NULL;
}

/* The caller's tensor keeps the region referenced, or listed, until this returns. */
rt_region *rt_region_find_in(uint64_t allocation, const void *data, uint64_t size, bool writing)
{
    rt_memory_lock();
    rt_region *region = covering(allocation, data, size, writing);
    if (region)
        rt_region_hold(region);
    rt_memory_unlock();
    return region;
}

rt_region *rt_region_find(const void *data, uint64_t size, bool writing)
{
    return rt_region_find_in(0, data, size, writing);
}

/* ---- Life ---- */

rt_region *rt_region_new(rt_region_kind kind, void *data, uint64_t size, bool writable)
{
    rt_region *region = malloc(sizeof *region);
    if (region)
        *region = (rt_region){
            .buffer = {data, size}, .kind = kind, .writable = writable, .references = 1};
    return region;
}

rt_region *rt_region_borrow(void *data, uint64_t size, bool writable)
{
    return rt_region_new(RT_REGION_BORROWED, data, size, writable);
}

rt_region *rt_region_adopt(void *data, size_t size, bool writable)
{
    rt_region *region = rt_region_new(RT_REGION_ADOPTED, data, size, writable);
    if (region)
        rt_region_list(region);
    return region;
}

void rt_region_forget(rt_region *region)
{
    rt_region_unlist(region);
    rt_region_release(region);
}

void *rt_region_data(const rt_region *region)
{
    return region->buffer.data;
}

void rt_region_free(rt_region *region)
{
    rt_region_unlist(region);
    for (rt_mr *mr = region->mrs, *next; mr; mr = next) {
        next = mr->next;
        /* A child shares the device's descriptor, and would take the parent's registration. */
        if (mr->domain->generation == generation) {
            mr->domain->deregister_mr(mr);
            mr_count--;
        }
        free(mr);
    }
    free(region);
}

void rt_region_release(rt_region *region)
{
    if (!region || atomic_fetch_sub_explicit(&region->references, 1, memory_order_acq_rel) > 1)
        return;
    if (region->kind == RT_REGION_SMALL)
        free(region);
    else if (region->kind == RT_REGION_POOL)
        rt_pool_return(region);
    else if (region->kind == RT_REGION_HEAP || region->kind == RT_REGION_INHERITED)
        rt_heap_return(region);
    else
        rt_region_free(region);
}

/* ---- Registrations ---- */

size_t rt_mr_count(void)
{
    return mr_count;
}

const rt_mr *rt_region_mr(const rt_region *region, const rt_domain *domain)
{
    const rt_mr *mr = atomic_load_explicit(&region->mrs, memory_order_acquire);
    while (mr && mr->domain != domain)
        mr = mr->next;
    return mr;
}

int rt_region_register(rt_region *region, rt_domain *domain)
{
    if (rt_region_mr(region, domain))
        return 0;
    if (domain->own_pages_only && region->kind != RT_REGION_POOL &&
        region->kind != RT_REGION_HEAP && !region->gpu)
        return EOPNOTSUPP;
    while (domain->own_pages_only && !region->gpu && mr_count >= MOST_HIDDEN_MRS) {
        if (!rt_pool_deregister_one())
            return EOPNOTSUPP;
    }
    if (domain->own_pages_only && region->kind == RT_REGION_POOL) {
        rt_memory_lock();
        region->hidden_from_child = true;
        rt_memory_unlock();
    }
    rt_mr *mr = malloc(sizeof *mr);
    if (!mr)
        return ENOMEM;
    int code;
    do {
        code = domain->register_mr(domain, region, mr);
    } while (code == ENOMEM && rt_pool_deregister_one());
    if (code) {
        free(mr);
        return code;
    }
    mr->domain = domain;
    mr->next = atomic_load(&region->mrs);
    while (!rt_region_mr(region, domain)) {
        if (atomic_compare_exchange_strong(&region->mrs, &mr->next, mr)) {
            mr_count++;
            return 0;
        }
    }
    /* Another thread was first, and a spare registration would count against 'ulimit -l'. */
    domain->deregister_mr(mr);
    free(mr);
    return 0;
}
