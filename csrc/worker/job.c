#include "worker/job.h"

#include <math.h>
#include <sys/eventfd.h>

#include "worker/ending.h"
#include "worker/progress.h"

static const double poll_interval = 1e-3;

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

static void tick_by(rt_engine *engine, double deadline)
{
    if (deadline >= engine->next_tick)
        return;
    /* Whoever sleeps must learn of the nearer deadline. */
    engine->next_tick = deadline;
    rt_wake_callers(engine, NULL);
    if (engine->background.state == RT_BACKGROUND_WATCHING)
        eventfd_write(engine->background.eventfd, 1);
}

void rt_job_set_deadline(rt_engine *engine, rt_job *job, double deadline)
{
    job->deadline = deadline;
    job->overdue = false;
    tick_by(engine, deadline);
}

void rt_job_poll(rt_engine *engine, rt_job *job, bool at_once)
{
    if (!at_once && !job->overdue && !isinf(job->deadline))
        return;
    rt_job_ask_for_task(engine, job);
    rt_job_set_deadline(engine, job, rt_now() + poll_interval);
}

/* As for an aborted step, whose stalled transfers the timer ends. */
void rt_job_give_up_on(rt_transfer *transfer)
{
    rt_op *op = transfer ? &transfer->payload.op : NULL;
    if (!op || op->state == RT_OP_ENDED || op->cancel_reason == RT_ABORTED)
        return;
    rt_engine *engine = transfer->engine;
    rt_protocol_cancel(&engine->mover.protocol, op, RT_ABORTED);
    if (op->state == RT_OP_ENDED ||
        (op->sending && rt_payload_stop(&engine->mover, &transfer->payload)))
        return;
    engine->next_stall_check = rt_sooner(engine->next_stall_check, rt_now() + poll_interval);
    tick_by(engine, engine->next_stall_check);
}

void rt_job_hand_over(rt_transfer *transfer, rt_job *heir)
{
    bool pending = transfer->status == RT_PENDING;
    transfer->job->pending -= pending;
    transfer->job = heir;
    if (heir)
        heir->pending += pending;
    else if (pending)
        transfer->released = true;
    else
        rt_transfer_free(transfer);
}

rt_transfer *rt_job_new_proxy(rt_engine *engine, rt_job *job)
{
    if ((job->proxy = rt_transfer_new(engine))) {
        job->proxy->is_proxy = true;
        job->proxy->proxy_of = job;
        job->proxy->started = rt_now();
    }
    return job->proxy;
}

void rt_job_end_proxy(rt_job *job, rt_status status)
{
    rt_transfer *proxy = job->proxy;
    job->proxy = NULL;
    proxy->proxy_of = NULL;
    proxy->payload.op.status = status;
    rt_transfer_announce(proxy);
}

rt_status rt_job_cancel_proxy(rt_transfer *proxy, rt_cancel_kind kind)
{
    rt_lock(proxy->engine);
    rt_job *job = proxy->proxy_of;
    rt_status outcome = job && job->cancel ? job->cancel(job, kind) : proxy->payload.op.status;
    rt_flush_and_unlock(proxy->engine);
    return outcome == RT_CANCELLED ? RT_CANCELLED : RT_OK;
}

void rt_job_serve(rt_engine *engine, rt_job *job, const rt_key *key)
{
    rt_list_init(&job->of_engine);
    rt_lock(engine);
    engine->server = job;
    engine->served = *key;
    rt_unlock(engine);
}

void rt_job_wake_server(rt_engine *engine)
{
    if (engine->server && rt_list_empty(&engine->server->of_engine))
        rt_job_begin(engine, engine->server);
    else if (engine->server)
        rt_job_kick(engine, engine->server);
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
