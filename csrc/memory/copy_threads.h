/* Threads that share long copies, which one core cannot do at the speed of memory. */
#ifndef RT_MEMORY_COPY_THREADS_H
#define RT_MEMORY_COPY_THREADS_H

#include <sched.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/scale.h"

enum {
    /* A shorter copy is over before a helper has woken. */
    RT_WORTH_SHARING = RT_SCALED(512 << 10),
    RT_MOST_HELPERS = 3,
    RT_SHORTEST_UNCACHED = 4096, /* a shorter copy passes through the caches in any burst */
};

typedef struct rt_copy_task {
    /* Returns 0 or an errno. Called from several threads at once. */
    int (*copy)(const struct rt_copy_task *, size_t offset, size_t length);
    size_t length;
    int helpers;
    /* If not NULL, helpers are called only once this is true. */
    bool (*core_is_free)(const struct rt_copy_task *);
    const cpu_set_t *cpus; /* on which they run */
} rt_copy_task;

/* Returns 0 or an errno, once no thread is copying any more. */
int rt_copy_threads_run(const rt_copy_task *task);
/* Ends the helpers, unless they are at work. The next task starts new ones. */
void rt_copy_threads_stop(void);

/* Part of a `burst` of bytes. One too long to stay in the caches does not pass through them. */
void rt_copy(char *to, const char *from, size_t length, uint64_t burst);
/* The same, but other threads may not see the bytes before this one has called rt_copy_fence. */
void rt_copy_unfenced(char *to, const char *from, size_t length, uint64_t burst);
void rt_copy_fence(uint64_t burst);

#endif
