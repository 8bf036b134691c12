/* Whether this process and its peers on this host can run at the same time. */
#ifndef RT_BASE_CORES_H
#define RT_BASE_CORES_H

#include <sched.h>
#include <stdbool.h>

#include "rdma_transport.h"

typedef struct rt_cores {
    cpu_set_t own;
    bool host_has_one;
    double quota; /* of the control group, which the local peers are taken to share */
    int peers;
    int rivals;                 /* peers that may run on a CPU of ours */
    int rival_use[CPU_SETSIZE]; /* how many rivals may run on each CPU */

    /* What follows from those. */
    bool suffice; /* each of them can have a core at once */
    int spare;    /* beyond its own, in this process's share */
} rt_cores;

void rt_cores_init(rt_cores *cores);
/* A mask of CPUs, the lowest bit of its first byte first. An empty one means the same as ours. */
cpu_set_t rt_cores_read_mask(const rt_cores *cores, rt_bytes mask);
/* `change` is 1 for a peer that has been linked, and -1 for one that has gone. */
void rt_cores_count_peer(rt_cores *cores, const cpu_set_t *peer, int change);

#endif
