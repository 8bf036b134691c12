/* The cause of a failure travels as the reason for an abort of the call's step. */
#include "collective/failure.h"

#include <stdarg.h>
#include <stdio.h>

enum {
    MOST_NAMES = 8
};

static const char *own_name(const rt_call *call)
{
    return rt_name_at(call->group, call->group->me);
}

static void set_failure(rt_call *call, rt_status status, rt_bytes detail)
{
    call->failure = status;
    free(call->handle->payload.op.detail);
    call->handle->payload.op.detail = strndup(detail.data, detail.length);
}

/* A member that left because another was lost has said so first, and gets no blame. */
void rt_call_abort(rt_call *call, rt_bytes reason)
{
    rt_protocol *protocol = &call->group->engine->mover.protocol;
    rt_key step = rt_call_key(call, "");
    reason.length = rt_min(reason.length, RT_MAX_REASON);
    if (!protocol->closing && !rt_protocol_abort_reason(protocol, &step)) {
        rt_protocol_abort(protocol, step.scope, step.step, reason);
        /* Those that are not linked yet hear of it with their link. */
        for (int position = 0; position < call->group->size; position++)
            rt_want_sources(call->group->engine, call->group->options.members[position].rank);
    }
    const char *first = rt_protocol_abort_reason(protocol, &step);
    set_failure(call, RT_ABORTED, first ? (rt_bytes){first, strlen(first)} : reason);
    /* These are left if the engine is closing, or had no memory to abort. */
    for (size_t index = 0; call->job.pending && index < call->next; index++) {
        rt_transfer *transfer = rt_action_at(call, index)->transfer;
        if (transfer && transfer->status == RT_PENDING && !transfer->payload.op.cancel_reason)
            rt_protocol_cancel(protocol, &transfer->payload.op, RT_ABORTED);
    }
}

__attribute__((format(printf, 4, 5))) static void found(rt_call *call, const char *kind,
                                                        const char *peer, const char *format, ...)
{
    char text[RT_MAX_REASON], reason[2 * RT_MAX_REASON];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    snprintf(reason, sizeof reason, "%s|%.200s|%s (as %.200s found)", kind, peer, text,
             own_name(call));
    rt_call_abort(call, (rt_bytes){reason, strlen(reason)});
}

rt_status rt_call_cause(const rt_call *call)
{
    static const struct {
        const char *kind;
        rt_status status;
    } causes[] = {
        {"lost|", RT_PEER_LOST}, {"timeout|", RT_UNREACHABLE}, {"mismatch|", RT_MISMATCH}};
    const char *reason = call->failure == RT_ABORTED ? call->handle->payload.op.detail : NULL;
    for (size_t index = 0; reason && index < sizeof causes / sizeof *causes; index++) {
        if (strncmp(reason, causes[index].kind, strlen(causes[index].kind)) == 0)
            return causes[index].status;
    }
    return call->failure;
}

void rt_call_fail_here(rt_call *call, rt_status status, const char *detail)
{
    rt_error reason;
    rt_fail(&reason, status, "other|%s|%s gave up: %s", own_name(call), own_name(call), detail);
    rt_call_abort(call, (rt_bytes){reason.text, strlen(reason.text)});
    set_failure(call, status, (rt_bytes){detail, strlen(detail)});
}

static const char *name_of_rank(const rt_group *group, int rank)
{
    int position = 0;
    while (group->options.members[position].rank != rank)
        position++;
    return rt_name_at(group, position);
}

static const char *show(rt_text *text, rt_bytes description)
{
    rt_reader reader;
    rt_text_start(text);
    if (rt_reader_open(&reader, description) && rt_reader_next(&reader))
        rt_text_add_tensor(text, &reader.part);
    else
        rt_text_add(text, "a dtype that it can hold");
    return rt_text_end(text);
}

void rt_call_fail_for_transfer(rt_call *call, const rt_transfer *transfer)
{
    const rt_op *op = &transfer->payload.op;
    const char *peer = name_of_rank(call->group, op->peer), *detail = op->detail ?: "";
    rt_text sent, expected;
    switch (op->status) {
    case RT_ABORTED:
        rt_call_abort(call, (rt_bytes){detail, strlen(detail)});
        break;
    case RT_PEER_LOST:
    case RT_WITHDRAWN:
        found(call, "lost", peer, "%s is lost: %s", peer,
              *detail ? detail : "it closed its endpoint");
        break;
    case RT_UNREACHABLE:
        found(call, "timeout", peer, "%s", detail);
        break;
    case RT_MISMATCH:
        found(call, "mismatch", peer, "%s sent %s, but %s expects %s", peer, show(&sent, op->found),
              own_name(call), show(&expected, op->description));
        break;
    default:
        rt_call_fail_here(call, op->status,
                          op->status == RT_CLOSED ? "the endpoint is closed"
                          : *detail               ? detail
                                                  : "there was no memory for a part");
    }
}

void rt_call_fail_for_form(rt_call *call, const rt_action *receive)
{
    const char *peer = rt_name_at(call->group, receive->peer);
    found(call, "mismatch", peer, "%s sent what is not an array", peer);
}

void rt_call_fail_for_signature(rt_call *call, const rt_action *hearing, rt_bytes message)
{
    const char *peer = rt_name_at(call->group, hearing->peer), *end = message.data + message.length;
    const char *zero = message.length ? memrchr(message.data, 0, message.length) : NULL;
    int length =
        zero ? (int)rt_min((uint64_t)(end - zero - 1), sizeof hearing->signature->bytes) : 0;
    if (zero && rt_bytes_equal((rt_bytes){zero + 1, (size_t)length},
                               (rt_bytes){hearing->signature->bytes, hearing->signature->length})) {
        found(call, "mismatch", peer, "%s and %s differ in the group's members, or in their order",
              own_name(call), peer);
        return;
    }
    found(call, "mismatch", peer, "%s called %s, but %s called %.*s", own_name(call),
          hearing->signature->bytes, peer, length, zero ? zero + 1 : "");
}

const rt_action *rt_call_next_awaited(const rt_call *call, size_t *index)
{
    const rt_action *wait =
        call->next < call->actions.count ? rt_action_at(call, call->next) : NULL;
    if (!wait || wait->kind != RT_ACTION_WAIT)
        return NULL;
    for (*index = rt_max(*index, wait->first); *index < wait->end;) {
        const rt_action *action = rt_action_at(call, (*index)++);
        if (action->transfer && action->transfer->status == RT_PENDING)
            return action;
    }
    return NULL;
}

void rt_call_fail_for_time(rt_call *call, double waited)
{
    const rt_group *group = call->group;
    int peers[MOST_NAMES], count = 0;
    bool more = false;
    rt_text names;
    rt_text_start(&names);
    size_t index = 0;
    for (const rt_action *action; (action = rt_call_next_awaited(call, &index));) {
        int known = 0;
        while (known < count && peers[known] != action->peer)
            known++;
        more |= known == MOST_NAMES;
        if (known < count || more)
            continue;
        rt_text_add(&names, count ? ", " : "");
        rt_text_add(&names, action->peer == group->me ? "the work queued on a tensor's CUDA stream"
                                                      : rt_name_at(group, action->peer));
        peers[count++] = action->peer;
    }
    found(call, "timeout", count == 1 ? rt_name_at(group, peers[0]) : "",
          "the timeout came after %.3g s of waiting for %s%s%s", waited, rt_text_end(&names),
          more ? " and more" : "",
          group->size > group->options.fan_out ? ", or for members behind them" : "");
}
