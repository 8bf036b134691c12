/* The thread that makes progress while no caller does. */
#include <math.h>
#include <poll.h>
#include <sys/eventfd.h>

#include "base/thread.h"
#include "worker/progress.h"
#include "worker/threads.h"

enum {
    /* Looking again this soon spares every wait the system call that would wake this thread. */
    STAND_BACK_MILLISECONDS = 1,
    /* A caller that starts so many transfers during one sleep will soon wait, and needs the lock.
     */
    MANY_POSTS = 64,
    SLEEPS_FOR_POSTS = 8,
};

static const double pool_idle_time = 10;

static void sleep_on_descriptors(rt_engine *engine, bool watching, int milliseconds)
{
    struct pollfd sources[] = {
        {engine->background.eventfd, POLLIN, 0},
        {engine->cork.timer, POLLIN, 0},
        {engine->poller.epoll, POLLIN, 0},
    };
    if (poll(sources, watching ? 3 : 2, milliseconds) <= 0)
        return;
    if (sources[0].revents)
        eventfd_read(engine->background.eventfd, &(eventfd_t){0});
    if (!sources[1].revents)
        return;
    eventfd_read(engine->cork.timer, &(eventfd_t){0});
    if (engine->cork.closed) {
        rt_lock(engine);
        rt_flush_and_unlock(engine);
    }
}

static void park(rt_engine *engine, rt_background_state state, double seconds)
{
    engine->background.state = state;
    pthread_mutex_unlock(&engine->lock);
    rt_pool_trim(pool_idle_time);
    sleep_on_descriptors(engine, state == RT_BACKGROUND_WATCHING,
                         rt_milliseconds(rt_sooner(seconds, pool_idle_time)));
    rt_lock(engine);
    engine->background.state = RT_BACKGROUND_BUSY;
    engine->poller.last_epoll = 0;
}

/* A caller that is in a long task makes no progress, so heartbeats still go out from here. */
static void work_while_alone(rt_engine *engine, unsigned progress_count)
{
    double last_park = rt_now();
    rt_lock(engine);
    while (engine->background.progress_count == progress_count && !engine->background.stopping) {
        engine->background.urgent = false;
        double now = rt_now();
        if (engine->callers.poller_asleep) {
            park(engine, RT_BACKGROUND_BLIND, pool_idle_time);
            continue;
        }
        bool active = rt_progress(engine, now);
        active |= rt_run_task(engine, NULL);
        /* With spin=inf it parks only now and then, to trim the pool. */
        bool polls = isinf(engine->mover.options.spin) && engine->link_count;
        if (!active && (!polls || now - last_park > 1) && rt_arm(engine)) {
            park(engine, RT_BACKGROUND_WATCHING, polls ? 0 : rt_next_timer(engine) - now);
            last_park = now;
        } else {
            rt_yield_lock(engine);
        }
    }
    rt_unlock(engine);
}

static void stand_back(rt_engine *engine)
{
    rt_background *self = &engine->background;
    for (int sleeps = 0; sleeps < SLEEPS_FOR_POSTS && !self->urgent; sleeps++) {
        unsigned posts = self->posts;
        sleep_on_descriptors(engine, false, STAND_BACK_MILLISECONDS);
        if (self->posts - posts < MANY_POSTS)
            return;
    }
}

static void *run(void *argument)
{
    rt_engine *engine = argument;
    rt_background *self = &engine->background;
    pthread_setname_np(pthread_self(), "rdma_transport");
    while (!self->stopping) {
        unsigned progress_count = self->progress_count;
        stand_back(engine);
        if (atomic_exchange(&self->urgent, false) || self->progress_count == progress_count)
            work_while_alone(engine, self->progress_count);
    }
    return NULL;
}

void rt_background_urge(rt_engine *engine)
{
    if (!engine->callers.polling && !atomic_exchange(&engine->background.urgent, true))
        eventfd_write(engine->background.eventfd, 1);
}

int rt_background_start(rt_engine *engine)
{
    return rt_thread_start(&engine->background.thread, run, engine);
}

void rt_background_stop(rt_engine *engine)
{
    engine->background.stopping = true;
    eventfd_write(engine->background.eventfd, 1);
    pthread_join(engine->background.thread, NULL);
}
