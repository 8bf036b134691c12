/* The queue of work that is done outside the lock, and what each job keeps alive meanwhile. */
#include "worker/engine.h"

rt_job *rt_job_for_rdesc(rt_engine *engine, int peer, const rt_rdesc *rdesc,
                         bool (*step)(rt_engine *, rt_job *))
{
    rt_job *job = malloc(sizeof *job);
    if (!job)
        return NULL;
    *job = (rt_job){
        .step = step,
        .peer = peer,
        .rdesc = rdesc->rbuf.buffer,
        .link = engine->peers[peer].link,
    };
    job->link->holds++;
    rt_list_append(&engine->jobs, &job->queue);
    return job;
}

void rt_job_for_transfer(rt_transfer *transfer, bool (*step)(rt_engine *, rt_job *))
{
    transfer->holds++;
    transfer->job = (rt_job){.step = step, .peer = transfer->op.peer, .transfer = transfer};
    rt_list_append(&transfer->engine->jobs, &transfer->job.queue);
}

rt_rdesc *rt_job_rdesc(rt_engine *engine, const rt_job *job)
{
    rt_rdesc *rdesc = rt_protocol_rdesc(&engine->protocol, job->peer, (uint32_t)job->rdesc);
    bool same =
        rdesc && rdesc->rbuf.buffer == job->rdesc && engine->peers[job->peer].link == job->link;
    return same ? rdesc : NULL;
}

void rt_job_hold(rt_job *job, const rt_rdesc *rdesc)
{
    if (rdesc->buffer) {
        job->region = rt_region_hold(rt_region_of(rdesc->buffer));
    } else {
        job->transfer = rt_transfer_of(rdesc->receive);
        job->transfer->holds++;
    }
}

/* The transfer goes last: its own job may be queued anew, or freed with it. */
void rt_job_unhold(rt_job *job)
{
    rt_transfer *transfer = job->transfer;
    rt_region_release(job->region);
    job->region = NULL;
    job->transfer = NULL;
    if (transfer)
        rt_transfer_unhold(transfer);
}

static rt_job *next_job(rt_engine *engine)
{
    RT_EACH (node, &engine->jobs) {
        rt_job *job = RT_OWNER(node, rt_job, queue);
        if (!job->running && !(job->link && job->link->busy))
            return job;
    }
    return NULL;
}

bool rt_job_ready(rt_engine *engine)
{
    return next_job(engine) != NULL;
}

bool rt_job_run(rt_engine *engine)
{
    rt_job *job = next_job(engine);
    if (!job)
        return false;
    rt_expect_delay();
    rt_link *link = job->link;
    job->running = true;
    if (link)
        link->busy = true;
    bool over = job->step(engine, job);
    job->running = false;
    if (link)
        link->busy = false;
    if (over) {
        rt_list_remove(&job->queue);
        rt_job_unhold(job);
    }
    if (over && link) {
        rt_link_release(link);
        free(job);
    }
    rt_flush(engine);
    return true;
}
