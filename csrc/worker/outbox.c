/* Hands messages and payloads to a lane, and keeps what it cannot take yet. */
#include "worker/job.h"
#include "worker/lock.h"
#include "worker/peer.h"
#include "worker/report.h"

enum {
    /* The most that one flush pushes to a peer, so that other peers and threads are served too. */
    PROGRESS_BYTES = 2 << 20,
    /* Of answers that no transfer of ours accounts for. A peer that reads leaves far fewer. */
    MOST_ANSWER_BYTES = 32 << 20,
};

typedef struct queued_message {
    rt_list queue;
    size_t length;
    size_t sent;
    size_t cost; /* if it is such an answer */
    char bytes[];
} queued_message;

static void enqueue(rt_engine *engine, rt_peer *peer, rt_message_type type, const rt_bytes *pieces,
                    int count, size_t length)
{
    bool answers =
        engine->answered == peer && (type == RT_ACK || type == RT_CANCEL_ACK || type == RT_ABORT);
    size_t cost = answers ? sizeof(queued_message) + length : 0;
    if ((peer->answer_bytes += cost) > MOST_ANSWER_BYTES) {
        rt_peer_fail(engine, peer, "it goes on asking, and reads none of the answers");
        return;
    }
    queued_message *queued = malloc(sizeof *queued + length);
    if (!queued) {
        rt_peer_fail(engine, peer, "there was no memory for a message to it");
        return;
    }
    queued->length = length;
    queued->sent = 0;
    queued->cost = cost;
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

void rt_outbox_emit(rt_protocol *protocol, int index, const rt_message *message,
                    const rt_layout *payload)
{
    rt_engine *engine = RT_OWNER(protocol, rt_engine, mover.protocol);
    rt_peer *peer = rt_peer_at(engine, index);
    rt_lane *lane = peer->link.lane;
    /* Nothing may follow a message that was lost. */
    if (rt_peer_is_failing(peer))
        return;
    char head[RT_LONGEST_HEAD];
    rt_bytes pieces[RT_WIRE_PIECES + 1];
    int count = rt_wire_encode(message, head, pieces);
    pieces[count++] = flatten(engine, payload);
    size_t length = 0;
    for (int piece = 0; piece < count; piece++)
        length += pieces[piece].length;

    if (!rt_list_empty(&peer->outbox) || length > lane->can.max_frame || lane->inside_chunk ||
        !lane->transport->send(lane, RT_FRAME_MESSAGE, pieces, count, length))
        enqueue(engine, peer, message->type, pieces, count, length);
    peer->link.stats.sent[message->type]++;
    if (engine->trace.on)
        rt_trace_message(engine, RT_RECORD_SENT, index, message);
    peer->link.stats.bytes_staged += payload ? payload->size : 0;
    peer->spoke = true;
    rt_peer_touch(engine, peer);
}

static bool send_queued(rt_peer *peer)
{
    rt_lane *lane = peer->link.lane;
    queued_message *queued = RT_FIRST(&peer->outbox, queued_message, queue);
    if (!queued || lane->inside_chunk)
        return false;
    size_t left = queued->length - queued->sent;
    rt_bytes piece = {queued->bytes + queued->sent, rt_min(left, lane->can.max_frame)};
    rt_frame_kind kind = piece.length < left ? RT_FRAME_PARTIAL : RT_FRAME_MESSAGE;
    if (!lane->transport->send(lane, kind, &piece, 1, piece.length))
        return false;
    queued->sent += piece.length;
    if (kind == RT_FRAME_MESSAGE) {
        rt_list_remove(&queued->queue);
        peer->answer_bytes -= queued->cost;
        free(queued);
    }
    return true;
}

/* Messages go first, which also keeps every payload behind its TENSOR_WRITE. */
static bool push(rt_peer *peer, uint64_t *pushed)
{
    if (rt_list_empty(&peer->link.pushing) ||
        !(rt_list_empty(&peer->outbox) || peer->link.lane->inside_chunk))
        return false;
    rt_expect_delay();
    return rt_link_push(&peer->link, pushed);
}

/* True if anything went. */
static bool serve(rt_engine *engine, rt_peer *peer)
{
    rt_lane *lane = peer->link.lane;
    uint64_t pushed = 0;
    bool went = false;
    while (!rt_peer_is_failing(peer) && pushed < PROGRESS_BYTES &&
           (send_queued(peer) || push(peer, &pushed)))
        went = true;
    rt_peer_part(engine, peer);
    rt_track_pending_cancels(engine, peer);
    lane->transport->flush(lane);
    rt_list_remove(&peer->dirty);
    if (pushed >= PROGRESS_BYTES)
        rt_list_append(&engine->unfinished, &peer->dirty);
    return went || pushed;
}

static void uncork(rt_engine *engine)
{
    rt_cork *cork = &engine->cork;
    cork->closed = false;
    cork->calls = 0;
    cork->bytes = 0;
    RT_EACH (node, &cork->sends) {
        rt_list_remove(node);
        rt_payload_unhold(&engine->mover, &RT_OWNER(node, rt_transfer, corked)->payload);
    }
}

bool rt_flush(rt_engine *engine)
{
    bool went = false;
    for (;;) {
        rt_peer *peer = RT_FIRST(&engine->dirty, rt_peer, dirty);
        if (!rt_list_empty(&engine->mover.due)) {
            rt_mover_advance(&engine->mover);
        } else if (!rt_list_empty(&engine->due_jobs)) {
            rt_job *job = RT_OWNER(engine->due_jobs.next, rt_job, queue);
            rt_list_remove(&job->queue);
            job->step(job);
        } else if (peer) {
            if (peer->link.lane)
                went |= serve(engine, peer);
            else
                rt_list_remove(&peer->dirty);
            rt_report_losses(engine, peer);
        } else if (engine->cork.calls || !rt_list_empty(&engine->cork.sends)) {
            uncork(engine);
        } else {
            return went;
        }
    }
}
