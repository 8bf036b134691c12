/*
 * A job is work of a higher layer that posts transfers of its own, and that whichever thread makes
 * progress advances. These hold the lock from start to end, unless they say otherwise.
 */
#ifndef RT_WORKER_JOB_H
#define RT_WORKER_JOB_H

#include "worker/draft.h"

typedef enum rt_cancel_kind {
    RT_CANCEL_ASKED,
    RT_CANCEL_STALLED,
    RT_CANCEL_FORCED,
} rt_cancel_kind;

/* Its owner zeroes it, and fills in the functions. */
struct rt_job {
    void (*step)(rt_job *); /* never waits */
    void (*task)(rt_job *); /* without the lock; a step follows */
    /* Serves rt_cancel and its two variants for the proxy, which stats then list. May be NULL. */
    rt_status (*cancel)(rt_job *, rt_cancel_kind);
    rt_transfer *proxy; /* by which its owner waits for it, or NULL */
    rt_list of_engine;
    rt_list queue; /* of those that are due a step, or a task */
    bool has_task;
    bool in_background; /* its owner does not block on it, so an orderly close waits for it */
    double deadline;
    bool overdue;
    size_t pending;      /* of its transfers */
    rt_transfer *failed; /* the first that ended badly, other than by a mismatch */
};

/* Its first step comes with the next flush. */
void rt_job_begin(rt_engine *engine, rt_job *job);
void rt_job_end(rt_job *job);
void rt_job_kick(rt_engine *engine, rt_job *job);
void rt_job_ask_for_task(rt_engine *engine, rt_job *job);
void rt_job_set_deadline(rt_engine *engine, rt_job *job, double deadline);
/* For a job that waits on a GPU: has its task run at once, or else once in a while. */
void rt_job_poll(rt_engine *engine, rt_job *job, bool at_once);
/* Ends a transfer of a job's soon, even if its peer has stopped. NULL or ended ones are ignored. */
void rt_job_give_up_on(rt_transfer *transfer);
/* Passes a transfer on to another job. With no `heir`, it is freed once it has ended. */
void rt_job_hand_over(rt_transfer *transfer, rt_job *heir);

/* Needs no lock. NULL without memory. */
rt_transfer *rt_job_new_proxy(rt_engine *engine, rt_job *job);
void rt_job_end_proxy(rt_job *job, rt_status status);
/* Takes the lock, and returns as rt_cancel does. */
rt_status rt_job_cancel_proxy(rt_transfer *proxy, rt_cancel_kind kind);

/* Takes the lock. Makes a job that has not begun the engine's one server, for a lasting key. */
void rt_job_serve(rt_engine *engine, rt_job *job, const rt_key *key);
/* Begins the server, or kicks it if it is running. */
void rt_job_wake_server(rt_engine *engine);

/* Kicks those that are overdue, and returns the next deadline. */
double rt_jobs_tick(rt_engine *engine, double now);

#endif
