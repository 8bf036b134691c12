/* Makes transfers, and posts those of jobs. */
#include "worker/draft.h"

#include "memory/description.h"
#include "worker/ending.h"
#include "worker/job.h"
#include "worker/progress.h"
#include "worker/report.h"
#include "worker/threads.h"
#include "worker/totals.h"

/* In a larger cluster a receive from anyone would build a full mesh, so only senders dial. */
enum {
    FEW_MEMBERS = 9
};

rt_status rt_draft_check(const rt_engine *engine, int peer, const rt_key *key, rt_error *error)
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
    if ((*status = rt_draft_check(engine, peer, key, error)) != RT_OK ||
        (tensor && (*status = rt_description_measure(tensor, &length, error)) != RT_OK))
        return NULL;
    rt_transfer *transfer = malloc(sizeof *transfer + rt_key_length(key) + length);
    if (!transfer) {
        *status = rt_fail(error, RT_NO_MEMORY, "no memory for a transfer");
        return NULL;
    }
    *transfer = (rt_transfer){
        .payload.op = {.sending = sending, .peer = peer, .dtypes = RT_ALL_DTYPES},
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

rt_status rt_draft_admit(rt_draft *draft, rt_error *error)
{
    rt_engine *engine = draft->transfer->engine;
    rt_payload *payload = &draft->transfer->payload;
    const rt_op *op = &payload->op;
    bool to_self = op->sending && op->peer == engine->mover.options.rank;
    rt_status status = to_self ? link_to_self(engine, error) : RT_OK;
    if (status != RT_OK || !op->layout.on_gpu)
        return status;
    if (engine->mover.closed)
        return rt_fail(error, RT_CLOSED, "the endpoint is closed");
    if (!rt_gpu_thread_serve(&engine->mover) ||
        !rt_payload_adopt_gpu(&engine->mover, payload, &draft->on_gpu))
        return rt_fail(error, RT_NO_MEMORY, "no thread can be started for GPU tensors");
    return RT_OK;
}

rt_status rt_draft_open(rt_draft *draft, rt_engine *engine, bool sending, int peer,
                        const rt_key *key, const rt_tensor *tensor, const uintptr_t *streams,
                        rt_error *error)
{
    rt_status status;
    *draft = (rt_draft){.transfer = make(engine, sending, peer, key, tensor, &status, error)};
    if (draft->transfer && streams &&
        (status = find_on_gpu(&draft->transfer->payload, tensor, streams, &draft->on_gpu, error)))
        rt_draft_close(draft);
    return status;
}

void rt_draft_close(rt_draft *draft)
{
    if (!draft->transfer)
        return;
    rt_gpu_tensor_close(&draft->on_gpu);
    rt_transfer_free(draft->transfer);
    draft->transfer = NULL;
}

rt_transfer *rt_transfer_new(rt_engine *engine)
{
    rt_transfer *transfer = malloc(sizeof *transfer);
    if (transfer)
        *transfer =
            (rt_transfer){.payload.op.peer = RT_ANY_PEER, .engine = engine, .status = RT_PENDING};
    return transfer;
}

void rt_transfer_begin(rt_transfer *transfer)
{
    rt_engine *engine = transfer->engine;
    rt_list_append(&engine->pending, &transfer->queue);
    /* Every unlisted transfer has a job at this point, so none is counted. */
    if (!transfer->job) {
        rt_count_begin(engine, rt_operation_of(transfer));
        engine->recent_time = transfer->started;
    }
    atomic_store_explicit(&engine->background.posts, engine->background.posts + 1,
                          memory_order_relaxed);
    if (engine->trace.on)
        rt_trace_transfer(engine, transfer, RT_PENDING);
}

bool rt_goes_whole(const rt_engine *engine, const rt_op *send)
{
    return rt_member_at(&engine->mover.protocol, send->peer)->state == RT_MEMBER_LINKED &&
           rt_protocol_fits_eager(&engine->mover.protocol, send);
}

bool rt_post_at_once(rt_engine *engine, int peer, const rt_key *key, const rt_tensor *tensor)
{
    char description[16 + 8 * RT_MAX_DIMENSIONS];
    size_t length;
    rt_error error;
    if (tensor->form != RT_ARRAY || tensor->count != 1 || tensor->parts->strides ||
        peer == RT_ANY_PEER || peer == engine->mover.options.rank ||
        rt_draft_check(engine, peer, key, &error) != RT_OK ||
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

    bool tried = !engine->trace.on && rt_goes_whole(engine, op);
    if (tried)
        rt_protocol_send(&engine->mover.protocol, op);
    free(op->detail);
    return tried && op->status == RT_OK;
}

void rt_want_sources(rt_engine *engine, int source)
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

rt_status rt_draft_post(rt_draft *draft, rt_job *job, rt_error *error)
{
    rt_transfer *transfer = draft->transfer;
    rt_engine *engine = transfer->engine;
    rt_op *op = &transfer->payload.op;
    rt_status status = rt_draft_admit(draft, error);
    if (status != RT_OK)
        return status;
    draft->transfer = NULL;
    transfer->job = job;
    job->pending++;
    rt_transfer_begin(transfer);
    (op->sending ? rt_protocol_send : rt_protocol_receive)(&engine->mover.protocol, op);
    /* A job that receives from anyone waits to be dialled. */
    if (op->peer == RT_ANY_PEER)
        return RT_OK;
    if (op->state == RT_OP_QUEUED || op->state == RT_OP_WAITING)
        rt_want_sources(engine, op->peer);
    rt_peer_activate(rt_peer_at(engine, op->peer));
    return RT_OK;
}
