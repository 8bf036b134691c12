/* An ended receive gives its tensor to the next one (rule 14), and closing drops or keeps it (15).
 */
#include "scenario.h"

static transfer *delivered(tensor_kind kind, transfer **send)
{
    *send = send_one(kind);
    transfer *receive = receive_one(POOL);
    run_until_idle();
    expect_delivery(receive, *send);
    return receive;
}

static void restored_tensors_keep_the_order_in_which_they_came(void)
{
    transfer *sends[5];
    transfer *receives[4];
    for (int index = 0; index < 4; index++)
        receives[index] = delivered(index % 2 ? SMALL : LARGE, &sends[index]);
    sends[4] = send_one(SMALL);
    run_until_idle();
    static const int order[] = {2, 0, 3, 1};
    for (int index = 0; index < 4; index++)
        EXPECT(restore(receives[order[index]]));
    for (int index = 0; index < 5; index++) {
        int source = index % 2 ? SENDER : RT_ANY_PEER;
        expect_delivery(post_receive(RECEIVER, source, STEP_KEY, POOL), sends[index]);
    }
}

static void restored_tensor_goes_to_a_receive_that_has_offered_its_memory(void)
{
    transfer *send;
    transfer *first = delivered(LARGE, &send);
    transfer *second = receive_one(LARGE);
    take(SENDER, RT_TENSOR_REQUEST);
    restore(first);
    /* The sender could write there until it has answered. */
    EXPECT((second->status == RT_PENDING) == link_is(VERBS));
    run_until_idle();
    expect_delivery(second, send);
}

static void link_is_cut_while_a_receive_takes_back_its_memory_for_a_restored_tensor(void)
{
    transfer *send;
    transfer *first = delivered(SMALL, &send);
    transfer *second = receive_one(LARGE);
    take(SENDER, RT_TENSOR_REQUEST);
    send_one(LARGE);
    move_a_piece();
    restore(first);
    cut(RECEIVER, SENDER);
    EXPECT(second->status == RT_PEER_LOST);
    expect_delivery(receive_one(POOL), send);
}

static void small_tensor_does_not_overtake_a_restored_one(void)
{
    transfer *send;
    transfer *first = delivered(LARGE, &send);
    transfer *second = receive_one(LARGE);
    take(SENDER, RT_TENSOR_REQUEST);
    transfer *later = send_one(DEAD);
    restore(first);
    transfer *third = post_receive(RECEIVER, RT_ANY_PEER, STEP_KEY, POOL);
    run_until_idle();
    expect_delivery(second, send);
    EXPECT(third->status == RT_OK && third->found == later->kind);
}

static void restored_tensor_can_be_reclaimed_until_it_is_taken(void)
{
    transfer *send;
    transfer *first = delivered(SMALL, &send);
    EXPECT(rt_protocol_reclaim(protocol_of(RECEIVER), SENDER, restore(first)));
    EXPECT(topics_in_use(RECEIVER) == 0);
    first->status = RT_OK;

    uint64_t id = restore(delivered(SMALL, &send));
    expect_delivery(receive_one(POOL), send);
    EXPECT(!rt_protocol_reclaim(protocol_of(RECEIVER), SENDER, id));
}

static void closing_reports_what_the_sender_takes_for_delivered(void)
{
    send_one(SMALL);
    send_one(LARGE);
    run_until_idle();
    send_one(SMALL);
    close_member(RECEIVER);
    take(RECEIVER, RT_TENSOR_WRITE);
    EXPECT(world.members[RECEIVER].discarded == 2);
}

/* The oracle knows nothing of successors, so only memory is checked here. */
static void successor_gets_what_arrived_and_then_what_was_announced(void)
{
    world.forged = true;
    rt_member_at(protocol_of(SENDER), RECEIVER)->behind = true;
    rt_member_at(protocol_of(RECEIVER), SENDER)->lead = 1;
    transfer *sends[] = {send_one(SMALL), send_one(LARGE), send_one(SMALL)};
    transfer *answer = post_receive(SENDER, RECEIVER, PLAIN_KEY, LARGE);
    take(RECEIVER, RT_TENSOR_WRITE);
    take(RECEIVER, RT_BUFFER_REQUEST);
    close_member(RECEIVER);
    take(RECEIVER, RT_BUFFER_REQUEST);
    take(SENDER, RT_ACK);
    take(SENDER, RT_GOODBYE);
    take(SENDER, RT_ACK);
    cut(RECEIVER, SENDER);
    cut(SENDER, RECEIVER);
    EXPECT(answer->status == RT_PENDING && world.members[RECEIVER].discarded == 0);

    static rt_protocol successor;
    EXPECT(rt_protocol_init(&successor, &ops, 2, RECEIVER));
    EXPECT(rt_protocol_inherit(&successor, protocol_of(RECEIVER)));
    EXPECT(rt_member_at(&successor, SENDER)->rdescs_by_id.count == 1);
    rt_protocol_free(&successor);

    reincarnate(SENDER, RECEIVER);
    dial(SENDER, RECEIVER, end_of(SENDER, RECEIVER)->kind);
    attach(SENDER, RECEIVER);
    for (uint64_t number = 1; number <= 2; number++)
        EXPECT(rt_protocol_sending(protocol_of(SENDER), RECEIVER, number) ==
               &sends[number]->loan->op);
}

const scenario restoring[] = {
    SCENARIO(restored_tensors_keep_the_order_in_which_they_came, ON_ALL),
    SCENARIO(restored_tensor_goes_to_a_receive_that_has_offered_its_memory, ON_ALL),
    SCENARIO(link_is_cut_while_a_receive_takes_back_its_memory_for_a_restored_tensor, ON_VERBS),
    SCENARIO(small_tensor_does_not_overtake_a_restored_one, ON_ALL),
    SCENARIO(restored_tensor_can_be_reclaimed_until_it_is_taken, ON_TCP),
    SCENARIO(closing_reports_what_the_sender_takes_for_delivered, ON_TCP),
    SCENARIO(successor_gets_what_arrived_and_then_what_was_announced, ON_ALL),
    {0},
};
