/*
 * Prints what the engine concludes from CPU masks and from the control group's limits.
 *
 *     cores ROOT OWN PEER...     masks in hexadecimal; ROOT stands for / in the paths that are read
 */
#include "base/cores.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/cgroup.h"

static const char *root;
static uint64_t own;

FILE *__real_fopen(const char *path, const char *mode);

FILE *__wrap_fopen(const char *path, const char *mode)
{
    char moved[8192];
    snprintf(moved, sizeof moved, "%s%s", root, path);
    return __real_fopen(moved, mode);
}

long __wrap_sysconf(int name)
{
    (void)name;
    return 64;
}

int __wrap_sched_getaffinity(pid_t process, size_t size, cpu_set_t *allowed)
{
    (void)process;
    CPU_ZERO_S(size, allowed);
    for (int cpu = 0; cpu < 64; cpu++) {
        if (own >> cpu & 1)
            CPU_SET_S(cpu, size, allowed);
    }
    return 0;
}

static void count_peers(rt_cores *cores, char **masks, int change)
{
    for (; *masks; masks++) {
        uint64_t mask = strtoull(*masks, NULL, 16);
        cpu_set_t peer = rt_cores_read_mask(cores, (rt_bytes){(const char *)&mask, sizeof mask});
        rt_cores_count_peer(cores, &peer, change);
    }
}

int main(int argc, char **argv)
{
    if (argc < 3)
        return 2;
    root = argv[1];
    own = strtoull(argv[2], NULL, 16);
    rt_cores cores;
    rt_cores_init(&cores);
    /* Peers that have gone must leave no trace. */
    for (int change = 1, round = 0; round < 3; change = -change, round++)
        count_peers(&cores, argv + 3, change);
    printf("%d %d %g %llu\n", cores.suffice, cores.spare, cores.quota,
           (unsigned long long)rt_cgroup_memory_limit());
    return 0;
}
