/* The engine's lock, and threads that sleep and wake. All but rt_lock expect the lock. */
#ifndef RT_WORKER_LOCK_H
#define RT_WORKER_LOCK_H

#include "worker/engine.h"

void rt_lock(rt_engine *engine);
/* Also wakes whichever thread must carry on. It sends nothing: see rt_flush. */
void rt_unlock(rt_engine *engine);
/* Lets in the threads that wait for the lock. */
void rt_yield_lock(rt_engine *engine);
/* Comes before whatever may block or take long. With or without the lock. */
void rt_expect_delay(void);

/* Sleeps in a list, without the lock, until woken or `deadline`. With `only`, for that one's end.
 */
void rt_sleep_in(rt_engine *engine, rt_list *sleepers, const rt_transfer *only, double deadline);
void rt_wake(rt_list *sleepers, const rt_transfer *ended);
void rt_wake_first(rt_list *sleepers);
/* The callers that wait, be it by polling or asleep. */
void rt_wake_callers(rt_engine *engine, const rt_transfer *ended);

/* For waits that span engines. These three need no engine's lock. */
bool rt_wait_across_engines(bool (*done)(void *), void *context, double timeout);
void rt_wake_across_engines(void);
void rt_forget_waits_across_engines(void);

#endif
