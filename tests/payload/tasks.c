/* Takes, runs and ends tasks, each at a moment of its own and in any order. */
#include <errno.h>

#include "world.h"

bool on_serve_gpu(rt_mover *mover)
{
    member *self = member_of(mover);
    self->has_gpu_thread = self->has_gpu_thread || !heap_is_exhausted();
    return self->gpu_thread_is_awake = self->has_gpu_thread;
}

static bool gpu_thread_is_free(const member *self)
{
    for (int index = 0; index < self->running_count; index++) {
        if (self->running[index].queue == RT_GPU_TASKS)
            return false;
    }
    return self->gpu_thread_is_awake;
}

static bool take_from(member *self, rt_task_queue queue, const rt_payload *of)
{
    rt_task *task = rt_mover_take_task(&self->mover, queue, of);
    if (!task)
        return false;
    if (task->kind == RT_TASK_GET) {
        CHECK(self->ends[task->peer].reading != task->lane, "two gets run on one lane");
        self->ends[task->peer].reading = task->lane;
    }
    self->running[self->running_count++] = (running_task){task, queue, false};
    return true;
}

bool take_task(member *self)
{
    if (self->running_count == MOST_RUNNING)
        return false;
    /* A caller runs its own transfer's tasks, ahead of their turn. */
    transfer *own =
        world.transfer_count ? world.transfers[below((uint64_t)world.transfer_count)] : NULL;
    if (own && own->rank == self->rank && !own->ended &&
        take_from(self, RT_HOST_TASKS, &own->payload))
        return true;
    bool gpu_first = chance(50);
    return (gpu_first && gpu_thread_is_free(self) && take_from(self, RT_GPU_TASKS, NULL)) ||
           take_from(self, RT_HOST_TASKS, NULL) ||
           (gpu_thread_is_free(self) && take_from(self, RT_GPU_TASKS, NULL));
}

static running_task *pick(member *self, bool has_run)
{
    int first = self->running_count ? (int)below((uint64_t)self->running_count) : 0;
    for (int index = 0; index < self->running_count; index++) {
        running_task *each = &self->running[(first + index) % self->running_count];
        if (each->has_run == has_run)
            return each;
    }
    return NULL;
}

static int get(member *self, rt_task *task)
{
    if (self->ends[task->peer].reading == task->lane)
        self->ends[task->peer].reading = NULL;
    if (!chance(world.faults.mapping))
        return task->lane->transport->get(task->lane, &task->get);
    world.may_fail[self->rank][task->peer] = true;
    return chance(50) ? EFAULT : ESRCH;
}

static void copy_on_host(const rt_gpu_copy *copy)
{
    if (copy->reading)
        rt_layout_read(copy->layout, copy->offset, copy->packed, copy->length);
    else
        rt_layout_write(copy->layout, copy->offset, copy->packed, copy->length);
}

static bool needs_gpu_thread(const rt_task *task)
{
    switch (task->kind) {
    case RT_TASK_REGISTER:
    case RT_TASK_GET:
        return false;
    case RT_TASK_RELEASE:
        return task->memory->locked_by || task->memory->import;
    case RT_TASK_COPY:
        return task->copy.layout->on_gpu;
    case RT_TASK_CLOSE:
        return task->tensor->allocation.gpu;
    default:
        return true;
    }
}

bool run_task(member *self)
{
    static const char *const names[] = {
        "register",  "release", "copy",   "get",        "close",     "poll ready",
        "poll copy", "flush",   "export", "make chunk", "map chunk", "import",
    };
    running_task *chosen = pick(self, false);
    if (!chosen)
        return false;
    rt_task *task = chosen->task;
    const rt_payload *payload = RT_OWNER(task, rt_pipeline, task)->payload;
    TRACE("%d: runs %s for #%d", self->rank, names[task->kind],
          payload ? RT_OWNER(payload, transfer, payload)->id : -1);
    chosen->has_run = true;
    if (needs_gpu_thread(task)) {
        CHECK(chosen->queue == RT_GPU_TASKS, "%s is not on the GPU's queue", names[task->kind]);
        task->status = gpu_run(self, task);
    } else if (task->kind == RT_TASK_REGISTER) {
        task->code = register_region(task->region, task->lane->can.domain);
    } else if (task->kind == RT_TASK_GET) {
        task->code = get(self, task);
    } else if (task->kind == RT_TASK_COPY) {
        copy_on_host(&task->copy);
    } else if (task->kind == RT_TASK_RELEASE) {
        gpu_release(task->memory);
    } else {
        rt_region_release(task->region);
    }
    if (task->code || task->status != RT_OK)
        TRACE("    errno %d, status %d", task->code, task->status);
    return true;
}

bool end_task(member *self)
{
    running_task *chosen = pick(self, true);
    if (!chosen)
        return false;
    rt_task *task = chosen->task;
    *chosen = self->running[--self->running_count];
    if (task->status != RT_PENDING)
        self->idle_polls = 0;
    rt_mover_end_task(task);
    return true;
}

/* The real thread polls for ever. This one stops once that has twice brought nothing. */
bool poll_gpu(member *self)
{
    if (!gpu_thread_is_free(self) || !rt_list_empty(&self->mover.tasks[RT_GPU_TASKS]))
        return false;
    self->gpu_thread_is_awake = !rt_list_empty(&self->mover.polled);
    if (!self->gpu_thread_is_awake || self->idle_polls == 2)
        return false;
    self->idle_polls++;
    rt_mover_poll_gpu(&self->mover);
    return true;
}
