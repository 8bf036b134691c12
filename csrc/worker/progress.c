/* Polls the links that are in use, and leaves the others to epoll. */
#include <sys/epoll.h>

#include "worker/engine.h"

enum {
    EPOLL_BATCH = 64,
    /* With more awake than this, a link that finds nothing for a while is armed early. */
    FEW_LINKS = 4,
    IDLE_POLLS = 64,
};

/* Only epoll tells of armed links. For awake ones it just tells that the peer has gone. */
static const double epoll_interval = 20e-6;
static const double epoll_interval_all_awake = 1e-3;

void rt_peer_wake(rt_engine *engine, rt_peer *peer)
{
    if (!peer->link || !rt_list_empty(&peer->awake))
        return;
    rt_list_append(&engine->awake, &peer->awake);
    engine->awake_count++;
    peer->idle_polls = 0;
}

void rt_peer_rest(rt_engine *engine, rt_peer *peer)
{
    engine->awake_count -= !rt_list_empty(&peer->awake);
    rt_list_remove(&peer->awake);
}

/* ---- Descriptors ---- */

static bool control(rt_engine *engine, int operation, rt_peer *peer, int which, uint32_t events)
{
    int descriptor = peer->link->descriptors[which];
    struct epoll_event event = {events, {.u64 = (uint64_t)peer->index << 1 | (unsigned)which}};
    return descriptor < 0 || epoll_ctl(engine->epoll, operation, descriptor, &event) == 0;
}

bool rt_peer_watch(rt_engine *engine, rt_peer *peer)
{
    return control(engine, EPOLL_CTL_ADD, peer, 0, EPOLLIN) &&
           control(engine, EPOLL_CTL_ADD, peer, 1, EPOLLIN);
}

void rt_peer_unwatch(rt_engine *engine, rt_peer *peer)
{
    control(engine, EPOLL_CTL_DEL, peer, 0, 0);
    control(engine, EPOLL_CTL_DEL, peer, 1, 0);
}

/* An event may be for a link that has since been replaced, which only costs an empty poll. */
static void dispatch(rt_engine *engine, const struct epoll_event *events, int count)
{
    for (int index = 0; index < count; index++) {
        if (events[index].data.u64 == RT_POLLER_EVENTFD)
            continue;
        rt_peer *peer = &engine->peers[events[index].data.u64 >> 1];
        if (peer->link && peer->link->table->wake)
            peer->link->table->wake(peer->link, events[index].data.u64 & 1);
        rt_peer_wake(engine, peer);
    }
}

static void look_at_descriptors(rt_engine *engine, double now)
{
    bool all_awake = engine->awake_count == engine->link_count;
    if (now - engine->last_epoll < (all_awake ? epoll_interval_all_awake : epoll_interval))
        return;
    struct epoll_event events[EPOLL_BATCH];
    dispatch(engine, events, epoll_wait(engine->epoll, events, EPOLL_BATCH, 0));
    engine->last_epoll = now;
}

/* ---- Progress ---- */

static bool arm_peer(rt_engine *engine, rt_peer *peer)
{
    rt_link *link = peer->link;
    if (!peer->idle_polls || peer->failing ||
        (link->table->arm && !link->table->arm(link, peer->blocked)))
        return false;
    if (link->room_by_poll && peer->polled_for_room != peer->blocked) {
        peer->polled_for_room = peer->blocked;
        control(engine, EPOLL_CTL_MOD, peer, 0, EPOLLIN | (peer->blocked ? EPOLLOUT : 0));
    }
    rt_peer_rest(engine, peer);
    return true;
}

static bool serve(rt_engine *engine, rt_peer *peer, double now)
{
    bool active = rt_inbox_poll(engine, peer, now);
    if (!peer->link)
        return true;
    active |= rt_outbox_pump(engine, peer);
    peer->idle_polls = active ? 0 : (unsigned)rt_min(peer->idle_polls + 1, IDLE_POLLS);
    if (peer->idle_polls == IDLE_POLLS && engine->awake_count > FEW_LINKS)
        arm_peer(engine, peer);
    return active;
}

bool rt_progress(rt_engine *engine, double now)
{
    if (engine->closed)
        return false;
    bool active = false;
    look_at_descriptors(engine, now);
    RT_EACH (node, &engine->awake)
        active |= serve(engine, RT_OWNER(node, rt_peer, awake), now);
    if (now >= engine->next_tick) {
        rt_tick(engine, now);
        active = true;
    }
    rt_flush(engine);
    return active;
}

bool rt_arm(rt_engine *engine)
{
    RT_EACH (node, &engine->awake)
        arm_peer(engine, RT_OWNER(node, rt_peer, awake));
    return engine->awake_count == 0 && !rt_job_ready(engine);
}

int rt_milliseconds(double seconds)
{
    return seconds > 0 ? (int)(rt_sooner(seconds, 3600) * 1000) + 1 : 0;
}

void rt_sleep(rt_engine *engine, double now, double deadline)
{
    struct epoll_event events[EPOLL_BATCH];
    int timeout = rt_milliseconds(rt_sooner(deadline, engine->next_tick) - now);
    rt_expect_delay();
    engine->poller_asleep = true;
    /* Wake the background thread afterwards: its deadline may have changed. */
    if (engine->background_state == RT_BACKGROUND_WATCHING)
        engine->background_state = RT_BACKGROUND_BLIND;
    rt_unlock(engine);
    int count = epoll_wait(engine->epoll, events, EPOLL_BATCH, timeout);
    rt_lock(engine);
    engine->poller_asleep = false;
    if (engine->poller_woken)
        rt_eventfd_drain(engine->poller_eventfd);
    engine->poller_woken = false;
    engine->last_epoll = rt_now();
    dispatch(engine, events, count);
}
