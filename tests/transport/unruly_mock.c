/* The mock does reorder and drop, and does the same again from the same seed. */
#include "support/lanes.h"
#include "transport/mock.h"

enum {
    PUTS = 64
};

typedef struct history {
    size_t count;
    uint32_t landed[PUTS];
} history;

/* Makes all puts at once, and fails the lane after so many steps. */
static history run(uint64_t seed, unsigned steps)
{
    static char target[PUTS];
    rt_capabilities can = {.puts = true, .max_put = 1, .max_copied_put = 1};
    mock_network *network =
        mock_open(&(mock_options){.seed = seed, .can = can, .put_slots = PUTS, .duplicates = 30});
    rt_poller poller;
    rt_lane *lanes[2];
    EXPECT(rt_poller_open(&poller));
    mock_connect(network, (rt_poller *[]){&poller, &poller}, lanes);
    EXPECT(mock_transport.start(lanes[0]) && mock_transport.start(lanes[1]));
    rt_region *region = rt_region_borrow(target, PUTS, true);
    EXPECT(rt_region_register(region, lanes[1]->can.domain) == 0);
    for (uint32_t index = 0; index < PUTS; index++) {
        rt_put put = {"x",   1,    NULL, (uintptr_t)&target[index], region->mrs->rkey,
                      index, NULL, NULL};
        EXPECT(mock_transport.put(lanes[0], &put));
    }
    while (steps-- && mock_step(network)) {
    }
    mock_fail(lanes[0], "it was cut on purpose");
    rt_region_release(region);
    while (mock_step(network)) {
    }

    history seen = {0};
    rt_event event;
    rt_event_kind kind;
    while ((kind = lanes[1]->source->ops->poll(lanes[1]->source, &event)) == RT_EVENT_LANDED)
        seen.landed[seen.count++] = event.frame.tag;
    EXPECT(kind == RT_EVENT_FAILED);
    close_lane(lanes[0]);
    close_lane(lanes[1]);
    rt_poller_close(&poller);
    mock_close(network);
    return seen;
}

int main(void)
{
    history first = run(1, UINT32_MAX), again = run(1, UINT32_MAX), other = run(2, UINT32_MAX);
    EXPECT(memcmp(&first, &again, sizeof first) == 0 && memcmp(&first, &other, sizeof first) != 0);
    int overtaken = 0;
    for (size_t index = 1; index < first.count; index++)
        overtaken += first.landed[index] < first.landed[index - 1];
    EXPECT(first.count == PUTS && overtaken > PUTS / 4);
    EXPECT(run(1, PUTS).count < PUTS);
    return 0;
}
