/* Cases of the suite: reads of the peer's memory, and claims. */
#include <sys/mman.h>

#include "transport/cases.h"

/* False if the lane shares no heap. */
static bool start_getting(void)
{
    start_ends();
    if (!a.lane->can.shares_heap)
        return false;
    EXPECT(source = rt_region_share(REGISTERED));
    fill(source->buffer.data, 0, REGISTERED);
    return true;
}

static bool publish_at(uint64_t number, char *data, const rt_region *region, rt_rbuf *rbuf)
{
    rt_layout layout = rt_layout_flat(data, PAYLOAD);
    return transport->publish(a.lane, number, &layout, region, rbuf);
}

static rt_rbuf publish(uint64_t number)
{
    rt_rbuf rbuf = {.path = RT_PATH_MAP};
    EXPECT(publish_at(number, source->buffer.data, source, &rbuf));
    return rbuf;
}

static bool advance(uint64_t number, rt_rbuf rbuf, rt_claim from)
{
    return transport->advance(b.lane, number, &rbuf, from, from + 1);
}

static void get_in_halves(rt_rbuf rbuf, uint64_t from, size_t half)
{
    memset(b.payload[0], 0, PAYLOAD);
    EXPECT(advance(7, rbuf, RT_CLAIM_PUBLISHED));
    for (int index = 1; index >= 0; index--) {
        rt_get get = {.rbuf = rbuf,
                      .target = rt_layout_flat(b.payload[0], PAYLOAD),
                      .offset = index * half,
                      .length = half};
        EXPECT(transport->get(b.lane, &get) == 0);
    }
    EXPECT(matches(b.payload[0], 0, from, 2 * half) && b.payload[0][2 * half] == 0);
    EXPECT(advance(7, rbuf, RT_CLAIM_READING));
    EXPECT(transport->retract(a.lane, 7, &rbuf, false) == RT_OK);
}

void gets_read_what_is_published(void)
{
    if (!start_getting())
        return;
    rt_rbuf rbuf = {.path = RT_PATH_MAP};
    EXPECT(publish_at(7, source->buffer.data + 5, source, &rbuf));
    EXPECT(rbuf.path == RT_PATH_MAP);
    get_in_halves(rbuf, 5, 100001);

    fill(a.payload[0], 0, PAYLOAD);
    EXPECT(!publish_at(7, a.payload[0], NULL, &rbuf));
    if (!b.lane->can.gets)
        return;
    rbuf.path = RT_PATH_READ;
    EXPECT(publish_at(7, a.payload[0] + 9, NULL, &rbuf));
    EXPECT(rbuf.path == RT_PATH_READ);
    get_in_halves(rbuf, 9, 1000001);
}

void a_claim_is_delivered_or_withdrawn(void)
{
    if (!start_getting())
        return;
    rt_rbuf rbuf = publish(1);
    EXPECT(!advance(2, rbuf, RT_CLAIM_PUBLISHED) && !advance(1, rbuf, RT_CLAIM_READING));
    EXPECT(!advance(1, (rt_rbuf){.path = RT_PATH_MAP, .rkey = UINT64_MAX}, RT_CLAIM_PUBLISHED));
    EXPECT(transport->retract(a.lane, 1, &rbuf, false) == RT_CANCELLED);
    rt_rbuf next = publish(2);
    EXPECT(!advance(1, rbuf, RT_CLAIM_PUBLISHED) && advance(2, next, RT_CLAIM_PUBLISHED));
    EXPECT(transport->retract(a.lane, 2, &next, false) == RT_PENDING);
    EXPECT(transport->retract(a.lane, 2, &next, true) == RT_CANCELLED);
    EXPECT(!advance(2, next, RT_CLAIM_READING));

    /* A worker fences first, and then asks what became of its sends. */
    rbuf = publish(3);
    EXPECT(advance(3, rbuf, RT_CLAIM_PUBLISHED) && advance(3, rbuf, RT_CLAIM_READING));
    transport->fence(a.lane);
    EXPECT(transport->retract(a.lane, 3, &rbuf, true) == RT_OK);
}

void claims_run_out_and_come_back(void)
{
    if (!start_getting())
        return;
    rt_rbuf first = publish(0), rbuf = first;
    for (int number = 1; publish_at(number, source->buffer.data, source, &rbuf);)
        EXPECT(rbuf.rkey != first.rkey && ++number < 1000000);
    EXPECT(transport->retract(a.lane, 0, &first, false) == RT_CANCELLED);
    publish(1000000);
}

void the_peers_heap_can_be_mapped_within_its_bounds(void)
{
    if (!start_getting())
        return;
    rt_buffer mapped = {.capacity = REGISTERED};
    EXPECT(!transport->map(b.lane, (uint64_t)1 << 62, &mapped));
    EXPECT(!transport->map(b.lane, 0, &(rt_buffer){.capacity = (uint64_t)1 << 62}));
    EXPECT(transport->map(b.lane, source->heap_offset, &mapped));
    fill(mapped.data, 1, REGISTERED);
    EXPECT(matches(source->buffer.data, 1, 0, REGISTERED) && munmap(mapped.data, REGISTERED) == 0);
}
