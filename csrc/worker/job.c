#include "worker/job.h"

#include <math.h>
#include <sys/eventfd.h>

#include "worker/lock.h"

void rt_job_begin(rt_engine *engine, rt_job *job)
{
    job->deadline = INFINITY;
    rt_list_append(&engine->jobs, &job->of_engine);
    rt_list_append(&engine->due_jobs, &job->queue);
}

void rt_job_end(rt_job *job)
{
    rt_list_remove(&job->of_engine);
    rt_list_remove(&job->queue);
}

void rt_job_kick(rt_engine *engine, rt_job *job)
{
    if (!job->has_task)
        rt_list_move(&engine->due_jobs, &job->queue);
}

void rt_job_ask_for_task(rt_engine *engine, rt_job *job)
{
    job->has_task = true;
    rt_list_move(&engine->job_tasks, &job->queue);
}

void rt_job_set_deadline(rt_engine *engine, rt_job *job, double deadline)
{
    job->deadline = deadline;
    job->overdue = false;
    if (deadline >= engine->next_tick)
        return;
    /* Whoever sleeps must learn of the nearer deadline. */
    engine->next_tick = deadline;
    rt_wake_callers(engine, NULL);
    if (engine->background.state == RT_BACKGROUND_WATCHING)
        eventfd_write(engine->background.eventfd, 1);
}

double rt_jobs_tick(rt_engine *engine, double now)
{
    double next = INFINITY;
    RT_EACH (node, &engine->jobs) {
        rt_job *job = RT_OWNER(node, rt_job, of_engine);
        if ((job->overdue = now >= job->deadline))
            rt_job_kick(engine, job);
        else
            next = rt_sooner(next, job->deadline);
    }
    return next;
}
