#include "transport/ofi/callers.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static bool is_bound_to(int descriptor, rt_bytes name)
{
    struct sockaddr_storage bound;
    socklen_t length = sizeof bound;
    return getsockname(descriptor, (struct sockaddr *)&bound, &length) == 0 &&
           length == name.length && memcmp(&bound, name.data, length) == 0;
}

/* Through a copy of the descriptor, since another thread may close it and reuse its number. */
static void stop_reading(int descriptor, rt_bytes name)
{
    int copy = is_bound_to(descriptor, name) ? fcntl(descriptor, F_DUPFD_CLOEXEC, 0) : -1;
    if (copy < 0)
        return;
    if (is_bound_to(copy, name))
        shutdown(copy, SHUT_RD);
    close(copy);
}

void rt_ofi_drop_callers(struct fid_ep *endpoint, struct fid_cq *cq)
{
    struct sockaddr_storage name;
    size_t length = sizeof name;
    DIR *descriptors = fi_getname(&endpoint->fid, &name, &length) ? NULL : opendir("/proc/self/fd");
    if (!descriptors)
        return;
    /* The first pass stops the listener, and the second finds what it had accepted meanwhile. */
    for (int pass = 0; pass < 2; pass++) {
        rewinddir(descriptors);
        for (struct dirent *entry; (entry = readdir(descriptors));)
            stop_reading(atoi(entry->d_name), (rt_bytes){(char *)&name, length});
        fi_cq_read(cq, NULL, 0);
    }
    closedir(descriptors);
}
