/*
 * What every transport must do. A case passes over what the lane's capabilities leave out.
 *
 *     suite CASE shm|tcp
 *     suite CASE mock-streams|mock-puts|mock-gets SEEDS
 *     suite CASE verbs DEVICE and the numbers of rt_verbs_options
 */
#include <dirent.h>
#include <errno.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "rdma_transport_verbs.h"
#include "transport/rig.h"

enum {
    REGISTERED = 512 << 10,
    MOST_BUFFERED = 256 << 20,
};

static void fill(char *data, uint64_t stream, uint64_t length)
{
    for (uint64_t offset = 0; offset < length; offset++)
        data[offset] = pattern(stream, offset);
}

static bool matches(const char *data, uint64_t stream, uint64_t from, uint64_t length)
{
    for (uint64_t offset = 0; offset < length; offset++) {
        if (data[offset] != pattern(stream, from + offset))
            return false;
    }
    return true;
}

/* ---- Frames ---- */

static size_t longest(unsigned number)
{
    (void)number;
    return (a.lane ? a.lane : b.lane)->can.max_frame;
}

static size_t any_length(unsigned number)
{
    return number % 4 ? number % 130 : number * 7919u % (longest(0) + 1);
}

static size_t at_the_limits(unsigned number)
{
    return (size_t[]){0, longest(0), 1, longest(0) - 1, longest(0)}[number % 5];
}

static void exchange(size_t (*frame_length)(unsigned), unsigned rounds)
{
    start_ends();
    a.frame_length = b.frame_length = frame_length;
    for (unsigned round = 0; round < rounds; round++) {
        send_frames(&a, 1 + round % 17);
        send_frames(&b, 1 + round % 5);
    }
    AWAIT(a.received == b.sent && b.received == a.sent);
    linger();
    EXPECT(a.received == b.sent && b.received == a.sent && !a.failed && !b.failed);
}

static void frames_keep_their_order(void)
{
    exchange(any_length, 60);
}

static void frames_may_be_empty_or_of_the_longest(void)
{
    exchange(at_the_limits, 8);
}

static void capabilities_are_consistent(void)
{
    start_ends();
    const rt_capabilities *can = &a.lane->can;
    EXPECT(can->eager_limit < can->max_frame && can->max_frame <= RT_MAX_FRAME);
    EXPECT(can->eager_limit <= RT_MAX_EAGER && can->puts == (can->domain != NULL));
    EXPECT(!can->puts || (transport->put && can->max_put && can->max_copied_put <= can->max_put));
    EXPECT(!can->shares_heap || (transport->publish && transport->retract && transport->advance &&
                                 transport->get && transport->map));
    EXPECT(!can->gets || (can->shares_heap && !a.lane->get_refusal));
}

static void frames_wait_for_a_lane_that_starts_late(void)
{
    open_ends();
    connect_lanes((rt_lane *[]){a.lane, b.lane});
    EXPECT(transport->start(a.lane));
    /* It may refuse them until then. */
    while (a.sent < 2 && try_frame(&a)) {
    }
    flush(&a);
    linger();
    EXPECT(b.received == 0 && transport->start(b.lane));
    send_frames(&a, 2 - a.sent);
    AWAIT(b.received == 2);
}

/* ---- Back-pressure ---- */

/* Until the lane refuses, and goes on refusing. */
static void fill_lane(end *self, end *other)
{
    other->paused = true;
    self->frame_length = other->frame_length = longest;
    for (unsigned before = self->sent - 1; before != self->sent; linger()) {
        before = self->sent;
        while (try_frame(self))
            CHECK(self->sent * longest(0) < MOST_BUFFERED, "the lane never refused");
        flush(self);
    }
}

static void a_full_lane_refuses_and_then_has_room(void)
{
    start_ends();
    for (int round = 0; round < 3; round++) {
        fill_lane(&a, &b);
        b.paused = false;
        send_frames(&a, 20);
        AWAIT(b.received == a.sent && !a.holds_back);
    }
}

static void two_full_lanes_both_drain(void)
{
    start_ends();
    fill_lane(&a, &b);
    b.paused = false;
    fill_lane(&b, &a);
    a.paused = false;
    send_frames(&a, 20);
    send_frames(&b, 20);
    AWAIT(b.received == a.sent && a.received == b.sent);
}

static void a_full_lane_can_sleep(void)
{
    start_ends();
    fill_lane(&a, &b);
    for (int turn = 0; try_frame(&a) || (progress(&a), !rt_poller_arm(&a.poller)); turn++)
        CHECK(turn < 1000, "its thread could never sleep");
}

static void a_full_lane_learns_that_its_peer_has_gone(void)
{
    start_ends();
    fill_lane(&a, &b);
    drop_lane(&b);
    AWAIT(a.failed);
}

/* ---- Streams ---- */

static void stream_chunk(rt_stream *stream)
{
    uint64_t before = stream->offset;
    while (!transport->stream(a.lane, stream)) {
        await_room(&a);
        EXPECT(!a.failed);
    }
    EXPECT(before < stream->offset && stream->offset <= stream->end && !a.lane->inside_chunk);
}

/* Part of a flat source, and every other byte of another, take turns with frames. */
static void stream_two(bool uses_sink)
{
    enum {
        FROM = 1001,
        TO = PAYLOAD - 77,
        ELEMENTS = 200000
    };
    start_ends();
    b.uses_sink = uses_sink;
    fill(a.payload[0], 0, PAYLOAD);
    for (int index = 0; index < ELEMENTS; index++)
        a.payload[1][2 * index] = pattern(1, index);
    rt_layout flat = rt_layout_flat(a.payload[0], PAYLOAD);
    rt_piece piece = {a.payload[1], 0, ELEMENTS, 1, 1, false, &(rt_axis){ELEMENTS, 2}};
    rt_layout strided = {.size = ELEMENTS, .pieces = &piece, .count = 1};
    rt_stream streams[] = {{&flat, FROM, TO, 0}, {&strided, 0, ELEMENTS - 3, 1}};
    while (streams[0].offset < streams[0].end || streams[1].offset < streams[1].end) {
        for (rt_stream *it = streams; it < streams + 2; it++) {
            if (it->offset < it->end)
                stream_chunk(it);
        }
        send_frames(&a, 1);
    }
    AWAIT(b.received == a.sent);
    EXPECT(b.streamed[0] == TO - FROM && matches(b.payload[0], 0, FROM, TO - FROM));
    EXPECT(b.streamed[1] == ELEMENTS - 3 && matches(b.payload[1], 1, 0, ELEMENTS - 3));
    EXPECT(a.lane->staged >= ELEMENTS - 3);
}

static void streams_arrive_whole(void)
{
    stream_two(false);
}

static void streams_arrive_whole_in_a_sink(void)
{
    stream_two(true);
}

static void a_source_can_be_given_up_inside_a_chunk(void)
{
    start_ends();
    setsockopt(a.lane->socket, SOL_SOCKET, SO_SNDBUF, &(int){32 << 10}, sizeof(int));
    b.paused = true;
    fill(a.payload[0], 0, PAYLOAD);
    rt_layout flat = rt_layout_flat(a.payload[0], PAYLOAD);
    rt_stream stream = {&flat, 0, PAYLOAD, 0};
    while (stream.offset < stream.end && transport->stream(a.lane, &stream)) {
    }
    if (a.lane->inside_chunk) {
        EXPECT(!try_frame(&a));
        EXPECT(transport->copy_chunk(a.lane, &stream) && !a.lane->inside_chunk);
    }
    memset(a.payload[0], 0, PAYLOAD);
    b.paused = false;
    send_frames(&a, 1);
    AWAIT(b.received == 1);
    EXPECT(b.streamed[0] == stream.offset && matches(b.payload[0], 0, 0, stream.offset));
}

/* ---- Puts ---- */

static rt_region *source, *target;

/* False if the lane has no puts. */
static bool start_putting(void)
{
    start_ends();
    if (!a.lane->can.puts)
        return false;
    EXPECT((source = rt_pool_allocate(REGISTERED)) && (target = rt_pool_allocate(REGISTERED)));
    EXPECT(rt_region_register(source, a.lane->can.domain) == 0);
    EXPECT(rt_region_register(target, b.lane->can.domain) == 0);
    fill(source->buffer.data, 0, REGISTERED);
    memset(target->buffer.data, 0, REGISTERED);
    return true;
}

static rt_put put_of(uint32_t immediate, uint64_t offset, uint32_t length)
{
    return (rt_put){source->buffer.data + offset,
                    length,
                    rt_region_mr(source, a.lane->can.domain),
                    (uintptr_t)target->buffer.data + offset,
                    rt_region_mr(target, b.lane->can.domain)->rkey,
                    immediate,
                    &a.done[immediate]};
}

static void put(rt_put what)
{
    while (!transport->put(a.lane, &what)) {
        await_room(&a);
        EXPECT(!a.failed);
    }
}

static uint32_t slot_length(uint32_t immediate)
{
    return (uint32_t)rt_min(1 + immediate * 37 % (REGISTERED / TAGS - 1), a.lane->can.max_put);
}

/* The receiver may use the memory at once, so nothing may write to it afterwards. */
static void take_slot(uint32_t immediate)
{
    uint64_t offset = immediate * (REGISTERED / TAGS);
    if (b.landed[immediate] > 1)
        return;
    EXPECT(matches(target->buffer.data + offset, 0, offset, slot_length(immediate)));
    memset(target->buffer.data + offset, 0, slot_length(immediate));
}

static void expect_untouched(void)
{
    linger();
    for (uint64_t offset = 0; offset < REGISTERED; offset++)
        EXPECT(target->buffer.data[offset] == 0);
}

static void puts_land_and_are_done_once(void)
{
    if (!start_putting())
        return;
    b.on_landed = take_slot;
    for (uint32_t immediate = 0; immediate < TAGS; immediate++) {
        char copy[REGISTERED / TAGS];
        rt_put next = put_of(immediate, immediate * sizeof copy, slot_length(immediate));
        if (immediate % 3 == 0 && next.length <= a.lane->can.max_copied_put) {
            next.data = memcpy(copy, next.data, next.length);
            next.mr = NULL;
        }
        put(next);
        memset(copy, 0, sizeof copy);
        if (immediate % 100 == 0)
            send_frames(&a, 1);
    }
    flush(&a);
    for (uint32_t immediate = 0; immediate < TAGS; immediate++)
        AWAIT(a.done[immediate] && b.landed[immediate]);
    AWAIT(b.received == a.sent);
    expect_untouched();
}

static void puts_may_be_of_the_longest(void)
{
    if (!start_putting())
        return;
    for (uint32_t copied = 0; copied < 2; copied++) {
        uint32_t most = copied ? a.lane->can.max_copied_put : a.lane->can.max_put;
        rt_put next = put_of(copied, 0, (uint32_t)rt_min(most, REGISTERED));
        next.mr = copied ? NULL : next.mr;
        if (!next.length)
            continue;
        put(next);
        flush(&a);
        AWAIT(a.done[copied] && b.landed[copied]);
        EXPECT(matches(target->buffer.data, 0, 0, next.length));
        memset(target->buffer.data, 0, next.length);
    }
    expect_untouched();
}

static void expect_put_to_fail(rt_put bad)
{
    put(bad);
    flush(&a);
    AWAIT(a.failed);
    expect_untouched();
    EXPECT(!a.done[0] && !b.landed[0] && (!network || mock_take_violation(network)));
}

static void a_put_out_of_bounds_fails_the_lane(void)
{
    if (!start_putting())
        return;
    rt_put bad = put_of(0, 0, 2);
    bad.address += target->buffer.capacity - 1;
    expect_put_to_fail(bad);
}

static void a_put_to_deregistered_memory_fails_the_lane(void)
{
    if (!start_putting() || b.lane->can.domain->own_pages_only)
        return;
    rt_region *alias = rt_region_borrow(target->buffer.data, REGISTERED, true);
    EXPECT(alias && rt_region_register(alias, b.lane->can.domain) == 0);
    rt_put bad = put_of(0, 0, 2);
    bad.rkey = rt_region_mr(alias, b.lane->can.domain)->rkey;
    rt_region_release(alias);
    expect_put_to_fail(bad);
}

static void no_put_lands_after_the_receiver_has_fenced(void)
{
    if (!start_putting())
        return;
    uint32_t length = (uint32_t)rt_min(a.lane->can.max_put, REGISTERED / 8);
    rt_put late = put_of(8, 0, length);
    for (uint32_t immediate = 0; immediate < 8; immediate++)
        put(put_of(immediate, immediate * length, length));
    flush(&a);
    transport->fence(b.lane);
    memset(target->buffer.data, 0, REGISTERED);
    transport->put(a.lane, &late);
    flush(&a);
    AWAIT(a.failed);
    expect_untouched();
    EXPECT(!a.done[8]);
}

static void no_put_reads_its_source_after_the_sender_has_fenced(void)
{
    if (!start_putting())
        return;
    uint32_t length = (uint32_t)rt_min(a.lane->can.max_put, REGISTERED / 8);
    memset(source->buffer.data, 0, REGISTERED);
    for (uint32_t immediate = 0; immediate < 8; immediate++)
        put(put_of(immediate, immediate * length, length));
    flush(&a);
    transport->fence(a.lane);
    memset(source->buffer.data, 1, REGISTERED);
    AWAIT(b.failed);
    expect_untouched();
}

/* ---- Gets and claims ---- */

/* False if the lane shares no heap. */
static bool start_getting(void)
{
    start_ends();
    if (!a.lane->can.shares_heap)
        return false;
    EXPECT(source = rt_region_share(REGISTERED));
    fill(source->buffer.data, 0, REGISTERED);
    return true;
}

static rt_rbuf publish(uint64_t number)
{
    rt_rbuf rbuf = {.path = RT_PATH_MAP};
    EXPECT(transport->publish(a.lane, number, source->buffer.data, source, &rbuf));
    return rbuf;
}

static bool advance(uint64_t number, rt_rbuf rbuf, rt_claim from)
{
    return transport->advance(b.lane, number, &rbuf, from, from + 1);
}

static void get_in_halves(rt_rbuf rbuf, uint64_t from, size_t half)
{
    memset(b.payload[0], 0, PAYLOAD);
    EXPECT(advance(7, rbuf, RT_CLAIM_PUBLISHED));
    for (int index = 1; index >= 0; index--) {
        rt_get get = {.rbuf = rbuf, .target = b.payload[0], .offset = index * half, .length = half};
        EXPECT(transport->get(b.lane, &get) == 0);
    }
    EXPECT(matches(b.payload[0], 0, from, 2 * half) && b.payload[0][2 * half] == 0);
    EXPECT(advance(7, rbuf, RT_CLAIM_READING));
    EXPECT(transport->retract(a.lane, 7, &rbuf, false) == RT_OK);
}

static void gets_read_what_is_published(void)
{
    if (!start_getting())
        return;
    rt_rbuf rbuf = {.path = RT_PATH_MAP};
    EXPECT(transport->publish(a.lane, 7, source->buffer.data + 5, source, &rbuf));
    EXPECT(rbuf.path == RT_PATH_MAP);
    get_in_halves(rbuf, 5, 100001);

    fill(a.payload[0], 0, PAYLOAD);
    EXPECT(!transport->publish(a.lane, 7, a.payload[0], NULL, &rbuf));
    if (!b.lane->can.gets)
        return;
    rbuf.path = RT_PATH_READ;
    EXPECT(transport->publish(a.lane, 7, a.payload[0] + 9, NULL, &rbuf));
    EXPECT(rbuf.path == RT_PATH_READ);
    get_in_halves(rbuf, 9, 1000001);
}

static void a_claim_is_delivered_or_withdrawn(void)
{
    if (!start_getting())
        return;
    rt_rbuf rbuf = publish(1);
    EXPECT(!advance(2, rbuf, RT_CLAIM_PUBLISHED) && !advance(1, rbuf, RT_CLAIM_READING));
    EXPECT(!advance(1, (rt_rbuf){.path = RT_PATH_MAP, .rkey = UINT64_MAX}, RT_CLAIM_PUBLISHED));
    EXPECT(transport->retract(a.lane, 1, &rbuf, false) == RT_CANCELLED);
    rt_rbuf next = publish(2);
    EXPECT(!advance(1, rbuf, RT_CLAIM_PUBLISHED) && advance(2, next, RT_CLAIM_PUBLISHED));
    EXPECT(transport->retract(a.lane, 2, &next, false) == RT_PENDING);
    EXPECT(transport->retract(a.lane, 2, &next, true) == RT_CANCELLED);
    EXPECT(!advance(2, next, RT_CLAIM_READING));

    /* A worker fences first, and then asks what became of its sends. */
    rbuf = publish(3);
    EXPECT(advance(3, rbuf, RT_CLAIM_PUBLISHED) && advance(3, rbuf, RT_CLAIM_READING));
    transport->fence(a.lane);
    EXPECT(transport->retract(a.lane, 3, &rbuf, true) == RT_OK);
}

static void claims_run_out_and_come_back(void)
{
    if (!start_getting())
        return;
    rt_rbuf first = publish(0), rbuf = first;
    for (int number = 1; transport->publish(a.lane, number, source->buffer.data, source, &rbuf);)
        EXPECT(rbuf.rkey != first.rkey && ++number < 1000000);
    EXPECT(transport->retract(a.lane, 0, &first, false) == RT_CANCELLED);
    publish(1000000);
}

static void the_peers_heap_can_be_mapped_within_its_bounds(void)
{
    if (!start_getting())
        return;
    rt_buffer mapped = {.capacity = REGISTERED};
    EXPECT(!transport->map(b.lane, (uint64_t)1 << 62, &mapped));
    EXPECT(!transport->map(b.lane, 0, &(rt_buffer){.capacity = (uint64_t)1 << 62}));
    EXPECT(transport->map(b.lane, source->heap_offset, &mapped));
    fill(mapped.data, 1, REGISTERED);
    EXPECT(matches(source->buffer.data, 1, 0, REGISTERED) && munmap(mapped.data, REGISTERED) == 0);
}

/* ---- Arming ---- */

static void arm(end *self)
{
    for (int turn = 0; progress(self), !rt_poller_arm(&self->poller); turn++)
        CHECK(turn < 1000, "an idle source could not be armed");
}

static void an_armed_source_is_woken_by_each_frame(void)
{
    start_ends();
    for (unsigned count = 1; count <= 50; count++) {
        arm(&b);
        send_frames(&a, 1);
        AWAIT(b.received == count);
    }
}

static void an_idle_lane_lets_its_thread_sleep(void)
{
    start_ends();
    send_frames(&a, 30);
    AWAIT(b.received == 30);
    struct epoll_event ready[RT_EPOLL_BATCH];
    for (end *self = &a; self; self = self == &a ? &b : NULL) {
        int count;
        for (int turn = 0; arm(self), (count = rt_poller_wait(&self->poller, ready, 10)); turn++) {
            CHECK(turn < 100, "a descriptor stays ready");
            rt_poller_dispatch(&self->poller, ready, count);
        }
    }
}

static void a_frame_that_comes_just_before_arming_is_not_missed(void)
{
    start_ends();
    progress(&b);
    b.paused = true;
    send_frames(&a, 1);
    linger();
    if (!rt_poller_arm(&b.poller) && b.lane->source->ops->may_have_event)
        EXPECT(b.lane->source->ops->may_have_event(b.lane->source));
    b.paused = false;
    AWAIT(b.received == 1);
}

/* ---- Ending ---- */

static void failure_comes_after_what_had_arrived(void)
{
    bool puts = start_putting();
    b.paused = true;
    send_frames(&a, 2);
    if (puts) {
        put(put_of(0, 0, 1));
        flush(&a);
        AWAIT(a.done[0]);
    }
    linger();
    drop_lane(&a);
    linger();
    b.paused = false;
    AWAIT(b.failed);
    EXPECT(b.received == 2 && !b.landed[0] == !puts);
    CHECK(strcmp(b.lane->failure.text, RT_HUNG_UP) == 0, "%s", b.lane->failure.text);
}

static void a_fenced_lane_is_silent_and_its_peer_sees_it_end(void)
{
    start_ends();
    b.paused = true;
    send_frames(&a, 2);
    linger();
    /* As a forked child might have. */
    int copy = dup(b.lane->socket);
    transport->fence(b.lane);
    transport->fence(b.lane);
    b.paused = false;
    AWAIT(a.failed);
    linger();
    EXPECT(b.received == 0 && !b.failed);
    close(copy);
}

static void a_forked_child_lets_go_without_harm(void)
{
    start_ends();
    int status, descriptors[] = {a.lane->socket, a.poller.epoll, a.poller.eventfd};
    pid_t child = fork();
    if (child == 0) {
        rt_poller_disown(&a.poller);
        for (int index = 0; index < 3; index++)
            EXPECT(close(descriptors[index]) != 0 && errno == EBADF);
        _exit(0);
    }
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    send_frames(&a, 2);
    send_frames(&b, 2);
    AWAIT(a.received == 2 && b.received == 2);
}

/* ---- Connecting ---- */

/* False if that many would leave no step to take. */
static bool take_steps(int count, rt_address addresses[2])
{
    rt_error error;
    open_ends();
    addresses[0] = addresses[1] = (rt_address){0};
    for (int step = 0; step < count; step++)
        CHECK(step_lanes((rt_lane *[]){a.lane, b.lane}, addresses, &error) == RT_OK, "%s",
              error.text);
    return !addresses[0].last;
}

static void a_lane_can_be_closed_at_any_step_and_after_its_poller(void)
{
    rt_address addresses[2];
    for (int steps = 0; take_steps(steps, addresses); steps++) {
        rt_poller_close(&a.poller);
        close_ends();
    }
}

static void an_address_of_the_wrong_length_is_refused(void)
{
    rt_address addresses[2];
    for (int trial = 0; take_steps(trial / 6, addresses); trial++, close_ends()) {
        int side = trial % 2;
        const rt_address *right = &addresses[!side];
        size_t length = (size_t[]){right->length / 2, right->length + 1, 5000}[trial / 2 % 3];
        if (length == right->length)
            continue;
        char *wrong = calloc(1, length + !length);
        memcpy(wrong, right->bytes, rt_min(length, right->length));
        rt_error error = {""};
        rt_address mine;
        rt_status status =
            transport->connect(side ? b.lane : a.lane, (rt_bytes){wrong, length}, &mine, &error);
        CHECK(status == RT_INVALID && error.text[0], "step %d took %zu bytes", trial / 6, length);
        free(wrong);
    }
}

/* ---- Running ---- */

#define CASE(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(frames_keep_their_order),
    CASE(frames_may_be_empty_or_of_the_longest),
    CASE(capabilities_are_consistent),
    CASE(frames_wait_for_a_lane_that_starts_late),
    CASE(a_full_lane_refuses_and_then_has_room),
    CASE(two_full_lanes_both_drain),
    CASE(a_full_lane_can_sleep),
    CASE(a_full_lane_learns_that_its_peer_has_gone),
    CASE(streams_arrive_whole),
    CASE(streams_arrive_whole_in_a_sink),
    CASE(a_source_can_be_given_up_inside_a_chunk),
    CASE(puts_land_and_are_done_once),
    CASE(puts_may_be_of_the_longest),
    CASE(a_put_out_of_bounds_fails_the_lane),
    CASE(a_put_to_deregistered_memory_fails_the_lane),
    CASE(no_put_lands_after_the_receiver_has_fenced),
    CASE(no_put_reads_its_source_after_the_sender_has_fenced),
    CASE(gets_read_what_is_published),
    CASE(a_claim_is_delivered_or_withdrawn),
    CASE(claims_run_out_and_come_back),
    CASE(the_peers_heap_can_be_mapped_within_its_bounds),
    CASE(an_armed_source_is_woken_by_each_frame),
    CASE(an_idle_lane_lets_its_thread_sleep),
    CASE(a_frame_that_comes_just_before_arming_is_not_missed),
    CASE(failure_comes_after_what_had_arrived),
    CASE(a_fenced_lane_is_silent_and_its_peer_sees_it_end),
    CASE(a_forked_child_lets_go_without_harm),
    CASE(a_lane_can_be_closed_at_any_step_and_after_its_poller),
    CASE(an_address_of_the_wrong_length_is_refused),
};

static int count_descriptors(void)
{
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static void run_case(void (*run)(void))
{
    run();
    close_ends();
    rt_region_release(source);
    rt_region_release(target);
    source = target = NULL;
}

static void run_on_mock(void (*run)(void), const char *kind, uint64_t seed)
{
    mock_options options = {
        .seed = seed,
        .can = {.max_frame = seed % 3 ? 9000 : RT_MAX_FRAME,
                .eager_limit = 8192,
                .batches = seed & 2},
        .window = 20000 << seed % 5,
        .put_slots = 1 + seed % 7 * 3,
        .claims = 2 + seed % 9,
        .duplicates = 30,
        .splits_chunks = strcmp(kind, "mock-streams") == 0,
    };
    if ((options.can.puts = strcmp(kind, "mock-puts") == 0)) {
        options.can.max_put = 300 << seed % 11;
        options.can.max_copied_put = 256;
    }
    options.can.shares_heap = strcmp(kind, "mock-gets") == 0;
    options.can.gets = options.can.shares_heap && seed & 4;
    fprintf(stderr, "seed %d\n", (int)seed);
    route = network = mock_open(&options);
    transport = &mock_transport;
    sleeping = seed & 1;
    run_case(run);
    mock_close(network);
}

int main(int count, char **words)
{
    EXPECT(count >= 3);
    size_t index = 0;
    while (strcmp(cases[index].name, words[1]) != 0)
        CHECK(++index < sizeof cases / sizeof *cases, "there is no case %s", words[1]);
    if (!(transport = rt_transport_find(words[2]))) {
        EXPECT(count == 4);
        for (int seed = 0; seed < atoi(words[3]); seed++)
            run_on_mock(cases[index].run, words[2], seed);
        return 0;
    }
    rt_verbs_options verbs;
    if (count == 13) {
        verbs = (rt_verbs_options){words[3],        atoi(words[4]), atoi(words[5]), atoi(words[6]),
                                   atoi(words[7]),  atoi(words[8]), atoi(words[9]), atoi(words[10]),
                                   atoi(words[11]), atoi(words[12])};
        route = &verbs;
    }
    run_case(cases[index].run);
    /* The first run has opened what lasts as long as the process. */
    int descriptors = count_descriptors();
    sleeping = true;
    run_case(cases[index].run);
    EXPECT(count_descriptors() == descriptors);
    return 0;
}
