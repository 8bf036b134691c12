/*
 * The engine joins the state machine to links, threads and time. One lock guards all of it, and
 * every function here expects it held unless it says otherwise.
 */
#ifndef RT_WORKER_ENGINE_H
#define RT_WORKER_ENGINE_H

#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "protocol/protocol.h"
#include "transport/link.h"
#include "worker/cores.h"

/* Copied in one go outside the lock, between which links and timers are served. */
enum {
    RT_SLICE = 2 << 20
};

#define RT_POLLER_EVENTFD UINT64_MAX /* its tag in epoll */

typedef struct rt_job rt_job;
typedef struct rt_pipeline rt_pipeline;
typedef struct rt_stager rt_stager;

/* Work too slow for the lock, done a slice at a time by whoever makes progress. */
struct rt_job {
    rt_list queue;
    /* May let go of the lock. True when the job is over. */
    bool (*step)(rt_engine *, rt_job *);
    bool running;
    int peer;
    uint64_t rdesc; /* an id, since the receive descriptor may end while the lock is free */
    uint64_t offset;
    rt_link *link; /* NULL in a transfer's own job */
    rt_region *region;
    rt_transfer *transfer;
};

struct rt_transfer {
    rt_op op;
    rt_engine *engine;
    _Atomic rt_status status; /* RT_PENDING until the memory is the user's again */
    rt_list pending;
    double started;
    int holds; /* threads and jobs that use its memory outside the lock */
    rt_region *region;
    rt_job job;
    rt_pipeline *pipeline; /* with a GPU at either end */

    rt_move move;
    rt_list moving;
    uint64_t buffered;
    bool awaited_match;
    bool must_borrow; /* there was no memory to buffer it */

    bool released;
    bool notified;
    void *context;
    char text[];
};

/* Tensors that are lost by the thousand are counted, and reported together. */
typedef struct rt_losses {
    size_t count;
    char first[400];
} rt_losses;

typedef struct rt_peer {
    int index;
    rt_link *link;
    rt_peer_stats stats;
    bool wanted;
    bool same_host;
    bool failing; /* to be dropped once what has arrived is read */
    rt_error failure;

    rt_list awake;       /* polled directly; the others are armed and left to epoll */
    unsigned idle_polls; /* in a row that found nothing to do */
    bool polled_for_room;

    rt_list dirty;
    rt_list outbox;
    rt_list moves;
    bool blocked;
    bool said_last;

    rt_buffer partial;
    uint64_t partial_length;

    double beat_interval;
    double last_heard;
    double cancel_pending_since;
    double pinged_at; /* these three while a cancelled payload is stuck */
    double probed_at;
    double unanswered;
    bool spoke;

    uint64_t unregistrable; /* the receive descriptor whose memory could not be registered */
    unsigned attachments;
    int chunks_taken[2]; /* by receives, and by sends */
    rt_losses undelivered;
    rt_losses discarded;
    cpu_set_t cpus; /* on which it may run, if it is on this host */
} rt_peer;

typedef enum rt_background_state {
    RT_BACKGROUND_BUSY,     /* working, or about to look again by itself */
    RT_BACKGROUND_WATCHING, /* asleep on the armed links */
    RT_BACKGROUND_BLIND,    /* asleep, because a caller sleeps on the links */
} rt_background_state;

typedef struct rt_cork {
    double last_call;
    uint64_t burst; /* calls in a row that came quickly */
    atomic_bool closed;
    unsigned calls; /* these three since the last flush */
    uint64_t bytes;
    rt_list sends; /* held, so that none ends before the link has its message */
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
    rt_protocol protocol;
    rt_options options;
    rt_peer *peers;
    rt_list of_process;
    bool inert;
    bool closed;

    rt_list awake;
    int awake_count;
    int link_count;
    size_t large_published; /* published tensors that their receiver would read on several cores */
    rt_list dirty;
    rt_cork cork;
    rt_list jobs;
    rt_list pending;
    uint64_t completions;
    uint64_t failures;
    bool warned_of_registering;

    int epoll;
    double last_epoll;
    double last_tick;
    double next_tick;
    double next_beat;

    /* Callers: one polls, and the rest sleep. */
    bool polling;
    const rt_transfer *awaited; /* by the one that polls, if it wants nothing else */
    unsigned vain_spins;        /* in a row, which ended in sleep */
    double idle_time;           /* at the end of the last wait, if that timed out */
    bool poller_asleep;
    bool poller_woken;
    int poller_eventfd;
    rt_list waiters;
    atomic_uint progress_count;
    atomic_uint posts;

    pthread_t background;
    rt_background_state background_state;
    int background_eventfd;
    atomic_bool stopping;

    rt_list notices;
    int notice_eventfd;
    rt_list ended;
    rt_list listeners; /* asleep in rt_engine_next_ended */

    rt_stager *stager;
    rt_trace trace;
    rt_cores cores;
    char scratch[RT_MAX_EAGER];
    char incoming[96 << 10]; /* as long as any link's longest frame */
};

static inline rt_engine *rt_engine_of(rt_protocol *protocol)
{
    return RT_OWNER(protocol, rt_engine, protocol);
}

static inline rt_transfer *rt_transfer_of(rt_op *op)
{
    return RT_OWNER(op, rt_transfer, op);
}

static inline rt_member *rt_member_of(rt_engine *engine, const rt_peer *peer)
{
    return rt_member_at(&engine->protocol, peer->index);
}

/* lock.c */
void rt_lock(rt_engine *engine);
/* Comes before whatever may block or take long. With or without the lock. */
void rt_expect_delay(void);
/* Sends what was queued, and wakes whichever thread must carry on. */
void rt_unlock(rt_engine *engine);
/* Lets in the threads that wait for the lock. */
void rt_yield_lock(rt_engine *engine);
void rt_eventfd_signal(int descriptor);
void rt_eventfd_drain(int descriptor);

/* peer.c */
rt_status rt_peer_attach(rt_engine *engine, rt_peer *peer, rt_link *link,
                         const rt_attachment *terms, rt_error *error);
void rt_peer_want(rt_engine *engine, rt_peer *peer);
/* Safe inside the protocol: the link is dropped when it is next polled. */
void rt_peer_fail(rt_engine *engine, rt_peer *peer, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void rt_peer_drop(rt_engine *engine, rt_peer *peer, rt_status status, const char *reason);
/* Takes the next step of either side's goodbye. */
void rt_peer_part(rt_engine *engine, rt_peer *peer);
void rt_link_release(rt_link *link);

/* outbox.c */
void rt_ops_emit(rt_protocol *protocol, int peer, const rt_message *message,
                 const rt_layout *payload);
void rt_peer_touch(rt_engine *engine, rt_peer *peer);
/* True if anything went. */
bool rt_outbox_pump(rt_engine *engine, rt_peer *peer);
void rt_outbox_clear(rt_peer *peer);
void rt_flush(rt_engine *engine);

/* cork.c */
/* Counts a call that does not wait. True if its message may be kept back for the next ones. */
bool rt_cork_wanted(rt_engine *engine, const rt_peer *peer, double now);
/* Takes over a hold on an eager send, until the next flush. */
void rt_cork_hold(rt_engine *engine, rt_transfer *send);
/* In place of rt_unlock. */
void rt_cork_unlock(rt_engine *engine);
void rt_cork_flushed(rt_engine *engine);
/* Without the lock. */
void rt_cork_expired(rt_engine *engine);

/* inbox.c. True if anything came. The peer may have been dropped. */
bool rt_inbox_poll(rt_engine *engine, rt_peer *peer, double now);
void rt_inbox_landed(rt_engine *engine, rt_peer *peer, rt_rdesc *rdesc);
void rt_inbox_clear(rt_peer *peer);

/* registration.c: the paths that need registered memory. */
bool rt_ops_expose(rt_protocol *protocol, int peer, rt_rdesc *rdesc);
void rt_ops_push(rt_protocol *protocol, rt_op *send);
/* NULL if its host memory is not worth registering. */
rt_region *rt_region_for(rt_transfer *transfer);
/* Lets go of the lock. NULL, and one warning, if it fails. */
const rt_mr *rt_register_unlocked(rt_engine *engine, int peer, rt_region *region,
                                  rt_domain *domain);
void rt_queue_move(rt_transfer *transfer);

/* staging/: transfers with a GPU at either end. */
/* Without the lock. If any of it is on a GPU, makes its pipeline, which must then be admitted. */
rt_status rt_pipeline_prepare(rt_transfer *transfer, const rt_tensor *tensor,
                              const uintptr_t *streams, rt_error *error);
rt_status rt_pipeline_admit(rt_transfer *transfer, rt_error *error);
/* Without the lock. */
void rt_pipeline_discard(rt_pipeline *pipeline);
void rt_pipeline_kick(rt_pipeline *pipeline);
/* Has waiters woken once the send can be read. */
void rt_pipeline_wake_when_ready(rt_pipeline *pipeline);
bool rt_pipeline_is_readable(const rt_pipeline *pipeline);
/* Lets go of the lock. If it fails, so does the send. */
void rt_pipeline_read(rt_transfer *send, uint64_t offset, char *to, size_t length);
void rt_pipeline_send_start(rt_transfer *send);
/* The link has taken all of the move; and it has finished the oldest move by RDMA. */
void rt_pipeline_send_pushed(rt_pipeline *pipeline);
void rt_pipeline_send_written(rt_pipeline *pipeline);
void rt_pipeline_recv_expose(rt_transfer *receive, const rt_link *link, rt_rbuf *rbuf);
/* These return NULL or the peer's protocol error. */
const char *rt_pacing_handle(rt_engine *engine, rt_peer *peer, const rt_message *message);
const char *rt_pipeline_recv_on_chunk(rt_engine *engine, rt_peer *peer, const rt_event *event);
const char *rt_pipeline_recv_on_write(rt_engine *engine, rt_peer *peer, uint32_t tag);
/* Once no transfer is pending. Lets go of the lock. */
void rt_stager_stop(rt_engine *engine);

/* pull.c: the paths on which the receiver reads. */
rt_path rt_path_to_offer(const rt_engine *engine, const rt_link *link, uint64_t size);
void rt_ops_route(rt_protocol *protocol, rt_op *send);
rt_status rt_ops_retract(rt_protocol *protocol, rt_op *send, bool force);
void rt_ops_pull(rt_protocol *protocol, int peer, rt_rdesc *rdesc);

/* job.c */
/* Runs one slice. False if no job can run. */
bool rt_job_run(rt_engine *engine);
bool rt_job_ready(rt_engine *engine);
/* A job on the heap, for a receive descriptor. It holds the link. NULL without memory. */
rt_job *rt_job_for_rdesc(rt_engine *engine, int peer, const rt_rdesc *rdesc,
                         bool (*step)(rt_engine *, rt_job *));
/* NULL once the receive descriptor, or the link, has ended. */
rt_rdesc *rt_job_rdesc(rt_engine *engine, const rt_job *job);
/* Keeps the memory of the descriptor's target in place, until rt_job_unhold or the job's end. */
void rt_job_hold(rt_job *job, const rt_rdesc *rdesc);
void rt_job_unhold(rt_job *job);
/* Queues the transfer's own job, which holds it. */
void rt_job_for_transfer(rt_transfer *transfer, bool (*step)(rt_engine *, rt_job *));

/* progress.c */
void rt_peer_wake(rt_engine *engine, rt_peer *peer);
void rt_peer_rest(rt_engine *engine, rt_peer *peer);
bool rt_peer_watch(rt_engine *engine, rt_peer *peer);
void rt_peer_unwatch(rt_engine *engine, rt_peer *peer);
/* Polls the links and timers once, without letting go of the lock. True if anything happened. */
bool rt_progress(rt_engine *engine, double now);
/* Arms every link. False if there is work after all. */
bool rt_arm(rt_engine *engine);
/* For the polling caller: sleeps until an event or `deadline`. */
void rt_sleep(rt_engine *engine, double now, double deadline);
int rt_milliseconds(double seconds);

/* timer.c */
/* How long a peer may ignore a CANCEL before its link is cut to free the user's memory. */
double rt_patience(const rt_engine *engine);
void rt_tick(rt_engine *engine, double now);
void rt_track_pending_cancels(rt_engine *engine, rt_peer *peer);

/* wait.c. With `only`, the answer of `done` changes only when that transfer ends. */
bool rt_wait_until(rt_engine *engine, bool (*done)(void *), void *context, const rt_transfer *only,
                   double timeout);
/* Sleeps in a list of sleepers, without the lock, until woken or `deadline`. */
void rt_wait_in(rt_engine *engine, rt_list *sleepers, const rt_transfer *only, double deadline);
void rt_wake(rt_list *sleepers, const rt_transfer *ended);
void rt_wake_poller(rt_engine *engine);
void rt_wake_waiters(rt_engine *engine, const rt_transfer *ended);
void rt_wake_foreign_waiters(void);
void rt_forget_foreign_waiters(void);

/* background.c. Without the lock. */
/* With all signals blocked. Returns 0 or an errno. */
int rt_thread_start(pthread_t *thread, void *(*body)(void *), void *argument);
int rt_background_start(rt_engine *engine);
void rt_background_stop(rt_engine *engine);

/* transfer.c */
void rt_transfer_free(rt_transfer *transfer);

/* ending.c */
void rt_ops_ended(rt_protocol *protocol, rt_op *op);
void rt_transfer_unhold(rt_transfer *transfer);

/* notice.c */
void rt_notify(rt_engine *engine, rt_notice_kind kind, int peer, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
void rt_note_undelivered(rt_engine *engine, const rt_op *send);
void rt_ops_discarded(rt_protocol *protocol, int peer, const rt_key *key);
void rt_report_losses(rt_engine *engine, rt_peer *peer);

/* trace.c. Only while the trace is on. */
void rt_trace_message(rt_engine *engine, rt_record_kind kind, int peer, const rt_message *message);
void rt_trace_transfer(rt_engine *engine, const rt_transfer *transfer, rt_status status);

/* fork.c. Without the lock. */
void rt_fork_watch(rt_engine *engine);
void rt_fork_unwatch(rt_engine *engine);

/* engine.c */
void rt_close_descriptors(rt_engine *engine);

#endif
