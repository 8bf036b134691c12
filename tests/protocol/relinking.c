/* A link is cut and made again (rule 13). The oracle judges each case as well. */
#include "scenario.h"

static void cut_both_ends(void)
{
    cut(RECEIVER, SENDER);
    cut(SENDER, RECEIVER);
}

static void link_again(void)
{
    dial(SENDER, RECEIVER, end_of(SENDER, RECEIVER)->kind);
    attach(SENDER, RECEIVER);
    attach(RECEIVER, SENDER);
}

/* So many receives fail, and the next one gets a new tensor. */
static void expect_losses(int losses)
{
    transfer *later = send_one(SMALL);
    run_until_idle();
    while (losses-- > 0)
        EXPECT(receive_one(POOL)->status == RT_PEER_LOST);
    expect_delivery(receive_one(POOL), later);
}

static void each_header_that_never_arrived_fails_one_receive(void)
{
    transfer *arrived = send_one(SMALL);
    take(RECEIVER, RT_TENSOR_WRITE);
    EXPECT(send_one(SMALL)->status == RT_OK);
    send_one(LARGE);
    cut_both_ends();
    link_again();
    EXPECT(upcoming(RECEIVER).lost && upcoming(RECEIVER).number == 2);
    expect_delivery(receive_one(POOL), arrived);
    expect_losses(2);
}

static void announcement_that_arrived_fails_one_receive_and_not_two(void)
{
    send_one(LARGE);
    take(RECEIVER, RT_BUFFER_REQUEST);
    cut_both_ends();
    link_again();
    EXPECT(!next_frame(SENDER, RECEIVER));
    expect_losses(1);
}

static void tombstone_is_lost_in_its_turn(void)
{
    send_one(SMALL);
    send_one(SMALL);
    cut_both_ends();
    link_again();
    take(RECEIVER, RT_BUFFER_REQUEST);
    cut_both_ends();
    link_again();
    expect_losses(2);
}

static void tombstone_crosses_an_offer(void)
{
    send_one(SMALL);
    cut_both_ends();
    link_again();
    transfer *first = receive_one(LARGE);
    take(SENDER, RT_TENSOR_REQUEST);
    transfer *large = send_one(LARGE);
    transfer *second = receive_one(LARGE);
    run_until_idle();
    EXPECT(first->status == RT_PEER_LOST && first->mark == BLANK);
    expect_delivery(second, large);
}

static void refuse_next_header(unsigned *shortage)
{
    *shortage = 100;
    deliver(SENDER, RECEIVER);
    *shortage = 0;
    EXPECT(end_of(RECEIVER, SENDER)->state == END_DOWN);
    EXPECT(rt_member_at(protocol_of(RECEIVER), SENDER)->headers_seen == 0);
    run_until_idle();
    link_again();
    expect_losses(1);
}

static void eager_tensor_refused_for_want_of_memory_is_not_seen(void)
{
    send_one(SMALL);
    refuse_next_header(&world.habits.starve);
}

static void announcement_refused_for_want_of_memory_is_not_seen(void)
{
    send_one(LARGE);
    refuse_next_header(&world.habits.exhaust);
}

static void write_into_an_offer_refused_for_want_of_memory_is_not_seen(void)
{
    transfer *receive = receive_one(LARGE);
    take(SENDER, RT_TENSOR_REQUEST);
    send_one(LARGE);
    EXPECT(cancel(receive) == RT_CANCELLED && upcoming(RECEIVER).offered);
    refuse_next_header(&world.habits.starve);
}

static void tombstone_of_an_aborted_step_is_dropped(void)
{
    send_one(SMALL);
    cut_both_ends();
    abort_step(RECEIVER, STEP_KEY);
    link_again();
    run_until_idle();
    EXPECT(topics_in_use(RECEIVER) == 0);
    EXPECT(send_one(SMALL)->status == RT_ABORTED);
}

static void promised_send_that_found_no_link_fails_one_receive(void)
{
    world_close();
    world_open(2, 0);
    send_one(SMALL)->loan->op.promised = true;
    send_one(SMALL);
    give_up(SENDER, RECEIVER, RT_UNREACHABLE);
    link_again();
    expect_losses(1);
}

static void new_incarnation_follows_what_its_predecessor_left(void)
{
    transfer *arrived = send_one(SMALL);
    take(RECEIVER, RT_TENSOR_WRITE);
    send_one(LARGE);
    take(RECEIVER, RT_BUFFER_REQUEST);
    send_one(SMALL);
    cut_both_ends();
    reincarnate(SENDER, RECEIVER);
    link_again();
    EXPECT(!next_frame(SENDER, RECEIVER));
    /* These have the numbers that the first two had. */
    cancel(send_one(LARGE));
    cancel(send_one(LARGE));
    run_until_idle();
    expect_delivery(receive_one(POOL), arrived);
    expect_losses(1);
}

static void journal_is_emptied_without_heartbeats(void)
{
    const rt_journal *journal = &rt_member_at(protocol_of(SENDER), RECEIVER)->journal;
    for (int sent = 0; sent < RT_HEADERS_PER_ACK; sent++) {
        EXPECT(journal->confirmed == 0);
        cancel(send_one(LARGE));
        run_until_idle();
        /* The oracle has no room for so many. */
        world.transfer_count = 0;
    }
    EXPECT(journal->confirmed == RT_HEADERS_PER_ACK && journal->start == journal->end);
}

static void peer_that_miscounts_is_not_linked(void)
{
    send_one(SMALL);
    run_until_idle();
    rt_protocol_heartbeat(protocol_of(RECEIVER), SENDER);
    run_until_idle();
    cut_both_ends();
    EXPECT(!rt_protocol_link(protocol_of(SENDER), RECEIVER, EAGER_LIMIT, 0));
    EXPECT(!rt_protocol_link(protocol_of(SENDER), RECEIVER, EAGER_LIMIT, 2));
    link_again();
}

const scenario relinking[] = {
    SCENARIO(each_header_that_never_arrived_fails_one_receive, ON_ALL),
    SCENARIO(announcement_that_arrived_fails_one_receive_and_not_two, ON_ALL),
    SCENARIO(tombstone_is_lost_in_its_turn, ON_ALL),
    SCENARIO(tombstone_crosses_an_offer, ON_ALL),
    SCENARIO(eager_tensor_refused_for_want_of_memory_is_not_seen, ON_ALL),
    SCENARIO(announcement_refused_for_want_of_memory_is_not_seen, ON_ALL),
    SCENARIO(write_into_an_offer_refused_for_want_of_memory_is_not_seen, ON_TCP | ON_SHM),
    SCENARIO(tombstone_of_an_aborted_step_is_dropped, ON_TCP),
    SCENARIO(promised_send_that_found_no_link_fails_one_receive, ON_TCP),
    SCENARIO(new_incarnation_follows_what_its_predecessor_left, ON_ALL),
    SCENARIO(journal_is_emptied_without_heartbeats, ON_TCP),
    SCENARIO(peer_that_miscounts_is_not_linked, ON_TCP),
    {0},
};
