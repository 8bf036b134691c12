/* Connects two lanes of one process at the transport interface, for the C test programs. */
#ifndef TESTS_SUPPORT_LANES_H
#define TESTS_SUPPORT_LANES_H

#include <unistd.h>

#include "support/check.h"
#include "transport/poller.h"

/* One step of both ends. `addresses` holds what each said last, and then what it says now. */
static inline rt_status step_lanes(rt_lane *const lanes[2], rt_address addresses[2],
                                   rt_error *error)
{
    const rt_address said[2] = {addresses[0], addresses[1]};
    rt_status status[2] = {RT_PENDING, RT_PENDING};
    for (int tries = 0; status[0] != RT_OK || status[1] != RT_OK; tries++) {
        CHECK(tries < 60000, "a step stayed pending");
        usleep(tries ? 1000 : 0);
        for (int side = 0; side < 2; side++) {
            rt_bytes theirs = {said[!side].bytes, said[!side].length};
            if (status[side] == RT_PENDING)
                status[side] =
                    lanes[side]->transport->connect(lanes[side], theirs, &addresses[side], error);
            if (status[side] != RT_OK && status[side] != RT_PENDING)
                return status[side];
        }
    }
    EXPECT(addresses[0].last == addresses[1].last);
    return RT_OK;
}

static inline void connect_lanes(rt_lane *const lanes[2])
{
    rt_error error;
    for (rt_address addresses[2] = {0}; !addresses[0].last;)
        CHECK(step_lanes(lanes, addresses, &error) == RT_OK, "%s", error.text);
}

static inline rt_lane *open_lane(const rt_transport *transport, rt_poller *poller,
                                 rt_lane_options options)
{
    rt_error error;
    rt_lane *lane = transport->open(poller, &options, &error);
    CHECK(lane, "%s", error.text);
    return lane;
}

static inline void close_lane(rt_lane *lane)
{
    lane->transport->fence(lane);
    lane->transport->free(lane);
}

#endif
