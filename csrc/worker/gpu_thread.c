/* The thread that runs the tasks which call CUDA. It starts with an engine's first. */
#include <math.h>
#include <sched.h>

#include "base/thread.h"
#include "worker/progress.h"
#include "worker/task.h"
#include "worker/threads.h"

enum {
    TASKS_PER_ROUND = 32
};

/* A GPU can only be polled. A chunk's copy ends within the first; a kernel may take minutes. */
static const double spin_time = 300e-6;
static const double longest_sleep = 1e-3;

typedef struct rt_gpu_thread {
    rt_engine *engine;
    pthread_t thread;
    bool stopping;
    rt_list sleeper;
    bool relaxed; /* only the thread itself uses these two */
    rt_imports imports;
} rt_gpu_thread;

static void run_task(rt_gpu_thread *self, rt_task *task)
{
    /* Otherwise our calls would spoil a graph that another thread is capturing. */
    if (task->tensor->allocation.gpu && !self->relaxed) {
        rt_cuda.cuThreadExchangeStreamCaptureMode(&(unsigned){RT_CU_STREAM_CAPTURE_MODE_RELAXED});
        self->relaxed = true;
    }
    rt_task_run(task, &self->imports);
}

/* True if any pipeline got further. */
static bool serve_round(rt_gpu_thread *self)
{
    rt_engine *engine = self->engine;
    bool active = false;
    rt_task *task;
    rt_mover_poll_gpu(&engine->mover);
    rt_flush(engine);
    for (int count = 0;
         count < TASKS_PER_ROUND && (task = rt_mover_take_task(&engine->mover, RT_GPU_TASKS, NULL));
         count++) {
        rt_unlock(engine);
        run_task(self, task);
        rt_lock(engine);
        active |= task->status != RT_PENDING;
        rt_mover_end_task(task);
        rt_flush(engine);
    }
    return active;
}

static void rest(rt_gpu_thread *self, double idle)
{
    rt_engine *engine = self->engine;
    bool spins = idle < spin_time && engine->mover.cores.spare;
    rt_imports_mark(&self->imports, &engine->mover);
    rt_unlock(engine);
    double deadline = rt_imports_trim(&self->imports, rt_now());
    if (spins)
        sched_yield();
    rt_lock(engine);
    if (!rt_list_empty(&engine->mover.polled))
        deadline = rt_sooner(deadline, rt_now() + rt_sooner(10e-6 + idle / 8, longest_sleep));
    if (!spins && !self->stopping && rt_list_empty(&engine->mover.tasks[RT_GPU_TASKS]))
        rt_sleep_in(engine, &self->sleeper, NULL, deadline);
}

static void *run(void *argument)
{
    rt_gpu_thread *self = argument;
    rt_mover *mover = &self->engine->mover;
    pthread_setname_np(pthread_self(), "rdma_staging");
    double last_active = 0;
    rt_lock(self->engine);
    while (!self->stopping) {
        if (serve_round(self))
            last_active = rt_now();
        rest(self, rt_now() - last_active);
    }
    rt_unlock(self->engine);
    rt_imports_trim(&self->imports, INFINITY);
    while (mover->idle_chunk_count)
        rt_memory_release(&mover->idle_chunks[--mover->idle_chunk_count], NULL, 0);
    return NULL;
}

bool rt_gpu_thread_serve(rt_mover *mover)
{
    rt_engine *engine = rt_engine_of(mover);
    rt_gpu_thread *self = engine->gpu_thread;
    if (self) {
        rt_wake(&self->sleeper, NULL);
        return true;
    }
    if (!(self = calloc(1, sizeof *self)))
        return false;
    self->engine = engine;
    rt_list_init(&self->sleeper);
    rt_list_init(&self->imports.all);
    if (rt_thread_start(&self->thread, run, self) == 0)
        engine->gpu_thread = self;
    else
        free(self);
    return engine->gpu_thread != NULL;
}

void rt_gpu_thread_stop(rt_engine *engine)
{
    rt_lock(engine);
    rt_gpu_thread *self = engine->gpu_thread;
    engine->gpu_thread = NULL;
    if (self) {
        self->stopping = true;
        rt_wake(&self->sleeper, NULL);
    }
    rt_unlock(engine);
    if (self)
        pthread_join(self->thread, NULL);
    free(self);
}
