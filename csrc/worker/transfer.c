/* Starts and cancels transfers, and tells what became of them. */
#include "memory/description.h"
#include "rdma_transport_gpu.h"
#include "worker/engine.h"

/* In a larger cluster a receive from anyone would build a full mesh, so only senders dial. */
enum {
    FEW_MEMBERS = 9
};

static rt_status check(const rt_engine *engine, int peer, const rt_key *key, rt_error *error)
{
    if (engine->inert)
        return rt_fail(error, RT_CLOSED, "an endpoint cannot be used in the child of a fork");
    if (peer < RT_ANY_PEER || peer >= engine->options.size)
        return rt_fail(error, RT_INVALID, "there is no rank %d", peer);
    if (key->text.length == 0 || key->text.length > RT_MAX_KEY || key->scope.length > RT_MAX_SCOPE)
        return rt_fail(error, RT_INVALID, "a key has 1 to %d bytes, and a scope at most %d",
                       RT_MAX_KEY, RT_MAX_SCOPE);
    return RT_OK;
}

static rt_status describe(rt_transfer *transfer, const rt_tensor *tensor, char *text, size_t length,
                          rt_error *error)
{
    rt_op *op = &transfer->op;
    rt_status status = rt_description_write(tensor, text, error);
    if (status != RT_OK)
        return status;
    op->description = (rt_bytes){text, length};
    if (!rt_layout_init(&op->layout, tensor, op->description))
        return rt_fail(error, RT_NO_MEMORY, "no memory for a transfer");
    if (rt_layout_is_flat(&op->layout) && op->layout.size > RT_SMALL_SIZE)
        transfer->region = rt_region_find(op->layout.flat, op->layout.size, !op->sending);
    return RT_OK;
}

/* A compiler clears a structure of this size with a string instruction, which is slow to start. */
static void init_op(rt_op *op, bool sending, int peer)
{
    static const rt_op blank;
    memcpy(op, &blank, sizeof *op);
    op->sending = sending;
    op->peer = peer;
}

static rt_transfer *make(rt_engine *engine, bool sending, int peer, const rt_key *key,
                         const rt_tensor *tensor, const uintptr_t *streams, rt_status *status,
                         rt_error *error)
{
    size_t length = 0;
    if ((*status = check(engine, peer, key, error)) != RT_OK ||
        (tensor && (*status = rt_description_measure(tensor, &length, error)) != RT_OK))
        return NULL;
    rt_transfer *transfer = malloc(sizeof *transfer + rt_key_length(key) + length);
    if (!transfer) {
        *status = rt_fail(error, RT_NO_MEMORY, "no memory for a transfer");
        return NULL;
    }
    *transfer = (rt_transfer){
        .op = {.sending = sending, .peer = peer},
        .engine = engine,
        .status = RT_PENDING,
        .started = rt_now(),
    };
    char *cursor = transfer->text;
    transfer->op.key = rt_key_put(&cursor, key);
    transfer->op.key.step = key->has_step ? key->step : 0;
    rt_list_init(&transfer->moving);
    if (tensor && (*status = describe(transfer, tensor, cursor, length, error)) != RT_OK) {
        free(transfer);
        return NULL;
    }
    if (streams && (*status = rt_pipeline_prepare(transfer, tensor, streams, error)) != RT_OK) {
        rt_transfer_free(transfer);
        return NULL;
    }
    return transfer;
}

/* For one that has not begun. Lets go of the lock. */
static rt_transfer *refuse(rt_transfer *transfer)
{
    rt_unlock(transfer->engine);
    if (transfer->pipeline)
        rt_pipeline_discard(transfer->pipeline);
    rt_transfer_free(transfer);
    return NULL;
}

void rt_transfer_free(rt_transfer *transfer)
{
    rt_region_release(transfer->region);
    rt_layout_free(&transfer->op.layout);
    rt_protocol_clear(&transfer->engine->protocol, &transfer->op);
    free(transfer);
}

static rt_status link_to_self(rt_engine *engine, rt_error *error)
{
    rt_peer *self = &engine->peers[engine->options.rank];
    if (self->link || engine->protocol.closing)
        return RT_OK;
    rt_link *link = rt_shm_open_loop(error);
    rt_attachment terms = {.headers_seen = rt_member_of(engine, self)->headers_seen};
    return link ? rt_peer_attach(engine, self, link, &terms, error) : RT_UNAVAILABLE;
}

static void begin(rt_engine *engine, rt_transfer *transfer)
{
    rt_list_append(&engine->pending, &transfer->pending);
    atomic_store_explicit(&engine->posts, engine->posts + 1, memory_order_relaxed);
    if (engine->trace.on)
        rt_trace_transfer(engine, transfer, RT_PENDING);
}

static void poll_now(rt_engine *engine, rt_peer *peer, double now)
{
    rt_peer_wake(engine, peer);
    rt_progress(engine, now);
}

/* Registering is the caller's work: left to the background, the offer would be late. */
static void run_own_job(rt_engine *engine, const rt_transfer *transfer)
{
    if (transfer->holds && !transfer->pipeline)
        rt_job_run(engine);
}

/* If so, the state machine ends the send at once, either way. */
static bool goes_whole(const rt_engine *engine, const rt_op *send)
{
    return rt_member_at(&engine->protocol, send->peer)->state == RT_MEMBER_LINKED &&
           rt_protocol_fits_eager(&engine->protocol, send);
}

bool rt_send_at_once(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *tensor)
{
    char description[16 + 8 * RT_MAX_DIMENSIONS];
    size_t length;
    rt_error error;
    if (tensor->form != RT_ARRAY || tensor->count != 1 || tensor->parts->strides ||
        peer == RT_ANY_PEER || peer == engine->options.rank ||
        check(engine, peer, key, &error) != RT_OK ||
        rt_description_measure(tensor, &length, &error) != RT_OK)
        return false;
    /* The hold keeps it from being published, so of the rest only these fields are read. */
    rt_transfer transfer;
    transfer.holds = 1;
    transfer.pipeline = NULL;
    rt_list_init(&transfer.moving);
    rt_op *op = &transfer.op;
    init_op(op, true, peer);
    op->key = *key;
    op->key.step = key->has_step ? key->step : 0;
    op->description = (rt_bytes){description, length};
    rt_description_write(tensor, description, &error);
    rt_layout_init(&op->layout, tensor, op->description);
    if (op->layout.size > RT_MAX_EAGER)
        return false;

    rt_lock(engine);
    bool tried = !engine->trace.on && goes_whole(engine, op);
    if (tried)
        rt_protocol_send(&engine->protocol, op);
    rt_unlock(engine);
    free(op->detail);
    return tried && op->status == RT_OK;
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
    rt_transfer *transfer = make(engine, true, index, key, tensor, streams, status, error);
    if (!transfer)
        return NULL;
    rt_peer *peer = &engine->peers[index];
    bool to_self = index == engine->options.rank;
    rt_lock(engine);
    if (to_self && (*status = link_to_self(engine, error)) != RT_OK)
        return refuse(transfer);
    if (transfer->pipeline && (*status = rt_pipeline_admit(transfer, error)) != RT_OK)
        return refuse(transfer);
    /* An offer, or credits for eager tensors, may be waiting to be read. */
    if (peer->link && !rt_protocol_fits_eager(&engine->protocol, &transfer->op))
        poll_now(engine, peer, transfer->started);
    begin(engine, transfer);
    if (rt_cork_wanted(engine, peer, transfer->started) && goes_whole(engine, &transfer->op)) {
        transfer->holds++;
        rt_protocol_send(&engine->protocol, &transfer->op);
        rt_cork_hold(engine, transfer);
        rt_cork_unlock(engine);
        return transfer;
    }
    rt_protocol_send(&engine->protocol, &transfer->op);
    if (transfer->op.state == RT_OP_QUEUED)
        rt_peer_want(engine, peer);
    if (to_self)
        poll_now(engine, peer, transfer->started);
    run_own_job(engine, transfer);
    rt_unlock(engine);
    return transfer;
}

static void want_sources(rt_engine *engine, int source)
{
    if (source != RT_ANY_PEER && source != engine->options.rank)
        rt_peer_want(engine, &engine->peers[source]);
    if (source != RT_ANY_PEER || engine->options.size > FEW_MEMBERS)
        return;
    for (int index = 0; index < engine->options.size; index++) {
        if (index != engine->options.rank)
            rt_peer_want(engine, &engine->peers[index]);
    }
}

static rt_transfer *receive(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *out,
                            const uintptr_t *streams, uint64_t dtypes, rt_status *status,
                            rt_error *error)
{
    rt_transfer *transfer = make(engine, false, peer, key, out, streams, status, error);
    if (!transfer)
        return NULL;
    transfer->op.dtypes = dtypes;
    rt_lock(engine);
    if (transfer->pipeline && (*status = rt_pipeline_admit(transfer, error)) != RT_OK)
        return refuse(transfer);
    begin(engine, transfer);
    rt_protocol_receive(&engine->protocol, &transfer->op);
    if (transfer->op.state == RT_OP_WAITING)
        want_sources(engine, peer);
    run_own_job(engine, transfer);
    /* An offer can wait for its neighbours. A tensor that is being asked for cannot. */
    if (peer != RT_ANY_PEER && transfer->op.state == RT_OP_WAITING &&
        rt_cork_wanted(engine, &engine->peers[peer], transfer->started))
        rt_cork_unlock(engine);
    else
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
    if (!engine->protocol.closing)
        status = rt_protocol_abort(&engine->protocol, scope, step, reason) ? RT_OK : RT_NO_MEMORY;
    rt_unlock(engine);
    return status;
}

void rt_cancel_forced(rt_transfer *receive)
{
    if (rt_transfer_status(receive) != RT_PENDING)
        return;
    rt_lock(receive->engine);
    receive->op.forced = true;
    rt_protocol_cancel(&receive->engine->protocol, &receive->op, RT_CANCELLED);
    rt_unlock(receive->engine);
}

rt_status rt_cancel(rt_transfer *transfer)
{
    rt_engine *engine = transfer->engine;
    rt_status status = rt_transfer_status(transfer);
    if (status != RT_PENDING)
        return status == RT_CANCELLED ? RT_CANCELLED : RT_OK;
    rt_lock(engine);
    rt_status outcome = rt_protocol_cancel(&engine->protocol, &transfer->op, RT_CANCELLED);
    /* An earlier call may have won, while a job still holds the memory. */
    if (transfer->op.status == RT_CANCELLED)
        outcome = RT_CANCELLED;
    rt_unlock(engine);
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
        return transfer->op.peer;
    rt_lock(transfer->engine);
    int peer = transfer->op.peer;
    rt_unlock(transfer->engine);
    return peer;
}

const char *rt_transfer_detail(const rt_transfer *transfer)
{
    return transfer->op.detail;
}

rt_bytes rt_transfer_found(const rt_transfer *transfer)
{
    return transfer->op.found;
}

rt_bytes rt_transfer_description(const rt_transfer *transfer)
{
    return transfer->op.description;
}

rt_region *rt_transfer_take(rt_transfer *transfer)
{
    rt_buffer *buffer = transfer->op.buffer;
    transfer->op.buffer = NULL;
    return buffer ? rt_region_of(buffer) : NULL;
}
