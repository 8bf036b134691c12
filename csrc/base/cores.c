#include "base/cores.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

#include "base/cgroup.h"

static void conclude(rt_cores *cores)
{
    int own = CPU_COUNT(&cores->own);
    int shared = own;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        shared += cores->rival_use[cpu] && !CPU_ISSET(cpu, &cores->own);
    double quota_each = cores->quota / (cores->peers + 1);
    cores->suffice = cores->rivals < shared && quota_each >= 1 && !cores->host_has_one;
    cores->spare = (int)fmax(fmin(own / (cores->rivals + 1), quota_each) - 1, 0);
}

void rt_cores_init(rt_cores *cores)
{
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    *cores = (rt_cores){.host_has_one = online == 1, .quota = rt_cgroup_cpu_quota()};
    /* That fails on a host with more CPUs than a set holds. */
    if (sched_getaffinity(0, sizeof cores->own, &cores->own) != 0)
        memset(&cores->own, 0xff, sizeof cores->own);
    conclude(cores);
}

cpu_set_t rt_cores_read_mask(const rt_cores *cores, rt_bytes mask)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    for (size_t cpu = 0; cpu < CPU_SETSIZE && cpu / 8 < mask.length; cpu++) {
        if (mask.data[cpu / 8] >> cpu % 8 & 1)
            CPU_SET(cpu, &set);
    }
    return CPU_COUNT(&set) ? set : cores->own;
}

void rt_cores_count_peer(rt_cores *cores, const cpu_set_t *peer, int change)
{
    cpu_set_t common;
    CPU_AND(&common, &cores->own, peer);
    cores->peers += change;
    if (CPU_COUNT(&common)) {
        cores->rivals += change;
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
            cores->rival_use[cpu] += CPU_ISSET(cpu, peer) ? change : 0;
    }
    conclude(cores);
}
