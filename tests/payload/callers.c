/* Stands in for users, and for the worker's calls that start, buffer, cancel and close. */
#include "world.h"

static const char scope[] = "scope";

/* A key is also a step, so that each can be aborted by itself. */
static transfer *open_transfer(int rank, int peer, int key, bool sending, const shape *form,
                               placement where)
{
    EXPECT(world.transfer_count < MOST_TRANSFERS);
    transfer *self = world.transfers[world.transfer_count] = calloc(1, sizeof *self);
    *self = (transfer){.id = world.transfer_count++, .rank = rank, .key = key};
    rt_op *op = &self->payload.op;
    op->sending = sending;
    op->peer = peer;
    op->key = (rt_key){{scope, sizeof scope - 1}, {"key", 3}, true, (uint64_t)key};
    op->dtypes = RT_ALL_DTYPES;
    world.members[rank]->idle_polls = 0;
    if (form) {
        self->has_tensor = true;
        tensor_open(&self->tensor, form, where, !sending);
        op->description = (rt_bytes){self->tensor.description, self->tensor.description_length};
        op->layout = self->tensor.layout;
        size_t pieces = op->layout.count * sizeof(rt_piece);
        if (pieces)
            op->layout.pieces = memcpy(malloc(pieces), op->layout.pieces, pieces);
        self->size = op->layout.size;
    }
    where = self->tensor.where;
    TRACE("%d: #%d %s %d, key %d, %lu bytes in %zu pieces, memory %d%s%s%s", rank, self->id,
          sending ? "sends to" : "receives from", peer, key, self->size, op->layout.count,
          where.kind, form ? "" : ", no out", where.on_gpu ? ", on a GPU" : "",
          where.busy ? ", busy" : "");
    return self;
}

/* As the worker's `describe`, `find_on_gpu` and `admit`. */
static void admit(transfer *self)
{
    member *owner = world.members[self->rank];
    const tensor *own = &self->tensor;
    bool lasting = own->region && rt_layout_is_flat(&own->layout) &&
                   (own->where.on_gpu ? !own->where.unexportable : self->size > RT_SMALL_SIZE);
    self->payload.region = lasting ? rt_region_hold(own->region) : NULL;
    if (!own->where.on_gpu)
        return;
    rt_gpu_tensor found = {
        .allocation = {&owner->gpu, (uint64_t)self->id + 1, own->block.data, own->block.capacity,
                       !own->where.managed, !own->where.unexportable},
        .events = malloc(sizeof(rt_cu_event)), /* leaks unless the tensor is closed */
        .event_count = own->where.busy,
    };
    owner->has_gpu_thread = true;
    world.sheltered++;
    EXPECT(rt_payload_adopt_gpu(&owner->mover, &self->payload, &found));
    world.sheltered--;
}

/* Its first byte is its id, and the rest depends on that and on the offset. */
static void make_bytes(transfer *send)
{
    tensor *own = &send->tensor;
    send->bytes = malloc(send->size + sizeof(uint64_t));
    for (uint64_t offset = 0; offset < send->size; offset += sizeof offset)
        rt_store(send->bytes + offset, sizeof offset,
                 rt_hash_number(offset, (uint64_t)send->id << 32));
    send->bytes[0] = (char)send->id;
    tensor_fill(own, send->bytes);
    tensor_reach(own);
    rt_layout_read(&own->layout, 0, send->bytes, send->size); /* which zeroes the padding */
    tensor_leave(own);
    if (own->where.busy)
        tensor_fill(own, NULL);
}

transfer *post_send(int rank, int peer, int key, const shape *form, placement where)
{
    transfer *send = open_transfer(rank, peer, key, true, form, where);
    make_bytes(send);
    admit(send);
    rt_protocol_send(&world.members[rank]->mover.protocol, &send->payload.op);
    flush(world.members[rank]);
    return send;
}

transfer *post_receive(int rank, int peer, int key, const shape *form, placement where)
{
    transfer *receive = open_transfer(rank, peer, key, false, form, where);
    admit(receive);
    rt_protocol_receive(&world.members[rank]->mover.protocol, &receive->payload.op);
    flush(world.members[rank]);
    return receive;
}

/* The tensor and the layout are freed at once, so that ASan sees any later use. */
void on_ended(rt_mover *mover, rt_payload *payload)
{
    transfer *self = RT_OWNER(payload, transfer, payload);
    rt_op *op = &payload->op;
    TRACE("%d: #%d ends with status %d %s", self->rank, self->id, op->status, op->detail ?: "");
    judge_ending(self);
    self->ended = true;
    tensor_free(&self->tensor);
    rt_layout_free(&op->layout);
    rt_protocol_clear(&mover->protocol, op);
    if (op->peer != RT_ANY_PEER &&
        (mover->protocol.closing || rt_member_at(&mover->protocol, op->peer)->finished))
        end_of(self->rank, op->peer)->dirty = true;
}

void cancel(transfer *chosen)
{
    member *owner = world.members[chosen->rank];
    if (chosen->ended)
        return;
    TRACE("%d: cancels #%d", chosen->rank, chosen->id);
    chosen->cancelled = true;
    owner->idle_polls = 0;
    rt_protocol_cancel(&owner->mover.protocol, &chosen->payload.op, RT_CANCELLED);
    flush(owner);
}

/* ---- Buffered sends ---- */

void want_buffer(transfer *send)
{
    member *owner = world.members[send->rank];
    if (send->ended)
        return;
    TRACE("%d: blocks on #%d", send->rank, send->id);
    send->wants_buffer = owner->changed = true;
    owner->idle_polls = 0;
    rt_payload_watch(&send->payload);
    flush(owner);
}

/* Blocked senders look again only when they are told to. */
bool buffer_sends(member *self)
{
    if (!self->changed)
        return false;
    self->changed = false;
    EACH_TRANSFER(each)
    {
        if (each->rank != self->rank || !each->wants_buffer || each->ended ||
            each->payload.op.promised || !rt_payload_can_buffer(&each->payload))
            continue;
        TRACE("%d: buffers #%d", self->rank, each->id);
        rt_payload_buffer(&self->mover, &each->payload, each->size + 1);
    }
    return true;
}

void free_promised(member *self)
{
    EACH_TRANSFER(each)
    {
        if (each->rank == self->rank && each->payload.op.promised)
            tensor_free(&each->tensor);
    }
}

/* ---- Ending early ---- */

void stop_stalled(transfer *chosen, unsigned steps)
{
    member *owner = world.members[chosen->rank];
    rt_payload *payload = &chosen->payload;
    rt_op *op = &payload->op;
    if (op->state == RT_OP_ENDED || op->cancel_reason == RT_OK || op->peer == RT_ANY_PEER ||
        !owner->ends[op->peer].link.lane)
        return;
    uint64_t landed = rt_payload_to_redirect(payload);
    TRACE("%d: #%d has stalled, with %lu bytes to redirect", chosen->rank, chosen->id, landed);
    payload->holds++;
    rt_region *copy = landed ? rt_pool_allocate(op->layout.size) : NULL;
    if (copy)
        rt_layout_read(&op->layout, 0, copy->buffer.data, landed);
    while (steps-- && step()) {
    }
    TRACE("%d: stops #%d", chosen->rank, chosen->id);
    world.forced[chosen->key] |= !op->sending;
    owner->idle_polls = 0;
    if (copy)
        rt_payload_redirect(&owner->mover, payload, copy, landed);
    if (op->state != RT_OP_ENDED && !rt_payload_stop(&owner->mover, payload) && chance(50))
        fail_link(&owner->ends[op->peer], "it stalled");
    owner->ends[op->peer].dirty = true; /* by the ping */
    rt_payload_unhold(&owner->mover, payload);
    flush(owner);
}

void abort_step(int rank, int key)
{
    member *self = world.members[rank];
    if (self->mover.protocol.closing)
        return;
    TRACE("%d: aborts key %d", rank, key);
    world.aborted[key] = true;
    self->idle_polls = 0;
    rt_protocol_abort(&self->mover.protocol, (rt_bytes){scope, sizeof scope - 1}, (uint64_t)key,
                      (rt_bytes){"on purpose", 10});
    flush(self);
}

void leave(int rank)
{
    TRACE("%d: leaves", rank);
    world.members[rank]->idle_polls = 0;
    rt_protocol_close(&world.members[rank]->mover.protocol);
    flush(world.members[rank]);
}

/* As rt_engine_close. */
void close_member(int rank)
{
    member *self = world.members[rank];
    if (self->mover.closed)
        return;
    leave(rank);
    TRACE("%d: closes", rank);
    self->mover.closed = true;
    for (int peer = 0; peer < world.size; peer++) {
        if (self->ends[peer].link.lane)
            drop_link(&self->ends[peer], RT_CLOSED, "it closed");
        else
            rt_protocol_lose(&self->mover.protocol, peer, RT_CLOSED, "it closed");
    }
    flush(self);
}
