/* Carries out a call's schedule, as a job of the worker's, and runs a group's calls in turn. */
#include <math.h>

#include "collective/failure.h"
#include "worker/ending.h"
#include "worker/progress.h"
#include "worker/report.h"
#include "worker/threads.h"
#include "worker/totals.h"

enum {
    /* Less than this takes about a microsecond, which is not worth letting go of the lock. */
    WORTH_A_TASK = 32 << 10,
    WORTH_URGING = 1 << 20,
    /* Smaller tensors stay in the caches, and lie on small pages, so the ring of shm is as fast. */
    WORTH_READING = 4 << 20,
    BYTES = 5, /* the code of uint8 */
};

static rt_call *call_of(rt_job *job)
{
    return RT_OWNER(job, rt_call, job);
}

/* ---- Actions. Each returns whether the next may follow. ---- */

static bool start_transfer(rt_call *call, rt_action *action)
{
    rt_engine *engine = call->group->engine;
    bool sending = action->kind == RT_ACTION_SEND, hears = action->kind == RT_ACTION_HEAR;
    rt_draft own, *draft = hears ? NULL : action->draft;
    rt_status status = RT_OK;
    rt_error error;
    if (!draft) {
        int rank = call->group->options.members[action->peer].rank;
        rt_key key = rt_call_key(call, action->key);
        rt_part part = {.data = action->bytes.data, .dtype = BYTES, .dimensions = 1};
        part.shape = (const int64_t *)&action->bytes.capacity;
        rt_tensor tensor = {.form = RT_ARRAY, .count = 1, .parts = &part};
        if (sending && rt_post_at_once(engine, rank, &key, &tensor))
            return true;
        status = rt_draft_open(draft = &own, engine, sending, rank, &key, hears ? NULL : &tensor,
                               NULL, &error);
    }
    rt_transfer *transfer = draft->transfer;
    if (status == RT_OK)
        transfer->payload.sender_is_busy = call->bytes >= WORTH_READING;
    if (status == RT_OK && (status = rt_draft_post(draft, &call->job, &error)) == RT_OK) {
        action->transfer = transfer;
        return true;
    }
    if (draft == &own)
        rt_draft_close(draft);
    rt_call_fail_here(call, status, error.text);
    return false;
}

static bool check_signature(rt_call *call, const rt_action *action)
{
    const rt_op *op = &action->transfer->payload.op;
    const rt_text *signature = action->signature;
    rt_bytes message = {op->buffer ? op->buffer->data : NULL, op->buffer ? op->size : 0};
    uint64_t values = action->bytes.capacity;
    if (message.length != values + RT_SIGNATURE_HEAD + signature->length ||
        rt_load(message.data + values, RT_SIGNATURE_HEAD) != call->group->members_hash ||
        memcmp(message.data + values + RT_SIGNATURE_HEAD, signature->bytes, signature->length)) {
        rt_call_fail_for_signature(call, action, message);
        return false;
    }
    ((const char **)call->inputs.items)[action->first] = message.data;
    return true;
}

static bool is_result(const rt_action *action)
{
    return action->kind == RT_ACTION_RECEIVE && !action->transfer->payload.op.description.length;
}

/* Any receive takes DEAD, and one without `out` takes a mapping too. */
static bool is_array(const rt_op *op)
{
    return op->sending || !op->found.length || rt_load(op->found.data, 4) == RT_ARRAY;
}

/* A mismatch is noticed only here, so that the signatures are heard first, and name the cause. */
static bool wait_for(rt_call *call, rt_action *wait)
{
    for (; wait->first < wait->end; wait->first++) {
        rt_action *action = rt_action_at(call, wait->first);
        if (!action->transfer)
            continue;
        if (action->transfer->status == RT_PENDING)
            return false;
        call->progressed = true;
        if (action->transfer->status != RT_OK) {
            rt_call_fail_for_transfer(call, action->transfer);
            return false;
        }
        if (!is_array(&action->transfer->payload.op)) {
            rt_call_fail_for_form(call, action);
            return false;
        }
        if (action->kind == RT_ACTION_HEAR && !check_signature(call, action))
            return false;
        if (action->kind != RT_ACTION_HEAR && !is_result(action)) {
            rt_transfer_free(action->transfer);
            action->transfer = NULL;
        }
    }
    return true;
}

static void compute(rt_job *job)
{
    rt_call *call = call_of(job);
    const rt_action *action = rt_action_at(call, call->next - 1);
    if (action->kind == RT_ACTION_FOLD)
        rt_reduce(&action->how, (const char **)call->inputs.items + action->first,
                  action->end - action->first, action->bytes.capacity, action->bytes.data);
    else
        rt_staging_run(action);
}

static bool take_action(rt_call *call)
{
    rt_action *action = rt_action_at(call, call->next);
    if (action->kind == RT_ACTION_WAIT && !wait_for(call, action))
        return false;
    call->next++;
    if (action->kind <= RT_ACTION_HEAR)
        return start_transfer(call, action);
    if (action->kind == RT_ACTION_WAIT)
        return true;
    uint64_t work = (action->end - action->first) *
                    (action->kind == RT_ACTION_FOLD ? action->bytes.capacity : 1);
    call->progressed |= work >= WORTH_A_TASK;
    if (work < WORTH_A_TASK)
        compute(&call->job);
    else
        rt_job_ask_for_task(call->group->engine, &call->job);
    return work < WORTH_A_TASK;
}

/* ---- Turns ---- */

static void trace(const rt_call *call, rt_status status)
{
    rt_key key = rt_call_key(call, call->title ? call->title->bytes : "");
    if (call->group->engine->trace.on)
        rt_trace_collective(call->group->engine, &key, call->handle, call->bytes, status);
}

static void restart_clock(rt_call *call)
{
    if (isinf(call->timeout))
        return;
    call->progressed = false;
    call->began = rt_now();
    rt_job_set_deadline(call->group->engine, &call->job, call->began + call->timeout);
}

static void begin(rt_call *call)
{
    call->state = RT_CALL_RUNNING;
    rt_job_begin(call->group->engine, &call->job);
    trace(call, RT_PENDING);
    restart_clock(call);
    if (call->group->engine->mover.protocol.closing)
        rt_call_fail_here(call, RT_CLOSED, "the endpoint is closed");
}

/* Nothing of the call may be touched afterwards, since its owner may release it. */
static void end(rt_call *call)
{
    rt_group *group = call->group;
    for (size_t index = 0; index < call->next; index++) {
        rt_action *action = rt_action_at(call, index);
        if (action->transfer && (call->failure || !is_result(action))) {
            rt_transfer_free(action->transfer);
            action->transfer = NULL;
        }
    }
    /* An open call's owner may be adding to it, without the lock. */
    if (call->state != RT_CALL_OPEN)
        rt_call_free_scratch(call);
    rt_list_remove(&call->of_group);
    if (call->state == RT_CALL_RUNNING) {
        rt_job_end(&call->job);
        trace(call, call->failure);
        if (!rt_list_empty(&group->started))
            begin(RT_OWNER(group->started.next, rt_call, of_group));
    }
    /* A call that was never started, as for a bad argument, is not counted. */
    if (call->state != RT_CALL_OPEN)
        rt_count_end(group->engine, RT_OPERATION_COLLECTIVE, rt_call_cause(call),
                     call->handle->started);
    call->state = RT_CALL_ENDED;
    call->handle->payload.op.status = call->failure;
    rt_transfer_announce(call->handle);
}

static void step(rt_job *job)
{
    rt_call *call = call_of(job);
    while (!call->failure && !job->failed && call->next < call->actions.count &&
           take_action(call)) {
    }
    if (job->has_task)
        return;
    if (!call->failure && job->failed)
        rt_call_fail_for_transfer(call, job->failed);
    bool waits = !call->failure && call->next < call->actions.count;
    if (waits && call->progressed && call->for_each_wait)
        restart_clock(call);
    else if (waits && job->overdue)
        rt_call_fail_for_time(call, rt_now() - call->began);
    if (call->failure)
        job->deadline = INFINITY;
    if (!job->pending && (call->failure || !waits))
        end(call);
}

/* ---- The caller's side ---- */

rt_call *rt_call_open(rt_group *group)
{
    static const char reason[] = "other||a member had no memory for the call";
    uint64_t number = group->calls_opened++;
    rt_call *call = malloc(sizeof *call);
    rt_transfer *handle = call ? rt_transfer_new(group->engine) : NULL;
    if (!handle) {
        free(call);
        rt_abort(group->engine, group->options.scope, number,
                 (rt_bytes){reason, sizeof reason - 1});
        return NULL;
    }
    memset(call, 0, offsetof(rt_call, spare));
    call->job.step = step;
    call->job.task = compute;
    call->group = group;
    call->number = number;
    call->handle = handle;
    rt_list_init(&call->of_group);
    return call;
}

void rt_call_start(rt_call *call, double timeout, bool for_each_wait, bool awaited)
{
    rt_group *group = call->group;
    if (group->engine->inert)
        return;
    bool urgent = !awaited && call->bytes >= WORTH_URGING;
    rt_lock(group->engine);
    if (call->state == RT_CALL_OPEN && call->unwritten) {
        rt_call_fail_here(call, RT_INVALID, "a part of the call was refused");
        end(call);
    } else if (call->state == RT_CALL_OPEN) {
        call->job.in_background = !awaited;
        call->timeout = timeout;
        call->for_each_wait = for_each_wait;
        call->state = RT_CALL_QUEUED;
        rt_list_append(&group->started, &call->of_group);
        if (group->started.next == &call->of_group)
            begin(call);
        call->handle->started = group->engine->recent_time = call->began ?: rt_now();
        rt_count_begin(group->engine, RT_OPERATION_COLLECTIVE);
    }
    rt_flush(group->engine);
    if (urgent)
        rt_background_urge(group->engine);
    rt_unlock(group->engine);
}

void rt_call_abandon(rt_call *call, rt_bytes reason)
{
    rt_engine *engine = call->group->engine;
    if (engine->inert)
        return;
    rt_lock(engine);
    if (call->state != RT_CALL_ENDED && !call->failure) {
        rt_call_abort(call, reason);
        if (call->state == RT_CALL_RUNNING)
            rt_job_kick(engine, &call->job);
        else
            end(call);
    }
    rt_flush_and_unlock(engine);
}

void rt_call_release(rt_call *call)
{
    if (call->group->engine->inert)
        return;
    for (size_t index = 0; index < call->actions.count; index++) {
        rt_action *action = rt_action_at(call, index);
        if (action->transfer)
            rt_transfer_free(action->transfer);
        else if (action->kind <= RT_ACTION_RECEIVE && action->draft)
            rt_draft_close(action->draft);
    }
    for (rt_staging *staging = call->stagings; staging; staging = staging->next)
        rt_layout_free(&staging->layout);
    rt_call_free_scratch(call);
    rt_call_free_records(call);
    rt_transfer_release(call->handle);
    free(call);
}

rt_transfer *rt_call_transfer(const rt_call *call)
{
    return call->handle;
}

uint64_t rt_call_number(const rt_call *call)
{
    return call->number;
}

rt_transfer *rt_call_result(const rt_call *call, size_t index)
{
    const size_t *results = call->results.items;
    return index < call->results.count ? rt_action_at(call, results[index])->transfer : NULL;
}

size_t rt_group_awaited(rt_group *group, rt_item *items, size_t capacity)
{
    size_t count = 0, index = 0;
    if (group->engine->inert)
        return 0;
    rt_lock(group->engine);
    const rt_call *call = RT_FIRST(&group->started, rt_call, of_group);
    for (const rt_action *action;
         call && count < capacity && (action = rt_call_next_awaited(call, &index));)
        items[count++] =
            (rt_item){action->kind == RT_ACTION_SEND ? RT_ITEM_SEND : RT_ITEM_RECEIVE,
                      rt_call_key(call, action->key), action->transfer->payload.op.peer, 0};
    rt_unlock(group->engine);
    return count;
}
