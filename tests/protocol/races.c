/* The races that simpler versions of the rules lost. The oracle judges each of them as well. */
#include "scenario.h"

/* Makes the next pool receive offer a buffer. */
static void teach_the_size(void)
{
    send_one(LARGE);
    receive_one(POOL);
    run_until_idle();
}

/* ---- Offers ---- */

static void offer_crosses_an_eager_write_and_a_large_send_follows(void)
{
    transfer *first = receive_one(LARGE);
    send_one(DEAD);
    take(SENDER, RT_TENSOR_REQUEST);
    take(RECEIVER, RT_TENSOR_WRITE);
    EXPECT(first->status == RT_OK && first->found == DEAD);
    transfer *large = send_one(LARGE);
    take(RECEIVER, RT_BUFFER_REQUEST);
    transfer *second = receive_one(LARGE);
    run_until_idle();
    expect_delivery(second, large);
}

static void any_source_receive_is_older_than_a_named_one(void)
{
    transfer *older = post_receive(RECEIVER, RT_ANY_PEER, STEP_KEY, LARGE);
    transfer *named = receive_one(LARGE);
    EXPECT(!next_frame(RECEIVER, SENDER));
    transfer *first = send_one(LARGE);
    run_until_idle();
    expect_delivery(older, first);
    transfer *second = send_one(LARGE);
    EXPECT(upcoming(RECEIVER).offered);
    run_until_idle();
    expect_delivery(named, second);
}

static void offer_is_voided_by_a_hash_collision_and_then_cancelled(void)
{
    transfer *receive = post_receive(RECEIVER, SENDER, PLAIN_KEY, LARGE);
    post_send(SENDER, RECEIVER, COLLIDING_KEY, SMALL);
    run_until_idle();
    EXPECT(rt_member_at(protocol_of(SENDER), RECEIVER)->held_offers == 0);
    cancel(receive);
    take(SENDER, RT_CANCEL);
    take(RECEIVER, RT_CANCEL_ACK);
    EXPECT(receive->status == RT_CANCELLED);
}

static void mismatch_with_an_offer_outstanding(void)
{
    transfer *wrong = receive_one(LARGE_INTEGERS);
    take(SENDER, RT_TENSOR_REQUEST);
    transfer *send = send_one(LARGE);
    take(RECEIVER, RT_BUFFER_REQUEST);
    EXPECT(wrong->status == RT_MISMATCH && wrong->found == LARGE);
    transfer *right = receive_one(LARGE);
    run_until_idle();
    expect_delivery(right, send);
}

static void small_tensor_overtakes_the_payload_of_a_write_into_an_offer(void)
{
    transfer *first = receive_one(LARGE);
    transfer *second = receive_one(POOL);
    take(SENDER, RT_TENSOR_REQUEST);
    transfer *large = send_one(LARGE);
    transfer *small = send_one(SMALL);
    take(RECEIVER, RT_TENSOR_WRITE);
    take(RECEIVER, RT_TENSOR_WRITE);
    expect_delivery(second, small);
    EXPECT(first->status == RT_PENDING);
    run_until_idle();
    expect_delivery(first, large);
}

/* ---- Crossings ---- */

static void cancel_crosses_buffer_request(void)
{
    transfer *cancelled = receive_one(LARGE);
    transfer *send = send_one(LARGE);
    EXPECT(cancel(cancelled) == (link_is(VERBS) ? RT_PENDING : RT_CANCELLED));
    take(RECEIVER, RT_BUFFER_REQUEST);
    EXPECT(cancelled->status == RT_CANCELLED);
    transfer *next = receive_one(LARGE);
    run_until_idle();
    expect_delivery(next, send);
}

static void withdraw_crosses_buffer_response(void)
{
    transfer *send = send_one(LARGE);
    take(RECEIVER, RT_BUFFER_REQUEST);
    transfer *receive = receive_one(LARGE);
    EXPECT(cancel(send) == RT_CANCELLED);
    take(SENDER, RT_BUFFER_RESPONSE);
    take(RECEIVER, RT_WITHDRAW);
    EXPECT(receive->status == RT_WITHDRAWN && receive->mark == BLANK);
    EXPECT(!next_frame(SENDER, RECEIVER) && world.job_count == 0);
}

static void timeout_crosses_a_write_into_out(void)
{
    transfer *receive = receive_one(LARGE);
    take(SENDER, RT_TENSOR_REQUEST);
    transfer *send = send_one(LARGE);
    EXPECT(cancel(receive) == (link_is(VERBS) ? RT_PENDING : RT_CANCELLED));
    run_until_idle();
    /* Only a card writes unasked. Elsewhere the tensor goes to the next receive. */
    expect_delivery(link_is(VERBS) ? receive : receive_one(LARGE), send);
}

static void timeout_crosses_a_write_into_a_pool_buffer(void)
{
    teach_the_size();
    transfer *receive = receive_one(POOL);
    take(SENDER, RT_TENSOR_REQUEST);
    transfer *send = send_one(LARGE);
    EXPECT(cancel(receive) == RT_CANCELLED);
    run_until_idle();
    expect_delivery(receive_one(LARGE), send);
}

/* ---- A matched large tensor, and a small one behind it ---- */

static transfer *match_large_before_small(transfer **large, transfer **small)
{
    *large = send_one(LARGE);
    *small = send_one(SMALL);
    run_until_idle();
    return receive_one(POOL);
}

static void first_receive_is_withdrawn_with_no_younger_receive(void)
{
    transfer *large, *small;
    EXPECT(cancel(match_large_before_small(&large, &small)) == RT_CANCELLED);
    transfer *second = receive_one(POOL);
    transfer *third = receive_one(POOL);
    run_until_idle();
    expect_delivery(second, large);
    expect_delivery(third, small);
}

static void first_receive_is_withdrawn_after_a_younger_took_the_small_tensor(void)
{
    transfer *large, *small;
    transfer *first = match_large_before_small(&large, &small);
    expect_delivery(receive_one(POOL), small);
    EXPECT(cancel(first) == RT_OK);
    run_until_idle();
    expect_delivery(first, large);
}

static void first_send_is_withdrawn_with_a_small_tensor_behind_it(void)
{
    transfer *large, *small;
    transfer *first = match_large_before_small(&large, &small);
    EXPECT(cancel(large) == RT_CANCELLED);
    run_until_idle();
    EXPECT(first->status == RT_WITHDRAWN);
    expect_delivery(receive_one(POOL), small);
}

static void link_is_cut_with_a_small_tensor_behind_an_announced_one(void)
{
    send_one(LARGE);
    transfer *small = send_one(SMALL);
    run_until_idle();
    cut(RECEIVER, SENDER);
    EXPECT(receive_one(POOL)->status == RT_PEER_LOST);
    expect_delivery(receive_one(POOL), small);
}

/* ---- Abort and close ---- */

static transfer *start_a_write(tensor_kind wanted, transfer **send)
{
    teach_the_size();
    transfer *receive = receive_one(wanted);
    take(SENDER, RT_TENSOR_REQUEST);
    *send = send_one(LARGE);
    take(RECEIVER, RT_TENSOR_WRITE);
    move_a_piece();
    return receive;
}

static void receiver_aborts_while_a_write_into_out_is_in_flight(void)
{
    transfer *send;
    transfer *receive = start_a_write(LARGE, &send);
    abort_step(RECEIVER, STEP_KEY);
    take(SENDER, RT_ABORT);
    EXPECT(receive->status == RT_PENDING && send->status == RT_PENDING);
    run_until_idle();
    EXPECT(receive->status == RT_ABORTED && send->status == RT_ABORTED);
}

static void sender_aborts_while_a_write_into_a_pool_buffer_is_in_flight(void)
{
    transfer *send;
    transfer *receive = start_a_write(POOL, &send);
    abort_step(SENDER, STEP_KEY);
    take(RECEIVER, RT_ABORT);
    EXPECT(receive->status == RT_ABORTED && world.members[RECEIVER].buffers == 1);
    run_until_idle();
    EXPECT(send->status == RT_ABORTED && world.members[RECEIVER].buffers == 0);
}

static void receiver_closes_while_a_write_is_in_flight(void)
{
    transfer *send;
    transfer *receive = start_a_write(LARGE, &send);
    close_member(RECEIVER);
    EXPECT(receive->status == RT_PENDING && rt_protocol_busy(protocol_of(RECEIVER), SENDER));
    run_until_idle();
    expect_delivery(receive, send);
}

static void receiver_closes_and_fences_while_a_write_is_in_flight(void)
{
    transfer *send;
    transfer *receive = start_a_write(LARGE, &send);
    close_member(RECEIVER);
    cut(RECEIVER, SENDER);
    EXPECT(receive->status == RT_PEER_LOST);
    run_until_idle();
    EXPECT(send->status != RT_PENDING);
}

static void sender_closes_while_a_write_is_in_flight(void)
{
    transfer *send;
    transfer *receive = start_a_write(LARGE, &send);
    close_member(SENDER);
    EXPECT(rt_protocol_busy(protocol_of(SENDER), RECEIVER));
    run_until_idle();
    expect_delivery(receive, send);
    EXPECT(send->status == RT_OK && rt_member_at(protocol_of(RECEIVER), SENDER)->finished);
}

static void goodbye_follows_one_announced_and_one_eager_tensor(void)
{
    transfer *large = send_one(LARGE);
    transfer *small = send_one(SMALL);
    close_member(SENDER);
    run_until_idle();
    transfer *first = receive_one(POOL);
    transfer *second = receive_one(POOL);
    EXPECT(receive_one(POOL)->status == RT_PEER_LOST);
    run_until_idle();
    expect_delivery(first, large);
    expect_delivery(second, small);
}

/* ---- Others ---- */

static void frozen_sender_is_fenced_before_out_is_let_go(void)
{
    transfer *receive = receive_one(LARGE);
    take(SENDER, RT_TENSOR_REQUEST);
    EXPECT(cancel(receive) == RT_PENDING &&
           rt_member_at(protocol_of(RECEIVER), SENDER)->cancel_pending == 1);
    cut(RECEIVER, SENDER);
    EXPECT(receive->status == RT_CANCELLED);
    transfer *late = send_one(LARGE);
    run_until_idle();
    EXPECT(late->status == RT_PEER_LOST);
}

static void eager_tensor_finds_no_memory_while_a_receive_from_any_source_waits(void)
{
    dial(RECEIVER, RECEIVER, TCP);
    attach(RECEIVER, RECEIVER);
    post_receive(RECEIVER, RT_ANY_PEER, STEP_KEY, POOL);
    post_send(RECEIVER, RECEIVER, STEP_KEY, SMALL);
    world.habits.starve = 100;
    run_until_idle();
    judge_quiescence();
}

static void step_number_does_not_count_without_a_step(void)
{
    rt_key key = *key_at(PLAIN_KEY);
    key.step = 7;
    transfer *send = post_send(SENDER, RECEIVER, PLAIN_KEY, SMALL);
    run_until_idle();
    EXPECT(rt_channel_find(protocol_of(RECEIVER), &key, SENDER));
    expect_delivery(post_receive(RECEIVER, SENDER, PLAIN_KEY, POOL), send);
}

static void oldest_abort_is_forgotten(void)
{
    cut(SENDER, RECEIVER);
    for (uint64_t step = 0; step <= RT_REMEMBERED_ABORTS; step++)
        EXPECT(rt_protocol_abort(protocol_of(SENDER), (rt_bytes){0}, step, (rt_bytes){0}));
    EXPECT(!rt_aborted_find(protocol_of(SENDER), key_at(STEP_KEY)));
    EXPECT(rt_aborted_find(protocol_of(SENDER), key_at(NEXT_STEP_KEY)));
}

static void unlinked_guests_do_not_count_for_a_receive_from_any_source(void)
{
    rt_protocol *protocol = protocol_of(RECEIVER);
    const rt_member *sender = rt_member_at(protocol, SENDER);
    for (int guest = 2; guest < 40; guest++)
        EXPECT(rt_protocol_add_member(protocol) == guest);
    EXPECT(protocol->size == 2 && rt_member_at(protocol, SENDER) == sender);
    rt_protocol_lose(protocol, 2, RT_PEER_LOST, "it left");
    transfer *receive = post_receive(RECEIVER, RT_ANY_PEER, STEP_KEY, POOL);
    EXPECT(receive->status == RT_PENDING);
    cut(RECEIVER, SENDER);
    EXPECT(receive->status == RT_PEER_LOST);
}

const scenario races[] = {
    SCENARIO(offer_crosses_an_eager_write_and_a_large_send_follows, ON_ALL),
    SCENARIO(any_source_receive_is_older_than_a_named_one, ON_ALL),
    SCENARIO(offer_is_voided_by_a_hash_collision_and_then_cancelled, ON_ALL),
    SCENARIO(mismatch_with_an_offer_outstanding, ON_ALL),
    SCENARIO(small_tensor_overtakes_the_payload_of_a_write_into_an_offer, ON_ALL),
    SCENARIO(cancel_crosses_buffer_request, ON_ALL),
    SCENARIO(withdraw_crosses_buffer_response, ON_ALL),
    SCENARIO(timeout_crosses_a_write_into_out, ON_ALL),
    SCENARIO(timeout_crosses_a_write_into_a_pool_buffer, ON_ALL),
    SCENARIO(first_receive_is_withdrawn_with_no_younger_receive, ON_ALL),
    SCENARIO(first_receive_is_withdrawn_after_a_younger_took_the_small_tensor, ON_ALL),
    SCENARIO(first_send_is_withdrawn_with_a_small_tensor_behind_it, ON_ALL),
    SCENARIO(link_is_cut_with_a_small_tensor_behind_an_announced_one, ON_ALL),
    SCENARIO(receiver_aborts_while_a_write_into_out_is_in_flight, ON_ALL),
    SCENARIO(sender_aborts_while_a_write_into_a_pool_buffer_is_in_flight, ON_ALL),
    SCENARIO(receiver_closes_while_a_write_is_in_flight, ON_ALL),
    SCENARIO(receiver_closes_and_fences_while_a_write_is_in_flight, ON_ALL),
    SCENARIO(sender_closes_while_a_write_is_in_flight, ON_ALL),
    SCENARIO(goodbye_follows_one_announced_and_one_eager_tensor, ON_ALL),
    SCENARIO(frozen_sender_is_fenced_before_out_is_let_go, ON_VERBS),
    SCENARIO(eager_tensor_finds_no_memory_while_a_receive_from_any_source_waits, ON_TCP),
    SCENARIO(step_number_does_not_count_without_a_step, ON_TCP),
    SCENARIO(oldest_abort_is_forgotten, ON_TCP),
    SCENARIO(unlinked_guests_do_not_count_for_a_receive_from_any_source, ON_TCP),
    {0},
};
