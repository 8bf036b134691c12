/*
 * The exchange of signatures with which every collective begins. The first `fan_out` members, the
 * tops, all write to each other, and the rest hang below them in trees. A message is any values,
 * a hash of the group's members, a zero byte, and the signature.
 */
#include "collective/schedule.h"

static const char key[] = "call";

/* Positions from `first` to before `end`. */
typedef struct range {
    int first;
    int end;
} range;

static rt_buffer new_message(rt_call *call, const rt_text *signature, uint64_t values)
{
    uint64_t size = values + RT_SIGNATURE_HEAD + signature->length;
    rt_buffer message = {rt_call_scratch(call, size), size};
    if (message.data) {
        rt_store(message.data + values, RT_SIGNATURE_HEAD, call->group->members_hash);
        memcpy(message.data + values + RT_SIGNATURE_HEAD, signature->bytes, signature->length);
    }
    return message;
}

/* Each starts with its neighbour, so that no member is everyone's first. */
static void tell(rt_call *call, range peers, rt_buffer message)
{
    int count = peers.end - peers.first, me = call->group->me;
    for (int turn = 1; turn <= count; turn++) {
        int peer = peers.first + (me + turn) % count;
        if (peer != me)
            rt_write_send(call, key, peer, message);
    }
}

/* Each one's values become an input. `own` stands for this member's, if it is among them. */
static void hear(rt_call *call, range peers, const rt_text *signature, uint64_t values,
                 const char *own)
{
    size_t first = call->actions.count;
    for (int peer = peers.first; peer < peers.end; peer++) {
        size_t input = rt_write_input(call, own);
        if (peer == call->group->me)
            continue;
        rt_action *action = rt_write(call, RT_ACTION_HEAR);
        action->key = key;
        action->peer = peer;
        action->bytes.capacity = values;
        action->first = input;
        action->signature = signature;
    }
    rt_write_wait(call, first, call->actions.count);
}

static int at_most(int64_t number, int limit)
{
    return number < limit ? (int)number : limit;
}

void rt_agree_and_reduce(rt_call *call, const rt_text *signature, rt_reduction how,
                         rt_buffer values, char *out)
{
    const rt_group *group = call->group;
    int me = group->me, width = group->options.fan_out;
    range tops = {0, at_most(width, group->size)};
    range parent = {me / width - 1, me / width};
    range children = {at_most((int64_t)width * (me + 1), group->size),
                      at_most((int64_t)width * (me + 2), group->size)};
    bool has_children = children.first < children.end;
    if (group->size == 1)
        return;

    /* Partial results must not be rounded to 16 bits on their way up. */
    bool wide = group->size > width && rt_element_is_half(how.element);
    uint64_t size = values.capacity, upward = wide ? 2 * size : size;
    rt_reduction partly = how;
    partly.divisor = 1;
    partly.wide_out = wide;
    rt_buffer message = new_message(call, signature, upward);
    size_t input = rt_write_input(call, values.data);
    rt_write_fold(call, partly, input, input + 1, (rt_buffer){message.data, size});
    partly.wide_inputs = how.wide_inputs = wide ? (unsigned)width + 1 : 0;
    if (has_children) {
        input = rt_write_input(call, message.data);
        hear(call, children, signature, upward, NULL);
        rt_write_fold(call, partly, input, call->inputs.count, (rt_buffer){message.data, size});
    }

    rt_buffer answer = has_children ? new_message(call, signature, size) : (rt_buffer){out, 0};
    tell(call, me < width ? tops : parent, message);
    input = call->inputs.count;
    hear(call, me < width ? tops : parent, signature, me < width ? upward : size, message.data);
    if (answer.data)
        rt_write_fold(call, me < width ? how : (rt_reduction){.element = RT_UINT8}, input,
                      call->inputs.count, (rt_buffer){answer.data, size});
    if (!has_children)
        return;
    tell(call, children, answer);
    if (out)
        rt_write_copy(call, (rt_buffer){out, size}, answer.data);
}

void rt_agree(rt_call *call, const rt_text *signature)
{
    rt_agree_and_reduce(call, signature, (rt_reduction){.element = RT_UINT8}, (rt_buffer){0}, NULL);
}
