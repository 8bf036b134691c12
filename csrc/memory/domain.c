/* Domains that stand for several: memory is registered with each of their parts. */
#include <stdlib.h>
#include <string.h>

#include "memory/region.h"

typedef struct joint {
    rt_domain domain;
    struct joint *next;
} joint;

static joint *joints;

/* The parts' registrations are the region's own, so joint domains share them. */
static int register_parts(rt_domain *domain, const rt_region *region, rt_mr *mr)
{
    for (int index = 0; index < domain->part_count; index++) {
        int code = rt_region_register((rt_region *)region, domain->parts[index]);
        if (code)
            return code;
    }
    *mr = *rt_region_mr(region, domain->parts[0]);
    mr->handle = (void *)region;
    return 0;
}

static void deregister_nothing(rt_mr *mr)
{
    (void)mr;
}

rt_domain *rt_domain_join(rt_domain *const *parts, int count)
{
    if (count == 1)
        return parts[0];
    size_t size = (size_t)count * sizeof *parts;
    rt_memory_lock();
    joint *found = joints;
    while (found && (found->domain.part_count != count || memcmp(found->domain.parts, parts, size)))
        found = found->next;
    if (!found && (found = malloc(sizeof *found))) {
        found->domain = (rt_domain){.register_mr = register_parts,
                                    .deregister_mr = deregister_nothing,
                                    .generation = rt_generation(),
                                    .part_count = count};
        memcpy(found->domain.parts, parts, size);
        found->next = joints;
        joints = found;
    }
    rt_memory_unlock();
    return found ? &found->domain : NULL;
}

const rt_mr *rt_mr_part(const rt_mr *mr, int index)
{
    return mr->domain->part_count ? rt_region_mr(mr->handle, mr->domain->parts[index]) : mr;
}
