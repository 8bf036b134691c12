/* The thread that takes the flows' steps. It starts with an engine's first flow. */
#include <math.h>
#include <sched.h>

#include "engine/staging/staging.h"

/* A GPU can only be polled. A chunk's copy ends within the first; a kernel may take minutes. */
static const double spin_time = 300e-6;
static const double longest_nap = 1e-3;

static void make_due(rt_stager *stager, rt_flow *flow)
{
    if (flow->due)
        return;
    flow->due = true;
    rt_list_remove(&flow->queue);
    rt_list_append(&stager->due, &flow->queue);
}

static void make_all_due(rt_stager *stager, rt_list *flows)
{
    RT_EACH (node, flows)
        make_due(stager, RT_OWNER(node, rt_flow, queue));
}

void rt_flow_poke(rt_flow *flow)
{
    rt_stager *stager = rt_flow_engine(flow)->stager;
    make_due(stager, flow);
    rt_rouse(&stager->sleeper, NULL);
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
static bool serve(rt_stager *stager, rt_flow *flow)
{
    if (rt_flow_gpu(flow) && !stager->relaxed)
        relax(stager);
    rt_list_remove(&flow->queue);
    flow->due = false;
    rt_next next = rt_flow_op(flow)->sending ? rt_outflow_step(flow) : rt_inflow_step(flow);
    if (next == RT_NEXT_NEVER)
        rt_flow_close(flow);
    else if (next == RT_NEXT_AT_ONCE)
        make_due(stager, flow);
    else if (next != RT_NEXT_POKE && !flow->due)
        rt_list_append(next == RT_NEXT_GPU ? &stager->polled : &stager->starved, &flow->queue);
    rt_flush(stager->engine);
    return next == RT_NEXT_AT_ONCE || next == RT_NEXT_NEVER;
}

/* Flows that become due meanwhile queue behind the last, and wait for the next round. */
static bool serve_round(rt_stager *stager)
{
    make_all_due(stager, &stager->polled);
    bool active = false;
    const rt_list *last = stager->due.previous;
    for (bool over = rt_list_empty(&stager->due); !over;) {
        over = stager->due.next == last;
        active |= serve(stager, RT_OWNER(stager->due.next, rt_flow, queue));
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
    } else if (idle < spin_time && rt_spare_cores(engine)) {
        rt_unlock(engine);
        sched_yield();
        rt_lock(engine);
    } else {
        double nap = polling ? rt_sooner(10e-6 + idle / 8, longest_nap) : INFINITY;
        rt_doze(engine, &stager->sleeper, NULL, rt_sooner(deadline, rt_now() + nap));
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
    rt_rouse(&stager->sleeper, NULL);
    rt_unlock(engine);
    pthread_join(stager->thread, NULL);
    rt_lock(engine);
    engine->stager = NULL;
    free(stager);
}
