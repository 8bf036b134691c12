/*
 * Sends a payload a fragment at a time, because it is on a GPU or because the receiver paces it. A
 * receiver that does not pace has in effect granted all of it.
 */
#include "worker/staging/staging.h"

static void tell(rt_pipeline *pipeline, rt_message message)
{
    const rt_op *send = rt_pipeline_op(pipeline);
    message.rbuf.buffer = send->rbuf.buffer;
    rt_protocol_tell(&rt_pipeline_engine(pipeline)->protocol, send->peer, &message);
}

static void add_grant(rt_pipeline *pipeline, rt_rbuf rbuf, uint64_t length)
{
    rbuf.buffer = rt_pipeline_op(pipeline)->rbuf.buffer;
    pipeline->grants[pipeline->grants_made++ % RT_WINDOW] = (rt_grant){rbuf, length};
    pipeline->granted += length;
}

void rt_pipeline_send_start(rt_transfer *send)
{
    rt_engine *engine = send->engine;
    if (!send->pipeline &&
        !(rt_stager_start(engine) && rt_pipeline_open(send, &(rt_gpu_tensor){0}))) {
        rt_peer_fail(engine, &engine->peers[send->op.peer], "there was no memory to send to it");
        return;
    }
    rt_pipeline *pipeline = send->pipeline;
    rt_pipeline_bind(pipeline);
    if (send->op.layout.on_gpu)
        rt_route_note(pipeline, RT_GPU_STAGED,
                      rt_route_obstacle(send, pipeline->link)
                          ?: "the receiver's memory is on the host, or it stages");
    if (send->op.rbuf.path != RT_PATH_PACED) {
        pipeline->announced = true;
        add_grant(pipeline, send->op.rbuf, send->op.size);
    }
    rt_pipeline_kick(pipeline);
}

/* ---- On the link, by whichever thread makes progress ---- */

static void cross(rt_pipeline *pipeline, rt_fragment *fragment)
{
    fragment->crossed = fragment->length;
    pipeline->crossed += fragment->length;
    rt_pipeline_kick(pipeline);
    if (pipeline->crossed == rt_pipeline_op(pipeline)->size)
        rt_protocol_moved(&rt_pipeline_engine(pipeline)->protocol, rt_pipeline_op(pipeline));
}

static void queue_fragment(rt_pipeline *pipeline, const rt_fragment *fragment)
{
    rt_move *move = &pipeline->transfer->move;
    *move = (rt_move){&pipeline->source, fragment->mr, fragment->rbuf, 0, fragment->partial};
    if (fragment->data) {
        pipeline->source = rt_layout_flat(fragment->data, fragment->length);
    } else {
        pipeline->source = rt_pipeline_op(pipeline)->layout;
        pipeline->source.size = fragment->offset + fragment->length;
        move->offset = fragment->offset;
        move->rbuf.address -= fragment->offset;
    }
    rt_queue_move(pipeline->transfer);
}

/* The transfer's one move serves each fragment in turn. */
static void hand_on(rt_pipeline *pipeline)
{
    while (pipeline->linked < pipeline->copied && rt_list_empty(&pipeline->transfer->moving) &&
           rt_pipeline_op(pipeline)->state == RT_OP_MOVING && !pipeline->failed) {
        rt_fragment *fragment = rt_fragment_at(pipeline, pipeline->linked++);
        if (fragment->rbuf.path == RT_PATH_MAP) {
            tell(pipeline, (rt_message){.type = RT_FILLED, .size = fragment->length});
            cross(pipeline, fragment);
        } else {
            queue_fragment(pipeline, fragment);
        }
    }
}

void rt_pipeline_send_pushed(rt_pipeline *pipeline)
{
    rt_fragment *fragment = rt_fragment_at(pipeline, pipeline->linked - 1);
    if (fragment->rbuf.path == RT_PATH_STREAM)
        cross(pipeline, fragment);
    hand_on(pipeline);
}

/* Writes complete in order, so it is the oldest that has not. */
void rt_pipeline_send_written(rt_pipeline *pipeline)
{
    uint64_t number = pipeline->freed;
    while (rt_fragment_at(pipeline, number)->crossed)
        number++;
    cross(pipeline, rt_fragment_at(pipeline, number));
}

static bool can_use(const rt_link *link, const rt_message *grant)
{
    if (grant->rbuf.path == RT_PATH_MAP)
        return link->table->pull && grant->size <= RT_CHUNK;
    return grant->rbuf.path == RT_PATH_STREAM ||
           (grant->rbuf.path == RT_PATH_WRITE && link->domain);
}

const char *rt_pipeline_send_on_grant(rt_engine *engine, rt_peer *peer, const rt_message *message)
{
    rt_op *send = rt_protocol_sending(&engine->protocol, peer->index, message->number);
    rt_pipeline *pipeline =
        send && send->state == RT_OP_MOVING ? rt_transfer_of(send)->pipeline : NULL;
    if (!pipeline || !pipeline->announced || message->size == 0 ||
        message->size > send->size - pipeline->granted ||
        pipeline->grants_made - pipeline->grants_used == RT_WINDOW)
        return "a GRANT that was not due";
    /* The answer tells it that the tensor was still ours to lend when it finished copying. */
    if (message->rbuf.path == RT_PATH_IPC && pipeline->exported && message->size == send->size) {
        rt_route_note(pipeline, RT_GPU_IPC, "the receiver copied it from this process");
        tell(pipeline, (rt_message){.type = RT_FILLED, .size = send->size});
        rt_protocol_moved(&engine->protocol, send);
        return NULL;
    }
    if (!can_use(pipeline->link, message))
        return "a GRANT by a path that cannot be taken";
    add_grant(pipeline, message->rbuf, message->size);
    rt_pipeline_kick(pipeline);
    return NULL;
}

/* ---- On the staging thread ---- */

static void export(rt_pipeline *pipeline)
{
    rt_region *region = pipeline->transfer->region;
    rt_error error;
    rt_unlock(rt_pipeline_engine(pipeline));
    bool exported = rt_gpu_export(&pipeline->tensor.allocation, &pipeline->handle, &error);
    rt_lock(rt_pipeline_engine(pipeline));
    pipeline->exported = exported;
    pipeline->leased = exported && region && rt_gpu_begin_export(region);
    if (!exported)
        rt_route_fall_back(pipeline, RT_GPU_IPC, "CUDA IPC failed", error.text);
}

/* Until now the receiver has reserved nothing, so a slow kernel holds up no other transfer. */
static void announce(rt_pipeline *pipeline)
{
    const rt_op *send = rt_pipeline_op(pipeline);
    if (send->layout.on_gpu && pipeline->link->table->pull && send->rbuf.rkey == RT_WELCOMES_IPC &&
        !rt_route_obstacle(pipeline->transfer, pipeline->link))
        export(pipeline);
    rt_message ready = {.type = RT_READY};
    if (pipeline->exported) {
        ready.description = (rt_bytes){pipeline->handle.bytes, sizeof pipeline->handle.bytes};
        ready.rbuf.address = (uint64_t)(send->layout.flat - pipeline->tensor.allocation.start);
        ready.rbuf.rkey = pipeline->tensor.allocation.id;
        ready.size = pipeline->leased ? (uint64_t)(RT_GPU_LEASE * 1000) : 0;
    }
    pipeline->announced = true;
    if (send->state == RT_OP_MOVING)
        tell(pipeline, ready);
}

/* The card's key for the tensor itself, where the grant can be written from there. */
static const rt_mr *register_in_place(const rt_pipeline *pipeline, const rt_grant *grant)
{
    const rt_region *region = pipeline->transfer->region;
    bool allowed = !rt_pipeline_op(pipeline)->layout.on_gpu || pipeline->path == RT_GPU_DIRECT;
    return grant->rbuf.path == RT_PATH_WRITE && region && allowed
               ? rt_region_mr(region, pipeline->link->domain)
               : NULL;
}

static bool map_chunk(rt_pipeline *pipeline, rt_fragment *fragment)
{
    rt_engine *engine = rt_pipeline_engine(pipeline);
    const rt_op *send = rt_pipeline_op(pipeline);
    if ((fragment->import = rt_import_chunk(pipeline, fragment->rbuf.address)))
        fragment->data = fragment->import->memory.data;
    else if (send->state == RT_OP_MOVING)
        rt_peer_fail(engine, &engine->peers[send->peer], "memory that it granted cannot be mapped");
    return fragment->import != NULL;
}

static rt_next begin_fragment(rt_pipeline *pipeline)
{
    rt_grant *grant = &pipeline->grants[pipeline->grants_used % RT_WINDOW];
    if (grant->rbuf.path == RT_PATH_WRITE && !pipeline->routed) {
        pipeline->routed = true;
        rt_route_register(pipeline);
        return RT_NEXT_AT_ONCE;
    }
    rt_fragment *fragment = rt_fragment_at(pipeline, pipeline->begun);
    *fragment = (rt_fragment){
        .offset = pipeline->offset,
        .length = grant->length,
        .rbuf = grant->rbuf,
        .mr = register_in_place(pipeline, grant),
    };
    if (grant->rbuf.path == RT_PATH_MAP) {
        if (!map_chunk(pipeline, fragment))
            return RT_NEXT_KICK;
    } else if (rt_pipeline_op(pipeline)->layout.on_gpu && !fragment->mr) {
        if (!rt_chunk_available(pipeline))
            return RT_NEXT_CHUNK;
        if (!rt_chunk_take(pipeline, fragment))
            return RT_NEXT_KICK;
        fragment->length = rt_min(grant->length, RT_CHUNK);
    }
    grant->length -= fragment->length;
    grant->rbuf.address += fragment->length;
    fragment->partial = grant->length != 0;
    pipeline->grants_used += !fragment->partial;
    pipeline->offset += fragment->length;
    pipeline->begun++;
    if (fragment->data && rt_pipeline_op(pipeline)->state == RT_OP_MOVING)
        rt_pipeline_start_copy(pipeline, fragment);
    return RT_NEXT_AT_ONCE;
}

/* The link has finished with every fragment, or has been fenced. */
static rt_next drain(rt_pipeline *pipeline)
{
    while (pipeline->freed < pipeline->begun) {
        if (!rt_pipeline_poll_copy(pipeline, rt_fragment_at(pipeline, pipeline->freed)))
            return RT_NEXT_GPU;
        rt_pipeline_free_fragment(pipeline, false);
    }
    return RT_NEXT_NEVER;
}

static rt_next move_on(rt_pipeline *pipeline)
{
    while (pipeline->freed < pipeline->linked && rt_fragment_at(pipeline, pipeline->freed)->crossed)
        rt_pipeline_free_fragment(pipeline, false);
    rt_next next = RT_NEXT_KICK;
    if (pipeline->grants_used < pipeline->grants_made &&
        pipeline->begun - pipeline->freed < RT_WINDOW &&
        rt_pipeline_op(pipeline)->state == RT_OP_MOVING)
        next = begin_fragment(pipeline);
    if (pipeline->copied == pipeline->begun)
        return next;
    if (!rt_pipeline_poll_copy(pipeline, rt_fragment_at(pipeline, pipeline->copied)))
        return next == RT_NEXT_AT_ONCE ? next : RT_NEXT_GPU;
    pipeline->copied++;
    hand_on(pipeline);
    return RT_NEXT_AT_ONCE;
}

rt_next rt_pipeline_send_step(rt_pipeline *pipeline)
{
    rt_op_state state = rt_pipeline_op(pipeline)->state;
    if (state == RT_OP_ENDED)
        return drain(pipeline);
    if (!pipeline->ready && (state == RT_OP_MOVING || pipeline->wakes_sender))
        return rt_pipeline_poll_ready(pipeline) ? RT_NEXT_AT_ONCE : RT_NEXT_GPU;
    if (state != RT_OP_MOVING || pipeline->failed)
        return RT_NEXT_KICK;
    if (pipeline->announced)
        return move_on(pipeline);
    announce(pipeline);
    return RT_NEXT_AT_ONCE;
}
