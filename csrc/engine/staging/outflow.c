/*
 * Sends a payload a portion at a time, because it is on a GPU or because the receiver paces it. A
 * receiver that does not pace has in effect granted all of it.
 */
#include "engine/staging/staging.h"

static void tell(rt_flow *flow, rt_message message)
{
    const rt_op *send = rt_flow_op(flow);
    message.place.buffer = send->place.buffer;
    rt_protocol_tell(&rt_flow_engine(flow)->protocol, send->peer, &message);
}

static void add_grant(rt_flow *flow, rt_place place, uint64_t length)
{
    place.buffer = rt_flow_op(flow)->place.buffer;
    flow->grants[flow->grants_made++ % RT_WINDOW] = (rt_grant){place, length};
    flow->granted += length;
}

void rt_outflow_start(rt_transfer *send)
{
    rt_engine *engine = send->engine;
    if (!send->flow && !(rt_stager_start(engine) && rt_flow_open(send, &(rt_gpu_tensor){0}))) {
        rt_peer_fail(engine, &engine->peers[send->op.peer], "there was no memory to send to it");
        return;
    }
    rt_flow *flow = send->flow;
    rt_flow_bind(flow);
    if (send->op.layout.on_gpu)
        rt_route_note(flow, RT_GPU_STAGED,
                      rt_route_obstacle(send, flow->link)
                          ?: "the receiver's memory is on the host, or it stages");
    if (send->op.place.path != RT_PATH_PACED) {
        flow->announced = true;
        add_grant(flow, send->op.place, send->op.size);
    }
    rt_flow_poke(flow);
}

/* ---- On the link, by whichever thread makes progress ---- */

static void cross(rt_flow *flow, rt_portion *portion)
{
    portion->crossed = portion->length;
    flow->crossed += portion->length;
    rt_flow_poke(flow);
    if (flow->crossed == rt_flow_op(flow)->size)
        rt_protocol_moved(&rt_flow_engine(flow)->protocol, rt_flow_op(flow));
}

static void queue_portion(rt_flow *flow, const rt_portion *portion)
{
    rt_move *move = &flow->transfer->move;
    *move = (rt_move){&flow->source, portion->pin, portion->place, 0, portion->partial};
    if (portion->data) {
        flow->source = rt_layout_flat(portion->data, portion->length);
    } else {
        flow->source = rt_flow_op(flow)->layout;
        flow->source.size = portion->offset + portion->length;
        move->offset = portion->offset;
        move->place.address -= portion->offset;
    }
    rt_queue_move(flow->transfer);
}

/* The transfer's one move serves each portion in turn. */
static void hand_on(rt_flow *flow)
{
    while (flow->linked < flow->copied && rt_list_empty(&flow->transfer->moving) &&
           rt_flow_op(flow)->state == RT_OP_MOVING && !flow->failed) {
        rt_portion *portion = rt_portion_at(flow, flow->linked++);
        if (portion->place.path == RT_PATH_MAP) {
            tell(flow, (rt_message){.type = RT_FILLED, .size = portion->length});
            cross(flow, portion);
        } else {
            queue_portion(flow, portion);
        }
    }
}

void rt_outflow_pushed(rt_flow *flow)
{
    rt_portion *portion = rt_portion_at(flow, flow->linked - 1);
    if (portion->place.path == RT_PATH_STREAM)
        cross(flow, portion);
    hand_on(flow);
}

/* Writes complete in order, so it is the oldest that has not. */
void rt_outflow_written(rt_flow *flow)
{
    uint64_t number = flow->freed;
    while (rt_portion_at(flow, number)->crossed)
        number++;
    cross(flow, rt_portion_at(flow, number));
}

static bool can_use(const rt_link *link, const rt_message *grant)
{
    if (grant->place.path == RT_PATH_MAP)
        return link->table->pull && grant->size <= RT_CHUNK;
    return grant->place.path == RT_PATH_STREAM ||
           (grant->place.path == RT_PATH_WRITE && link->domain);
}

const char *rt_outflow_on_grant(rt_engine *engine, rt_peer *peer, const rt_message *message)
{
    rt_op *send = rt_protocol_sending(&engine->protocol, peer->index, message->number);
    rt_flow *flow = send && send->state == RT_OP_MOVING ? rt_transfer_of(send)->flow : NULL;
    if (!flow || !flow->announced || message->size == 0 ||
        message->size > send->size - flow->granted ||
        flow->grants_made - flow->grants_used == RT_WINDOW)
        return "a GRANT that was not due";
    /* The answer tells it that the tensor was still ours to lend when it finished copying. */
    if (message->place.path == RT_PATH_IPC && flow->lent && message->size == send->size) {
        rt_route_note(flow, RT_GPU_IPC, "the receiver copied it from this process");
        tell(flow, (rt_message){.type = RT_FILLED, .size = send->size});
        rt_protocol_moved(&engine->protocol, send);
        return NULL;
    }
    if (!can_use(flow->link, message))
        return "a GRANT by a path that cannot be taken";
    add_grant(flow, message->place, message->size);
    rt_flow_poke(flow);
    return NULL;
}

/* ---- On the staging thread ---- */

static void export(rt_flow *flow)
{
    rt_region *region = flow->transfer->region;
    rt_error error;
    rt_unlock(rt_flow_engine(flow));
    bool exported = rt_gpu_export(&flow->tensor.allocation, &flow->handle, &error);
    rt_lock(rt_flow_engine(flow));
    flow->lent = exported;
    flow->leased = exported && region && rt_gpu_begin_loan(region);
    if (!exported)
        rt_route_fall_back(flow, RT_GPU_IPC, "CUDA IPC failed", error.text);
}

/* Until now the receiver has set nothing aside, so a slow kernel holds up no other transfer. */
static void announce(rt_flow *flow)
{
    const rt_op *send = rt_flow_op(flow);
    if (send->layout.on_gpu && flow->link->table->pull && send->place.token == RT_WELCOMES_IPC &&
        !rt_route_obstacle(flow->transfer, flow->link))
        export(flow);
    rt_message ready = {.type = RT_READY};
    if (flow->lent) {
        ready.description = (rt_bytes){flow->handle.bytes, sizeof flow->handle.bytes};
        ready.place.address = (uint64_t)(send->layout.flat - flow->tensor.allocation.start);
        ready.place.token = flow->tensor.allocation.id;
        ready.size = flow->leased ? (uint64_t)(RT_GPU_LEASE * 1000) : 0;
    }
    flow->announced = true;
    if (send->state == RT_OP_MOVING)
        tell(flow, ready);
}

/* The card's key for the tensor itself, where the grant can be written from there. */
static const rt_pin *pin_in_place(const rt_flow *flow, const rt_grant *grant)
{
    const rt_region *region = flow->transfer->region;
    bool allowed = !rt_flow_op(flow)->layout.on_gpu || flow->path == RT_GPU_DIRECT;
    return grant->place.path == RT_PATH_WRITE && region && allowed
               ? rt_region_pinned(region, flow->link->domain)
               : NULL;
}

static bool map_chunk(rt_flow *flow, rt_portion *portion)
{
    rt_engine *engine = rt_flow_engine(flow);
    const rt_op *send = rt_flow_op(flow);
    if ((portion->import = rt_import_chunk(flow, portion->place.address)))
        portion->data = portion->import->memory.data;
    else if (send->state == RT_OP_MOVING)
        rt_peer_fail(engine, &engine->peers[send->peer], "memory that it granted cannot be mapped");
    return portion->import != NULL;
}

static rt_next begin_portion(rt_flow *flow)
{
    rt_grant *grant = &flow->grants[flow->grants_used % RT_WINDOW];
    if (grant->place.path == RT_PATH_WRITE && !flow->routed) {
        flow->routed = true;
        rt_route_register(flow);
        return RT_NEXT_AT_ONCE;
    }
    rt_portion *portion = rt_portion_at(flow, flow->begun);
    *portion = (rt_portion){
        .offset = flow->offset,
        .length = grant->length,
        .place = grant->place,
        .pin = pin_in_place(flow, grant),
    };
    if (grant->place.path == RT_PATH_MAP) {
        if (!map_chunk(flow, portion))
            return RT_NEXT_POKE;
    } else if (rt_flow_op(flow)->layout.on_gpu && !portion->pin) {
        if (!rt_chunk_available(flow))
            return RT_NEXT_CHUNK;
        if (!rt_chunk_take(flow, portion))
            return RT_NEXT_POKE;
        portion->length = rt_min(grant->length, RT_CHUNK);
    }
    grant->length -= portion->length;
    grant->place.address += portion->length;
    portion->partial = grant->length != 0;
    flow->grants_used += !portion->partial;
    flow->offset += portion->length;
    flow->begun++;
    if (portion->data && rt_flow_op(flow)->state == RT_OP_MOVING)
        rt_flow_start_copy(flow, portion);
    return RT_NEXT_AT_ONCE;
}

/* The link has finished with every portion, or has been fenced. */
static rt_next drain(rt_flow *flow)
{
    while (flow->freed < flow->begun) {
        if (!rt_flow_poll_copy(flow, rt_portion_at(flow, flow->freed)))
            return RT_NEXT_GPU;
        rt_flow_free_portion(flow, false);
    }
    return RT_NEXT_NEVER;
}

static rt_next move_on(rt_flow *flow)
{
    while (flow->freed < flow->linked && rt_portion_at(flow, flow->freed)->crossed)
        rt_flow_free_portion(flow, false);
    rt_next next = RT_NEXT_POKE;
    if (flow->grants_used < flow->grants_made && flow->begun - flow->freed < RT_WINDOW &&
        rt_flow_op(flow)->state == RT_OP_MOVING)
        next = begin_portion(flow);
    if (flow->copied == flow->begun)
        return next;
    if (!rt_flow_poll_copy(flow, rt_portion_at(flow, flow->copied)))
        return next == RT_NEXT_AT_ONCE ? next : RT_NEXT_GPU;
    flow->copied++;
    hand_on(flow);
    return RT_NEXT_AT_ONCE;
}

rt_next rt_outflow_step(rt_flow *flow)
{
    rt_op_state state = rt_flow_op(flow)->state;
    if (state == RT_OP_ENDED)
        return drain(flow);
    if (!flow->ready && (state == RT_OP_MOVING || flow->settles))
        return rt_flow_poll_ready(flow) ? RT_NEXT_AT_ONCE : RT_NEXT_GPU;
    if (state != RT_OP_MOVING || flow->failed)
        return RT_NEXT_POKE;
    if (flow->announced)
        return move_on(flow);
    announce(flow);
    return RT_NEXT_AT_ONCE;
}
