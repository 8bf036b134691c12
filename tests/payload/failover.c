/* Named cases of striping and failover, between two members with two cards each. */
#include "transport/bond/state.h"
#include "world.h"

enum {
    SENDER,
    RECEIVER,
    SEEDS = 24,
    LARGE = 24 * RT_SEGMENT,
};

#define STEP_UNTIL(condition)                                                                      \
    for (wait_patiently(); !(condition);)                                                          \
    CHECK(step(), "never %s", #condition)

static transfer *receive, *send;

static void post_both(uint64_t size)
{
    shape form = array_of(size);
    placement where = {.kind = chance(50) ? ORDINARY : REGISTERED};
    receive = post_receive(RECEIVER, SENDER, 0, &form, where);
    send = post_send(SENDER, RECEIVER, 0, &form, where);
}

static void expect_delivery(void)
{
    STEP_UNTIL(send->ended && receive->ended);
    EXPECT(send->payload.op.status == RT_OK && receive->other_end == send);
}

static rt_rail_stats stats_of(int rank, int card)
{
    rt_rail_stats stats[RT_MAX_RAILS];
    EXPECT(rt_lane_rail_stats(end_of(rank, !rank)->link.lane, stats) == 2);
    return stats[card];
}

static mock_route *card_at(int card)
{
    return mock_card(world.between[SENDER][RECEIVER], card);
}

static void both_cards_carry_a_large_tensor(void)
{
    post_both(LARGE);
    expect_delivery();
    EXPECT(stats_of(SENDER, 0).bytes_sent > LARGE / 8 &&
           stats_of(SENDER, 1).bytes_sent > LARGE / 8);
}

static void slow_card_takes_little(void)
{
    int slow = (int)below(2);
    mock_throttle(card_at(slow), 40);
    post_both(LARGE);
    expect_delivery();
    EXPECT(stats_of(SENDER, slow).bytes_sent < LARGE / 8);
}

static void any_card_can_be_lost_again_and_again(void)
{
    for (unsigned round = 0; round < 2 * HARMS; round++) {
        int card = round % 2;
        post_both(LARGE / 4);
        STEP_UNTIL(mock_puts_under_way(card_at(card)));
        int rank = (int)below(2);
        harm_card(rank, !rank, card, round / 2);
        expect_delivery();
        mend_cards();
        settle();
        judge_bonds();
    }
}

static void lost_card_is_reported_once_at_each_end(void)
{
    post_both(LARGE);
    STEP_UNTIL(mock_puts_under_way(card_at(0)));
    harm_card(SENDER, RECEIVER, 0, PATH_GOES_SILENT);
    expect_delivery();
    settle();
    for (int rank = 0; rank < 2; rank++) {
        EXPECT(end_of(rank, !rank)->cards_down == 1 && end_of(rank, !rank)->reports == 1);
        EXPECT(!stats_of(rank, 0).up && stats_of(rank, 1).up);
    }
    mend_cards();
    settle();
    for (int rank = 0; rank < 2; rank++)
        EXPECT(end_of(rank, !rank)->reports == 2 && stats_of(rank, 0).up);
    uint64_t before = stats_of(SENDER, 0).bytes_sent;
    post_both(4 * LARGE);
    expect_delivery();
    EXPECT(stats_of(SENDER, 0).bytes_sent - before > 4 * LARGE / 8);
}

static bool has_given_up(int card)
{
    RT_EACH_BONDED (each, bond_of(end_of(SENDER, RECEIVER))) {
        if (each->rail == card && each->state == RT_BONDED_FENCED)
            return true;
    }
    return false;
}

/* `out` is freed as its receive ends, so the mock and ASan both object to a later write. */
static void duplicate_held_back_on_a_dead_lane_cannot_reach_out(void)
{
    post_both(LARGE);
    mock_stall(card_at(1), true);
    STEP_UNTIL(mock_puts_under_way(card_at(1)));
    harm_card(SENDER, RECEIVER, 1, CARD_GIVES_UP);
    STEP_UNTIL(has_given_up(1));
    EXPECT(mock_puts_under_way(card_at(1)));
    expect_delivery();
    mend_cards();
}

static void standby_works_only_while_it_must(void)
{
    for (int round = 0; round < 3; round++) {
        uint64_t before = stats_of(SENDER, 1).bytes_sent;
        post_both(LARGE);
        if (round == 1)
            harm_card(SENDER, RECEIVER, 0, (harm)(PATH_GOES_SILENT + below(3)));
        expect_delivery();
        uint64_t sent = stats_of(SENDER, 1).bytes_sent - before;
        EXPECT(round == 1 ? sent >= LARGE : sent < LARGE / 1000);
        mend_cards();
        settle();
    }
}

static void frozen_peer_costs_no_lane(void)
{
    post_both(LARGE);
    STEP_UNTIL(mock_puts_under_way(card_at(0)));
    world.frozen = (int)below(2);
    settle();
    world.frozen = -1;
    expect_delivery();
    EXPECT(!end_of(SENDER, RECEIVER)->reports && !end_of(RECEIVER, SENDER)->reports);
}

static void outage_of_all_cards_is_outlasted(void)
{
    post_both(LARGE);
    STEP_UNTIL(mock_puts_under_way(card_at(0)));
    mock_stall(card_at(0), true);
    mock_stall(card_at(1), true);
    settle();
    EXPECT(!send->ended);
    mend_cards();
    expect_delivery();
}

static void ends_that_see_different_ports_go_first_outlast_the_outage(void)
{
    post_both(LARGE);
    STEP_UNTIL(mock_puts_under_way(card_at(0)));
    mock_stall(card_at(0), true);
    mock_stall(card_at(1), true);
    for (int turn = 0; turn < 4; turn++) {
        int rank = turn % 2;
        RT_EACH_BONDED (each, bond_of(end_of(rank, !rank))) {
            if (each->rail == (rank ^ turn / 2))
                mock_report_port_down(each->lane);
        }
        while (poll_lane(end_of(rank, !rank)))
            flush(world.members[rank]);
    }
    settle();
    mend_cards();
    expect_delivery();
}

static void any_step_of_connecting_again_may_fail(void)
{
    for (unsigned skipped = 0; skipped < 4; skipped++) {
        mock_refuse_steps(world.between[SENDER][RECEIVER], skipped, 2);
        harm_card(SENDER, RECEIVER, 1, CARD_GIVES_UP);
        mend_cards();
        settle();
        judge_bonds();
    }
}

static void peer_is_lost_with_its_last_lane(void)
{
    post_both(LARGE);
    STEP_UNTIL(mock_puts_under_way(card_at(0)));
    cut(SENDER, RECEIVER);
    STEP_UNTIL(send->ended && receive->ended);
    EXPECT(send->payload.op.status == RT_PEER_LOST && receive->payload.op.status == RT_PEER_LOST);
}

/* The mock's lanes have no socket, as if its cable were down. */
static void goodbye_needs_no_socket(void)
{
    post_both(RT_SEGMENT);
    harm_card(SENDER, RECEIVER, 0, PATH_GOES_SILENT);
    expect_delivery();
    world.sockets_are_cut = true;
    leave(SENDER);
    STEP_UNTIL(!end_of(SENDER, RECEIVER)->link.lane && !end_of(RECEIVER, SENDER)->link.lane);
}

/* Sends a frame with any head, as a faulty peer would. */
static void expect_refusal(int kind, uint32_t tag, uint32_t number, uint32_t acknowledged,
                           size_t claimed, size_t length)
{
    rt_bond *bond = bond_of(end_of(SENDER, RECEIVER));
    char bytes[RT_BOND_HEAD + 256];
    memset(bytes, 0xff, sizeof bytes);
    rt_store(bytes, 8, rt_frame_pack((rt_frame_kind)kind, claimed, tag));
    rt_store(bytes + 8, 4, bond->numbered + number);
    rt_store(bytes + 12, 4, bond->received + acknowledged);
    rt_lane *lane = bond->lanes[0].lane;
    EXPECT(lane->transport->send(lane, RT_FRAME_MESSAGE, &(rt_bytes){bytes, length}, 1, length));
    world.dropped[SENDER][RECEIVER] = world.dropped[RECEIVER][SENDER] = true;
    rt_bond *theirs = bond_of(end_of(RECEIVER, SENDER));
    while (!theirs->ending)
        EXPECT(mock_step(world.between[SENDER][RECEIVER]) ||
               poll_bond(end_of(RECEIVER, SENDER), &(rt_event){0}) != RT_EVENT_NONE);
    EXPECT(strstr(theirs->lane.failure.text, "malformed"));
}

static void malformed_frame_ends_the_link(void)
{
    static unsigned played;
    settle();
    switch (played++ % 9) {
    case 0:
        return expect_refusal(RT_BOND_ACK, 0, 0, 0, 0, RT_BOND_HEAD - 1);
    case 1:
        return expect_refusal(RT_FRAME_MESSAGE, 0, 1, 0, 9, RT_BOND_HEAD + 8);
    case 2:
        return expect_refusal(RT_FRAME_MESSAGE, 0, 2, 0, 8, RT_BOND_HEAD + 8);
    case 3:
        return expect_refusal(RT_BOND_ACK, 0, 0, 1, 0, RT_BOND_HEAD);
    case 4:
        return expect_refusal(RT_BOND_DOWN, RT_MAX_BONDED, 1, 0, 0, RT_BOND_HEAD);
    case 5:
        return expect_refusal(RT_BOND_LANDED, 0, 1, 0, 8, RT_BOND_HEAD + 8);
    case 6:
        return expect_refusal(RT_BOND_LANDED, 0, 1, 0, 3, RT_BOND_HEAD + 3);
    case 7:
        return expect_refusal(RT_BOND_STEP, 1, 1, 0, 8, RT_BOND_HEAD + 8);
    default:
        return expect_refusal(200, 0, 1, 0, 0, RT_BOND_HEAD);
    }
}

#define SCENARIO(name) {#name, name}
static const struct {
    const char *name;
    void (*play)(void);
} scenarios[] = {
    SCENARIO(both_cards_carry_a_large_tensor),
    SCENARIO(slow_card_takes_little),
    SCENARIO(any_card_can_be_lost_again_and_again),
    SCENARIO(lost_card_is_reported_once_at_each_end),
    SCENARIO(duplicate_held_back_on_a_dead_lane_cannot_reach_out),
    SCENARIO(standby_works_only_while_it_must),
    SCENARIO(frozen_peer_costs_no_lane),
    SCENARIO(outage_of_all_cards_is_outlasted),
    SCENARIO(ends_that_see_different_ports_go_first_outlast_the_outage),
    SCENARIO(any_step_of_connecting_again_may_fail),
    SCENARIO(peer_is_lost_with_its_last_lane),
    SCENARIO(goodbye_needs_no_socket),
    SCENARIO(malformed_frame_ends_the_link),
};

int main(int argc, char **argv)
{
    const mock_options options = {
        .can = {.max_frame = 1000,
                .eager_limit = RT_SMALL_SIZE,
                .puts = true,
                .max_put = RT_SEGMENT / 4,
                .max_copied_put = RT_SMALL_SIZE,
                .worth_registering = RT_BOUNCE / 2},
        .window = 4000,
        .put_slots = 4,
        .cards = 2,
        .ends_alone = true,
    };
    tracing = argc == 3 && strcmp(argv[2], "--trace") == 0;
    for (size_t index = 0; argc > 1 && index < sizeof scenarios / sizeof *scenarios; index++) {
        if (strcmp(scenarios[index].name, argv[1]) != 0)
            continue;
        for (uint64_t seed = 0; seed < SEEDS; seed++) {
            TRACE("---- seed %lu", seed);
            world_open(2, seed);
            world.has_standby = scenarios[index].play == standby_works_only_while_it_must;
            connect_members(SENDER, RECEIVER, options);
            scenarios[index].play();
            settle();
            judge_rest();
            judge_bonds();
            world_close();
        }
        return 0;
    }
    fprintf(stderr, "usage: %s SCENARIO [--trace]\n", argv[0]);
    return 2;
}
