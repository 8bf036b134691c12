/* Measures what registering memory costs on a device, against copying it. */
#include <math.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "transport/card.h"

enum {
    SMALL = 128 << 10,
    LARGE = 1 << 20,
    ROUNDS = 3,
};

/* By how many seconds registering and deregistering is dearer. 0 if it cannot be registered. */
static double excess(rt_domain *domain, char *memory, size_t size)
{
    rt_region region = {.buffer = {memory, size}, .writable = true};
    double registering = INFINITY, copying = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        rt_mr mr;
        double start = rt_now();
        if (domain->register_mr(domain, &region, &mr))
            return 0;
        domain->deregister_mr(&mr);
        double middle = rt_now();
        memcpy(memory + LARGE, memory, size);
        copying = rt_sooner(copying, rt_now() - middle);
        registering = rt_sooner(registering, middle - start);
    }
    return registering - copying;
}

uint64_t rt_measure_worth_registering(rt_domain *domain)
{
    char *memory = mmap(NULL, 2 * LARGE, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (memory == MAP_FAILED)
        return SMALL;
    double small = excess(domain, memory, SMALL);
    double large = excess(domain, memory, LARGE);
    munmap(memory, 2 * LARGE);
    if (small <= 0 || large >= 0)
        return small <= 0 ? SMALL : LARGE;
    /* Both costs are about linear in the size, so this is where the two lines cross. */
    return SMALL + (uint64_t)((LARGE - SMALL) * small / (small - large));
}
