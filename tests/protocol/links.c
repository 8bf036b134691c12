/* Links come and go, and carry frames in order. Each end learns of a change in its own time. */
#include "paths.h"
#include "world.h"

/* ---- Coming and going ---- */

static void shake_hands(int rank, int peer, link_kind kind)
{
    link_end *end = end_of(rank, peer);
    frames_drop(rank, peer);
    end->state = END_DIALLED;
    end->kind = kind;
    end->severed = false;
    end->seen =
        end_of(peer, rank)->reincarnated ? 0 : rt_member_at(protocol_of(peer), rank)->headers_seen;
    end->kept = rt_member_at(protocol_of(peer), rank)->credits_taken;
}

void dial(int rank, int peer, link_kind kind)
{
    static const char *const names[] = {"verbs", "tcp", "shm"};
    TRACE("%d: dial %d over %s", rank, peer, names[kind]);
    shake_hands(rank, peer, kind);
    shake_hands(peer, rank, kind);
}

void reincarnate(int rank, int peer)
{
    TRACE("%d and %d are new to each other", rank, peer);
    count(REINCARNATED);
    end_of(rank, peer)->reincarnated = end_of(peer, rank)->reincarnated = true;
}

static int coming_generation(const link_end *end)
{
    return end->generation + (end->generation == 0 || end->reincarnated);
}

void attach(int rank, int peer)
{
    TRACE("%d: linked to %d, which has seen %d", rank, peer, (int)end_of(rank, peer)->seen);
    link_end *end = end_of(rank, peer);
    if (end->reincarnated)
        rt_protocol_forget(protocol_of(rank), peer, false);
    end->resumed = end->generation == coming_generation(end);
    end->generation = coming_generation(end);
    end->state = END_UP;
    end->heard_goodbye = end->lost = end->unreachable = end->reincarnated = false;
    if (end->resumed)
        count(RELINKED);
    EACH_TRANSFER (each) {
        if (each->sending && each->loan && each->rank == rank && each->peer == peer) {
            each->generation = end->generation;
            count(SENT_BEFORE_THE_LINK);
        }
    }
    rt_member_at(protocol_of(rank), peer)->kept_by_peer = end->kept;
    if (rt_protocol_link(protocol_of(rank), peer, EAGER_LIMIT, end->seen))
        return;
    CHECK(world.starved, "%d refuses the honest count of %d", rank, peer);
    count(LINKED_AT_ONE_END);
    EACH_TRANSFER (each) {
        if (each->sending && each->loan && each->rank == rank && each->peer == peer &&
            !each->loan->op.promised)
            each->generation = 0;
    }
    cut(rank, peer);
}

static void fence(int rank, int peer)
{
    TRACE("%d: fence and lose %d", rank, peer);
    link_end *end = end_of(rank, peer);
    end->state = END_DOWN;
    end->lost = true;
    jobs_drop(rank, peer);
    rt_protocol_lose(protocol_of(rank), peer, RT_PEER_LOST, "it was cut off");
}

void cut(int rank, int peer)
{
    int generation = end_of(rank, peer)->generation;
    end_of(rank, peer)->severed = end_of(peer, rank)->severed = true;
    end_of(rank, peer)->broken[generation] = end_of(peer, rank)->broken[generation] = true;
    fence(rank, peer);
}

void give_up(int rank, int peer, rt_status status)
{
    TRACE("%d: give up on %d as %s", rank, peer, status_name(status));
    end_of(rank, peer)->lost |= status == RT_PEER_LOST;
    end_of(rank, peer)->unreachable |= status == RT_UNREACHABLE;
    rt_protocol_lose(protocol_of(rank), peer, status, "it never answered");
}

static void finish(int rank, int peer)
{
    count(FINISHED);
    rt_protocol_finish(protocol_of(rank), peer);
    fence(rank, peer);
}

/* ---- Frames ---- */

frame *frame_append(int from, int to, frame_kind kind, size_t length)
{
    frame *made = malloc(sizeof *made + length);
    *made = (frame){.kind = kind, .length = length};
    rt_list_append(&end_of(from, to)->outgoing, &made->of_lane);
    return made;
}

frame *next_frame(int from, int to)
{
    return RT_FIRST(&end_of(from, to)->outgoing, frame, of_lane);
}

void frames_drop(int from, int to)
{
    RT_EACH (node, &end_of(from, to)->outgoing)
        free(RT_OWNER(node, frame, of_lane));
    rt_list_init(&end_of(from, to)->outgoing);
}

size_t message_pack(const rt_message *message, char *bytes)
{
    char head[RT_LONGEST_HEAD];
    rt_bytes pieces[RT_WIRE_PIECES];
    char *cursor = bytes;
    for (int piece = 0, count = rt_wire_encode(message, head, pieces); piece < count; piece++)
        rt_bytes_put(&cursor, pieces[piece]);
    return (size_t)(cursor - bytes);
}

const char *message_feed(int from, int to, rt_bytes bytes)
{
    rt_message message;
    const char *protocol_error =
        rt_protocol_decode(protocol_of(to), from, bytes, NULL, 0, &message);
    if (protocol_error)
        return protocol_error;
    trace_message("take", from, to, &message);
    member *self = &world.members[to];
    bool knew[KEY_COUNT];
    memcpy(knew, self->aborted, sizeof knew);
    if (message.type == RT_ABORT)
        learn_abort(self->aborted, &message.key);
    end_of(to, from)->heard_goodbye |= message.type == RT_GOODBYE;
    count_message(from, to, &message);
    if ((protocol_error = rt_protocol_handle(protocol_of(to), from, &message)))
        memcpy(self->aborted, knew, sizeof knew);
    return protocol_error;
}

static void take_message(int from, int to, const frame *taken)
{
    const char *protocol_error = message_feed(from, to, (rt_bytes){taken->bytes, taken->length});
    if (protocol_error == rt_out_of_memory && world.starved) {
        count(LINK_DROPPED_FOR_MEMORY);
        cut(to, from);
        return;
    }
    CHECK(!protocol_error, "%d accuses the honest %d of %s", to, from, protocol_error);
    if (taken->send)
        taken->send->arrived = true;
}

static void take_payload(int from, int to, const frame *taken)
{
    TRACE("take %d->%d payload of #%d", from, to, taken->send->id);
    rt_rdesc *rdesc = rt_protocol_rdesc(protocol_of(to), from, taken->tag);
    CHECK(rdesc && rdesc->state == RT_RDESC_MOVING, "nothing expects the payload of #%d",
          taken->send->id);
    rt_layout target;
    if (taken->kind == FRAME_PIECE && rt_rdesc_target(rdesc, &target)) {
        rdesc->started = true;
        rt_layout_write(&target, rdesc->landed, taken->bytes, taken->length);
    }
    rdesc->landed += taken->length;
    if (taken->kind == FRAME_PIECE && rdesc->landed < rdesc->size)
        return;
    taken->send->arrived = true;
    count_rdesc(rdesc);
    rt_protocol_landed(protocol_of(to), rdesc);
}

void deliver(int from, int to)
{
    frame *taken = next_frame(from, to);
    EXPECT(taken);
    rt_list_remove(&taken->of_lane);
    if (taken->kind == FRAME_MESSAGE)
        take_message(from, to, taken);
    else
        take_payload(from, to, taken);
    free(taken);
}

/* ---- What happens by itself ---- */

typedef struct event {
    void (*happen)(int, int);
    int first;
    int second;
} event;

static void advance_job(int index, int unused)
{
    (void)unused;
    job_advance(&world.jobs[index]);
}

static unsigned list_link_events(int rank, int peer, event *events)
{
    const link_end *end = end_of(rank, peer);
    unsigned found = 0;
    if (end->state == END_DIALLED)
        events[found++] = (event){attach, rank, peer};
    if (end->state != END_UP)
        return found;
    bool incoming = next_frame(peer, rank) != NULL;
    if (incoming)
        events[found++] = (event){deliver, peer, rank};
    /* A cut may lose the frames that are under way. An orderly close does not. */
    if (end_of(peer, rank)->state == END_DOWN && (!incoming || end->severed))
        events[found++] = (event){fence, rank, peer};
    if (world.members[rank].closing && !rt_protocol_busy(protocol_of(rank), peer))
        events[found++] = (event){finish, rank, peer};
    return found;
}

bool advance(int frozen)
{
    static event events[MAX_JOBS + 3 * MAX_MEMBERS * MAX_MEMBERS];
    unsigned found = 0;
    for (int rank = 0; rank < world.size; rank++) {
        for (int peer = 0; peer < world.size && rank != frozen; peer++)
            found += list_link_events(rank, peer, events + found);
    }
    for (int index = 0; index < world.job_count; index++) {
        const job *work = &world.jobs[index];
        /* A frozen member's card goes on. */
        if (job_ready(work) && (work->rank != frozen || work->rbuf.path == RT_PATH_WRITE))
            events[found++] = (event){advance_job, index, 0};
    }
    if (found == 0)
        return false;
    const event *chosen = &events[below(found)];
    chosen->happen(chosen->first, chosen->second);
    return true;
}

void run_until_idle(void)
{
    for (int events = 0; advance(-1); events++)
        CHECK(events < 10000, "the members never fall silent");
}
