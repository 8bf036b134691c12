#include "memory/region.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Adopted regions may overlap, so the nearest start is not always the one that covers. */
enum {
    NEIGHBOURS_TRIED = 8
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned generation;
static atomic_size_t mr_count;

/* By falling address, which is the order in which mmap hands them out. */
static struct {
    rt_region **regions;
    size_t count;
    size_t room;
} listed;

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
    for (size_t index = 0; index < listed.count; index++) {
        if (listed.regions[index]->hidden_from_child)
            rt_pool_before_fork(listed.regions[index]);
    }
}

static void after_fork(bool in_child)
{
    for (size_t index = 0; index < listed.count; index++) {
        rt_region *region = listed.regions[index];
        if (region->hidden_from_child)
            rt_pool_after_fork(region, in_child);
        else if (in_child && region->kind == RT_REGION_HEAP)
            rt_heap_disown(region);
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

static size_t first_at_or_below(const void *address)
{
    size_t low = 0;
    size_t high = listed.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if ((uintptr_t)listed.regions[middle]->buffer.data > (uintptr_t)address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool make_room(void)
{
    if (listed.count < listed.room)
        return true;
    rt_region **regions = realloc(listed.regions, (2 * listed.room + 64) * sizeof *regions);
    if (!regions)
        return false;
    listed.regions = regions;
    listed.room = 2 * listed.room + 64;
    return true;
}

/* A region that cannot be listed is merely not found again. */
void rt_region_list(rt_region *region)
{
    rt_memory_lock();
    if (make_room()) {
        size_t index = first_at_or_below(region->buffer.data);
        rt_region **place = listed.regions + index;
        memmove(place + 1, place, (listed.count++ - index) * sizeof *place);
        *place = region;
        region->listed = true;
    }
    rt_memory_unlock();
}

void rt_region_unlist(rt_region *region)
{
    rt_memory_lock();
    if (region->listed) {
        size_t index = first_at_or_below(region->buffer.data);
        while (listed.regions[index] != region)
            index++;
        rt_region **place = listed.regions + index;
        memmove(place, place + 1, (--listed.count - index) * sizeof *place);
        region->listed = false;
    }
    rt_memory_unlock();
}

static rt_region *covering(uint64_t allocation, const void *data, uint64_t size, bool writing)
{
    size_t first = first_at_or_below(data);
    for (size_t index = first; index < listed.count && index < first + NEIGHBOURS_TRIED; index++) {
        rt_region *region = listed.regions[index];
        uint64_t offset = (uintptr_t)data - (uintptr_t)region->buffer.data;
        if (offset + size <= region->buffer.capacity && (region->writable || !writing) &&
            region->allocation == allocation)
            return region;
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
    /* Two threads may both get here. The second registration is merely spare. */
    mr->domain = domain;
    mr->next = atomic_load(&region->mrs);
    while (!atomic_compare_exchange_weak(&region->mrs, &mr->next, mr)) {
    }
    mr_count++;
    return 0;
}
