/*
 * The pool: private memory for results, and a cache of freed blocks. Fresh pages are several times
 * slower to fill than used ones, and need registering again.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/bytes.h"
#include "base/cgroup.h"
#include "base/clock.h"
#include "memory/arena.h"
#include "memory/region.h"

enum {
    ALIGNMENT = 64
};

static const uint64_t most_kept = (uint64_t)2 << 30;

static rt_allocator allocator;
static uint64_t memory_limit; /* as it was when the library was loaded */

/* The idle blocks. */
static struct {
    rt_list by_class[RT_SIZE_CLASSES];
    rt_list registered; /* these two by age */
    rt_list unregistered;
    uint64_t kept;
} pool;

/* Aligned for huge pages, if one fits. */
static char *map_pages(uint64_t size)
{
    uint64_t slack = size >= RT_HUGE_PAGE ? RT_HUGE_PAGE : 0;
    char *start =
        mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    if (!slack)
        return start;
    uint64_t before = -(uintptr_t)start % RT_HUGE_PAGE;
    if (before)
        munmap(start, before);
    munmap(start + before + size, slack - before);
    return start + before;
}

static bool map_arena(rt_arena *arena)
{
    return (arena->data = map_pages(arena->size)) != NULL;
}

static uint64_t read_memory_limit(void)
{
    return rt_min((uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE),
                  rt_cgroup_memory_limit());
}

__attribute__((constructor)) static void init_pool(void)
{
    rt_allocator_init(&allocator, map_arena, true);
    for (int index = 0; index < RT_SIZE_CLASSES; index++)
        rt_list_init(&pool.by_class[index]);
    rt_list_init(&pool.registered);
    rt_list_init(&pool.unregistered);
    memory_limit = read_memory_limit();
}

/* ---- Idle blocks ---- */

/* The most bytes that may be idle: an eighth of what the blocks in use leave of the limit. */
static uint64_t idle_limit(void)
{
    uint64_t in_use = rt_min(rt_allocated_bytes() - pool.kept, memory_limit);
    return rt_min((memory_limit - in_use) / 8, most_kept);
}

static void take_out(rt_region *region)
{
    rt_list_remove(&region->by_class);
    rt_list_remove(&region->by_age);
    pool.kept -= region->buffer.capacity;
}

static rt_region *oldest_block(void)
{
    rt_region *one = RT_FIRST(&pool.registered, rt_region, by_age);
    rt_region *other = RT_FIRST(&pool.unregistered, rt_region, by_age);
    return !one || (other && other->idle_since < one->idle_since) ? other : one;
}

/* Evicts while the pool is over its limit or its oldest block was idle by `cutoff`. */
static void evict(double cutoff)
{
    for (;;) {
        rt_memory_lock();
        rt_region *oldest = oldest_block();
        bool due = oldest && (pool.kept > idle_limit() || oldest->idle_since <= cutoff);
        if (due)
            take_out(oldest);
        rt_memory_unlock();
        if (!due)
            return;
        rt_arena_free(&allocator, oldest);
    }
}

void rt_pool_return(rt_region *region)
{
    uint64_t capacity;
    rt_list *class = &pool.by_class[rt_size_class_of(region->buffer.capacity, &capacity)];
    region->idle_since = rt_now();
    rt_memory_lock();
    rt_list_prepend(class, &region->by_class);
    rt_list_append(region->mrs ? &pool.registered : &pool.unregistered, &region->by_age);
    pool.kept += capacity;
    uint64_t limit = idle_limit();
    bool over = pool.kept > limit;
    /* A block too large to keep goes first, and leaves the others be. */
    if (capacity > limit)
        take_out(region);
    rt_memory_unlock();
    if (capacity > limit)
        rt_arena_free(&allocator, region);
    if (over)
        evict(-INFINITY);
}

void rt_pool_trim(double age)
{
    evict(rt_now() - age);
    rt_heap_trim();
}

bool rt_pool_deregister_one(void)
{
    rt_memory_lock();
    rt_region *found = RT_FIRST(&pool.registered, rt_region, by_age);
    if (found)
        take_out(found);
    rt_memory_unlock();
    if (found)
        rt_arena_free(&allocator, found);
    return found != NULL;
}

/* ---- Allocation ---- */

/* The kernel would grant such a size, and kill the process when it is touched. */
bool rt_exceeds_memory(uint64_t size)
{
    return size >= memory_limit && size >= read_memory_limit();
}

rt_region *rt_pool_allocate_fresh(rt_allocator *from, rt_region_kind kind, uint64_t capacity)
{
    rt_region *region = rt_arena_allocate(from, kind, capacity);
    if (!region) {
        rt_pool_trim(0);
        region = rt_arena_allocate(from, kind, capacity);
    }
    evict(-INFINITY);
    return region;
}

static rt_region *allocate_small(uint64_t size)
{
    size_t total = sizeof(rt_region) + ALIGNMENT + size;
    rt_region *region = malloc(total);
    if (!region) {
        rt_pool_trim(0);
        if (!(region = malloc(total)))
            return NULL;
    }
    char *data = (char *)(region + 1) + -(uintptr_t)(region + 1) % ALIGNMENT;
    *region = (rt_region){.buffer = {data, size}, .kind = RT_REGION_SMALL, .references = 1};
    return region;
}

rt_region *rt_pool_allocate(uint64_t size)
{
    if (size <= RT_SMALL_SIZE)
        return allocate_small(size);
    if (rt_exceeds_memory(size))
        return NULL;
    uint64_t capacity;
    rt_list *class = &pool.by_class[rt_size_class_of(size, &capacity)];
    rt_memory_lock();
    rt_region *region = RT_FIRST(class, rt_region, by_class);
    if (region) {
        take_out(region);
        rt_region_hold(region);
    }
    rt_memory_unlock();
    if (!region && (region = rt_pool_allocate_fresh(&allocator, RT_REGION_POOL, capacity)))
        rt_region_list(region);
    return region;
}

/* ---- Fork, on kernels that leave registered pages out of the child ---- */

/* An idle block needs pages in the child too, but not its contents. */
void rt_pool_before_fork(rt_region *region)
{
    region->copy_for_child = map_pages(region->buffer.capacity);
    if (region->copy_for_child && region->references)
        memcpy(region->copy_for_child, region->buffer.data, region->buffer.capacity);
}

void rt_pool_after_fork(rt_region *region, bool in_child)
{
    size_t size = region->buffer.capacity;
    if (!region->copy_for_child)
        return;
    if (in_child)
        mremap(region->copy_for_child, size, size, MREMAP_MAYMOVE | MREMAP_FIXED,
               region->buffer.data);
    else
        munmap(region->copy_for_child, size);
    region->copy_for_child = NULL;
    region->hidden_from_child = !in_child;
}
