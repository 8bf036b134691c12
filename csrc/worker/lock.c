#include "worker/lock.h"

#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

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
    if (pthread_mutex_trylock(&engine->lock) != 0) {
        rt_expect_delay();
        engine->contenders++;
        pthread_mutex_lock(&engine->lock);
        engine->contenders--;
    }
    engine->recent_time = 0;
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
    atomic_uint woken;
    const rt_transfer *only;
} sleeper;

/*
 * Sleeps while `word` is `seen`, until `deadline` on the monotonic clock. It may return early.
 * glibc 2.28 has no semaphore that waits on that clock.
 */
static void futex_wait(atomic_uint *word, unsigned seen, double deadline)
{
    deadline = rt_sooner(deadline, rt_now() + 3600);
    struct timespec until = {(time_t)deadline, (long)((deadline - floor(deadline)) * 1e9)};
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, seen, &until, NULL, FUTEX_BITSET_MATCH_ANY);
}

/* Changes `word`, and wakes all who sleep on it. */
static void futex_wake(atomic_uint *word)
{
    ++*word;
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX);
}

/* A condition variable would retake the lock unseen, and a busy poller would never yield it. */
void rt_sleep_in(rt_engine *engine, rt_list *sleepers, const rt_transfer *only, double deadline)
{
    sleeper self = {.only = only};
    rt_expect_delay();
    rt_list_append(sleepers, &self.queue);
    rt_unlock(engine);
    futex_wait(&self.woken, 0, deadline);
    rt_lock(engine);
    rt_list_remove(&self.queue);
}

static void wake(sleeper *asleep)
{
    rt_list_remove(&asleep->queue);
    futex_wake(&asleep->woken);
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
    atomic_uint endings;
    atomic_int count;
} across;

bool rt_wait_across_engines(bool (*done)(void *), void *context, double timeout)
{
    double deadline = rt_now() + timeout;
    rt_expect_delay();
    across.count++;
    bool over;
    /* `endings` is read before each look, so that an ending after the look prevents the sleep. */
    for (unsigned seen = across.endings; !(over = done(context)) && rt_now() < deadline;
         seen = across.endings)
        futex_wait(&across.endings, seen, deadline);
    across.count--;
    return over;
}

void rt_wake_across_engines(void)
{
    if (across.count)
        futex_wake(&across.endings);
}

void rt_forget_waits_across_engines(void)
{
    across.count = 0;
}
