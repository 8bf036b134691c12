/*
 * Posts frames, puts and credit. Each uses up one of the peer's receives. A send's immediate is
 * credit: how many of ours the peer may have used up in all.
 */
#include <arpa/inet.h>

#include "transport/verbs/verbs.h"

static bool can_post(const rt_qp *qp, uint32_t reserve)
{
    return !qp->failed && qp->posted - qp->completed + reserve < qp->depth &&
           qp->credit - qp->spent > reserve;
}

bool rt_qp_flush(rt_lane *lane)
{
    rt_qp *qp = rt_qp_of(lane);
    if (!qp->chained)
        return true;
    /* Otherwise a lane that falls idle would keep slots from the others. */
    if (qp->last_with_slot > qp->last_signalled) {
        qp->chain[qp->chained - 1].send_flags |= IBV_SEND_SIGNALED;
        qp->last_signalled = qp->posted;
    }
    qp->chained = 0;
    struct ibv_send_wr *refused;
    int code = ibv_post_send(qp->handle, qp->chain, &refused);
    return code == 0 || rt_qp_fail(qp, "posting a send failed", strerror(code));
}

/* What is chained must go, since only its completions, or the peer's answer, will make room. */
static bool refuse(rt_qp *qp)
{
    qp->refused = true;
    rt_source_activate(qp->lane.source);
    rt_qp_flush(&qp->lane);
    return false;
}

/* Chains a request for the bytes that `stage` or `rt_qp_put` has named. */
static void post(rt_qp *qp, struct ibv_send_wr wanted, void *context, uint32_t put_length)
{
    struct ibv_send_wr *request = &qp->chain[qp->chained];
    rt_posted *record = &qp->posts[qp->posted++ % qp->depth];
    record->context = context;
    record->put_length = put_length;
    *request = wanted;
    if (qp->chained)
        request[-1].next = request;
    request->wr_id = qp->posted << 1;
    request->sg_list = &qp->chain_spans[qp->chained];
    request->num_sge = request->sg_list->length != 0;
    /* The CPU copies inline data, so only staged bytes qualify: a tensor may lie on a GPU. */
    if (request->num_sge && request->sg_list->addr == (uintptr_t)qp->chain_inline[qp->chained])
        request->send_flags |= IBV_SEND_INLINE;
    if (record->slot)
        qp->last_with_slot = qp->posted;
    /* mlx5 frees an unsignalled entry only when a later completion is polled. */
    if (put_length || qp->posted - qp->last_signalled >= qp->depth / 4)
        request->send_flags |= IBV_SEND_SIGNALED;
    if (request->send_flags & IBV_SEND_SIGNALED)
        qp->last_signalled = qp->posted;
    qp->lane.sent += request->sg_list->length;
    qp->spent++;
    qp->put_bytes += put_length;
    if (++qp->chained == RT_VERBS_BATCH)
        rt_qp_flush(&qp->lane);
}

/* Where the bytes of the next request are to be copied. NULL if there is no room for it. */
static char *stage(rt_qp *qp, size_t length, uint32_t reserve)
{
    rt_slot *slot = NULL;
    if (!can_post(qp, reserve) || (length > qp->max_inline && !(slot = rt_slot_take(qp))))
        return NULL;
    char *data = slot ? slot->data : qp->chain_inline[qp->chained];
    qp->posts[qp->posted % qp->depth].slot = slot;
    qp->chain_spans[qp->chained] =
        (struct ibv_sge){(uintptr_t)data, (uint32_t)length, slot ? slot->lkey : 0};
    return data;
}

static char *stage_frame(rt_qp *qp, rt_frame_kind kind, size_t length, uint32_t tag)
{
    char *head = stage(qp, RT_FRAME_HEAD + length, RT_VERBS_RESERVE);
    if (!head)
        return NULL;
    rt_store(head, RT_FRAME_HEAD, rt_frame_pack(kind, length, tag));
    return head + RT_FRAME_HEAD;
}

static void post_send(rt_qp *qp)
{
    if (qp->state == RT_QP_STARTED)
        qp->granted = qp->released + qp->window;
    struct ibv_send_wr request = {.opcode = IBV_WR_SEND_WITH_IMM, .imm_data = htonl(qp->granted)};
    post(qp, request, NULL, 0);
}

bool rt_qp_send(rt_lane *lane, rt_frame_kind kind, const rt_bytes *pieces, int count, size_t length)
{
    rt_qp *qp = rt_qp_of(lane);
    char *body = stage_frame(qp, kind, length, 0);
    if (!body)
        return refuse(qp);
    rt_gather(body, pieces, count);
    post_send(qp);
    return true;
}

bool rt_qp_stream(rt_lane *lane, rt_stream *stream)
{
    rt_qp *qp = rt_qp_of(lane);
    size_t length = rt_min(stream->end - stream->offset, lane->can.max_frame);
    char *body = stage_frame(qp, RT_FRAME_CHUNK, length, stream->tag);
    if (!body)
        return refuse(qp);
    rt_layout_read(stream->source, stream->offset, body, length);
    stream->offset += length;
    lane->staged += length;
    post_send(qp);
    return true;
}

bool rt_qp_put(rt_lane *lane, const rt_put *put)
{
    rt_qp *qp = rt_qp_of(lane);
    char *copy;
    if (qp->put_bytes >= qp->put_window ||
        !(copy = stage(qp, put->mr ? 0 : put->length, RT_VERBS_RESERVE)))
        return refuse(qp);
    if (put->mr) {
        qp->chain_spans[qp->chained] =
            (struct ibv_sge){(uintptr_t)put->data, put->length, put->mr->lkey};
    } else {
        memcpy(copy, put->data, put->length);
        lane->staged += put->length;
    }
    struct ibv_send_wr request = {
        .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
        .imm_data = htonl(put->immediate),
        .wr.rdma = {put->address, (uint32_t)put->rkey},
    };
    post(qp, request, put->context, put->length);
    return true;
}

/* A path that drops full-sized packets passes small ones, and would hang the first tensor. */
void rt_qp_probe(rt_qp *qp)
{
    char *body = stage_frame(qp, RT_FRAME_PADDING, qp->path_mtu, 0);
    if (!body)
        return;
    /* The slot may hold another peer's frame. */
    memset(body, 0, qp->path_mtu);
    post_send(qp);
    rt_qp_flush(&qp->lane);
}

void rt_qp_grant(rt_qp *qp)
{
    if (qp->released + qp->window - qp->granted >= qp->window / 2 && stage(qp, 0, 0)) {
        post_send(qp);
        rt_qp_flush(&qp->lane);
    }
}
