/* Polls the sources that are in use, and leaves the others to epoll. */
#include "transport/lane.h"

#include <math.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"

enum {
    /* With more active than this, a source that finds nothing for a while is armed early. */
    FEW_SOURCES = 4,
    IDLE_POLLS = 64,
};

/* Only epoll tells of armed sources. For active ones it just tells that the peer has gone. */
static const double epoll_interval = 20e-6;
static const double epoll_interval_all_active = 1e-3;

/* Timers that are due this close together run together. */
static const double timer_grain = 0.01;

static bool control(rt_poller *poller, int operation, int descriptor, uint32_t events)
{
    struct epoll_event event = {events, {.fd = descriptor}};
    return epoll_ctl(poller->epoll, operation, descriptor, &event) == 0;
}

static rt_source *source_of(const rt_poller *poller, int descriptor)
{
    return (size_t)descriptor < poller->descriptor_count ? poller->by_descriptor[descriptor] : NULL;
}

bool rt_poller_open(rt_poller *poller)
{
    *poller = (rt_poller){.eventfd = -1, .due = INFINITY};
    rt_list_init(&poller->timed);
    rt_list_init(&poller->lanes);
    rt_list_init(&poller->interfaces);
    rt_list_init(&poller->active);
    return (poller->epoll = epoll_create1(EPOLL_CLOEXEC)) >= 0 &&
           (poller->eventfd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0 &&
           control(poller, EPOLL_CTL_ADD, poller->eventfd, EPOLLIN);
}

void rt_poller_close(rt_poller *poller)
{
    rt_close(&poller->epoll);
    rt_close(&poller->eventfd);
    free(poller->by_descriptor);
    poller->by_descriptor = NULL;
    poller->descriptor_count = 0;
}

void rt_poller_disown(rt_poller *poller)
{
    RT_EACH (node, &poller->lanes) {
        rt_lane *lane = RT_OWNER(node, rt_lane, of_poller);
        if (lane->transport->disown)
            lane->transport->disown(lane);
        if (!source_of(poller, lane->socket))
            rt_close(&lane->socket);
        lane->socket = -1;
    }
    for (int descriptor = 0; (size_t)descriptor < poller->descriptor_count; descriptor++) {
        if (source_of(poller, descriptor))
            close(descriptor);
    }
    rt_poller_close(poller);
}

/* ---- Sources ---- */

static void deactivate(rt_source *source)
{
    source->poller->active_count -= !rt_list_empty(&source->active);
    rt_list_remove(&source->active);
}

void rt_source_add(rt_poller *poller, rt_source *source, const rt_source_ops *ops)
{
    *source = (rt_source){.ops = ops, .poller = poller, .added = true};
    rt_list_init(&source->active);
    rt_list_init(&source->timed);
    poller->source_count++;
    rt_source_activate(source);
}

void rt_source_remove(rt_source *source)
{
    if (!source->added)
        return;
    deactivate(source);
    rt_list_remove(&source->timed);
    source->poller->source_count--;
    source->added = false;
}

bool rt_source_watch(rt_source *source, int descriptor, uint32_t events)
{
    rt_poller *poller = source->poller;
    size_t old = poller->descriptor_count, count = 2 * (size_t)descriptor + 2;
    if (descriptor < 0 || poller->epoll < 0)
        return false;
    if ((size_t)descriptor >= old) {
        rt_source **table = realloc(poller->by_descriptor, count * sizeof *table);
        if (!table)
            return false;
        memset(table + old, 0, (count - old) * sizeof *table);
        poller->by_descriptor = table;
        poller->descriptor_count = count;
    }
    int operation = source_of(poller, descriptor) ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (!control(poller, operation, descriptor, events))
        return false;
    poller->by_descriptor[descriptor] = source;
    return true;
}

void rt_source_unwatch(rt_source *source, int descriptor)
{
    if (source_of(source->poller, descriptor) != source)
        return;
    control(source->poller, EPOLL_CTL_DEL, descriptor, 0);
    source->poller->by_descriptor[descriptor] = NULL;
}

/* ---- Timers ---- */

void rt_source_wake_at(rt_source *source, double due)
{
    rt_poller *poller = source->poller;
    due = ceil(due / timer_grain) * timer_grain;
    if (!source->added || (!rt_list_empty(&source->timed) && source->due <= due))
        return;
    source->due = due;
    rt_list_move(&poller->timed, &source->timed);
    /* Whoever sleeps must learn of the nearer deadline. */
    if (due < poller->due)
        rt_source_activate(source);
    poller->due = rt_sooner(poller->due, due);
}

static void run_timers(rt_poller *poller, double now)
{
    rt_list expired;
    rt_list_init(&expired);
    poller->due = INFINITY;
    RT_EACH (node, &poller->timed) {
        double due = RT_OWNER(node, rt_source, timed)->due;
        if (due <= now)
            rt_list_move(&expired, node);
        else
            poller->due = rt_sooner(poller->due, due);
    }
    for (rt_source *source; (source = RT_FIRST(&expired, rt_source, timed));) {
        rt_list_remove(&source->timed);
        source->ops->expire(source, now);
    }
}

/* ---- Polling and sleeping ---- */

static void arm(rt_source *source)
{
    if (source->idle_polls && source->ops->arm(source))
        deactivate(source);
}

void rt_source_end_turn(rt_source *source, bool idle)
{
    source->idle_polls = idle ? (unsigned)rt_min(source->idle_polls + 1, IDLE_POLLS) : 0;
    if (source->idle_polls == IDLE_POLLS && source->poller->active_count > FEW_SOURCES &&
        source->added)
        arm(source);
}

bool rt_poller_arm(rt_poller *poller)
{
    RT_EACH (node, &poller->active)
        arm(RT_OWNER(node, rt_source, active));
    return poller->active_count == 0;
}

int rt_poller_wait(const rt_poller *poller, struct epoll_event *ready, int milliseconds)
{
    int count = epoll_wait(poller->epoll, ready, RT_EPOLL_BATCH, milliseconds);
    return count < 0 ? 0 : count;
}

/* A descriptor may have passed to another source meanwhile, which only costs an empty poll. */
static void activate_ready(rt_poller *poller, const struct epoll_event *ready, int count)
{
    for (int index = 0; index < count; index++) {
        rt_source *source = source_of(poller, ready[index].data.fd);
        if (!source)
            continue;
        source->ops->ready(source, ready[index].data.fd);
        rt_source_activate(source);
    }
}

void rt_poller_dispatch(rt_poller *poller, const struct epoll_event *ready, int count)
{
    poller->last_epoll = rt_now();
    activate_ready(poller, ready, count);
}

void rt_poller_look(rt_poller *poller, double now)
{
    if (now >= poller->due)
        run_timers(poller, now);
    bool all_active = poller->active_count == poller->source_count;
    if (now - poller->last_epoll < (all_active ? epoll_interval_all_active : epoll_interval))
        return;
    struct epoll_event ready[RT_EPOLL_BATCH];
    activate_ready(poller, ready, rt_poller_wait(poller, ready, 0));
    poller->last_epoll = now;
}
