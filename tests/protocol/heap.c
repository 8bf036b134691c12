#include "world.h"

void *__real_realloc(void *data, size_t size);
size_t __sanitizer_get_current_allocated_bytes(void);

bool heap_sheltered;

static bool is_exhausted(void)
{
    if (heap_sheltered || !world.habits.exhaust || !chance(world.habits.exhaust))
        return false;
    TRACE("    the heap is exhausted");
    world.starved = true;
    return true;
}

void *__wrap_malloc(size_t size)
{
    return is_exhausted() ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size)
{
    return is_exhausted() ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *data, size_t size)
{
    return is_exhausted() ? NULL : __real_realloc(data, size);
}

size_t heap_in_use(void)
{
    return __sanitizer_get_current_allocated_bytes();
}
