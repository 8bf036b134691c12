/* Fresh pages are several times slower to fill than used ones, and need registering again. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/bytes.h"
#include "base/clock.h"
#include "memory/region.h"

enum {
    ALIGNMENT = 64,
    HUGE_PAGE = 2 << 20,
    CLASSES = 4 * 64,
};

static struct {
    rt_list by_class[CLASSES];
    rt_list by_age;
    uint64_t kept;
    uint64_t limit;
    uint64_t page;
} pool;

__attribute__((constructor)) static void init_pool(void)
{
    for (int index = 0; index < CLASSES; index++)
        rt_list_init(&pool.by_class[index]);
    rt_list_init(&pool.by_age);
    pool.page = (uint64_t)sysconf(_SC_PAGESIZE);
    pool.limit = rt_min((uint64_t)sysconf(_SC_PHYS_PAGES) * pool.page / 8, (uint64_t)2 << 30);
}

/* Four classes to each doubling, so that at most a fifth of a block is spare. */
static unsigned class_of(uint64_t size, uint64_t *capacity)
{
    uint64_t last = rt_round_up(size, pool.page) - 1;
    unsigned shift = 61 - (unsigned)__builtin_clzll(last);
    *capacity = ((last >> shift) + 1) << shift;
    return 4 * shift + (unsigned)(last >> shift) % 4;
}

static rt_region *allocate_small(uint64_t size)
{
    rt_region *region = malloc(sizeof *region + ALIGNMENT + size);
    if (!region)
        return NULL;
    char *data = (char *)(region + 1) + -(uintptr_t)(region + 1) % ALIGNMENT;
    *region = (rt_region){.buffer = {data, size}, .kind = RT_REGION_SMALL, .references = 1};
    return region;
}

static char *map_pages(uint64_t capacity)
{
    uint64_t slack = capacity >= HUGE_PAGE ? HUGE_PAGE : 0;
    char *start =
        mmap(NULL, capacity + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    if (!slack)
        return start;
    uint64_t before = -(uintptr_t)start % HUGE_PAGE;
    if (before)
        munmap(start, before);
    munmap(start + before + capacity, slack - before);
    madvise(start + before, capacity, MADV_HUGEPAGE);
    return start + before;
}

static void take_out(rt_region *region)
{
    rt_list_remove(&region->by_class);
    rt_list_remove(&region->by_age);
    pool.kept -= region->buffer.capacity;
}

static rt_region *allocate_fresh(uint64_t capacity)
{
    char *data = map_pages(capacity);
    if (!data)
        return NULL;
    rt_region *region = rt_region_new(RT_REGION_POOL, data, capacity, true);
    if (region)
        rt_region_list(region);
    else
        munmap(data, capacity);
    return region;
}

rt_region *rt_pool_allocate(uint64_t size)
{
    if (size <= RT_SMALL_SIZE)
        return allocate_small(size);
    uint64_t capacity;
    rt_list *class = &pool.by_class[class_of(size, &capacity)];
    rt_memory_lock();
    rt_region *region = RT_FIRST(class, rt_region, by_class);
    if (region) {
        take_out(region);
        rt_region_hold(region);
    }
    rt_memory_unlock();
    return region ? region : allocate_fresh(capacity);
}

static void unmap(rt_region *region)
{
    rt_buffer pages = region->buffer;
    rt_region_free(region);
    munmap(pages.data, pages.capacity);
}

/* Evicts while the pool is over its limit or its oldest block was idle by `cutoff`. */
static void evict(double cutoff)
{
    for (;;) {
        rt_memory_lock();
        rt_region *oldest = RT_FIRST(&pool.by_age, rt_region, by_age);
        bool due = oldest && (pool.kept > pool.limit || oldest->idle_since <= cutoff);
        if (due)
            take_out(oldest);
        rt_memory_unlock();
        if (!due)
            return;
        unmap(oldest);
    }
}

void rt_pool_return(rt_region *region)
{
    uint64_t capacity;
    rt_list *class = &pool.by_class[class_of(region->buffer.capacity, &capacity)];
    region->idle_since = rt_now();
    rt_memory_lock();
    rt_list_prepend(class, &region->by_class);
    /* A block too large to keep goes first, and leaves the others be. */
    if (capacity > pool.limit)
        rt_list_prepend(&pool.by_age, &region->by_age);
    else
        rt_list_append(&pool.by_age, &region->by_age);
    pool.kept += capacity;
    bool over = pool.kept > pool.limit;
    rt_memory_unlock();
    if (over)
        evict(0);
}

void rt_pool_trim(double age)
{
    evict(rt_now() - age);
    rt_heap_trim();
}

bool rt_pool_deregister_one(void)
{
    rt_region *found = NULL;
    rt_memory_lock();
    for (rt_list *node = pool.by_age.next; node != &pool.by_age && !found; node = node->next) {
        if (RT_OWNER(node, rt_region, by_age)->mrs)
            found = RT_OWNER(node, rt_region, by_age);
    }
    if (found)
        take_out(found);
    rt_memory_unlock();
    if (found)
        unmap(found);
    return found != NULL;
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
