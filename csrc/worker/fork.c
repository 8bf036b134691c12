/* A forked child must neither use its parent's links nor keep them open. */
#include <unistd.h>

#include "worker/lock.h"
#include "worker/threads.h"
#include "worker/totals.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static rt_list engines = {&engines, &engines};

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
    RT_EACH (node, &engines)
        rt_lock(RT_OWNER(node, rt_engine, of_process));
}

static void after_fork_in_parent(void)
{
    RT_EACH (node, &engines)
        pthread_mutex_unlock(&RT_OWNER(node, rt_engine, of_process)->lock);
    pthread_mutex_unlock(&lock);
}

void rt_close_descriptors(rt_engine *engine)
{
    int *descriptors[] = {&engine->background.eventfd, &engine->notice_eventfd,
                          &engine->cork.timer};
    for (size_t index = 0; index < sizeof descriptors / sizeof *descriptors; index++) {
        if (*descriptors[index] >= 0)
            close(*descriptors[index]);
        *descriptors[index] = -1;
    }
}

static void make_inert(rt_engine *engine)
{
    engine->inert = true;
    rt_poller_disown(&engine->poller);
    rt_close_descriptors(engine);
    rt_list_remove(&engine->of_process);
}

static void after_fork_in_child(void)
{
    RT_EACH (node, &engines)
        make_inert(RT_OWNER(node, rt_engine, of_process));
    rt_forget_waits_across_engines();
    rt_totals_reset();
    pthread_mutex_unlock(&lock);
}

static void register_handlers(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

rt_list *rt_lock_engines(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_handlers);
    pthread_mutex_lock(&lock);
    return &engines;
}

void rt_unlock_engines(void)
{
    pthread_mutex_unlock(&lock);
}

void rt_fork_watch(rt_engine *engine)
{
    rt_list_append(rt_lock_engines(), &engine->of_process);
    rt_unlock_engines();
}

void rt_fork_unwatch(rt_engine *engine)
{
    rt_lock_engines();
    rt_totals_collect(engine);
    rt_list_remove(&engine->of_process);
    rt_unlock_engines();
}

bool rt_engine_inert(const rt_engine *engine)
{
    return engine->inert;
}
