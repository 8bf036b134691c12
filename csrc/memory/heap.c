/*
 * Shareable memory is carved from one sparse file, whose descriptor peers get when they link.
 * Offsets are never reused, so a peer's mapping cannot go stale, and freeing punches a hole.
 *
 * A forked child maps the file privately, so a hole would show in its arrays. It maps through an
 * open file description of its own, which has a read lock on what it inherited. The kernel drops
 * that lock with the last such mapping, and only then does the parent punch.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/bytes.h"
#include "memory/region.h"

enum {
    RECLAIMED_PER_ALLOCATION = 4,
    RECLAIMED_PER_TRIM = 256,
};

static int heap = -1;
static uint64_t heap_size;

/* A range that this process has freed, and that a child may still map. */
typedef struct freed_range {
    rt_list node;
    uint64_t offset;
    uint64_t size;
} freed_range;

/* All of these are under the memory lock. */
static rt_list freed = {&freed, &freed};
static size_t freed_count;
static int childs_heap = -1;    /* during a fork */
static uint64_t inherited_size; /* no child maps anything beyond */
static uint64_t unlocked_size;  /* a child that got no lock may map anything below */

static struct flock range_lock(short type, uint64_t offset, uint64_t size)
{
    return (struct flock){
        .l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)offset, .l_len = (off_t)size};
}

static bool is_inherited(uint64_t offset, uint64_t size)
{
    struct flock lock = range_lock(F_WRLCK, offset, size);
    return offset < inherited_size &&
           (fcntl(heap, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK);
}

static void punch(int file, uint64_t offset, uint64_t size)
{
    fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size);
}

/* Looks at the `count` ranges that have gone longest without. */
static void reclaim(size_t count)
{
    for (count = rt_min(count, freed_count); count; count--) {
        freed_range *range = RT_FIRST(&freed, freed_range, node);
        rt_list_remove(&range->node);
        if (is_inherited(range->offset, range->size)) {
            rt_list_append(&freed, &range->node);
            continue;
        }
        punch(heap, range->offset, range->size);
        freed_count--;
        free(range);
    }
}

void rt_heap_trim(void)
{
    rt_memory_lock();
    reclaim(RECLAIMED_PER_TRIM);
    rt_memory_unlock();
}

static int open_heap(void)
{
    if (heap >= 0)
        return heap;
    heap = memfd_create("rdma_transport.heap", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (heap >= 0)
        fcntl(heap, F_ADD_SEALS, F_SEAL_SHRINK);
    return heap;
}

int rt_heap_descriptor(void)
{
    rt_memory_lock();
    int descriptor = open_heap();
    rt_memory_unlock();
    return descriptor;
}

static char *map_more(uint64_t size, uint64_t *offset)
{
    if (open_heap() < 0 || ftruncate(heap, (off_t)(heap_size + size)) != 0)
        return MAP_FAILED;
    *offset = heap_size;
    heap_size += size;
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, heap, (off_t)*offset);
}

rt_region *rt_region_share(size_t size)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    /* The kernel would grant any size, and kill the process when it is touched. */
    if (size / page >= (uint64_t)sysconf(_SC_PHYS_PAGES))
        return NULL;
    uint64_t capacity = rt_round_up(rt_max(size, 1), page);
    rt_region *region = rt_region_new(RT_REGION_HEAP, NULL, capacity, true);
    if (!region)
        return NULL;
    rt_memory_lock();
    reclaim(RECLAIMED_PER_ALLOCATION);
    region->buffer.data = map_more(capacity, &region->heap_offset);
    rt_memory_unlock();
    if (region->buffer.data == MAP_FAILED) {
        rt_region_free(region);
        return NULL;
    }
    madvise(region->buffer.data, capacity, MADV_HUGEPAGE);
    rt_region_list(region);
    return region;
}

/* False if the pages must stay for a child. Without memory for the record, they stay for good. */
static bool may_punch_now(uint64_t offset, uint64_t size)
{
    if (offset < unlocked_size)
        return false;
    if (!is_inherited(offset, size))
        return true;
    freed_range *range = malloc(sizeof *range);
    if (range) {
        *range = (freed_range){.offset = offset, .size = size};
        rt_list_append(&freed, &range->node);
        freed_count++;
    }
    return false;
}

void rt_heap_return(rt_region *region)
{
    rt_buffer pages = region->buffer;
    uint64_t offset = region->heap_offset;
    bool ours = region->kind == RT_REGION_HEAP;
    rt_region_free(region);
    munmap(pages.data, pages.capacity);
    rt_memory_lock();
    bool now = ours && may_punch_now(offset, pages.capacity);
    rt_memory_unlock();
    if (now)
        punch(heap, offset, pages.capacity);
}

/* ---- Fork ---- */

/* The lock is taken here, since the parent may free an array before the child has run. */
void rt_heap_before_fork(void)
{
    if (!heap_size)
        return;
    reclaim(freed_count);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", heap);
    childs_heap = open(path, O_RDONLY | O_CLOEXEC);
    inherited_size = heap_size;
    struct flock lock = range_lock(F_RDLCK, 0, heap_size);
    if (fcntl(childs_heap, F_OFD_SETLK, &lock) != 0)
        unlocked_size = heap_size;
    /* Otherwise children whose lives overlap would keep these for ever. */
    RT_EACH (node, &freed) {
        const freed_range *range = RT_OWNER(node, freed_range, node);
        lock = range_lock(F_UNLCK, range->offset, range->size);
        fcntl(childs_heap, F_OFD_SETLK, &lock);
    }
}

/* In a forked child, whose writes must not reach the parent. */
void rt_heap_disown(rt_region *region)
{
    mmap(region->buffer.data, region->buffer.capacity, PROT_READ | PROT_WRITE,
         MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, childs_heap >= 0 ? childs_heap : heap,
         (off_t)region->heap_offset);
    region->kind = RT_REGION_INHERITED;
}

void rt_heap_after_fork(bool in_child)
{
    if (childs_heap >= 0)
        close(childs_heap);
    childs_heap = -1;
    if (!in_child)
        return;
    if (heap >= 0)
        close(heap);
    heap = -1;
    heap_size = inherited_size = unlocked_size = freed_count = 0;
    RT_EACH (node, &freed)
        free(RT_OWNER(node, freed_range, node));
    rt_list_init(&freed);
}
