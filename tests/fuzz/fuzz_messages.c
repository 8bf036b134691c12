/* The message and description parsers, with the state machine behind them. */
#include "input.h"
#include "protocol/world.h"

enum {
    VICTIM,
    FAKE_PEER,
};

/* What the victim's own callers do meanwhile. */
enum {
    TRICK_SEND = FIRST_TRICK,
    TRICK_RECEIVE,
    TRICK_CANCEL,
    TRICK_ABORT,
    TRICK_CLOSE,
    TRICK_RELINK,
    TRICK_HABITS,
    TRICK_WORK,
    MOST_FRAMES = 64,
};

static void relink(link_kind kind, bool anew)
{
    cut(VICTIM, FAKE_PEER);
    if (anew && end_of(VICTIM, FAKE_PEER)->generation < MAX_GENERATIONS - 1)
        reincarnate(VICTIM, FAKE_PEER);
    dial(VICTIM, FAKE_PEER, kind);
    end_of(VICTIM, FAKE_PEER)->seen =
        anew ? 0 : rt_member_at(protocol_of(VICTIM), FAKE_PEER)->journal.confirmed;
    attach(VICTIM, FAKE_PEER);
}

/* The same as fake_peer.c's, so that both can start from the same conversations. */
static void post_transfers(void)
{
    post_receive(VICTIM, FAKE_PEER, PLAIN_KEY, LARGE);
    world.habits.scatter = 100;
    post_receive(VICTIM, FAKE_PEER, STEP_KEY, LARGE);
    world.habits.scatter = 0;
    post_receive(VICTIM, FAKE_PEER, SAME_STEP_KEY, POOL);
    post_receive(VICTIM, RT_ANY_PEER, NEXT_STEP_KEY, POOL_OF_FLOATS);
    post_receive(VICTIM, FAKE_PEER, SCOPED_KEY, SMALL);
    post_send(VICTIM, FAKE_PEER, PLAIN_KEY, LARGE);
    post_send(VICTIM, FAKE_PEER, STEP_KEY, SMALL);
    post_send(VICTIM, FAKE_PEER, SAME_STEP_KEY, LARGE);
}

/* Whatever the parser accepts, the binding builds arrays from without another look. */
static void check_accepted(rt_bytes bytes)
{
    rt_message message;
    if (rt_protocol_decode(protocol_of(VICTIM), FAKE_PEER, bytes, NULL, 0, &message) ||
        !rt_message_is_header(&message))
        return;
    rt_reader reader;
    EXPECT(rt_reader_open(&reader, message.description));
    for (size_t index = 0; index < reader.count; index++) {
        EXPECT(rt_reader_next(&reader) && reader.position < reader.count);
        unsigned __int128 size = rt_dtype_size(reader.part.dtype);
        for (unsigned axis = 0; axis < reader.part.dimensions; axis++)
            size *= (uint64_t)reader.part.shape[axis];
        EXPECT(size == reader.size && reader.offset + size <= message.size);
    }
}

static void take_message(const input *in)
{
    rt_bytes copy = {memcpy(malloc(in->present), in->body, in->present), in->present};
    check_accepted(copy);
    if (message_feed(FAKE_PEER, VICTIM, copy))
        cut(VICTIM, FAKE_PEER);
    free((char *)copy.data);
}

static void land(uint32_t tag)
{
    rt_rdesc *rdesc = rt_protocol_rdesc(protocol_of(VICTIM), FAKE_PEER, tag);
    if (!rdesc || rdesc->state != RT_RDESC_MOVING)
        return;
    static const char payload[LONGEST_BUFFER * 2];
    rt_layout target;
    if (rt_rdesc_target(rdesc, &target)) {
        EXPECT(rdesc->size <= target.size && rdesc->size <= sizeof payload);
        rt_layout_write(&target, 0, payload, rdesc->size);
    }
    rt_protocol_landed(protocol_of(VICTIM), rdesc);
}

static void do_work(job *work)
{
    /* An RDMA write would go to the address that the fake peer named. */
    if (work->rbuf.path == RT_PATH_WRITE)
        work->rbuf.path = RT_PATH_STREAM;
    job_advance(work);
}

static void play_trick(const input *in)
{
    int key = (int)(in->tag % KEY_COUNT);
    transfer *chosen = &world.transfers[in->tag % (unsigned)world.transfer_count];
    if (in->kind == TRICK_SEND)
        post_send(VICTIM, FAKE_PEER, key, in->length % KIND_COUNT);
    else if (in->kind == TRICK_RECEIVE)
        post_receive(VICTIM, in->length & 256 ? RT_ANY_PEER : FAKE_PEER, key,
                     (in->length & 255) % (POOL_OF_FLOATS + 1));
    else if (in->kind == TRICK_CANCEL && chosen->loan)
        cancel(chosen);
    else if (in->kind == TRICK_ABORT && key_at(key)->has_step)
        abort_step(VICTIM, key);
    else if (in->kind == TRICK_CLOSE)
        close_member(VICTIM);
    else if (in->kind == TRICK_RELINK)
        relink(in->tag % LINK_KINDS, in->length & 1);
    else if (in->kind == TRICK_HABITS)
        world.habits = (habits){.starve = in->tag % 64, .defer = in->length % 128};
    else if (in->kind == TRICK_WORK && world.job_count)
        do_work(&world.jobs[in->tag % (unsigned)world.job_count]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    input in = {.cursor = data, .end = data + size};
    world_open(2, 0);
    world.forged = true;
    dial(VICTIM, FAKE_PEER, SHM);
    attach(VICTIM, FAKE_PEER);
    post_transfers();
    for (int frames = 0; frames < MOST_FRAMES && input_next(&in); frames++) {
        bool linked = end_of(VICTIM, FAKE_PEER)->state == END_UP;
        if (in.kind == INPUT_MESSAGE && linked)
            take_message(&in);
        else if (in.kind == INPUT_CHUNK && linked)
            land(in.tag);
        else
            play_trick(&in);
    }
    world_close();
    return 0;
}
