/* Starts and cancels transfers, and tells what became of them. */
#include "rdma_transport_gpu.h"
#include "worker/draft.h"
#include "worker/ending.h"
#include "worker/job.h"
#include "worker/progress.h"
#include "worker/threads.h"
#include "worker/totals.h"

enum {
    /* A card is through with this long before the background thread would look by itself. */
    WORTH_URGING = 1 << 20,
};

/* Makes a transfer, and unless that fails, takes the lock. */
static rt_transfer *open_transfer(rt_engine *engine, bool sending, int peer, const rt_key *key,
                                  const rt_tensor *tensor, const uintptr_t *streams,
                                  rt_status *status, rt_error *error)
{
    rt_draft draft;
    if ((*status = rt_draft_open(&draft, engine, sending, peer, key, tensor, streams, error)))
        return NULL;
    rt_lock(engine);
    if ((*status = rt_draft_admit(&draft, error)) == RT_OK)
        return draft.transfer;
    rt_flush_and_unlock(engine);
    rt_draft_close(&draft);
    return NULL;
}

static void poll_now(rt_engine *engine, rt_peer *peer, double now)
{
    rt_peer_activate(peer);
    rt_progress(engine, now);
}

/*
 * The first registration or copy is the caller's work: left to the background, the offer or the
 * first write would be late. That thread does the rest, if the caller goes off to compute.
 */
static void set_going(rt_engine *engine, const rt_transfer *transfer)
{
    const rt_op *op = &transfer->payload.op;
    rt_flush(engine);
    /* A send may need two: registering a bounce buffer, and filling it. */
    if (op->sending && rt_run_task(engine, transfer))
        rt_run_task(engine, transfer);
    else if (!op->sending && transfer->payload.holds && !op->layout.on_gpu)
        rt_run_task(engine, NULL);
    const rt_lane *lane = op->peer == RT_ANY_PEER ? NULL : rt_peer_at(engine, op->peer)->link.lane;
    if (lane && lane->can.puts && op->layout.size >= WORTH_URGING && op->state != RT_OP_ENDED)
        rt_background_urge(engine);
}

bool rt_send_at_once(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *tensor)
{
    if (engine->inert)
        return false;
    rt_lock(engine);
    bool sent = rt_post_at_once(engine, peer, key, tensor);
    if (sent)
        rt_count_send_at_once(engine);
    rt_flush_and_unlock(engine);
    return sent;
}

rt_transfer *rt_send(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *tensor,
                     rt_status *status, rt_error *error)
{
    return rt_gpu_send(engine, peer, key, tensor, NULL, status, error);
}

rt_transfer *rt_gpu_send(rt_engine *engine, int index, const rt_key *key, const rt_tensor *tensor,
                         const uintptr_t *streams, rt_status *status, rt_error *error)
{
    if (index == RT_ANY_PEER) {
        *status = rt_fail(error, RT_INVALID, "a send must name its peer");
        return NULL;
    }
    rt_transfer *transfer = open_transfer(engine, true, index, key, tensor, streams, status, error);
    if (!transfer)
        return NULL;
    rt_peer *peer = rt_peer_at(engine, index);
    /* An offer, or credits for eager tensors, may be waiting to be read. */
    if (peer->link.lane && !rt_protocol_fits_eager(&engine->mover.protocol, &transfer->payload.op))
        poll_now(engine, peer, transfer->started);
    rt_transfer_begin(transfer);
    if (rt_cork_wanted(engine, peer, transfer->started) &&
        rt_goes_whole(engine, &transfer->payload.op)) {
        transfer->payload.holds++;
        rt_protocol_send(&engine->mover.protocol, &transfer->payload.op);
        rt_cork_hold(engine, transfer);
        rt_cork_unlock(engine);
        return transfer;
    }
    rt_protocol_send(&engine->mover.protocol, &transfer->payload.op);
    if (transfer->payload.op.state == RT_OP_QUEUED)
        rt_peer_want(engine, peer);
    if (index == engine->mover.options.rank)
        poll_now(engine, peer, transfer->started);
    set_going(engine, transfer);
    rt_unlock(engine);
    return transfer;
}

static rt_transfer *receive(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *out,
                            const uintptr_t *streams, uint64_t dtypes, rt_status *status,
                            rt_error *error)
{
    rt_transfer *transfer = open_transfer(engine, false, peer, key, out, streams, status, error);
    if (!transfer)
        return NULL;
    transfer->payload.op.dtypes = dtypes;
    rt_transfer_begin(transfer);
    rt_protocol_receive(&engine->mover.protocol, &transfer->payload.op);
    if (transfer->payload.op.state == RT_OP_WAITING)
        rt_want_sources(engine, peer);
    /* An offer can wait for its neighbours. A tensor that is being asked for cannot. */
    if (peer != RT_ANY_PEER && transfer->payload.op.state == RT_OP_WAITING &&
        !transfer->payload.holds && transfer->payload.op.layout.size < WORTH_URGING &&
        rt_cork_wanted(engine, rt_peer_at(engine, peer), transfer->started)) {
        rt_cork_unlock(engine);
        return transfer;
    }
    set_going(engine, transfer);
    rt_unlock(engine);
    return transfer;
}

rt_transfer *rt_receive(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *out,
                        uint64_t dtypes, rt_status *status, rt_error *error)
{
    return receive(engine, peer, key, out, NULL, dtypes, status, error);
}

rt_transfer *rt_gpu_receive(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *out,
                            const uintptr_t *streams, rt_status *status, rt_error *error)
{
    return receive(engine, peer, key, out, streams, RT_ALL_DTYPES, status, error);
}

rt_status rt_abort(rt_engine *engine, rt_bytes scope, uint64_t step, rt_bytes reason)
{
    if (scope.length > RT_MAX_SCOPE || reason.length > RT_MAX_REASON)
        return RT_INVALID;
    if (engine->inert)
        return RT_CLOSED;
    rt_status status = RT_CLOSED;
    rt_lock(engine);
    if (!engine->mover.protocol.closing)
        status =
            rt_protocol_abort(&engine->mover.protocol, scope, step, reason) ? RT_OK : RT_NO_MEMORY;
    rt_flush_and_unlock(engine);
    return status;
}

void rt_cancel_forced(rt_transfer *receive)
{
    if (rt_transfer_status(receive) != RT_PENDING)
        return;
    if (receive->is_proxy) {
        rt_job_cancel_proxy(receive, RT_CANCEL_FORCED);
        return;
    }
    rt_lock(receive->engine);
    receive->payload.op.forced = true;
    rt_protocol_cancel(&receive->engine->mover.protocol, &receive->payload.op, RT_CANCELLED);
    rt_flush_and_unlock(receive->engine);
}

rt_status rt_cancel(rt_transfer *transfer)
{
    rt_engine *engine = transfer->engine;
    rt_status status = rt_transfer_status(transfer);
    if (status != RT_PENDING)
        return status == RT_CANCELLED ? RT_CANCELLED : RT_OK;
    if (transfer->is_proxy)
        return rt_job_cancel_proxy(transfer, RT_CANCEL_ASKED);
    rt_lock(engine);
    rt_status outcome =
        rt_protocol_cancel(&engine->mover.protocol, &transfer->payload.op, RT_CANCELLED);
    /* An earlier call may have won, while a task still holds the memory. */
    if (transfer->payload.op.status == RT_CANCELLED)
        outcome = RT_CANCELLED;
    rt_flush_and_unlock(engine);
    return outcome;
}

/* ---- Results ---- */

rt_status rt_transfer_status(const rt_transfer *transfer)
{
    rt_status status = transfer->status;
    return status == RT_PENDING && transfer->engine->inert ? RT_CLOSED : status;
}

int rt_transfer_peer(const rt_transfer *transfer)
{
    if (rt_transfer_status(transfer) != RT_PENDING)
        return transfer->payload.op.peer;
    rt_lock(transfer->engine);
    int peer = transfer->payload.op.peer;
    rt_unlock(transfer->engine);
    return peer;
}

const char *rt_transfer_detail(const rt_transfer *transfer)
{
    return transfer->payload.op.detail;
}

rt_bytes rt_transfer_found(const rt_transfer *transfer)
{
    return transfer->payload.op.found;
}

rt_bytes rt_transfer_description(const rt_transfer *transfer)
{
    return transfer->payload.op.description;
}

rt_region *rt_transfer_take(rt_transfer *transfer)
{
    return rt_payload_take(&transfer->payload);
}
