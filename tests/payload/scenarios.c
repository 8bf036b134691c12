/* Named cases between two members. Each is played with several seeds on the lanes that it suits. */
#include "world.h"

enum {
    SENDER,
    RECEIVER,
    SEEDS = 8,
    WORTH_REGISTERING = RT_BOUNCE / 2,
    MAX_PUT = RT_SEGMENT / 4,
};

enum {
    ON_STREAM = 1,
    ON_HEAP = 2,
    ON_GETS = 4,
    ON_PUTS = 8,
    ON_SHORT_PUTS = 16,
    ON_ALL = ON_STREAM | ON_HEAP | ON_GETS | ON_PUTS,
};

static const placement ordinary = {0};
static const placement lasting = {.kind = REGISTERED};
static const placement on_gpu = {.on_gpu = true};

#define STEP_UNTIL(condition)                                                                      \
    while (!(condition))                                                                           \
    CHECK(step(), "never %s", #condition)

typedef struct pair {
    transfer *receive;
    transfer *send;
} pair;

static pair post_both(int key, shape form, placement where)
{
    transfer *receive = post_receive(RECEIVER, SENDER, key, &form, where);
    return (pair){receive, post_send(SENDER, RECEIVER, key, &form, where)};
}

static void expect_delivery(pair both)
{
    STEP_UNTIL(both.send->ended && both.receive->ended);
    EXPECT(both.send->payload.op.status == RT_OK && both.receive->other_end == both.send);
}

static rt_rdesc *rdesc_of(pair both)
{
    return both.receive->payload.op.rdesc;
}

static uint32_t immediate_of(const rt_rdesc *rdesc, uint32_t number)
{
    return (uint32_t)rdesc->rbuf.buffer << RT_PUT_TAG_SHIFT | number;
}

static const char *land(uint32_t immediate)
{
    return rt_link_on_put(&world.members[RECEIVER]->mover, &end_of(RECEIVER, SENDER)->link,
                          immediate);
}

/* ---- What the design promises ---- */

static void small_tensor_is_not_held_up_behind_a_huge_one(void)
{
    pair huge = post_both(0, array_of(64 * RT_SEGMENT), chance(50) ? ordinary : lasting);
    STEP_UNTIL(rdesc_of(huge) && rdesc_of(huge)->state == RT_RDESC_MOVING);
    pair tiny = post_both(1, array_of(8), ordinary);
    pair small = post_both(2, array_of(RT_BOUNCE), ordinary);
    expect_delivery(tiny);
    expect_delivery(small);
    EXPECT(!huge.send->ended);
    expect_delivery(huge);
}

static void first_put_precedes_the_last_registration(void)
{
    pair both = post_both(0, array_of(8 * RT_SEGMENT), ordinary);
    expect_delivery(both);
    EXPECT(both.send->registrations == 8 && both.receive->registrations == 8);
    EXPECT(both.send->at_first_put == 1 && both.send->in_place == both.send->size);
}

static void large_parts_of_a_mapping_move_in_place(void)
{
    enum {
        LARGE = RT_SEGMENT / 2 + 1,
        LARGER = 2 * RT_SEGMENT + 7,
    };
    shape form = {true, 6, {{1, 10}, {1, LARGE}, {3, 5}, {1, 100}, {1, LARGER}, {1, 1}}};
    pair both = post_both(0, form, ordinary);
    expect_delivery(both);
    EXPECT(both.send->in_place == LARGE + LARGER);
    uint64_t rest = both.send->size - LARGE - LARGER;
    EXPECT(end_of(SENDER, RECEIVER)->link.stats.bytes_staged == rest);
    EXPECT(end_of(RECEIVER, SENDER)->link.stats.bytes_staged == rest);
}

static void scattered_rows_move_in_place_under_one_registration(void)
{
    shape form = {.count = 1, .extents = {{3 * RT_MOST_EXTENTS, 4 * RT_SHORTEST_RUN}}};
    placement rows = {chance(50) ? ORDINARY : REGISTERED, .strided = 1, .scattered = true};
    pair both = post_both(0, form, rows);
    expect_delivery(both);
    EXPECT(both.send->in_place == both.send->size);
    EXPECT(both.send->registrations == 1 && both.receive->registrations == 1);
    EXPECT(end_of(RECEIVER, SENDER)->link.stats.bytes_staged == 0);
}

static void close_does_not_wait_for_a_kernel(void)
{
    shape form = array_of(8);
    world.kernels_hang = true;
    post_send(SENDER, RECEIVER, 0, &form, ordinary);
    transfer *receive =
        post_receive(RECEIVER, SENDER, 0, &form, (placement){.on_gpu = true, .busy = true});
    settle();
    EXPECT(!receive->ended);
    close_member(RECEIVER);
    settle();
    EXPECT(receive->ended && receive->payload.op.status == RT_CLOSED);
}

/* ---- Puts in any order ---- */

/* The receiver has offered its memory, and the sender's frames are held back. */
static pair overtake_the_header(uint64_t size)
{
    shape form = array_of(size);
    pair both = {.receive = post_receive(RECEIVER, SENDER, 0, &form, lasting)};
    settle();
    world.weights[FRAMES_RESUME] = 0;
    end_of(SENDER, RECEIVER)->delays_frames = true;
    both.send = post_send(SENDER, RECEIVER, 0, &form, lasting);
    return both;
}

static void puts_that_overtake_their_header_wait_to_be_counted(void)
{
    uint32_t max_put = end_of(SENDER, RECEIVER)->link.lane->can.max_put;
    pair both = overtake_the_header(2 * RT_PUT_NUMBERS * max_put);
    STEP_UNTIL(rdesc_of(both)->puts == RT_PUT_SPAN);
    EXPECT(rdesc_of(both)->state == RT_RDESC_OFFERED);
    EXPECT(both.send->payload.pipeline->puts_made == RT_PUT_SPAN);
    expect_delivery(both);
}

/* ---- Messages that this implementation would not send ---- */

static void expect_error(const char *protocol_error, const char *words)
{
    CHECK(protocol_error && strstr(protocol_error, words), "expected %s, not %s", words,
          protocol_error ?: "success");
}

static const char *hear(int rank, rt_message message)
{
    rt_mover *mover = &world.members[rank]->mover;
    message.released = rt_member_at(&mover->protocol, !rank)->credits_returned;
    return rt_link_on_message(mover, &end_of(rank, !rank)->link, &message);
}

static const char *hear_chunk(uint64_t tag, uint64_t length)
{
    rt_event event = {.frame = {RT_FRAME_CHUNK, 1, (uint32_t)tag}, "x", (uint32_t)length - 1};
    return rt_link_on_chunk(&world.members[RECEIVER]->mover, &end_of(RECEIVER, SENDER)->link,
                            &event);
}

static void lose_the_link(void)
{
    world.frozen = -1;
    for (int rank = 0; rank < 2; rank++) {
        drop_link(end_of(rank, !rank), RT_PEER_LOST, "a protocol error");
        flush(world.members[rank]);
    }
}

/* A small region is freed without a look at its registrations. Another receiver may ask so. */
static void small_buffered_send_is_put_without_registering(void)
{
    shape form = array_of(RT_SMALL_SIZE);
    world.frozen = RECEIVER;
    transfer *send = post_send(SENDER, RECEIVER, 0, &form, on_gpu);
    want_buffer(send);
    STEP_UNTIL(send->payload.op.promised);
    rt_region *target = rt_pool_allocate(2 * RT_SMALL_SIZE);
    EXPECT(!register_region(target, world.domain));
    rt_rbuf rbuf = {RT_PATH_WRITE,
                    1,
                    (uintptr_t)target->buffer.data,
                    {rt_region_mr(target, world.domain)->rkey}};
    EXPECT(!hear(SENDER, (rt_message){RT_BUFFER_RESPONSE, .number = send->payload.op.number,
                                      .size = send->size, .rbuf = rbuf}));
    flush(world.members[SENDER]);
    STEP_UNTIL(send->ended);
    EXPECT(memcmp(target->buffer.data, send->bytes, send->size) == 0);
    rt_region_release(target);
    lose_the_link();
}

static void put_after_the_end_is_refused(void)
{
    pair both = post_both(0, array_of(RT_BOUNCE), ordinary);
    uint32_t immediate = immediate_of(rdesc_of(both), RT_PUT_ENDS_GRANT);
    expect_delivery(both);
    expect_error(land(immediate), "not announced");
}

static void put_that_comes_again_is_refused(void)
{
    pair both = post_both(0, array_of(8 * RT_SEGMENT), lasting);
    STEP_UNTIL(rdesc_of(both) && rdesc_of(both)->puts);
    expect_error(land(immediate_of(rdesc_of(both), 0)), "not announced");
    EXPECT(!land(immediate_of(rdesc_of(both), 100)));
    expect_error(land(immediate_of(rdesc_of(both), 100)), "not announced");
    rt_message counted = {RT_COUNTED, .number = both.send->payload.op.number, .size = 100};
    expect_error(hear(SENDER, counted), "not made");
    lose_the_link();
}

static void more_puts_than_bytes_are_refused(void)
{
    pair both = post_both(0, array_of(8 * RT_SEGMENT), lasting);
    STEP_UNTIL(rdesc_of(both) && rdesc_of(both)->state == RT_RDESC_MOVING);
    rt_rdesc *rdesc = rdesc_of(both);
    rt_arrival_clear(&end_of(RECEIVER, SENDER)->link);
    while (rdesc->puts < rdesc->size)
        EXPECT(!land(immediate_of(rdesc, rdesc->puts % RT_PUT_NUMBERS)));
    expect_error(land(immediate_of(rdesc, rdesc->puts % RT_PUT_NUMBERS)), "has bytes");
    lose_the_link();
}

static void put_without_a_grant_is_refused(void)
{
    world.kernels_hang = true;
    pair both = post_both(0, array_of(RT_SEGMENT), (placement){.on_gpu = true, .busy = true});
    settle();
    expect_error(land(immediate_of(rdesc_of(both), 0)), "not announced");
    expect_error(land(immediate_of(rdesc_of(both), RT_PUT_NUMBERS - 1)), "not announced");
    lose_the_link();
}

/* The count of puts must not be taken for a count of bytes. */
static void stream_after_puts_is_refused(void)
{
    shape form = array_of(RT_BOUNCE);
    post_send(SENDER, RECEIVER, 0, &form, ordinary);
    settle();
    world.frozen = SENDER;
    const rt_op *receive = &post_receive(RECEIVER, SENDER, 0, &form, lasting)->payload.op;
    settle();
    const rt_rdesc *rdesc = receive->rdesc;
    EXPECT(!land(immediate_of(rdesc, 0)));
    rt_message write = {RT_TENSOR_WRITE, .number = rdesc->number, .size = rdesc->size,
                        .rbuf = {RT_PATH_STREAM, rdesc->rbuf.buffer}};
    expect_error(hear(RECEIVER, write), "not announced");
    lose_the_link();
}

static void chunk_beyond_its_payload_is_refused(void)
{
    pair both = post_both(0, array_of(8 * RT_SEGMENT), chance(50) ? ordinary : on_gpu);
    STEP_UNTIL(rdesc_of(both) && rdesc_of(both)->started);
    expect_error(hear_chunk(rdesc_of(both)->rbuf.buffer, 8 * RT_SEGMENT + 1), "not announced");
    expect_error(hear_chunk(rdesc_of(both)->rbuf.buffer + 1, 1), "not announced");
    lose_the_link();
}

static void pacing_out_of_turn_is_refused(void)
{
    uint64_t size = 32 * RT_SEGMENT;
    pair both = post_both(0, array_of(size), (placement){.on_gpu = true, .unexportable = true});
    STEP_UNTIL(both.receive->payload.pipeline->prepared);
    rt_rbuf rbuf = {.buffer = rdesc_of(both)->rbuf.buffer};
    uint64_t number = rdesc_of(both)->number;
    expect_error(hear(RECEIVER, (rt_message){RT_READY, .rbuf = rbuf}), "not due");
    expect_error(hear(RECEIVER, (rt_message){RT_FILLED, .size = 1, .rbuf = rbuf}), "not granted");
    expect_error(hear(SENDER, (rt_message){RT_GRANT, .number = number, .size = size + 1}),
                 "not due");
    rbuf.path = RT_PATH_READ;
    expect_error(hear(SENDER, (rt_message){RT_GRANT, .number = number, .size = 1, .rbuf = rbuf}),
                 "cannot be taken");
    lose_the_link();
}

static void extents_that_do_not_add_up_are_refused(void)
{
    pair both = post_both(0, array_of(32 * RT_SEGMENT), ordinary);
    STEP_UNTIL(both.send->payload.pipeline && both.send->payload.pipeline->announced);
    const uint64_t wrong[][4] = {
        {0, 0, 8, 0}, {0, 8, 0, 0}, {0, 3, 2, 0}, {0, 3, 3, 0}, {0, 8, (1ul << 61) + 1, 0}};
    rt_message grant = {RT_GRANT, .number = both.send->payload.op.number, .size = 8,
                        .rbuf.path = RT_PATH_WRITE};
    for (size_t index = 0; index < sizeof wrong / sizeof *wrong; index++) {
        grant.description = (rt_bytes){(const char *)wrong[index], sizeof *wrong};
        expect_error(hear(SENDER, grant), "extents");
    }
    grant.description.length--;
    expect_error(hear(SENDER, grant), "extents");
    lose_the_link();
}

/* ---- Playing ---- */

/* test_payload_layer.py finds the cases by this macro. */
#define SCENARIO(name, lanes) {#name, name, lanes}

static const struct scenario {
    const char *name;
    void (*play)(void);
    unsigned lanes;
} scenarios[] = {
    SCENARIO(small_tensor_is_not_held_up_behind_a_huge_one, ON_ALL),
    SCENARIO(first_put_precedes_the_last_registration, ON_PUTS),
    SCENARIO(large_parts_of_a_mapping_move_in_place, ON_PUTS),
    SCENARIO(scattered_rows_move_in_place_under_one_registration, ON_PUTS),
    SCENARIO(extents_that_do_not_add_up_are_refused, ON_PUTS),
    SCENARIO(close_does_not_wait_for_a_kernel, ON_ALL),
    SCENARIO(puts_that_overtake_their_header_wait_to_be_counted, ON_SHORT_PUTS),
    SCENARIO(stream_after_puts_is_refused, ON_PUTS),
    SCENARIO(small_buffered_send_is_put_without_registering, ON_PUTS),
    SCENARIO(put_after_the_end_is_refused, ON_PUTS),
    SCENARIO(put_that_comes_again_is_refused, ON_PUTS),
    SCENARIO(more_puts_than_bytes_are_refused, ON_PUTS),
    SCENARIO(put_without_a_grant_is_refused, ON_PUTS),
    SCENARIO(chunk_beyond_its_payload_is_refused, ON_STREAM),
    SCENARIO(pacing_out_of_turn_is_refused, ON_ALL),
};

static mock_options options_for(unsigned lane)
{
    return (mock_options){
        .can.max_frame = 1000,
        .can.eager_limit = RT_SMALL_SIZE,
        .can.puts = lane & (ON_PUTS | ON_SHORT_PUTS),
        .can.max_put = lane == ON_SHORT_PUTS ? RT_SMALL_SIZE : MAX_PUT,
        .can.max_copied_put = RT_SMALL_SIZE,
        .can.worth_registering = WORTH_REGISTERING,
        .can.shares_heap = lane & (ON_HEAP | ON_GETS),
        .can.gets = lane == ON_GETS,
        .window = 4000,
        .put_slots = 8,
        .claims = 8,
        .splits_chunks = lane == ON_STREAM,
    };
}

static void play(const struct scenario *chosen, unsigned lane, uint64_t seed)
{
    TRACE("---- lane %u, seed %lu", lane, seed);
    world_open(2, seed);
    connect_members(SENDER, RECEIVER, options_for(lane));
    chosen->play();
    settle();
    judge_rest();
    world_close();
}

int main(int argc, char **argv)
{
    tracing = argc == 3 && strcmp(argv[2], "--trace") == 0;
    for (size_t index = 0; argc > 1 && index < sizeof scenarios / sizeof *scenarios; index++) {
        const struct scenario *each = &scenarios[index];
        if (strcmp(each->name, argv[1]) != 0)
            continue;
        for (unsigned lane = 1; lane <= each->lanes; lane *= 2) {
            for (uint64_t seed = 0; seed < SEEDS && (each->lanes & lane); seed++)
                play(each, lane, seed);
        }
        return 0;
    }
    fprintf(stderr, "usage: %s SCENARIO [--trace]\n", argv[0]);
    return 2;
}
