/*
 * Receives into a GPU. The sender moves only what it has been granted, so the link never waits
 * for a chunk or a kernel. The state machine ends the receive when the last byte has arrived, and
 * the pipeline holds it until the last copy has.
 */
#include "worker/staging/staging.h"

void rt_pipeline_recv_expose(rt_transfer *receive, const rt_link *link, rt_rbuf *rbuf)
{
    /* A small tensor is not worth a grant's round trip. It lands in the pool. */
    if (receive->op.layout.size <= RT_MAX_EAGER)
        return;
    rbuf->path = RT_PATH_PACED;
    rbuf->rkey = link->table->pull && !rt_route_obstacle(receive, link) ? RT_WELCOMES_IPC : 0;
}

static void grant(rt_engine *engine, int peer, const rt_rdesc *rdesc, rt_rbuf rbuf, uint64_t size)
{
    rt_message message = {.type = RT_GRANT, .number = rdesc->number, .size = size, .rbuf = rbuf};
    message.rbuf.buffer = rdesc->rbuf.buffer;
    rt_protocol_tell(&engine->protocol, peer, &message);
}

/* For a receive descriptor that has lost its receive, and goes to the pool or nowhere. */
static void stop_pacing(rt_engine *engine, int peer, rt_rdesc *rdesc)
{
    rdesc->rbuf.path = RT_PATH_STREAM;
    grant(engine, peer, rdesc, (rt_rbuf){.path = RT_PATH_STREAM}, rdesc->size);
}

/* ---- On the link, by whichever thread makes progress ---- */

static rt_rdesc *paced_rdesc(rt_engine *engine, int peer, uint32_t tag)
{
    rt_rdesc *rdesc = rt_protocol_rdesc(&engine->protocol, peer, tag);
    bool paced = rdesc && rdesc->state == RT_RDESC_MOVING && rdesc->rbuf.path == RT_PATH_PACED;
    return paced ? rdesc : NULL;
}

static rt_pipeline *pipeline_of(const rt_rdesc *rdesc)
{
    return rdesc && rdesc->receive && !rdesc->buffer ? rt_transfer_of(rdesc->receive)->pipeline
                                                     : NULL;
}

static const char *on_ready(rt_engine *engine, rt_peer *peer, const rt_message *message)
{
    rt_rdesc *rdesc = paced_rdesc(engine, peer->index, (uint32_t)message->rbuf.buffer);
    rt_pipeline *pipeline = pipeline_of(rdesc);
    size_t length = message->description.length;
    if (!rdesc || (pipeline && pipeline->rdesc) || (length && length != sizeof(rt_cu_handle)))
        return "a READY that is malformed or was not due";
    if (!pipeline) {
        stop_pacing(engine, peer->index, rdesc);
        return NULL;
    }
    rt_pipeline_bind(pipeline);
    pipeline->rdesc = rdesc->rbuf.buffer;
    pipeline->exported = length != 0;
    rt_bytes_put(&(char *){pipeline->handle.bytes}, message->description);
    pipeline->ipc_rbuf = message->rbuf;
    pipeline->lease = rt_sooner((double)message->size / 1000, RT_GPU_LEASE);
    rt_pipeline_kick(pipeline);
    return NULL;
}

/* The oldest grant that has not been filled, if it is by this path. */
static rt_fragment *awaited(rt_pipeline *pipeline, rt_path path)
{
    rt_fragment *fragment = pipeline && pipeline->linked < pipeline->begun
                                ? rt_fragment_at(pipeline, pipeline->linked)
                                : NULL;
    return fragment && fragment->rbuf.path == path ? fragment : NULL;
}

static void arrive(rt_peer *peer, rt_pipeline *pipeline, rt_fragment *fragment, uint64_t length)
{
    rt_rdesc *rdesc = rt_pipeline_op(pipeline)->rdesc;
    fragment->crossed += length;
    pipeline->crossed += length;
    if (fragment->crossed < fragment->length)
        return;
    pipeline->linked++;
    rt_pipeline_kick(pipeline);
    if (pipeline->crossed == rdesc->size)
        rt_inbox_landed(rt_pipeline_engine(pipeline), peer, rdesc);
}

const char *rt_pipeline_recv_on_chunk(rt_engine *engine, rt_peer *peer, const rt_event *event)
{
    rt_pipeline *pipeline = pipeline_of(paced_rdesc(engine, peer->index, event->frame.tag));
    rt_fragment *fragment = awaited(pipeline, RT_PATH_STREAM);
    uint32_t length = event->frame.length;
    if (!fragment || length + event->following > fragment->length - fragment->crossed)
        return "payload that was not announced";
    rt_expect_delay();
    if (event->data) {
        memcpy(fragment->data + fragment->crossed, event->data, length);
        peer->stats.bytes_staged += length;
    }
    if (event->following)
        peer->link->table->sink(peer->link, fragment->data + fragment->crossed + length);
    arrive(peer, pipeline, fragment, length);
    return NULL;
}

const char *rt_pipeline_recv_on_write(rt_engine *engine, rt_peer *peer, uint32_t tag)
{
    rt_pipeline *pipeline = pipeline_of(paced_rdesc(engine, peer->index, tag));
    rt_fragment *fragment = awaited(pipeline, RT_PATH_WRITE);
    if (!fragment)
        return "an RDMA write that was not announced";
    arrive(peer, pipeline, fragment, fragment->length);
    return NULL;
}

static const char *on_filled(rt_engine *engine, rt_peer *peer, const rt_message *message)
{
    rt_pipeline *pipeline =
        pipeline_of(paced_rdesc(engine, peer->index, (uint32_t)message->rbuf.buffer));
    rt_fragment *fragment = awaited(pipeline, RT_PATH_MAP) ?: awaited(pipeline, RT_PATH_IPC);
    if (!fragment || message->size != fragment->length)
        return "a FILLED for what it was not granted";
    arrive(peer, pipeline, fragment, fragment->length);
    return NULL;
}

const char *rt_pacing_handle(rt_engine *engine, rt_peer *peer, const rt_message *message)
{
    if (message->type == RT_GRANT)
        return rt_pipeline_send_on_grant(engine, peer, message);
    return (message->type == RT_READY ? on_ready : on_filled)(engine, peer, message);
}

/* ---- On the staging thread ---- */

static bool is_matched(const rt_pipeline *pipeline)
{
    return rt_pipeline_op(pipeline)->state == RT_OP_MATCHED;
}

/* From here on the receive cannot hand its tensor back. */
static void grant_fragment(rt_pipeline *pipeline, rt_fragment fragment)
{
    const rt_op *receive = rt_pipeline_op(pipeline);
    *rt_fragment_at(pipeline, pipeline->begun++) = fragment;
    pipeline->offset += fragment.length;
    receive->rdesc->started = true;
    grant(rt_pipeline_engine(pipeline), receive->peer, receive->rdesc, fragment.rbuf,
          fragment.length);
}

static void grant_chunk(rt_pipeline *pipeline)
{
    rt_fragment fragment = {
        .offset = pipeline->offset,
        .length = rt_min(rt_pipeline_op(pipeline)->layout.size - pipeline->offset, RT_CHUNK),
        .rbuf.path = RT_PATH_STREAM,
    };
    if (!rt_chunk_take(pipeline, &fragment))
        return;
    if (fragment.mr)
        fragment.rbuf = (rt_rbuf){RT_PATH_WRITE, 0, (uintptr_t)fragment.data, fragment.mr->rkey};
    else if (pipeline->link->table->pull)
        fragment.rbuf = (rt_rbuf){RT_PATH_MAP, 0, fragment.chunk->region->heap_offset, 0};
    if (is_matched(pipeline))
        grant_fragment(pipeline, fragment);
    else
        rt_chunk_return(pipeline, fragment.chunk, false);
}

static void try_gpudirect(rt_pipeline *pipeline)
{
    const rt_layout *target = &rt_pipeline_op(pipeline)->layout;
    const rt_mr *mr = rt_route_register(pipeline);
    if (!mr || !is_matched(pipeline))
        return;
    rt_rbuf rbuf = {RT_PATH_WRITE, 0, (uintptr_t)target->flat, mr->rkey};
    grant_fragment(pipeline, (rt_fragment){.length = target->size, .rbuf = rbuf});
}

/* The copy is the pipeline's first fragment, though it is granted only when it has been made. */
static void try_ipc(rt_pipeline *pipeline)
{
    const rt_op *receive = rt_pipeline_op(pipeline);
    uint64_t size = receive->layout.size;
    uint64_t start = pipeline->ipc_rbuf.address;
    rt_error error = {"the tensor reaches beyond what was lent"};
    rt_import *import = rt_import_ipc(pipeline, &error);
    bool fits =
        import && start <= import->memory.capacity && size <= import->memory.capacity - start;
    if (!fits)
        rt_route_fall_back(pipeline, RT_GPU_IPC, "CUDA IPC failed", error.text);
    if (!fits || !is_matched(pipeline)) {
        if (import)
            rt_import_release(rt_pipeline_engine(pipeline)->stager, import, 0);
        return;
    }
    rt_route_note(pipeline, RT_GPU_IPC, "it was copied from the sender's process");
    receive->rdesc->started = true;
    pipeline->fragments[0] = (rt_fragment){
        .length = size,
        .rbuf.path = RT_PATH_IPC,
        .data = import->memory.data + start,
        .import = import,
    };
    rt_pipeline_start_copy(pipeline, &pipeline->fragments[0]);
}

/* The sender may free its memory once it hears, so unless there is a lease that is closed first. */
static rt_next end_ipc(rt_pipeline *pipeline)
{
    rt_fragment *fragment = &pipeline->fragments[0];
    if (!rt_pipeline_poll_copy(pipeline, fragment))
        return RT_NEXT_GPU;
    rt_import_release(rt_pipeline_engine(pipeline)->stager, fragment->import, pipeline->lease);
    fragment->import = NULL;
    if (is_matched(pipeline))
        grant_fragment(pipeline, (rt_fragment){.length = fragment->length, .rbuf = fragment->rbuf});
    return RT_NEXT_AT_ONCE;
}

static void route(rt_pipeline *pipeline)
{
    const char *obstacle = rt_route_obstacle(pipeline->transfer, pipeline->link);
    pipeline->routed = true;
    rt_route_note(pipeline, RT_GPU_STAGED,
                  obstacle ?: "the sender's memory is on the host, or it stages");
    if (obstacle || pipeline->failed)
        return;
    if (pipeline->link->domain)
        try_gpudirect(pipeline);
    else if (pipeline->exported)
        try_ipc(pipeline);
}

static void flush(rt_pipeline *pipeline)
{
    rt_error error;
    rt_unlock(rt_pipeline_engine(pipeline));
    bool flushed = rt_gpu_flush(rt_pipeline_gpu(pipeline), &error);
    rt_lock(rt_pipeline_engine(pipeline));
    if (!flushed)
        rt_pipeline_fail(pipeline, &error);
}

/* Starts the copies of what has arrived, and frees what has been copied. */
static rt_next copy_in(rt_pipeline *pipeline, bool wanted)
{
    rt_next next = RT_NEXT_KICK;
    for (; pipeline->copied < pipeline->linked; next = RT_NEXT_AT_ONCE) {
        rt_fragment *fragment = rt_fragment_at(pipeline, pipeline->copied++);
        /* Also for a failed receive: a card's write must not surface after it has ended. */
        if (pipeline->path == RT_GPU_DIRECT)
            flush(pipeline);
        else if (fragment->data && wanted && !pipeline->failed)
            rt_pipeline_start_copy(pipeline, fragment);
    }
    for (; pipeline->freed < pipeline->copied; next = RT_NEXT_AT_ONCE) {
        if (!rt_pipeline_poll_copy(pipeline, rt_fragment_at(pipeline, pipeline->freed)))
            return next == RT_NEXT_AT_ONCE ? next : RT_NEXT_GPU;
        rt_pipeline_free_fragment(pipeline, false);
    }
    return next;
}

/* The payload reached the pool: it is small, or came before this receive. */
static rt_next copy_from_pool(rt_pipeline *pipeline)
{
    rt_op *receive = rt_pipeline_op(pipeline);
    if (!pipeline->ready && rt_pipeline_engine(pipeline)->closed) {
        receive->status = RT_CLOSED;
    } else if (!pipeline->ready && receive->size) {
        return rt_pipeline_poll_ready(pipeline) ? RT_NEXT_AT_ONCE : RT_NEXT_GPU;
    } else if (pipeline->offset < receive->size) {
        uint64_t length = rt_min(receive->size - pipeline->offset, RT_CHUNK);
        *rt_fragment_at(pipeline, pipeline->begun++) =
            (rt_fragment){.offset = pipeline->offset,
                          .length = length,
                          .data = receive->buffer->data + pipeline->offset};
        pipeline->offset += length;
        pipeline->linked++;
        return RT_NEXT_AT_ONCE;
    }
    rt_region_release(rt_transfer_take(pipeline->transfer));
    return RT_NEXT_AT_ONCE;
}

/* What is left was granted to a link that is gone, or not at all. */
static rt_next wind_up(rt_pipeline *pipeline)
{
    rt_engine *engine = rt_pipeline_engine(pipeline);
    int peer = rt_pipeline_op(pipeline)->peer;
    if (pipeline->path == RT_GPU_DIRECT && pipeline->freed < pipeline->begun)
        flush(pipeline);
    while (pipeline->freed < pipeline->begun)
        rt_pipeline_free_fragment(pipeline, true);
    rt_rdesc *rdesc = pipeline->rdesc ? paced_rdesc(engine, peer, (uint32_t)pipeline->rdesc) : NULL;
    if (rdesc && rdesc->rbuf.buffer == pipeline->rdesc)
        stop_pacing(engine, peer, rdesc);
    return RT_NEXT_NEVER;
}

static rt_next end(rt_pipeline *pipeline)
{
    const rt_op *receive = rt_pipeline_op(pipeline);
    rt_next next = copy_in(pipeline, receive->status == RT_OK);
    if (next != RT_NEXT_KICK)
        return next;
    return receive->status == RT_OK && receive->buffer ? copy_from_pool(pipeline)
                                                       : wind_up(pipeline);
}

rt_next rt_pipeline_recv_step(rt_pipeline *pipeline)
{
    const rt_op *receive = rt_pipeline_op(pipeline);
    if (pipeline->fragments[0].import)
        return end_ipc(pipeline);
    if (receive->state == RT_OP_ENDED)
        return end(pipeline);
    if (!pipeline->rdesc)
        return RT_NEXT_KICK;
    if (!pipeline->ready)
        return rt_pipeline_poll_ready(pipeline) ? RT_NEXT_AT_ONCE : RT_NEXT_GPU;
    if (!pipeline->routed) {
        route(pipeline);
        return RT_NEXT_AT_ONCE;
    }
    rt_next next = copy_in(pipeline, true);
    if (pipeline->offset == receive->layout.size ||
        pipeline->begun - pipeline->freed == RT_WINDOW || !is_matched(pipeline) ||
        rt_pipeline_engine(pipeline)->peers[receive->peer].failing)
        return next;
    if (!rt_chunk_available(pipeline))
        return next == RT_NEXT_KICK ? RT_NEXT_CHUNK : next;
    grant_chunk(pipeline);
    return RT_NEXT_AT_ONCE;
}
