/* Cases of the suite: writes to the peer's memory, and fencing them. */
#include "transport/cases.h"

bool start_putting(void)
{
    start_ends();
    if (!a.lane->can.puts)
        return false;
    EXPECT((source = rt_pool_allocate(REGISTERED)) && (target = rt_pool_allocate(REGISTERED)));
    EXPECT(rt_region_register(source, a.lane->can.domain) == 0);
    EXPECT(rt_region_register(target, b.lane->can.domain) == 0);
    fill(source->buffer.data, 0, REGISTERED);
    memset(target->buffer.data, 0, REGISTERED);
    return true;
}

rt_put put_of(uint32_t immediate, uint64_t offset, uint32_t length)
{
    rt_rbuf rbuf;
    rt_rbuf_point(&rbuf, rt_region_mr(target, b.lane->can.domain), target->buffer.data + offset);
    return (rt_put){source->buffer.data + offset,
                    length,
                    rt_region_mr(source, a.lane->can.domain),
                    rbuf.address,
                    rbuf.rkey,
                    immediate,
                    &a.done[immediate],
                    NULL};
}

void put(rt_put what)
{
    while (!transport->put(a.lane, &what)) {
        await_room(&a);
        EXPECT(!a.failed);
    }
}

static uint32_t slot_length(uint32_t immediate)
{
    return (uint32_t)rt_min(1 + immediate * 37 % (REGISTERED / TAGS - 1), a.lane->can.max_put);
}

/* The receiver may use the memory at once, so nothing may write to it afterwards. */
static void take_slot(uint32_t immediate)
{
    uint64_t offset = immediate * (REGISTERED / TAGS);
    if (b.landed[immediate] > 1)
        return;
    EXPECT(matches(target->buffer.data + offset, 0, offset, slot_length(immediate)));
    memset(target->buffer.data + offset, 0, slot_length(immediate));
}

static void expect_untouched(void)
{
    linger();
    for (uint64_t offset = 0; offset < REGISTERED; offset++)
        EXPECT(target->buffer.data[offset] == 0);
}

void puts_land_and_are_done_once(void)
{
    if (!start_putting())
        return;
    b.on_landed = take_slot;
    for (uint32_t immediate = 0; immediate < TAGS; immediate++) {
        char copy[REGISTERED / TAGS];
        rt_put next = put_of(immediate, immediate * sizeof copy, slot_length(immediate));
        if (immediate % 3 == 0 && next.length <= a.lane->can.max_copied_put) {
            next.data = memcpy(copy, next.data, next.length);
            next.mr = NULL;
        }
        put(next);
        memset(copy, 0, sizeof copy);
        if (immediate % 100 == 0)
            send_frames(&a, 1);
    }
    flush(&a);
    for (uint32_t immediate = 0; immediate < TAGS; immediate++)
        AWAIT(a.done[immediate] && b.landed[immediate]);
    AWAIT(b.received == a.sent);
    expect_untouched();
}

void puts_may_be_of_the_longest(void)
{
    if (!start_putting())
        return;
    for (uint32_t copied = 0; copied < 2; copied++) {
        uint32_t most = copied ? a.lane->can.max_copied_put : a.lane->can.max_put;
        rt_put next = put_of(copied, 0, (uint32_t)rt_min(most, REGISTERED));
        next.mr = copied ? NULL : next.mr;
        if (!next.length)
            continue;
        put(next);
        flush(&a);
        AWAIT(a.done[copied] && b.landed[copied]);
        EXPECT(matches(target->buffer.data, 0, 0, next.length));
        memset(target->buffer.data, 0, next.length);
    }
    expect_untouched();
}

static void expect_put_to_fail(rt_put bad)
{
    put(bad);
    flush(&a);
    AWAIT(a.failed);
    expect_untouched();
    EXPECT(!a.done[0] && !b.landed[0] && (!network || mock_take_violation(network)));
}

void a_put_out_of_bounds_fails_the_lane(void)
{
    if (!start_putting())
        return;
    rt_put bad = put_of(0, 0, 2);
    bad.address += target->buffer.capacity - 1;
    expect_put_to_fail(bad);
}

void a_put_to_deregistered_memory_fails_the_lane(void)
{
    if (!start_putting() || b.lane->can.domain->own_pages_only)
        return;
    rt_region *alias = rt_region_borrow(target->buffer.data, REGISTERED, true);
    EXPECT(alias && rt_region_register(alias, b.lane->can.domain) == 0);
    rt_put bad = put_of(0, 0, 2);
    bad.rkey = rt_region_mr(alias, b.lane->can.domain)->rkey;
    rt_region_release(alias);
    expect_put_to_fail(bad);
}

void no_put_lands_after_the_receiver_has_fenced(void)
{
    if (!start_putting())
        return;
    uint32_t length = (uint32_t)rt_min(a.lane->can.max_put, REGISTERED / 8);
    rt_put late = put_of(8, 0, length);
    for (uint32_t immediate = 0; immediate < 8; immediate++)
        put(put_of(immediate, immediate * length, length));
    flush(&a);
    transport->fence(b.lane);
    memset(target->buffer.data, 0, REGISTERED);
    transport->put(a.lane, &late);
    flush(&a);
    AWAIT(a.failed);
    expect_untouched();
    EXPECT(!a.done[8]);
}

void no_put_reads_its_source_after_the_sender_has_fenced(void)
{
    if (!start_putting())
        return;
    uint32_t length = (uint32_t)rt_min(a.lane->can.max_put, REGISTERED / 8);
    memset(source->buffer.data, 0, REGISTERED);
    for (uint32_t immediate = 0; immediate < 8; immediate++)
        put(put_of(immediate, immediate * length, length));
    flush(&a);
    transport->fence(a.lane);
    memset(source->buffer.data, 1, REGISTERED);
    AWAIT(b.failed);
    expect_untouched();
}
