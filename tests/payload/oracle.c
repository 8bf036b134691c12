/* Judges the guarantees, from what callers asked for and what they got. */
#include "world.h"

static const rt_op *op_of(const transfer *each)
{
    return &each->payload.op;
}

static bool is_closing(int rank)
{
    return world.members[rank]->mover.protocol.closing;
}

static bool is_disturbed(int rank, int peer)
{
    for (int other = 0; other < world.size; other++) {
        if ((other == peer || peer == RT_ANY_PEER) &&
            (world.dropped[rank][other] || is_closing(other)))
            return true;
    }
    return false;
}

static bool could_match(const transfer *send, const transfer *receive)
{
    int source = op_of(receive)->peer;
    return op_of(send)->sending && !op_of(receive)->sending && send->key == receive->key &&
           op_of(send)->peer == receive->rank && (source == send->rank || source == RT_ANY_PEER);
}

/* ---- When a transfer ends ---- */

static bool could_be_withdrawn(const transfer *receive)
{
    EACH_TRANSFER(each)
    {
        if (could_match(each, receive) && op_of(each)->cancel_reason != RT_OK)
            return true;
    }
    return false;
}

static bool has_cause(const transfer *ended)
{
    const rt_op *op = op_of(ended);
    switch (op->status) {
    case RT_OK:
        return !ended->gpu_failed;
    case RT_CANCELLED:
        return ended->cancelled;
    case RT_WITHDRAWN:
        return could_be_withdrawn(ended);
    case RT_CLOSED:
        return is_closing(ended->rank);
    case RT_ABORTED:
        return world.aborted[ended->key];
    case RT_MISMATCH:
        return !op->sending && ended->has_tensor && !rt_bytes_equal(op->found, op->description);
    case RT_PEER_LOST:
        return is_disturbed(ended->rank, op->peer);
    case RT_NO_MEMORY:
        return world.starved;
    case RT_GPU_FAILED:
        return ended->gpu_failed;
    default:
        return false;
    }
}

static void judge_order(const transfer *send, const transfer *receive)
{
    EACH_TRANSFER(each)
    {
        CHECK(world.forced[send->key] || !each->other_end || !could_match(each, receive) ||
                  (each->id < send->id) == (each->other_end->id < receive->id),
              "#%d and #%d arrive out of order", each->id, send->id);
    }
}

static void judge_delivery(transfer *receive, const char *bytes, uint64_t size)
{
    int id = (unsigned char)bytes[0];
    transfer *send = id < world.transfer_count ? world.transfers[id] : NULL;
    CHECK(send && could_match(send, receive) && send->size == size,
          "#%d holds no tensor that was sent to it", receive->id);
    if (memcmp(bytes, send->bytes, size) != 0) {
        uint64_t offset = 0;
        while (bytes[offset] == send->bytes[offset])
            offset++;
        CHECK(false, "#%d differs from #%d at byte %lu", receive->id, id, offset);
    }
    CHECK(!send->other_end, "#%d arrives twice", id);
    CHECK(!send->ended || op_of(send)->status != RT_CANCELLED, "#%d arrives, though cancelled", id);
    judge_order(send, receive);
    send->other_end = receive;
    receive->other_end = send;
}

static void judge_out(transfer *receive)
{
    const rt_op *op = op_of(receive);
    tensor *out = &receive->tensor;
    tensor_reach(out);
    CHECK(!out->visible || !out->card_sees || receive->gpu_failed ||
              memcmp(out->visible, out->block.data, out->block.capacity) == 0,
          "#%d ends before what a card wrote is flushed", receive->id);
    if (op->status == RT_OK && op->size) {
        CHECK(!out->where.busy, "#%d ends before its kernel", receive->id);
        char *bytes = malloc(op->size);
        rt_layout_read(&out->layout, 0, bytes, op->size);
        judge_delivery(receive, bytes, op->size);
        free(bytes);
    }
    tensor_check_gaps(out);
}

void judge_ending(transfer *ended)
{
    const rt_op *op = op_of(ended);
    const member *self = world.members[ended->rank];
    CHECK(!ended->ended, "#%d ends twice", ended->id);
    CHECK(has_cause(ended), "#%d ends with status %d without cause", ended->id, op->status);
    CHECK(!ended->payload.holds && !ended->payload.pipeline && !ended->payload.region &&
              !ended->payload.buffering,
          "#%d ends while it is in use", ended->id);
    for (int index = 0; index < self->running_count; index++) {
        CHECK(RT_OWNER(self->running[index].task, rt_pipeline, task)->payload != &ended->payload,
              "#%d ends during its task", ended->id);
    }
    if (op->sending) {
        CHECK(!ended->other_end || op->status != RT_CANCELLED, "#%d is cancelled, and has arrived",
              ended->id);
        CHECK(!ended->imports || world.dropped[ended->rank][op->peer],
              "#%d ends while its receiver has it open", ended->id);
    } else if (ended->has_tensor) {
        judge_out(ended);
    } else if (op->status == RT_OK && op->size) {
        judge_delivery(ended, op->buffer->data, op->size);
    }
}

/* ---- At every moment ---- */

void judge_sent(const link_end *end, const rt_message *message)
{
    if (message->type != RT_GRANT || message->rbuf.path != RT_PATH_MAP)
        return;
    for (size_t index = 0; index < world.open_grant_count; index++) {
        CHECK(world.open_grants[index].rbuf.address != message->rbuf.address,
              "a chunk is granted again while a peer may write to it");
    }
    EXPECT(world.open_grant_count < MOST_OPEN_GRANTS);
    world.open_grants[world.open_grant_count++] = (open_grant){end, message->rbuf};
}

void note_heard(const link_end *end, const rt_message *message)
{
    for (size_t index = 0; message->type == RT_FILLED && index < world.open_grant_count; index++) {
        open_grant *each = &world.open_grants[index];
        if (each->end == end && each->rbuf.buffer == message->rbuf.buffer) {
            memmove(each, each + 1, (--world.open_grant_count - index) * sizeof *each);
            return;
        }
    }
}

void judge_bounds(const member *self)
{
    for (int sending = 0; sending < 2; sending++) {
        uint64_t all = 0;
        for (int peer = 0; peer < world.size; peer++) {
            uint64_t of_peer = self->ends[peer].link.bounce_bytes[sending];
            CHECK(of_peer <= RT_BOUNCE_BYTES / 4, "one peer has %lu bounce bytes", of_peer);
            all += of_peer;
        }
        EXPECT(all == self->mover.bounce_bytes[sending] && all <= RT_BOUNCE_BYTES);
    }
    EXPECT(self->mover.idle_chunk_count <= RT_MOST_IDLE_CHUNKS);
}

/* ---- When nothing more happens ---- */

static bool waits_for_kernel(const transfer *pending)
{
    EACH_TRANSFER(each)
    {
        bool involved = each == pending || could_match(each, pending) || could_match(pending, each);
        if (involved && !each->ended && each->tensor.where.busy)
            return true;
    }
    return false;
}

void judge_independence(void)
{
    EACH_TRANSFER(each)
    {
        const rt_op *op = op_of(each);
        if (each->ended || each->rank == world.frozen || waits_for_kernel(each))
            continue;
        CHECK(op->state == RT_OP_WAITING || rt_payload_is_unmatched(&each->payload) ||
                  (op->peer == world.frozen && op->state != RT_OP_ENDED),
              "#%d is held up in state %d", each->id, op->state);
    }
}

static void judge_pending(const transfer *pending)
{
    const rt_op *op = op_of(pending);
    CHECK(op->sending ? rt_payload_is_unmatched(&pending->payload) : op->state == RT_OP_WAITING,
          "#%d is stuck in state %d", pending->id, op->state);
    CHECK(!pending->cancelled && !pending->gpu_failed, "#%d waits on after its failure",
          pending->id);
    CHECK(!pending->wants_buffer || op->promised || pending->payload.must_borrow,
          "#%d is never buffered", pending->id);
    EACH_TRANSFER(each)
    {
        CHECK(each->ended || !could_match(pending, each) ||
                  !end_of(pending->rank, op->peer)->link.lane,
              "#%d and #%d wait for each other", pending->id, each->id);
    }
}

static void judge_idle(const member *self)
{
    const rt_mover *mover = &self->mover;
    size_t pipelines = 0;
    uint64_t buffered[MOST_MEMBERS] = {0};
    EACH_TRANSFER(each)
    {
        if (each->rank != self->rank || each->ended)
            continue;
        pipelines += each->payload.pipeline != NULL;
        if (op_of(each)->promised)
            buffered[op_of(each)->peer] += each->size + 1;
    }
    CHECK(mover->pipeline_count == pipelines, "%d has a pipeline that serves nothing", self->rank);
    CHECK(!mover->bounce_bytes[0] && !mover->bounce_bytes[1], "%d keeps bounce bytes", self->rank);
    EXPECT(!mover->large_published);
    for (int peer = 0; peer < world.size; peer++) {
        const rt_link *link = &self->ends[peer].link;
        EXPECT(rt_list_empty(&link->pushing) && rt_list_empty(&link->getting));
        EXPECT(!link->early.count && link->stats.buffered_bytes == buffered[peer]);
        EXPECT(!link->lane || (link->lane->holds == 1 && !link->lane->inside_chunk));
        EXPECT(!rt_member_at(&mover->protocol, peer)->arriving);
    }
}

void judge_rest(void)
{
    EACH_TRANSFER(each)
    {
        if (!each->ended)
            judge_pending(each);
    }
    for (int rank = 0; rank < world.size; rank++)
        judge_idle(world.members[rank]);
}

/* A receive that fails on its GPU may use up a tensor, and reports that. */
void judge_losses(void)
{
    EACH_TRANSFER(send)
    {
        const rt_op *op = op_of(send);
        if (!op->sending || !send->ended || op->status != RT_OK || !send->size || send->other_end)
            continue;
        bool excused =
            world.aborted[send->key] || world.dropped[send->rank][op->peer] || is_closing(op->peer);
        EACH_TRANSFER(each)
        excused |= could_match(send, each) && op_of(each)->status == RT_GPU_FAILED;
        CHECK(excused, "#%d was sent, and never arrives", send->id);
    }
}

void judge_closed(const member *self)
{
    const rt_mover *mover = &self->mover;
    CHECK(!mover->pipeline_count, "%d closes with a pipeline", self->rank);
    EXPECT(!mover->bounce_bytes[0] && !mover->bounce_bytes[1] && !mover->large_published);
    EXPECT(!self->running_count && rt_list_empty(&self->copies));
    for (int peer = 0; peer < world.size; peer++)
        EXPECT(!self->ends[peer].link.stats.buffered_bytes);
}
