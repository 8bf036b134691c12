/* The thread that takes the pipelines' steps. It starts with an engine's first pipeline. */
#include <math.h>
#include <sched.h>

#include "worker/staging/staging.h"

/* A GPU can only be polled. A chunk's copy ends within the first; a kernel may take minutes. */
static const double spin_time = 300e-6;
static const double longest_sleep = 1e-3;

static void make_due(rt_stager *stager, rt_pipeline *pipeline)
{
    if (pipeline->due)
        return;
    pipeline->due = true;
    rt_list_remove(&pipeline->queue);
    rt_list_append(&stager->due, &pipeline->queue);
}

static void make_all_due(rt_stager *stager, rt_list *pipelines)
{
    RT_EACH (node, pipelines)
        make_due(stager, RT_OWNER(node, rt_pipeline, queue));
}

void rt_pipeline_kick(rt_pipeline *pipeline)
{
    rt_stager *stager = rt_pipeline_engine(pipeline)->stager;
    make_due(stager, pipeline);
    rt_wake(&stager->sleeper, NULL);
}

void rt_stager_feed(rt_stager *stager)
{
    make_all_due(stager, &stager->starved);
}

/* Otherwise our calls would spoil a graph that another thread is capturing. */
static void relax(rt_stager *stager)
{
    stager->relaxed = true;
    rt_unlock(stager->engine);
    rt_cuda.cuThreadExchangeStreamCaptureMode(&(unsigned){RT_CU_STREAM_CAPTURE_MODE_RELAXED});
    rt_lock(stager->engine);
}

/* True if it got any further. */
static bool serve(rt_stager *stager, rt_pipeline *pipeline)
{
    if (rt_pipeline_gpu(pipeline) && !stager->relaxed)
        relax(stager);
    rt_list_remove(&pipeline->queue);
    pipeline->due = false;
    rt_next next = rt_pipeline_op(pipeline)->sending ? rt_pipeline_send_step(pipeline)
                                                     : rt_pipeline_recv_step(pipeline);
    if (next == RT_NEXT_NEVER)
        rt_pipeline_close(pipeline);
    else if (next == RT_NEXT_AT_ONCE)
        make_due(stager, pipeline);
    else if (next != RT_NEXT_KICK && !pipeline->due)
        rt_list_append(next == RT_NEXT_GPU ? &stager->polled : &stager->starved, &pipeline->queue);
    rt_flush(stager->engine);
    return next == RT_NEXT_AT_ONCE || next == RT_NEXT_NEVER;
}

/* Pipelines that become due meanwhile queue behind the last, and wait for the next round. */
static bool serve_round(rt_stager *stager)
{
    make_all_due(stager, &stager->polled);
    bool active = false;
    const rt_list *last = stager->due.previous;
    for (bool over = rt_list_empty(&stager->due); !over;) {
        over = stager->due.next == last;
        active |= serve(stager, RT_OWNER(stager->due.next, rt_pipeline, queue));
    }
    return active;
}

static void rest(rt_stager *stager, double idle)
{
    rt_engine *engine = stager->engine;
    double deadline = rt_imports_trim(stager);
    bool polling = !rt_list_empty(&stager->polled);
    if (!rt_list_empty(&stager->due) || stager->stopping) {
        rt_yield_lock(engine);
    } else if (idle < spin_time && engine->cores.spare) {
        rt_unlock(engine);
        sched_yield();
        rt_lock(engine);
    } else {
        double pause = polling ? rt_sooner(10e-6 + idle / 8, longest_sleep) : INFINITY;
        rt_wait_in(engine, &stager->sleeper, NULL, rt_sooner(deadline, rt_now() + pause));
    }
}

static void *run(void *argument)
{
    rt_stager *stager = argument;
    pthread_setname_np(pthread_self(), "rdma_staging");
    double last_active = 0;
    rt_lock(stager->engine);
    while (!stager->stopping) {
        if (serve_round(stager))
            last_active = rt_now();
        rest(stager, rt_now() - last_active);
    }
    rt_chunks_clear(stager);
    rt_unlock(stager->engine);
    return NULL;
}

bool rt_stager_start(rt_engine *engine)
{
    if (engine->stager)
        return true;
    rt_stager *stager = calloc(1, sizeof *stager);
    if (!stager)
        return false;
    stager->engine = engine;
    rt_list *lists[] = {&stager->sleeper, &stager->due,         &stager->polled,
                        &stager->starved, &stager->idle_chunks, &stager->imports};
    for (size_t index = 0; index < sizeof lists / sizeof *lists; index++)
        rt_list_init(lists[index]);
    if (rt_thread_start(&stager->thread, run, stager) == 0)
        engine->stager = stager;
    else
        free(stager);
    return engine->stager != NULL;
}

void rt_stager_stop(rt_engine *engine)
{
    rt_stager *stager = engine->stager;
    if (!stager)
        return;
    stager->stopping = true;
    rt_wake(&stager->sleeper, NULL);
    rt_unlock(engine);
    pthread_join(stager->thread, NULL);
    rt_lock(engine);
    engine->stager = NULL;
    free(stager);
}
