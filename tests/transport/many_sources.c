/* A poller with many idle lanes arms them unasked, and still notices each one's frames. */
#include "base/clock.h"
#include "support/lanes.h"

enum {
    LANES = 20,
    TURNS = 1000,
};

/* Returns the lane that had a frame, if one did. */
static rt_lane *progress(rt_poller *poller)
{
    rt_lane *found = NULL;
    rt_poller_look(poller, rt_now());
    RT_EACH (node, &poller->active) {
        rt_source *source = RT_OWNER(node, rt_source, active);
        rt_event event;
        bool idle = source->ops->poll(source, &event) == RT_EVENT_NONE;
        found = idle ? found : event.lane;
        rt_source_end_turn(source, idle);
    }
    return found;
}

int main(void)
{
    alarm(60);
    rt_poller poller;
    rt_lane *lanes[LANES];
    EXPECT(rt_poller_open(&poller));
    for (int index = 0; index < LANES; index++) {
        lanes[index] =
            open_lane(rt_transport_find("self"), &poller, (rt_lane_options){.socket = -1});
        EXPECT(lanes[index]->can.same_process && lanes[index]->transport->start(lanes[index]));
    }
    for (int index = 0; index < LANES; index++) {
        for (int turn = 0; turn < TURNS; turn++)
            EXPECT(!progress(&poller));
        EXPECT(poller.active_count > 0 && poller.active_count < LANES / 2);
        rt_lane *lane = lanes[index], *found;
        EXPECT(lane->transport->send(lane, RT_FRAME_MESSAGE, &(rt_bytes){"x", 1}, 1, 1));
        EXPECT(lane->transport->flush(lane));
        while (!(found = progress(&poller))) {
        }
        EXPECT(found == lane);
    }
    for (int index = 0; index < LANES; index++)
        close_lane(lanes[index]);
    EXPECT(poller.source_count == 0 && poller.active_count == 0);
    rt_poller_close(&poller);
    return 0;
}
