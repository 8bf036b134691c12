/* Cases of the suite: a source that sleeps misses nothing. */
#include "transport/cases.h"

static void arm(end *self)
{
    for (int turn = 0; progress(self), !rt_poller_arm(&self->poller); turn++)
        CHECK(turn < 1000, "an idle source could not be armed");
}

void an_armed_source_is_woken_by_each_frame(void)
{
    start_ends();
    for (unsigned count = 1; count <= 50; count++) {
        arm(&b);
        send_frames(&a, 1);
        AWAIT(b.received == count);
    }
}

void an_idle_lane_lets_its_thread_sleep(void)
{
    start_ends();
    send_frames(&a, 30);
    AWAIT(b.received == 30);
    struct epoll_event ready[RT_EPOLL_BATCH];
    for (end *self = &a; self; self = self == &a ? &b : NULL) {
        int count;
        for (int turn = 0; arm(self), (count = rt_poller_wait(&self->poller, ready, 10)); turn++) {
            CHECK(turn < 100, "a descriptor stays ready");
            rt_poller_dispatch(&self->poller, ready, count);
        }
    }
}

void a_frame_that_comes_just_before_arming_is_not_missed(void)
{
    start_ends();
    progress(&b);
    b.paused = true;
    send_frames(&a, 1);
    linger();
    if (!rt_poller_arm(&b.poller) && b.lane->source->ops->may_have_event)
        EXPECT(b.lane->source->ops->may_have_event(b.lane->source));
    b.paused = false;
    AWAIT(b.received == 1);
}
