/* Gets a lease on one and the same step from every source of a fetch. */
#include <inttypes.h>
#include <math.h>

#include "publish/fetcher.h"
#include "worker/lock.h"

/* How long leases are kept while another source lags, since each may be holding up a `close`. */
static const double patience = 2;

/* An ASK gives up the last lease too. */
static void ask(rt_fetch_job *fetch, rt_origin *source)
{
    const rt_catalog *known = source->catalog;
    source->ask = (rt_note){
        .type = RT_NOTE_ASK,
        .round = source->ask.round + 1,
        .number = fetch->step,
        .known = known && known->holdings ? known->digest : (rt_digest){{0}},
        .scope_length = fetch->key.scope.length,
    };
    source->state = RT_ORIGIN_ASKED;
    source->due = RT_NOTE_ASK;
}

void rt_agreement_begin(rt_fetch_job *fetch)
{
    fetch->state = RT_FETCH_AGREEING;
    fetch->step = fetch->key.step;
    fetch->retry_at = INFINITY;
    RT_EACH_SOURCE (source, fetch) {
        rt_conversation *conversation = &source->conversation;
        source->catalog = rt_fetcher_recall(fetch->fetcher, conversation->peer, &fetch->key);
        rt_conversation_begin(conversation);
        rt_conversation_listen(conversation);
        rt_conversation_say(conversation,
                            (rt_note){.type = RT_NOTE_OPEN, .number = conversation->id},
                            (rt_bytes){0});
        ask(fetch, source);
    }
}

static const char *on_lease(rt_origin *source, uint64_t step, rt_bytes catalog)
{
    if (step < source->ask.number || (!catalog.length && !source->catalog))
        return "it granted a lease on a step that is too old, or without a catalog";
    if (catalog.length) {
        rt_catalog_release(source->catalog);
        if (!(source->catalog = rt_catalog_copy(catalog)))
            return "there was no memory for its catalog";
    }
    source->state = RT_ORIGIN_LEASED;
    return NULL;
}

const char *rt_agreement_hear(rt_fetch_job *fetch, rt_origin *source, const rt_note *note,
                              rt_bytes body)
{
    if (note->round != source->ask.round)
        return NULL;
    source->step = note->number;
    switch (note->type) {
    case RT_NOTE_UNPUBLISHED:
        source->state = RT_ORIGIN_UNPUBLISHED;
        return NULL;
    case RT_NOTE_WAITING:
        source->state = RT_ORIGIN_WAITING;
        return NULL;
    case RT_NOTE_LEASE:
        return on_lease(source, note->number, body);
    case RT_NOTE_REVOKED:
        rt_reading_fail_for_closing(fetch, source);
        return NULL;
    }
    return "it sent a message of a fetch out of turn";
}

/* The highest step that is leased, or the one after any that a source has closed since. */
static uint64_t least_common_step(rt_fetch_job *fetch, bool *any_lease)
{
    uint64_t step = fetch->step, passed = 0;
    RT_EACH_SOURCE (it, fetch) {
        *any_lease |= it->state == RT_ORIGIN_LEASED;
        if (it->state == RT_ORIGIN_LEASED)
            step = rt_max(step, it->step);
        else if (it->state == RT_ORIGIN_WAITING)
            passed = rt_max(passed, it->step + 1);
    }
    return *any_lease ? rt_max(step, passed) : step;
}

const rt_origin *rt_agreement_advance(rt_fetch_job *fetch)
{
    bool any_lease = false, agreed = true;
    uint64_t step = least_common_step(fetch, &any_lease);
    double now = rt_now();
    if (step > fetch->step || (any_lease && isinf(fetch->retry_at)))
        fetch->retry_at = now + patience;
    RT_EACH_SOURCE (it, fetch)
        agreed &= it->state == RT_ORIGIN_LEASED && it->step == step;
    /* Starting again from the caller's step also follows publishers that have gone back. */
    bool restarts = !agreed && now >= fetch->retry_at;
    fetch->step = restarts ? fetch->key.step : step;
    if (restarts || agreed)
        fetch->retry_at = INFINITY;
    rt_job_set_deadline(fetch->fetcher->engine, &fetch->job, fetch->retry_at);

    /* One that has answered that it has nothing is the likelier cause of a long wait. */
    const rt_origin *awaited = NULL;
    RT_EACH_SOURCE (it, fetch) {
        if (it->state == RT_ORIGIN_LEASED ? restarts || it->step < step
                                          : it->ask.number > fetch->step)
            ask(fetch, it);
        if (it->state != RT_ORIGIN_LEASED &&
            (!awaited || (awaited->state == RT_ORIGIN_ASKED && it->state != RT_ORIGIN_ASKED)))
            awaited = it;
    }
    return awaited;
}

static bool explain(const rt_fetch_job *fetch, int peer, rt_error *text)
{
    const rt_origin *source = fetch->sources;
    while (source->conversation.peer != peer)
        source++;
    if (source->state == RT_ORIGIN_UNPUBLISHED)
        rt_fail(text, RT_OK, "It has not published that key");
    else if (source->state != RT_ORIGIN_WAITING)
        return false;
    else if (source->step >= source->ask.number)
        rt_fail(text, RT_OK, "It has closed its last version, step %" PRIu64, source->step);
    else
        rt_fail(
            text, RT_OK, "Its last version is step %" PRIu64 ", and %s step %" PRIu64 " or later",
            source->step, fetch->step > fetch->key.step ? "the other sources need" : "this needs",
            fetch->step);
    return true;
}

bool rt_fetch_explain(rt_transfer *proxy, rt_error *explanation)
{
    if (rt_transfer_status(proxy) != RT_PENDING)
        return false;
    rt_lock(proxy->engine);
    bool explained = proxy->proxy_of && explain(RT_OWNER(proxy->proxy_of, rt_fetch_job, job),
                                                proxy->payload.op.peer, explanation);
    rt_unlock(proxy->engine);
    return explained;
}
