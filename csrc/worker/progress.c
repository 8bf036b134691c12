/* One turn of the work that any thread can do. */
#include "worker/progress.h"

#include "worker/job.h"
#include "worker/task.h"

enum {
    /* Sources that other peers keep busy never run dry. */
    MOST_FAILING_TURNS = 64
};

/* A peer that has failed here is dropped once what has arrived from it is read. */
static bool drop_failing(rt_engine *engine, bool all_read)
{
    RT_EACH (node, &engine->failing) {
        rt_peer *peer = RT_OWNER(node, rt_peer, failing);
        if (all_read || ++peer->failing_turns > MOST_FAILING_TURNS) {
            rt_peer_drop(engine, peer, RT_PEER_LOST, peer->failure.text);
            return true;
        }
    }
    return false;
}

bool rt_progress(rt_engine *engine, double now)
{
    if (engine->mover.closed)
        return false;
    bool active = false;
    engine->recent_time = now;
    rt_poller_look(&engine->poller, now);
    rt_source *source;
    for (int left = engine->poller.active_count; left && (source = rt_poller_next(&engine->poller));
         left--)
        active |= rt_inbox_poll(engine, source, now);
    active |= drop_failing(engine, !active);
    RT_EACH (node, &engine->unfinished)
        rt_peer_touch(engine, RT_OWNER(node, rt_peer, dirty));
    if (now >= engine->next_tick) {
        rt_tick(engine, now);
        active = true;
    }
    return rt_flush(engine) || active;
}

static bool run_task_of_job(rt_engine *engine)
{
    rt_job *job = RT_FIRST(&engine->job_tasks, rt_job, queue);
    if (!job)
        return false;
    rt_list_remove(&job->queue);
    rt_expect_delay();
    rt_unlock(engine);
    job->task(job);
    rt_lock(engine);
    job->has_task = false;
    rt_job_kick(engine, job);
    rt_flush(engine);
    return true;
}

bool rt_run_task(rt_engine *engine, const rt_transfer *of)
{
    /* A job soon waits for transfers again, so it cannot starve theirs. */
    if (!of && run_task_of_job(engine))
        return true;
    if (rt_list_empty(&engine->mover.tasks[RT_HOST_TASKS]))
        return false;
    rt_task *task = rt_mover_take_task(&engine->mover, RT_HOST_TASKS, of ? &of->payload : NULL);
    if (!task)
        return false;
    rt_expect_delay();
    rt_unlock(engine);
    rt_task_run(task, NULL);
    rt_lock(engine);
    rt_mover_end_task(task);
    rt_flush(engine);
    return true;
}

bool rt_arm(rt_engine *engine)
{
    return rt_list_empty(&engine->failing) && rt_poller_arm(&engine->poller) &&
           !rt_engine_has_work(engine);
}

int rt_milliseconds(double seconds)
{
    return seconds > 0 ? (int)(rt_sooner(seconds, 3600) * 1000) + 1 : 0;
}
