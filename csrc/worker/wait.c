/* How callers wait: the first one polls, spinning and then sleeping, and the rest just sleep. */
#include <math.h>
#include <sched.h>
#include <sys/eventfd.h>

#include "worker/progress.h"

enum {
    PEEKS = 32,
    VAIN_SPINS = 3,
    BRIEF_SPINS = 24,
};

static const double yield_interval = 100e-6;
static const double brief_spin_time = 3e-6;
static const double longest_waking = 3e-3;
static const double short_call = 10e-6;
static const double move_interval = 20e-3;

static void sleep_on_sources(rt_engine *engine, double now, double deadline)
{
    rt_callers *callers = &engine->callers;
    struct epoll_event ready[RT_EPOLL_BATCH];
    int timeout = rt_milliseconds(rt_sooner(deadline, rt_next_timer(engine)) - now);
    rt_expect_delay();
    callers->poller_asleep = true;
    /* Wake the background thread afterwards: its deadline may have changed. */
    if (engine->background.state == RT_BACKGROUND_WATCHING)
        engine->background.state = RT_BACKGROUND_BLIND;
    rt_unlock(engine);
    int count = rt_poller_wait(&engine->poller, ready, timeout);
    rt_lock(engine);
    if (callers->poller_woken)
        eventfd_read(engine->poller.eventfd, &(eventfd_t){0});
    callers->poller_asleep = callers->poller_woken = false;
    engine->poller.last_epoll = rt_now();
    rt_poller_dispatch(&engine->poller, ready, count);
}

/* Makes the background thread stand back, so it is for a caller that leaves no task behind. */
static void note_progress(rt_engine *engine)
{
    /* Only the lock's holder writes this, so it needs no locked instruction. */
    atomic_store_explicit(&engine->background.progress_count, engine->background.progress_count + 1,
                          memory_order_relaxed);
}

/* How long to poll with nothing to do, before sleeping. */
static double time_to_spin(const rt_engine *engine)
{
    const rt_cores *cores = &engine->mover.cores;
    double spin = engine->mover.options.spin;
    if (isinf(spin))
        return spin;
    /* Spinning on a core that a peer needs, as to read a large tensor, only delays its answer. */
    if (!cores->suffice || (engine->mover.large_published && !cores->spare))
        return 0;
    /* Other programs can leave two members on one core, where no spin ever succeeds. */
    return engine->callers.vain_spins < VAIN_SPINS ? spin : rt_sooner(spin, brief_spin_time);
}

/*
 * Unless another CPU is quite idle, the kernel wakes a thread on its waker's, and two members then
 * take turns on one core for good. This moves ours away. Its mask stays as it was.
 */
static void leave_peers_core(rt_engine *engine)
{
    double now = rt_now();
    rt_source *source = RT_FIRST(&engine->poller.active, rt_source, active);
    if (!engine->mover.cores.rivals || now < engine->callers.next_move || !source ||
        !source->ops->peer_cpu)
        return;
    int cpu = sched_getcpu();
    cpu_set_t mask;
    if (cpu < 0 || source->ops->peer_cpu(source) != cpu || sched_getaffinity(0, sizeof mask, &mask))
        return;
    engine->callers.next_move = now + move_interval;
    cpu_set_t others = mask;
    CPU_CLR(cpu, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof mask, &mask);
}

static void note_vain_spin(rt_engine *engine)
{
    if (engine->callers.vain_spins == VAIN_SPINS - 1)
        leave_peers_core(engine);
    if (++engine->callers.vain_spins == VAIN_SPINS + BRIEF_SPINS)
        engine->callers.vain_spins = VAIN_SPINS - 1;
}

/*
 * Where waking takes longer than a spin, as on a busy virtual machine, each side would be asleep
 * again before the other answered, for ever. So a peer's waking does not count against the spin.
 */
static bool awaits_waking(rt_engine *engine, double now, double deadline)
{
    /* A heartbeat calls the peer too, as often as the peer has asked. */
    if (engine->callers.vain_spins >= VAIN_SPINS || now - engine->last_tick < longest_waking ||
        deadline - now < longest_waking)
        return false;
    RT_EACH (node, &engine->poller.active) {
        rt_source *source = RT_OWNER(node, rt_source, active);
        if (source->ops->peer_is_waking &&
            source->ops->peer_is_waking(source, now - longest_waking))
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
    if (engine->poller.active_count != 1)
        return;
    rt_source *only = RT_OWNER(engine->poller.active.next, rt_source, active);
    for (int count = 0;
         only->ops->may_have_event && count < PEEKS && !only->ops->may_have_event(only); count++)
        rt_relax();
}

static bool poll_until(rt_engine *engine, bool (*done)(void *), void *context, double now,
                       double deadline)
{
    engine->cork.burst = 0;
    double began = now;
    double last_active = now - engine->callers.idle_time;
    engine->callers.idle_time = 0;
    double last_yield = now;
    bool spun = false;
    for (;;) {
        bool active = rt_progress(engine, now);
        if (active && spun)
            engine->callers.vain_spins = 0;
        bool over = done(context);
        if (!over || !rt_engine_has_task(engine))
            note_progress(engine);
        if (over)
            return true;
        active |= rt_run_task(engine, NULL);
        if (done(context))
            return true;
        if ((now = rt_now()) >= deadline) {
            /* A long wait comes in slices, for the sake of signals, and spins only once. */
            engine->callers.idle_time = active ? 0 : now - last_active;
            return false;
        }
        if (now - began > short_call)
            rt_expect_delay();
        bool waking = spun && !active && !isinf(engine->mover.options.spin) &&
                      awaits_waking(engine, now, deadline);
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
            sleep_on_sources(engine, now, deadline);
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
    while (!over && engine->callers.polling && now < deadline) {
        rt_sleep_in(engine, &engine->callers.waiters, only, deadline);
        now = rt_now();
        over = done(context);
    }
    if (!over && !engine->callers.polling) {
        engine->callers.polling = true;
        engine->callers.awaited = only;
        over = poll_until(engine, done, context, now, deadline);
        engine->callers.awaited = NULL;
        engine->callers.polling = false;
    }
    /* If this thread was asked to take over and need not, the next one must. */
    if (!engine->callers.polling)
        rt_wake_first(&engine->callers.waiters);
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
            return rt_wait_across_engines(watch_done, &watch, timeout);
    }
    /* Another engine's transfer may have ended since the first look. */
    if (watch_done(&watch))
        return true;
    watch.changes = until == RT_UNTIL_ANY ? &engine->completions : &engine->failures;
    rt_lock(engine);
    if (first->payload.op.peer != RT_ANY_PEER && timeout > 0)
        rt_peer_activate(rt_peer_at(engine, first->payload.op.peer));
    bool over = rt_wait_until(engine, watch_done, &watch, count == 1 ? first : NULL, timeout);
    rt_unlock(engine);
    return over;
}
