/*
 * Posts and completions. Every send, and the last write of a payload, uses up one of the peer's
 * posted receives; every send's immediate tells how many we have posted again.
 */
#include <arpa/inet.h>

#include "base/error.h"
#include "transport/verbs/verbs.h"

enum {
    /* Bytes of RDMA writes in flight. Control messages wait behind no more than this. */
    WINDOW = 4 << 20,
    /* Kept back, of our send slots and of the peer's receives, so that credit can always go. */
    RESERVE = 2,
};

/* A failed completion has no valid opcode, so its id tells which queue it is from. */
static const uint64_t receive_id = (uint64_t)1 << 63;

static bool fail(rt_qp *qp, const char *what, const char *cause)
{
    const char *event = rt_device_last_event(qp->device);
    if (!qp->failed && !qp->hung_up)
        rt_fail(&qp->link.failure, RT_PEER_LOST, "%s on %s: %s%s%s", what, qp->device->name, cause,
                event ? "; the device last reported: " : "", event ? event : "");
    qp->failed = true;
    return false;
}

static char *receive_slot(const rt_qp *qp, uint64_t number)
{
    return qp->slots + number % qp->depth * RT_VERBS_SLOT;
}

static char *next_send_slot(const rt_qp *qp)
{
    return qp->slots + (qp->depth + qp->posted % qp->depth) * RT_VERBS_SLOT;
}

bool rt_qp_post_receives(rt_qp *qp, uint32_t count)
{
    while (count) {
        struct ibv_sge spans[RT_VERBS_BATCH];
        struct ibv_recv_wr requests[RT_VERBS_BATCH];
        struct ibv_recv_wr *refused;
        uint32_t batch = (uint32_t)rt_min(count, RT_VERBS_BATCH);
        for (uint32_t index = 0; index < batch; index++) {
            spans[index] = (struct ibv_sge){(uintptr_t)receive_slot(qp, qp->reposted + index),
                                            RT_VERBS_SLOT, qp->slots_key->lkey};
            requests[index] = (struct ibv_recv_wr){
                receive_id, index + 1 < batch ? &requests[index + 1] : NULL, &spans[index], 1};
        }
        int code = ibv_post_recv(qp->handle, requests, &refused);
        if (code)
            return fail(qp, "posting a receive failed", strerror(code));
        qp->reposted += batch;
        count -= batch;
    }
    return true;
}

/* ---- Sending ---- */

static bool has_slot(const rt_qp *qp, uint32_t reserve)
{
    return !qp->failed && qp->posted - qp->completed + reserve < qp->depth;
}

static bool has_credit(const rt_qp *qp)
{
    return qp->credits_spent - qp->credits_returned + RESERVE < qp->peer_receives;
}

static bool ring_doorbell(rt_qp *qp)
{
    struct ibv_send_wr *refused;
    int code = qp->chained ? ibv_post_send(qp->handle, qp->chain, &refused) : 0;
    qp->chained = 0;
    return code == 0 || fail(qp, "posting a send failed", strerror(code));
}

static bool post(rt_qp *qp, const struct ibv_send_wr *wanted, struct ibv_sge span, rt_posted record)
{
    struct ibv_send_wr *request = &qp->chain[qp->chained];
    *request = *wanted;
    if (qp->chained)
        request[-1].next = request;
    qp->chain_spans[qp->chained] = span;
    qp->posts[qp->posted % qp->depth] = record;
    request->wr_id = ++qp->posted;
    request->sg_list = &qp->chain_spans[qp->chained];
    request->num_sge = span.length != 0;
    /* The CPU copies inline data, so only our slots qualify: a tensor may lie on a GPU. */
    if (span.length && span.length <= qp->max_inline && span.lkey == qp->slots_key->lkey)
        request->send_flags |= IBV_SEND_INLINE;
    /* mlx5 frees an unsignalled slot only when a later completion is polled. */
    if (qp->posted - qp->last_signalled >= qp->depth / 4)
        request->send_flags |= IBV_SEND_SIGNALED;
    if (request->send_flags & IBV_SEND_SIGNALED)
        qp->last_signalled = qp->posted;
    if (request->opcode != IBV_WR_RDMA_WRITE)
        qp->credits_spent++;
    qp->in_flight += record.written;
    return ++qp->chained < RT_VERBS_BATCH || ring_doorbell(qp);
}

/* Sends the first `length` bytes of the next slot. None at all is bare credit. */
static bool post_slot(rt_qp *qp, size_t length, unsigned flags)
{
    struct ibv_send_wr request = {
        .opcode = IBV_WR_SEND_WITH_IMM,
        .send_flags = flags,
        .imm_data = htonl((uint32_t)(qp->reposted - qp->depth)),
    };
    qp->reposts_reported = qp->reposted;
    struct ibv_sge span = {(uintptr_t)next_send_slot(qp), (uint32_t)length, qp->slots_key->lkey};
    return post(qp, &request, span, (rt_posted){0});
}

static bool post_frame(rt_qp *qp, rt_frame_kind kind, size_t length, uint32_t tag, unsigned flags)
{
    rt_store(next_send_slot(qp), RT_FRAME_HEAD, rt_frame_pack(kind, length, tag));
    return post_slot(qp, RT_FRAME_HEAD + length, flags);
}

bool rt_qp_send(rt_link *link, rt_frame_kind kind, const rt_bytes *pieces, int count, size_t length)
{
    rt_qp *qp = rt_qp_of(link);
    if (!has_slot(qp, RESERVE) || !has_credit(qp))
        return false;
    rt_gather(next_send_slot(qp) + RT_FRAME_HEAD, pieces, count);
    return post_frame(qp, kind, length, 0, 0);
}

static bool push_chunk(rt_qp *qp, rt_move *move)
{
    size_t length = rt_min(move->source->size - move->offset, qp->link.max_frame);
    rt_layout_read(move->source, move->offset, next_send_slot(qp) + RT_FRAME_HEAD, length);
    if (!post_frame(qp, RT_FRAME_CHUNK, length, (uint32_t)move->rbuf.buffer, 0))
        return false;
    qp->link.staged += length;
    move->offset += length;
    return true;
}

/* A source that is not registered goes through the send slots, and still lands in place. */
static struct ibv_sge next_span(rt_qp *qp, const rt_move *move)
{
    uint64_t left = move->source->size - move->offset;
    if (move->mr)
        return (struct ibv_sge){(uintptr_t)(move->source->flat + move->offset),
                                (uint32_t)rt_min(left, qp->max_write), move->mr->lkey};
    uint32_t length = (uint32_t)rt_min(left, RT_SMALL_SIZE);
    rt_layout_read(move->source, move->offset, next_send_slot(qp), length);
    qp->link.staged += length;
    return (struct ibv_sge){(uintptr_t)next_send_slot(qp), length, qp->slots_key->lkey};
}

static bool push_write(rt_qp *qp, rt_move *move)
{
    struct ibv_sge span = next_span(qp, move);
    bool last = move->offset + span.length == move->source->size;
    struct ibv_send_wr request = {
        .opcode = last && !move->partial ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE,
        .send_flags = last || move->mr ? IBV_SEND_SIGNALED : 0,
        .imm_data = htonl((uint32_t)move->rbuf.buffer),
        .wr.rdma = {move->rbuf.address + move->offset, (uint32_t)move->rbuf.rkey},
    };
    if (!post(qp, &request, span, (rt_posted){span.length, last ? move : NULL}))
        return false;
    move->offset += span.length;
    return true;
}

bool rt_qp_push(rt_link *link, rt_move *move)
{
    rt_qp *qp = rt_qp_of(link);
    if (!has_slot(qp, RESERVE) || !has_credit(qp))
        return false;
    if (move->rbuf.path == RT_PATH_STREAM)
        return push_chunk(qp, move);
    /* Staged writes are mostly unsignalled, so only the slots can bound them. */
    return (!move->mr || qp->in_flight < WINDOW) && push_write(qp, move);
}

bool rt_qp_flush(rt_link *link)
{
    rt_qp *qp = rt_qp_of(link);
    if (qp->reposted - qp->reposts_reported >= qp->depth / 2 && has_slot(qp, 0))
        post_slot(qp, 0, 0);
    return ring_doorbell(qp);
}

/* ---- Completions ---- */

/* A completion also stands for the unsignalled posts before it. */
static rt_event_kind send_completed(rt_qp *qp, uint64_t number, rt_event *event)
{
    event->move = NULL;
    for (; qp->completed < number; qp->completed++) {
        const rt_posted *record = &qp->posts[qp->completed % qp->depth];
        qp->in_flight -= record->written;
        event->move = record->ends;
    }
    return event->move ? RT_EVENT_MOVED : RT_EVENT_ROOM;
}

static rt_event_kind protocol_error(rt_qp *qp, const char *what)
{
    fail(qp, "it broke the protocol", what);
    return RT_EVENT_FAILED;
}

static rt_event_kind receive_completed(rt_qp *qp, const struct ibv_wc *done, rt_event *event)
{
    const char *slot = receive_slot(qp, qp->received++);
    uint32_t immediate = ntohl(done->imm_data);
    if (!(done->wc_flags & IBV_WC_WITH_IMM))
        return protocol_error(qp, "a send without an immediate");
    if (done->opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
        event->frame.tag = immediate;
        return RT_EVENT_LANDED;
    }
    if (immediate - qp->credits_returned > qp->credits_spent - qp->credits_returned)
        return protocol_error(qp, "credit for more than it was sent");
    qp->credits_returned = immediate;
    if (done->byte_len == 0)
        return RT_EVENT_ROOM;
    rt_frame frame = rt_frame_unpack(rt_load(slot, RT_FRAME_HEAD));
    if (done->byte_len != RT_FRAME_HEAD + frame.length)
        return protocol_error(qp, "a frame whose head disagrees with its length");
    *event = (rt_event){.frame = frame, .data = slot + RT_FRAME_HEAD};
    return RT_EVENT_FRAME;
}

static bool fetch_batch(rt_qp *qp)
{
    if (qp->batch_next < qp->batch_count)
        return true;
    int count = ibv_poll_cq(qp->completions, RT_VERBS_BATCH, qp->batch);
    qp->batch_next = 0;
    qp->batch_count = count > 0 ? count : 0;
    if (count < 0)
        fail(qp, "polling failed", "the completion queue is in error");
    return count > 0;
}

rt_event_kind rt_qp_poll(rt_link *link, rt_event *event)
{
    rt_qp *qp = rt_qp_of(link);
    /* The events that these slots held have all been handled by now. */
    uint32_t used = (uint32_t)(qp->received + qp->depth - qp->reposted);
    if (used && qp->batch_next == qp->batch_count && !qp->failed)
        rt_qp_post_receives(qp, used);
    /* What arrived before the peer went is still read. */
    if (!fetch_batch(qp))
        return qp->failed || qp->hung_up ? RT_EVENT_FAILED : RT_EVENT_NONE;
    const struct ibv_wc *done = &qp->batch[qp->batch_next++];
    if (done->status != IBV_WC_SUCCESS) {
        fail(qp, done->wr_id == receive_id ? "an RDMA receive failed" : "an RDMA send failed",
             rt_ibv.wc_status_str(done->status));
        return RT_EVENT_FAILED;
    }
    if (done->wr_id == receive_id)
        return receive_completed(qp, done, event);
    return send_completed(qp, done->wr_id, event);
}

bool rt_qp_arm(rt_link *link, bool wants_room)
{
    (void)wants_room;
    rt_qp *qp = rt_qp_of(link);
    int code = qp->armed ? 0 : ibv_req_notify_cq(qp->completions, 0);
    if (code)
        fail(qp, "arming the completion queue failed", strerror(code));
    qp->armed = true;
    /* A completion from before the arming raises no event. */
    return !fetch_batch(qp) && !qp->failed && !qp->hung_up;
}

void rt_qp_wake(rt_link *link, int which)
{
    rt_qp *qp = rt_qp_of(link);
    struct ibv_cq *queue;
    void *context;
    if (which == 0) {
        qp->hung_up |= !rt_link_drain_socket(link);
    } else if (rt_ibv.get_cq_event(qp->channel, &queue, &context) == 0) {
        rt_ibv.ack_cq_events(queue, 1);
        qp->armed = false;
    }
}

/* A path that drops full-sized packets passes small ones, and would hang the first tensor. */
rt_status rt_verbs_probe(rt_link *link, rt_error *error)
{
    rt_qp *qp = rt_qp_of(link);
    if (!qp->probing)
        post_frame(qp, RT_FRAME_PADDING, qp->path_mtu, 0, IBV_SEND_SIGNALED);
    ring_doorbell(qp);
    qp->probing = true;
    rt_event event;
    rt_event_kind kind = rt_qp_poll(link, &event);
    if (kind == RT_EVENT_FAILED)
        return rt_fail(error, RT_UNAVAILABLE, "%s", link->failure.text);
    return qp->completed ? RT_OK : RT_PENDING;
}
