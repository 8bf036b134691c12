/* Passes a link's events to the state machine. Handlers return NULL or a protocol error. */
#include <stdio.h>

#include "memory/copy_threads.h"
#include "worker/engine.h"

/* The most that one poll reads, so that other peers and threads are served too. */
enum {
    PROGRESS_EVENTS = 256,
    PROGRESS_BYTES = 2 << 20,
};

/* A message that is still in a link's memory could be changed by the peer once it is checked. */
static const char *decode(rt_engine *engine, rt_peer *peer, rt_bytes bytes, rt_message *message)
{
    if (peer->partial_length)
        return rt_wire_decode(bytes, message);
    return rt_wire_decode_shared(bytes, engine->incoming, sizeof engine->incoming, message);
}

static const char *on_message(rt_engine *engine, rt_peer *peer, rt_bytes bytes)
{
    rt_message message;
    const char *protocol_error = decode(engine, peer, bytes, &message);
    if (protocol_error)
        return protocol_error;
    peer->stats.received[message.type]++;
    if (engine->trace.on)
        rt_trace_message(engine, RT_RECORD_RECEIVED, peer->index, &message);
    if (rt_message_is_eager(&message)) {
        peer->stats.bytes_received += message.size;
        peer->stats.bytes_staged += message.size;
    }
    protocol_error = rt_protocol_handle(&engine->protocol, peer->index, &message);
    return protocol_error || message.type < RT_READY ? protocol_error
                                                     : rt_pacing_handle(engine, peer, &message);
}

/* The buffer grows only as bytes come, so that a bare claim allocates nothing. */
static const char *keep_partial(rt_peer *peer, rt_bytes bytes)
{
    rt_buffer *kept = &peer->partial;
    uint64_t length = peer->partial_length + bytes.length;
    if (bytes.length == 0)
        return "an empty fragment";
    if (length > kept->capacity) {
        char *data = realloc(kept->data, 2 * length);
        if (!data)
            return "a message for which this process has no memory";
        *kept = (rt_buffer){data, 2 * length};
    }
    memcpy(kept->data + peer->partial_length, bytes.data, bytes.length);
    peer->partial_length = length;
    return rt_wire_check_start((rt_bytes){kept->data, length});
}

static const char *on_last_part(rt_engine *engine, rt_peer *peer, rt_bytes bytes)
{
    const char *protocol_error = keep_partial(peer, bytes);
    if (!protocol_error)
        protocol_error =
            on_message(engine, peer, (rt_bytes){peer->partial.data, peer->partial_length});
    rt_inbox_clear(peer);
    return protocol_error;
}

void rt_inbox_clear(rt_peer *peer)
{
    free(peer->partial.data);
    peer->partial = (rt_buffer){0};
    peer->partial_length = 0;
}

static rt_rdesc *moving_by(rt_engine *engine, rt_peer *peer, uint32_t tag, rt_path path)
{
    rt_rdesc *rdesc = rt_protocol_rdesc(&engine->protocol, peer->index, tag);
    bool expected = rdesc && rdesc->state == RT_RDESC_MOVING && rdesc->rbuf.path == path;
    return expected ? rdesc : NULL;
}

void rt_inbox_landed(rt_engine *engine, rt_peer *peer, rt_rdesc *rdesc)
{
    peer->stats.bytes_received += rdesc->size;
    rt_protocol_landed(&engine->protocol, rdesc);
}

static void store_chunk(rt_engine *engine, rt_peer *peer, rt_rdesc *rdesc, const rt_event *event)
{
    rt_layout target;
    if (!rt_rdesc_target(rdesc, &target))
        return;
    rdesc->started = true;
    if (event->data && rt_layout_is_flat(&target))
        rt_copy(target.flat + rdesc->landed, event->data, event->frame.length,
                rt_member_of(engine, peer)->arriving);
    else if (event->data)
        rt_layout_write(&target, rdesc->landed, event->data, event->frame.length);
    peer->stats.bytes_staged += event->data ? event->frame.length : 0;
    char *next;
    if (event->following &&
        rt_layout_run(&target, rdesc->landed + event->frame.length, &next) >= event->following)
        peer->link->table->sink(peer->link, next);
}

/* What is streamed without pacing cannot wait for a GPU, so it lands in the pool. */
static bool keep_off_gpu(rt_rdesc *rdesc)
{
    if (rdesc->buffer || !rdesc->receive || !rdesc->receive->layout.on_gpu)
        return true;
    rt_region *region = rt_pool_allocate(rdesc->size);
    rdesc->buffer = region ? &region->buffer : NULL;
    return region != NULL;
}

static const char *on_chunk(rt_engine *engine, rt_peer *peer, const rt_event *event)
{
    rt_rdesc *rdesc = moving_by(engine, peer, event->frame.tag, RT_PATH_STREAM);
    if (!rdesc)
        return rt_pipeline_recv_on_chunk(engine, peer, event);
    if (event->frame.length + event->following > rdesc->size - rdesc->landed)
        return "payload that was not announced";
    if (!keep_off_gpu(rdesc))
        return "a tensor for which this process has no memory";
    rt_expect_delay();
    store_chunk(engine, peer, rdesc, event);
    rdesc->landed += event->frame.length;
    if (rdesc->landed == rdesc->size)
        rt_inbox_landed(engine, peer, rdesc);
    return NULL;
}

static const char *on_frame(rt_engine *engine, rt_peer *peer, const rt_event *event)
{
    rt_bytes bytes = {event->data, event->frame.length};
    switch (event->frame.kind) {
    case RT_FRAME_MESSAGE:
        return peer->partial_length ? on_last_part(engine, peer, bytes)
                                    : on_message(engine, peer, bytes);
    case RT_FRAME_PARTIAL:
        return keep_partial(peer, bytes);
    case RT_FRAME_CHUNK:
        return on_chunk(engine, peer, event);
    case RT_FRAME_PADDING:
        return NULL;
    }
    return "a frame of an unknown kind";
}

static const char *on_landed(rt_engine *engine, rt_peer *peer, uint32_t tag)
{
    rt_rdesc *rdesc = moving_by(engine, peer, tag, RT_PATH_WRITE);
    if (!rdesc)
        return rt_pipeline_recv_on_write(engine, peer, tag);
    rt_inbox_landed(engine, peer, rdesc);
    return NULL;
}

static void on_moved(rt_engine *engine, rt_transfer *send)
{
    if (send->pipeline)
        rt_pipeline_send_written(send->pipeline);
    else
        rt_protocol_moved(&engine->protocol, &send->op);
}

/* False if the peer was dropped. */
static bool handle(rt_engine *engine, rt_peer *peer, rt_event_kind kind, const rt_event *event)
{
    const char *protocol_error = NULL;
    if (kind == RT_EVENT_FRAME) {
        protocol_error = on_frame(engine, peer, event);
    } else if (kind == RT_EVENT_LANDED) {
        protocol_error = on_landed(engine, peer, event->frame.tag);
    } else if (kind == RT_EVENT_MOVED) {
        on_moved(engine, RT_OWNER(event->move, rt_transfer, move));
    } else if (kind == RT_EVENT_FAILED) {
        rt_peer_drop(engine, peer, RT_PEER_LOST, peer->link->failure.text);
        return false;
    }
    if (!protocol_error)
        return true;
    rt_error reason;
    rt_fail(&reason, RT_PEER_LOST, "it sent %s", protocol_error);
    rt_peer_drop(engine, peer, RT_PEER_LOST, reason.text);
    return false;
}

bool rt_inbox_poll(rt_engine *engine, rt_peer *peer, double now)
{
    rt_link *link = peer->link;
    const rt_transfer *awaited = engine->awaited;
    if (awaited && awaited->status != RT_PENDING)
        awaited = NULL;
    uint64_t bytes = 0;
    int events = 0;
    for (; events < PROGRESS_EVENTS && bytes < PROGRESS_BYTES; events++) {
        rt_event event = {0};
        rt_event_kind kind = link->table->poll(link, &event);
        if (kind == RT_EVENT_NONE && peer->failing) {
            rt_peer_drop(engine, peer, RT_PEER_LOST, peer->failure.text);
            return true;
        }
        if (kind == RT_EVENT_NONE)
            break;
        /* A card completes our sends even while the peer's process is frozen. */
        if (kind == RT_EVENT_FRAME || kind == RT_EVENT_LANDED)
            peer->last_heard = now;
        bytes += event.frame.length;
        if (!handle(engine, peer, kind, &event))
            return true;
        /* The caller is wanted back, and what follows may yet find its receive waiting. */
        if (awaited && awaited->status != RT_PENDING)
            return true;
    }
    return events != 0;
}
