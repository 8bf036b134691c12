/* The sending side: one header for each send, then its payload. */
#include "protocol/internal.h"

static void end_send(rt_protocol *protocol, rt_op *send, rt_status status, const char *detail)
{
    rt_member *member = rt_member_at(protocol, send->peer);
    if (send->state != RT_OP_QUEUED)
        rt_table_remove(&member->sends_by_number, &send->by_number);
    else if (!send->number)
        rt_journal_give_up(member, &send->key);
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

uint64_t *rt_last_header(rt_member *member, const rt_key *key)
{
    return &member->last_header[rt_key_hash(key) % RT_HEADER_SLOTS];
}

/* ---- Offers from the receiver ---- */

void rt_held_offer_drop(rt_protocol *protocol, rt_channel *channel)
{
    if (channel->held)
        rt_member_at(protocol, channel->peer)->held_offers--;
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
    if (*rt_last_header(member, &message->key) > message->number)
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
    member->held_offers++;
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

/* Rule 3: the send's header consumes or voids the offer. True if it can use it. */
static bool take_offer(rt_protocol *protocol, rt_op *send)
{
    rt_member *member = rt_member_at(protocol, send->peer);
    rt_channel *channel =
        member->held_offers ? rt_channel_find(protocol, &send->key, send->peer) : NULL;
    if (!channel || !channel->held)
        return false;
    bool usable = send->layout.size > member->eager_limit && offer_fits(channel->held, send);
    if (usable)
        send->rbuf = channel->held->rbuf;
    rt_held_offer_drop(protocol, channel);
    rt_channel_prune(protocol, channel);
    return usable;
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

/* Half the credits are kept for keys known to be claimed, so that a backlog does not slow them. */
bool rt_protocol_fits_eager(const rt_protocol *protocol, const rt_op *send)
{
    const rt_member *member = rt_member_at(protocol, send->peer);
    if (send->layout.size > member->eager_limit || send->layout.on_gpu)
        return false;
    /* Rule 15: it would reach the peer's successor before those that must be announced again. */
    if (member->behind && member->sends_by_number.count)
        return false;
    uint32_t needed = member->credits_used - member->credits_returned +
                      rt_credit_cost(&send->key, send->description, send->layout.size);
    return needed <= protocol->credits / 2 ||
           (needed <= protocol->credits && was_claimed(protocol, send));
}

static void write_payload(rt_protocol *protocol, rt_op *send, rt_message *message)
{
    protocol->ops->route(protocol, send);
    send->state = rt_path_is_pulled(send->rbuf.path) ? RT_OP_PUBLISHED : RT_OP_MOVING;
    message->type = RT_TENSOR_WRITE;
    message->number = send->number;
    message->size = send->layout.size;
    message->rbuf = send->rbuf;
    rt_emit(protocol, send->peer, message, NULL);
    if (send->state == RT_OP_MOVING)
        protocol->ops->push(protocol, send);
}

/* Rule 1. */
void rt_send_start(rt_protocol *protocol, rt_op *send)
{
    rt_member *member = rt_member_at(protocol, send->peer);
    send->number = rt_journal_add(member, &send->key);
    bool offered = take_offer(protocol, send);
    *rt_last_header(member, &send->key) = send->number;
    rt_message header = {
        .key = send->key,
        .number = send->number,
        .size = send->layout.size,
        .description = send->description,
        .offered = offered,
    };
    if (rt_protocol_fits_eager(protocol, send)) {
        member->credits_used += rt_credit_cost(&send->key, send->description, header.size);
        header.type = RT_TENSOR_WRITE;
        rt_emit(protocol, send->peer, &header, &send->layout);
        end_send(protocol, send, RT_OK, NULL);
        return;
    }
    rt_table_insert(&member->sends_by_number, &send->by_number, send->number);
    if (offered) {
        write_payload(protocol, send, &header);
    } else {
        send->state = RT_OP_ANNOUNCED;
        header.type = RT_BUFFER_REQUEST;
        rt_emit(protocol, send->peer, &header, NULL);
    }
}

void rt_protocol_send(rt_protocol *protocol, rt_op *send)
{
    rt_member *member = rt_member_at(protocol, send->peer);
    send->state = RT_OP_QUEUED;
    send->size = send->layout.size;
    if (rt_op_refused(protocol, send))
        return;
    if (rt_member_is_absent(member)) {
        rt_op_end(protocol, send, RT_PEER_LOST, rt_member_loss(member));
        return;
    }
    if (!rt_journal_reserve(member, &send->key)) {
        rt_op_end(protocol, send, RT_NO_MEMORY, NULL);
        return;
    }
    rt_list_append(&member->sends, &send->queue);
    rt_steps_add(&protocol->sends_by_step, &send->by_step, &send->key);
    if (member->state == RT_MEMBER_LINKED)
        rt_send_start(protocol, send);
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
    if (!rt_journal_reserve(member, &send->key)) {
        end_send(protocol, send, RT_NO_MEMORY, NULL);
        return;
    }
    rt_table_remove(&member->sends_by_number, &send->by_number);
    send->state = RT_OP_QUEUED;
    send->number = 0;
}

void rt_send_fail(rt_protocol *protocol, rt_op *send, rt_status status, const char *detail)
{
    /* Rule 13: should the peer turn up after all, it must not take the next tensor for this. */
    if (send->state == RT_OP_QUEUED && send->promised)
        send->number = rt_journal_add(rt_member_at(protocol, send->peer), &send->key);
    /* The payload may have been read although BUFFER_IDLE never came. */
    if (send->state == RT_OP_PUBLISHED && protocol->ops->retract(protocol, send, true) == RT_OK)
        end_send(protocol, send, RT_OK, NULL);
    else
        end_send(protocol, send, status, detail);
}
