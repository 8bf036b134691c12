/* One version of a key: open, then closed, and ended once no reader holds a lease on it. */
#include <inttypes.h>
#include <math.h>

#include "publish/publisher.h"
#include "worker/ending.h"
#include "worker/progress.h"

static rt_publication *publication_of(rt_job *job)
{
    return RT_OWNER(job, rt_publication, job);
}

static void stop_offering(rt_publication *self, double revoke_at)
{
    rt_series *series = self->series;
    self->series = NULL;
    if (series) {
        series->open = NULL;
        rt_series_settle(self->publisher, series);
    }
    self->revoke_at = rt_sooner(self->revoke_at, revoke_at);
    self->job.in_background = true;
    rt_job_kick(self->publisher->engine, &self->job);
}

static void poll_gpu(rt_job *job)
{
    rt_shards_poll(&publication_of(job)->shards, publication_of(job)->giving_up);
}

static void end(rt_publication *self)
{
    rt_job_end(&self->job);
    rt_job_end_proxy(&self->job, self->revoked ? RT_WITHDRAWN : RT_OK);
    rt_shards_close(&self->shards);
    free(self);
}

static void step(rt_job *job)
{
    rt_publication *self = publication_of(job);
    rt_engine *engine = self->publisher->engine;
    if (engine->mover.protocol.closing && self->revoke_at > -INFINITY)
        stop_offering(self, -INFINITY);
    bool changed = self->ready != self->shards.status;
    self->ready = self->shards.status;
    if (!self->revoked && !rt_list_empty(&self->leases) && rt_now() >= self->revoke_at)
        changed = self->revoked = true;
    job->proxy->payload.op.peer = rt_sessions_kick(self, changed);

    bool unwanted = !self->series && rt_list_empty(&self->leases);
    if (self->ready == RT_PENDING) {
        self->giving_up = unwanted;
        rt_job_poll(engine, job, unwanted);
    } else if (unwanted) {
        end(self);
    } else {
        rt_job_set_deadline(engine, job, self->revoked ? INFINITY : self->revoke_at);
    }
}

static rt_status choose_step(const rt_series *series, rt_key *key, rt_error *error)
{
    const rt_key *last = &series->key;
    if (!key->has_step && last->has_step && last->step == UINT64_MAX)
        return rt_fail(error, RT_INVALID, "no step comes after the last one");
    if (!key->has_step)
        key->step = last->has_step ? last->step + 1 : 0;
    if (series->open && key->step <= last->step)
        return rt_fail(error, RT_INVALID,
                       "step %" PRIu64
                       " is open, so the next must be higher than that, not %" PRIu64
                       "; close it first to go back",
                       last->step, key->step);
    key->has_step = true;
    return RT_OK;
}

static rt_status begin(rt_publication *self, rt_key *key, rt_error *error)
{
    rt_publisher *publisher = self->publisher;
    if (publisher->engine->mover.protocol.closing)
        return rt_fail(error, RT_CLOSED, "the endpoint is closed");
    rt_series *series = rt_series_open(publisher, key);
    if (!series)
        return rt_fail(error, RT_NO_MEMORY, "no memory for a publication");
    rt_status status = choose_step(series, key, error);
    if (status == RT_OK) {
        if (series->open) {
            series->open->series = NULL;
            stop_offering(series->open, INFINITY);
        }
        series->open = self;
        series->key.has_step = true;
        series->key.step = self->step = key->step;
        self->series = series;
        rt_job_begin(publisher->engine, &self->job);
        rt_job_wake_server(publisher->engine);
        rt_sessions_offer(self);
    }
    rt_series_settle(publisher, series);
    return status;
}

rt_transfer *rt_publish(rt_publisher *publisher, rt_key *key, const rt_value *value,
                        rt_status *status, rt_error *error)
{
    rt_engine *engine = publisher->engine;
    if ((*status = rt_draft_check(engine, RT_ANY_PEER, key, error)) != RT_OK)
        return NULL;
    rt_publication *self = calloc(1, sizeof *self);
    rt_transfer *proxy = self ? rt_job_new_proxy(engine, &self->job) : NULL;
    *status = proxy ? rt_shards_open(&self->shards, value, error)
                    : rt_fail(error, RT_NO_MEMORY, "no memory for a publication");
    if (*status == RT_OK) {
        self->job.step = step;
        self->job.task = poll_gpu;
        self->publisher = publisher;
        self->ready = self->shards.status;
        self->revoke_at = INFINITY;
        rt_list_init(&self->leases);
        rt_lock(engine);
        *status = begin(self, key, error);
        rt_flush_and_unlock(engine);
        if (*status == RT_OK)
            return proxy;
        rt_shards_close(&self->shards);
    }
    free(proxy);
    free(self);
    return NULL;
}

void rt_unpublish(rt_transfer *publication, double timeout)
{
    if (rt_transfer_status(publication) != RT_PENDING)
        return;
    rt_lock(publication->engine);
    if (publication->proxy_of)
        stop_offering(publication_of(publication->proxy_of), rt_now() + timeout);
    rt_flush_and_unlock(publication->engine);
}

void rt_unpublish_all(rt_publisher *publisher)
{
    rt_engine *engine = publisher->engine;
    if (engine->inert)
        return;
    rt_lock(engine);
    RT_EACH (node, &engine->jobs) {
        rt_job *job = RT_OWNER(node, rt_job, of_engine);
        if (job->step == step)
            stop_offering(publication_of(job), INFINITY);
    }
    rt_flush_and_unlock(engine);
}
