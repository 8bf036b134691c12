/* How callers wait: the first one polls, spinning and then sleeping, and the rest just sleep. */
#include <math.h>
#include <sched.h>
#include <semaphore.h>

#include "worker/engine.h"

enum {
    PEEKS = 32,
    VAIN_SPINS = 3,
    BRIEF_SPINS = 24,
};

static const double yield_interval = 100e-6;
static const double brief_spin_time = 3e-6;
static const double longest_waking = 3e-3;
static const double short_call = 10e-6;

typedef struct sleeper {
    rt_list queue;
    sem_t woken;
    const rt_transfer *only;
} sleeper;

/* For waits that span engines, which leave all progress to the background threads. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    atomic_int count;
} foreign = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};

static struct timespec moment_of(double deadline)
{
    deadline = rt_sooner(deadline, rt_now() + 3600);
    return (struct timespec){(time_t)deadline, (long)((deadline - floor(deadline)) * 1e9)};
}

/* A condition variable would retake the lock unseen, and a busy poller would never yield it. */
void rt_wait_in(rt_engine *engine, rt_list *sleepers, const rt_transfer *only, double deadline)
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

void rt_wake_poller(rt_engine *engine)
{
    if (engine->poller_asleep && !engine->poller_woken) {
        engine->poller_woken = true;
        rt_eventfd_signal(engine->poller_eventfd);
    }
}

void rt_wake_waiters(rt_engine *engine, const rt_transfer *ended)
{
    rt_wake_poller(engine);
    rt_wake(&engine->waiters, ended);
}

void rt_wake_foreign_waiters(void)
{
    if (!foreign.count)
        return;
    pthread_mutex_lock(&foreign.lock);
    pthread_cond_broadcast(&foreign.changed);
    pthread_mutex_unlock(&foreign.lock);
}

void rt_forget_foreign_waiters(void)
{
    pthread_mutex_init(&foreign.lock, NULL);
    pthread_cond_init(&foreign.changed, NULL);
    foreign.count = 0;
}

/* Progress that makes the background thread stand back, so the caller must run jobs too. */
static bool progress_as_caller(rt_engine *engine, double now)
{
    /* Only the lock's holder writes this, so it needs no locked instruction. */
    atomic_store_explicit(&engine->progress_count, engine->progress_count + 1,
                          memory_order_relaxed);
    return rt_progress(engine, now);
}

/* How long to poll with nothing to do, before sleeping. */
static double time_to_spin(const rt_engine *engine)
{
    const rt_cores *cores = &engine->cores;
    double spin = engine->options.spin;
    if (isinf(spin))
        return spin;
    /* Spinning on a core that a peer needs, as to read a large tensor, only delays its answer. */
    if (!cores->suffice || (engine->large_published && cores->rivals && !cores->spare))
        return 0;
    /* Other programs can leave two members on one core, where no spin ever succeeds. */
    return engine->vain_spins < VAIN_SPINS ? spin : rt_sooner(spin, brief_spin_time);
}

static void note_vain_spin(rt_engine *engine)
{
    if (++engine->vain_spins == VAIN_SPINS + BRIEF_SPINS)
        engine->vain_spins = VAIN_SPINS - 1;
}

/*
 * Where waking takes longer than a spin, as on a busy virtual machine, each side would be asleep
 * again before the other answered, for ever. So a peer's waking does not count against the spin.
 */
static bool awaits_waking(rt_engine *engine, double now, double deadline)
{
    /* A heartbeat calls the peer too, as often as the peer has asked. */
    if (engine->vain_spins >= VAIN_SPINS || now - engine->last_tick < longest_waking ||
        deadline - now < longest_waking)
        return false;
    RT_EACH (node, &engine->awake) {
        rt_link *link = RT_OWNER(node, rt_peer, awake)->link;
        if (link->table->peer_is_waking && link->table->peer_is_waking(link, now - longest_waking))
            return true;
    }
    return false;
}

/* A waking peer may be queued behind this thread. Lets go of the lock. */
static bool core_is_wanted(rt_engine *engine)
{
    rt_expect_delay();
    rt_unlock(engine);
    double before = rt_now();
    sched_yield();
    bool wanted = rt_now() - before > short_call;
    rt_lock(engine);
    return wanted;
}

/* Notices a message sooner than a full poll would. */
static void peek(rt_engine *engine)
{
    rt_peer *only = engine->awake_count == 1 ? RT_OWNER(engine->awake.next, rt_peer, awake) : NULL;
    if (!only || only->blocked || !only->link->table->has_event)
        return;
    for (int count = 0; count < PEEKS && !only->link->table->has_event(only->link); count++)
        rt_relax();
}

static bool poll_until(rt_engine *engine, bool (*done)(void *), void *context, double now,
                       double deadline)
{
    engine->cork.burst = 0;
    double began = now;
    double last_active = now - engine->idle_time;
    engine->idle_time = 0;
    double last_yield = now;
    bool spun = false;
    for (;;) {
        bool active = progress_as_caller(engine, now);
        if (active && spun)
            engine->vain_spins = 0;
        if (done(context))
            return true;
        active |= rt_job_run(engine);
        if (done(context))
            return true;
        if ((now = rt_now()) >= deadline) {
            /* A long wait comes in slices, for the sake of signals, and spins only once. */
            engine->idle_time = active ? 0 : now - last_active;
            return false;
        }
        if (now - began > short_call)
            rt_expect_delay();
        bool waking =
            spun && !active && !isinf(engine->options.spin) && awaits_waking(engine, now, deadline);
        last_active = active || waking ? now : last_active;
        last_yield = waking ? last_yield : now;
        if (now - last_yield > yield_interval) {
            if (core_is_wanted(engine)) {
                note_vain_spin(engine);
                spun = false;
            }
            last_yield = now = rt_now();
            last_active = spun ? now : -INFINITY;
            continue;
        }
        bool spinning = !active && now - last_active < time_to_spin(engine);
        if (spun && !active && !spinning)
            note_vain_spin(engine);
        spun = spinning;
        if (!active && !spinning && rt_arm(engine)) {
            rt_sleep(engine, now, deadline);
            now = rt_now();
            continue;
        }
        rt_yield_lock(engine);
        if (spinning)
            peek(engine);
    }
}

bool rt_wait_until(rt_engine *engine, bool (*done)(void *), void *context, const rt_transfer *only,
                   double timeout)
{
    if (done(context))
        return true;
    double now = rt_now();
    double deadline = now + timeout;
    bool over = false;
    while (!over && engine->polling && now < deadline) {
        rt_wait_in(engine, &engine->waiters, only, deadline);
        now = rt_now();
        over = done(context);
    }
    if (!over && !engine->polling) {
        engine->polling = true;
        engine->awaited = only;
        over = poll_until(engine, done, context, now, deadline);
        engine->awaited = NULL;
        engine->polling = false;
    }
    /* If this thread was asked to take over and need not, the next one must. */
    if (!engine->polling && !rt_list_empty(&engine->waiters))
        wake(RT_OWNER(engine->waiters.next, sleeper, queue));
    return over;
}

/* ---- Waiting for transfers ---- */

typedef struct watch {
    rt_transfer *const *transfers;
    size_t count;
    rt_until until;
    size_t succeeded;        /* so many at the front */
    const uint64_t *changes; /* counts the events that call for a scan of the rest */
    uint64_t scanned_at;
} watch;

static bool watch_done(void *context)
{
    watch *watch = context;
    while (watch->until == RT_UNTIL_ALL && watch->succeeded < watch->count &&
           rt_transfer_status(watch->transfers[watch->succeeded]) == RT_OK)
        watch->succeeded++;
    if (watch->succeeded == watch->count)
        return true;
    if (watch->changes && *watch->changes == watch->scanned_at)
        return false;
    for (size_t index = watch->succeeded; index < watch->count; index++) {
        rt_status status = rt_transfer_status(watch->transfers[index]);
        if (status != RT_PENDING && (watch->until == RT_UNTIL_ANY || status != RT_OK))
            return true;
    }
    if (watch->changes)
        watch->scanned_at = *watch->changes;
    return false;
}

static bool wait_across_engines(watch *watch, double timeout)
{
    double deadline = rt_now() + timeout;
    rt_expect_delay();
    foreign.count++;
    pthread_mutex_lock(&foreign.lock);
    bool over;
    while (!(over = watch_done(watch)) && rt_now() < deadline) {
        struct timespec until = moment_of(deadline);
        pthread_cond_clockwait(&foreign.changed, &foreign.lock, CLOCK_MONOTONIC, &until);
    }
    pthread_mutex_unlock(&foreign.lock);
    foreign.count--;
    return over;
}

bool rt_wait(rt_transfer *const *transfers, size_t count, rt_until until, double timeout)
{
    watch watch = {transfers, count, until, .scanned_at = UINT64_MAX};
    if (watch_done(&watch))
        return true;
    rt_transfer *first = transfers[watch.succeeded];
    rt_engine *engine = first->engine;
    for (size_t index = watch.succeeded; index < count; index++) {
        if (transfers[index]->engine != engine &&
            rt_transfer_status(transfers[index]) == RT_PENDING)
            return wait_across_engines(&watch, timeout);
    }
    /* Another engine's transfer may have ended since the first look. */
    if (watch_done(&watch))
        return true;
    watch.changes = until == RT_UNTIL_ANY ? &engine->completions : &engine->failures;
    rt_lock(engine);
    if (first->op.peer != RT_ANY_PEER && timeout > 0)
        rt_peer_wake(engine, &engine->peers[first->op.peer]);
    bool over = rt_wait_until(engine, watch_done, &watch, count == 1 ? first : NULL, timeout);
    rt_unlock(engine);
    return over;
}
