#include "transport/mock.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "support/check.h"
#include "transport/lane.h"

typedef struct mock_lane mock_lane;

/* Something held for a flush, under way, or waiting to be polled. */
typedef struct packet {
    rt_list node;
    mock_lane *from;
    mock_lane *to;
    rt_event_kind kind; /* a put is RT_EVENT_LANDED until it turns back as RT_EVENT_PUT_DONE */
    rt_frame frame;
    uint32_t following;
    rt_put put; /* its `mr` only tells whether it had one */
    uint32_t lkey;
    uint32_t written;
    char bytes[];
} packet;

typedef struct claim {
    mock_lane *sender; /* NULL once retracted */
    uint64_t number;
    rt_claim state;
    uint64_t address;
    rt_layout source;
} claim;

struct mock_lane {
    rt_lane lane;
    rt_source source;
    mock_network *network;
    const mock_route *card;
    rt_list of_network;
    uint64_t id;
    int steps;
    mock_lane *peer;
    bool started, fenced, broken, failed;
    bool refused, has_room;
    rt_list held;
    rt_list arrived;
    packet *polled; /* the last event's */
    size_t unpolled;
    unsigned puts, claims;
    uint32_t owed; /* of the chunk being streamed */
};

struct mock_route {
    mock_network *network;
    int index;
    bool stalled;
    unsigned slowness;
};

struct mock_network {
    mock_route cards[MOCK_CARDS];
    mock_options options;
    uint64_t random;
    uint64_t lanes_made;
    rt_list lanes;
    rt_list under_way;
    claim *claims; /* by rkey, which is never used again */
    size_t claim_count;
    const char *violation;
    unsigned steps_to_skip, steps_to_refuse;
};

static mock_lane *mock_of(rt_lane *lane)
{
    return RT_OWNER(lane, mock_lane, lane);
}

static mock_lane *working(rt_lane *lane)
{
    CHECK(mock_of(lane)->started && !mock_of(lane)->fenced, "a lane is not started, or is fenced");
    return mock_of(lane);
}

/* SplitMix64. */
static uint64_t below(mock_network *network, uint64_t limit)
{
    uint64_t value = network->random += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return (value ^ value >> 31) % limit;
}

/* All of it, half of the time. */
static uint32_t part_of(mock_network *network, uint32_t length)
{
    return below(network, 2) ? length : 1 + (uint32_t)below(network, length);
}

/* ---- Registrations ---- */

typedef struct registration {
    rt_list node;
    const rt_domain *domain;
    uint32_t key;
    rt_buffer span;
    bool writable;
} registration;

int mock_register_error;
static rt_list registrations = {&registrations, &registrations};

static int register_mr(rt_domain *domain, const rt_region *region, rt_mr *mr)
{
    static uint32_t last_key;
    registration *made = mock_register_error ? NULL : malloc(sizeof *made);
    if (!made)
        return mock_register_error ? mock_register_error : ENOMEM;
    *made = (registration){
        .domain = domain, .key = ++last_key, .span = region->buffer, .writable = region->writable};
    rt_list_prepend(&registrations, &made->node);
    *mr = (rt_mr){.handle = made, .lkey = made->key, .rkey = made->key};
    return 0;
}

static void deregister_mr(rt_mr *mr)
{
    rt_list_remove(&((registration *)mr->handle)->node);
    free(mr->handle);
}

rt_domain *mock_domain(int card)
{
    static rt_domain domains[MOCK_CARDS];
    if (!domains[card].register_mr)
        domains[card] = (rt_domain){.register_mr = register_mr, .deregister_mr = deregister_mr};
    return &domains[card];
}

/* NULL if the key allows it. */
static const char *check_access(int card, uint64_t key, uint64_t address, uint32_t length,
                                bool writing)
{
    RT_EACH (node, &registrations) {
        const registration *it = RT_OWNER(node, registration, node);
        uint64_t offset = address - (uintptr_t)it->span.data;
        if (it->key != key || it->domain != mock_domain(card))
            continue;
        if (offset > it->span.capacity || length > it->span.capacity - offset)
            return writing ? "a put's target is out of bounds" : "a put's source is out of bounds";
        return writing && !it->writable ? "a put's target is read-only" : NULL;
    }
    return writing ? "a put's target is not registered" : "a put's source is not registered";
}

/* ---- The network ---- */

static packet *new_packet(mock_lane *from, mock_lane *to, rt_event_kind kind, size_t length)
{
    packet *made = malloc(sizeof *made + length);
    EXPECT(made);
    *made = (packet){.from = from, .to = to, .kind = kind};
    return made;
}

static void drop(packet *it)
{
    rt_list_remove(&it->node);
    free(it);
}

static void drop_all(rt_list *packets)
{
    RT_EACH (node, packets)
        drop(RT_OWNER(node, packet, node));
}

static void arrive(packet *it)
{
    rt_list_append(&it->to->arrived, &it->node);
    rt_source_activate(&it->to->source);
}

/* A put that has left its card no longer needs its source. */
static void detach(packet *it)
{
    packet *copy = new_packet(NULL, it->to, it->kind, it->put.length);
    copy->put = it->put;
    copy->put.data = memcpy(copy->bytes, it->put.data, it->put.length);
    copy->put.mr = NULL;
    copy->written = it->written;
    rt_list_prepend(&it->node, &copy->node);
    drop(it);
}

static void break_end(mock_lane *end, const char *why)
{
    if (!end || end->broken)
        return;
    end->broken = true;
    drop_all(&end->held);
    RT_EACH (node, &end->network->under_way) {
        packet *it = RT_OWNER(node, packet, node);
        if (it->to == end)
            drop(it);
        else if (it->from == end && it->kind == RT_EVENT_LANDED && end->network->options.ends_alone)
            detach(it);
    }
    rt_fail(&end->lane.failure, RT_PEER_LOST, "%s", why);
    rt_list_append(&end->network->under_way, &new_packet(NULL, end, RT_EVENT_FAILED, 0)->node);
}

void mock_fail(rt_lane *lane, const char *why)
{
    break_end(mock_of(lane), why);
    break_end(mock_of(lane)->peer, why);
}

void mock_fail_end(rt_lane *lane, const char *why)
{
    if (mock_of(lane)->network->options.ends_alone)
        break_end(mock_of(lane), why);
    else
        mock_fail(lane, why);
}

void mock_refuse_steps(mock_network *network, unsigned skipped, unsigned count)
{
    network->steps_to_skip = skipped;
    network->steps_to_refuse = count;
}

void mock_fail_all(mock_network *network, const char *why)
{
    RT_EACH (node, &network->lanes)
        break_end(RT_OWNER(node, mock_lane, of_network), why);
}

mock_route *mock_card(mock_network *network, int index)
{
    return &network->cards[index];
}

void mock_stall(mock_route *card, bool stalled)
{
    card->stalled = stalled;
    RT_EACH (node, &card->network->lanes) {
        mock_lane *each = RT_OWNER(node, mock_lane, of_network);
        each->lane.port_down &= each->card != card || stalled;
    }
}

void mock_throttle(mock_route *card, unsigned factor)
{
    card->slowness = factor;
}

unsigned mock_puts_under_way(mock_route *card)
{
    unsigned count = 0;
    RT_EACH (node, &card->network->under_way) {
        const packet *it = RT_OWNER(node, packet, node);
        count += it->kind == RT_EVENT_LANDED && it->to->card == card;
    }
    return count;
}

void mock_report_port_down(rt_lane *lane)
{
    lane->port_down = mock_of(lane)->has_room = true;
    rt_source_activate(lane->source);
}

static void write_part(mock_network *network, packet *it)
{
    const rt_put *put = &it->put;
    const char *violation =
        check_access(it->to->card->index, put->rkey, put->address, put->length, true);
    if (!violation && put->mr)
        violation =
            check_access(it->to->card->index, it->lkey, (uintptr_t)put->data, put->length, false);
    if (violation) {
        mock_fail(&it->to->lane, network->violation = violation);
        return;
    }
    uint32_t length = part_of(network, put->length - it->written);
    memcpy((char *)(uintptr_t)put->address + it->written, put->data + it->written, length);
    it->written += length;
    if (it->written == put->length && below(network, 100) < network->options.duplicates)
        it->written = 0;
}

static void land(packet *it)
{
    packet *landed = new_packet(it->from, it->to, RT_EVENT_LANDED, 0);
    landed->frame.tag = it->put.immediate;
    arrive(landed);
    it->kind = RT_EVENT_PUT_DONE;
    if (!(it->to = it->from))
        drop(it);
}

static packet *first_frame_to(mock_lane *to)
{
    for (rt_list *node = to->network->under_way.next;; node = node->next) {
        packet *it = RT_OWNER(node, packet, node);
        if (it->to == to && it->kind == RT_EVENT_FRAME)
            return it;
    }
}

static bool can_move(const rt_list *node)
{
    const packet *it = RT_OWNER(node, packet, node);
    return !it->to->card->stalled || it->kind == RT_EVENT_FAILED;
}

bool mock_step(mock_network *network)
{
    size_t count = 0;
    RT_EACH (node, &network->under_way)
        count += can_move(node);
    if (!count)
        return false;
    rt_list *chosen = network->under_way.next;
    for (uint64_t skipped = below(network, count); !can_move(chosen) || skipped--;)
        chosen = chosen->next;
    packet *it = RT_OWNER(chosen, packet, node);
    if (it->to->card->slowness && below(network, it->to->card->slowness))
        return true;
    if (it->kind == RT_EVENT_LANDED) {
        if (it->written < it->put.length)
            write_part(network, it);
        else
            land(it);
        return true;
    }
    if (it->kind == RT_EVENT_FRAME)
        it = first_frame_to(it->to);
    rt_list_remove(&it->node);
    arrive(it);
    return true;
}

mock_network *mock_open(const mock_options *options)
{
    mock_network *network = malloc(sizeof *network);
    EXPECT(network && options->duplicates < 100);
    *network = (mock_network){.options = *options, .random = options->seed};
    for (int index = 0; index < MOCK_CARDS; index++)
        network->cards[index] = (mock_route){.network = network, .index = index};
    rt_list_init(&network->lanes);
    rt_list_init(&network->under_way);
    return network;
}

const char *mock_take_violation(mock_network *network)
{
    const char *violation = network->violation;
    network->violation = NULL;
    return violation;
}

void mock_close(mock_network *network)
{
    CHECK(!network->violation, "%s", network->violation);
    EXPECT(rt_list_empty(&network->lanes) && rt_list_empty(&network->under_way));
    free(network->claims);
    free(network);
}

/* ---- Sending ---- */

static bool flush(rt_lane *lane)
{
    mock_lane *self = working(lane);
    RT_EACH (node, &self->held) {
        if (self->peer && !self->peer->broken)
            rt_list_move(&self->network->under_way, node);
        else
            drop(RT_OWNER(node, packet, node));
    }
    return true;
}

static bool refuse(mock_lane *self)
{
    flush(&self->lane);
    self->refused = true;
    rt_source_activate(&self->source);
    return false;
}

static void make_room(mock_lane *self)
{
    self->has_room |= self->refused;
    if (self->has_room)
        rt_source_activate(&self->source);
}

static void transmit(mock_lane *self, packet *it)
{
    self->lane.sent += it->frame.length + it->put.length;
    rt_list_append(&self->held, &it->node);
    if (self->broken)
        drop(it);
    else if (!self->lane.can.batches)
        flush(&self->lane);
}

static bool fits(const mock_lane *self, size_t length)
{
    return !self->unpolled ||
           self->unpolled + RT_FRAME_HEAD + length <= self->network->options.window;
}

static packet *new_frame(mock_lane *self, rt_frame frame)
{
    packet *it = new_packet(self, self->peer, RT_EVENT_FRAME, frame.length);
    it->frame = frame;
    self->unpolled += RT_FRAME_HEAD + frame.length;
    return it;
}

static bool send_frame(rt_lane *lane, rt_frame_kind kind, const rt_bytes *pieces, int count,
                       size_t length)
{
    mock_lane *self = working(lane);
    size_t total = 0;
    for (int index = 0; index < count; index++)
        total += pieces[index].length;
    EXPECT(count > 0 && total == length && length <= lane->can.max_frame);
    if (lane->inside_chunk || !fits(self, length))
        return refuse(self);
    packet *it = new_frame(self, (rt_frame){kind, (uint32_t)length, 0});
    rt_gather(it->bytes, pieces, count);
    transmit(self, it);
    return true;
}

static void stream_part(mock_lane *self, rt_stream *stream, uint32_t length)
{
    packet *it = new_frame(self, (rt_frame){RT_FRAME_CHUNK, length, stream->tag});
    rt_layout_read(stream->source, stream->offset, it->bytes, length);
    stream->offset += length;
    self->lane.staged += length;
    it->following = self->owed -= length;
    self->lane.inside_chunk = self->owed != 0;
    transmit(self, it);
}

static bool stream_chunk(rt_lane *lane, rt_stream *stream)
{
    mock_lane *self = working(lane);
    mock_network *network = self->network;
    EXPECT(stream->offset < stream->end && stream->end <= stream->source->size);
    if (!lane->inside_chunk)
        self->owed = (uint32_t)rt_min(stream->end - stream->offset, lane->can.max_frame);
    do {
        uint32_t length =
            network->options.splits_chunks ? part_of(network, self->owed) : self->owed;
        if (!fits(self, length))
            return refuse(self);
        stream_part(self, stream, length);
    } while (lane->inside_chunk);
    return true;
}

static bool copy_chunk(rt_lane *lane, rt_stream *stream)
{
    EXPECT(lane->inside_chunk);
    stream_part(working(lane), stream, mock_of(lane)->owed);
    return true;
}

static bool start_put(rt_lane *lane, const rt_put *put)
{
    mock_lane *self = working(lane);
    EXPECT(lane->can.puts && put->length && put->length <= lane->can.max_put);
    EXPECT(put->mr ? put->mr->domain == lane->can.domain : put->length <= lane->can.max_copied_put);
    if (self->puts == self->network->options.put_slots)
        return refuse(self);
    packet *it = new_packet(self, self->peer, RT_EVENT_LANDED, put->mr ? 0 : put->length);
    it->put = *put;
    if (put->mr) {
        it->lkey = put->mr->lkey;
    } else {
        it->put.data = memcpy(it->bytes, put->data, put->length);
        lane->staged += put->length;
    }
    self->puts++;
    transmit(self, it);
    return true;
}

/* ---- Events ---- */

static bool has_event(rt_source *source)
{
    mock_lane *self = RT_OWNER(source, mock_lane, source);
    return self->has_room || self->failed || !rt_list_empty(&self->arrived);
}

static rt_event_kind poll_lane(rt_source *source, rt_event *event)
{
    mock_lane *self = working(&RT_OWNER(source, mock_lane, source)->lane);
    *event = (rt_event){.lane = &self->lane};
    free(self->polled);
    self->polled = NULL;
    if (self->has_room) {
        self->has_room = self->refused = false;
        return RT_EVENT_ROOM;
    }
    packet *it = RT_FIRST(&self->arrived, packet, node);
    if (!it)
        return self->failed ? RT_EVENT_FAILED : RT_EVENT_NONE;
    rt_list_remove(&it->node);
    self->polled = it;
    *event = (rt_event){&self->lane, it->frame, it->bytes, it->following, it->put.context};
    self->failed = it->kind == RT_EVENT_FAILED;
    if (it->kind == RT_EVENT_PUT_DONE) {
        self->puts--;
        make_room(self);
    }
    if (it->kind != RT_EVENT_FRAME)
        return it->kind;
    if (self->lane.sink.target.size && below(self->network, 4)) {
        rt_layout_write(&self->lane.sink.target, self->lane.sink.offset, it->bytes,
                        it->frame.length);
        event->data = NULL;
    }
    self->lane.sink = (rt_sink){0};
    if (!self->broken && self->peer) {
        self->peer->unpolled -= RT_FRAME_HEAD + it->frame.length;
        make_room(self->peer);
    }
    return RT_EVENT_FRAME;
}

static bool arm(rt_source *source)
{
    return !has_event(source);
}

static bool peer_is_waking(rt_source *source, double since)
{
    (void)source, (void)since;
    return false;
}

static const rt_source_ops source_ops = {
    .poll = poll_lane,
    .arm = arm,
    .may_have_event = has_event,
    .peer_is_waking = peer_is_waking,
};

/* ---- Claims and gets ---- */

static bool publish(rt_lane *lane, uint64_t number, const rt_layout *source,
                    const rt_region *region, rt_rbuf *rbuf)
{
    mock_lane *self = mock_of(lane);
    mock_network *network = self->network;
    const char *data = source->flat;
    bool in_heap = region && region->kind == RT_REGION_HEAP;
    EXPECT(lane->can.shares_heap);
    if ((!in_heap && rbuf->path != RT_PATH_READ) || self->claims == network->options.claims)
        return false;
    self->claims++;
    rbuf->path = in_heap ? RT_PATH_MAP : RT_PATH_READ;
    rbuf->rkey = network->claim_count++;
    rbuf->address =
        in_heap ? region->heap_offset + (uint64_t)(data - region->buffer.data) : (uintptr_t)data;
    EXPECT(network->claims = realloc(network->claims, network->claim_count * sizeof(claim)));
    network->claims[rbuf->rkey] = (claim){self, number, RT_CLAIM_PUBLISHED, rbuf->address, *source};
    return true;
}

/* NULL unless `sender` has it published. */
static claim *claim_of(mock_lane *sender, const rt_rbuf *rbuf)
{
    bool known = sender && rbuf->rkey < sender->network->claim_count;
    claim *it = known ? &sender->network->claims[rbuf->rkey] : NULL;
    return it && it->sender == sender ? it : NULL;
}

static rt_status retract(rt_lane *lane, uint64_t number, const rt_rbuf *rbuf, bool force)
{
    claim *it = claim_of(mock_of(lane), rbuf);
    EXPECT(it && it->number == number);
    if (it->state == RT_CLAIM_READING && !force)
        return RT_PENDING;
    it->sender->claims--;
    it->sender = NULL;
    return it->state == RT_CLAIM_DELIVERED ? RT_OK : RT_CANCELLED;
}

static bool advance(rt_lane *lane, uint64_t number, const rt_rbuf *rbuf, rt_claim from, rt_claim to)
{
    claim *it = claim_of(mock_of(lane)->peer, rbuf);
    if (!it || it->number != number || it->state != from)
        return false;
    it->state = to;
    return true;
}

/* What has been retracted reads as rubbish, or not at all. */
static int get_published(rt_lane *lane, const rt_get *get)
{
    mock_lane *self = mock_of(lane);
    EXPECT(get->rbuf.path == RT_PATH_MAP ? lane->can.shares_heap : lane->can.gets);
    const claim *it = claim_of(self->peer, &get->rbuf);
    EXPECT(!it || (it->address == get->rbuf.address && it->state == RT_CLAIM_READING));
    char *bytes = malloc(get->length);
    if (it)
        rt_layout_read(&it->source, get->offset, bytes, get->length);
    else
        memset(bytes, 0xdd, get->length);
    rt_layout_write(&get->target, get->offset, bytes, get->length);
    free(bytes);
    return it ? 0 : !self->peer ? ESRCH : below(self->network, 2) ? EFAULT : 0;
}

static bool map_heap(rt_lane *lane, uint64_t offset, rt_buffer *memory)
{
    struct stat status;
    int heap = rt_heap_descriptor();
    EXPECT(lane->can.shares_heap && fstat(heap, &status) == 0);
    if (offset > (uint64_t)status.st_size || memory->capacity > (uint64_t)status.st_size - offset)
        return false;
    memory->data =
        mmap(NULL, memory->capacity, PROT_READ | PROT_WRITE, MAP_SHARED, heap, (off_t)offset);
    return memory->data != MAP_FAILED;
}

/* ---- Life ---- */

static rt_lane *open_lane(rt_poller *poller, const rt_lane_options *options, rt_error *error)
{
    mock_lane *self = rt_lane_new(sizeof *self, &mock_transport, poller, options->socket, error);
    if (!self)
        return NULL;
    self->lane.route = self->card = options->route;
    self->network = self->card->network;
    if (self->network->options.cards)
        self->lane.device =
            (const char *[MOCK_CARDS]){"mock0", "mock1", "mock2"}[self->card->index];
    self->id = ++self->network->lanes_made;
    self->lane.source = &self->source;
    self->source.poller = poller;
    rt_list_append(&self->network->lanes, &self->of_network);
    rt_list_init(&self->held);
    rt_list_init(&self->arrived);
    return &self->lane;
}

/* The first address is a lane's id. */
static rt_status connect_lane(rt_lane *lane, rt_bytes theirs, rt_address *mine, rt_error *error)
{
    mock_lane *self = mock_of(lane);
    if (self->network->steps_to_skip) {
        self->network->steps_to_skip--;
    } else if (self->network->steps_to_refuse) {
        self->network->steps_to_refuse--;
        return rt_fail(error, RT_UNAVAILABLE, "it was refused on purpose");
    }
    *mine = (rt_address){.last = self->steps++ > 0};
    if (!mine->last) {
        rt_store(mine->bytes, mine->length = sizeof self->id, self->id);
        return theirs.length ? rt_malformed_address(error) : RT_OK;
    }
    RT_EACH (node, &self->network->lanes) {
        mock_lane *other = RT_OWNER(node, mock_lane, of_network);
        if (other != self &&
            rt_bytes_equal(theirs, (rt_bytes){(char *)&other->id, sizeof other->id}))
            self->peer = other;
    }
    lane->can = self->network->options.can;
    lane->can.domain = lane->can.puts ? mock_domain(self->card->index) : NULL;
    return self->peer ? RT_OK : rt_malformed_address(error);
}

void mock_connect(const void *route, rt_poller *const pollers[2], rt_lane *lanes[2])
{
    rt_error error;
    rt_address first[2], last;
    for (int side = 0; side < 2; side++) {
        lanes[side] = open_lane(pollers[side], &(rt_lane_options){-1, side, route}, &error);
        EXPECT(lanes[side] &&
               connect_lane(lanes[side], (rt_bytes){0}, &first[side], &error) == RT_OK);
    }
    for (int side = 0; side < 2; side++) {
        rt_bytes theirs = {first[!side].bytes, first[!side].length};
        EXPECT(connect_lane(lanes[side], theirs, &last, &error) == RT_OK);
    }
}

static bool start(rt_lane *lane)
{
    mock_lane *self = mock_of(lane);
    EXPECT(!self->started && self->steps == 2);
    self->started = true;
    rt_source_add(self->source.poller, &self->source, &source_ops);
    return true;
}

static void fence(rt_lane *lane)
{
    mock_lane *self = mock_of(lane);
    mock_fail_end(lane, RT_HUNG_UP);
    RT_EACH (node, &self->network->under_way) {
        if (RT_OWNER(node, packet, node)->to == self)
            drop(RT_OWNER(node, packet, node));
    }
    self->fenced = true;
    rt_source_remove(&self->source);
}

static void free_lane(rt_lane *lane)
{
    mock_lane *self = mock_of(lane);
    CHECK(self->fenced, "a lane was freed before it was fenced");
    rt_list_remove(&self->of_network);
    RT_EACH (node, &self->network->lanes) {
        if (RT_OWNER(node, mock_lane, of_network)->peer == self)
            RT_OWNER(node, mock_lane, of_network)->peer = NULL;
    }
    for (size_t index = 0; index < self->network->claim_count; index++) {
        if (self->network->claims[index].sender == self)
            self->network->claims[index].sender = NULL;
    }
    drop_all(&self->arrived);
    free(self->polled);
    rt_lane_delete(lane);
}

const rt_transport mock_transport = {
    .name = "mock",
    .open = open_lane,
    .connect = connect_lane,
    .start = start,
    .send = send_frame,
    .stream = stream_chunk,
    .flush = flush,
    .fence = fence,
    .free = free_lane,
    .copy_chunk = copy_chunk,
    .put = start_put,
    .publish = publish,
    .retract = retract,
    .advance = advance,
    .get = get_published,
    .map = map_heap,
};
