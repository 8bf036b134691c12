/*
 * A fetch, as a job: it agrees on a step, plans, and reads. Its proxy ends once the target's memory
 * is free, and the job goes on until every publisher has said its last.
 */
#include <inttypes.h>
#include <math.h>

#include "publish/fetcher.h"
#include "worker/ending.h"
#include "worker/progress.h"

#define EACH_SOURCE(source, self)                                                                  \
    for (rt_origin *source = (self)->sources; source < (self)->sources + (self)->count; source++)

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

/* The first failure counts. `source` and `detail` may be NULL. */
static void fail(rt_fetch_job *self, const rt_origin *source, rt_status status, const char *detail)
{
    if (self->failure || !self->job.proxy)
        return;
    self->failure = status;
    self->job.proxy->payload.op.detail = detail ? strdup(detail) : NULL;
    if (source)
        blame(self, source);
}

/* For a protocol error. */
static void refuse(rt_fetch_job *self, rt_origin *source, const char *reason)
{
    rt_conversation_break(&source->conversation, reason);
    fail(self, source, RT_PEER_LOST, reason);
}

static void dismiss(rt_origin *source)
{
    if (source->state != RT_ORIGIN_ENDED)
        source->due = RT_NOTE_END;
    source->state = RT_ORIGIN_ENDED;
}

/* ---- Tasks, without the lock ---- */

static rt_status parse_catalogs(rt_fetch_job *self)
{
    rt_plan *plan = &self->plan;
    for (plan->culprit = 0; plan->culprit < self->count; plan->culprit++) {
        rt_catalog *catalog = self->sources[plan->culprit].catalog;
        rt_status status = catalog->holdings ? RT_OK : rt_catalog_parse(catalog);
        if (status == RT_INVALID)
            return rt_fail(&plan->error, RT_PEER_LOST, "it sent a malformed catalog");
        if (status != RT_OK)
            return rt_fail(&plan->error, status, "no memory for a catalog");
        plan->shares[plan->culprit].catalog = catalog;
    }
    return RT_OK;
}

static rt_status make_plan(rt_fetch_job *self)
{
    rt_plan *plan = &self->plan;
    rt_status status = parse_catalogs(self);
    if (status != RT_OK)
        return status;
    status = rt_plan_make(plan);
    for (size_t index = 0; index < self->count && status == RT_OK; index++) {
        const rt_numbers *pieces = &plan->shares[index].ours;
        rt_origin *source = &self->sources[index];
        if (pieces->count)
            status = rt_shards_draft(&plan->target, pieces->items, pieces->count,
                                     &source->conversation, &source->draft, &plan->error);
    }
    if (!(self->result = rt_result_describe(plan, status, self->step)))
        return rt_fail(&plan->error, RT_NO_MEMORY, "no memory for a result");
    return status;
}

static void task(rt_job *job)
{
    rt_fetch_job *self = fetch_of(job);
    if (self->state == RT_FETCH_PREPARING)
        rt_shards_poll(&self->plan.target, self->giving_up);
    else
        self->planned = make_plan(self);
}

/* ---- Reading ---- */

static void start_reading(rt_fetch_job *self)
{
    rt_error *error = &self->plan.error;
    self->state = RT_FETCH_READING;
    if (self->planned == RT_PEER_LOST)
        refuse(self, &self->sources[self->plan.culprit], error->text);
    else if (self->planned != RT_OK)
        fail(self, &self->sources[self->plan.culprit], self->planned, error->text);
    EACH_SOURCE(source, self)
    {
        rt_conversation *conversation = &source->conversation;
        if (source->catalog->holdings)
            rt_fetcher_remember(self->fetcher, conversation->peer, &self->key, source->catalog);
        if (self->failure || !source->draft.transfer) {
            rt_draft_close(&source->draft);
            dismiss(source);
            continue;
        }
        rt_status status = rt_conversation_post_data(conversation, &source->draft, error);
        if (status != RT_OK)
            fail(self, source, status, error->text);
        source->state = RT_ORIGIN_READ;
        source->due = RT_NOTE_READ;
    }
}

static void fail_for_closing(rt_fetch_job *self, const rt_origin *source)
{
    rt_error detail;
    rt_fail(&detail, RT_OK, "the publisher closed step %" PRIu64 " before it had been read",
            self->step);
    fail(self, source, RT_WITHDRAWN, detail.text);
}

/* Returns a source whose data has yet to end, or NULL. */
static const rt_origin *check_data(rt_fetch_job *self)
{
    const rt_origin *awaited = NULL;
    EACH_SOURCE(source, self)
    {
        const rt_transfer *data = source->conversation.data;
        if (source->state != RT_ORIGIN_READ || !data)
            continue;
        const rt_op *op = &data->payload.op;
        if (rt_is_pending(data))
            awaited = awaited ?: source;
        else if (op->status == RT_WITHDRAWN)
            fail_for_closing(self, source);
        else if (op->status == RT_MISMATCH || (op->status == RT_OK && op->found.length))
            refuse(self, source, "it sent other data than was asked for");
        else if (op->status != RT_OK)
            fail(self, source, op->status, op->detail);
        else
            dismiss(source);
    }
    return awaited;
}

/* ---- Messages ---- */

static const char *on_note(rt_fetch_job *self, rt_origin *source, const rt_note *note,
                           rt_bytes body)
{
    if (source->state == RT_ORIGIN_ENDED) {
        source->silent = note->type == RT_NOTE_BYE;
        return NULL;
    }
    if (source->state != RT_ORIGIN_READ)
        return rt_agreement_hear(self, source, note, body);
    rt_error detail;
    rt_fail(&detail, RT_OK, "the publisher could not send it: %.*s", (int)rt_min(body.length, 400),
            body.data);
    if (note->type == RT_NOTE_FAILED)
        fail(self, source, note->number == RT_NO_MEMORY ? RT_NO_MEMORY : RT_GPU_FAILED,
             detail.text);
    else if (note->type != RT_NOTE_REVOKED)
        return "it sent a message of a fetch out of turn";
    else
        fail_for_closing(self, source);
    return NULL;
}

/* Data may still be landing from a publisher that has left, and then it decides the outcome. */
static void on_silence(rt_fetch_job *self, rt_origin *source, rt_status status)
{
    const rt_conversation *conversation = &source->conversation;
    source->silent = true;
    if (source->state < RT_ORIGIN_READ || (source->state == RT_ORIGIN_READ && conversation->broken))
        fail(self, source, status == RT_WITHDRAWN ? RT_PEER_LOST : status,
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
        fail(self, NULL, out->status, out->error.text);
    if (!self->failure) {
        rt_agreement_begin(self);
        return true;
    }
    EACH_SOURCE(source, self)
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
    const rt_origin *awaited = check_data(self);
    if (!self->failure && awaited)
        blame(self, awaited);
    if (!self->failure && (awaited || self->state != RT_FETCH_READING))
        return;
    bool busy = false;
    EACH_SOURCE(source, self)
    {
        dismiss(source);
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
    EACH_SOURCE(source, self)
    {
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
        fail(self, NULL, RT_CLOSED, NULL);
    if (self->state == RT_FETCH_PREPARING && !prepare(self))
        return;
    if (self->state == RT_FETCH_PLANNED)
        start_reading(self);
    EACH_SOURCE(source, self)
    hear(self, source);
    if (self->state == RT_FETCH_AGREEING && !self->failure)
        agree(self);
    if (job->has_task)
        return;
    if (job->proxy)
        conclude(self);
    bool over = !job->proxy;
    EACH_SOURCE(source, self)
    {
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
    EACH_SOURCE(source, self)
    ends = ends || (kind == RT_CANCEL_STALLED && has_stalled(self, source));
    if (ends)
        fail(self, NULL, RT_CANCELLED, NULL);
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
