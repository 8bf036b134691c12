/* The worker's state. One lock guards all of it. docs/architecture.md says which thread does what.
 */
#ifndef RT_WORKER_ENGINE_H
#define RT_WORKER_ENGINE_H

#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "payload/payload.h"
#include "rdma_transport_totals.h"
#include "transport/poller.h"

typedef struct rt_job rt_job;

/* A transfer's place in a completion queue. */
typedef struct rt_cq_entry {
    rt_cq *cq;    /* NULL if it is in none, and then the rest means nothing */
    rt_list node; /* in the queue's pending entries, and then in its ended ones */
    void *context;
} rt_cq_entry;

struct rt_transfer {
    rt_payload payload;
    rt_engine *engine;
    _Atomic rt_status status; /* RT_PENDING until the memory is the user's again */
    rt_list queue;            /* the engine's pending ones */
    rt_list corked;
    rt_job *job;           /* that has posted it, or NULL */
    struct rt_peer *guest; /* whose index it keeps from being used again, once it has ended */
    rt_job *proxy_of;      /* until it ends, if it moves nothing itself */
    void *outcome;         /* of that job; one allocation */
    double started;
    bool is_proxy;
    bool unlisted; /* a job's own business, which stats leave out */
    bool overdue;  /* its caller's time is up */
    bool awaited_match;
    bool released;
    bool had_cq;            /* so it is not freed without the lock */
    rt_cq_entry entries[2]; /* by whether the queue is passive */
    char text[];
};

/* Tensors that are lost by the thousand are counted, and reported together. */
typedef struct rt_losses {
    size_t count;
    char first[400];
} rt_losses;

typedef struct rt_byte_counts {
    uint64_t sent;
    uint64_t received;
} rt_byte_counts;

typedef struct rt_peer {
    rt_link link;
    bool wanted;
    bool same_host;
    bool said_last;
    bool spoke; /* since the last heartbeat was due */
    rt_list dirty;
    rt_list outbox;
    size_t answer_bytes; /* in the outbox */
    rt_buffer partial;
    uint64_t partial_length;

    rt_list failing; /* to be dropped once what has arrived is read */
    unsigned failing_turns;
    rt_error failure;

    double beat_interval;
    double last_heard;
    double cancel_pending_since;
    double pinged_at; /* these three while a cancelled payload is stuck */
    double probed_at;
    double unanswered;

    rt_byte_counts counted; /* of the link's stats, in the totals */
    rt_losses undelivered;
    rt_losses discarded;
    atomic_size_t ended_transfers; /* with a guest, and not yet freed, which needs no lock */
} rt_peer;

typedef enum rt_background_state {
    RT_BACKGROUND_BUSY,     /* working, or about to look again by itself */
    RT_BACKGROUND_WATCHING, /* asleep on the armed sources */
    RT_BACKGROUND_BLIND,    /* asleep, because a caller sleeps on the sources */
} rt_background_state;

typedef struct rt_background {
    pthread_t thread;
    rt_background_state state;
    int eventfd;
    atomic_uint progress_count; /* of callers; it stands back while this changes */
    atomic_uint posts;
    atomic_bool urgent; /* it is to take over without standing back first */
    atomic_bool stopping;
} rt_background;

/* Of the callers that wait, one polls, and the rest sleep. */
typedef struct rt_callers {
    bool polling;
    const rt_transfer *awaited; /* by the one that polls, if it wants nothing else */
    unsigned vain_spins;        /* in a row, which ended in sleep */
    double idle_time;           /* at the end of the last wait, if that timed out */
    double next_move;           /* before which no caller changes its CPU */
    bool poller_asleep;
    bool poller_woken;
    rt_list waiters;
    rt_list listeners; /* on passive completion queues */
} rt_callers;

typedef struct rt_cork {
    double last_call;
    uint64_t burst; /* calls in a row that came quickly */
    atomic_bool closed;
    unsigned calls; /* these three since the last flush */
    uint64_t bytes;
    rt_list sends; /* held, so that none ends before the lane has its message */
    int timer;
    double due;
} rt_cork;

typedef struct rt_trace {
    bool on;
    rt_record *first;
    rt_record *last;
    size_t size;
    uint64_t dropped;
} rt_trace;

struct rt_engine {
    pthread_mutex_t lock;
    atomic_int contenders;
    rt_list of_process;
    bool inert;
    rt_mover mover;
    rt_poller poller;

    atomic_int peer_count; /* may be read without the lock */
    int link_count;
    rt_list dirty;      /* peers with something to send */
    rt_list unfinished; /* and those that had more than one turn's worth */
    rt_list failing;
    const rt_peer *answered; /* whose message is being handled */
    rt_cork cork;
    rt_list pending;
    rt_list jobs;
    rt_list due_jobs;
    rt_list job_tasks;
    rt_job *server; /* begins whenever a tensor comes under this key */
    rt_key served;
    uint64_t completions;
    uint64_t failures;
    rt_totals totals;   /* the counts since they were last collected, and what is pending */
    double recent_time; /* the clock as the lock's holder last read it, or 0 */

    double last_tick;
    double next_tick;
    double next_beat;
    uint64_t aborts_seen;
    double next_stall_check; /* while aborted transfers have not ended */

    rt_callers callers;
    rt_background background;
    struct rt_gpu_thread *gpu_thread;

    rt_list notices;
    int notice_eventfd;
    rt_trace trace;
    char scratch[RT_MAX_EAGER];
    char incoming[RT_MAX_FRAME];
};

static inline rt_engine *rt_engine_of(rt_mover *mover)
{
    return RT_OWNER(mover, rt_engine, mover);
}

static inline rt_peer *rt_peer_at(const rt_engine *engine, int index)
{
    return RT_OWNER(engine->mover.links[index], rt_peer, link);
}

static inline rt_member *rt_member_of(const rt_engine *engine, const rt_peer *peer)
{
    return rt_member_at(&engine->mover.protocol, peer->link.peer);
}

/* Has the peer served at the next flush. */
static inline void rt_peer_touch(rt_engine *engine, rt_peer *peer)
{
    rt_list_move(&engine->dirty, &peer->dirty);
}

/* Has its lane polled directly, since an event is expected. */
static inline void rt_peer_activate(rt_peer *peer)
{
    rt_source *source = peer->link.lane ? peer->link.lane->source : NULL;
    if (!source || !source->added)
        return;
    rt_source_activate(source);
    if (source->ops->expect)
        source->ops->expect(source);
}

/* Until when a thread with nothing to do may sleep. */
static inline double rt_next_timer(const rt_engine *engine)
{
    return rt_sooner(engine->next_tick, engine->poller.due);
}

static inline bool rt_engine_has_task(const rt_engine *engine)
{
    return !rt_list_empty(&engine->mover.tasks[RT_HOST_TASKS]) ||
           !rt_list_empty(&engine->job_tasks);
}

/* Whether a transfer or a job has yet to end. */
static inline bool rt_engine_is_busy(const rt_engine *engine)
{
    return !rt_list_empty(&engine->pending) || !rt_list_empty(&engine->jobs);
}

/* Whether some thread must go on, even if no descriptor becomes ready. */
static inline bool rt_engine_has_work(const rt_engine *engine)
{
    return engine->poller.active_count || !rt_list_empty(&engine->unfinished) ||
           rt_engine_has_task(engine);
}

#endif
