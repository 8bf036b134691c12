/*
 * A fetch, as a job: it agrees on a step, plans, and reads. Its proxy ends once the target's memory
 * is free, and the job goes on until every publisher has said its last.
 */
#include <math.h>

#include "publish/fetcher.h"
#include "worker/ending.h"
#include "worker/progress.h"
#include "worker/totals.h"

/* For how long after a late cancel a publisher that answers pings may leave its data unsent. */
static const double unsent_time = 2;

static rt_fetch_job *fetch_of(rt_job *job)
{
    return RT_OWNER(job, rt_fetch_job, job);
}

static void blame(rt_fetch_job *self, const rt_origin *source)
{
    self->job.proxy->payload.op.peer = source->conversation.peer;
}

void rt_fetch_fail(rt_fetch_job *self, const rt_origin *source, rt_status status,
                   const char *detail)
{
    if (self->failure || !self->job.proxy)
        return;
    self->failure = status;
    self->job.proxy->payload.op.detail = detail ? strdup(detail) : NULL;
    if (source)
        blame(self, source);
}

void rt_origin_end(rt_origin *source)
{
    if (source->state != RT_ORIGIN_ENDED)
        source->due = RT_NOTE_END;
    source->state = RT_ORIGIN_ENDED;
}

static void task(rt_job *job)
{
    rt_fetch_job *self = fetch_of(job);
    if (self->state == RT_FETCH_PREPARING)
        rt_shards_poll(&self->plan.target, self->giving_up);
    else
        self->planned = rt_reading_plan(self);
}

/* ---- Messages ---- */

static const char *on_note(rt_fetch_job *self, rt_origin *source, const rt_note *note,
                           rt_bytes body)
{
    if (source->state == RT_ORIGIN_ENDED) {
        source->silent = note->type == RT_NOTE_BYE;
        return NULL;
    }
    return source->state == RT_ORIGIN_READ ? rt_reading_hear(self, source, note, body)
                                           : rt_agreement_hear(self, source, note, body);
}

/* Data may still be landing from a publisher that has left, and then it decides the outcome. */
static void on_silence(rt_fetch_job *self, rt_origin *source, rt_status status)
{
    const rt_conversation *conversation = &source->conversation;
    source->silent = true;
    if (source->state < RT_ORIGIN_READ || (source->state == RT_ORIGIN_READ && conversation->broken))
        rt_fetch_fail(self, source, status == RT_WITHDRAWN ? RT_PEER_LOST : status,
                      rt_conversation_failure(conversation));
}

static void hear(rt_fetch_job *self, rt_origin *source)
{
    rt_conversation *conversation = &source->conversation;
    rt_note note;
    rt_bytes body;
    rt_status status;
    while (!source->silent &&
           (status = rt_conversation_hear(conversation, &note, &body)) != RT_PENDING) {
        const char *fault = status == RT_OK ? on_note(self, source, &note, body) : NULL;
        if (fault)
            rt_conversation_break(conversation, fault);
        else if (status != RT_OK)
            on_silence(self, source, status);
        else if (!source->silent)
            rt_conversation_listen(conversation);
    }
}

static void speak(rt_fetch_job *self, rt_origin *source)
{
    rt_conversation *conversation = &source->conversation;
    /* A publisher that has not been reached need never hear of it. */
    if (source->due == RT_NOTE_END && conversation->note.type == RT_NOTE_OPEN &&
        rt_is_pending(conversation->sent) && conversation->sent->payload.op.state == RT_OP_QUEUED)
        source->silent = true;
    if (source->silent) {
        rt_job_give_up_on(conversation->sent);
        rt_job_give_up_on(conversation->heard);
    }
    if (source->silent || !source->due || rt_is_pending(conversation->sent))
        return;
    const rt_numbers *pieces = &self->plan.shares[source - self->sources].theirs;
    rt_note note = source->ask;
    rt_bytes body = {0};
    note.type = source->due;
    if (note.type == RT_NOTE_ASK)
        body = (rt_bytes){self->key.scope.data, rt_key_length(&self->key)};
    else if (note.type == RT_NOTE_READ)
        body = (rt_bytes){(const char *)pieces->items, pieces->count * sizeof *pieces->items};
    source->due = RT_NOTE_NONE;
    rt_conversation_say(conversation, note, body);
}

/* ---- Turns ---- */

/* False while the user's work on a GPU is under way. */
static bool prepare(rt_fetch_job *self)
{
    const rt_shards *out = &self->plan.target;
    if (out->status == RT_PENDING) {
        self->giving_up = self->failure;
        rt_job_poll(self->fetcher->engine, &self->job, self->giving_up);
        return false;
    }
    if (out->status != RT_OK)
        rt_fetch_fail(self, NULL, out->status, out->error.text);
    if (!self->failure) {
        rt_agreement_begin(self);
        return true;
    }
    RT_EACH_SOURCE (source, self)
        source->silent = true;
    return true;
}

static void agree(rt_fetch_job *self)
{
    const rt_origin *awaited = rt_agreement_advance(self);
    if (awaited) {
        blame(self, awaited);
        return;
    }
    self->state = RT_FETCH_PLANNED;
    rt_job_ask_for_task(self->fetcher->engine, &self->job);
}

/* Ends the proxy, once the outcome is known and the target's memory is free. */
static void conclude(rt_fetch_job *self)
{
    const rt_origin *awaited = rt_reading_advance(self);
    if (!self->failure && awaited)
        blame(self, awaited);
    if (!self->failure && (awaited || self->state != RT_FETCH_READING))
        return;
    bool busy = false;
    RT_EACH_SOURCE (source, self) {
        rt_origin_end(source);
        rt_job_give_up_on(source->conversation.data);
        busy |= rt_is_pending(source->conversation.data);
    }
    rt_job_set_deadline(self->fetcher->engine, &self->job, INFINITY);
    if (busy)
        return;
    rt_transfer *proxy = self->job.proxy;
    proxy->outcome = self->result;
    if (!self->failure) {
        blame(self, self->sources);
        proxy->payload.op.buffer = self->plan.region ? &self->plan.region->buffer : NULL;
        self->plan.region = NULL;
    }
    proxy->payload.op.key = (rt_key){0};
    proxy->payload.op.status = self->failure;
    rt_count_transfer_end(proxy, RT_OPERATION_FETCH);
    rt_job_end_proxy(&self->job, self->failure);
}

/* True when nothing more can come from it. */
static bool drain(rt_origin *source)
{
    rt_conversation *conversation = &source->conversation;
    if (!source->silent || source->drained)
        return source->drained;
    if (conversation->data && conversation->data->status != RT_OK)
        rt_conversation_drop_data(conversation);
    return source->drained = true;
}

static void destroy(rt_fetch_job *self)
{
    RT_EACH_SOURCE (source, self) {
        rt_conversation_free(&source->conversation);
        rt_catalog_release(source->catalog);
    }
    rt_plan_free(&self->plan);
    free(self);
}

static void step(rt_job *job)
{
    rt_fetch_job *self = fetch_of(job);
    if (self->fetcher->engine->mover.protocol.closing)
        rt_fetch_fail(self, NULL, RT_CLOSED, NULL);
    if (self->state == RT_FETCH_PREPARING && !prepare(self))
        return;
    if (self->state == RT_FETCH_PLANNED)
        rt_reading_begin(self);
    RT_EACH_SOURCE (source, self)
        hear(self, source);
    if (self->state == RT_FETCH_AGREEING && !self->failure)
        agree(self);
    if (job->has_task)
        return;
    if (job->proxy)
        conclude(self);
    bool over = !job->proxy;
    RT_EACH_SOURCE (source, self) {
        speak(self, source);
        over &= !job->proxy && drain(source);
    }
    if (over && !job->pending) {
        rt_job_end(job);
        self->fetcher->fetches--;
        destroy(self);
    }
}

static bool has_stalled(rt_fetch_job *self, const rt_origin *source)
{
    const rt_transfer *data = source->conversation.data;
    rt_engine *engine = self->fetcher->engine;
    return rt_is_pending(data) &&
           (rt_peer_has_stalled(engine, rt_peer_at(engine, source->conversation.peer)) ||
            (data->payload.op.state == RT_OP_WAITING &&
             rt_now() > self->cancelled_at + unsent_time));
}

/* Once it reads, it had better finish than leave `out` with two versions. */
static rt_status cancel(rt_job *job, rt_cancel_kind kind)
{
    rt_fetch_job *self = fetch_of(job);
    bool ends = self->state != RT_FETCH_READING || kind == RT_CANCEL_FORCED;
    self->cancelled_at = self->cancelled_at ?: rt_now();
    RT_EACH_SOURCE (source, self)
        ends = ends || (kind == RT_CANCEL_STALLED && has_stalled(self, source));
    if (ends)
        rt_fetch_fail(self, NULL, RT_CANCELLED, NULL);
    rt_job_kick(self->fetcher->engine, job);
    return self->failure == RT_CANCELLED ? RT_CANCELLED : RT_OK;
}

static rt_fetch_job *make(rt_fetcher *fetcher, const rt_key *key, size_t count)
{
    rt_fetch_job *self = calloc(1, sizeof *self + count * (sizeof(rt_origin) + sizeof(rt_share)) +
                                       rt_key_length(key));
    if (!self || !rt_job_new_proxy(fetcher->engine, &self->job)) {
        free(self);
        return NULL;
    }
    self->job.step = step;
    self->job.task = task;
    self->job.cancel = cancel;
    self->fetcher = fetcher;
    self->count = self->plan.count = count;
    self->plan.shares = (rt_share *)(self->sources + count);
    self->key = rt_key_put(&(char *){(char *)(self->plan.shares + count)}, key);
    self->key.step = key->has_step ? key->step : 0;
    self->job.proxy->payload.op.key = (rt_key){.scope = self->key.scope, .text = self->key.text};
    return self;
}

static rt_status begin(rt_fetch_job *self, const int *sources, rt_error *error)
{
    rt_fetcher *fetcher = self->fetcher;
    if (fetcher->fetches == RT_MAX_FETCHES)
        return rt_fail(error, RT_INVALID, "an endpoint may have %d fetches pending",
                       RT_MAX_FETCHES);
    fetcher->fetches++;
    rt_count_begin(fetcher->engine, RT_OPERATION_FETCH);
    uint64_t id = ++fetcher->last_id;
    self->plan.first = id % self->count;
    for (size_t index = 0; index < self->count; index++)
        self->sources[index].conversation = (rt_conversation){.engine = fetcher->engine,
                                                              .job = &self->job,
                                                              .peer = sources[index],
                                                              .id = id,
                                                              .of_reader = true};
    blame(self, self->sources);
    rt_job_begin(fetcher->engine, &self->job);
    return RT_OK;
}

rt_transfer *rt_fetch(rt_fetcher *fetcher, const rt_key *key, const int *sources, size_t count,
                      const rt_value *out, uint64_t dtypes, rt_status *status, rt_error *error)
{
    rt_engine *engine = fetcher->engine;
    *status = count ? RT_OK : rt_fail(error, RT_INVALID, "a fetch must name its sources");
    for (size_t index = 0; index < count && *status == RT_OK; index++)
        *status = sources[index] == RT_ANY_PEER
                      ? rt_fail(error, RT_INVALID, "a fetch must name its sources")
                      : rt_draft_check(engine, sources[index], key, error);
    if (*status != RT_OK)
        return NULL;
    rt_fetch_job *self = make(fetcher, key, count);
    if (!self) {
        *status = rt_fail(error, RT_NO_MEMORY, "no memory for a fetch");
        return NULL;
    }
    rt_transfer *proxy = self->job.proxy;
    self->plan.dtypes = dtypes;
    if (!out || (*status = rt_shards_open(&self->plan.target, out, error)) == RT_OK) {
        rt_lock(engine);
        *status = begin(self, sources, error);
        rt_flush_and_unlock(engine);
    }
    if (*status == RT_OK)
        return proxy;
    free(proxy);
    destroy(self);
    return NULL;
}
