/* Schedules pipelines and their tasks, and takes the steps that sends and receives share. */
#include "payload/pipeline.h"

#include <stdlib.h>

#include "base/error.h"

rt_pipeline *rt_pipeline_open(rt_mover *mover, rt_payload *payload, rt_next (*step)(rt_pipeline *))
{
    rt_pipeline *pipeline = malloc(sizeof *pipeline);
    if (!pipeline)
        return NULL;
    memset(pipeline, 0, offsetof(rt_pipeline, why) + 1);
    pipeline->mover = mover;
    pipeline->step = step;
    pipeline->payload = payload;
    pipeline->window = RT_WINDOW;
    pipeline->ready = true;
    rt_list_init(&pipeline->turn);
    rt_list_append(&mover->due, &pipeline->queue);
    mover->pipeline_count++;
    if (payload) {
        payload->pipeline = pipeline;
        payload->holds++;
    }
    return pipeline;
}

void rt_pipeline_bind(rt_pipeline *pipeline, rt_link *link)
{
    pipeline->link = link;
    pipeline->lane = link->lane;
    pipeline->lane->holds++;
    pipeline->attachment = link->attachments;
}

static void release_lane(rt_lane *lane)
{
    if (lane && --lane->holds == 0)
        lane->transport->free(lane);
}

void rt_link_attach(rt_link *link, rt_lane *lane)
{
    lane->holds = 1;
    lane->owner = link;
    link->lane = lane;
    link->attachments++;
    link->stats.transport = lane->transport->name;
}

void rt_link_detach(rt_link *link)
{
    rt_arrival_clear(link);
    link->stats.bytes_staged += link->lane->staged;
    release_lane(link->lane);
    link->lane = NULL;
}

static void free_pipeline(rt_pipeline *pipeline)
{
    rt_mover *mover = pipeline->mover;
    rt_payload *payload = pipeline->payload;
    release_lane(pipeline->lane);
    rt_list_remove(&pipeline->turn);
    mover->pipeline_count--;
    for (uint64_t number = pipeline->grants_used; number < pipeline->grants_made; number++)
        free(pipeline->grants[number % RT_WINDOW].scatter);
    free(pipeline->spans);
    free(pipeline);
    if (payload) {
        payload->pipeline = NULL;
        rt_payload_unhold(mover, payload);
    }
}

/* ---- Scheduling ---- */

static void enqueue(rt_pipeline *pipeline, rt_next waits_for, rt_list *queue)
{
    pipeline->waits_for = waits_for;
    rt_list_remove(&pipeline->queue);
    if (queue)
        rt_list_append(queue, &pipeline->queue);
}

/* One that has a task takes a step after it anyway. */
void rt_pipeline_kick(rt_pipeline *pipeline)
{
    if (pipeline->waits_for != RT_NEXT_AT_ONCE && pipeline->waits_for != RT_NEXT_TASK)
        enqueue(pipeline, RT_NEXT_AT_ONCE, &pipeline->mover->due);
}

void rt_pipelines_kick(rt_list *queue)
{
    RT_EACH (node, queue)
        rt_pipeline_kick(RT_OWNER(node, rt_pipeline, queue));
}

void rt_mover_poll_gpu(rt_mover *mover)
{
    RT_EACH (node, &mover->polled)
        RT_OWNER(node, rt_pipeline, queue)->gpu_is_busy = false;
    rt_pipelines_kick(&mover->polled);
}

static rt_task_queue queue_for(const rt_pipeline *pipeline)
{
    const rt_task *task = &pipeline->task;
    bool imports =
        task->kind == RT_TASK_MAP_CHUNK || (task->kind == RT_TASK_RELEASE && task->memory->import);
    return rt_pipeline_gpu(pipeline) || imports ? RT_GPU_TASKS : RT_HOST_TASKS;
}

/* It counts as due during its steps, so one that changes its own state must ask for another. */
static void take_steps(rt_mover *mover, rt_pipeline *pipeline)
{
    rt_next next;
    while ((next = pipeline->step(pipeline)) == RT_NEXT_AT_ONCE) {
    }
    rt_list *queue = next == RT_NEXT_TASK     ? &mover->tasks[queue_for(pipeline)]
                     : next == RT_NEXT_GPU    ? &mover->polled
                     : next == RT_NEXT_BOUNCE ? &mover->starved
                                              : NULL;
    enqueue(pipeline, next, queue);
    if (next == RT_NEXT_NEVER)
        free_pipeline(pipeline);
    else if (queue == &mover->tasks[RT_GPU_TASKS] || queue == &mover->polled)
        mover->ops->serve_gpu(mover);
}

void rt_mover_advance(rt_mover *mover)
{
    while (!rt_list_empty(&mover->due))
        take_steps(mover, RT_OWNER(mover->due.next, rt_pipeline, queue));
}

rt_next rt_pipeline_task(rt_pipeline *pipeline, rt_task_kind kind, void (*resume)(rt_pipeline *))
{
    rt_task *task = &pipeline->task;
    task->kind = kind;
    task->lane = pipeline->lane;
    task->peer = pipeline->link ? pipeline->link->peer : RT_ANY_PEER;
    task->attachment = pipeline->attachment;
    task->tensor = &pipeline->tensor;
    task->export = &pipeline->export;
    task->code = 0;
    task->status = RT_OK;
    pipeline->resume = resume;
    return RT_NEXT_TASK;
}

rt_task *rt_mover_take_task(rt_mover *mover, rt_task_queue queue, const rt_payload *of)
{
    rt_pipeline *pipeline = of ? of->pipeline : RT_FIRST(&mover->tasks[queue], rt_pipeline, queue);
    /* One whose task is running is in no queue. */
    if (!pipeline || pipeline->waits_for != RT_NEXT_TASK || rt_list_empty(&pipeline->queue) ||
        queue_for(pipeline) != queue)
        return NULL;
    rt_list_remove(&pipeline->queue);
    return &pipeline->task;
}

void rt_mover_end_task(rt_task *task)
{
    rt_pipeline *pipeline = RT_OWNER(task, rt_pipeline, task);
    enqueue(pipeline, RT_NEXT_AT_ONCE, &pipeline->mover->due);
    if (pipeline->resume)
        pipeline->resume(pipeline);
}

/* ---- Ending ---- */

static void count_gpu_bytes(rt_pipeline *pipeline)
{
    const rt_op *op = rt_pipeline_op(pipeline);
    rt_peer_stats *stats = &pipeline->mover->links[op->peer]->stats;
    const char *why = pipeline->why;
    if (pipeline->path == RT_GPU_DIRECT && !pipeline->put_in_place)
        rt_path_note(pipeline, RT_GPU_STAGED,
                     "its runs are short, or far apart and not registered");
    if (op->promised)
        why = "it was copied aside, as nobody had asked for it";
    else if (!*why)
        why = op->size <= RT_MAX_EAGER ? "it is small" : "it had already landed on the host";
    uint64_t direct = op->promised ? 0 : pipeline->put_in_place;
    stats->gpu_bytes[RT_GPU_DIRECT] += direct;
    stats->gpu_bytes[pipeline->path == RT_GPU_IPC ? RT_GPU_IPC : RT_GPU_STAGED] +=
        op->size - direct;
    stats->gpu_path = pipeline->path;
    strcpy(stats->gpu_why, why);
}

rt_next rt_pipeline_close(rt_pipeline *pipeline)
{
    rt_payload *payload = pipeline->payload;
    rt_op *op = &payload->op;
    rt_region *leftover = rt_in_place_leftover(pipeline);
    if (leftover) {
        pipeline->task.memory = &pipeline->fragments[0].memory;
        *pipeline->task.memory = (rt_memory){.region = leftover};
        return rt_pipeline_task(pipeline, RT_TASK_RELEASE, NULL);
    }
    bool borrowed = payload->region && payload->region->kind == RT_REGION_BORROWED;
    if (pipeline->closing || !(borrowed || rt_pipeline_gpu(pipeline)))
        return RT_NEXT_NEVER;
    if (pipeline->failed && op->status != RT_ABORTED) {
        op->status = RT_GPU_FAILED;
        free(op->detail);
        op->detail = strdup(pipeline->failure.text);
    }
    if (op->status == RT_OK && op->size && rt_pipeline_gpu(pipeline))
        count_gpu_bytes(pipeline);
    pipeline->closing = true;
    pipeline->export.lease = op->sending ? pipeline->export.lease : 0;
    pipeline->task.region = payload->region;
    payload->region = NULL;
    return rt_pipeline_task(pipeline, RT_TASK_CLOSE, NULL);
}

void rt_pipeline_fail_link(rt_pipeline *pipeline, const char *reason)
{
    pipeline->stuck = true;
    if (pipeline->link->lane == pipeline->lane)
        pipeline->mover->ops->fail(pipeline->mover, pipeline->link, reason);
}

/* ---- The GPU's work ---- */

/*
 * A receive absorbs the rest of its payload. A send that has begun has no way to say that its
 * payload will not come, except by cutting the link.
 */
void rt_pipeline_check_gpu(rt_pipeline *pipeline)
{
    rt_op *op = rt_pipeline_op(pipeline);
    pipeline->gpu_is_busy = pipeline->task.status == RT_PENDING;
    if (pipeline->task.status == RT_OK || pipeline->gpu_is_busy || pipeline->failed)
        return;
    pipeline->failed = true;
    pipeline->failure = pipeline->task.error;
    if (op->state == RT_OP_MOVING) {
        rt_error reason;
        rt_fail(&reason, RT_GPU_FAILED, "a send to it failed on our GPU: %s",
                pipeline->failure.text);
        rt_pipeline_fail_link(pipeline, reason.text);
    } else if (op->sending) {
        rt_protocol_cancel(&pipeline->mover->protocol, op, RT_CANCELLED);
    }
}

static void polled_ready(rt_pipeline *pipeline)
{
    rt_pipeline_check_gpu(pipeline);
    pipeline->ready = !pipeline->gpu_is_busy;
    if (pipeline->ready && pipeline->wakes_sender)
        pipeline->mover->ops->changed(pipeline->mover);
}

rt_next rt_pipeline_poll_ready(rt_pipeline *pipeline)
{
    return pipeline->gpu_is_busy ? RT_NEXT_GPU
                                 : rt_pipeline_task(pipeline, RT_TASK_POLL_READY, polled_ready);
}

rt_next rt_pipeline_poll_copy(rt_pipeline *pipeline, rt_fragment *fragment)
{
    pipeline->task.memory = &fragment->memory;
    return pipeline->gpu_is_busy
               ? RT_NEXT_GPU
               : rt_pipeline_task(pipeline, RT_TASK_POLL_COPY, rt_pipeline_check_gpu);
}

rt_next rt_pipeline_copy(rt_pipeline *pipeline, rt_fragment *fragment)
{
    const rt_op *op = rt_pipeline_op(pipeline);
    if (fragment->charge || fragment->rbuf.path == RT_PATH_MAP)
        pipeline->link->stats.bytes_staged += fragment->length;
    pipeline->task.memory = &fragment->memory;
    pipeline->task.copy = (rt_gpu_copy){&op->layout, fragment->offset, fragment->length,
                                        fragment->memory.data, op->sending};
    return rt_pipeline_task(pipeline, RT_TASK_COPY, rt_pipeline_check_gpu);
}
