/* Writes a call's actions, and keeps the memory that they need. */
#include "collective/schedule.h"

typedef struct rt_record_block {
    struct rt_record_block *next;
    _Alignas(16) char bytes[];
} rt_record_block;

typedef struct rt_scratch {
    struct rt_scratch *next;
    rt_region *region;
} rt_scratch;

enum {
    FIRST_CAPACITY = 8,
    LARGEST_SCRATCH_IN_RECORDS = 512,
};

/* ---- Memory ---- */

void *rt_call_record(rt_call *call, size_t size)
{
    size = rt_round_up(size, 16);
    if (size <= sizeof call->spare - call->spare_used)
        return call->spare + (call->spare_used += size) - size;
    rt_record_block *block = malloc(sizeof *block + size);
    if (!block) {
        call->unwritten = RT_NO_MEMORY;
        return NULL;
    }
    block->next = call->records;
    call->records = block;
    return block->bytes;
}

/* The pool's memory is warm, and stays registered. */
char *rt_call_scratch(rt_call *call, uint64_t size)
{
    if (size <= LARGEST_SCRATCH_IN_RECORDS)
        return rt_call_record(call, size);
    rt_scratch *scratch = rt_call_record(call, sizeof *scratch);
    if (!scratch || !(scratch->region = rt_pool_allocate(size))) {
        call->unwritten = RT_NO_MEMORY;
        return NULL;
    }
    scratch->next = call->scratch;
    call->scratch = scratch;
    return scratch->region->buffer.data;
}

void rt_call_free_scratch(rt_call *call)
{
    for (; call->scratch; call->scratch = call->scratch->next)
        rt_region_release(call->scratch->region);
}

void rt_call_free_records(rt_call *call)
{
    for (rt_record_block *block = call->records, *next; block; block = next) {
        next = block->next;
        free(block);
    }
}

/* NULL without memory. What it outgrows stays until the release, and is less than it is. */
static void *append(rt_call *call, rt_array *array, size_t size)
{
    if (array->count == array->capacity) {
        size_t capacity = rt_max(2 * array->capacity, FIRST_CAPACITY);
        void *items = rt_call_record(call, capacity * size);
        if (!items)
            return NULL;
        rt_bytes_put(&(char *){items}, (rt_bytes){array->items, array->count * size});
        *array = (rt_array){items, array->count, capacity};
    }
    return (char *)array->items + size * array->count++;
}

/* ---- Actions ---- */

rt_action *rt_write(rt_call *call, rt_action_kind kind)
{
    rt_action *action = append(call, &call->actions, sizeof *action) ?: &call->discarded;
    *action = (rt_action){.kind = kind};
    return action;
}

static size_t write_transfer(rt_call *call, rt_action_kind kind, const char *key, int peer,
                             rt_buffer bytes)
{
    rt_action *action = rt_write(call, kind);
    action->key = key;
    action->peer = peer;
    action->bytes = bytes;
    return call->actions.count - 1;
}

size_t rt_write_send(rt_call *call, const char *key, int peer, rt_buffer bytes)
{
    return write_transfer(call, RT_ACTION_SEND, key, peer, bytes);
}

size_t rt_write_receive(rt_call *call, const char *key, int peer, rt_buffer bytes)
{
    return write_transfer(call, RT_ACTION_RECEIVE, key, peer, bytes);
}

void rt_write_wait(rt_call *call, size_t first, size_t end)
{
    if (first == end)
        return;
    rt_action *action = rt_write(call, RT_ACTION_WAIT);
    action->first = first;
    action->end = end;
}

size_t rt_write_input(rt_call *call, const char *data)
{
    const char **input = append(call, &call->inputs, sizeof *input);
    if (input)
        *input = data;
    return call->inputs.count - 1;
}

void rt_write_fold(rt_call *call, rt_reduction how, size_t first, size_t end, rt_buffer out)
{
    if (!out.capacity)
        return;
    rt_action *action = rt_write(call, RT_ACTION_FOLD);
    action->how = how;
    action->first = first;
    action->end = end;
    action->bytes = out;
}

void rt_write_copy(rt_call *call, rt_buffer to, const char *from)
{
    for (uint64_t at = 0; to.data != from && at < to.capacity && !call->unwritten;
         at += RT_COPY_SLICE) {
        size_t input = rt_write_input(call, from + at);
        rt_write_fold(call, (rt_reduction){.element = RT_UINT8}, input, input + 1,
                      (rt_buffer){to.data + at, rt_min(to.capacity - at, RT_COPY_SLICE)});
    }
}

/* It is drafted now, since a GPU's tensor follows what is on its stream at the time of the call. */
void rt_write_described(rt_call *call, rt_action_kind kind, const char *key, int peer,
                        const rt_operand *operand, uint64_t dtypes, rt_error *error)
{
    rt_draft *draft = rt_call_record(call, sizeof *draft);
    size_t *result = operand ? NULL : append(call, &call->results, sizeof *result);
    size_t index = write_transfer(call, kind, key, peer, (rt_buffer){0});
    if (call->unwritten)
        return;
    rt_key name = rt_call_key(call, key);
    rt_tensor tensor = {.form = RT_ARRAY, .count = 1, .parts = operand ? &operand->part : NULL};
    call->unwritten =
        rt_draft_open(draft, call->group->engine, kind == RT_ACTION_SEND,
                      call->group->options.members[peer].rank, &name, operand ? &tensor : NULL,
                      operand && operand->stream != RT_ON_HOST ? &operand->stream : NULL, error);
    if (call->unwritten)
        return;
    rt_action_at(call, index)->draft = draft;
    if (result) {
        *result = index;
        draft->transfer->payload.op.dtypes = dtypes;
    }
}
