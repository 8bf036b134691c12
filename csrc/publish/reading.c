/* Once a fetch's sources agree: plans what each is to send, and receives that. */
#include <inttypes.h>

#include "publish/fetcher.h"

/* ---- Planning, without the lock ---- */

static rt_status parse_catalogs(rt_fetch_job *fetch)
{
    rt_plan *plan = &fetch->plan;
    for (plan->culprit = 0; plan->culprit < fetch->count; plan->culprit++) {
        rt_catalog *catalog = fetch->sources[plan->culprit].catalog;
        rt_status status = catalog->holdings ? RT_OK : rt_catalog_parse(catalog);
        if (status == RT_INVALID)
            return rt_fail(&plan->error, RT_PEER_LOST, "it sent a malformed catalog");
        if (status != RT_OK)
            return rt_fail(&plan->error, status, "no memory for a catalog");
        plan->shares[plan->culprit].catalog = catalog;
    }
    return RT_OK;
}

rt_status rt_reading_plan(rt_fetch_job *fetch)
{
    rt_plan *plan = &fetch->plan;
    rt_status status = parse_catalogs(fetch);
    if (status != RT_OK)
        return status;
    status = rt_plan_make(plan);
    for (size_t index = 0; index < fetch->count && status == RT_OK; index++) {
        const rt_numbers *pieces = &plan->shares[index].ours;
        rt_origin *source = &fetch->sources[index];
        if (pieces->count)
            status = rt_shards_draft(&plan->target, pieces->items, pieces->count,
                                     &source->conversation, &source->draft, &plan->error);
    }
    if (!(fetch->result = rt_result_describe(plan, status, fetch->step)))
        return rt_fail(&plan->error, RT_NO_MEMORY, "no memory for a result");
    return status;
}

/* ---- Reading ---- */

/* For a protocol error. */
static void refuse(rt_fetch_job *fetch, rt_origin *source, const char *reason)
{
    rt_conversation_break(&source->conversation, reason);
    rt_fetch_fail(fetch, source, RT_PEER_LOST, reason);
}

void rt_reading_begin(rt_fetch_job *fetch)
{
    rt_error *error = &fetch->plan.error;
    fetch->state = RT_FETCH_READING;
    if (fetch->planned == RT_PEER_LOST)
        refuse(fetch, &fetch->sources[fetch->plan.culprit], error->text);
    else if (fetch->planned != RT_OK)
        rt_fetch_fail(fetch, &fetch->sources[fetch->plan.culprit], fetch->planned, error->text);
    RT_EACH_SOURCE (source, fetch) {
        rt_conversation *conversation = &source->conversation;
        if (source->catalog->holdings)
            rt_fetcher_remember(fetch->fetcher, conversation->peer, &fetch->key, source->catalog);
        if (fetch->failure || !source->draft.transfer) {
            rt_draft_close(&source->draft);
            rt_origin_end(source);
            continue;
        }
        rt_status status = rt_conversation_post_data(conversation, &source->draft, error);
        if (status != RT_OK)
            rt_fetch_fail(fetch, source, status, error->text);
        source->state = RT_ORIGIN_READ;
        source->due = RT_NOTE_READ;
    }
}

void rt_reading_fail_for_closing(rt_fetch_job *fetch, const rt_origin *source)
{
    rt_error detail;
    rt_fail(&detail, RT_OK, "the publisher closed step %" PRIu64 " before it had been read",
            source->step);
    rt_fetch_fail(fetch, source, RT_WITHDRAWN, detail.text);
}

const rt_origin *rt_reading_advance(rt_fetch_job *fetch)
{
    const rt_origin *awaited = NULL;
    RT_EACH_SOURCE (source, fetch) {
        const rt_transfer *data = source->conversation.data;
        if (source->state != RT_ORIGIN_READ || !data)
            continue;
        const rt_op *op = &data->payload.op;
        if (rt_is_pending(data))
            awaited = awaited ?: source;
        else if (op->status == RT_WITHDRAWN)
            rt_reading_fail_for_closing(fetch, source);
        else if (op->status == RT_MISMATCH || (op->status == RT_OK && op->found.length))
            refuse(fetch, source, "it sent other data than was asked for");
        else if (op->status != RT_OK)
            rt_fetch_fail(fetch, source, op->status, op->detail);
        else
            rt_origin_end(source);
    }
    return awaited;
}

const char *rt_reading_hear(rt_fetch_job *fetch, const rt_origin *source, const rt_note *note,
                            rt_bytes body)
{
    rt_error detail;
    rt_fail(&detail, RT_OK, "the publisher could not send it: %.*s", (int)rt_min(body.length, 400),
            body.data);
    if (note->type == RT_NOTE_FAILED)
        rt_fetch_fail(fetch, source, note->number == RT_NO_MEMORY ? RT_NO_MEMORY : RT_GPU_FAILED,
                      detail.text);
    else if (note->type != RT_NOTE_REVOKED)
        return "it sent a message of a fetch out of turn";
    else
        rt_reading_fail_for_closing(fetch, source);
    return NULL;
}
