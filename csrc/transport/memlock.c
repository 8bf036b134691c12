/* How much more memory the kernel will let this process register. */
#include <linux/capability.h>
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

rt_memlock rt_memlock_read(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) || limit.rlim_cur == RLIM_INFINITY || is_exempt())
        return (rt_memlock){.limit = UINT64_MAX, .left = UINT64_MAX};
    return (rt_memlock){limit.rlim_cur, limit.rlim_cur - rt_min(limit.rlim_cur, pinned_bytes())};
}

uint64_t rt_lockable_bytes(void)
{
    return rt_memlock_read().left;
}

bool rt_memlock_leaves_room_for_links(uint64_t size)
{
    rt_memlock memlock = rt_memlock_read();
    return size + rt_min(memlock.limit / 8, MOST_KEPT_FOR_LINKS) <= memlock.left;
}
