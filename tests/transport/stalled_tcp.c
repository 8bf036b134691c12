/* A tcp lane whose peer reads nothing, with every buffer on the way full. */
#include <sys/socket.h>
#include <unistd.h>

#include "support/lanes.h"
#include "support/loopback.h"

enum {
    SMALL_BUFFER = 32 << 10,
    TURNS = 100,
};

static char zeros[1 << 20];

static rt_lane *start_lane(rt_poller *poller, int *far_end)
{
    int ends[2];
    connect_on_loopback(ends);
    EXPECT(setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &(int){SMALL_BUFFER}, sizeof(int)) == 0);
    *far_end = ends[1];
    rt_lane *lane =
        open_lane(rt_transport_find("tcp"), poller, (rt_lane_options){.socket = ends[0]});
    EXPECT(lane->transport->start(lane));
    return lane;
}

static bool fill(rt_lane *lane, size_t length)
{
    int taken = 0;
    while (lane->transport->send(lane, RT_FRAME_MESSAGE, &(rt_bytes){zeros, length}, 1, length))
        CHECK(++taken < 1000000, "the lane never filled");
    return taken > 0;
}

int main(void)
{
    int far_end;
    rt_poller poller;
    EXPECT(rt_poller_open(&poller));
    rt_lane *lane = start_lane(&poller, &far_end);
    fill(lane, 4000);
    /* Late acknowledgements make more room. */
    for (int turn = 0; turn < TURNS && (usleep(100000), fill(lane, 0)); turn++)
        ;

    rt_layout source = rt_layout_flat(zeros, sizeof zeros);
    rt_stream stream = {.source = &source, .end = source.size};
    bool armed = false;
    for (int turn = 0; turn < TURNS && !armed; turn++) {
        EXPECT(!lane->transport->stream(lane, &stream));
        armed = lane->source->ops->arm(lane->source);
    }
    CHECK(armed, "its thread could never sleep");
    close_lane(lane);
    rt_poller_close(&poller);
    close(far_end);
    return 0;
}
