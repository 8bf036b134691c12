/* Cases for the pool, the heap and the index of regions. The argument names one. */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/cgroup.h"
#include "memory/arena.h"
#include "support/check.h"

enum {
    MIB = 1 << 20,
    CGROUP_LIMIT = 256 * MIB,
    BLOCK = 64 << 10,
    FILL = 0x5a,
};

static uint64_t cgroup_limit = CGROUP_LIMIT;

uint64_t rt_cgroup_memory_limit(void)
{
    return cgroup_limit;
}

static bool is_resident(void *page)
{
    unsigned char state;
    return mincore(page, 1, &state) == 0 && state & 1;
}

static rt_region *filled(rt_region *region)
{
    EXPECT(region);
    memset(region->buffer.data, FILL, region->buffer.capacity);
    return region;
}

/* ---- A device that hides registered pages from a child, as on older kernels ---- */

static int mock_register(rt_domain *domain, const rt_region *region, rt_mr *mr)
{
    (void)domain;
    *mr = (rt_mr){.handle = (void *)&region->buffer};
    region->buffer.data[0] = FILL;
    return madvise(region->buffer.data, region->buffer.capacity, MADV_DONTFORK) ? errno : 0;
}

static void mock_deregister(rt_mr *mr)
{
    const rt_buffer *pages = mr->handle;
    CHECK(is_resident(pages->data) && pages->data[0] == FILL, "a registration outlived its pages");
    EXPECT(madvise(pages->data, pages->capacity, MADV_DOFORK) == 0);
}

static rt_domain device = {mock_register, mock_deregister, .own_pages_only = true};

/* ---- Cases ---- */

static void the_cgroup_limits_idle_blocks(void)
{
    enum {
        COUNT = CGROUP_LIMIT / 4 / MIB
    };
    rt_region *blocks[COUNT];
    char *data[COUNT];
    for (int index = 0; index < COUNT; index++)
        data[index] = (blocks[index] = filled(rt_pool_allocate(MIB)))->buffer.data;
    for (int index = 0; index < COUNT; index++)
        rt_region_release(blocks[index]);
    for (int index = 0; index < COUNT; index++)
        EXPECT(is_resident(data[index]) == (index >= COUNT / 2));

    /* What is in use leaves less for idle blocks, and a block too large to keep evicts none. */
    rt_region *large = rt_pool_allocate(CGROUP_LIMIT / 2);
    EXPECT(large && rt_region_share(CGROUP_LIMIT / 4));
    rt_region_release(large);
    for (int index = 0; index < COUNT; index++)
        EXPECT(!rt_region_find(data[index], MIB, false) == (index < COUNT - COUNT / 8));
}

static void what_exceeds_the_cgroups_limit_is_refused(void)
{
    EXPECT(!rt_region_share(CGROUP_LIMIT) && !rt_pool_allocate(CGROUP_LIMIT));
    EXPECT(!rt_region_share(SIZE_MAX) && !rt_pool_allocate(UINT64_MAX));
    EXPECT(rt_region_share(CGROUP_LIMIT - 1) && rt_pool_allocate(CGROUP_LIMIT - 1));
    cgroup_limit *= 2;
    EXPECT(rt_region_share(CGROUP_LIMIT) && rt_pool_allocate(CGROUP_LIMIT));
}

static void a_block_is_reused_warm_and_its_slot_afterwards(void)
{
    rt_region *blocks[100];
    for (int index = 0; index < 100; index++)
        blocks[index] = filled(rt_pool_allocate(BLOCK));
    char *data = blocks[80]->buffer.data;
    EXPECT(rt_region_register(blocks[80], &device) == 0);
    rt_region_release(blocks[80]);
    rt_region *warm = rt_pool_allocate(BLOCK);
    EXPECT(warm->buffer.data == data && data[1] == FILL && rt_region_mr(warm, &device));

    rt_region_release(warm);
    rt_pool_trim(0);
    EXPECT(!is_resident(data) && rt_mr_count() == 0 && !rt_region_find(data, 1, false));
    rt_region *cold = rt_pool_allocate(BLOCK);
    EXPECT(cold->buffer.data == data && data[1] == 0 && !rt_region_mr(cold, &device));
    EXPECT(data[-1] == FILL || data[BLOCK] == FILL);
}

/* A remote key covers a region's capacity, and a peer may still map a freed offset. */
static void a_shared_array_has_only_its_own_pages_and_a_new_offset(void)
{
    uint64_t size = 9 * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t end = 0;
    for (int index = 0; index < 200; index++) {
        rt_region *region = filled(rt_region_share(size - 1));
        EXPECT(region->buffer.capacity == size && region->heap_offset >= end);
        end = region->heap_offset + size;
        EXPECT(rt_region_register(region, &device) == 0);
        if (index % 2)
            rt_region_release(region);
    }
    EXPECT(rt_mr_count() == 100);
}

static void large_shared_arrays_have_no_huge_page_in_common(void)
{
    for (int index = 0; index < 20; index++) {
        EXPECT(rt_region_share(1));
        rt_region *region = rt_region_share(3 * MIB);
        EXPECT(region->heap_offset % RT_HUGE_PAGE == 0 && region->buffer.capacity == 3 * MIB);
        EXPECT(region->arena->slot_size % RT_HUGE_PAGE == 0);
    }
}

static bool has_flag(const void *address, const char *flag)
{
    FILE *maps = fopen("/proc/self/smaps", "r");
    char line[512];
    bool inside = false;
    while (fgets(line, sizeof line, maps) && !(inside && strstr(line, "VmFlags:"))) {
        unsigned long start, end;
        if (sscanf(line, "%lx-%lx ", &start, &end) == 2)
            inside = start <= (uintptr_t)address && (uintptr_t)address < end;
    }
    fclose(maps);
    return strstr(line, flag) != NULL;
}

static void only_large_blocks_ask_for_huge_pages(void)
{
    bool supported = access("/sys/kernel/mm/transparent_hugepage", F_OK) == 0;
    for (int index = 0; index < 20; index++) {
        char *large = rt_pool_allocate(4 * MIB)->buffer.data;
        EXPECT((uintptr_t)large % RT_HUGE_PAGE == 0 && has_flag(large, " hg") == supported);
        EXPECT(has_flag(rt_pool_allocate(MIB)->buffer.data, " nh") == supported);
    }
}

static void hidden_registrations_are_bounded_and_a_child_has_their_pages(void)
{
    enum {
        COUNT = 8200,
        REGISTERED = 8192,
    };
    static rt_region *blocks[COUNT];
    for (int index = 0; index < COUNT; index++) {
        blocks[index] = rt_pool_allocate(RT_SMALL_SIZE + 1);
        blocks[index]->buffer.data[1] = (char)index;
        EXPECT(rt_region_register(blocks[index], &device) == (index < REGISTERED ? 0 : EOPNOTSUPP));
    }
    rt_region_release(blocks[0]);
    EXPECT(rt_region_register(blocks[REGISTERED], &device) == 0);
    pid_t child = fork();
    for (int index = 1; index < COUNT; index++)
        EXPECT(blocks[index]->buffer.data[1] == (char)index);
    if (!child)
        _exit(0);
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
}

static rt_buffer random_span(void)
{
    uintptr_t start = (uintptr_t)1 << 40 | (uintptr_t)random() % (64 * MIB);
    return (rt_buffer){(char *)start, (uint64_t)random() % ((uint64_t)1 << random() % 22)};
}

static bool covers(const rt_region *region, rt_buffer span, bool writing)
{
    uintptr_t start = (uintptr_t)region->buffer.data;
    return start <= (uintptr_t)span.data && (region->writable || !writing) &&
           (uintptr_t)span.data + span.capacity <= start + region->buffer.capacity;
}

static void overlapping_regions_are_found_as_by_a_full_search(void)
{
    enum {
        COUNT = 1000,
        ROUNDS = 20000,
    };
    rt_region *regions[COUNT] = {0};
    int hits = 0;
    for (int round = 0; round < ROUNDS; round++) {
        rt_region **place = &regions[round % COUNT];
        if (*place)
            rt_region_forget(*place);
        rt_buffer span = random_span();
        *place = rt_region_adopt(span.data, span.capacity, random() % 2);

        span = round % 10 ? random_span() : span;
        bool writing = random() % 2;
        bool covered = false;
        for (int index = 0; index < COUNT && regions[index]; index++)
            covered |= covers(regions[index], span, writing);
        rt_region *found = rt_region_find(span.data, span.capacity, writing);
        EXPECT(found ? covers(found, span, writing) : !covered);
        hits += covered;
        rt_region_release(found);
    }
    EXPECT(hits > ROUNDS / 4 && hits < 3 * ROUNDS / 4);
}

#define CASE(name) {#name, name}

static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(the_cgroup_limits_idle_blocks),
    CASE(what_exceeds_the_cgroups_limit_is_refused),
    CASE(a_block_is_reused_warm_and_its_slot_afterwards),
    CASE(a_shared_array_has_only_its_own_pages_and_a_new_offset),
    CASE(large_shared_arrays_have_no_huge_page_in_common),
    CASE(only_large_blocks_ask_for_huge_pages),
    CASE(hidden_registrations_are_bounded_and_a_child_has_their_pages),
    CASE(overlapping_regions_are_found_as_by_a_full_search),
};

int main(int count, char **arguments)
{
    for (size_t index = 0; count == 2 && index < sizeof cases / sizeof *cases; index++) {
        if (strcmp(arguments[1], cases[index].name) == 0) {
            cases[index].run();
            return 0;
        }
    }
    fail(__FILE__, __LINE__, "no such case");
}
