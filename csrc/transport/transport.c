/* Finds a transport by name, and does what all lanes do alike. */
#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "transport/lane.h"

const rt_transport *const rt_transports[RT_TRANSPORTS] = {&rt_shm_transport, &rt_tcp_transport,
                                                          &rt_verbs_transport, &rt_ofi_transport};

const rt_transport *rt_transport_find(const char *name)
{
    for (int index = 0; index < RT_TRANSPORTS; index++) {
        if (strcmp(rt_transports[index]->name, name) == 0)
            return rt_transports[index];
    }
    return strcmp(rt_self_transport.name, name) == 0 ? &rt_self_transport : NULL;
}

void rt_rbuf_point(rt_rbuf *rbuf, const rt_mr *mr, const char *data)
{
    rbuf->address = (uintptr_t)data - mr->origin;
    rbuf->rkey = mr->rkey;
    for (int index = 1; index < mr->domain->part_count; index++)
        rbuf->rkeys[index] = rt_mr_part(mr, index)->rkey;
}

void rt_close(int *descriptor)
{
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}

void *rt_lane_new(size_t size, const rt_transport *transport, rt_poller *poller, int socket,
                  rt_error *error)
{
    rt_lane *lane = calloc(1, size);
    if (!lane) {
        rt_close(&socket);
        rt_fail(error, RT_NO_MEMORY, "no memory for a link");
        return NULL;
    }
    lane->transport = transport;
    lane->poller = poller;
    lane->socket = socket;
    rt_list_append(&poller->lanes, &lane->of_poller);
    return lane;
}

void rt_lane_delete(rt_lane *lane)
{
    rt_list_remove(&lane->of_poller);
    rt_close(&lane->socket);
    free(lane);
}

bool rt_lane_drain_socket(rt_lane *lane)
{
    char ignored[64];
    ssize_t count = recv(lane->socket, ignored, sizeof ignored, MSG_DONTWAIT);
    if (count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR)))
        return true;
    if (count == 0 || errno == ECONNRESET)
        rt_fail(&lane->failure, RT_PEER_LOST, "%s", RT_HUNG_UP);
    else
        rt_fail_errno(&lane->failure, RT_PEER_LOST, errno, "its connection failed");
    return false;
}

rt_status rt_malformed_address(rt_error *error)
{
    return rt_fail(error, RT_INVALID, "the peer's address is malformed");
}

bool rt_lane_start_source(rt_lane *lane, const rt_source_ops *ops)
{
    rt_source_add(lane->source->poller, lane->source, ops);
    return rt_source_watch(lane->source, lane->socket, EPOLLIN);
}

void rt_lane_fence_source(rt_lane *lane)
{
    rt_source_unwatch(lane->source, lane->socket);
    rt_source_remove(lane->source);
    /* Closing would not do: a forked child may still hold the socket. */
    shutdown(lane->socket, SHUT_RDWR);
}
