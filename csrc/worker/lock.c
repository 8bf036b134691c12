/* The engine's lock, and the hand-over of work between threads when it is released. */
#include <sched.h>
#include <sys/eventfd.h>

#include "worker/engine.h"

static _Thread_local struct {
    void (*let_go)(void *);
    void *context;
} caller;

void rt_before_delay(void (*let_go)(void *), void *context)
{
    caller.let_go = let_go;
    caller.context = context;
}

void rt_expect_delay(void)
{
    void (*let_go)(void *) = caller.let_go;
    caller.let_go = NULL;
    if (let_go)
        let_go(caller.context);
}

void rt_eventfd_signal(int descriptor)
{
    eventfd_write(descriptor, 1);
}

void rt_eventfd_drain(int descriptor)
{
    eventfd_t count;
    eventfd_read(descriptor, &count);
}

void rt_lock(rt_engine *engine)
{
    if (pthread_mutex_trylock(&engine->lock) == 0)
        return;
    rt_expect_delay();
    engine->contenders++;
    pthread_mutex_lock(&engine->lock);
    engine->contenders--;
}

void rt_unlock(rt_engine *engine)
{
    rt_flush(engine);
    bool work = engine->awake_count || rt_job_ready(engine);
    if (engine->poller_asleep) {
        if (work)
            rt_wake_poller(engine);
    } else if (engine->background_state == RT_BACKGROUND_BLIND ||
               (engine->background_state == RT_BACKGROUND_WATCHING && work && !engine->polling)) {
        engine->background_state = RT_BACKGROUND_BUSY;
        rt_eventfd_signal(engine->background_eventfd);
    }
    pthread_mutex_unlock(&engine->lock);
}

/* A mutex is not fair: a poller that took it straight back would starve the others. */
void rt_yield_lock(rt_engine *engine)
{
    int contenders = atomic_load_explicit(&engine->contenders, memory_order_relaxed);
    if (!contenders)
        return;
    rt_expect_delay();
    rt_unlock(engine);
    for (int tries = 0; tries < 200 && engine->contenders >= contenders; tries++)
        sched_yield();
    rt_lock(engine);
}
