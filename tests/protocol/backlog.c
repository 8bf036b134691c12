/* A sender runs out of credits, and the receiver asks by name (rule 16). */
#include "scenario.h"

enum {
    CREDITS = 6 * RT_HEADER_OVERHEAD, /* two eager tensors and two announcements */
    FITTING = 4,
};

static void limit_credits(void)
{
    protocol_of(SENDER)->credits = protocol_of(RECEIVER)->credits = CREDITS;
}

/* With tensors that nobody receives until the end. */
static void use_up_credits(void)
{
    limit_credits();
    for (int sent = 0; sent < FITTING; sent++)
        post_send(SENDER, RECEIVER, PLAIN_KEY, SMALL);
    run_until_idle();
}

static size_t kept(void)
{
    return rt_member_at(protocol_of(RECEIVER), SENDER)->rdescs_by_id.count;
}

static void link_again(bool anew)
{
    cut(RECEIVER, SENDER);
    cut(SENDER, RECEIVER);
    if (anew)
        reincarnate(SENDER, RECEIVER);
    dial(SENDER, RECEIVER, end_of(SENDER, RECEIVER)->kind);
    attach(SENDER, RECEIVER);
    attach(RECEIVER, SENDER);
}

static void backlog_stays_at_the_sender_and_follows_in_order(void)
{
    limit_credits();
    transfer *sends[20];
    for (int index = 0; index < 20; index++)
        sends[index] = send_one(index % 3 == 2 ? LARGE : SMALL);
    for (int index = 0; index < 20; index++) {
        run_until_idle();
        EXPECT(kept() <= FITTING + 2);
        transfer *receive = receive_one(POOL);
        run_until_idle();
        expect_delivery(receive, sends[index]);
    }
}

static void receive_is_older_than_the_backlog(void)
{
    use_up_credits();
    transfer *receive = receive_one(SMALL);
    EXPECT(!next_frame(RECEIVER, SENDER));
    transfer *send = send_one(SMALL);
    take(RECEIVER, RT_ACK);
    EXPECT(upcoming(SENDER).ask);
    run_until_idle();
    expect_delivery(receive, send);
}

static void receive_from_any_source_is_younger_than_the_backlog(void)
{
    use_up_credits();
    transfer *send = send_one(SMALL);
    run_until_idle();
    EXPECT(kept() == FITTING);
    transfer *receive = post_receive(RECEIVER, RT_ANY_PEER, STEP_KEY, POOL);
    run_until_idle();
    expect_delivery(receive, send);
}

static void ask_crosses_the_notice_of_its_tensor(void)
{
    use_up_credits();
    post_send(SENDER, RECEIVER, PLAIN_KEY, SMALL);
    run_until_idle();
    transfer *receive = receive_one(SMALL);
    transfer *send = send_one(SMALL);
    take(RECEIVER, RT_ACK);
    take(SENDER, RT_TENSOR_REQUEST);
    EXPECT(!next_frame(RECEIVER, SENDER));
    run_until_idle();
    expect_delivery(receive, send);
}

static void tensor_is_sent_just_after_an_ask_found_nothing(void)
{
    use_up_credits();
    post_send(SENDER, RECEIVER, PLAIN_KEY, SMALL);
    run_until_idle();
    transfer *receive = receive_one(SMALL);
    take(SENDER, RT_TENSOR_REQUEST);
    transfer *send = send_one(SMALL);
    run_until_idle();
    expect_delivery(receive, send);
}

static void answer_crosses_the_cancel_of_its_receive(void)
{
    use_up_credits();
    transfer *first = send_one(SMALL);
    send_one(SMALL);
    run_until_idle();
    EXPECT(cancel(receive_one(SMALL)) == RT_CANCELLED);
    run_until_idle();
    EXPECT(kept() == FITTING + 1);
    transfer *receive = receive_one(SMALL);
    run_until_idle();
    expect_delivery(receive, first);
}

static void send_with_an_offer_does_not_overtake_its_backlog(void)
{
    use_up_credits();
    transfer *small = send_one(SMALL);
    transfer *wrong = receive_one(LARGE);
    take(SENDER, RT_TENSOR_REQUEST);
    send_one(LARGE);
    run_until_idle();
    EXPECT(wrong->status == RT_MISMATCH);
    transfer *receive = receive_one(POOL);
    run_until_idle();
    expect_delivery(receive, small);
}

static void leaver_delivers_its_backlog_and_no_receive_waits_in_vain(void)
{
    use_up_credits();
    transfer *send = send_one(SMALL);
    close_member(SENDER);
    run_until_idle();
    transfer *named = post_receive(RECEIVER, SENDER, SCOPED_KEY, POOL);
    transfer *any = post_receive(RECEIVER, RT_ANY_PEER, NEXT_STEP_KEY, POOL);
    run_until_idle();
    EXPECT(named->status == RT_PEER_LOST && any->status == RT_PEER_LOST);
    transfer *receive = post_receive(RECEIVER, RT_ANY_PEER, STEP_KEY, POOL);
    run_until_idle();
    expect_delivery(receive, send);
}

static void offer_crosses_the_goodbye_of_a_leaver_with_a_backlog(void)
{
    use_up_credits();
    transfer *send = send_one(LARGE);
    take(RECEIVER, RT_ACK);
    close_member(SENDER);
    transfer *receive = receive_one(LARGE);
    run_until_idle();
    expect_delivery(receive, send);
}

static void tombstones_wait_for_credits_and_keep_their_place(void)
{
    use_up_credits();
    for (int sent = 0; sent < 3; sent++)
        send_one(SMALL);
    link_again(false);
    transfer *later = send_one(SMALL);
    run_until_idle();
    EXPECT(kept() == FITTING);
    transfer *receives[4];
    for (int index = 0; index < 4; index++)
        receives[index] = receive_one(POOL);
    run_until_idle();
    for (int index = 0; index < 3; index++)
        EXPECT(receives[index]->status == RT_PEER_LOST);
    expect_delivery(receives[3], later);
}

static void incarnations_share_one_allowance(void)
{
    for (int incarnation = 0; incarnation < 4; incarnation++) {
        link_again(true);
        use_up_credits();
        EXPECT(kept() == FITTING);
    }
}

static void offers_beyond_the_senders_limit_are_dropped(void)
{
    limit_credits();
    transfer *receives[KEY_COUNT];
    for (int key = 0; key < KEY_COUNT; key++)
        receives[key] = post_receive(RECEIVER, SENDER, key, LARGE);
    run_until_idle();
    EXPECT(topics_in_use(SENDER) == 2);
    for (int key = 0; key < KEY_COUNT; key++) {
        transfer *send = post_send(SENDER, RECEIVER, key, LARGE);
        run_until_idle();
        expect_delivery(receives[key], send);
    }
}

const scenario backlog[] = {
    SCENARIO(backlog_stays_at_the_sender_and_follows_in_order, ON_ALL),
    SCENARIO(receive_is_older_than_the_backlog, ON_ALL),
    SCENARIO(receive_from_any_source_is_younger_than_the_backlog, ON_ALL),
    SCENARIO(ask_crosses_the_notice_of_its_tensor, ON_ALL),
    SCENARIO(tensor_is_sent_just_after_an_ask_found_nothing, ON_ALL),
    SCENARIO(answer_crosses_the_cancel_of_its_receive, ON_ALL),
    SCENARIO(send_with_an_offer_does_not_overtake_its_backlog, ON_ALL),
    SCENARIO(leaver_delivers_its_backlog_and_no_receive_waits_in_vain, ON_ALL),
    SCENARIO(offer_crosses_the_goodbye_of_a_leaver_with_a_backlog, ON_ALL),
    SCENARIO(tombstones_wait_for_credits_and_keep_their_place, ON_ALL),
    SCENARIO(incarnations_share_one_allowance, ON_TCP),
    SCENARIO(offers_beyond_the_senders_limit_are_dropped, ON_ALL),
    {0},
};
