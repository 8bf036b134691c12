/* Opens and closes an engine, and joins its layers. */
#include <errno.h>
#include <math.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "memory/copy_threads.h"
#include "worker/ending.h"
#include "worker/job.h"
#include "worker/progress.h"
#include "worker/report.h"
#include "worker/threads.h"

static void changed(rt_mover *mover)
{
    rt_wake_callers(rt_engine_of(mover), NULL);
}

static void pushable(rt_mover *mover, rt_link *link)
{
    rt_peer_touch(rt_engine_of(mover), RT_OWNER(link, rt_peer, link));
}

static void fail(rt_mover *mover, rt_link *link, const char *reason)
{
    rt_peer_fail(rt_engine_of(mover), RT_OWNER(link, rt_peer, link), "%s", reason);
}

static void warn(rt_mover *mover, int peer, const char *text)
{
    rt_notify(rt_engine_of(mover), RT_NOTICE_WARNING, peer, text);
}

static const rt_mover_ops ops = {rt_transfer_ended,  changed, pushable, fail, warn,
                                 rt_gpu_thread_serve};

/* ---- Opening ---- */

static bool init_fields(rt_engine *engine, const rt_options *options)
{
    pthread_mutex_init(&engine->lock, NULL);
    rt_list *lists[] = {
        &engine->of_process, &engine->dirty,   &engine->unfinished,      &engine->failing,
        &engine->pending,    &engine->notices, &engine->callers.waiters, &engine->callers.listeners,
        &engine->cork.sends, &engine->jobs,    &engine->due_jobs,        &engine->job_tasks};
    for (size_t index = 0; index < sizeof lists / sizeof *lists; index++)
        rt_list_init(lists[index]);
    engine->next_tick = engine->next_beat = engine->next_stall_check = INFINITY;
    rt_mover *mover = &engine->mover;
    mover->ops = &ops;
    mover->protocol_ops = (rt_protocol_ops){.emit = rt_outbox_emit, .discarded = rt_note_discarded};
    mover->options = *options;
    rt_cores_init(&mover->cores);
    return rt_mover_init(mover);
}

/* Returns 0 or an errno. */
static int start(rt_engine *engine)
{
    engine->background.eventfd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    engine->notice_eventfd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    engine->cork.timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (!rt_poller_open(&engine->poller) || engine->cork.timer < 0 ||
        engine->background.eventfd < 0 || engine->notice_eventfd < 0)
        return errno;
    while (engine->peer_count < engine->mover.options.size) {
        if (rt_peer_add(engine) < 0)
            return ENOMEM;
    }
    return rt_background_start(engine);
}

rt_engine *rt_engine_open(const rt_options *options, rt_error *error)
{
    if (options->rank < 0 || options->rank >= options->size || !(options->peer_timeout > 0) ||
        !(options->spin >= 0)) {
        rt_fail(error, RT_INVALID, "the rank, size, peer_timeout or spin is out of range");
        return NULL;
    }
    rt_engine *engine = calloc(1, sizeof *engine);
    if (!engine || !init_fields(engine, options)) {
        free(engine);
        rt_fail(error, RT_NO_MEMORY, "no memory for an endpoint");
        return NULL;
    }
    int code = start(engine);
    if (code) {
        rt_fail_errno(error, RT_UNAVAILABLE, code, "an endpoint cannot be started");
        rt_poller_close(&engine->poller);
        rt_close_descriptors(engine);
        rt_engine_free(engine);
        return NULL;
    }
    rt_fork_watch(engine);
    return engine;
}

rt_status rt_engine_inherit(rt_engine *engine, rt_engine *predecessor)
{
    if (predecessor->inert || predecessor->mover.options.size != engine->mover.options.size)
        return RT_INVALID;
    /* The older lock first, as before a fork. */
    rt_lock(predecessor);
    rt_lock(engine);
    bool moved = rt_protocol_inherit(&engine->mover.protocol, &predecessor->mover.protocol);
    rt_unlock(engine);
    rt_unlock(predecessor);
    return moved ? RT_OK : RT_NO_MEMORY;
}

/* ---- Closing ---- */

static bool has_no_background_job(void *context)
{
    rt_engine *engine = context;
    RT_EACH (node, &engine->jobs) {
        if (RT_OWNER(node, rt_job, of_engine)->in_background)
            return false;
    }
    return true;
}

static bool await(rt_engine *engine, bool (*condition)(void *), double timeout)
{
    if (engine->inert)
        return true;
    rt_lock(engine);
    bool met = condition(engine) || rt_wait_until(engine, condition, engine, NULL, timeout);
    rt_unlock(engine);
    return met;
}

bool rt_engine_await_jobs(rt_engine *engine, double timeout)
{
    return await(engine, has_no_background_job, timeout);
}

void rt_engine_leave(rt_engine *engine)
{
    if (engine->inert)
        return;
    rt_lock(engine);
    rt_protocol_close(&engine->mover.protocol);
    RT_EACH (node, &engine->jobs)
        rt_job_kick(engine, RT_OWNER(node, rt_job, of_engine));
    rt_flush_and_unlock(engine);
}

static bool is_drained(void *context)
{
    const rt_engine *engine = context;
    return engine->link_count == 0 && !rt_engine_is_busy(engine);
}

bool rt_engine_drain(rt_engine *engine, double timeout)
{
    return await(engine, is_drained, timeout);
}

static void cut_links(rt_engine *engine)
{
    static const char reason[] = "this endpoint closed";
    for (int index = 0; index < engine->peer_count; index++) {
        if (rt_peer_at(engine, index)->link.lane)
            rt_peer_drop(engine, rt_peer_at(engine, index), RT_CLOSED, reason);
        else
            rt_protocol_lose(&engine->mover.protocol, index, RT_CLOSED, reason);
    }
    rt_flush(engine);
}

void rt_engine_close(rt_engine *engine)
{
    rt_engine_leave(engine);
    if (engine->inert)
        return;
    rt_lock(engine);
    bool first = !engine->mover.closed;
    engine->mover.closed = true;
    cut_links(engine);
    /* Other threads may be in the middle of a task, or asleep on our descriptors. */
    while (engine->mover.pipeline_count || rt_engine_is_busy(engine) || engine->callers.polling) {
        if (rt_run_task(engine, NULL))
            continue;
        rt_wake_callers(engine, NULL);
        rt_unlock(engine);
        usleep(100);
        rt_lock(engine);
    }
    rt_wake_callers(engine, NULL);
    rt_wake(&engine->callers.listeners, NULL);
    rt_unlock(engine);
    if (!first)
        return;
    rt_gpu_thread_stop(engine);
    rt_background_stop(engine);
    rt_lock(engine);
    rt_poller_close(&engine->poller);
    rt_close_descriptors(engine);
    rt_unlock(engine);
    /* Only a background thread trims the pool by age, and this may have been the last. */
    rt_pool_trim(0);
    rt_copy_threads_stop();
}

void rt_engine_free(rt_engine *engine)
{
    if (engine->inert)
        return;
    /* No sooner: a closed engine still has a lock that a child must not find taken. */
    rt_fork_unwatch(engine);
    rt_notice ignored;
    while (rt_engine_next_notice(engine, &ignored)) {
    }
    rt_records_free(engine->trace.first);
    for (int index = 0; index < engine->peer_count; index++)
        free(rt_peer_at(engine, index));
    rt_mover_free(&engine->mover);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}
