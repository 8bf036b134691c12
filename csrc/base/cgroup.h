/* The limits of this process's control groups, version 1 or 2: the tightest of all their
 * ancestors'. */
#ifndef RT_BASE_CGROUP_H
#define RT_BASE_CGROUP_H

#include <stdint.h>

/* In cores. INFINITY if there is none. */
double rt_cgroup_cpu_quota(void);
/* In bytes. UINT64_MAX if there is none. */
uint64_t rt_cgroup_memory_limit(void);

#endif
