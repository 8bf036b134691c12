/*
 * An arena is one mapping, cut into slots of one size class. The kernel allows a process only about
 * 65,000 mappings, so blocks cannot each have their own.
 */
#ifndef RT_MEMORY_ARENA_H
#define RT_MEMORY_ARENA_H

#include "memory/region.h"

enum {
    RT_HUGE_PAGE = 2 << 20,
    RT_LARGEST_ARENA = 64 << 20, /* unless it has a single slot */
    RT_SIZE_CLASSES = 4 * 64,
};

typedef struct rt_arena {
    rt_list of_allocator;
    rt_list of_class; /* while it has free slots */
    struct rt_size_class *class;
    char *data;
    uint64_t size;
    uint64_t offset; /* in the file that it maps, if any */
    uint64_t slot_size;
    uint64_t used;     /* no slot beyond these bytes has been handed out */
    size_t references; /* one for each block, and one while it is open */
    size_t free_count;
    uint32_t free_slots[];
} rt_arena;

typedef struct rt_size_class {
    rt_list with_free_slots;
    rt_arena *open; /* the one with slots that were never used */
    size_t blocks;  /* slots that hold a region */
} rt_size_class;

/* The arenas of one kind of memory: the pool's or the heap's. */
struct rt_allocator {
    /* Maps `size` bytes, and sets `data` and `offset`. Called under the memory lock. */
    bool (*map)(rt_arena *);
    bool reuses_slots;
    rt_list arenas;
    rt_size_class classes[RT_SIZE_CLASSES];
};

/* Returns the index of the size's class. */
unsigned rt_size_class_of(uint64_t size, uint64_t *slot_size);

void rt_allocator_init(rt_allocator *allocator, bool (*map)(rt_arena *), bool reuses_slots);
/* Closes and unlists every arena, so that its unused slots stay so. Under the memory lock. */
void rt_allocator_retire(rt_allocator *allocator);

/* The bytes in all allocators' slots that hold a region. Under the memory lock. */
uint64_t rt_allocated_bytes(void);
/* A new region in a slot. It is not listed yet. */
rt_region *rt_arena_allocate(rt_allocator *allocator, rt_region_kind kind, uint64_t capacity);
/* Frees the region, its registrations and then its pages. */
void rt_arena_free(rt_allocator *allocator, rt_region *region);

#endif
