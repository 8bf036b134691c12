/* Links members, and ends or keeps their transfers when they leave or are lost. */
#include "protocol/internal.h"

static const char left[] = "it closed its endpoint";

const char *rt_member_parting(const rt_member *member)
{
    if (member->dismissed)
        return "this endpoint disconnected it";
    return member->guest ? "it disconnected, or closed its endpoint" : left;
}

const char *rt_member_loss(const rt_member *member)
{
    if (member->state == RT_MEMBER_LINKED && !member->guest)
        return "it is linked again, but this tensor was lost while it was not";
    return member->loss ? member->loss : rt_member_parting(member);
}

/* Whether it is one of the others in the cluster, and so no guest. */
static bool is_other_rank(const rt_protocol *protocol, int peer)
{
    return peer != protocol->rank && peer < protocol->size;
}

static void set_state(rt_protocol *protocol, int peer, rt_member_state state)
{
    rt_member *member = rt_member_at(protocol, peer);
    bool was_absent = rt_member_is_absent(member);
    if (member->guest)
        protocol->guests_linked +=
            (state == RT_MEMBER_LINKED) - (member->state == RT_MEMBER_LINKED);
    member->state = state;
    if (is_other_rank(protocol, peer))
        protocol->absent += rt_member_is_absent(member) - was_absent;
}

void rt_member_hear_backlog(rt_protocol *protocol, rt_member *member, bool backlog)
{
    protocol->backlogs_heard += backlog - member->heard_its_backlog;
    member->heard_its_backlog = backlog;
}

static void say_goodbye(rt_protocol *protocol, int peer, bool last)
{
    if (rt_member_at(protocol, peer)->told_reopening && !last)
        rt_protocol_heartbeat(protocol, peer);
    rt_message goodbye = {.type = RT_GOODBYE,
                          .last = last,
                          .reopening = rt_member_at(protocol, peer)->told_reopening};
    rt_emit(protocol, peer, &goodbye, NULL);
}

/* Rule 15: whether the peer is ahead, and has had no dealings with this endpoint. */
static bool awaits_our_successor(const rt_member *member)
{
    return member->lead > member->matched_lead && !member->headers_sent &&
           rt_list_empty(&member->sends) && !member->told_our_backlog;
}

/* Rule 15: a successor counts from 1, so nothing would stand for a header that was not seen. */
static bool has_seen_all(const rt_member *member)
{
    return member->journal.confirmed == member->headers_sent;
}

/* ---- Arriving ---- */

/* Rule 13. */
void rt_protocol_forget(rt_protocol *protocol, int peer, bool drop_all)
{
    rt_member *member = rt_member_at(protocol, peer);
    RT_EACH (of_member, &member->channels) {
        rt_channel *channel = RT_OWNER(of_member, rt_channel, of_member);
        /* A member that is ahead has only reopened, and we may still be in its last collective. */
        bool drop = drop_all || (rt_key_is_internal(&channel->topic->key) && !member->lead);
        RT_EACH (node, &channel->unexpected) {
            rt_rdesc *rdesc = RT_OWNER(node, rt_rdesc, channel_queue);
            rt_rdesc_unnumber(protocol, rdesc);
            if (drop)
                rt_rdesc_free(protocol, rdesc);
        }
        rt_channel_prune(protocol, channel);
    }
    rt_journal_restart(member);
    member->headers_seen = 0;
    if (drop_all)
        member->credits_taken = member->credits_released = 0;
}

bool rt_protocol_link(rt_protocol *protocol, int peer, uint64_t eager_limit, uint64_t seen)
{
    rt_member *member = rt_member_at(protocol, peer);
    if (!rt_journal_confirm(member, seen) || !rt_journal_replay(protocol, peer) ||
        !(member->last_header = calloc(RT_HEADER_SLOTS, sizeof *member->last_header)))
        return false;
    free(member->loss);
    member->loss = NULL;
    member->eager_limit = eager_limit;
    member->unreachable = member->finished = member->dismissed = member->declining = false;
    member->headers_reported = member->headers_seen;
    member->credits_used = peer == protocol->rank ? member->credits_taken : member->kept_by_peer;
    member->credits_returned = member->credits_reported = 0;
    set_state(protocol, peer, RT_MEMBER_LINKED);

    if (member->guest) {
        /* It shows the guest that we have attached the link. */
        rt_protocol_heartbeat(protocol, peer);
    } else {
        RT_EACH (node, &protocol->aborts_by_age)
            rt_aborted_tell(protocol, peer, RT_OWNER(node, rt_aborted, by_age));
    }
    /* What was received between the links may be due an ACK. */
    rt_credits_release(protocol, peer, 0);
    rt_backlog_start(protocol, peer);
    RT_EACH (node, &member->channels)
        rt_offer_make(protocol, RT_OWNER(node, rt_channel, of_member));
    member->told_reopening = protocol->closing && awaits_our_successor(member);
    if (protocol->closing)
        say_goodbye(protocol, peer, false);
    return true;
}

/* ---- Leaving ---- */

/* An endpoint that has always been alone may be waiting for itself. */
static bool can_be_deserted(const rt_protocol *protocol)
{
    return protocol->count > 1 && !protocol->listening && !protocol->guests_linked;
}

const char *rt_why_deserted(const rt_protocol *protocol)
{
    if (protocol->absent != protocol->size - 1 || !can_be_deserted(protocol))
        return NULL;
    return rt_member_loss(
        rt_member_at(protocol, protocol->size > 1 ? protocol->rank == 0 : protocol->count - 1));
}

static bool all_others_gone(const rt_protocol *protocol)
{
    for (int peer = 0; peer < protocol->size; peer++) {
        const rt_member *member = rt_member_at(protocol, peer);
        if (peer != protocol->rank && !rt_member_is_absent(member) && !member->unreachable)
            return false;
    }
    return can_be_deserted(protocol);
}

static void fail_receives(rt_protocol *protocol, rt_list *receives, rt_status status,
                          const char *reason)
{
    RT_EACH (node, receives)
        rt_receive_end(protocol, RT_OWNER(node, rt_op, queue), status, reason);
}

void rt_channel_give_up(rt_protocol *protocol, rt_channel *channel)
{
    const rt_member *member = rt_member_at(protocol, channel->peer);
    rt_topic *topic = channel->topic;
    if (rt_member_is_absent(member) && !rt_channel_is_asked(channel))
        fail_receives(protocol, &channel->receives, RT_PEER_LOST, rt_member_loss(member));
    if (!rt_list_empty(&topic->any_source) && all_others_gone(protocol) &&
        !rt_topic_is_asked(topic))
        fail_receives(protocol, &topic->any_source, RT_PEER_LOST, left);
}

static void fail_any_source(rt_protocol *protocol, rt_status status, const char *reason)
{
    RT_EACH (of_protocol, &protocol->all_topics) {
        rt_topic *topic = RT_OWNER(of_protocol, rt_topic, of_protocol);
        if (!rt_topic_is_asked(topic))
            fail_receives(protocol, &topic->any_source, status, reason);
        rt_topic_progress(protocol, topic);
    }
}

/* Voids the offers both ways, and once the link is gone, loses what was on its way. */
static void end_traffic(rt_protocol *protocol, rt_channel *channel)
{
    const rt_member *member = rt_member_at(protocol, channel->peer);
    rt_op *offering = channel->offer ? channel->offer->receive : NULL;
    /* Rule 14: its memory may hold part of an unseen write, which a mismatch would leave there. */
    if (!rt_member_is_linked(member) && offering && offering->state == RT_OP_WAITING &&
        offering->cancel_pending)
        rt_receive_end(protocol, offering, RT_PEER_LOST, rt_member_loss(member));
    rt_held_offer_drop(protocol, channel);
    rt_offer_void(protocol, channel);
    rt_backlog_drop_tombstones(protocol, channel, true);
    if (!rt_member_is_linked(member)) {
        rt_channel_end_ask(protocol, channel);
        rt_channel_lose(protocol, channel);
    }
    rt_channel_match(protocol, channel);
}

/* For a peer that will take no more tensors, and send no more headers than its backlog. */
static void stop_waiting(rt_protocol *protocol, int peer, rt_status status, const char *reason)
{
    rt_member *member = rt_member_at(protocol, peer);
    bool linked = rt_member_is_linked(member);
    RT_EACH (node, &member->sends) {
        rt_op *send = RT_OWNER(node, rt_op, queue);
        if (!linked || send->state == RT_OP_ANNOUNCED || send->state == RT_OP_QUEUED)
            rt_send_fail(protocol, send, peer == protocol->rank ? RT_CLOSED : status, reason);
    }
    RT_EACH (of_member, &member->channels) {
        rt_channel *channel = RT_OWNER(of_member, rt_channel, of_member);
        bool asked = rt_channel_is_asked(channel);
        end_traffic(protocol, channel);
        if (!rt_channel_is_asked(channel))
            fail_receives(protocol, &channel->receives, status, reason);
        if (asked && !is_other_rank(protocol, peer))
            rt_channel_give_up(protocol, channel);
        rt_channel_prune(protocol, channel);
    }
    if (peer != protocol->rank && all_others_gone(protocol))
        fail_any_source(protocol, status, reason);
}

/* Rule 15: transfers go on waiting, as for a member that has not been reached yet. */
static void await_successor(rt_protocol *protocol, int peer, const char *reason)
{
    rt_member *member = rt_member_at(protocol, peer);
    bool linked = rt_member_is_linked(member);
    RT_EACH (node, &member->sends) {
        rt_op *send = RT_OWNER(node, rt_op, queue);
        if (send->state == RT_OP_ANNOUNCED || send->state == RT_OP_QUEUED)
            rt_send_requeue(protocol, send);
        else if (!linked)
            rt_send_fail(protocol, send, RT_PEER_LOST, reason);
    }
    member->told_our_backlog = false;
    RT_EACH (of_member, &member->channels) {
        rt_channel *channel = RT_OWNER(of_member, rt_channel, of_member);
        end_traffic(protocol, channel);
        rt_channel_prune(protocol, channel);
    }
}

void rt_on_goodbye(rt_protocol *protocol, int peer, const rt_message *message)
{
    rt_member *member = rt_member_at(protocol, peer);
    member->finished |= message->last;
    if (member->state != RT_MEMBER_LINKED)
        return;
    if (message->reopening && member->behind) {
        set_state(protocol, peer, RT_MEMBER_REOPENING);
        await_successor(protocol, peer, left);
        return;
    }
    set_state(protocol, peer, RT_MEMBER_LEAVING);
    stop_waiting(protocol, peer, RT_PEER_LOST, rt_member_parting(member));
}

static void drop_fetches(rt_protocol *protocol, rt_member *member)
{
    RT_EACH (of_member, &member->channels) {
        rt_channel *channel = RT_OWNER(of_member, rt_channel, of_member);
        if (!rt_key_is_of_a_fetch(&channel->topic->key))
            continue;
        RT_EACH (node, &channel->unexpected)
            rt_rdesc_free(protocol, RT_OWNER(node, rt_rdesc, channel_queue));
        rt_channel_prune(protocol, channel);
    }
}

/* Rule 12. */
void rt_protocol_lose(rt_protocol *protocol, int peer, rt_status status, const char *reason)
{
    rt_member *member = rt_member_at(protocol, peer);
    free(member->last_header);
    member->last_header = NULL;
    rt_definitions_clear(&member->our_definitions);
    rt_definitions_clear(&member->its_definitions);
    rt_member_hear_backlog(protocol, member, false);
    member->pings_answered = member->pings;
    /* What stays queued counts against the next link too, or each link would add as much again. */
    if (rt_member_is_linked(member)) {
        member->credits_taken -= member->credits_released;
        member->credits_released = 0;
    }
    if (member->state == RT_MEMBER_REOPENING && status == RT_PEER_LOST && has_seen_all(member)) {
        set_state(protocol, peer, RT_MEMBER_UNLINKED);
        await_successor(protocol, peer, reason);
        return;
    }
    member->unreachable = status == RT_UNREACHABLE || status == RT_UNAVAILABLE;
    if (!member->unreachable) {
        free(member->loss);
        member->loss = strdup(reason);
        set_state(protocol, peer, RT_MEMBER_LOST);
    }
    member->losses++;
    stop_waiting(protocol, peer, status, reason);
    if (member->guest)
        rt_guest_sweep(protocol, peer);
    else if (!protocol->closing) /* What a closing endpoint has kept is for its successor. */
        drop_fetches(protocol, member);
}

void rt_protocol_close(rt_protocol *protocol)
{
    if (protocol->closing)
        return;
    protocol->closing = true;
    for (int peer = 0; peer < protocol->count; peer++) {
        rt_member *member = rt_member_at(protocol, peer);
        member->told_reopening = member->state == RT_MEMBER_LINKED && awaits_our_successor(member);
    }
    RT_EACH (node, &protocol->all_topics)
        rt_topic_clear(protocol, RT_OWNER(node, rt_topic, of_protocol), RT_CLOSED, NULL);
    for (int peer = 0; peer < protocol->count; peer++)
        say_goodbye(protocol, peer, false);
}

bool rt_protocol_busy(const rt_protocol *protocol, int peer)
{
    const rt_member *member = rt_member_at(protocol, peer);
    bool owed = member->state == RT_MEMBER_REOPENING
                    ? member->sends_by_number.count || !has_seen_all(member)
                    : !rt_list_empty(&member->sends);
    return owed || member->matched || member->cancel_pending;
}

void rt_protocol_finish(rt_protocol *protocol, int peer)
{
    say_goodbye(protocol, peer, true);
}
