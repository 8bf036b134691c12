/*
 * Allocations and registrations that may fail. The pool and the heap here free a block as soon as
 * it is released, so that ASan sees any later use.
 */
#include <errno.h>

#include "world.h"

size_t __sanitizer_get_current_allocated_bytes(void);

bool heap_is_exhausted(void)
{
    if (world.sheltered || !chance(world.faults.heap))
        return false;
    TRACE("    the heap is exhausted");
    return world.starved = true;
}

void *__wrap_malloc(size_t size)
{
    return heap_is_exhausted() ? NULL : malloc(size);
}

void *__wrap_calloc(size_t count, size_t size)
{
    return heap_is_exhausted() ? NULL : calloc(count, size);
}

void *__wrap_realloc(void *data, size_t size)
{
    return heap_is_exhausted() ? NULL : realloc(data, size);
}

size_t heap_in_use(void)
{
    return __sanitizer_get_current_allocated_bytes();
}

/* ---- The pool and the heap ---- */

static rt_list shared = {&shared, &shared};

static rt_region *allocate(rt_region_kind kind, uint64_t size)
{
    rt_region *region = rt_region_new(kind, NULL, size, true);
    if (!region)
        return NULL;
    region->buffer.data = malloc(size);
    rt_list_init(&region->by_age);
    return region;
}

/* A small region is one allocation. A larger one may be registered from an earlier use. */
rt_region *rt_pool_allocate(uint64_t size)
{
    if (size <= RT_SMALL_SIZE) {
        rt_region *small = __wrap_malloc(sizeof *small + size);
        if (small)
            *small = (rt_region){{(char *)(small + 1), size}, RT_REGION_SMALL, .references = 1};
        return small;
    }
    rt_region *region = allocate(RT_REGION_POOL, rt_round_up(size, 16));
    if (region && world.domain && chance(40))
        register_region(region, world.domain);
    return region;
}

rt_region *rt_region_share(size_t size)
{
    static uint64_t last_offset;
    rt_region *region = allocate(RT_REGION_HEAP, size);
    if (!region)
        return NULL;
    region->heap_offset = last_offset += size;
    rt_list_append(&shared, &region->by_age);
    rt_region_list(region);
    return region;
}

rt_region *heap_find(uint64_t offset)
{
    RT_EACH (node, &shared) {
        if (RT_OWNER(node, rt_region, by_age)->heap_offset == offset)
            return rt_region_hold(RT_OWNER(node, rt_region, by_age));
    }
    return NULL;
}

void rt_pool_return(rt_region *region)
{
    rt_list_remove(&region->by_age);
    free(region->buffer.data);
    rt_region_free(region);
}

void rt_heap_return(rt_region *region)
{
    rt_pool_return(region);
}

bool rt_pool_deregister_one(void)
{
    return false;
}

int rt_heap_descriptor(void)
{
    return -1;
}

void rt_pool_before_fork(rt_region *region)
{
    (void)region;
}

void rt_pool_after_fork(rt_region *region, bool in_child)
{
    (void)region, (void)in_child;
}

void rt_heap_before_fork(void)
{
}

void rt_heap_after_fork(bool in_child)
{
    (void)in_child;
}

/* ---- Registrations for one use ---- */

typedef struct passing {
    rt_list node;
    const rt_mr *mr;
    const char *data;
} passing;

static rt_list all_passing = {&all_passing, &all_passing};
static void (*deregister_unwatched[2])(rt_mr *); /* by whether the domain is a joint one */

static void deregister(rt_mr *mr)
{
    RT_EACH (node, &all_passing) {
        if (RT_OWNER(node, passing, node)->mr == mr) {
            rt_list_remove(node);
            free(node);
        }
    }
    deregister_unwatched[mr->domain->part_count > 0](mr);
}

int register_region(rt_region *region, rt_domain *domain)
{
    if (domain->deregister_mr != deregister) {
        deregister_unwatched[domain->part_count > 0] = domain->deregister_mr;
        domain->deregister_mr = deregister;
    }
    transfer *owner = owner_of(region->buffer.data);
    CHECK(owner || region->kind != RT_REGION_BORROWED, "memory is registered after its transfer");
    mock_register_error = !chance(world.faults.registration) ? 0 : chance(50) ? ENOMEM : EFAULT;
    int code = rt_region_register(region, domain);
    if (code || !owner)
        return code;
    owner->registrations++;
    owner->tensor.card_sees = true;
    tensor_reach(&owner->tensor);
    if (region->kind == RT_REGION_BORROWED) {
        passing *made = malloc(sizeof *made);
        *made = (passing){.mr = rt_region_mr(region, domain), .data = region->buffer.data};
        rt_list_append(&all_passing, &made->node);
    }
    return 0;
}

int passing_registrations(rt_buffer block)
{
    int count = 0;
    RT_EACH (node, &all_passing)
        count +=
            (uintptr_t)RT_OWNER(node, passing, node)->data - (uintptr_t)block.data < block.capacity;
    return count;
}
