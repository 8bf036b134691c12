/* Turns a lane's completions into its events, and puts the peer's datagrams in order. */
#include <stdio.h>

#include "transport/ofi/ofi.h"

enum {
    MAX_CREDIT = 1 << 24,
    /* A peer may send without end what makes no event. */
    STEPS_PER_POLL = 256,
    /* A provider may take in a little with each read of the queue, and report nothing yet. */
    DRAINING_POLLS = 2 * RT_OFI_DEPTH,
};

/* ---- Failing ---- */

static void start_draining(rt_ofi_lane *self)
{
    self->failed = true;
    self->draining = DRAINING_POLLS;
    rt_source_activate(&self->source);
}

void rt_ofi_check_socket(rt_ofi_lane *self)
{
    if (!self->failed && self->state == RT_OFI_STARTED && self->lane.socket >= 0 &&
        !rt_lane_drain_socket(&self->lane))
        start_draining(self);
}

void rt_ofi_fail(rt_ofi_lane *self, const char *what, const char *cause)
{
    /* If the peer has gone, that is the cause. */
    rt_ofi_check_socket(self);
    if (self->failed)
        return;
    rt_fail(&self->lane.failure, RT_PEER_LOST, "%s on %s: %s", what, self->lane.device, cause);
    start_draining(self);
}

/* Nothing more of such a peer's is read. */
static rt_event_kind protocol_error(rt_ofi_lane *self, const char *cause)
{
    rt_ofi_fail(self, "it broke the protocol", cause);
    self->draining = 0;
    return RT_EVENT_NONE;
}

static void read_error(rt_ofi_lane *self)
{
    struct fi_cq_err_entry entry = {0};
    if (fi_cq_readerr(self->cq, &entry, 0) != 1)
        entry.err = FI_EOTHER;
    char cause[256], detail[160] = "";
    const char *text = entry.prov_errno ? fi_cq_strerror(self->cq, entry.prov_errno, entry.err_data,
                                                         detail, sizeof detail)
                                        : NULL;
    snprintf(cause, sizeof cause, text ? "%s (%s)" : "%s", rt_fi.strerror(entry.err), text);
    rt_ofi_fail(self, "a send, write or receive failed", cause);
}

/* ---- Completions ---- */

/* False if there is none. */
static bool fill_batch(rt_ofi_lane *self)
{
    if (self->batch_next < self->batch_count)
        return true;
    ssize_t count = fi_cq_read(self->cq, self->batch, RT_OFI_BATCH);
    if (count == -FI_EAVAIL)
        read_error(self);
    else if (count < 0 && count != -FI_EAGAIN && count != -FI_EINTR)
        rt_ofi_fail(self, "polling failed", rt_fi.strerror((int)-count));
    if (count <= 0)
        return false;
    self->batch_next = 0;
    self->batch_count = (int)count;
    self->last_busy = 0;
    return true;
}

static void release(rt_ofi_lane *self, rt_ofi_op *op)
{
    rt_list_append(&self->unposted, &op->node);
}

static rt_event_kind on_datagram(rt_ofi_lane *self, rt_ofi_op *op, size_t length)
{
    rt_ofi_header header;
    memcpy(&header, op->slot, sizeof header);
    /* It was meant for an earlier owner of this address, and has used none of the peer's credit. */
    if (length < sizeof header || header.token != self->mine.token) {
        self->released--;
        release(self, op);
        return RT_EVENT_NONE;
    }
    if (self->consumed++ == self->granted)
        return protocol_error(self, "a send without credit");
    /* One that was overtaken brings less than is known already. */
    if ((int32_t)(header.credit - self->credit) > 0) {
        if (header.credit - self->spent > MAX_CREDIT)
            return protocol_error(self, "credit that is too large");
        self->credit = header.credit;
        self->has_room = true;
    }
    op->length = (uint32_t)rt_min(length, self->mine.slot) - sizeof header;
    rt_ofi_op **place = &self->arrived[header.sequence % RT_OFI_DEPTH];
    if (op->length == 0)
        release(self, op);
    else if (header.sequence - self->expected >= RT_OFI_DEPTH || *place)
        return protocol_error(self, "a datagram that comes twice, or far too early");
    else
        *place = op;
    return RT_EVENT_NONE;
}

/* The operation whose `context` this is, or NULL. That of a peer's put may be anything. */
static rt_ofi_op *op_among(rt_ofi_op *ops, void *context)
{
    uintptr_t offset = (uintptr_t)context - (uintptr_t)ops;
    return offset < RT_OFI_DEPTH * sizeof *ops && offset % sizeof *ops == 0 ? context : NULL;
}

static rt_event_kind on_completion(rt_ofi_lane *self, const struct fi_cq_data_entry *done,
                                   rt_event *event)
{
    rt_ofi_op *receive = op_among(self->receives, done->op_context);
    rt_ofi_op *send = op_among(self->sends, done->op_context);
    if (done->flags & FI_REMOTE_WRITE) {
        if (self->consumed++ == self->granted)
            return protocol_error(self, "a write without credit");
        if (receive && self->domain->info->mode & FI_RX_CQ_DATA)
            release(self, receive);
        else
            self->released++;
        event->frame.tag = (uint32_t)done->data;
        return RT_EVENT_LANDED;
    }
    if (!send)
        return receive ? on_datagram(self, receive, done->len) : RT_EVENT_NONE;
    rt_ofi_on_sent(self, send);
    event->context = send->put.context;
    return send->put.length ? RT_EVENT_PUT_DONE : RT_EVENT_NONE;
}

/* ---- Events ---- */

/* A datagram is released by the call after its last frame, whose event points into it. */
static rt_event_kind read_frame(rt_ofi_lane *self, rt_ofi_op *op, rt_event *event)
{
    uint32_t left = op->length - self->read_offset;
    if (left == 0) {
        self->arrived[self->expected++ % RT_OFI_DEPTH] = NULL;
        self->read_offset = 0;
        release(self, op);
        return RT_EVENT_NONE;
    }
    const char *head = op->slot + sizeof(rt_ofi_header) + self->read_offset;
    rt_frame frame = rt_frame_unpack(rt_load(head, rt_min(left, RT_FRAME_HEAD)));
    if (RT_FRAME_HEAD + frame.length > left)
        return protocol_error(self, "a frame that is longer than its datagram");
    self->read_offset += RT_FRAME_HEAD + frame.length;
    if (frame.kind == RT_FRAME_PADDING)
        return RT_EVENT_NONE;
    event->frame = frame;
    event->data = head + RT_FRAME_HEAD;
    return RT_EVENT_FRAME;
}

static rt_event_kind room_if_owed(rt_ofi_lane *self)
{
    bool owed = self->refused && self->has_room;
    self->refused &= !owed;
    self->has_room = false;
    return owed ? RT_EVENT_ROOM : RT_EVENT_NONE;
}

rt_event_kind rt_ofi_next_event(rt_ofi_lane *self, rt_event *event)
{
    *event = (rt_event){.lane = &self->lane};
    for (int step = 0; step < STEPS_PER_POLL; step++) {
        rt_ofi_op *next = self->arrived[self->expected % RT_OFI_DEPTH];
        rt_event_kind kind = RT_EVENT_NONE;
        if (self->failed && !self->draining)
            return RT_EVENT_FAILED;
        if (next) {
            kind = read_frame(self, next, event);
        } else if (rt_ofi_post(self), fill_batch(self)) {
            if (self->failed)
                self->draining = DRAINING_POLLS;
            kind = on_completion(self, &self->batch[self->batch_next++], event);
        } else if (self->failed) {
            self->draining--;
        } else {
            return room_if_owed(self);
        }
        if (kind != RT_EVENT_NONE)
            return kind;
    }
    return RT_EVENT_NONE;
}

bool rt_ofi_has_work(rt_ofi_lane *self)
{
    return self->arrived[self->expected % RT_OFI_DEPTH] || (self->refused && self->has_room) ||
           fill_batch(self) || self->failed;
}
