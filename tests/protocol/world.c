/* What callers do to the members. */
#include "world.h"

#include "paths.h"

struct world world;

unsigned below(unsigned bound)
{
    world.random = world.random * 6364136223846793005u + 1442695040888963407u;
    return (unsigned)((world.random >> 32) * bound >> 32);
}

bool chance(unsigned percent)
{
    return below(100) < percent;
}

/* ---- Keys ---- */

static rt_key keys[KEY_COUNT] = {
    [PLAIN_KEY] = {.text = {"w", 1}},
    [STEP_KEY] = {.text = {"w", 1}, .has_step = true, .step = 0},
    [SAME_STEP_KEY] = {.text = {"bias", 4}, .has_step = true, .step = 0},
    [NEXT_STEP_KEY] = {.text = {"w", 1}, .has_step = true, .step = 1},
    [SCOPED_KEY] = {.scope = {"job", 3}, .text = {"w", 1}, .has_step = true, .step = 0},
};

static void find_colliding_key(void)
{
    _Static_assert(RT_CACHED_TOPICS % RT_HEADER_SLOTS == 0, "one collision must be both");
    static char text[16];
    rt_key *key = &keys[COLLIDING_KEY];
    unsigned attempt = 0;
    do
        key->text = (rt_bytes){text, (size_t)sprintf(text, "c%u", attempt++)};
    while (rt_text_hash(key) % RT_CACHED_TOPICS !=
           rt_text_hash(&keys[PLAIN_KEY]) % RT_CACHED_TOPICS);
}

const rt_key *key_at(int key)
{
    return &keys[key];
}

static bool same_scope_and_step(const rt_key *left, const rt_key *right)
{
    return left->has_step == right->has_step && left->step == right->step &&
           rt_bytes_equal(left->scope, right->scope);
}

int key_index(const rt_key *key)
{
    for (int index = 0; index < KEY_COUNT; index++) {
        if (same_scope_and_step(key, &keys[index]) && rt_bytes_equal(key->text, keys[index].text))
            return index;
    }
    return -1;
}

/* ---- Transfers ---- */

static transfer *lend(bool sending, int rank, int peer, int key, tensor_kind kind)
{
    EXPECT(world.transfer_count < MAX_TRANSFERS);
    int id = world.transfer_count++;
    transfer *made = &world.transfers[id];
    loan *lent = calloc(1, sizeof *lent + rt_key_length(&keys[key]));
    *made = (transfer){
        .id = id,
        .sending = sending,
        .rank = rank,
        .peer = peer,
        .key = key,
        .kind = kind,
        .loan = lent,
        .status = RT_PENDING,
    };
    if (kind < KIND_COUNT)
        tensor_init(&lent->tensor, kind, chance(world.habits.scatter), sending ? id : BLANK);
    lent->transfer = made;
    lent->op = (rt_op){
        .sending = sending,
        .peer = peer,
        .key = rt_key_put(&(char *){lent->key_text}, &keys[key]),
        .description = lent->tensor.description,
        .layout = lent->tensor.layout,
        .dtypes = kind_dtypes(kind),
    };
    TRACE("%d: #%d %s %d, key %d, %s%s", rank, id, sending ? "send to" : "receive from", peer, key,
          kind_name(kind), lent->tensor.scattered ? ", scattered" : "");
    return made;
}

transfer *post_send(int rank, int peer, int key, tensor_kind kind)
{
    transfer *send = lend(true, rank, peer, key, kind);
    rt_protocol_send(protocol_of(rank), &send->loan->op);
    if (send->loan && send->loan->op.state == RT_OP_QUEUED)
        send->loan->op.promised = chance(world.habits.promise);
    /* One that is refused at once is no part of its channel. */
    if (end_of(rank, peer)->state == END_UP && (send->loan || send->status == RT_OK))
        send->generation = end_of(rank, peer)->generation;
    return send;
}

transfer *post_receive(int rank, int peer, int key, tensor_kind kind)
{
    transfer *receive = lend(false, rank, peer, key, kind);
    rt_protocol_receive(protocol_of(rank), &receive->loan->op);
    return receive;
}

static void read_result(transfer *receive, loan *lent)
{
    rt_op *op = &lent->op;
    receive->source = op->peer;
    receive->arrival = op->arrival;
    if (op->peer != RT_ANY_PEER) {
        const link_end *end = end_of(receive->rank, op->peer);
        receive->generation = end->generation;
        receive->source_present = end->state == END_UP && !end->heard_goodbye && !end->lost;
    }
    receive->found = op->found.length ? kind_described(op->found) : receive->kind;
    if (op->status == RT_OK && receive->kind >= POOL && receive->found < KIND_COUNT) {
        CHECK(op->buffer, "#%d has no buffer", receive->id);
        tensor_init(&lent->tensor, receive->found, false, BLANK);
    }
    if (op->status == RT_OK && op->buffer && receive->found < KIND_COUNT)
        rt_layout_write(&lent->tensor.layout, 0, op->buffer->data, op->size);
    receive->mark = tensor_mark(&lent->tensor);
}

/* A send without a header is no part of its channel, unless its caller counts on it (rule 13). */
static void note_headerless(transfer *send, const rt_op *op)
{
    bool owed = op->promised && op->status != RT_CANCELLED && op->status != RT_ABORTED;
    send->generation = owed;
    end_of(send->rank, send->peer)->broken[1] |= owed;
    if (owed)
        count(PROMISE_BROKEN_BEFORE_THE_LINK);
}

void end_transfer(rt_protocol *protocol, rt_op *op)
{
    loan *lent = RT_OWNER(op, loan, op);
    transfer *ended = lent->transfer;
    ended->status = op->status;
    if (!ended->sending)
        read_result(ended, lent);
    else if (!ended->generation && !end_of(ended->rank, ended->peer)->generation)
        note_headerless(ended, op);
    TRACE("    #%d ends %s", ended->id, status_name(op->status));
    if (!ended->sending && op->status == RT_OK)
        TRACE("    #%d holds #%d from %d", ended->id, ended->mark, ended->source);
    count_ending(ended);
    if (!world.forged)
        judge_ending(ended);
    rt_protocol_clear(protocol, op);
    tensor_free(&lent->tensor);
    free(lent);
    ended->loan = NULL;
}

rt_status cancel(transfer *pending)
{
    TRACE("%d: cancel #%d", pending->rank, pending->id);
    rt_op before = pending->loan->op;
    pending->cancelled = true;
    rt_status answer =
        rt_protocol_cancel(protocol_of(pending->rank), &pending->loan->op, RT_CANCELLED);
    CHECK((answer == RT_CANCELLED) == (!pending->loan && pending->status != RT_OK) ||
              pending->status == RT_ABORTED,
          "cancel answered %s, and #%d is %s", status_name(answer), pending->id,
          status_name(pending->status));
    count_cancel(&before, answer);
    return answer;
}

void cancel_by_force(transfer *pending)
{
    rt_op *op = &pending->loan->op;
    op->forced = true;
    pending->reordered = !pending->sending && op->state == RT_OP_MATCHED;
    cancel(pending);
    if (!pending->loan || !pending->sending)
        return;
    TRACE("%d: withdraw #%d by force", pending->rank, pending->id);
    bool streamed = op->state == RT_OP_MOVING && stop_stream(pending);
    if (streamed)
        count(WITHDRAWN_MID_STREAM);
    if (streamed || op->state == RT_OP_PUBLISHED)
        rt_protocol_withdraw(protocol_of(pending->rank), op);
}

uint64_t restore(transfer *ended)
{
    TRACE("%d: restore what #%d got", ended->rank, ended->id);
    rt_protocol *protocol = protocol_of(ended->rank);
    rt_op op = {.peer = ended->source, .key = keys[ended->key], .arrival = ended->arrival};
    tensor got = {0};
    rt_buffer *buffer = NULL;
    if (ended->status == RT_OK) {
        tensor_init(&got, ended->found, false, ended->mark);
        op.found = got.description;
        op.size = got.layout.size;
        if ((buffer = ops.allocate(protocol, op.size)))
            rt_layout_read(&got.layout, 0, buffer->data, op.size);
    }
    uint64_t id = buffer || ended->status != RT_OK ? rt_protocol_restore(protocol, &op, buffer) : 0;
    if (id) {
        count(buffer ? TENSOR_RESTORED : TOMBSTONE_RESTORED);
        ended->status = RT_CANCELLED;
        ended->arrival = 0;
        ended->reordered = true;
    } else if (buffer) {
        ops.release(protocol, buffer);
    }
    tensor_free(&got);
    return id;
}

/* ---- Members ---- */

void learn_abort(bool *aborted, const rt_key *step)
{
    for (int key = 0; key < KEY_COUNT; key++)
        aborted[key] |= same_scope_and_step(step, &keys[key]);
}

void abort_step(int rank, int key)
{
    TRACE("%d: abort the step of key %d", rank, key);
    member *self = &world.members[rank];
    if (!self->aborted[key])
        learn_abort(self->aborted_here, &keys[key]);
    learn_abort(self->aborted, &keys[key]);
    rt_bytes reason = {"on purpose", 10};
    /* A caller that is refused for want of memory tries again. */
    while (!rt_protocol_abort(protocol_of(rank), keys[key].scope, keys[key].step, reason))
        EXPECT(world.starved);
}

size_t topics_in_use(int rank)
{
    size_t found = 0;
    RT_EACH (node, &protocol_of(rank)->all_topics)
        found += !RT_OWNER(node, rt_topic, of_protocol)->idle;
    return found;
}

void close_member(int rank)
{
    TRACE("%d: close", rank);
    world.members[rank].closing = true;
    rt_protocol_close(protocol_of(rank));
}

void world_open(int size, uint64_t seed)
{
    if (keys[COLLIDING_KEY].text.length == 0)
        find_colliding_key();
    world.size = size;
    world.random = rt_hash_number(1, seed);
    world.habits = (habits){0};
    world.starved = world.forged = false;
    world.transfer_count = world.job_count = 0;
    world.heap_at_start = heap_in_use();
    for (int rank = 0; rank < size; rank++) {
        world.members[rank] = (member){0};
        EXPECT(rt_protocol_init(protocol_of(rank), &ops, size, rank));
        /* A descriptor that is kept for reuse would hide a stale pointer from ASan. */
        protocol_of(rank)->room_for_spares = 0;
        for (int peer = 0; peer < size; peer++)
            rt_list_init(&end_of(rank, peer)->outgoing);
    }
}

void world_close(void)
{
    TRACE("-- the end");
    for (int rank = 0; rank < world.size; rank++) {
        close_member(rank);
        for (int peer = 0; peer < world.size; peer++)
            cut(rank, peer);
    }
    judge_nothing_left();
    if (!world.forged)
        judge_history(false);
    for (int rank = 0; rank < world.size; rank++) {
        for (int peer = 0; peer < world.size; peer++)
            frames_drop(rank, peer);
        rt_protocol_free(protocol_of(rank));
    }
    CHECK(heap_in_use() == world.heap_at_start, "%zu bytes have leaked",
          heap_in_use() - world.heap_at_start);
}
