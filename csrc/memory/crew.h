/* Threads that share long copies, which one core cannot do at the speed of memory. */
#ifndef RT_MEMORY_CREW_H
#define RT_MEMORY_CREW_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    /* A shorter copy is over before a helper has woken. */
    RT_WORTH_SHARING = 512 << 10,
    RT_MOST_HELPERS = 3,
};

typedef struct rt_chore {
    /* Returns 0 or an errno. Called from several threads at once. */
    int (*copy)(const struct rt_chore *, size_t offset, size_t length);
    size_t length;
    int helpers;
    /* If not NULL, helpers are called only once this is true. */
    bool (*core_is_free)(const struct rt_chore *);
} rt_chore;

/* Returns 0 or an errno, once no thread is copying any more. */
int rt_crew_run(const rt_chore *chore);
/* Ends the helpers, unless they are at work. The next chore starts new ones. */
void rt_crew_disband(void);

/* Part of a `burst` of bytes. One too long to stay in the caches does not pass through them. */
void rt_copy(char *to, const char *from, size_t length, uint64_t burst);

#endif
