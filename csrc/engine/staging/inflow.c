/*
 * Receives into a GPU. The sender moves only what it has been granted, so the link never waits
 * for a chunk or a kernel. The state machine ends the receive when the last byte has arrived, and
 * the flow holds it until the last copy has.
 */
#include "engine/staging/staging.h"

void rt_inflow_expose(rt_transfer *receive, const rt_link *link, rt_place *place)
{
    /* A small tensor is not worth a grant's round trip. It lands in the pool. */
    if (receive->op.layout.size <= RT_MAX_EAGER)
        return;
    place->path = RT_PATH_PACED;
    place->token = link->table->pull && !rt_route_obstacle(receive, link) ? RT_WELCOMES_IPC : 0;
}

static void grant(rt_engine *engine, int peer, const rt_landing *landing, rt_place place,
                  uint64_t size)
{
    rt_message message = {
        .type = RT_GRANT, .number = landing->number, .size = size, .place = place};
    message.place.buffer = landing->place.buffer;
    rt_protocol_tell(&engine->protocol, peer, &message);
}

/* For a landing that has lost its receive, and goes to the pool or nowhere. */
static void stop_pacing(rt_engine *engine, int peer, rt_landing *landing)
{
    landing->place.path = RT_PATH_STREAM;
    grant(engine, peer, landing, (rt_place){.path = RT_PATH_STREAM}, landing->size);
}

/* ---- On the link, by whichever thread makes progress ---- */

static rt_landing *paced_landing(rt_engine *engine, int peer, uint32_t tag)
{
    rt_landing *landing = rt_protocol_landing(&engine->protocol, peer, tag);
    bool paced =
        landing && landing->state == RT_LANDING_MOVING && landing->place.path == RT_PATH_PACED;
    return paced ? landing : NULL;
}

static rt_flow *flow_of(const rt_landing *landing)
{
    return landing && landing->receive && !landing->buffer ? rt_transfer_of(landing->receive)->flow
                                                           : NULL;
}

static const char *on_ready(rt_engine *engine, rt_peer *peer, const rt_message *message)
{
    rt_landing *landing = paced_landing(engine, peer->index, (uint32_t)message->place.buffer);
    rt_flow *flow = flow_of(landing);
    size_t length = message->description.length;
    if (!landing || (flow && flow->landing) || (length && length != sizeof(rt_cu_handle)))
        return "a READY that is malformed or was not due";
    if (!flow) {
        stop_pacing(engine, peer->index, landing);
        return NULL;
    }
    rt_flow_bind(flow);
    flow->landing = landing->place.buffer;
    flow->lent = length != 0;
    rt_bytes_put(&(char *){flow->handle.bytes}, message->description);
    flow->loan = message->place;
    flow->lease = rt_sooner((double)message->size / 1000, RT_GPU_LEASE);
    rt_flow_poke(flow);
    return NULL;
}

/* The oldest grant that has not been filled, if it is by this path. */
static rt_portion *awaited(rt_flow *flow, rt_path path)
{
    rt_portion *portion =
        flow && flow->linked < flow->begun ? rt_portion_at(flow, flow->linked) : NULL;
    return portion && portion->place.path == path ? portion : NULL;
}

static void arrive(rt_peer *peer, rt_flow *flow, rt_portion *portion, uint64_t length)
{
    rt_landing *landing = rt_flow_op(flow)->landing;
    portion->crossed += length;
    flow->crossed += length;
    if (portion->crossed < portion->length)
        return;
    flow->linked++;
    rt_flow_poke(flow);
    if (flow->crossed == landing->size)
        rt_inbox_landed(rt_flow_engine(flow), peer, landing);
}

const char *rt_inflow_on_chunk(rt_engine *engine, rt_peer *peer, const rt_event *event)
{
    rt_flow *flow = flow_of(paced_landing(engine, peer->index, event->frame.tag));
    rt_portion *portion = awaited(flow, RT_PATH_STREAM);
    uint32_t length = event->frame.length;
    if (!portion || length + event->following > portion->length - portion->crossed)
        return "payload that was not announced";
    rt_expect_delay();
    if (event->data) {
        memcpy(portion->data + portion->crossed, event->data, length);
        peer->stats.bytes_staged += length;
    }
    if (event->following)
        peer->link->table->sink(peer->link, portion->data + portion->crossed + length);
    arrive(peer, flow, portion, length);
    return NULL;
}

const char *rt_inflow_on_write(rt_engine *engine, rt_peer *peer, uint32_t tag)
{
    rt_flow *flow = flow_of(paced_landing(engine, peer->index, tag));
    rt_portion *portion = awaited(flow, RT_PATH_WRITE);
    if (!portion)
        return "an RDMA write that was not announced";
    arrive(peer, flow, portion, portion->length);
    return NULL;
}

static const char *on_filled(rt_engine *engine, rt_peer *peer, const rt_message *message)
{
    rt_flow *flow = flow_of(paced_landing(engine, peer->index, (uint32_t)message->place.buffer));
    rt_portion *portion = awaited(flow, RT_PATH_MAP) ?: awaited(flow, RT_PATH_IPC);
    if (!portion || message->size != portion->length)
        return "a FILLED for what it was not granted";
    arrive(peer, flow, portion, portion->length);
    return NULL;
}

const char *rt_pacing_handle(rt_engine *engine, rt_peer *peer, const rt_message *message)
{
    if (message->type == RT_GRANT)
        return rt_outflow_on_grant(engine, peer, message);
    return (message->type == RT_READY ? on_ready : on_filled)(engine, peer, message);
}

/* ---- On the staging thread ---- */

static bool is_matched(const rt_flow *flow)
{
    return rt_flow_op(flow)->state == RT_OP_MATCHED;
}

/* From here on the receive cannot hand its tensor back. */
static void grant_portion(rt_flow *flow, rt_portion portion)
{
    const rt_op *receive = rt_flow_op(flow);
    *rt_portion_at(flow, flow->begun++) = portion;
    flow->offset += portion.length;
    receive->landing->started = true;
    grant(rt_flow_engine(flow), receive->peer, receive->landing, portion.place, portion.length);
}

static void grant_chunk(rt_flow *flow)
{
    rt_portion portion = {
        .offset = flow->offset,
        .length = rt_min(rt_flow_op(flow)->layout.size - flow->offset, RT_CHUNK),
        .place.path = RT_PATH_STREAM,
    };
    if (!rt_chunk_take(flow, &portion))
        return;
    if (portion.pin)
        portion.place =
            (rt_place){RT_PATH_WRITE, 0, (uintptr_t)portion.data, portion.pin->remote_key};
    else if (flow->link->table->pull)
        portion.place = (rt_place){RT_PATH_MAP, 0, portion.chunk->region->heap_offset, 0};
    if (is_matched(flow))
        grant_portion(flow, portion);
    else
        rt_chunk_return(flow, portion.chunk, false);
}

static void try_gpudirect(rt_flow *flow)
{
    const rt_layout *target = &rt_flow_op(flow)->layout;
    const rt_pin *pin = rt_route_register(flow);
    if (!pin || !is_matched(flow))
        return;
    rt_place place = {RT_PATH_WRITE, 0, (uintptr_t)target->flat, pin->remote_key};
    grant_portion(flow, (rt_portion){.length = target->size, .place = place});
}

/* The copy is the flow's first portion, though it is granted only when it has been made. */
static void try_ipc(rt_flow *flow)
{
    const rt_op *receive = rt_flow_op(flow);
    uint64_t size = receive->layout.size;
    uint64_t start = flow->loan.address;
    rt_error error = {"the tensor reaches beyond what was lent"};
    rt_import *import = rt_import_loan(flow, &error);
    bool fits =
        import && start <= import->memory.capacity && size <= import->memory.capacity - start;
    if (!fits)
        rt_route_fall_back(flow, RT_GPU_IPC, "CUDA IPC failed", error.text);
    if (!fits || !is_matched(flow)) {
        if (import)
            rt_import_release(rt_flow_engine(flow)->stager, import, 0);
        return;
    }
    rt_route_note(flow, RT_GPU_IPC, "it was copied from the sender's process");
    receive->landing->started = true;
    flow->portions[0] = (rt_portion){
        .length = size,
        .place.path = RT_PATH_IPC,
        .data = import->memory.data + start,
        .import = import,
    };
    rt_flow_start_copy(flow, &flow->portions[0]);
}

/* The sender may free its memory once it hears, so unless there is a lease that is closed first. */
static rt_next end_ipc(rt_flow *flow)
{
    rt_portion *portion = &flow->portions[0];
    if (!rt_flow_poll_copy(flow, portion))
        return RT_NEXT_GPU;
    rt_import_release(rt_flow_engine(flow)->stager, portion->import, flow->lease);
    portion->import = NULL;
    if (is_matched(flow))
        grant_portion(flow, (rt_portion){.length = portion->length, .place = portion->place});
    return RT_NEXT_AT_ONCE;
}

static void route(rt_flow *flow)
{
    const char *obstacle = rt_route_obstacle(flow->transfer, flow->link);
    flow->routed = true;
    rt_route_note(flow, RT_GPU_STAGED,
                  obstacle ?: "the sender's memory is on the host, or it stages");
    if (obstacle || flow->failed)
        return;
    if (flow->link->domain)
        try_gpudirect(flow);
    else if (flow->lent)
        try_ipc(flow);
}

static void flush(rt_flow *flow)
{
    rt_error error;
    rt_unlock(rt_flow_engine(flow));
    bool flushed = rt_gpu_flush(rt_flow_gpu(flow), &error);
    rt_lock(rt_flow_engine(flow));
    if (!flushed)
        rt_flow_fail(flow, &error);
}

/* Starts the copies of what has arrived, and frees what has been copied. */
static rt_next copy_in(rt_flow *flow, bool wanted)
{
    rt_next next = RT_NEXT_POKE;
    for (; flow->copied < flow->linked; next = RT_NEXT_AT_ONCE) {
        rt_portion *portion = rt_portion_at(flow, flow->copied++);
        /* Also for a failed receive: a card's write must not surface after it has ended. */
        if (flow->path == RT_GPU_DIRECT)
            flush(flow);
        else if (portion->data && wanted && !flow->failed)
            rt_flow_start_copy(flow, portion);
    }
    for (; flow->freed < flow->copied; next = RT_NEXT_AT_ONCE) {
        if (!rt_flow_poll_copy(flow, rt_portion_at(flow, flow->freed)))
            return next == RT_NEXT_AT_ONCE ? next : RT_NEXT_GPU;
        rt_flow_free_portion(flow, false);
    }
    return next;
}

/* The payload reached the pool: it is small, or came before this receive. */
static rt_next copy_from_pool(rt_flow *flow)
{
    rt_op *receive = rt_flow_op(flow);
    if (!flow->ready && rt_flow_engine(flow)->closed) {
        receive->status = RT_CLOSED;
    } else if (!flow->ready && receive->size) {
        return rt_flow_poll_ready(flow) ? RT_NEXT_AT_ONCE : RT_NEXT_GPU;
    } else if (flow->offset < receive->size) {
        uint64_t length = rt_min(receive->size - flow->offset, RT_CHUNK);
        *rt_portion_at(flow, flow->begun++) = (rt_portion){
            .offset = flow->offset, .length = length, .data = receive->buffer->data + flow->offset};
        flow->offset += length;
        flow->linked++;
        return RT_NEXT_AT_ONCE;
    }
    rt_region_release(rt_transfer_take(flow->transfer));
    return RT_NEXT_AT_ONCE;
}

/* What is left was granted to a link that is gone, or not at all. */
static rt_next wind_up(rt_flow *flow)
{
    rt_engine *engine = rt_flow_engine(flow);
    int peer = rt_flow_op(flow)->peer;
    if (flow->path == RT_GPU_DIRECT && flow->freed < flow->begun)
        flush(flow);
    while (flow->freed < flow->begun)
        rt_flow_free_portion(flow, true);
    rt_landing *landing =
        flow->landing ? paced_landing(engine, peer, (uint32_t)flow->landing) : NULL;
    if (landing && landing->place.buffer == flow->landing)
        stop_pacing(engine, peer, landing);
    return RT_NEXT_NEVER;
}

static rt_next end(rt_flow *flow)
{
    const rt_op *receive = rt_flow_op(flow);
    rt_next next = copy_in(flow, receive->status == RT_OK);
    if (next != RT_NEXT_POKE)
        return next;
    return receive->status == RT_OK && receive->buffer ? copy_from_pool(flow) : wind_up(flow);
}

rt_next rt_inflow_step(rt_flow *flow)
{
    const rt_op *receive = rt_flow_op(flow);
    if (flow->portions[0].import)
        return end_ipc(flow);
    if (receive->state == RT_OP_ENDED)
        return end(flow);
    if (!flow->landing)
        return RT_NEXT_POKE;
    if (!flow->ready)
        return rt_flow_poll_ready(flow) ? RT_NEXT_AT_ONCE : RT_NEXT_GPU;
    if (!flow->routed) {
        route(flow);
        return RT_NEXT_AT_ONCE;
    }
    rt_next next = copy_in(flow, true);
    if (flow->offset == receive->layout.size || flow->begun - flow->freed == RT_WINDOW ||
        !is_matched(flow) || rt_flow_engine(flow)->peers[receive->peer].failing)
        return next;
    if (!rt_chunk_available(flow))
        return next == RT_NEXT_POKE ? RT_NEXT_CHUNK : next;
    grant_chunk(flow);
    return RT_NEXT_AT_ONCE;
}
