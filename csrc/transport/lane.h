/* What the transports share. Only they include it. */
#ifndef RT_TRANSPORT_LANE_H
#define RT_TRANSPORT_LANE_H

#include "base/error.h"
#include "transport/poller.h"

extern const rt_transport rt_shm_transport, rt_self_transport, rt_tcp_transport, rt_verbs_transport,
    rt_ofi_transport;

/* Closes a descriptor unless it is -1, and makes it so. */
void rt_close(int *descriptor);

/* For `open`: a zeroed struct of `size` that starts with a lane. Takes the socket, even if NULL. */
void *rt_lane_new(size_t size, const rt_transport *, rt_poller *, int socket, rt_error *);
/* For `free`: the reverse. */
void rt_lane_delete(rt_lane *lane);
/* Reads and drops what a peer wrote to wake us. False, with a `failure`, once it has gone. */
bool rt_lane_drain_socket(rt_lane *lane);
/* Says that the peer's address is not what this step takes. */
rt_status rt_malformed_address(rt_error *error);

/* `start` and `fence` of a lane that is its own source. That must have its `poller` set. */
bool rt_lane_start_source(rt_lane *lane, const rt_source_ops *ops);
void rt_lane_fence_source(rt_lane *lane);

#endif
