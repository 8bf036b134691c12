/* What the parts of the state machine share. */
#ifndef RT_PROTOCOL_INTERNAL_H
#define RT_PROTOCOL_INTERNAL_H

#include <stdlib.h>

#include "base/bytes.h"
#include "memory/description.h"
#include "protocol/protocol.h"

/* Everything under one scope, key and step. */
struct rt_topic {
    rt_entry by_key;
    rt_list of_protocol;
    rt_step_entry by_step;
    rt_key key;
    uint64_t text_hash;
    size_t capacity;      /* for text, if it is in the cache; else 0 */
    bool idle;            /* in the cache, and unused */
    uint64_t last_ticket; /* of the youngest receive (rule 8) */
    rt_list channels;
    rt_list any_source; /* waiting receives */
    rt_list unexpected; /* receive descriptors from every peer, oldest first */
    bool unsorted;      /* that, and its channels' queues, until rt_topic_sort */
    char text[];
};

/* A peer's offer, kept by the sender. */
typedef struct rt_held_offer {
    rt_rbuf rbuf;
    uint32_t cost;
    uint64_t capacity;
    size_t description_length;
    char description[];
} rt_held_offer;

/* A topic's traffic with one peer, both ways. */
struct rt_channel {
    rt_topic *topic;
    int peer;
    rt_list of_topic;
    rt_list of_member;
    rt_list receives; /* waiting, and naming this peer */
    rt_list unexpected;
    rt_list rdescs; /* all, whatever their state */
    rt_rdesc *offer;
    bool asked; /* and not yet answered (rule 16) */
    rt_list of_deferred_asks;
    uint64_t deferred_at; /* its member's `pings` then */
    rt_held_offer *held;
    size_t tombstones; /* the backlog: these, and then the sends */
    rt_list sends;
    rt_list of_backlog;
};

typedef struct rt_aborted {
    rt_entry by_step;
    rt_list by_age;
    rt_key key;
    const char *reason;
    char text[];
} rt_aborted;

extern const char rt_out_of_memory[];

/*
 * topic.c. Pruning frees or caches an unused channel and its topic. After a call that prunes, such
 * as starting or ending a send, a pointer to either is good only if something still uses it.
 */
/* Of the scope and key, without the step. */
uint64_t rt_key_hash(const rt_key *key, uint64_t text_hash);
void rt_topics_free(rt_protocol *protocol);
rt_channel *rt_channel_open_hashed(rt_protocol *protocol, const rt_key *key, uint64_t text_hash,
                                   int peer);
rt_topic *rt_topic_open(rt_protocol *protocol, const rt_key *key);
rt_channel *rt_channel_open(rt_protocol *protocol, const rt_key *key, int peer);
rt_channel *rt_channel_find(rt_protocol *protocol, const rt_key *key, int peer);
void rt_channel_prune(rt_protocol *protocol, rt_channel *channel);
void rt_topic_prune(rt_protocol *protocol, rt_topic *topic);
/* Lets every channel of a topic make the matches and the offer that it now can, and prunes. */
void rt_topic_progress(rt_protocol *protocol, rt_topic *topic);

/* protocol.c */
void rt_emit(rt_protocol *protocol, int peer, rt_message *message, const rt_layout *payload);
/* Emits an ACK with a name: a notice of a backlog, or the answer that there is none. */
void rt_acknowledge(rt_protocol *protocol, int peer, const rt_key *key, bool asked);
void rt_op_set_cancel_reason(rt_op *op, rt_status cancel_reason, const char *detail);
void rt_op_end(rt_protocol *protocol, rt_op *op, rt_status status, const char *detail);
/* Ends a new operation if the protocol is closing or its step is aborted. */
bool rt_op_refused(rt_protocol *protocol, rt_op *op);
void rt_report_discarded(rt_protocol *protocol, int peer, const rt_key *key);
/* Copies into `small` if it fits there, and otherwise onto the heap. */
bool rt_keep(rt_bytes *kept, rt_bytes bytes, char *small, size_t small_size);
void rt_unkeep(rt_bytes *kept, const char *small);

/* member.c */
const char *rt_member_loss(const rt_member *member);
/* Why a receive from any source has nobody left to wait for, or NULL. */
const char *rt_why_deserted(const rt_protocol *protocol);
void rt_member_hear_backlog(rt_protocol *protocol, rt_member *member, bool backlog);
/* Fails the receives that only a backlog could have served, unless they are being asked for. */
void rt_channel_give_up(rt_protocol *protocol, rt_channel *channel);
void rt_on_goodbye(rt_protocol *protocol, int peer, const rt_message *message);

/* guest.c */
/* Drops what a lost guest left that no user can receive. */
void rt_guest_sweep(rt_protocol *protocol, int peer);
/* Whether a header that crossed our GOODBYE to a guest is to be dropped. */
bool rt_guest_declines(rt_member *member, const rt_message *header);

/* credits.c */
uint32_t rt_credit_cost(const rt_key *key, rt_bytes description, uint64_t payload);
/* Whether a header of this cost would leave at most so many quarters of the credits in use. */
bool rt_credits_allow(const rt_protocol *protocol, int peer, uint32_t cost, unsigned quarters);
/* The sender's and the receiver's charge for a header. False if there are too few credits. */
bool rt_credits_spend(rt_protocol *protocol, int peer, const rt_message *header);
bool rt_credits_take(rt_protocol *protocol, int peer, const rt_message *header, uint32_t *cost);
void rt_credits_release(rt_protocol *protocol, int peer, uint32_t credits);

/* backlog.c. Adding is false without memory. */
bool rt_backlog_add(rt_protocol *protocol, rt_op *send);
/* Prunes. Harmless on a send that is in no backlog. */
void rt_backlog_remove(rt_protocol *protocol, rt_op *send);
bool rt_backlog_add_tombstone(rt_protocol *protocol, int peer, const rt_key *key);
/* Those that are still owed go back into the journal. */
void rt_backlog_drop_tombstones(rt_protocol *protocol, rt_channel *channel, bool owed);
/* These two send what the credits allow: on a new link, and when some have come back. */
void rt_backlog_start(rt_protocol *protocol, int peer);
void rt_backlog_resume(rt_protocol *protocol, int peer);
const char *rt_on_ask(rt_protocol *protocol, int peer, const rt_message *ask);

/* definition.c */
/* Makes an eager header short if it has a definition, or gives it one if it is worth it. */
void rt_definition_use(rt_protocol *protocol, int peer, rt_message *header);
const char *rt_on_definition(rt_protocol *protocol, int peer, const rt_message *header);
void rt_definitions_clear(rt_definitions *all);

/* ask.c */
/* Asks, now or later, if a receive waits and the peer has a backlog. */
void rt_channel_ask(rt_protocol *protocol, rt_channel *channel);
/* For an ask that has been answered, or whose link is gone. */
void rt_channel_end_ask(rt_protocol *protocol, rt_channel *channel);
/* Sends the deferred asks that may now go. Prunes. */
void rt_asks_resume(rt_protocol *protocol, int peer);
/* The same of every peer, for a receive from any source. False without memory. */
bool rt_topic_ask(rt_protocol *protocol, rt_topic *topic);
bool rt_topic_is_asked(const rt_topic *topic);
const char *rt_on_named_ack(rt_protocol *protocol, int peer, const rt_message *ack);

/* journal.c */
/* False without memory. What is reserved is later either added or given up. */
bool rt_journal_reserve(rt_member *member, const rt_key *key);
void rt_journal_give_up(rt_member *member, const rt_key *key);
/* Returns the next header's number. */
uint64_t rt_journal_add(rt_member *member, const rt_key *key);
/* False if the receiver cannot have seen exactly so many. */
bool rt_journal_confirm(rt_member *member, uint64_t seen);
/* Moves the headers that were never seen to the backlog, as tombstones. False without memory. */
bool rt_journal_replay(rt_protocol *protocol, int peer);
void rt_journal_restart(rt_member *member);

/* sender.c */
/* Numbers a header whose record is reserved, and emits it. */
void rt_emit_header(rt_protocol *protocol, int peer, rt_message *header, const rt_layout *payload);
/* Emits the header of a send that is next on its channel, and prunes. False without credits. */
bool rt_send_start(rt_protocol *protocol, rt_op *send, bool asked);
rt_status rt_send_cancel(rt_protocol *protocol, rt_op *send);
void rt_send_fail(rt_protocol *protocol, rt_op *send, rt_status status, const char *detail);
/* Takes a send that is announced or queued to the end of its backlog, to wait for a link. */
void rt_send_requeue(rt_protocol *protocol, rt_op *send);
void rt_held_offer_drop(rt_protocol *protocol, rt_channel *channel);
const char *rt_on_tensor_request(rt_protocol *protocol, int peer, const rt_message *message);
const char *rt_on_buffer_response(rt_protocol *protocol, int peer, const rt_message *message);
const char *rt_on_buffer_idle(rt_protocol *protocol, int peer, const rt_message *message);
void rt_on_cancel(rt_protocol *protocol, int peer, const rt_message *message);

/* rdesc.c */
rt_rdesc *rt_rdesc_new(rt_protocol *protocol, rt_channel *channel, rt_rdesc_state state);
/* For any change to or from RT_RDESC_MOVING. */
void rt_rdesc_enter(rt_protocol *protocol, rt_rdesc *rdesc, rt_rdesc_state state);
bool rt_rdesc_describe(rt_protocol *protocol, rt_rdesc *rdesc, const rt_message *header);
rt_rdesc *rt_rdesc_by_id(rt_protocol *protocol, int peer, uint64_t id);
void rt_rdesc_enqueue(rt_protocol *protocol, rt_rdesc *rdesc);
/* Back to its place in the order of arrival. */
void rt_rdesc_requeue(rt_protocol *protocol, rt_rdesc *rdesc);
void rt_topic_sort(rt_protocol *protocol, rt_topic *topic);
/* Frees its header's number for another incarnation. */
void rt_rdesc_unnumber(rt_protocol *protocol, rt_rdesc *rdesc);
void rt_rdesc_dequeue(rt_rdesc *rdesc);
bool rt_rdesc_is_queued(const rt_rdesc *rdesc);
bool rt_rdesc_is_offer(const rt_rdesc *rdesc);
/* Whether the peer may write to the receive's own memory. */
bool rt_rdesc_exposes_out(const rt_rdesc *rdesc);
void rt_rdesc_drop_buffer(rt_protocol *protocol, rt_rdesc *rdesc);
/* Frees an unwanted receive descriptor, now or when its payload has been absorbed. */
void rt_rdesc_abandon(rt_protocol *protocol, rt_rdesc *rdesc);
void rt_rdesc_free(rt_protocol *protocol, rt_rdesc *rdesc);

/* match.c */
rt_op *rt_oldest_receive(const rt_channel *channel);
bool rt_receive_accepts(const rt_op *receive, rt_bytes description);
void rt_receive_bind(rt_protocol *protocol, rt_op *receive, rt_rdesc *rdesc);
void rt_receive_unbind(rt_protocol *protocol, rt_op *receive);
void rt_receive_end(rt_protocol *protocol, rt_op *receive, rt_status status, const char *detail);
/* The worker fences a peer that leaves the CANCEL unanswered, which frees the exposed memory. */
void rt_receive_set_cancel_pending(rt_protocol *protocol, rt_op *receive);
void rt_receive_clear_cancel_pending(rt_protocol *protocol, rt_op *receive);
bool rt_receive_take_eager(rt_protocol *protocol, rt_op *receive, int peer,
                           const rt_message *header);
void rt_channel_match(rt_protocol *protocol, rt_channel *channel);

/* offer.c */
void rt_hint_record(rt_protocol *protocol, const rt_channel *channel, uint64_t size);
void rt_offer_make(rt_protocol *protocol, rt_channel *channel);
void rt_offer_send(rt_protocol *protocol, rt_rdesc *offer);
/* Parts a waiting receive from its offer. False while the peer may still write to its `out`. */
bool rt_offer_take_back(rt_protocol *protocol, rt_op *receive);
void rt_offer_void(rt_protocol *protocol, rt_channel *channel);
void rt_on_cancel_ack(rt_protocol *protocol, int peer, const rt_message *message);

/* arrival.c */
const char *rt_on_header(rt_protocol *protocol, int peer, const rt_message *message);
const char *rt_on_payload(rt_protocol *protocol, int peer, const rt_message *message);
const char *rt_on_withdraw(rt_protocol *protocol, int peer, const rt_message *message);

/* withdraw.c */
rt_status rt_receive_cancel(rt_protocol *protocol, rt_op *receive);
/* Ends every receive of a topic with `cancel_reason`, and drops what is unexpected. Prunes. */
void rt_topic_clear(rt_protocol *protocol, rt_topic *topic, rt_status cancel_reason,
                    const char *detail);
void rt_rdesc_lose(rt_protocol *protocol, rt_rdesc *rdesc);
void rt_channel_lose(rt_protocol *protocol, rt_channel *channel);

/* abort.c */
const rt_aborted *rt_aborted_find(rt_protocol *protocol, const rt_key *key);
void rt_aborted_tell(rt_protocol *protocol, int peer, const rt_aborted *aborted);
const char *rt_on_abort(rt_protocol *protocol, int peer, const rt_message *message);
void rt_aborts_free(rt_protocol *protocol);

static inline bool rt_member_is_linked(const rt_member *member)
{
    return member->state != RT_MEMBER_UNLINKED && member->state != RT_MEMBER_LOST;
}

static inline bool rt_member_is_absent(const rt_member *member)
{
    return member->state == RT_MEMBER_LOST || member->state == RT_MEMBER_LEAVING;
}

static inline bool rt_channel_in_our_backlog(const rt_channel *channel)
{
    return !rt_list_empty(&channel->of_backlog);
}

static inline bool rt_channel_is_asked(const rt_channel *channel)
{
    return channel->asked || !rt_list_empty(&channel->of_deferred_asks);
}

/* A peer that releases credits and sends no ACK must not make the journal grow. */
static inline bool rt_journal_is_full(const rt_journal *journal)
{
    return journal->end - journal->start > RT_CREDITS;
}

static inline bool rt_same_text(const rt_key *left, const rt_key *right)
{
    return rt_bytes_equal(left->text, right->text) && rt_bytes_equal(left->scope, right->scope);
}

static inline bool rt_key_is_of_a_fetch(const rt_key *key)
{
    return rt_bytes_equal(key->scope, (rt_bytes){RT_FETCH_SCOPE, sizeof RT_FETCH_SCOPE - 1});
}

/* Rule 15: whether a tensor that came with this lead is kept for our successor when we close. */
static inline bool rt_outlives_close(const rt_member *member, uint32_t lead, bool announced)
{
    return lead > member->matched_lead && !(announced && member->told_reopening);
}

static inline void rt_note_match(rt_member *member, uint32_t lead)
{
    if (lead > member->matched_lead)
        member->matched_lead = lead;
}

static inline bool rt_op_has_out(const rt_op *receive)
{
    return receive->description.length != 0;
}

#endif
