/* Cases of the suite: frames keep their order, and a full lane pushes back. */
#include "transport/cases.h"

enum {
    MOST_BUFFERED = 256 << 20
};

/* ---- Frames ---- */

static size_t longest(unsigned number)
{
    (void)number;
    return (a.lane ? a.lane : b.lane)->can.max_frame;
}

static size_t any_length(unsigned number)
{
    return number % 4 ? number % 130 : number * 7919u % (longest(0) + 1);
}

static size_t at_the_limits(unsigned number)
{
    return (size_t[]){0, longest(0), 1, longest(0) - 1, longest(0)}[number % 5];
}

static void exchange(size_t (*frame_length)(unsigned), unsigned rounds)
{
    start_ends();
    a.frame_length = b.frame_length = frame_length;
    for (unsigned round = 0; round < rounds; round++) {
        send_frames(&a, 1 + round % 17);
        send_frames(&b, 1 + round % 5);
    }
    AWAIT(a.received == b.sent && b.received == a.sent);
    linger();
    EXPECT(a.received == b.sent && b.received == a.sent && !a.failed && !b.failed);
}

void frames_keep_their_order(void)
{
    exchange(any_length, 60);
}

void frames_may_be_empty_or_of_the_longest(void)
{
    exchange(at_the_limits, 8);
}

void capabilities_are_consistent(void)
{
    start_ends();
    const rt_capabilities *can = &a.lane->can;
    EXPECT(can->eager_limit < can->max_frame && can->max_frame <= RT_MAX_FRAME);
    EXPECT(can->eager_limit <= RT_MAX_EAGER && can->puts == (can->domain != NULL));
    EXPECT(!can->puts || (transport->put && can->max_put && can->max_copied_put <= can->max_put));
    EXPECT(!can->shares_heap || (transport->publish && transport->retract && transport->advance &&
                                 transport->get && transport->map));
    EXPECT(!can->gets || (can->shares_heap && !a.lane->get_refusal));
}

void frames_wait_for_a_lane_that_starts_late(void)
{
    open_ends();
    connect_lanes((rt_lane *[]){a.lane, b.lane});
    EXPECT(transport->start(a.lane));
    /* It may refuse them until then. */
    while (a.sent < 2 && try_frame(&a)) {
    }
    flush(&a);
    linger();
    EXPECT(b.received == 0 && transport->start(b.lane));
    send_frames(&a, 2 - a.sent);
    AWAIT(b.received == 2);
}

/* ---- Back-pressure ---- */

/* Until the lane refuses, and goes on refusing. */
static void fill_lane(end *self, end *other)
{
    other->paused = true;
    self->frame_length = other->frame_length = longest;
    for (unsigned before = self->sent - 1; before != self->sent; linger()) {
        before = self->sent;
        while (try_frame(self))
            CHECK(self->sent * longest(0) < MOST_BUFFERED, "the lane never refused");
        flush(self);
    }
}

void a_full_lane_refuses_and_then_has_room(void)
{
    start_ends();
    for (int round = 0; round < 3; round++) {
        fill_lane(&a, &b);
        b.paused = false;
        send_frames(&a, 20);
        AWAIT(b.received == a.sent && !a.holds_back);
    }
}

void two_full_lanes_both_drain(void)
{
    start_ends();
    fill_lane(&a, &b);
    b.paused = false;
    fill_lane(&b, &a);
    a.paused = false;
    send_frames(&a, 20);
    send_frames(&b, 20);
    AWAIT(b.received == a.sent && a.received == b.sent);
}

void a_full_lane_can_sleep(void)
{
    start_ends();
    fill_lane(&a, &b);
    for (int turn = 0; try_frame(&a) || (progress(&a), !rt_poller_arm(&a.poller)); turn++)
        CHECK(turn < 1000, "its thread could never sleep");
}

void a_full_lane_learns_that_its_peer_has_gone(void)
{
    start_ends();
    fill_lane(&a, &b);
    drop_lane(&b);
    AWAIT(a.failed);
}
