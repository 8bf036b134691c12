/* Opens and frees the state machine, ends operations, and dispatches messages. */
#include "protocol/internal.h"

const char rt_out_of_memory[] = "a message for which this process has no memory";

bool rt_protocol_init(rt_protocol *protocol, const rt_protocol_ops *ops, int size, int rank)
{
    *protocol = (rt_protocol){
        .ops = ops,
        .size = size,
        .rank = rank,
        .credits = RT_CREDITS,
        .most_definitions = RT_DEFINITIONS,
        .most_asks = RT_ASKS,
        .room_for_spares = RT_SPARE_RDESCS,
    };
    rt_list_init(&protocol->spare_rdescs);
    rt_list_init(&protocol->all_topics);
    rt_list_init(&protocol->unexpected);
    rt_list_init(&protocol->topics_by_step.unhashed);
    rt_list_init(&protocol->sends_by_step.unhashed);
    rt_list_init(&protocol->aborts_by_age);
    protocol->hints = calloc(RT_SIZE_HINTS, sizeof *protocol->hints);
    while (protocol->count < size) {
        if (!protocol->hints || rt_protocol_add_member(protocol) < 0) {
            rt_protocol_free(protocol);
            return false;
        }
    }
    return true;
}

int rt_protocol_add_member(rt_protocol *protocol)
{
    size_t count = (size_t)protocol->count;
    /* The table doubles whenever its count reaches a power of two. */
    if ((count & (count - 1)) == 0) {
        rt_member **members = realloc(protocol->members, rt_max(2 * count, 1) * sizeof *members);
        if (!members)
            return -1;
        protocol->members = members;
    }
    rt_member *member = protocol->members[count] = calloc(1, sizeof *member);
    if (!member)
        return -1;
    member->guest = protocol->count >= protocol->size;
    rt_list_init(&member->channels);
    rt_list_init(&member->backlog);
    rt_list_init(&member->sends);
    rt_list_init(&member->deferred_asks);
    return protocol->count++;
}

void rt_protocol_free(rt_protocol *protocol)
{
    rt_aborts_free(protocol);
    for (int peer = 0; peer < protocol->count; peer++)
        rt_protocol_forget(protocol, peer, true);
    rt_topics_free(protocol);
    RT_EACH (node, &protocol->spare_rdescs)
        free(RT_OWNER(node, rt_rdesc, of_channel));
    for (int peer = 0; peer < protocol->count; peer++) {
        rt_member *member = rt_member_at(protocol, peer);
        free(member->loss);
        free(member->journal.bytes);
        free(member);
    }
    free(protocol->members);
    free(protocol->hints);
}

bool rt_keep(rt_bytes *kept, rt_bytes bytes, char *small, size_t small_size)
{
    char *copy = bytes.length <= small_size ? small : malloc(bytes.length);
    if (copy)
        *kept = rt_bytes_put(&(char *){copy}, bytes);
    return copy != NULL;
}

void rt_unkeep(rt_bytes *kept, const char *small)
{
    if (kept->data != small)
        free((char *)kept->data);
    *kept = (rt_bytes){0};
}

/* The library's own layers leave messages unread, and report for themselves. */
void rt_report_discarded(rt_protocol *protocol, int peer, const rt_key *key)
{
    if (!rt_key_is_internal(key))
        protocol->ops->discarded(protocol, peer, key);
}

/* ---- Operations ---- */

/* An abort outranks a close, which outranks a cancel. */
void rt_op_set_cancel_reason(rt_op *op, rt_status cancel_reason, const char *detail)
{
    if (op->cancel_reason == RT_ABORTED ||
        (op->cancel_reason == RT_CLOSED && cancel_reason == RT_CANCELLED))
        return;
    op->cancel_reason = cancel_reason;
    if (detail)
        op->detail = strdup(detail);
}

void rt_op_end(rt_protocol *protocol, rt_op *op, rt_status status, const char *detail)
{
    /* Rule 11: whatever became of the payload, the step has failed. */
    if (op->cancel_reason == RT_ABORTED)
        status = RT_ABORTED;
    else if (detail)
        op->detail = strdup(detail);
    op->status = status;
    op->state = RT_OP_ENDED;
    protocol->ops->ended(protocol, op);
}

bool rt_op_refused(rt_protocol *protocol, rt_op *op)
{
    rt_list_init(&op->queue);
    const rt_aborted *aborted = rt_aborted_find(protocol, &op->key);
    if (protocol->closing)
        rt_op_end(protocol, op, RT_CLOSED, NULL);
    else if (aborted)
        rt_op_end(protocol, op, RT_ABORTED, aborted->reason);
    else
        return false;
    return true;
}

rt_status rt_protocol_cancel(rt_protocol *protocol, rt_op *op, rt_status cancel_reason)
{
    if (op->state == RT_OP_ENDED)
        return RT_OK;
    rt_op_set_cancel_reason(op, cancel_reason, NULL);
    if (op->sending)
        return rt_send_cancel(protocol, op);
    rt_topic *topic = op->topic;
    rt_status outcome = rt_receive_cancel(protocol, op);
    rt_topic_progress(protocol, topic);
    return outcome;
}

void rt_protocol_clear(rt_protocol *protocol, rt_op *op)
{
    if (op->buffer)
        protocol->ops->release(protocol, op->buffer);
    op->buffer = NULL;
    free(op->detail);
    op->detail = NULL;
    rt_unkeep(&op->found, op->small_found);
}

/* ---- Messages ---- */

void rt_emit(rt_protocol *protocol, int peer, rt_message *message, const rt_layout *payload)
{
    rt_member *member = rt_member_at(protocol, peer);
    if (!rt_member_is_linked(member))
        return;
    member->credits_reported = member->credits_released;
    message->released = member->credits_released;
    message->backlog = member->told_our_backlog;
    protocol->ops->emit(protocol, peer, message, payload);
}

void rt_protocol_tell(rt_protocol *protocol, int peer, rt_message *message)
{
    rt_emit(protocol, peer, message, NULL);
}

void rt_acknowledge(rt_protocol *protocol, int peer, const rt_key *key, bool asked)
{
    rt_member *member = rt_member_at(protocol, peer);
    member->headers_reported = member->headers_seen;
    rt_message ack = {.type = RT_ACK, .ask = asked, .key = *key, .number = member->headers_seen};
    rt_emit(protocol, peer, &ack, NULL);
}

void rt_protocol_heartbeat(rt_protocol *protocol, int peer)
{
    rt_acknowledge(protocol, peer, &(rt_key){0}, false);
}

/* No buffer has the id 0. */
void rt_protocol_ping(rt_protocol *protocol, int peer)
{
    rt_member *member = rt_member_at(protocol, peer);
    member->pings += rt_member_is_linked(member);
    rt_emit(protocol, peer, &(rt_message){.type = RT_CANCEL}, NULL);
}

static const char *dispatch(rt_protocol *protocol, int peer, const rt_message *message)
{
    if (rt_message_is_header(message))
        return rt_on_header(protocol, peer, message);
    switch (message->type) {
    case RT_TENSOR_REQUEST:
        if (!message->ask)
            return rt_on_tensor_request(protocol, peer, message);
        return rt_on_ask(protocol, peer, message);
    case RT_BUFFER_RESPONSE:
        return rt_on_buffer_response(protocol, peer, message);
    case RT_TENSOR_WRITE:
        return rt_on_payload(protocol, peer, message);
    case RT_BUFFER_IDLE:
        return rt_on_buffer_idle(protocol, peer, message);
    case RT_WITHDRAW:
        return rt_on_withdraw(protocol, peer, message);
    case RT_ABORT:
        return rt_on_abort(protocol, peer, message);
    case RT_CANCEL:
        rt_on_cancel(protocol, peer, message);
        break;
    case RT_CANCEL_ACK:
        rt_on_cancel_ack(protocol, peer, message);
        break;
    case RT_GOODBYE:
        rt_on_goodbye(protocol, peer, message);
        break;
    case RT_ACK:
        if (!rt_journal_confirm(rt_member_at(protocol, peer), message->number))
            return "an ACK that goes back, or beyond what it was sent";
        return message->key.text.length ? rt_on_named_ack(protocol, peer, message) : NULL;
    case RT_BUFFER_REQUEST:
    case RT_READY:
    case RT_GRANT:
    case RT_FILLED:
    case RT_COUNTED:
        break;
    }
    return NULL;
}

const char *rt_protocol_handle(rt_protocol *protocol, int peer, const rt_message *message)
{
    rt_member *member = rt_member_at(protocol, peer);
    uint32_t returned = message->released - member->credits_returned;
    if (returned > member->credits_used - member->credits_returned)
        return "credit for more than it was sent";
    member->credits_returned = message->released;
    if (member->state != RT_MEMBER_LINKED && rt_message_is_header(message) &&
        !(member->state == RT_MEMBER_LEAVING && member->heard_its_backlog))
        return "a header after GOODBYE";
    if (member->heard_its_backlog != message->backlog)
        rt_member_hear_backlog(protocol, member, message->backlog);

    const char *protocol_error = dispatch(protocol, peer, message);
    if (member->told_our_backlog && !protocol_error && (returned || message->type == RT_ACK))
        rt_backlog_resume(protocol, peer);
    if (!rt_list_empty(&member->deferred_asks) && !protocol_error)
        rt_asks_resume(protocol, peer);
    return protocol_error;
}
