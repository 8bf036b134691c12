#include "transport/link.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"

bool rt_link_drain_socket(rt_link *link)
{
    char ignored[64];
    ssize_t count = recv(link->descriptors[0], ignored, sizeof ignored, MSG_DONTWAIT);
    if (count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR)))
        return true;
    if (count == 0 || errno == ECONNRESET)
        rt_fail(&link->failure, RT_PEER_LOST, "%s", RT_HUNG_UP);
    else
        rt_fail_errno(&link->failure, RT_PEER_LOST, errno, "its connection failed");
    return false;
}

void rt_link_close(rt_link *link)
{
    /* A forked child shares the device's descriptor, and would destroy its parent's queue pair. */
    if (link->generation != rt_generation()) {
        close(link->descriptors[0]);
        return;
    }
    if (link->table->fence)
        link->table->fence(link);
    link->table->free(link);
}
