#include "worker/lock.h"

#include <math.h>
#include <sched.h>
#include <semaphore.h>
#include <sys/eventfd.h>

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

void rt_lock(rt_engine *engine)
{
    if (pthread_mutex_trylock(&engine->lock) == 0)
        return;
    rt_expect_delay();
    engine->contenders++;
    pthread_mutex_lock(&engine->lock);
    engine->contenders--;
}

static void wake_poller(rt_engine *engine)
{
    if (engine->callers.poller_asleep && !engine->callers.poller_woken) {
        engine->callers.poller_woken = true;
        eventfd_write(engine->poller.eventfd, 1);
    }
}

void rt_unlock(rt_engine *engine)
{
    rt_background *background = &engine->background;
    if (engine->callers.poller_asleep) {
        if (rt_engine_has_work(engine))
            wake_poller(engine);
    } else if (background->state == RT_BACKGROUND_BLIND ||
               (background->state == RT_BACKGROUND_WATCHING && !engine->callers.polling &&
                rt_engine_has_work(engine))) {
        background->state = RT_BACKGROUND_BUSY;
        eventfd_write(background->eventfd, 1);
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

/* ---- Sleeping ---- */

typedef struct sleeper {
    rt_list queue;
    sem_t woken;
    const rt_transfer *only;
} sleeper;

static struct timespec moment_of(double deadline)
{
    deadline = rt_sooner(deadline, rt_now() + 3600);
    return (struct timespec){(time_t)deadline, (long)((deadline - floor(deadline)) * 1e9)};
}

/* A condition variable would retake the lock unseen, and a busy poller would never yield it. */
void rt_sleep_in(rt_engine *engine, rt_list *sleepers, const rt_transfer *only, double deadline)
{
    sleeper self = {.only = only};
    struct timespec until = moment_of(deadline);
    rt_expect_delay();
    sem_init(&self.woken, 0, 0);
    rt_list_append(sleepers, &self.queue);
    rt_unlock(engine);
    sem_clockwait(&self.woken, CLOCK_MONOTONIC, &until);
    rt_lock(engine);
    rt_list_remove(&self.queue);
    sem_destroy(&self.woken);
}

static void wake(sleeper *asleep)
{
    rt_list_remove(&asleep->queue);
    sem_post(&asleep->woken);
}

void rt_wake(rt_list *sleepers, const rt_transfer *ended)
{
    RT_EACH (node, sleepers) {
        sleeper *asleep = RT_OWNER(node, sleeper, queue);
        if (!asleep->only || asleep->only == ended)
            wake(asleep);
    }
}

void rt_wake_first(rt_list *sleepers)
{
    if (!rt_list_empty(sleepers))
        wake(RT_OWNER(sleepers->next, sleeper, queue));
}

void rt_wake_callers(rt_engine *engine, const rt_transfer *ended)
{
    wake_poller(engine);
    rt_wake(&engine->callers.waiters, ended);
}

/* ---- Waits that span engines, which leave all progress to the background threads ---- */

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    atomic_int count;
} across = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};

bool rt_wait_across_engines(bool (*done)(void *), void *context, double timeout)
{
    double deadline = rt_now() + timeout;
    rt_expect_delay();
    across.count++;
    pthread_mutex_lock(&across.lock);
    bool over;
    while (!(over = done(context)) && rt_now() < deadline) {
        struct timespec until = moment_of(deadline);
        pthread_cond_clockwait(&across.changed, &across.lock, CLOCK_MONOTONIC, &until);
    }
    pthread_mutex_unlock(&across.lock);
    across.count--;
    return over;
}

void rt_wake_across_engines(void)
{
    if (!across.count)
        return;
    pthread_mutex_lock(&across.lock);
    pthread_cond_broadcast(&across.changed);
    pthread_mutex_unlock(&across.lock);
}

void rt_forget_waits_across_engines(void)
{
    pthread_mutex_init(&across.lock, NULL);
    pthread_cond_init(&across.changed, NULL);
    across.count = 0;
}
