/*
 * A source is a queue of events: a shm or tcp lane, or a verbs interface. The poller keeps those
 * that are in use active, to be polled directly. The others are armed, and left to epoll.
 */
#ifndef RT_TRANSPORT_POLLER_H
#define RT_TRANSPORT_POLLER_H

#include <sys/epoll.h>

#include "transport/transport.h"

enum {
    RT_EPOLL_BATCH = 64
};

typedef struct rt_source_ops {
    rt_event_kind (*poll)(rt_source *, rt_event *);
    /* After an idle poll: makes a descriptor ready at the next event. False if one has come. */
    bool (*arm)(rt_source *);
    /* Tells that one of its descriptors is ready. That may be out of date. */
    void (*ready)(rt_source *, int descriptor);
    /* For one that calls rt_source_wake_at. */
    void (*expire)(rt_source *, double now);
    /* Activates the other sources by which its lane's events come. NULL if there are none. */
    void (*expect)(rt_source *);

    /* Hints for a thread that spins. Each is NULL where it cannot be had. */
    /* Far cheaper than a poll. */
    bool (*may_have_event)(rt_source *);
    /* Whether a peer was woken after `since`, and has yet to run. */
    bool (*peer_is_waking)(rt_source *, double since);
    /* On which a peer on this host last ran, or -1. */
    int (*peer_cpu)(rt_source *);
} rt_source_ops;

struct rt_source {
    const rt_source_ops *ops;
    rt_poller *poller;
    rt_list active;
    rt_list timed;
    double due;
    unsigned idle_polls; /* in a row that gave nothing but RT_EVENT_ROOM */
    bool added;          /* and not removed; otherwise activating or removing it does nothing */
};

/* What the lanes of one transport on one device share. It lasts as long as it has a lane. */
typedef struct rt_interface {
    rt_source source;
    rt_list of_poller;
    const rt_transport *transport;
} rt_interface;

struct rt_poller {
    int epoll;
    int eventfd; /* ends rt_poller_wait */
    rt_list lanes;
    rt_list interfaces;
    rt_list active;
    int active_count;
    int source_count;
    rt_source **by_descriptor;
    size_t descriptor_count;
    double last_epoll;
    rt_list timed;
    double due; /* no timer is sooner, so nobody may sleep beyond it */
};

/* ---- For the worker ---- */

/* False, with errno set, on failure. It must be closed either way. */
bool rt_poller_open(rt_poller *poller);
/* Lanes that were never started may be fenced and freed later. It may be called twice. */
void rt_poller_close(rt_poller *poller);
/* In a forked child: closes every descriptor of the poller and its lanes, and touches no device. */
void rt_poller_disown(rt_poller *poller);

/* Runs timers, and activates the armed sources that have events, now and then asking the kernel. */
void rt_poller_look(rt_poller *poller, double now);
/* Ends a source's turn. One that stays idle among many is armed. */
void rt_source_end_turn(rt_source *source, bool idle);
/* Arms every source. False if one is not idle. */
bool rt_poller_arm(rt_poller *poller);
/* Without the lock: sleeps until a descriptor is ready. Returns how many are. */
int rt_poller_wait(const rt_poller *poller, struct epoll_event *ready, int milliseconds);
void rt_poller_dispatch(rt_poller *poller, const struct epoll_event *ready, int count);

/* ---- For transports too ---- */

static inline void rt_source_activate(rt_source *source)
{
    if (!rt_list_empty(&source->active) || !source->added)
        return;
    rt_list_append(&source->poller->active, &source->active);
    source->poller->active_count++;
    source->idle_polls = 0;
}

/* The next active source, in turn. Polling one may remove any number of others. */
static inline rt_source *rt_poller_next(rt_poller *poller)
{
    rt_source *source = RT_FIRST(&poller->active, rt_source, active);
    if (poller->active_count > 1)
        rt_list_move(&poller->active, &source->active);
    return source;
}

/* Has `expire` called once at that time, unless it is to be called sooner. */
void rt_source_wake_at(rt_source *source, double due);
/* It starts active. */
void rt_source_add(rt_poller *poller, rt_source *source, const rt_source_ops *ops);
/* Its descriptors must be unwatched first. */
void rt_source_remove(rt_source *source);
/* Adds a descriptor, or changes its epoll events. False without memory. */
bool rt_source_watch(rt_source *source, int descriptor, uint32_t events);
void rt_source_unwatch(rt_source *source, int descriptor);

#endif
