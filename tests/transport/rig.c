#include "transport/rig.h"

#include <poll.h>

#include "base/clock.h"
#include "support/loopback.h"

static const double patience = 60;
static const double lingering = 0.05;

end a, b;
mock_network *network;
const rt_transport *transport;
const void *route;
bool sleeping;
rt_region *source, *target;
static double last_event;

static size_t short_frame(unsigned number)
{
    return number % 200;
}

void fill(char *data, uint64_t stream, uint64_t length)
{
    for (uint64_t offset = 0; offset < length; offset++)
        data[offset] = pattern(stream, offset);
}

bool matches(const char *data, uint64_t stream, uint64_t from, uint64_t length)
{
    for (uint64_t offset = 0; offset < length; offset++) {
        if (data[offset] != pattern(stream, from + offset))
            return false;
    }
    return true;
}

rt_ofi_device ofi_route(char **words)
{
    rt_ofi_device device = {0};
    snprintf(device.provider, sizeof device.provider, "%s", words[0]);
    snprintf(device.name, sizeof device.name, "%s", words[1]);
    snprintf(device.host, sizeof device.host, "%s", words[2]);
    return device;
}

void open_ends(void)
{
    int sockets[2];
    connect_on_loopback(sockets);
    for (int side = 0; side < 2; side++) {
        end *self = side ? &b : &a;
        *self = (end){.frame_length = short_frame};
        EXPECT(rt_poller_open(&self->poller));
        self->lane =
            open_lane(transport, &self->poller, (rt_lane_options){sockets[side], !side, route});
        EXPECT((self->payload[0] = calloc(1, PAYLOAD)) && (self->payload[1] = calloc(1, PAYLOAD)));
    }
    last_event = rt_now();
}

void start_ends(void)
{
    open_ends();
    connect_lanes((rt_lane *[]){a.lane, b.lane});
    EXPECT(transport->start(a.lane) && transport->start(b.lane));
}

void drop_lane(end *self)
{
    if (self->lane)
        close_lane(self->lane);
    self->lane = NULL;
}

void close_ends(void)
{
    for (end *self = &a; self; self = self == &a ? &b : NULL) {
        drop_lane(self);
        EXPECT(rt_list_empty(&self->poller.lanes) && rt_list_empty(&self->poller.interfaces));
        EXPECT(self->poller.source_count == 0 && self->poller.active_count == 0);
        rt_poller_close(&self->poller);
        free(self->payload[0]);
        free(self->payload[1]);
    }
}

/* ---- Events ---- */

static rt_frame_kind kind_of(unsigned number)
{
    return number % 3 == 1 ? RT_FRAME_PARTIAL : RT_FRAME_MESSAGE;
}

static void on_chunk(end *self, const rt_event *event)
{
    uint32_t tag = event->frame.tag;
    EXPECT(tag < 2 && self->streamed[tag] + event->frame.length + event->following <= PAYLOAD);
    EXPECT(event->data || self->uses_sink);
    if (event->data)
        memcpy(self->payload[tag] + self->streamed[tag], event->data, event->frame.length);
    self->streamed[tag] += event->frame.length;
    if (event->following && self->uses_sink)
        self->lane->sink =
            (rt_sink){rt_layout_flat(self->payload[tag], PAYLOAD), self->streamed[tag]};
}

static void on_frame(end *self, const rt_event *event)
{
    unsigned number = self->received++;
    EXPECT(event->frame.kind == kind_of(number) && event->frame.tag == 0 && !event->following);
    EXPECT(event->frame.length == self->frame_length(number));
    for (uint32_t offset = 0; offset < event->frame.length; offset++)
        CHECK(event->data[offset] == pattern(number, offset), "frame %u differs", number);
}

static void handle(end *self, rt_event_kind kind, const rt_event *event)
{
    EXPECT(event->lane == self->lane && !self->failed);
    if (kind == RT_EVENT_FRAME && event->frame.kind == RT_FRAME_CHUNK) {
        on_chunk(self, event);
    } else if (kind == RT_EVENT_FRAME && event->frame.kind != RT_FRAME_PADDING) {
        on_frame(self, event);
    } else if (kind == RT_EVENT_LANDED) {
        EXPECT(event->frame.tag < TAGS);
        self->landed[event->frame.tag]++;
        if (self->on_landed)
            self->on_landed(event->frame.tag);
    } else if (kind == RT_EVENT_PUT_DONE) {
        EXPECT(++*(unsigned *)event->context == 1);
    } else if (kind == RT_EVENT_ROOM) {
        self->rooms++;
        flush(self);
    } else if (kind == RT_EVENT_FAILED) {
        EXPECT(self->lane->failure.text[0]);
        self->failed = true;
        transport->fence(self->lane);
    }
}

bool progress(end *self)
{
    bool busy = false;
    rt_poller_look(&self->poller, rt_now());
    RT_EACH (node, &self->poller.active) {
        rt_source *active = RT_OWNER(node, rt_source, active);
        rt_event event;
        rt_event_kind kind;
        for (int count = 0; (kind = active->ops->poll(active, &event)) != RT_EVENT_NONE; count++) {
            CHECK(kind != RT_EVENT_ROOM || busy || count < 1000, "RT_EVENT_ROOM has no end");
            busy |= kind != RT_EVENT_ROOM;
            handle(self, kind, &event);
            if (self->failed)
                return true;
        }
        rt_source_end_turn(active, !busy);
    }
    return busy;
}

static void sleep_if_armed(const char *what, int milliseconds)
{
    end *const ends[] = {&a, &b};
    struct pollfd descriptors[2];
    for (int side = 0; side < 2; side++) {
        if (!ends[side]->paused && !rt_poller_arm(&ends[side]->poller))
            return;
        descriptors[side] =
            (struct pollfd){ends[side]->paused ? -1 : ends[side]->poller.epoll, POLLIN, 0};
    }
    bool woken = network ? mock_step(network) : poll(descriptors, 2, milliseconds) > 0;
    CHECK(woken || !what, "both ends slept, and %s never came", what);
    for (int side = 0; side < 2; side++) {
        struct epoll_event ready[RT_EPOLL_BATCH];
        rt_poller *poller = &ends[side]->poller;
        if (!ends[side]->paused)
            rt_poller_dispatch(poller, ready, rt_poller_wait(poller, ready, 0));
    }
}

/* It sleeps only after a round in which nothing came that a caller could be waiting for. */
static void run_round(const char *what, int milliseconds)
{
    unsigned rooms = a.rooms + b.rooms;
    if (network && !sleeping)
        mock_step(network);
    bool busy = !a.paused && progress(&a);
    busy |= !b.paused && progress(&b);
    if (busy)
        last_event = rt_now();
    else if (sleeping && rooms == a.rooms + b.rooms)
        sleep_if_armed(what, milliseconds);
}

void await_event(const char *what)
{
    run_round(what, (int)patience * 1000);
    CHECK(rt_now() - last_event < patience, "%s never came", what);
}

void linger(void)
{
    while (network && mock_step(network))
        run_round(NULL, 0);
    double until = rt_now() + (network ? 0 : lingering);
    do
        run_round(NULL, 1);
    while (rt_now() < until);
}

/* ---- Sending ---- */

void flush(end *self)
{
    self->holds_back = !transport->flush(self->lane);
}

void await_room(end *self)
{
    unsigned rooms = self->rooms;
    CHECK(!rt_list_empty(&self->lane->source->active), "a refusal left the source inactive");
    flush(self);
    AWAIT(self->rooms != rooms || self->failed);
}

bool try_frame(end *self)
{
    static char bytes[RT_MAX_FRAME];
    size_t length = self->frame_length(self->sent), cut = length / 5;
    for (size_t offset = 0; offset < length; offset++)
        bytes[offset] = pattern(self->sent, offset);
    rt_bytes pieces[] = {{bytes, cut}, {NULL, 0}, {bytes + cut, length - cut}};
    bool taken = transport->send(self->lane, kind_of(self->sent), pieces, 3, length);
    memset(bytes, 0, length);
    self->sent += taken;
    return taken;
}

void send_frames(end *self, unsigned count)
{
    for (unsigned last = self->sent + count; self->sent < last;) {
        EXPECT(!self->failed);
        if (!try_frame(self))
            await_room(self);
    }
    flush(self);
}
