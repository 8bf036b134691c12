/*
 * Posts and completions. Every send, and the last write of a payload, uses up one of the peer's
 * posted receives; every send's immediate tells how many we have posted again.
 */
#include <arpa/inet.h>

#include "link/verbs/verbs.h"
#include "util/error.h"

enum {
    /* Bytes of RDMA writes in flight. Control messages wait behind no more than this. */
    WINDOW = 4 << 20,
    /* Kept back, of our send slots and of the peer's receives, so that credit can always go. */
    RESERVE = 2,
};

/* A failed completion has no valid opcode, so its id tells which queue it is from. */
static const uint64_t receive_id = (uint64_t)1 << 63;

static bool fail(rt_pair *pair, const char *what, const char *cause)
{
    const char *event = rt_device_last_event(pair->device);
    if (!pair->failed && !pair->hung_up)
        rt_fail(&pair->link.failure, RT_PEER_LOST, "%s on %s: %s%s%s", what, pair->device->name,
                cause, event ? "; the device last reported: " : "", event ? event : "");
    pair->failed = true;
    return false;
}

static char *receive_slot(const rt_pair *pair, uint64_t number)
{
    return pair->slots + number % pair->depth * RT_VERBS_SLOT;
}

static char *next_send_slot(const rt_pair *pair)
{
    return pair->slots + (pair->depth + pair->posted % pair->depth) * RT_VERBS_SLOT;
}

bool rt_pair_post_receives(rt_pair *pair, uint32_t count)
{
    while (count) {
        struct ibv_sge spans[RT_VERBS_BATCH];
        struct ibv_recv_wr requests[RT_VERBS_BATCH];
        struct ibv_recv_wr *refused;
        uint32_t batch = (uint32_t)rt_min(count, RT_VERBS_BATCH);
        for (uint32_t index = 0; index < batch; index++) {
            spans[index] = (struct ibv_sge){(uintptr_t)receive_slot(pair, pair->reposted + index),
                                            RT_VERBS_SLOT, pair->slots_key->lkey};
            requests[index] = (struct ibv_recv_wr){
                receive_id, index + 1 < batch ? &requests[index + 1] : NULL, &spans[index], 1};
        }
        int code = ibv_post_recv(pair->queue_pair, requests, &refused);
        if (code)
            return fail(pair, "posting a receive failed", strerror(code));
        pair->reposted += batch;
        count -= batch;
    }
    return true;
}

/* ---- Sending ---- */

static bool has_slot(const rt_pair *pair, uint32_t reserve)
{
    return !pair->failed && pair->posted - pair->completed + reserve < pair->depth;
}

static bool has_credit(const rt_pair *pair)
{
    return pair->credits_spent - pair->credits_returned + RESERVE < pair->peer_receives;
}

static bool ring_doorbell(rt_pair *pair)
{
    struct ibv_send_wr *refused;
    int code = pair->chained ? ibv_post_send(pair->queue_pair, pair->chain, &refused) : 0;
    pair->chained = 0;
    return code == 0 || fail(pair, "posting a send failed", strerror(code));
}

static bool post(rt_pair *pair, const struct ibv_send_wr *wanted, struct ibv_sge span,
                 rt_posted record)
{
    struct ibv_send_wr *request = &pair->chain[pair->chained];
    *request = *wanted;
    if (pair->chained)
        request[-1].next = request;
    pair->chain_spans[pair->chained] = span;
    pair->posts[pair->posted % pair->depth] = record;
    request->wr_id = ++pair->posted;
    request->sg_list = &pair->chain_spans[pair->chained];
    request->num_sge = span.length != 0;
    /* The CPU copies inline data, so only our slots qualify: a tensor may lie on a GPU. */
    if (span.length && span.length <= pair->max_inline && span.lkey == pair->slots_key->lkey)
        request->send_flags |= IBV_SEND_INLINE;
    /* mlx5 frees an unsignalled slot only when a later completion is polled. */
    if (pair->posted - pair->last_signalled >= pair->depth / 4)
        request->send_flags |= IBV_SEND_SIGNALED;
    if (request->send_flags & IBV_SEND_SIGNALED)
        pair->last_signalled = pair->posted;
    if (request->opcode != IBV_WR_RDMA_WRITE)
        pair->credits_spent++;
    pair->in_flight += record.written;
    return ++pair->chained < RT_VERBS_BATCH || ring_doorbell(pair);
}

/* Sends the first `length` bytes of the next slot. None at all is bare credit. */
static bool post_slot(rt_pair *pair, size_t length, unsigned flags)
{
    struct ibv_send_wr request = {
        .opcode = IBV_WR_SEND_WITH_IMM,
        .send_flags = flags,
        .imm_data = htonl((uint32_t)(pair->reposted - pair->depth)),
    };
    pair->reposts_reported = pair->reposted;
    struct ibv_sge span = {(uintptr_t)next_send_slot(pair), (uint32_t)length,
                           pair->slots_key->lkey};
    return post(pair, &request, span, (rt_posted){0});
}

static bool post_frame(rt_pair *pair, rt_frame_kind kind, size_t length, uint32_t tag,
                       unsigned flags)
{
    rt_store(next_send_slot(pair), RT_FRAME_HEAD, rt_frame_pack(kind, length, tag));
    return post_slot(pair, RT_FRAME_HEAD + length, flags);
}

bool rt_pair_send(rt_link *link, rt_frame_kind kind, const rt_bytes *pieces, int count,
                  size_t length)
{
    rt_pair *pair = rt_pair_of(link);
    if (!has_slot(pair, RESERVE) || !has_credit(pair))
        return false;
    rt_gather(next_send_slot(pair) + RT_FRAME_HEAD, pieces, count);
    return post_frame(pair, kind, length, 0, 0);
}

static bool push_chunk(rt_pair *pair, rt_move *move)
{
    size_t length = rt_min(move->source->size - move->offset, pair->link.max_frame);
    rt_layout_read(move->source, move->offset, next_send_slot(pair) + RT_FRAME_HEAD, length);
    if (!post_frame(pair, RT_FRAME_CHUNK, length, (uint32_t)move->place.buffer, 0))
        return false;
    pair->link.staged += length;
    move->offset += length;
    return true;
}

/* A source that is not registered goes through the send slots, and still lands in place. */
static struct ibv_sge next_span(rt_pair *pair, const rt_move *move)
{
    uint64_t left = move->source->size - move->offset;
    if (move->pin)
        return (struct ibv_sge){(uintptr_t)(move->source->flat + move->offset),
                                (uint32_t)rt_min(left, pair->max_write), move->pin->local_key};
    uint32_t length = (uint32_t)rt_min(left, RT_SMALL_SIZE);
    rt_layout_read(move->source, move->offset, next_send_slot(pair), length);
    pair->link.staged += length;
    return (struct ibv_sge){(uintptr_t)next_send_slot(pair), length, pair->slots_key->lkey};
}

static bool push_write(rt_pair *pair, rt_move *move)
{
    struct ibv_sge span = next_span(pair, move);
    bool last = move->offset + span.length == move->source->size;
    struct ibv_send_wr request = {
        .opcode = last && !move->partial ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE,
        .send_flags = last || move->pin ? IBV_SEND_SIGNALED : 0,
        .imm_data = htonl((uint32_t)move->place.buffer),
        .wr.rdma = {move->place.address + move->offset, (uint32_t)move->place.token},
    };
    if (!post(pair, &request, span, (rt_posted){span.length, last ? move : NULL}))
        return false;
    move->offset += span.length;
    return true;
}

bool rt_pair_push(rt_link *link, rt_move *move)
{
    rt_pair *pair = rt_pair_of(link);
    if (!has_slot(pair, RESERVE) || !has_credit(pair))
        return false;
    if (move->place.path == RT_PATH_STREAM)
        return push_chunk(pair, move);
    /* Staged writes are mostly unsignalled, so only the slots can bound them. */
    return (!move->pin || pair->in_flight < WINDOW) && push_write(pair, move);
}

bool rt_pair_flush(rt_link *link)
{
    rt_pair *pair = rt_pair_of(link);
    if (pair->reposted - pair->reposts_reported >= pair->depth / 2 && has_slot(pair, 0))
        post_slot(pair, 0, 0);
    return ring_doorbell(pair);
}

/* ---- Completions ---- */

/* A completion also stands for the unsignalled posts before it. */
static rt_event_kind send_completed(rt_pair *pair, uint64_t number, rt_event *event)
{
    event->move = NULL;
    for (; pair->completed < number; pair->completed++) {
        const rt_posted *record = &pair->posts[pair->completed % pair->depth];
        pair->in_flight -= record->written;
        event->move = record->ends;
    }
    return event->move ? RT_EVENT_MOVED : RT_EVENT_ROOM;
}

static rt_event_kind offence(rt_pair *pair, const char *what)
{
    fail(pair, "it broke the protocol", what);
    return RT_EVENT_FAILED;
}

static rt_event_kind receive_completed(rt_pair *pair, const struct ibv_wc *done, rt_event *event)
{
    const char *slot = receive_slot(pair, pair->received++);
    uint32_t immediate = ntohl(done->imm_data);
    if (!(done->wc_flags & IBV_WC_WITH_IMM))
        return offence(pair, "a send without an immediate");
    if (done->opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
        event->frame.tag = immediate;
        return RT_EVENT_LANDED;
    }
    if (immediate - pair->credits_returned > pair->credits_spent - pair->credits_returned)
        return offence(pair, "credit for more than it was sent");
    pair->credits_returned = immediate;
    if (done->byte_len == 0)
        return RT_EVENT_ROOM;
    rt_frame frame = rt_frame_unpack(rt_load(slot, RT_FRAME_HEAD));
    if (done->byte_len != RT_FRAME_HEAD + frame.length)
        return offence(pair, "a frame whose head disagrees with its length");
    *event = (rt_event){.frame = frame, .data = slot + RT_FRAME_HEAD};
    return RT_EVENT_FRAME;
}

static bool fetch_batch(rt_pair *pair)
{
    if (pair->batch_next < pair->batch_count)
        return true;
    int count = ibv_poll_cq(pair->completions, RT_VERBS_BATCH, pair->batch);
    pair->batch_next = 0;
    pair->batch_count = count > 0 ? count : 0;
    if (count < 0)
        fail(pair, "polling failed", "the completion queue is in error");
    return count > 0;
}

rt_event_kind rt_pair_poll(rt_link *link, rt_event *event)
{
    rt_pair *pair = rt_pair_of(link);
    /* The events that these slots held have all been handled by now. */
    uint32_t used = (uint32_t)(pair->received + pair->depth - pair->reposted);
    if (used && pair->batch_next == pair->batch_count && !pair->failed)
        rt_pair_post_receives(pair, used);
    /* What arrived before the peer went is still read. */
    if (!fetch_batch(pair))
        return pair->failed || pair->hung_up ? RT_EVENT_FAILED : RT_EVENT_NONE;
    const struct ibv_wc *done = &pair->batch[pair->batch_next++];
    if (done->status != IBV_WC_SUCCESS) {
        fail(pair, done->wr_id == receive_id ? "an RDMA receive failed" : "an RDMA send failed",
             rt_ibv.wc_status_str(done->status));
        return RT_EVENT_FAILED;
    }
    if (done->wr_id == receive_id)
        return receive_completed(pair, done, event);
    return send_completed(pair, done->wr_id, event);
}

bool rt_pair_arm(rt_link *link, bool wants_room)
{
    (void)wants_room;
    rt_pair *pair = rt_pair_of(link);
    int code = pair->armed ? 0 : ibv_req_notify_cq(pair->completions, 0);
    if (code)
        fail(pair, "arming the completion queue failed", strerror(code));
    pair->armed = true;
    /* A completion from before the arming raises no event. */
    return !fetch_batch(pair) && !pair->failed && !pair->hung_up;
}

void rt_pair_wake(rt_link *link, int which)
{
    rt_pair *pair = rt_pair_of(link);
    struct ibv_cq *queue;
    void *context;
    if (which == 0) {
        pair->hung_up |= !rt_link_drain_socket(link);
    } else if (rt_ibv.get_cq_event(pair->channel, &queue, &context) == 0) {
        rt_ibv.ack_cq_events(queue, 1);
        pair->armed = false;
    }
}

/* A path that drops full-sized packets passes small ones, and would hang the first tensor. */
rt_status rt_verbs_probe(rt_link *link, rt_error *error)
{
    rt_pair *pair = rt_pair_of(link);
    if (!pair->probing)
        post_frame(pair, RT_FRAME_PADDING, pair->path_mtu, 0, IBV_SEND_SIGNALED);
    ring_doorbell(pair);
    pair->probing = true;
    rt_event event;
    rt_event_kind kind = rt_pair_poll(link, &event);
    if (kind == RT_EVENT_FAILED)
        return rt_fail(error, RT_UNAVAILABLE, "%s", link->failure.text);
    return pair->completed ? RT_OK : RT_PENDING;
}
