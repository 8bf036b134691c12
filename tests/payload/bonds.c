/* Links that are bonds: their sources, their timers, and what befalls their cards. */
#include "transport/bond/state.h"
#include "world.h"

/* Long enough to give a lane up and connect it again, several times over. */
static const double patience = 30;

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    (void)clock;
    *time = (struct timespec){(time_t)world.now, (long)((world.now - (time_t)world.now) * 1e9)};
    return 0;
}

rt_bond *bond_of(const link_end *end)
{
    return end->link.lane && end->bonded ? rt_bond_of(end->link.lane) : NULL;
}

void connect_bonds(mock_network *network, const mock_options *options, rt_poller *const pollers[2],
                   rt_lane *bonds[2])
{
    rt_lane *lanes[2][RT_MAX_BONDED];
    int rails[RT_MAX_BONDED], count = 0;
    for (int card = 0; card < options->cards; card++) {
        for (int left = options->cards == 1 || chance(50) ? 2 : 1; left; left--) {
            rt_lane *pair[2];
            mock_connect(mock_card(network, card), pollers, pair);
            lanes[0][count] = pair[0];
            lanes[1][count] = pair[1];
            rails[count++] = card;
        }
    }
    rt_error error;
    int active = options->cards > 1 && world.has_standby ? options->cards - 1 : options->cards;
    for (int side = 0; side < 2; side++)
        CHECK(bonds[side] = rt_bond_open(lanes[side], rails, count, active, side, &error), "%s",
              error.text);
}

/* Only active sources are polled, and idle ones are armed, so a missed wake-up stops the link. */
rt_event_kind poll_bond(link_end *end, rt_event *event)
{
    rt_bond *bond = bond_of(end);
    int places = bond->count + 1, first = (int)below((uint64_t)places);
    for (int turn = 0; turn <= places; turn++) {
        int place = turn == places ? bond->count : (first + turn) % places;
        rt_source *source = place == bond->count ? &bond->source : bond->lanes[place].lane->source;
        if (!source->added || rt_list_empty(&source->active))
            continue;
        rt_event_kind kind = rt_source_poll(source, event);
        rt_source_end_turn(source, kind == RT_EVENT_NONE);
        if (kind != RT_EVENT_NONE)
            return kind;
    }
    rt_poller_arm(&end->owner->poller);
    return bond->ending ? RT_EVENT_ROOM : RT_EVENT_NONE;
}

void wait_patiently(void)
{
    world.waits_until = world.now + patience;
}

bool run_timer(void)
{
    member *next = NULL;
    for (int rank = 0; rank < world.size; rank++) {
        member *each = world.members[rank];
        if (rank != world.frozen &&
            each->poller.due < (next ? next->poller.due : world.waits_until))
            next = each;
    }
    if (!next)
        return false;
    world.now = next->poller.due > world.now ? next->poller.due + 1e-6 : world.now;
    TRACE("%d: has a timer at %.2f", next->rank, world.now);
    rt_poller_look(&next->poller, world.now);
    return true;
}

void harm_card(int rank, int peer, int card, harm kind)
{
    rt_bond *bond = bond_of(end_of(rank, peer));
    unsigned *harmed = &world.harmed[rt_min(rank, peer)][rt_max(rank, peer)];
    if (!bond || card >= bond->rail_count || (*harmed | 1u << card) == (1u << bond->rail_count) - 1)
        return;
    *harmed |= 1u << card;
    TRACE("%d: card %d to %d has harm %d", rank, card, peer, kind);
    if (kind != LANE_FAILS && kind != LANE_FAILS_AT_ONE_END)
        mock_stall(mock_card(world.between[rank][peer], card), true);
    RT_EACH_BONDED (each, bond) {
        if (each->rail != card || each->state != RT_BONDED_UP || kind == PATH_GOES_SILENT)
            continue;
        if (kind == PORT_GOES_DOWN)
            mock_report_port_down(each->lane);
        else if (kind == CARD_GIVES_UP || chance(70))
            (kind == LANE_FAILS ? mock_fail : mock_fail_end)(each->lane, "it was harmed");
    }
}

void mend_cards(void)
{
    for (int index = 0; index < world.network_count; index++) {
        for (int card = 0; card < MOCK_CARDS; card++)
            mock_stall(mock_card(world.networks[index], card), false);
    }
}

void judge_bonds(void)
{
    for (int rank = 0; rank < world.size; rank++) {
        for (int peer = 0; peer < world.size; peer++) {
            const link_end *end = end_of(rank, peer);
            rt_bond *bond = bond_of(end);
            if (!bond || world.faults.heap)
                continue;
            RT_EACH_BONDED (each, bond)
                CHECK(rt_bonded_is_healthy(each) && rt_list_empty(&each->puts) && !each->in_flight,
                      "%d has not got lane %td back", rank, each - bond->lanes);
            CHECK(!bond->kept && !bond->next_tick, "%d still awaits something", rank);
            CHECK(!end->cards_down, "%d was not told that its card is back", rank);
            world.harmed[rank][peer] = 0;
        }
    }
}
