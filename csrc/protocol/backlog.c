/*
 * A sender's backlog: the sends and tombstones that have no header yet, for want of a link or of
 * credits (rule 16). Each waits on its channel, with room reserved for it in the journal.
 */
#include "protocol/internal.h"

/* Lists the channel with its member exactly while it has a backlog. */
static void update(rt_protocol *protocol, rt_channel *channel)
{
    rt_member *member = rt_member_at(protocol, channel->peer);
    if (!channel->tombstones && rt_list_empty(&channel->sends))
        rt_list_remove(&channel->of_backlog);
    else if (!rt_channel_in_our_backlog(channel))
        rt_list_append(&member->backlog, &channel->of_backlog);
    member->told_our_backlog &= !rt_list_empty(&member->backlog);
}

static void notify(rt_protocol *protocol, const rt_channel *channel)
{
    rt_member_at(protocol, channel->peer)->told_our_backlog = true;
    rt_acknowledge(protocol, channel->peer, &channel->topic->key, false);
}

bool rt_backlog_add(rt_protocol *protocol, rt_op *send)
{
    rt_channel *channel = send->channel = rt_channel_open(protocol, &send->key, send->peer);
    if (!channel)
        return false;
    bool first = !rt_channel_in_our_backlog(channel);
    rt_list_append(&channel->sends, &send->of_backlog);
    update(protocol, channel);
    if (first && rt_member_at(protocol, send->peer)->state == RT_MEMBER_LINKED)
        notify(protocol, channel);
    return true;
}

void rt_backlog_remove(rt_protocol *protocol, rt_op *send)
{
    if (!send->channel)
        return;
    rt_list_remove(&send->of_backlog);
    update(protocol, send->channel);
    rt_channel_prune(protocol, send->channel);
    send->channel = NULL;
}

bool rt_backlog_add_tombstone(rt_protocol *protocol, int peer, const rt_key *key)
{
    if (rt_aborted_find(protocol, key) || rt_key_is_of_a_fetch(key))
        return true;
    rt_channel *channel = rt_channel_open(protocol, key, peer);
    if (!channel)
        return false;
    bool reserved = rt_journal_reserve(rt_member_at(protocol, peer), &channel->topic->key);
    channel->tombstones += reserved;
    update(protocol, channel);
    rt_channel_prune(protocol, channel);
    return reserved;
}

void rt_backlog_drop_tombstones(rt_protocol *protocol, rt_channel *channel, bool owed)
{
    rt_member *member = rt_member_at(protocol, channel->peer);
    for (; channel->tombstones; channel->tombstones--) {
        if (owed)
            rt_journal_add(member, &channel->topic->key);
        else
            rt_journal_give_up(member, &channel->topic->key);
    }
    update(protocol, channel);
}

/* Sends the channel's next header, and prunes. False if there are no credits for it. */
static bool send_next(rt_protocol *protocol, rt_channel *channel, bool asked)
{
    if (!channel->tombstones)
        return rt_send_start(protocol, RT_FIRST(&channel->sends, rt_op, of_backlog), asked);
    static const char dead[8] = {RT_DEAD};
    rt_message tombstone = {
        .type = RT_BUFFER_REQUEST,
        .lost = true,
        .ask = asked,
        .key = channel->topic->key,
        .description = {dead, sizeof dead},
    };
    if (!rt_credits_spend(protocol, channel->peer, &tombstone))
        return false;
    channel->tombstones--;
    /* Rule 3. */
    rt_held_offer_drop(protocol, channel);
    update(protocol, channel);
    rt_emit_header(protocol, channel->peer, &tombstone, NULL);
    rt_channel_prune(protocol, channel);
    return true;
}

/* Sends go in the order in which they were made, as they would have on a link. */
void rt_backlog_start(rt_protocol *protocol, int peer)
{
    rt_member *member = rt_member_at(protocol, peer);
    RT_EACH (node, &member->backlog) {
        rt_channel *channel = RT_OWNER(node, rt_channel, of_backlog);
        for (size_t left = channel->tombstones; left && send_next(protocol, channel, false);)
            left--;
    }
    RT_EACH (node, &member->sends) {
        rt_op *send = RT_OWNER(node, rt_op, queue);
        if (!send->channel->tombstones && send->channel->sends.next == &send->of_backlog)
            rt_send_start(protocol, send, false);
    }
    RT_EACH (node, &member->backlog)
        notify(protocol, RT_OWNER(node, rt_channel, of_backlog));
}

/* Whether the next header is so long that its refusal says little about the other channels'. */
static bool next_is_long(const rt_protocol *protocol, const rt_channel *channel)
{
    return !channel->tombstones &&
           RT_FIRST(&channel->sends, rt_op, of_backlog)->description.length >
               protocol->credits / 256;
}

/* Channels take turns, until a header of ordinary length is refused or a whole round is. */
void rt_backlog_resume(rt_protocol *protocol, int peer)
{
    rt_list *backlog = &rt_member_at(protocol, peer)->backlog;
    rt_channel *channel, *first_refused = NULL;
    while ((channel = RT_FIRST(backlog, rt_channel, of_backlog)) && channel != first_refused) {
        rt_list_remove(&channel->of_backlog);
        rt_list_append(backlog, &channel->of_backlog);
        if (send_next(protocol, channel, false))
            first_refused = NULL;
        else if (!next_is_long(protocol, channel))
            return;
        else if (!first_refused)
            first_refused = channel;
    }
}

const char *rt_on_ask(rt_protocol *protocol, int peer, const rt_message *ask)
{
    const rt_member *member = rt_member_at(protocol, peer);
    rt_channel *channel = rt_channel_find(protocol, &ask->key, peer);
    if (!channel || !rt_channel_in_our_backlog(channel) || !member->told_our_backlog) {
        rt_acknowledge(protocol, peer, &ask->key, true);
        return NULL;
    }
    /* A lawful peer overfills the journal by at most 8 MiB of offers and 5 MiB of answers. */
    if (member->journal.end - member->journal.start > 2 * RT_CREDITS)
        return "an ask while its ACKs are long overdue";
    send_next(protocol, channel, true);
    return NULL;
}
