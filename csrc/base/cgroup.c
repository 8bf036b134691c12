#include "base/cgroup.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

/* Reads the limit in one group's folder. INFINITY if it has none. */
typedef double limit_reader(const char *folder);

/* The first two numbers in a file. One that is absent, negative or "max" is INFINITY. */
static double read_numbers(const char *folder, const char *name, double *second)
{
    char path[PATH_MAX + 64];
    double first = -1;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return INFINITY;
    int count = fscanf(file, "%lf %lf", &first, second ? second : &(double){0});
    fclose(file);
    return count > 0 && first >= 0 ? first : INFINITY;
}

static double read_quota(const char *folder)
{
    double period = 1;
    double quota = read_numbers(folder, "cpu.max", &period);
    if (isinf(quota) && !isinf(quota = read_numbers(folder, "cpu.cfs_quota_us", NULL)))
        period = read_numbers(folder, "cpu.cfs_period_us", NULL);
    return quota / period;
}

static double read_memory(const char *folder)
{
    return fmin(read_numbers(folder, "memory.max", NULL),
                read_numbers(folder, "memory.limit_in_bytes", NULL));
}

/* In a container the group's path may not exist, and the mount's root is then the group itself. */
static double walk_up(const char *controllers, char *group, limit_reader *read)
{
    double least = INFINITY;
    for (char *end = strchr(group, '\0'); end; end = strrchr(group, '/')) {
        char folder[PATH_MAX];
        *end = '\0';
        snprintf(folder, sizeof folder, "/sys/fs/cgroup/%.200s%.3800s", controllers, group);
        least = fmin(least, read(folder));
    }
    return least;
}

/* Each line is ID:CONTROLLERS:GROUP. A hierarchy without the controller has none of its files. */
static double tightest(limit_reader *read)
{
    double least = INFINITY;
    char line[PATH_MAX];
    FILE *groups = fopen("/proc/self/cgroup", "re");
    while (groups && fgets(line, sizeof line, groups)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (rest)
            least = fmin(least, walk_up(controllers, strsep(&rest, "\n"), read));
    }
    if (groups)
        fclose(groups);
    return least;
}

double rt_cgroup_cpu_quota(void)
{
    return tightest(read_quota);
}

uint64_t rt_cgroup_memory_limit(void)
{
    double limit = tightest(read_memory);
    return limit < 0x1p62 ? (uint64_t)limit : UINT64_MAX;
}
