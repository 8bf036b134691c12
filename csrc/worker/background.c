/* The thread that makes progress while no caller does. */
#include <math.h>
#include <poll.h>
#include <signal.h>

#include "worker/engine.h"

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
        {engine->background_eventfd, POLLIN, 0},
        {engine->cork.timer, POLLIN, 0},
        {engine->epoll, POLLIN, 0},
    };
    if (poll(sources, watching ? 3 : 2, milliseconds) <= 0)
        return;
    if (sources[0].revents)
        rt_eventfd_drain(engine->background_eventfd);
    if (sources[1].revents)
        rt_cork_expired(engine);
}

static void park(rt_engine *engine, rt_background_state state, double seconds)
{
    engine->background_state = state;
    pthread_mutex_unlock(&engine->lock);
    rt_pool_trim(pool_idle_time);
    sleep_on_descriptors(engine, state == RT_BACKGROUND_WATCHING,
                         rt_milliseconds(rt_sooner(seconds, pool_idle_time)));
    rt_lock(engine);
    engine->background_state = RT_BACKGROUND_BUSY;
    engine->last_epoll = 0;
}

/* A caller that is in a long job makes no progress, so heartbeats still go out from here. */
static void work_while_alone(rt_engine *engine, unsigned progress_count)
{
    double last_park = rt_now();
    rt_lock(engine);
    while (engine->progress_count == progress_count && !engine->stopping) {
        double now = rt_now();
        if (engine->poller_asleep) {
            park(engine, RT_BACKGROUND_BLIND, pool_idle_time);
            continue;
        }
        bool active = rt_progress(engine, now);
        active |= rt_job_run(engine);
        /* With spin=inf it parks only now and then, to trim the pool. */
        bool polls = isinf(engine->options.spin) && engine->link_count;
        if (!active && (!polls || now - last_park > 1) && rt_arm(engine)) {
            park(engine, RT_BACKGROUND_WATCHING, polls ? 0 : engine->next_tick - now);
            last_park = now;
        } else {
            rt_yield_lock(engine);
        }
    }
    rt_unlock(engine);
}

static void *run(void *argument)
{
    rt_engine *engine = argument;
    pthread_setname_np(pthread_self(), "rdma_transport");
    while (!engine->stopping) {
        unsigned progress_count = engine->progress_count;
        unsigned posts;
        int sleeps = 0;
        do {
            posts = engine->posts;
            sleep_on_descriptors(engine, false, STAND_BACK_MILLISECONDS);
        } while (engine->posts - posts >= MANY_POSTS && ++sleeps < SLEEPS_FOR_POSTS);
        if (engine->progress_count == progress_count)
            work_while_alone(engine, progress_count);
    }
    return NULL;
}

int rt_thread_start(pthread_t *thread, void *(*body)(void *), void *argument)
{
    /* Signals are for the application's threads. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int code = pthread_create(thread, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return code;
}

int rt_background_start(rt_engine *engine)
{
    return rt_thread_start(&engine->background, run, engine);
}

void rt_background_stop(rt_engine *engine)
{
    engine->stopping = true;
    rt_eventfd_signal(engine->background_eventfd);
    pthread_join(engine->background, NULL);
}
