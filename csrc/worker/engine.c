/* Opens and closes an engine, and attaches links to it. */
#include "worker/engine.h"

#include <errno.h>
#include <math.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "memory/copy_threads.h"

static rt_buffer *allocate(rt_protocol *protocol, uint64_t size)
{
    (void)protocol;
    rt_region *region = rt_pool_allocate(size);
    return region ? &region->buffer : NULL;
}

static void release(rt_protocol *protocol, rt_buffer *buffer)
{
    (void)protocol;
    rt_region_release(rt_region_of(buffer));
}

static const rt_protocol_ops ops = {
    .emit = rt_ops_emit,
    .ended = rt_ops_ended,
    .discarded = rt_ops_discarded,
    .allocate = allocate,
    .release = release,
    .expose = rt_ops_expose,
    .pull = rt_ops_pull,
    .route = rt_ops_route,
    .push = rt_ops_push,
    .retract = rt_ops_retract,
};

/* ---- Opening ---- */

static void init_fields(rt_engine *engine)
{
    pthread_mutex_init(&engine->lock, NULL);
    rt_list *lists[] = {&engine->of_process, &engine->awake,     &engine->dirty,   &engine->jobs,
                        &engine->pending,    &engine->waiters,   &engine->notices, &engine->ended,
                        &engine->listeners,  &engine->cork.sends};
    for (size_t index = 0; index < sizeof lists / sizeof *lists; index++)
        rt_list_init(lists[index]);
    for (int index = 0; index < engine->options.size; index++) {
        rt_peer *peer = &engine->peers[index];
        peer->index = index;
        rt_list_init(&peer->awake);
        rt_list_init(&peer->dirty);
        rt_list_init(&peer->outbox);
        rt_list_init(&peer->moves);
    }
    rt_cores_init(&engine->cores);
    engine->next_tick = engine->next_beat = INFINITY;
}

static bool open_descriptors(rt_engine *engine)
{
    struct epoll_event wakeup = {EPOLLIN, {.u64 = RT_POLLER_EVENTFD}};
    engine->epoll = epoll_create1(EPOLL_CLOEXEC);
    engine->poller_eventfd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    engine->background_eventfd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    engine->notice_eventfd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    engine->cork.timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    return engine->cork.timer >= 0 && engine->background_eventfd >= 0 &&
           engine->notice_eventfd >= 0 && engine->poller_eventfd >= 0 &&
           epoll_ctl(engine->epoll, EPOLL_CTL_ADD, engine->poller_eventfd, &wakeup) == 0;
}

void rt_close_descriptors(rt_engine *engine)
{
    int *descriptors[] = {&engine->epoll, &engine->poller_eventfd, &engine->background_eventfd,
                          &engine->notice_eventfd, &engine->cork.timer};
    for (size_t index = 0; index < sizeof descriptors / sizeof *descriptors; index++) {
        if (*descriptors[index] >= 0)
            close(*descriptors[index]);
        *descriptors[index] = -1;
    }
}

rt_engine *rt_engine_open(const rt_options *options, rt_error *error)
{
    if (options->rank < 0 || options->rank >= options->size || !(options->peer_timeout > 0) ||
        !(options->spin >= 0)) {
        rt_fail(error, RT_INVALID, "the rank, size, peer_timeout or spin is out of range");
        return NULL;
    }
    rt_engine *engine = calloc(1, sizeof *engine);
    rt_peer *peers = calloc((size_t)options->size, sizeof *peers);
    if (!engine || !peers ||
        !rt_protocol_init(&engine->protocol, &ops, options->size, options->rank)) {
        free(engine);
        free(peers);
        rt_fail(error, RT_NO_MEMORY, "no memory for an endpoint");
        return NULL;
    }
    engine->options = *options;
    engine->peers = peers;
    init_fields(engine);
    int code = open_descriptors(engine) ? rt_background_start(engine) : errno;
    if (code) {
        rt_fail_errno(error, RT_UNAVAILABLE, code, "an endpoint cannot be started");
        rt_close_descriptors(engine);
        rt_engine_free(engine);
        return NULL;
    }
    rt_fork_watch(engine);
    return engine;
}

rt_status rt_engine_inherit(rt_engine *engine, rt_engine *predecessor)
{
    if (predecessor->inert || predecessor->options.size != engine->options.size)
        return RT_INVALID;
    /* The older lock first, as before a fork. */
    rt_lock(predecessor);
    rt_lock(engine);
    bool moved = rt_protocol_inherit(&engine->protocol, &predecessor->protocol);
    rt_unlock(engine);
    rt_unlock(predecessor);
    return moved ? RT_OK : RT_NO_MEMORY;
}

/* ---- Links ---- */

static bool has_peer(const rt_engine *engine, int peer)
{
    return !engine->inert && peer >= 0 && peer < engine->options.size;
}

rt_status rt_engine_attach(rt_engine *engine, int peer, rt_link *link, const rt_attachment *terms,
                           rt_error *error)
{
    if (!has_peer(engine, peer) || peer == engine->options.rank || !(terms->peer_timeout > 0)) {
        rt_link_close(link);
        return rt_fail(error, RT_INVALID, "no link can be attached for rank %d", peer);
    }
    rt_lock(engine);
    rt_status status = rt_peer_attach(engine, &engine->peers[peer], link, terms, error);
    rt_unlock(engine);
    return status;
}

void rt_engine_give_up(rt_engine *engine, int peer, rt_status status, const char *reason)
{
    if (!has_peer(engine, peer))
        return;
    rt_lock(engine);
    if (rt_member_at(&engine->protocol, peer)->state == RT_MEMBER_UNLINKED) {
        engine->peers[peer].wanted = false;
        rt_protocol_lose(&engine->protocol, peer, status, reason);
    }
    rt_unlock(engine);
}

void rt_engine_drop(rt_engine *engine, int peer, const char *reason)
{
    if (!has_peer(engine, peer))
        return;
    rt_lock(engine);
    if (engine->peers[peer].link)
        rt_peer_drop(engine, &engine->peers[peer], RT_PEER_LOST, reason);
    rt_unlock(engine);
}

/* ---- Closing ---- */

void rt_engine_leave(rt_engine *engine)
{
    if (engine->inert)
        return;
    rt_lock(engine);
    rt_protocol_close(&engine->protocol);
    rt_unlock(engine);
}

static bool is_drained(void *context)
{
    const rt_engine *engine = context;
    return engine->link_count == 0 && rt_list_empty(&engine->pending);
}

bool rt_engine_drain(rt_engine *engine, double timeout)
{
    if (engine->inert)
        return true;
    rt_lock(engine);
    bool drained = rt_wait_until(engine, is_drained, engine, NULL, timeout);
    rt_unlock(engine);
    return drained;
}

static void cut_links(rt_engine *engine)
{
    static const char reason[] = "this endpoint closed";
    for (int index = 0; index < engine->options.size; index++) {
        if (engine->peers[index].link)
            rt_peer_drop(engine, &engine->peers[index], RT_CLOSED, reason);
        else
            rt_protocol_lose(&engine->protocol, index, RT_CLOSED, reason);
    }
}

void rt_engine_close(rt_engine *engine)
{
    rt_engine_leave(engine);
    if (engine->inert)
        return;
    rt_lock(engine);
    bool first = !engine->closed;
    engine->closed = true;
    cut_links(engine);
    /* Other threads may be in the middle of a slice, or asleep on our descriptors. */
    while (!rt_list_empty(&engine->jobs) || !rt_list_empty(&engine->pending) || engine->polling) {
        if (rt_job_run(engine))
            continue;
        rt_wake_waiters(engine, NULL);
        rt_unlock(engine);
        usleep(100);
        rt_lock(engine);
    }
    rt_wake(&engine->listeners, NULL);
    if (first)
        rt_stager_stop(engine);
    rt_unlock(engine);
    if (!first)
        return;
    rt_background_stop(engine);
    rt_lock(engine);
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
    rt_protocol_free(&engine->protocol);
    pthread_mutex_destroy(&engine->lock);
    free(engine->peers);
    free(engine);
}
