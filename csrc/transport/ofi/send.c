/* Packs frames into datagrams, and posts those, puts and receives. A datagram or put costs a
 * credit. */
#include "transport/ofi/ofi.h"

/* ---- Posting ---- */

static ssize_t post_receive(rt_ofi_lane *self, rt_ofi_op *op)
{
    return fi_recv(self->endpoint, op->slot, self->mine.slot, fi_mr_desc(self->slots_mr),
                   FI_ADDR_UNSPEC, &op->context);
}

static ssize_t post_write(rt_ofi_lane *self, rt_ofi_op *op, size_t length, void *context,
                          uint64_t flags)
{
    struct fi_msg_rma write = {
        .msg_iov = &(struct iovec){(void *)op->put.data, length},
        .desc = &op->descriptor,
        .iov_count = 1,
        .addr = self->peer,
        .rma_iov = &(struct fi_rma_iov){op->put.address, length, op->put.rkey},
        .rma_iov_count = 1,
        .context = context,
        .data = op->put.immediate,
    };
    return fi_writemsg(self->endpoint, &write, FI_COMPLETION | flags);
}

static ssize_t post_send(rt_ofi_lane *self, rt_ofi_op *op)
{
    if (!op->put.length)
        return fi_send(self->endpoint, op->slot, op->length, op->descriptor, self->peer,
                       &op->context);
    ssize_t code =
        op->first_half_due ? post_write(self, op, op->put.length, &op->first_half, 0) : 0;
    if (code)
        return code;
    op->first_half_due = false;
    /* A weaker completion may come before the peer has the bytes, or although it refuses them. */
    return post_write(self, op, self->domain->splits_puts ? 0 : op->put.length, &op->context,
                      FI_DELIVERY_COMPLETE | FI_REMOTE_CQ_DATA);
}

/* What the provider cannot take yet stays in the list. Returns how many it took. */
static uint32_t post_all(rt_ofi_lane *self, rt_list *list,
                         ssize_t (*post)(rt_ofi_lane *, rt_ofi_op *))
{
    uint32_t count = 0;
    for (rt_ofi_op *op; !self->failed && (op = RT_FIRST(list, rt_ofi_op, node)); count++) {
        ssize_t code = post(self, op);
        if (code && code != -FI_EAGAIN)
            rt_ofi_fail(self, "posting failed", rt_fi.strerror((int)-code));
        if (code)
            break;
        rt_list_remove(&op->node);
    }
    return count;
}

static void enqueue(rt_ofi_lane *self, rt_ofi_op *op)
{
    rt_list_append(&self->queued, &op->node);
    post_all(self, &self->queued, post_send);
    /* A provider makes progress only while it is polled, and may need to for this. */
    rt_source_activate(&self->source);
}

/* ---- Datagrams ---- */

/* NULL if there is no room for one. */
static rt_ofi_op *take_op(rt_ofi_lane *self, uint32_t reserve)
{
    if (self->failed || self->idle_count <= reserve || self->credit - self->spent <= reserve)
        return NULL;
    rt_ofi_op *op = RT_FIRST(&self->idle, rt_ofi_op, node);
    rt_list_remove(&op->node);
    self->idle_count--;
    self->spent++;
    op->length = sizeof(rt_ofi_header);
    op->put.length = 0;
    op->descriptor = fi_mr_desc(self->slots_mr);
    return op;
}

/* A receive counts once it is posted again, so that no credit is given without one. */
static uint32_t credit_to_give(const rt_ofi_lane *self)
{
    return self->state == RT_OFI_STARTED ? self->released : self->granted;
}

static void send_datagram(rt_ofi_lane *self, rt_ofi_op *op)
{
    if ((int32_t)(credit_to_give(self) - self->granted) > 0)
        self->granted = credit_to_give(self);
    rt_ofi_header header = {self->theirs.token, 0, self->granted};
    if (op->length > sizeof header)
        header.sequence = self->sequence++;
    memcpy(op->slot, &header, sizeof header);
    self->datagrams_under_way++;
    enqueue(self, op);
}

static void send_filled(rt_ofi_lane *self)
{
    rt_ofi_op *op = self->filling;
    self->filling = NULL;
    if (op)
        send_datagram(self, op);
}

void rt_ofi_post(rt_ofi_lane *self)
{
    self->released += post_all(self, &self->unposted, post_receive);
    post_all(self, &self->queued, post_send);
    rt_ofi_op *op;
    if ((int32_t)(credit_to_give(self) - self->granted) >= RT_OFI_DEPTH / 2 &&
        (op = take_op(self, 0)))
        send_datagram(self, op);
}

void rt_ofi_on_sent(rt_ofi_lane *self, rt_ofi_op *op)
{
    self->datagrams_under_way -= !op->put.length;
    self->put_bytes -= op->put.length;
    /* The latest to be used is the likeliest to be in the cache. */
    rt_list_prepend(&self->idle, &op->node);
    self->idle_count++;
    self->has_room = true;
}

static bool refuse(rt_ofi_lane *self)
{
    self->refused = true;
    rt_source_activate(&self->source);
    return false;
}

/* Closing an endpoint discards the sends that have not completed, so those are held back too. */
bool rt_ofi_flush(rt_lane *lane)
{
    rt_ofi_lane *self = rt_ofi_of(lane);
    send_filled(self);
    return !self->datagrams_under_way || refuse(self);
}

/* ---- Frames and puts ---- */

/* Where the body of the frame is to be copied. NULL if there is no room for it. */
static char *add_frame(rt_ofi_lane *self, rt_frame_kind kind, size_t length, uint32_t tag)
{
    if (self->filling &&
        self->filling->length - sizeof(rt_ofi_header) + length > self->lane.can.max_frame)
        send_filled(self);
    if (self->failed || !(self->filling = self->filling ?: take_op(self, RT_OFI_RESERVE)))
        return NULL;
    char *head = self->filling->slot + self->filling->length;
    rt_store(head, RT_FRAME_HEAD, rt_frame_pack(kind, length, tag));
    self->filling->length += RT_FRAME_HEAD + (uint32_t)length;
    self->lane.sent += length;
    return head + RT_FRAME_HEAD;
}

bool rt_ofi_send(rt_lane *lane, rt_frame_kind kind, const rt_bytes *pieces, int count,
                 size_t length)
{
    char *body = add_frame(rt_ofi_of(lane), kind, length, 0);
    if (body)
        rt_gather(body, pieces, count);
    return body || refuse(rt_ofi_of(lane));
}

bool rt_ofi_stream(rt_lane *lane, rt_stream *stream)
{
    size_t length = rt_min(stream->end - stream->offset, lane->can.max_frame);
    char *body = add_frame(rt_ofi_of(lane), RT_FRAME_CHUNK, length, stream->tag);
    if (!body)
        return refuse(rt_ofi_of(lane));
    rt_layout_read(stream->source, stream->offset, body, length);
    lane->staged += length;
    stream->offset += length;
    return true;
}

bool rt_ofi_put(rt_lane *lane, const rt_put *put)
{
    rt_ofi_lane *self = rt_ofi_of(lane);
    send_filled(self);
    rt_ofi_op *op = self->put_bytes < self->put_window ? take_op(self, RT_OFI_RESERVE) : NULL;
    if (!op)
        return refuse(self);
    op->put = *put;
    op->first_half_due = self->domain->splits_puts;
    if (put->mr) {
        op->descriptor = fi_mr_desc(put->mr->handle);
    } else {
        op->put.data = memcpy(op->slot, put->data, put->length);
        lane->staged += put->length;
    }
    self->put_bytes += put->length;
    lane->sent += put->length;
    enqueue(self, op);
    return true;
}

/* A path that drops full-sized packets passes small ones, and would hang the first tensor. */
void rt_ofi_probe(rt_ofi_lane *self)
{
    /* Nothing has been written to the slot, so the body is zeros. */
    add_frame(self, RT_FRAME_PADDING, self->lane.can.max_frame, 0);
    send_filled(self);
}
