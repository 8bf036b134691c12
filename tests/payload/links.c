/* Stands in for the worker's outbox, inbox and peers. A link is served only when it has asked. */
#include "world.h"

typedef struct queued_message {
    rt_list queue;
    size_t length;
    size_t sent;
    char bytes[];
} queued_message;

static link_end *end_of_lane(const rt_lane *lane)
{
    return RT_OWNER(lane->owner, link_end, link);
}

/* ---- The lane's table, as the payload layer sees it ---- */

/* Both by whether it is a bond. */
static rt_transport watched[2], originals[2];

static const rt_transport *unwatched(const rt_lane *lane)
{
    return &originals[lane->transport - watched];
}

static bool watched_stream(rt_lane *lane, rt_stream *stream)
{
    /* A put may overtake a delayed message, but a chunk may not. */
    return (lane->inside_chunk || rt_list_empty(&end_of_lane(lane)->outbox)) &&
           unwatched(lane)->stream(lane, stream);
}

static bool watched_copy_chunk(rt_lane *lane, rt_stream *stream)
{
    return !heap_is_exhausted() && mock_transport.copy_chunk(lane, stream);
}

static bool watched_put(rt_lane *lane, const rt_put *put)
{
    if (!unwatched(lane)->put(lane, put))
        return false;
    TRACE("%d: puts %u bytes as %x", end_of_lane(lane)->owner->rank, put->length, put->immediate);
    transfer *send = put->mr ? owner_of(put->data) : NULL;
    if (send && !send->in_place)
        send->at_first_put = send->registrations;
    if (send)
        send->in_place += put->length;
    return true;
}

static void watched_free(rt_lane *lane)
{
    CHECK(end_of_lane(lane)->reading != lane, "a lane is freed during a get");
    world.lanes--;
    unwatched(lane)->free(lane);
}

static void watch(rt_lane *lane, bool bonded)
{
    rt_transport *table = &watched[bonded];
    *table = originals[bonded] = *lane->transport;
    table->stream = watched_stream;
    table->copy_chunk = watched_copy_chunk;
    table->put = watched_put;
    table->free = watched_free;
    lane->transport = table;
}

/* ---- Sending ---- */

static void emit(rt_protocol *protocol, int peer, const rt_message *message,
                 const rt_layout *payload)
{
    link_end *end = &member_of(rt_mover_of(protocol))->ends[peer];
    if (end->failing)
        return;
    TRACE("%d: %s to %d, number %lu, size %lu, buffer %lx, path %d", end->owner->rank,
          rt_message_name(message->type), peer, message->number, message->size,
          message->rbuf.buffer, message->rbuf.path);
    judge_sent(end, message);
    char head[RT_LONGEST_HEAD];
    rt_bytes pieces[RT_WIRE_PIECES];
    int count = rt_wire_encode(message, head, pieces);
    size_t length = 0;
    for (int piece = 0; piece < count; piece++)
        length += pieces[piece].length;
    size_t eager = payload ? payload->size : 0;
    queued_message *queued = malloc(sizeof *queued + length + eager);
    *queued = (queued_message){.length = length + eager};
    rt_gather(queued->bytes, pieces, count);
    if (payload)
        rt_layout_read(payload, 0, queued->bytes + length, eager);
    rt_list_append(&end->outbox, &queued->queue);
    end->dirty = true;
    end->delays_frames |= end->link.lane->can.puts && chance(world.faults.delayed_frames);
}

static void discarded(rt_protocol *protocol, int peer, const rt_key *key)
{
    (void)peer, (void)key;
    EXPECT(protocol->closing);
}

void on_pushable(rt_mover *mover, rt_link *link)
{
    member_of(mover)->ends[link->peer].dirty = true;
}

static bool send_queued(link_end *end)
{
    rt_lane *lane = end->link.lane;
    queued_message *queued = RT_FIRST(&end->outbox, queued_message, queue);
    if (!queued || lane->inside_chunk || end->delays_frames)
        return false;
    size_t left = queued->length - queued->sent;
    rt_bytes piece = {queued->bytes + queued->sent, rt_min(left, lane->can.max_frame)};
    rt_frame_kind kind = piece.length < left ? RT_FRAME_PARTIAL : RT_FRAME_MESSAGE;
    if (!lane->transport->send(lane, kind, &piece, 1, piece.length))
        return false;
    queued->sent += piece.length;
    if (kind == RT_FRAME_MESSAGE) {
        rt_list_remove(&queued->queue);
        free(queued);
    }
    return true;
}

static bool push(link_end *end, uint64_t *pushed)
{
    return (rt_list_empty(&end->outbox) || end->link.lane->inside_chunk || end->delays_frames) &&
           rt_link_push(&end->link, pushed);
}

/* As rt_peer_part. */
static void part(link_end *end)
{
    rt_protocol *protocol = &end->owner->mover.protocol;
    bool finished = rt_member_at(protocol, end->link.peer)->finished;
    if (!(finished || protocol->closing) || rt_protocol_busy(protocol, end->link.peer))
        return;
    if (finished) {
        const rt_transport *table = end->link.lane->transport;
        world.dropped[end->owner->rank][end->link.peer] = true;
        world.dropped[end->link.peer][end->owner->rank] = true;
        end->failing = !table->hang_up || table->hang_up(end->link.lane);
    } else if (!end->said_last) {
        end->said_last = true;
        rt_protocol_finish(protocol, end->link.peer);
    }
}

/* False if it stopped with more to push. */
static bool serve(link_end *end)
{
    uint64_t pushed = 0, most = 1 + below(RT_SEGMENT);
    end->dirty = false;
    while (!end->failing && pushed < most && (send_queued(end) || push(end, &pushed))) {
    }
    part(end);
    end->link.lane->transport->flush(end->link.lane);
    end->dirty |= pushed >= most;
    return pushed < most;
}

void flush(member *self)
{
    bool unfinished[MOST_MEMBERS] = {0};
    for (bool served = true; served;) {
        served = false;
        rt_mover_advance(&self->mover);
        for (int peer = 0; peer < world.size && !served; peer++) {
            link_end *end = &self->ends[peer];
            if ((served = end->dirty && end->link.lane && !unfinished[peer]))
                unfinished[peer] = !serve(end);
        }
    }
    free_promised(self);
    judge_bounds(self);
}

/* ---- Receiving ---- */

static const char *on_frame(link_end *end, const rt_event *event)
{
    rt_mover *mover = &end->owner->mover;
    if (event->frame.kind == RT_FRAME_CHUNK) {
        TRACE("%d: has %u bytes for %x, and %u follow", end->owner->rank, event->frame.length,
              event->frame.tag, event->following);
        return rt_link_on_chunk(mover, &end->link, event);
    }
    EXPECT(end->partial_length + event->frame.length <= sizeof end->partial);
    memcpy(end->partial + end->partial_length, event->data, event->frame.length);
    end->partial_length += event->frame.length;
    if (event->frame.kind == RT_FRAME_PARTIAL)
        return NULL;
    rt_message message;
    const char *wrong =
        rt_protocol_decode(&mover->protocol, end->link.peer,
                           (rt_bytes){end->partial, end->partial_length}, NULL, 0, &message);
    CHECK(!wrong, "%s", wrong);
    end->partial_length = 0;
    TRACE("%d: has %s from %d", end->owner->rank, rt_message_name(message.type), end->link.peer);
    note_heard(end, &message);
    return rt_link_on_message(mover, &end->link, &message);
}

static const char *on_landed(link_end *end, uint32_t immediate)
{
    TRACE("%d: has put %x", end->owner->rank, immediate);
    return rt_link_on_put(&end->owner->mover, &end->link, immediate);
}

bool poll_lane(link_end *end)
{
    rt_lane *lane = end->link.lane;
    bool any = false;
    do {
        rt_event event;
        rt_event_kind kind =
            end->bonded ? poll_bond(end, &event) : rt_source_poll(lane->source, &event);
        if (kind == RT_EVENT_NONE)
            break;
        any = end->dirty = true;
        end->owner->idle_polls = 0;
        const char *wrong = kind == RT_EVENT_FRAME    ? on_frame(end, &event)
                            : kind == RT_EVENT_LANDED ? on_landed(end, event.frame.tag)
                                                      : NULL;
        if (kind == RT_EVENT_PUT_DONE)
            rt_on_put_done(event.context);
        CHECK(!wrong || (strstr(wrong, "memory") && world.starved) ||
                  (strstr(wrong, "no thread") && world.starved),
              "%d says that the honest %d sent %s", end->owner->rank, end->link.peer, wrong);
        if (kind == RT_EVENT_RAIL_DOWN || kind == RT_EVENT_RAIL_UP) {
            TRACE("%d: with %d, %s", end->owner->rank, end->link.peer, event.data);
            end->reports++;
            end->cards_down += kind == RT_EVENT_RAIL_DOWN ? 1 : -1;
        }
        CHECK(kind != RT_EVENT_FAILED || world.starved ||
                  world.dropped[end->owner->rank][end->link.peer],
              "a link is lost without cause: %s", lane->failure.text);
        if (wrong || kind == RT_EVENT_FAILED)
            drop_link(end, RT_PEER_LOST, wrong ?: lane->failure.text);
    } while (end->link.lane && chance(70));
    return any;
}

/* ---- Life ---- */

void links_open(member *self)
{
    self->mover.protocol_ops.emit = emit;
    self->mover.protocol_ops.discarded = discarded;
    for (int peer = 0; peer < world.size; peer++) {
        link_end *end = &self->ends[peer];
        end->owner = self;
        rt_list_init(&end->outbox);
        EXPECT(rt_mover_add_link(&self->mover, &end->link, peer));
    }
}

void connect_members(int first, int second, mock_options options)
{
    const rt_capabilities *can = &options.can;
    TRACE("%d and %d connect: puts %d of %u, worth %lu; heap %d, gets %d; frames of %u", first,
          second, can->puts, can->max_put, can->worth_registering, can->shares_heap, can->gets,
          can->max_frame);
    EXPECT(world.network_count < MOST_NETWORKS);
    member *both[] = {world.members[first], world.members[second]};
    rt_lane *lanes[2];
    options.seed = below(UINT64_MAX);
    world.sheltered++;
    world.networks[world.network_count++] = world.between[first][second] =
        world.between[second][first] = mock_open(&options);
    rt_poller *pollers[] = {&both[0]->poller, &both[1]->poller};
    if (options.cards)
        connect_bonds(world.between[first][second], &options, pollers, lanes);
    else
        mock_connect(world.between[first][second], pollers, lanes);
    world.harmed[rt_min(first, second)][rt_max(first, second)] = 0;
    rt_member before[] = {*rt_member_at(&both[0]->mover.protocol, second),
                          *rt_member_at(&both[1]->mover.protocol, first)};
    for (int side = 0; side < 2; side++) {
        rt_protocol *protocol = &both[side]->mover.protocol;
        int peer = both[!side]->rank;
        link_end *end = &both[side]->ends[peer];
        end->bonded = options.cards;
        end->cards_down = 0;
        watch(lanes[side], end->bonded);
        world.lanes++;
        rt_member_at(protocol, peer)->kept_by_peer = before[!side].credits_taken;
        rt_link_attach(&end->link, lanes[side]);
        EXPECT(lanes[side]->transport->start(lanes[side]) &&
               rt_protocol_link(protocol, peer, can->eager_limit, before[!side].headers_seen));
    }
    world.domain = lanes[0]->can.domain ?: world.domain;
    world.sheltered--;
    flush(both[0]);
    flush(both[1]);
}

void fail_link(link_end *end, const char *reason)
{
    TRACE("%d: fails its link to %d: %s", end->owner->rank, end->link.peer, reason);
    end->failing = end->link.lane != NULL;
}

void on_fail(rt_mover *mover, rt_link *link, const char *reason)
{
    member *self = member_of(mover);
    CHECK(world.starved || world.may_fail[self->rank][link->peer] ||
              world.dropped[self->rank][link->peer],
          "a link fails without cause: %s", reason);
    fail_link(&self->ends[link->peer], reason);
}

void drop_link(link_end *end, rt_status status, const char *reason)
{
    int rank = end->owner->rank, peer = end->link.peer;
    TRACE("%d: drops its link to %d: %s", rank, peer, reason);
    const char *violation = mock_take_violation(world.between[rank][peer]);
    CHECK(!violation, "%s", violation);
    world.dropped[rank][peer] = world.dropped[peer][rank] = true;
    end->owner->idle_polls = 0;
    end->link.lane->transport->fence(end->link.lane);
    if (!world.sockets_are_cut)
        mock_fail_all(world.between[rank][peer], RT_HUNG_UP);
    rt_protocol_lose(&end->owner->mover.protocol, peer, status, reason);
    RT_EACH (node, &end->outbox)
        free(node);
    rt_list_init(&end->outbox);
    end->partial_length = 0;
    end->failing = end->said_last = end->delays_frames = false;
    rt_link_detach(&end->link);
}

void cut(int rank, int peer)
{
    TRACE("the wire between %d and %d is cut", rank, peer);
    if (!end_of(rank, peer)->link.lane)
        return;
    world.dropped[rank][peer] = world.dropped[peer][rank] = true;
    mock_fail_all(world.between[rank][peer], "it was cut");
}
