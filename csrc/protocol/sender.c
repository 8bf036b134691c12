/* The sending side: one header for each send, then its payload. */
#include "protocol/internal.h"

static void end_send(rt_protocol *protocol, rt_op *send, rt_status status, const char *detail)
{
    rt_member *member = rt_member_at(protocol, send->peer);
    if (send->state != RT_OP_QUEUED)
        rt_table_remove(&member->sends_by_number, &send->by_number);
    else if (!send->number)
        rt_journal_give_up(member, &send->key);
    rt_backlog_remove(protocol, send);
    rt_list_remove(&send->queue);
    rt_steps_remove(&protocol->sends_by_step, &send->by_step);
    rt_op_end(protocol, send, status, detail);
}

static rt_op *send_by_number(rt_member *member, uint64_t number)
{
    rt_entry *entry = rt_table_find(&member->sends_by_number, number);
    return entry ? RT_OWNER(entry, rt_op, by_number) : NULL;
}

rt_op *rt_protocol_sending(rt_protocol *protocol, int peer, uint64_t number)
{
    return send_by_number(rt_member_at(protocol, peer), number);
}

static uint64_t *last_header(rt_member *member, const rt_key *key, uint64_t text_hash)
{
    return &member->last_header[rt_key_hash(key, text_hash) % RT_HEADER_SLOTS];
}

/* ---- Offers from the receiver ---- */

void rt_held_offer_drop(rt_protocol *protocol, rt_channel *channel)
{
    if (channel->held)
        rt_member_at(protocol, channel->peer)->held_offers -= channel->held->cost;
    free(channel->held);
    channel->held = NULL;
}

const char *rt_on_tensor_request(rt_protocol *protocol, int peer, const rt_message *message)
{
    rt_member *member = rt_member_at(protocol, peer);
    if (member->state != RT_MEMBER_LINKED || message->number > member->headers_sent)
        return "an offer after GOODBYE, or one that has seen a header never sent";
    const rt_aborted *aborted = rt_aborted_find(protocol, &message->key);
    if (aborted) {
        rt_aborted_tell(protocol, peer, aborted);
        return NULL;
    }
    /* Rule 2: a header that the receiver had not seen may be about to void this offer. */
    if (*last_header(member, &message->key, rt_text_hash(&message->key)) > message->number)
        return NULL;
    /* It crossed our GOODBYE, which voids it. */
    if (protocol->closing || member->dismissed)
        return NULL;
    /* An offer only saves time, so those beyond our limits are dropped. */
    uint32_t cost = rt_credit_cost(&message->key, message->description, 0);
    if (member->held_offers + cost > protocol->credits / 2 || rt_journal_is_full(&member->journal))
        return NULL;

    rt_held_offer *held = malloc(sizeof *held + message->description.length);
    rt_channel *channel = held ? rt_channel_open(protocol, &message->key, peer) : NULL;
    if (!channel || channel->held) {
        free(held);
        return channel ? "a second offer on one channel" : NULL;
    }
    char *cursor = held->description;
    held->rbuf = message->rbuf;
    held->capacity = message->size;
    held->description_length = rt_bytes_put(&cursor, message->description).length;
    channel->held = held;
    member->held_offers += held->cost = cost;
    return NULL;
}

void rt_on_cancel(rt_protocol *protocol, int peer, const rt_message *message)
{
    rt_channel *channel = rt_channel_find(protocol, &message->key, peer);
    if (channel && channel->held && channel->held->rbuf.buffer == message->rbuf.buffer) {
        rt_held_offer_drop(protocol, channel);
        rt_channel_prune(protocol, channel);
    }
    /* Rule 5. */
    rt_message answer = {.type = RT_CANCEL_ACK, .rbuf.buffer = message->rbuf.buffer};
    rt_emit(protocol, peer, &answer, NULL);
}

/* A result keeps its whole buffer, so a far smaller tensor asks for one of its own size. */
static bool offer_fits(const rt_held_offer *held, const rt_op *send)
{
    if (held->description_length == 0)
        return send->layout.size <= held->capacity && send->layout.size >= held->capacity / 4;
    return rt_description_equal((rt_bytes){held->description, held->description_length},
                                send->description);
}

/* ---- Headers and payloads ---- */

static size_t claimed_set(const rt_op *send, uint16_t *mark)
{
    uint64_t hash = rt_hash_number(rt_text_hash(&send->key), (uint64_t)send->peer);
    *mark = (uint16_t)(hash >> 48) | 1;
    return hash % RT_CLAIMED_SETS;
}

static bool was_claimed(const rt_protocol *protocol, const rt_op *send)
{
    uint16_t mark;
    const uint16_t *marks = protocol->claimed[claimed_set(send, &mark)];
    for (int way = 0; way < RT_CLAIMED_WAYS; way++) {
        if (marks[way] == mark)
            return true;
    }
    return false;
}

/* Two keys that shared one place would push each other out at every step. */
static void note_claimed(rt_protocol *protocol, const rt_op *send)
{
    if (was_claimed(protocol, send))
        return;
    uint16_t mark;
    uint16_t *marks = protocol->claimed[claimed_set(send, &mark)];
    memmove(marks + 1, marks, (RT_CLAIMED_WAYS - 1) * sizeof *marks);
    marks[0] = mark;
}

/*
 * A backlog must not slow the keys that are known to be claimed. So other eager tensors stop at
 * half of the credits, and announcements at three quarters.
 */
static bool may_be_eager(const rt_protocol *protocol, const rt_op *send)
{
    const rt_member *member = rt_member_at(protocol, send->peer);
    if (send->layout.size > member->eager_limit || send->layout.on_gpu)
        return false;
    /* Rule 15: it would reach the peer's successor before those that must be announced again. */
    if (member->behind && member->sends_by_number.count)
        return false;
    uint32_t cost = rt_credit_cost(&send->key, send->description, send->layout.size);
    return rt_credits_allow(protocol, send->peer, cost, 2) ||
           (rt_credits_allow(protocol, send->peer, cost, 4) && was_claimed(protocol, send));
}

static bool is_behind_backlog(const rt_protocol *protocol, const rt_op *send)
{
    if (!rt_member_at(protocol, send->peer)->told_our_backlog)
        return false;
    const rt_channel *channel = rt_channel_find((rt_protocol *)protocol, &send->key, send->peer);
    return channel && rt_channel_in_our_backlog(channel);
}

bool rt_protocol_fits_eager(const rt_protocol *protocol, const rt_op *send)
{
    return may_be_eager(protocol, send) && !is_behind_backlog(protocol, send);
}

void rt_emit_header(rt_protocol *protocol, int peer, rt_message *header, const rt_layout *payload)
{
    rt_member *member = rt_member_at(protocol, peer);
    header->text_hash = rt_text_hash(&header->key);
    header->number = rt_journal_add(member, &header->key);
    *last_header(member, &header->key, header->text_hash) = header->number;
    if (payload)
        rt_definition_use(protocol, peer, header);
    rt_emit(protocol, peer, header, payload);
}

static void write_payload(rt_protocol *protocol, rt_op *send, rt_message *message)
{
    protocol->ops->route(protocol, send);
    send->state = rt_path_is_pulled(send->rbuf.path) ? RT_OP_PUBLISHED : RT_OP_MOVING;
    message->type = RT_TENSOR_WRITE;
    message->number = send->number;
    message->size = send->layout.size;
    message->rbuf = send->rbuf;
    if (message->offered)
        rt_emit_header(protocol, send->peer, message, NULL);
    else
        rt_emit(protocol, send->peer, message, NULL);
    if (send->state == RT_OP_MOVING)
        protocol->ops->push(protocol, send);
}

/* Rule 1. */
bool rt_send_start(rt_protocol *protocol, rt_op *send, bool asked)
{
    rt_member *member = rt_member_at(protocol, send->peer);
    rt_channel *channel =
        member->held_offers ? rt_channel_find(protocol, &send->key, send->peer) : NULL;
    const rt_held_offer *held = channel ? channel->held : NULL;
    bool eager = !asked && may_be_eager(protocol, send);
    rt_message header;
    rt_message_init(&header, eager ? RT_TENSOR_WRITE : RT_BUFFER_REQUEST);
    header.offered = held && send->layout.size > member->eager_limit && offer_fits(held, send);
    header.ask = asked;
    header.key = send->key;
    header.size = send->layout.size;
    header.description = send->description;
    if (!rt_credits_spend(protocol, send->peer, &header))
        return false;
    if (header.offered)
        send->rbuf = held->rbuf;
    /* Rule 3: the header consumes or voids the offer. */
    if (held) {
        rt_held_offer_drop(protocol, channel);
        rt_channel_prune(protocol, channel);
    }
    rt_backlog_remove(protocol, send);
    send->number = member->headers_sent + 1;
    if (eager) {
        rt_emit_header(protocol, send->peer, &header, &send->layout);
        end_send(protocol, send, RT_OK, NULL);
        return true;
    }
    rt_table_insert(&member->sends_by_number, &send->by_number, send->number);
    send->state = RT_OP_ANNOUNCED;
    if (header.offered)
        write_payload(protocol, send, &header);
    else
        rt_emit_header(protocol, send->peer, &header, NULL);
    return true;
}

void rt_protocol_send(rt_protocol *protocol, rt_op *send)
{
    rt_member *member = rt_member_at(protocol, send->peer);
    send->state = RT_OP_QUEUED;
    send->size = send->layout.size;
    if (rt_op_refused(protocol, send))
        return;
    if (rt_member_is_absent(member) || member->dismissed) {
        rt_op_end(protocol, send, RT_PEER_LOST, rt_member_loss(member));
        return;
    }
    if (!rt_journal_reserve(member, &send->key)) {
        rt_op_end(protocol, send, RT_NO_MEMORY, NULL);
        return;
    }
    rt_list_append(&member->sends, &send->queue);
    rt_steps_add(&protocol->sends_by_step, &send->by_step, &send->key);
    if (member->state == RT_MEMBER_LINKED && !is_behind_backlog(protocol, send) &&
        rt_send_start(protocol, send, false))
        return;
    if (!rt_backlog_add(protocol, send))
        end_send(protocol, send, RT_NO_MEMORY, NULL);
}

const char *rt_on_buffer_response(rt_protocol *protocol, int peer, const rt_message *message)
{
    rt_op *send = send_by_number(rt_member_at(protocol, peer), message->number);
    /* Rule 10: it crossed our WITHDRAW. */
    if (!send)
        return NULL;
    if (send->state != RT_OP_ANNOUNCED || message->size != send->layout.size)
        return "a BUFFER_RESPONSE that is repeated or of the wrong size";
    if (send->layout.size <= rt_member_at(protocol, peer)->eager_limit)
        note_claimed(protocol, send);
    rt_member_at(protocol, peer)->behind = false;
    send->rbuf = message->rbuf;
    write_payload(protocol, send, &(rt_message){0});
    return NULL;
}

const char *rt_on_buffer_idle(rt_protocol *protocol, int peer, const rt_message *message)
{
    rt_op *send = send_by_number(rt_member_at(protocol, peer), message->number);
    if (!send)
        return NULL;
    if (send->state != RT_OP_PUBLISHED)
        return "a BUFFER_IDLE for a tensor that was not published";
    protocol->ops->retract(protocol, send, true);
    end_send(protocol, send, RT_OK, NULL);
    return NULL;
}

void rt_protocol_moved(rt_protocol *protocol, rt_op *send)
{
    end_send(protocol, send, RT_OK, NULL);
}

/* ---- Ending early ---- */

static void withdraw(rt_protocol *protocol, rt_op *send)
{
    if (send->state != RT_OP_QUEUED) {
        rt_message message = {.type = RT_WITHDRAW, .number = send->number};
        rt_emit(protocol, send->peer, &message, NULL);
    }
    end_send(protocol, send, send->cancel_reason, NULL);
}

/* Rule 10. */
rt_status rt_send_cancel(rt_protocol *protocol, rt_op *send)
{
    if (send->state == RT_OP_MOVING)
        return RT_OK;
    if (send->state == RT_OP_PUBLISHED) {
        rt_status outcome = protocol->ops->retract(protocol, send, false);
        if (outcome == RT_OK)
            end_send(protocol, send, RT_OK, NULL);
        if (outcome != RT_CANCELLED)
            return RT_OK;
    }
    withdraw(protocol, send);
    return RT_CANCELLED;
}

void rt_protocol_withdraw(rt_protocol *protocol, rt_op *send)
{
    if (send->state == RT_OP_PUBLISHED && protocol->ops->retract(protocol, send, true) == RT_OK)
        end_send(protocol, send, RT_OK, NULL);
    else
        withdraw(protocol, send);
}

void rt_send_requeue(rt_protocol *protocol, rt_op *send)
{
    rt_member *member = rt_member_at(protocol, send->peer);
    if (send->state == RT_OP_QUEUED) {
        rt_list_remove(&send->of_backlog);
        rt_list_append(&send->channel->sends, &send->of_backlog);
        return;
    }
    if (rt_journal_reserve(member, &send->key)) {
        rt_table_remove(&member->sends_by_number, &send->by_number);
        send->state = RT_OP_QUEUED;
        send->number = 0;
        if (rt_backlog_add(protocol, send))
            return;
    }
    end_send(protocol, send, RT_NO_MEMORY, NULL);
}

void rt_send_fail(rt_protocol *protocol, rt_op *send, rt_status status, const char *detail)
{
    /* Rule 13: should the peer turn up after all, it must not take the next tensor for this. */
    if (send->state == RT_OP_QUEUED &&
        (send->promised || rt_member_at(protocol, send->peer)->told_our_backlog))
        send->number = rt_journal_add(rt_member_at(protocol, send->peer), &send->key);
    /* The payload may have been read although BUFFER_IDLE never came. */
    if (send->state == RT_OP_PUBLISHED && protocol->ops->retract(protocol, send, true) == RT_OK)
        end_send(protocol, send, RT_OK, NULL);
    else
        end_send(protocol, send, status, detail);
}
