/* The linker sends the core's allocations through heap.c, where they may fail. Ours never do. */
#ifndef TESTS_HEAP_H
#define TESTS_HEAP_H

#include <stdbool.h>
#include <stdlib.h>

void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);

#define malloc __real_malloc
#define calloc __real_calloc

/* Set while the core works for the test itself. */
extern bool heap_sheltered;

size_t heap_in_use(void);

#endif
