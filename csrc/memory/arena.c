#include "memory/arena.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/bytes.h"

static uint64_t page_size;
static uint64_t allocated_bytes;

void rt_allocator_init(rt_allocator *allocator, bool (*map)(rt_arena *), bool reuses_slots)
{
    page_size = (uint64_t)sysconf(_SC_PAGESIZE);
    allocator->map = map;
    allocator->reuses_slots = reuses_slots;
    rt_list_init(&allocator->arenas);
    for (int index = 0; index < RT_SIZE_CLASSES; index++)
        rt_list_init(&allocator->classes[index].with_free_slots);
}

/* Four classes to each doubling, so that at most a fifth of a slot is spare. */
unsigned rt_size_class_of(uint64_t size, uint64_t *slot_size)
{
    uint64_t last = rt_round_up(size, page_size) - 1;
    unsigned shift = 61 - (unsigned)__builtin_clzll(last);
    *slot_size = ((last >> shift) + 1) << shift;
    return 4 * shift + (unsigned)(last >> shift) % 4;
}

static void release(rt_arena *arena)
{
    if (--arena->references)
        return;
    rt_list_remove(&arena->of_allocator);
    rt_list_remove(&arena->of_class);
    munmap(arena->data, arena->size);
    free(arena);
}

static bool open_arena(rt_allocator *allocator, rt_size_class *class, uint64_t slot_size,
                       size_t slots)
{
    rt_arena *arena =
        malloc(sizeof *arena + (allocator->reuses_slots ? slots : 0) * sizeof(uint32_t));
    if (!arena)
        return false;
    *arena = (rt_arena){
        .class = class, .size = slots * slot_size, .slot_size = slot_size, .references = 1};
    if (!allocator->map(arena)) {
        free(arena);
        return false;
    }
    /* Huge pages under small slots would bring their freed neighbours back into memory. */
    madvise(arena->data, arena->size, slot_size >= RT_HUGE_PAGE ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    rt_list_append(&allocator->arenas, &arena->of_allocator);
    rt_list_init(&arena->of_class);
    class->open = arena;
    return true;
}

static void close_arena(rt_size_class *class)
{
    if (class->open)
        release(class->open);
    class->open = NULL;
}

void rt_allocator_retire(rt_allocator *allocator)
{
    for (int index = 0; index < RT_SIZE_CLASSES; index++)
        close_arena(&allocator->classes[index]);
    RT_EACH (node, &allocator->arenas)
        rt_list_remove(node);
}

uint64_t rt_allocated_bytes(void)
{
    return allocated_bytes;
}

static bool take_slot(rt_allocator *allocator, rt_region *region)
{
    uint64_t slot_size;
    rt_size_class *class =
        &allocator->classes[rt_size_class_of(region->buffer.capacity, &slot_size)];
    rt_arena *arena = RT_FIRST(&class->with_free_slots, rt_arena, of_class);
    if (arena) {
        region->buffer.data = arena->data + arena->free_slots[--arena->free_count] * slot_size;
        if (!arena->free_count)
            rt_list_remove(&arena->of_class);
    } else {
        /* A class grows by a quarter, or by one slot if address space is short. */
        size_t slots = rt_min(class->blocks / 4, RT_LARGEST_ARENA / slot_size);
        if (!class->open && !(slots > 1 && open_arena(allocator, class, slot_size, slots)) &&
            !open_arena(allocator, class, slot_size, 1))
            return false;
        arena = class->open;
        region->buffer.data = arena->data + arena->used;
        arena->used += slot_size;
    }
    region->arena = arena;
    arena->references++;
    class->blocks++;
    allocated_bytes += slot_size;
    if (arena == class->open && arena->used == arena->size)
        close_arena(class);
    return true;
}

rt_region *rt_arena_allocate(rt_allocator *allocator, rt_region_kind kind, uint64_t capacity)
{
    rt_region *region = rt_region_new(kind, NULL, capacity, true);
    rt_memory_lock();
    bool taken = region && take_slot(allocator, region);
    rt_memory_unlock();
    if (taken)
        return region;
    free(region);
    return NULL;
}

void rt_arena_free(rt_allocator *allocator, rt_region *region)
{
    rt_arena *arena = region->arena;
    rt_size_class *class = arena->class;
    char *data = region->buffer.data;
    rt_region_free(region);
    /* Unmapping one slot would split the mapping in two. */
    madvise(data, arena->slot_size, MADV_DONTNEED);
    rt_memory_lock();
    if (allocator->reuses_slots) {
        if (!arena->free_count)
            rt_list_append(&class->with_free_slots, &arena->of_class);
        arena->free_slots[arena->free_count++] =
            (uint32_t)((uint64_t)(data - arena->data) / arena->slot_size);
    }
    allocated_bytes -= arena->slot_size;
    release(arena);
    if (!--class->blocks)
        close_arena(class);
    rt_memory_unlock();
}
