/*
 * Shareable memory is carved from one sparse file, whose descriptor peers get when they link.
 * Offsets are never reused, so a peer's mapping cannot go stale, and freeing punches a hole.
 */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "memory/region.h"
#include "util/bytes.h"

static int heap = -1;
static uint64_t heap_size;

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

void rt_heap_return(rt_region *region)
{
    rt_buffer pages = region->buffer;
    bool ours = region->kind == RT_REGION_HEAP;
    rt_region_free(region);
    if (ours)
        madvise(pages.data, pages.capacity, MADV_REMOVE);
    munmap(pages.data, pages.capacity);
}

/* In a forked child, whose writes must not reach the parent. */
void rt_heap_disown(rt_region *region)
{
    mmap(region->buffer.data, region->buffer.capacity, PROT_READ | PROT_WRITE,
         MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, heap, (off_t)region->heap_offset);
    region->kind = RT_REGION_INHERITED;
}

void rt_heap_forget(void)
{
    if (heap >= 0)
        close(heap);
    heap = -1;
    heap_size = 0;
}
