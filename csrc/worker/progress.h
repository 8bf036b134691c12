/* Makes progress, and waits. These are called with the lock, and may release it meanwhile. */
#ifndef RT_WORKER_PROGRESS_H
#define RT_WORKER_PROGRESS_H

#include "worker/lock.h"
#include "worker/peer.h"

/* progress.c */
/* Polls the lanes and timers once, and keeps the lock. True if anything happened. */
bool rt_progress(rt_engine *engine, double now);
/* Runs one task of the host's, or with `of`, of that transfer's. False if there is none. */
bool rt_run_task(rt_engine *engine, const rt_transfer *of);
/* Arms every source. False if there is work after all. */
bool rt_arm(rt_engine *engine);
int rt_milliseconds(double seconds);

/* How a call that has changed anything gives the lock back. */
static inline void rt_flush_and_unlock(rt_engine *engine)
{
    rt_flush(engine);
    rt_unlock(engine);
}

/* wait.c. With `only`, the answer of `done` changes only when that transfer ends. */
bool rt_wait_until(rt_engine *engine, bool (*done)(void *), void *context, const rt_transfer *only,
                   double timeout);

/* cork.c */
/* Counts a call that does not wait. True if its message may be kept back for the next ones. */
bool rt_cork_wanted(rt_engine *engine, const rt_peer *peer, double now);
/* Takes over a hold on an eager send, until the next flush. */
void rt_cork_hold(rt_engine *engine, rt_transfer *send);
/* In place of rt_flush_and_unlock. */
void rt_cork_unlock(rt_engine *engine);

#endif
