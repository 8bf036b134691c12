/*
 * The sender's pipeline fills the receiver's grants. A receiver that does not pace has in effect
 * granted all of the payload.
 */
#include "memory/copy_threads.h"
#include "payload/pipeline.h"

/* ---- What the receiver reads needs no pipeline ---- */

static bool publish(rt_mover *mover, rt_op *send)
{
    rt_link *link = mover->links[send->peer];
    return rt_path_publishes(mover, link, &send->layout) &&
           link->lane->transport->publish(link->lane, send->number, &send->layout,
                                          rt_payload_of(send)->region, &send->rbuf);
}

void rt_send_route(rt_protocol *protocol, rt_op *send)
{
    rt_mover *mover = rt_mover_of(protocol);
    rt_lane *lane = mover->links[send->peer]->lane;
    rt_path path = send->rbuf.path;
    bool possible = path == RT_PATH_PACED || (path == RT_PATH_WRITE && lane->can.puts);
    if (send->layout.size == 0 || !(rt_path_is_pulled(path) ? publish(mover, send) : possible))
        send->rbuf.path = RT_PATH_STREAM;
    if (rt_path_is_pulled(send->rbuf.path))
        mover->large_published += send->layout.size >= RT_WORTH_SHARING;
}

rt_status rt_send_retract(rt_protocol *protocol, rt_op *send, bool force)
{
    rt_mover *mover = rt_mover_of(protocol);
    rt_lane *lane = mover->links[send->peer]->lane;
    rt_status outcome = lane->transport->retract(lane, send->number, &send->rbuf, force);
    if (outcome != RT_PENDING)
        mover->large_published -= send->layout.size >= RT_WORTH_SHARING;
    return outcome;
}

/* ---- Grants ---- */

static void add_grant(rt_pipeline *pipeline, rt_rbuf rbuf, uint64_t length, rt_scatter *scatter)
{
    rbuf.buffer = rt_pipeline_op(pipeline)->rbuf.buffer;
    pipeline->grants[pipeline->grants_made++ % RT_WINDOW] = (rt_grant){rbuf, length, scatter};
    pipeline->granted += length;
}

void rt_send_push(rt_protocol *protocol, rt_op *send)
{
    rt_mover *mover = rt_mover_of(protocol);
    rt_link *link = mover->links[send->peer];
    rt_payload *payload = rt_payload_of(send);
    rt_pipeline *pipeline = payload->pipeline ?: rt_pipeline_open(mover, payload, rt_send_step);
    if (!pipeline) {
        mover->ops->fail(mover, link, "there was no memory to send to it");
        return;
    }
    rt_pipeline_bind(pipeline, link);
    if (send->layout.on_gpu)
        rt_path_note(pipeline, RT_GPU_STAGED,
                     rt_path_obstacle(pipeline, link->lane)
                         ?: "the receiver's memory is on the host, or it stages");
    pipeline->announced = send->rbuf.path != RT_PATH_PACED;
    if (pipeline->announced)
        add_grant(pipeline, send->rbuf, send->size, NULL);
    rt_pipeline_kick(pipeline);
}

static bool can_use(const rt_capabilities *can, const rt_message *grant)
{
    if (grant->rbuf.path == RT_PATH_MAP)
        return can->shares_heap && grant->size <= RT_GPU_CHUNK;
    return grant->rbuf.path == RT_PATH_STREAM || (grant->rbuf.path == RT_PATH_WRITE && can->puts);
}

const char *rt_send_on_grant(rt_mover *mover, rt_link *link, const rt_message *message)
{
    rt_op *send = rt_protocol_sending(&mover->protocol, link->peer, message->number);
    rt_pipeline *pipeline =
        send && send->state == RT_OP_MOVING ? rt_payload_of(send)->pipeline : NULL;
    if (!pipeline || !pipeline->announced || message->size == 0 ||
        message->size > send->size - pipeline->granted ||
        pipeline->grants_made - pipeline->grants_used == RT_WINDOW)
        return "a GRANT that was not due";
    /* The answer tells it that the tensor was still ours to lend when it finished copying. */
    if (message->rbuf.path == RT_PATH_IPC && pipeline->exported && message->size == send->size) {
        rt_path_note(pipeline, RT_GPU_IPC, "the receiver copied it from this process");
        rt_push_tell(pipeline, (rt_message){.type = RT_FILLED, .size = send->size});
        rt_protocol_moved(&mover->protocol, send);
        return NULL;
    }
    if (!can_use(&link->lane->can, message))
        return "a GRANT by a path that cannot be taken";
    if (message->rbuf.path == RT_PATH_MAP && !mover->ops->serve_gpu(mover))
        return "a GRANT for which this process can start no thread";
    rt_scatter *scatter;
    const char *protocol_error = rt_scatter_decode(message, &scatter);
    if (protocol_error)
        return protocol_error;
    add_grant(pipeline, message->rbuf, message->size, scatter);
    rt_pipeline_kick(pipeline);
    return NULL;
}

/* ---- Steps ---- */

static void exported(rt_pipeline *pipeline)
{
    pipeline->exported = pipeline->task.status == RT_OK;
    if (!pipeline->exported)
        rt_path_fall_back(pipeline, RT_GPU_IPC, "CUDA IPC failed");
}

/* Until now the receiver has reserved nothing, so a slow kernel holds up no other transfer. */
static rt_next announce(rt_pipeline *pipeline)
{
    const rt_op *send = rt_pipeline_op(pipeline);
    const rt_export *export = &pipeline->export;
    if (send->layout.on_gpu && !pipeline->routed && pipeline->lane->can.shares_heap &&
        send->rbuf.rkey == RT_WELCOMES_IPC && !rt_path_obstacle(pipeline, pipeline->lane)) {
        pipeline->routed = true;
        pipeline->task.region = pipeline->payload->region;
        return rt_pipeline_task(pipeline, RT_TASK_EXPORT, exported);
    }
    rt_message ready = {.type = RT_READY};
    if (pipeline->exported) {
        ready.description = (rt_bytes){export->handle.bytes, sizeof export->handle.bytes};
        ready.rbuf.address = (uint64_t)(send->layout.flat - pipeline->tensor.allocation.start);
        ready.rbuf.rkey = pipeline->tensor.allocation.id;
        ready.size = (uint64_t)(export->lease * 1000);
    }
    pipeline->announced = true;
    rt_push_tell(pipeline, ready);
    return RT_NEXT_AT_ONCE;
}

static rt_next fill_grant(rt_pipeline *pipeline)
{
    rt_grant *grant = &pipeline->grants[pipeline->grants_used % RT_WINDOW];
    if (grant->rbuf.path == RT_PATH_WRITE && rt_pipeline_op(pipeline)->layout.on_gpu &&
        !pipeline->routed) {
        pipeline->routed = true;
        return rt_path_try_gpudirect(pipeline);
    }
    rt_next next;
    rt_fragment *fragment = rt_fragment_prepare(pipeline, grant->rbuf, grant->length, &next);
    if (!fragment)
        return next;
    grant->length -= fragment->length;
    grant->rbuf.address += fragment->length;
    fragment->scatter = grant->scatter;
    fragment->ends_grant = grant->length == 0;
    pipeline->grants_used += fragment->ends_grant;
    return fragment->staged ? rt_pipeline_copy(pipeline, fragment) : RT_NEXT_AT_ONCE;
}

/* The lane gets what is ready before the next task, so that the two overlap. */
static rt_next move_on(rt_pipeline *pipeline)
{
    rt_fragment *copying = rt_fragment_at(pipeline, pipeline->copied);
    if (pipeline->copied < pipeline->prepared && !copying->memory.copy) {
        pipeline->copied++;
        rt_push_hand_on(pipeline);
        return RT_NEXT_AT_ONCE;
    }
    if (pipeline->freed < pipeline->linked && rt_fragment_at(pipeline, pipeline->freed)->crossed)
        return rt_fragment_free(pipeline, false);
    bool polls = pipeline->copied < pipeline->prepared;
    rt_next next =
        pipeline->grants_used < pipeline->grants_made ? fill_grant(pipeline) : RT_NEXT_KICK;
    bool waits = next == RT_NEXT_KICK || next == RT_NEXT_BOUNCE;
    return waits && polls ? rt_pipeline_poll_copy(pipeline, copying) : next;
}

/* The lane has finished with every fragment, or has been fenced. */
static rt_next drain(rt_pipeline *pipeline)
{
    rt_fragment *oldest = rt_fragment_at(pipeline, pipeline->freed);
    if (pipeline->freed == pipeline->begun)
        return rt_pipeline_close(pipeline);
    return oldest->memory.copy ? rt_pipeline_poll_copy(pipeline, oldest)
                               : rt_fragment_free(pipeline, false);
}

rt_next rt_send_step(rt_pipeline *pipeline)
{
    rt_op_state state = rt_pipeline_op(pipeline)->state;
    if (pipeline->payload->buffering)
        return rt_buffered_step(pipeline);
    if (state == RT_OP_ENDED)
        return drain(pipeline);
    if (!pipeline->ready && (state == RT_OP_MOVING || pipeline->wakes_sender))
        return rt_pipeline_poll_ready(pipeline);
    if (state != RT_OP_MOVING)
        return rt_pipeline_gpu(pipeline) ? RT_NEXT_KICK : RT_NEXT_NEVER;
    if (pipeline->failed)
        return RT_NEXT_KICK;
    return pipeline->announced ? move_on(pipeline) : announce(pipeline);
}
