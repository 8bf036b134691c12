/* Tells of transfers that have ended: their waiters, and completion queues. */
#include "worker/ending.h"

#include "worker/job.h"
#include "worker/progress.h"
#include "worker/report.h"
#include "worker/totals.h"

struct rt_cq {
    rt_engine *engine;
    bool passive;
    bool woken;
    rt_list pending;
    rt_list ended;
};

void rt_transfer_free(rt_transfer *transfer)
{
    rt_payload *payload = &transfer->payload;
    if (payload->region)
        rt_region_release(payload->region);
    rt_layout_free(&payload->op.layout);
    rt_protocol_clear(&transfer->engine->mover.protocol, &payload->op);
    if (transfer->guest)
        transfer->guest->ended_transfers--;
    free(transfer->outcome);
    free(transfer);
}

static bool is_failure_to_report(const rt_op *op)
{
    return op->sending && op->status != RT_OK && op->status != RT_ABORTED &&
           op->status != RT_CANCELLED;
}

static void wake_waiter_of(rt_cq *cq)
{
    if (cq->passive)
        rt_wake(&cq->engine->callers.listeners, NULL);
    else
        rt_wake_callers(cq->engine, NULL);
}

static bool is_in_a_cq(const rt_transfer *transfer)
{
    return transfer->entries[false].cq || transfer->entries[true].cq;
}

static void queue_completion(rt_cq_entry *entry)
{
    if (!entry->cq)
        return;
    rt_list_remove(&entry->node);
    rt_list_append(&entry->cq->ended, &entry->node);
    wake_waiter_of(entry->cq);
}

void rt_transfer_ended(rt_mover *mover, rt_payload *payload)
{
    rt_engine *engine = rt_engine_of(mover);
    rt_transfer *transfer = RT_OWNER(payload, rt_transfer, payload);
    rt_op *op = &payload->op;
    rt_list_remove(&transfer->queue);
    /* The owner of a promised send may release it without another look. */
    if ((transfer->released || op->promised) && is_failure_to_report(op))
        rt_note_undelivered(engine, op);
    if (op->peer >= mover->options.size) {
        transfer->guest = rt_peer_at(engine, op->peer);
        transfer->guest->ended_transfers++;
    }
    /* A goodbye may have waited for it. */
    if (op->peer != RT_ANY_PEER && rt_protocol_is_parting(&mover->protocol, op->peer))
        rt_peer_touch(engine, rt_peer_at(engine, op->peer));
    if (engine->trace.on)
        rt_trace_transfer(engine, transfer, op->status);
    if (!transfer->job) {
        /* An unlisted transfer began under a job, which has let go of it, so it was not counted. */
        if (!transfer->unlisted)
            rt_count_transfer_end(transfer, rt_operation_of(transfer));
        rt_transfer_announce(transfer);
        return;
    }
    rt_job *job = transfer->job;
    transfer->status = op->status;
    job->pending--;
    if (op->status != RT_OK && op->status != RT_MISMATCH && !job->failed)
        job->failed = transfer;
    rt_job_kick(engine, job);
}

void rt_transfer_announce(rt_transfer *transfer)
{
    rt_engine *engine = transfer->engine;
    const rt_op *op = &transfer->payload.op;
    engine->completions++;
    engine->failures += op->status != RT_OK;
    rt_wake_callers(engine, transfer);

    if (is_in_a_cq(transfer)) {
        queue_completion(&transfer->entries[false]);
        queue_completion(&transfer->entries[true]);
    } else if (transfer->released) {
        rt_transfer_free(transfer);
        return;
    }
    /* Last, since the owner may now free it without the lock. */
    transfer->status = op->status;
    rt_wake_across_engines();
}

void rt_transfer_release(rt_transfer *transfer)
{
    rt_engine *engine = transfer->engine;
    if (engine->inert)
        return;
    if (transfer->status != RT_PENDING && !transfer->had_cq) {
        rt_transfer_free(transfer);
        return;
    }
    rt_lock(engine);
    transfer->released = true;
    if (transfer->status != RT_PENDING && !is_in_a_cq(transfer))
        rt_transfer_free(transfer);
    rt_unlock(engine);
}

/* ---- Completion queues ---- */

rt_cq *rt_cq_open(rt_engine *engine, bool passive)
{
    rt_cq *cq = malloc(sizeof *cq);
    if (!cq)
        return NULL;
    *cq = (rt_cq){.engine = engine, .passive = passive};
    rt_list_init(&cq->pending);
    rt_list_init(&cq->ended);
    return cq;
}

static bool is_over(const rt_engine *engine)
{
    return engine->mover.closed && !rt_engine_is_busy(engine);
}

bool rt_cq_add(rt_cq *cq, rt_transfer *transfer, void *context)
{
    rt_engine *engine = cq->engine;
    if (engine->inert)
        return false;
    rt_lock(engine);
    bool added = !is_over(engine);
    if (added) {
        rt_cq_entry *entry = &transfer->entries[cq->passive];
        if (entry->cq)
            rt_list_remove(&entry->node);
        *entry = (rt_cq_entry){.cq = cq, .context = context};
        rt_list_append(&cq->pending, &entry->node);
        transfer->had_cq = true;
        if (transfer->status != RT_PENDING)
            queue_completion(entry);
    }
    rt_unlock(engine);
    return added;
}

/* Takes the first entry of one of the queue's lists out of the queue, and returns its context. */
static void *take_first(rt_cq *cq, rt_list *list)
{
    rt_cq_entry *entry = RT_OWNER(list->next, rt_cq_entry, node);
    rt_transfer *transfer = RT_OWNER(entry - cq->passive, rt_transfer, entries);
    void *context = entry->context;
    entry->cq = NULL;
    rt_list_remove(&entry->node);
    if (transfer->released && transfer->status != RT_PENDING && !is_in_a_cq(transfer))
        rt_transfer_free(transfer);
    return context;
}

static bool has_news(void *context)
{
    const rt_cq *cq = context;
    return !rt_list_empty(&cq->ended) || cq->woken || is_over(cq->engine);
}

int rt_cq_wait(rt_cq *cq, void **contexts, int capacity, double timeout)
{
    rt_engine *engine = cq->engine;
    if (engine->inert)
        return -1;
    double deadline = rt_now() + timeout;
    int count = 0;
    rt_lock(engine);
    if (!cq->passive)
        rt_wait_until(engine, has_news, cq, NULL, timeout);
    while (cq->passive && !has_news(cq) && rt_now() < deadline)
        rt_sleep_in(engine, &engine->callers.listeners, NULL, deadline);
    cq->woken = false;
    while (count < capacity && !rt_list_empty(&cq->ended))
        contexts[count++] = take_first(cq, &cq->ended);
    bool over = count == 0 && is_over(engine);
    rt_unlock(engine);
    return over ? -1 : count;
}

void rt_cq_wake(rt_cq *cq)
{
    if (cq->engine->inert)
        return;
    rt_lock(cq->engine);
    cq->woken = true;
    wake_waiter_of(cq);
    rt_unlock(cq->engine);
}

void rt_cq_close(rt_cq *cq)
{
    rt_engine *engine = cq->engine;
    if (engine->inert)
        return;
    rt_lock(engine);
    while (!rt_list_empty(&cq->ended))
        take_first(cq, &cq->ended);
    while (!rt_list_empty(&cq->pending))
        take_first(cq, &cq->pending);
    rt_unlock(engine);
    free(cq);
}
