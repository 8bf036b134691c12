/* Passes lanes' events to the payload layer. Handlers return NULL or the peer's protocol error. */
#include "transport/bond.h"
#include "worker/job.h"
#include "worker/lock.h"
#include "worker/peer.h"
#include "worker/report.h"

enum {
    /* The most that one turn reads, so that other sources and threads are served too. */
    PROGRESS_EVENTS = 256,
    PROGRESS_BYTES = 2 << 20,
};

/* A message that is still in a lane's memory could be changed by the peer once it is checked. */
static const char *decode(rt_engine *engine, rt_peer *peer, rt_bytes bytes, rt_message *message)
{
    char *spare = peer->partial_length ? NULL : engine->incoming;
    return rt_protocol_decode(&engine->mover.protocol, peer->link.peer, bytes, spare,
                              sizeof engine->incoming, message);
}

static const char *on_message(rt_engine *engine, rt_peer *peer, rt_bytes bytes)
{
    rt_message message;
    const char *protocol_error = decode(engine, peer, bytes, &message);
    if (protocol_error)
        return protocol_error;
    peer->link.stats.received[message.type]++;
    if (engine->trace.on)
        rt_trace_message(engine, RT_RECORD_RECEIVED, peer->link.peer, &message);
    if (rt_bytes_equal(message.key.scope, engine->served.scope) &&
        rt_bytes_equal(message.key.text, engine->served.text))
        rt_job_wake_server(engine);
    engine->answered = peer;
    protocol_error = rt_link_on_message(&engine->mover, &peer->link, &message);
    engine->answered = NULL;
    return protocol_error;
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
    const char *protocol_error =
        keep_partial(peer, bytes)
            ?: on_message(engine, peer, (rt_bytes){peer->partial.data, peer->partial_length});
    free(peer->partial.data);
    peer->partial = (rt_buffer){0};
    peer->partial_length = 0;
    return protocol_error;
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
        rt_expect_delay();
        return rt_link_on_chunk(&engine->mover, &peer->link, event);
    case RT_FRAME_PADDING:
        return NULL;
    }
    return "a frame of an unknown kind";
}

/* False if the peer was dropped. */
static bool handle(rt_engine *engine, rt_event_kind kind, const rt_event *event, double now)
{
    rt_peer *peer = RT_OWNER(event->lane->owner, rt_peer, link);
    const char *protocol_error = NULL;
    rt_peer_touch(engine, peer);
    /* A card completes our sends even while the peer's process is frozen. */
    if (kind == RT_EVENT_FRAME || kind == RT_EVENT_LANDED)
        peer->last_heard = now;
    if (kind == RT_EVENT_FRAME) {
        protocol_error = on_frame(engine, peer, event);
    } else if (kind == RT_EVENT_LANDED) {
        protocol_error = rt_link_on_put(&engine->mover, &peer->link, event->frame.tag);
    } else if (kind == RT_EVENT_PUT_DONE) {
        rt_on_put_done(event->context);
    } else if (kind == RT_EVENT_RAIL_DOWN || kind == RT_EVENT_RAIL_UP) {
        rt_notify(engine, kind == RT_EVENT_RAIL_UP ? RT_NOTICE_RECOVERED : RT_NOTICE_WARNING,
                  peer->link.peer, event->data);
    } else if (kind == RT_EVENT_FAILED) {
        rt_peer_drop(engine, peer, RT_PEER_LOST, event->lane->failure.text);
        return false;
    }
    if (!protocol_error)
        return true;
    rt_error reason;
    rt_fail(&reason, RT_PEER_LOST, "it sent %s", protocol_error);
    rt_peer_drop(engine, peer, RT_PEER_LOST, reason.text);
    return false;
}

bool rt_inbox_poll(rt_engine *engine, rt_source *source, double now)
{
    const rt_transfer *awaited = engine->callers.awaited;
    if (awaited && awaited->status != RT_PENDING)
        awaited = NULL;
    uint64_t bytes = 0;
    bool active = false;
    bool drained = false;
    for (int events = 0; events < PROGRESS_EVENTS && bytes < PROGRESS_BYTES; events++) {
        rt_event event = {0};
        rt_event_kind kind = rt_source_poll(source, &event);
        if ((drained = kind == RT_EVENT_NONE))
            break;
        active |= kind != RT_EVENT_ROOM;
        bytes += event.frame.length;
        if (!handle(engine, kind, &event, now))
            return true;
        /* The caller is wanted back, and what follows may yet find its receive waiting. */
        if (awaited && awaited->status != RT_PENDING)
            break;
    }
    rt_source_end_turn(source, drained && !active);
    return active || !drained;
}
