/* Starts and cancels transfers, and tells what became of them. */
#include "memory/description.h"
#include "rdma_transport_gpu.h"
#include "worker/ending.h"
#include "worker/progress.h"
#include "worker/report.h"
#include "worker/threads.h"

/* In a larger cluster a receive from anyone would build a full mesh, so only senders dial. */
enum {
    FEW_MEMBERS = 9,
    /* A card is through with this long before the background thread would look by itself. */
    WORTH_URGING = 1 << 20,
};

static rt_status check(const rt_engine *engine, int peer, const rt_key *key, rt_error *error)
{
    if (engine->inert)
        return rt_fail(error, RT_CLOSED, "an endpoint cannot be used in the child of a fork");
    if (peer < RT_ANY_PEER || peer >= engine->peer_count)
        return rt_fail(error, RT_INVALID, "there is no rank %d", peer);
    if (key->text.length == 0 || key->text.length > RT_MAX_KEY || key->scope.length > RT_MAX_SCOPE)
        return rt_fail(error, RT_INVALID, "a key has 1 to %d bytes, and a scope at most %d",
                       RT_MAX_KEY, RT_MAX_SCOPE);
    return RT_OK;
}

static rt_status describe(rt_transfer *transfer, const rt_tensor *tensor, char *text, size_t length,
                          rt_error *error)
{
    rt_op *op = &transfer->payload.op;
    rt_status status = rt_description_write(tensor, text, error);
    if (status != RT_OK)
        return status;
    op->description = (rt_bytes){text, length};
    if (!rt_layout_init(&op->layout, tensor, op->description))
        return rt_fail(error, RT_NO_MEMORY, "no memory for a transfer");
    if (rt_layout_is_flat(&op->layout) && op->layout.size > RT_SMALL_SIZE)
        transfer->payload.region = rt_region_find(op->layout.flat, op->layout.size, !op->sending);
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
                         const rt_tensor *tensor, rt_status *status, rt_error *error)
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
        .payload.op = {.sending = sending, .peer = peer},
        .engine = engine,
        .status = RT_PENDING,
        .started = rt_now(),
    };
    char *cursor = transfer->text;
    transfer->payload.op.key = rt_key_put(&cursor, key);
    transfer->payload.op.key.step = key->has_step ? key->step : 0;
    if (tensor && (*status = describe(transfer, tensor, cursor, length, error)) != RT_OK) {
        free(transfer);
        return NULL;
    }
    return transfer;
}

/* Finds what of the tensor is on a GPU, and notes the work that is queued on its streams. */
static rt_status find_on_gpu(rt_payload *payload, const rt_tensor *tensor, const uintptr_t *streams,
                             rt_gpu_tensor *found, rt_error *error)
{
    rt_layout *layout = &payload->op.layout;
    rt_expect_delay();
    rt_status status =
        rt_gpu_tensor_open(found, tensor, streams, payload->op.description, layout, error);
    if (status != RT_OK || !layout->on_gpu)
        return status;
    rt_region_release(payload->region);
    payload->region = NULL;
    if (rt_layout_is_flat(layout) && found->allocation.exportable)
        payload->region = rt_region_find_in(found->allocation.id, layout->flat, layout->size,
                                            !payload->op.sending);
    return RT_OK;
}

static rt_status link_to_self(rt_engine *engine, rt_error *error)
{
    rt_peer *self = rt_peer_at(engine, engine->mover.options.rank);
    if (self->link.lane || engine->mover.protocol.closing)
        return RT_OK;
    rt_lane *lane =
        rt_transport_find("self")->open(&engine->poller, &(rt_lane_options){.socket = -1}, error);
    rt_attachment terms = {.headers_seen = rt_member_of(engine, self)->headers_seen};
    return lane ? rt_peer_attach(engine, self, lane, &terms, error) : RT_UNAVAILABLE;
}

static rt_status admit(rt_engine *engine, rt_payload *payload, const rt_gpu_tensor *found,
                       rt_error *error)
{
    const rt_op *op = &payload->op;
    bool to_self = op->sending && op->peer == engine->mover.options.rank;
    rt_status status = to_self ? link_to_self(engine, error) : RT_OK;
    if (status != RT_OK || !op->layout.on_gpu)
        return status;
    if (engine->mover.closed)
        return rt_fail(error, RT_CLOSED, "the endpoint is closed");
    if (!rt_gpu_thread_serve(&engine->mover) ||
        !rt_payload_adopt_gpu(&engine->mover, payload, found))
        return rt_fail(error, RT_NO_MEMORY, "no thread can be started for GPU tensors");
    return RT_OK;
}

/* Makes a transfer, and unless that fails, takes the lock. */
static rt_transfer *open_transfer(rt_engine *engine, bool sending, int peer, const rt_key *key,
                                  const rt_tensor *tensor, const uintptr_t *streams,
                                  rt_status *status, rt_error *error)
{
    rt_gpu_tensor found = {0};
    rt_transfer *transfer = make(engine, sending, peer, key, tensor, status, error);
    if (!transfer)
        return NULL;
    if (!streams ||
        (*status = find_on_gpu(&transfer->payload, tensor, streams, &found, error)) == RT_OK) {
        rt_lock(engine);
        if ((*status = admit(engine, &transfer->payload, &found, error)) == RT_OK)
            return transfer;
        rt_flush_and_unlock(engine);
    }
    rt_gpu_tensor_close(&found);
    rt_transfer_free(transfer);
    return NULL;
}

static void begin(rt_engine *engine, rt_transfer *transfer)
{
    rt_list_append(&engine->pending, &transfer->queue);
    atomic_store_explicit(&engine->background.posts, engine->background.posts + 1,
                          memory_order_relaxed);
    if (engine->trace.on)
        rt_trace_transfer(engine, transfer, RT_PENDING);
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

/* If so, the state machine ends the send at once, either way. */
static bool goes_whole(const rt_engine *engine, const rt_op *send)
{
    return rt_member_at(&engine->mover.protocol, send->peer)->state == RT_MEMBER_LINKED &&
           rt_protocol_fits_eager(&engine->mover.protocol, send);
}

bool rt_send_at_once(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *tensor)
{
    char description[16 + 8 * RT_MAX_DIMENSIONS];
    size_t length;
    rt_error error;
    if (tensor->form != RT_ARRAY || tensor->count != 1 || tensor->parts->strides ||
        peer == RT_ANY_PEER || peer == engine->mover.options.rank ||
        check(engine, peer, key, &error) != RT_OK ||
        rt_description_measure(tensor, &length, &error) != RT_OK)
        return false;
    /* The hold keeps it from being concluded, so of the rest only these fields are read. */
    rt_payload payload;
    payload.holds = 1;
    payload.pipeline = NULL;
    rt_op *op = &payload.op;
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
        rt_protocol_send(&engine->mover.protocol, op);
    rt_flush_and_unlock(engine);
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
    rt_transfer *transfer = open_transfer(engine, true, index, key, tensor, streams, status, error);
    if (!transfer)
        return NULL;
    rt_peer *peer = rt_peer_at(engine, index);
    /* An offer, or credits for eager tensors, may be waiting to be read. */
    if (peer->link.lane && !rt_protocol_fits_eager(&engine->mover.protocol, &transfer->payload.op))
        poll_now(engine, peer, transfer->started);
    begin(engine, transfer);
    if (rt_cork_wanted(engine, peer, transfer->started) &&
        goes_whole(engine, &transfer->payload.op)) {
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

static void want_sources(rt_engine *engine, int source)
{
    if (source != RT_ANY_PEER && source != engine->mover.options.rank)
        rt_peer_want(engine, rt_peer_at(engine, source));
    if (source != RT_ANY_PEER || engine->mover.options.size > FEW_MEMBERS)
        return;
    for (int index = 0; index < engine->mover.options.size; index++) {
        if (index != engine->mover.options.rank)
            rt_peer_want(engine, rt_peer_at(engine, index));
    }
}

static rt_transfer *receive(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *out,
                            const uintptr_t *streams, uint64_t dtypes, rt_status *status,
                            rt_error *error)
{
    rt_transfer *transfer = open_transfer(engine, false, peer, key, out, streams, status, error);
    if (!transfer)
        return NULL;
    transfer->payload.op.dtypes = dtypes;
    begin(engine, transfer);
    rt_protocol_receive(&engine->mover.protocol, &transfer->payload.op);
    if (transfer->payload.op.state == RT_OP_WAITING)
        want_sources(engine, peer);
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
