/*
 * The algorithms work on dense host memory, so other tensors are copied. One on a GPU is sent to
 * this very member: the payload layer awaits its stream, and moves it through pinned buffers.
 */
#include "collective/schedule.h"

#include "memory/description.h"

uint64_t rt_operand_size(const rt_operand *operand)
{
    uint64_t size = rt_dtype_size(operand->part.dtype);
    for (unsigned axis = 0; axis < operand->part.dimensions; axis++)
        size *= (uint64_t)operand->part.shape[axis];
    return size;
}

rt_operand rt_operand_at(const rt_operand *like, char *data)
{
    rt_part part = like->part;
    part.data = data;
    part.dtype &= ~(unsigned)RT_BIG_ENDIAN;
    part.strides = part.rows = NULL;
    return (rt_operand){part, RT_ON_HOST};
}

/* Of each real number in an element. */
static unsigned width_of(unsigned dtype)
{
    bool is_complex = strncmp(rt_dtype_name(dtype), "complex", 7) == 0;
    return (unsigned)rt_dtype_size(dtype) / (is_complex ? 2 : 1);
}

static bool is_plain(const rt_operand *operand)
{
    const rt_part *part = &operand->part;
    return operand->stream == RT_ON_HOST && !part->strides && !(part->dtype & RT_BIG_ENDIAN) &&
           ((uintptr_t)part->data % 8 == 0 || (uintptr_t)part->data % width_of(part->dtype) == 0);
}

static void write_to_self(rt_call *call, const rt_operand *from, const rt_operand *to,
                          rt_error *error)
{
    size_t first = call->actions.count;
    rt_write_described(call, RT_ACTION_RECEIVE, "staged", call->group->me, to, 0, error);
    rt_write_described(call, RT_ACTION_SEND, "staged", call->group->me, from, 0, error);
    rt_write_wait(call, first, call->actions.count);
}

static rt_staging *new_staging(rt_call *call, const rt_part *part, char *copy, rt_error *error)
{
    char description[16 + 8 * RT_MAX_DIMENSIONS];
    rt_tensor tensor = {.form = RT_ARRAY, .count = 1, .parts = part};
    size_t length;
    rt_staging *staging = rt_call_record(call, sizeof *staging);
    if (call->unwritten || (call->unwritten = rt_description_measure(&tensor, &length, error)) ||
        (call->unwritten = rt_description_write(&tensor, description, error)))
        return NULL;
    *staging = (rt_staging){.next = call->stagings, .copy = copy};
    staging->swapped = part->dtype & RT_BIG_ENDIAN ? width_of(part->dtype) : 0;
    if (!rt_layout_init(&staging->layout, &tensor, (rt_bytes){description, length})) {
        call->unwritten = RT_NO_MEMORY;
        return NULL;
    }
    return call->stagings = staging;
}

static void write_slices(rt_call *call, rt_action_kind kind, const rt_staging *staging)
{
    for (uint64_t at = 0; staging && at < staging->layout.size; at += RT_COPY_SLICE) {
        rt_action *action = rt_write(call, kind);
        action->staging = staging;
        action->first = at;
        action->end = rt_min(at + RT_COPY_SLICE, staging->layout.size);
    }
}

rt_buffer rt_stage(rt_call *call, const rt_operand *operand, rt_access access,
                   rt_write_back **write_backs, rt_error *error)
{
    uint64_t size = rt_operand_size(operand);
    call->bytes += size;
    if (is_plain(operand) || !size)
        return (rt_buffer){operand->part.data, size};
    char *copy = rt_call_scratch(call, size);
    bool on_host = operand->stream == RT_ON_HOST;
    rt_staging *staging = on_host ? new_staging(call, &operand->part, copy, error) : NULL;
    if (access & RT_READS && on_host) {
        write_slices(call, RT_ACTION_PACK, staging);
    } else if (access & RT_READS) {
        rt_operand dense = rt_operand_at(operand, copy);
        write_to_self(call, operand, &dense, error);
    }
    rt_write_back *back = access & RT_WRITES ? rt_call_record(call, sizeof *back) : NULL;
    if (back) {
        *back = (rt_write_back){*write_backs, operand, staging, copy};
        *write_backs = back;
    }
    return (rt_buffer){copy, size};
}

void rt_write_backs(rt_call *call, const rt_write_back *first, rt_error *error)
{
    for (const rt_write_back *back = first; back && !call->unwritten; back = back->next) {
        rt_operand dense = rt_operand_at(back->operand, back->copy);
        if (back->staging)
            write_slices(call, RT_ACTION_UNPACK, back->staging);
        else
            write_to_self(call, &dense, back->operand, error);
    }
}

static void swap_bytes(char *number, const char *end, unsigned width)
{
    for (; width && number < end; number += width) {
        for (char *low = number, *high = number + width - 1; low < high; low++, high--) {
            char byte = *low;
            *low = *high;
            *high = byte;
        }
    }
}

void rt_staging_run(const rt_action *action)
{
    const rt_staging *staging = action->staging;
    char *slice = staging->copy + action->first;
    size_t length = action->end - action->first;
    if (action->kind == RT_ACTION_PACK)
        rt_layout_read(&staging->layout, action->first, slice, length);
    swap_bytes(slice, slice + length, staging->swapped);
    if (action->kind == RT_ACTION_UNPACK)
        rt_layout_write(&staging->layout, action->first, slice, length);
}
