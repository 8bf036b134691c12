/*
 * A job is work of a higher layer that posts transfers of its own, and that whichever thread makes
 * progress advances. These hold the lock from start to end, unless they say otherwise.
 */
#ifndef RT_WORKER_JOB_H
#define RT_WORKER_JOB_H

#include "worker/draft.h"

/* Its owner zeroes it, and fills in the two functions. */
struct rt_job {
    void (*step)(rt_job *); /* never waits */
    void (*task)(rt_job *); /* without the lock; a step follows */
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
/* Kicks those that are overdue, and returns the next deadline. */
double rt_jobs_tick(rt_engine *engine, double now);

#endif
