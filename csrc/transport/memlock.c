/* How much more memory the kernel will let this process register. */
#include <errno.h>
#include <linux/capability.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "transport/card.h"

enum {
    MOST_KEPT_FOR_LINKS = 64 << 20
};

/* Wrong in a user namespace, where the limit applies all the same and registering then fails. */
static bool is_exempt(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    return syscall(SYS_capget, &header, sets) == 0 && sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK);
}

/* The kernel's own count, since other libraries in the process register memory too. */
static uint64_t pinned_bytes(void)
{
    FILE *status = fopen("/proc/self/status", "re");
    if (!status)
        return 0;
    char line[256];
    unsigned long long kibibytes = 0;
    while (fgets(line, sizeof line, status) && sscanf(line, "VmPin: %llu", &kibibytes) != 1) {
    }
    fclose(status);
    return kibibytes << 10;
}

static uint64_t memlock_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) || limit.rlim_cur == RLIM_INFINITY || is_exempt())
        return UINT64_MAX;
    return limit.rlim_cur;
}

rt_memlock rt_memlock_read(void)
{
    uint64_t limit = memlock_limit();
    return (rt_memlock){limit, limit == UINT64_MAX ? limit : limit - rt_min(limit, pinned_bytes())};
}

uint64_t rt_lockable_bytes(void)
{
    return rt_memlock_read().left;
}

/* Held from the check to the registration, or several threads would each take the same room. */
static pthread_mutex_t registering = PTHREAD_MUTEX_INITIALIZER;

static void reset_in_child(void)
{
    pthread_mutex_init(&registering, NULL);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, reset_in_child);
}

int rt_register_within_memlock(rt_domain *domain, const rt_region *region, rt_mr *mr,
                               int (*pin)(rt_domain *, const rt_region *, rt_mr *))
{
    uint64_t limit = memlock_limit();
    if (limit == UINT64_MAX)
        return pin(domain, region, mr);
    uint64_t needed = region->buffer.capacity + rt_min(limit / 8, MOST_KEPT_FOR_LINKS);
    pthread_mutex_lock(&registering);
    int code = needed <= rt_lockable_bytes() ? pin(domain, region, mr) : ENOMEM;
    pthread_mutex_unlock(&registering);
    return code;
}
