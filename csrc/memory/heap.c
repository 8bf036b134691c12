/*
 * The heap: shareable memory, from one sparse file whose descriptor peers get when they link.
 * Offsets are never reused, so a peer's mapping cannot go stale, and freeing punches a hole.
 *
 * A forked child maps the file privately, so a hole would show in its arrays. It maps through an
 * open file description of its own, with a read lock on the byte whose offset is the fork's number.
 * The kernel drops that lock with the last such mapping. The parent punches out an array only when
 * no fork that happened during the array's life holds its lock.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/bytes.h"
#include "memory/arena.h"
#include "memory/region.h"

enum {
    RECLAIMED_PER_ALLOCATION = 4,
    RECLAIMED_PER_TRIM = 256,
};

/* A range that this process has freed, and the forks that inherited it. */
typedef struct freed_range {
    rt_list node;
    uint64_t offset;
    uint64_t size;
    uint64_t first_fork;
    uint64_t fork_count;
} freed_range;

/* All of these are under the memory lock. */
static int heap = -1;
static uint64_t heap_size;
static rt_allocator allocator;
static rt_list freed = {&freed, &freed};
static size_t freed_count;
static int childs_heap = -1;    /* during a fork */
static uint64_t forks;          /* the next one's number */
static uint64_t unlocked_forks; /* a child of a fork below this may have got no lock */

static struct flock fork_lock(short type, uint64_t first, uint64_t count)
{
    return (struct flock){
        .l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)first, .l_len = (off_t)count};
}

static bool is_inherited(const freed_range *range)
{
    struct flock lock = fork_lock(F_WRLCK, range->first_fork, range->fork_count);
    return range->fork_count && (fcntl(heap, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK);
}

static void punch(const freed_range *range)
{
    fallocate(heap, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)range->offset,
              (off_t)range->size);
}

/* Checks the `count` ranges that have waited longest, and punches out those that no child maps. */
static void reclaim(size_t count)
{
    for (count = rt_min(count, freed_count); count; count--) {
        freed_range *range = RT_FIRST(&freed, freed_range, node);
        rt_list_remove(&range->node);
        if (is_inherited(range)) {
            rt_list_append(&freed, &range->node);
            continue;
        }
        punch(range);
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

/* Large slots are whole huge pages. A shared one would refill part of a hole, and never go. */
static uint64_t slot_alignment(uint64_t size)
{
    return size >= RT_HUGE_PAGE ? RT_HUGE_PAGE : 1;
}

static bool map_arena(rt_arena *arena)
{
    arena->offset = rt_round_up(heap_size, slot_alignment(arena->slot_size));
    if (open_heap() < 0 || ftruncate(heap, (off_t)(arena->offset + arena->size)) != 0)
        return false;
    heap_size = arena->offset + arena->size;
    arena->data =
        mmap(NULL, arena->size, PROT_READ | PROT_WRITE, MAP_SHARED, heap, (off_t)arena->offset);
    return arena->data != MAP_FAILED;
}

__attribute__((constructor)) static void init_heap(void)
{
    rt_allocator_init(&allocator, map_arena, false);
}

rt_region *rt_region_share(size_t size)
{
    if (rt_exceeds_memory(size))
        return NULL;
    uint64_t capacity = rt_round_up(rt_max(size, 1), (uint64_t)sysconf(_SC_PAGESIZE));
    rt_memory_lock();
    reclaim(RECLAIMED_PER_ALLOCATION);
    uint64_t first_fork = forks;
    rt_memory_unlock();
    rt_region *region = rt_pool_allocate_fresh(&allocator, RT_REGION_HEAP,
                                               rt_round_up(capacity, slot_alignment(capacity)));
    if (!region)
        return NULL;
    region->buffer.capacity = capacity;
    region->heap_offset =
        region->arena->offset + (uint64_t)(region->buffer.data - region->arena->data);
    region->first_fork = first_fork;
    rt_region_list(region);
    return region;
}

/* False if the pages must stay for a child. Without memory for the record, they stay for good. */
static bool may_punch_now(freed_range *range)
{
    if (range->first_fork < unlocked_forks)
        return false;
    range->fork_count = forks - range->first_fork;
    if (!is_inherited(range))
        return true;
    freed_range *record = malloc(sizeof *record);
    if (record) {
        *record = *range;
        rt_list_append(&freed, &record->node);
        freed_count++;
    }
    return false;
}

void rt_heap_return(rt_region *region)
{
    freed_range range = {.offset = region->heap_offset,
                         .size = region->arena->slot_size,
                         .first_fork = region->first_fork};
    bool ours = region->kind == RT_REGION_HEAP;
    rt_arena_free(&allocator, region);
    rt_memory_lock();
    bool now = ours && may_punch_now(&range);
    rt_memory_unlock();
    if (now)
        punch(&range);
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
    struct flock lock = fork_lock(F_RDLCK, forks++, 1);
    if (fcntl(childs_heap, F_OFD_SETLK, &lock) != 0)
        unlocked_forks = forks;
}

/* In a forked child, whose writes must not reach the parent. */
static void make_arenas_private(void)
{
    RT_EACH (node, &allocator.arenas) {
        const rt_arena *arena = RT_OWNER(node, rt_arena, of_allocator);
        mmap(arena->data, arena->size, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, childs_heap >= 0 ? childs_heap : heap,
             (off_t)arena->offset);
    }
    rt_allocator_retire(&allocator);
}

void rt_heap_after_fork(bool in_child)
{
    if (in_child)
        make_arenas_private();
    if (childs_heap >= 0)
        close(childs_heap);
    childs_heap = -1;
    if (!in_child)
        return;
    if (heap >= 0)
        close(heap);
    heap = -1;
    heap_size = freed_count = 0;
    RT_EACH (node, &freed)
        free(RT_OWNER(node, freed_range, node));
    rt_list_init(&freed);
}
