/*
 * Frames go on one lane, the control lane. Each has a number, and is kept until the peer has
 * acknowledged it. A new control lane starts from the oldest of those, and the peer drops repeats.
 */
#include <stdlib.h>

#include "transport/bond/state.h"

enum {
    WINDOW = RT_SCALED(1 << 20),
    /* The bond's own frames ignore the window. A peer that reads leaves far fewer than this. */
    MOST_KEPT = 16 << 20,
    OVERHEAD = 64, /* of a frame, besides its length */
};

typedef struct kept_frame {
    rt_list node;
    uint32_t number;
    rt_frame frame;
    char body[];
} kept_frame;

/* ---- Sending ---- */

static bool transmit(rt_bonded *on, rt_frame frame, uint32_t number, const char *body)
{
    char head[RT_BOND_HEAD];
    rt_store(head, RT_FRAME_HEAD, rt_frame_pack(frame.kind, frame.length, frame.tag));
    rt_store(head + RT_FRAME_HEAD, 4, number);
    rt_store(head + RT_FRAME_HEAD + 4, 4, on->bond->received);
    rt_bytes pieces[] = {{head, sizeof head}, {body, frame.length}};
    if (on->state != RT_BONDED_UP || !on->lane->transport->send(on->lane, RT_FRAME_MESSAGE, pieces,
                                                                2, sizeof head + frame.length))
        return false;
    on->bond->unacknowledged = 0;
    on->owes_ack = false;
    return true;
}

static void send_unsent(rt_bond *bond)
{
    for (kept_frame *next; (next = RT_FIRST(&bond->unsent, kept_frame, node)) &&
                           transmit(bond->control, next->frame, next->number, next->body);)
        rt_list_move(&bond->sent, &next->node);
}

void rt_bond_send_frames(rt_bond *bond)
{
    RT_EACH_BONDED (each, bond) {
        if (each->owes_ping)
            each->owes_ping = !transmit(each, (rt_frame){(rt_frame_kind)RT_BOND_PING, 0, 0}, 0, "");
        else if (each->owes_ack)
            transmit(each, (rt_frame){(rt_frame_kind)RT_BOND_ACK, 0, 0}, 0, "");
    }
    send_unsent(bond);
}

/* Queues a frame, and returns where its body goes. NULL if the bond has failed for it. */
static char *keep_frame(rt_bond *bond, int kind, size_t length, uint32_t tag)
{
    /* The peer must hear of its puts before a frame that gives their tag to another buffer. */
    rt_bond_report_landed(bond);
    kept_frame *kept = bond->kept < MOST_KEPT ? malloc(sizeof *kept + length) : NULL;
    if (!kept) {
        rt_bond_fail(bond, bond->kept < MOST_KEPT ? "there was no memory for a message to it"
                                                  : "it acknowledges nothing that it is sent");
        return NULL;
    }
    kept->number = ++bond->numbered;
    kept->frame = (rt_frame){(rt_frame_kind)kind, (uint32_t)length, tag};
    bond->kept += OVERHEAD + length;
    rt_list_append(&bond->unsent, &kept->node);
    rt_bond_watch(bond);
    return kept->body;
}

void rt_bond_tell(rt_bond *bond, int kind, const rt_bonded *about, rt_bytes body)
{
    char *copy = keep_frame(bond, kind, body.length, (uint32_t)(about - bond->lanes));
    if (copy)
        rt_bytes_put(&copy, body);
}

static char *admit(rt_bond *bond, rt_frame_kind kind, size_t length, uint32_t tag)
{
    bool has_room = rt_list_empty(&bond->unsent) && bond->kept < WINDOW && !bond->ending;
    return has_room ? keep_frame(bond, (int)kind, length, tag) : NULL;
}

bool rt_bond_send(rt_lane *lane, rt_frame_kind kind, const rt_bytes *pieces, int count,
                  size_t length)
{
    rt_bond *bond = rt_bond_of(lane);
    rt_lane *first = bond->lanes[0].lane;
    if (!rt_bond_fails_over(bond))
        return (!bond->ending && first->transport->send(first, kind, pieces, count, length)) ||
               rt_bond_refuse(bond);
    char *body = admit(bond, kind, length, 0);
    if (!body)
        return rt_bond_refuse(bond);
    rt_gather(body, pieces, count);
    send_unsent(bond);
    return true;
}

bool rt_bond_stream(rt_lane *lane, rt_stream *stream)
{
    rt_bond *bond = rt_bond_of(lane);
    rt_lane *first = bond->lanes[0].lane;
    if (!rt_bond_fails_over(bond))
        return (!bond->ending && first->transport->stream(first, stream)) || rt_bond_refuse(bond);
    size_t length = rt_min(stream->end - stream->offset, lane->can.max_frame);
    char *body = admit(bond, RT_FRAME_CHUNK, length, stream->tag);
    if (!body)
        return rt_bond_refuse(bond);
    rt_layout_read(stream->source, stream->offset, body, length);
    stream->offset += length;
    bond->copied += length;
    send_unsent(bond);
    return true;
}

void rt_bond_move_control(rt_bond *bond, rt_bonded *to)
{
    bond->control = to;
    while (!rt_list_empty(&bond->sent)) {
        rt_list *last = bond->sent.previous;
        rt_list_remove(last);
        rt_list_prepend(&bond->unsent, last);
    }
    rt_bond_make_room(bond);
}

/* ---- Receiving ---- */

static bool is_after(uint32_t number, uint32_t other)
{
    return (int32_t)(number - other) > 0;
}

static void release(rt_bond *bond, rt_list *frames, uint32_t acknowledged)
{
    for (kept_frame *oldest; (oldest = RT_FIRST(frames, kept_frame, node)) &&
                             !is_after(oldest->number, acknowledged);) {
        bond->kept -= OVERHEAD + oldest->frame.length;
        rt_list_remove(&oldest->node);
        free(oldest);
        rt_bond_make_room(bond);
    }
}

/* False if it is malformed, or was not due. */
static bool on_own_frame(rt_bond *bond, const rt_event *event)
{
    rt_bytes body = {event->data, event->frame.length};
    if (event->frame.tag >= (uint32_t)bond->count)
        return false;
    switch ((int)event->frame.kind) {
    case RT_BOND_LANDED:
        return rt_bond_on_landed(bond, body);
    case RT_BOND_DOWN:
        return rt_bonded_on_down(&bond->lanes[event->frame.tag]);
    case RT_BOND_STEP:
        return rt_bonded_on_step(&bond->lanes[event->frame.tag], body);
    case RT_BOND_END:
        rt_bond_fail(bond, RT_HUNG_UP);
        return true;
    default:
        return false;
    }
}

bool rt_bond_on_frame(rt_bonded *from, rt_event *event)
{
    static const char malformed[] = "it sent a bond's frame that is malformed, or was not due";
    rt_bond *bond = from->bond;
    if (event->frame.kind == RT_FRAME_PADDING)
        return false;
    if (event->frame.kind != RT_FRAME_MESSAGE || event->frame.length < RT_BOND_HEAD)
        return rt_bond_fail(bond, malformed);
    uint32_t length = event->frame.length - RT_BOND_HEAD;
    uint32_t number = (uint32_t)rt_load(event->data + RT_FRAME_HEAD, 4);
    uint32_t acknowledged = (uint32_t)rt_load(event->data + RT_FRAME_HEAD + 4, 4);
    event->frame = rt_frame_unpack(rt_load(event->data, RT_FRAME_HEAD));
    event->data += RT_BOND_HEAD;
    int kind = (int)event->frame.kind;
    bool numbered = kind != RT_BOND_ACK && kind != RT_BOND_PING;
    if (event->frame.length != length || is_after(acknowledged, bond->numbered) ||
        (numbered && is_after(number, bond->received + 1)))
        return rt_bond_fail(bond, malformed);

    bond->peer_spoke = true;
    release(bond, &bond->sent, acknowledged);
    release(bond, &bond->unsent, acknowledged);
    bool is_next = numbered && number == bond->received + 1;
    bond->received += is_next;
    bond->unacknowledged += is_next ? OVERHEAD + length : 0;
    if (kind == RT_BOND_PING || bond->unacknowledged >= WINDOW / 4) {
        from->owes_ack = true;
        rt_bond_flush(&bond->lane);
    }
    if (!is_next || bond->failed)
        return false;
    if (kind >= RT_BOND_LANDED && !on_own_frame(bond, event))
        rt_bond_fail(bond, malformed);
    return kind < RT_BOND_LANDED;
}
