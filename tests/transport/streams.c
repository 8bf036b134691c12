/* Cases of the suite: payloads that go in frames. */
#include <sys/socket.h>

#include "transport/cases.h"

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
    rt_piece piece = {
        a.payload[1], 0, ELEMENTS, 1, .axis_count = 1, .axes = &(rt_axis){ELEMENTS, 2}};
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

void streams_arrive_whole(void)
{
    stream_two(false);
}

void streams_arrive_whole_in_a_sink(void)
{
    stream_two(true);
}

void a_source_can_be_given_up_inside_a_chunk(void)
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
