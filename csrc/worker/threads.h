/* The engine's own threads, and forks. These are called without the lock, unless they say so. */
#ifndef RT_WORKER_THREADS_H
#define RT_WORKER_THREADS_H

#include "worker/engine.h"

/* background.c */
/* Returns 0 or an errno. */
int rt_background_start(rt_engine *engine);
/* With the lock: has it take over at once, should the caller not come back to wait. */
void rt_background_urge(rt_engine *engine);
void rt_background_stop(rt_engine *engine);

/* gpu_thread.c */
/* With the lock: wakes it, or starts it. False if it cannot be. */
bool rt_gpu_thread_serve(rt_mover *mover);
/* Once no pipeline is left. */
void rt_gpu_thread_stop(rt_engine *engine);

/* fork.c */
void rt_fork_watch(rt_engine *engine);
void rt_fork_unwatch(rt_engine *engine);
/* The process's engines, by `of_process`. This lock comes before any engine's. */
rt_list *rt_lock_engines(void);
void rt_unlock_engines(void);
void rt_close_descriptors(rt_engine *engine);

#endif
