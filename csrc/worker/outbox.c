/* Hands messages and payloads to a link, and keeps what it cannot take yet. */
#include "worker/engine.h"

/* The most that one call pushes, so that other peers and threads are served too. */
enum {
    PROGRESS_BYTES = 2 << 20
};

typedef struct queued_message {
    rt_list queue;
    size_t length;
    size_t sent;
    char bytes[];
} queued_message;

void rt_peer_touch(rt_engine *engine, rt_peer *peer)
{
    if (rt_list_empty(&peer->dirty))
        rt_list_append(&engine->dirty, &peer->dirty);
}

static void enqueue(rt_engine *engine, rt_peer *peer, const rt_bytes *pieces, int count,
                    size_t length)
{
    queued_message *queued = malloc(sizeof *queued + length);
    if (!queued) {
        rt_peer_fail(engine, peer, "there was no memory for a message to it");
        return;
    }
    queued->length = length;
    queued->sent = 0;
    rt_gather(queued->bytes, pieces, count);
    rt_list_append(&peer->outbox, &queued->queue);
}

static rt_bytes flatten(rt_engine *engine, const rt_layout *payload)
{
    if (!payload)
        return (rt_bytes){0};
    if (rt_layout_is_flat(payload))
        return (rt_bytes){payload->flat, payload->size};
    rt_layout_read(payload, 0, engine->scratch, payload->size);
    return (rt_bytes){engine->scratch, payload->size};
}

void rt_ops_emit(rt_protocol *protocol, int index, const rt_message *message,
                 const rt_layout *payload)
{
    rt_engine *engine = rt_engine_of(protocol);
    rt_peer *peer = &engine->peers[index];
    rt_link *link = peer->link;
    /* Nothing may follow a message that was lost. */
    if (peer->failing)
        return;
    char head[RT_HEAD_SIZE];
    rt_wire_encode(message, head);
    rt_bytes pieces[] = {
        {head, sizeof head},  message->key.scope,       message->key.text,
        message->description, flatten(engine, payload),
    };
    int count = sizeof pieces / sizeof *pieces;
    size_t length = 0;
    for (int piece = 0; piece < count; piece++)
        length += pieces[piece].length;

    if (!rt_list_empty(&peer->outbox) || length > link->max_frame ||
        !link->table->send(link, RT_FRAME_MESSAGE, pieces, count, length))
        enqueue(engine, peer, pieces, count, length);
    peer->stats.sent[message->type]++;
    if (engine->trace.on)
        rt_trace_message(engine, RT_RECORD_SENT, index, message);
    peer->stats.bytes_staged += payload ? payload->size : 0;
    peer->spoke = true;
    rt_peer_touch(engine, peer);
}

static bool send_queued(rt_peer *peer)
{
    rt_link *link = peer->link;
    queued_message *queued = RT_FIRST(&peer->outbox, queued_message, queue);
    if (!queued)
        return false;
    size_t left = queued->length - queued->sent;
    rt_bytes piece = {queued->bytes + queued->sent, rt_min(left, link->max_frame)};
    rt_frame_kind kind = piece.length < left ? RT_FRAME_PARTIAL : RT_FRAME_MESSAGE;
    if (!link->table->send(link, kind, &piece, 1, piece.length))
        return false;
    queued->sent += piece.length;
    if (kind == RT_FRAME_MESSAGE) {
        rt_list_remove(&queued->queue);
        free(queued);
    }
    return true;
}

/* Messages go first, which also keeps every payload behind its TENSOR_WRITE. */
static bool push_next(rt_engine *engine, rt_peer *peer, uint64_t *pushed)
{
    rt_link *link = peer->link;
    rt_transfer *transfer = RT_FIRST(&peer->moves, rt_transfer, moving);
    if (!transfer || !(rt_list_empty(&peer->outbox) || link->inside_chunk))
        return false;
    rt_expect_delay();
    rt_move *move = &transfer->move;
    uint64_t before = move->offset;
    bool went = move->source->size == 0 || link->table->push(link, move);
    *pushed += move->offset - before;
    if (move->offset < move->source->size)
        return went;
    rt_list_remove(&transfer->moving);
    if (transfer->pipeline)
        rt_pipeline_send_pushed(transfer->pipeline);
    else if (move->rbuf.path == RT_PATH_STREAM)
        rt_protocol_moved(&engine->protocol, &transfer->op);
    return true;
}

bool rt_outbox_pump(rt_engine *engine, rt_peer *peer)
{
    rt_link *link = peer->link;
    uint64_t pushed = 0;
    bool went = false;
    while (!peer->failing && pushed < PROGRESS_BYTES &&
           (send_queued(peer) || push_next(engine, peer, &pushed)))
        went = true;
    rt_peer_part(engine, peer);
    rt_track_pending_cancels(engine, peer);
    bool flushed = link->table->flush(link);
    peer->blocked = !flushed || !rt_list_empty(&peer->outbox) || !rt_list_empty(&peer->moves);
    if (peer->blocked)
        rt_peer_wake(engine, peer);
    return went || pushed;
}

void rt_flush(rt_engine *engine)
{
    while (!rt_list_empty(&engine->dirty)) {
        rt_peer *peer = RT_OWNER(engine->dirty.next, rt_peer, dirty);
        if (peer->link)
            rt_outbox_pump(engine, peer);
        rt_list_remove(&peer->dirty);
        rt_report_losses(engine, peer);
    }
    rt_cork_flushed(engine);
}

void rt_outbox_clear(rt_peer *peer)
{
    RT_EACH (node, &peer->outbox)
        free(RT_OWNER(node, queued_message, queue));
    rt_list_init(&peer->outbox);
    peer->blocked = false;
}
