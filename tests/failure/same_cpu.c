/* Preloaded, it says that every thread is on one CPU, and prints the masks that threads are given.
 */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

int sched_getcpu(void)
{
    return atoi(getenv("SAME_CPU"));
}

int sched_setaffinity(pid_t thread, size_t size, const cpu_set_t *mask)
{
    (void)thread, (void)size;
    dprintf(1, "%d %d\n", CPU_COUNT(mask), CPU_ISSET(sched_getcpu(), mask));
    return 0;
}
