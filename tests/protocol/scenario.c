/* Plays the named scenario on each kind of link that it suits. */
#include "scenario.h"

rt_message upcoming(int rank)
{
    const frame *next = next_frame(!rank, rank);
    rt_message message;
    EXPECT(next && next->kind == FRAME_MESSAGE);
    EXPECT(!rt_protocol_decode(protocol_of(rank), !rank, (rt_bytes){next->bytes, next->length},
                               NULL, 0, &message));
    return message;
}

void take(int rank, rt_message_type type)
{
    CHECK(upcoming(rank).type == type, "expected %s, not %s", rt_message_name(type),
          rt_message_name(upcoming(rank).type));
    deliver(!rank, rank);
}

void move_a_piece(void)
{
    EXPECT(world.job_count == 1);
    job_advance(world.jobs);
    if (link_is(TCP))
        deliver(SENDER, RECEIVER);
}

void expect_delivery(const transfer *receive, const transfer *send)
{
    CHECK(receive->status == RT_OK && receive->mark == send->id, "#%d is %s, and should hold #%d",
          receive->id, status_name(receive->status), send->id);
}

static void play(const scenario *chosen, link_kind kind)
{
    world_open(2, 0);
    dial(SENDER, RECEIVER, kind);
    attach(SENDER, RECEIVER);
    attach(RECEIVER, SENDER);
    chosen->play();
    if (!world.forged)
        drain();
    world_close();
}

static const scenario *find(const char *name)
{
    const scenario *lists[] = {races,  relinking,   restoring,      backlog,
                               bounds, definitions, protocol_errors};
    for (size_t index = 0; index < sizeof lists / sizeof *lists; index++) {
        for (const scenario *each = lists[index]; each->name; each++) {
            if (strcmp(each->name, name) == 0)
                return each;
        }
    }
    return NULL;
}

int main(int argc, char **argv)
{
    const scenario *chosen = argc == 2 ? find(argv[1]) : NULL;
    if (!chosen) {
        fprintf(stderr, "usage: %s SCENARIO\n", argv[0]);
        return 2;
    }
    tracing = true;
    for (link_kind kind = 0; kind < LINK_KINDS; kind++) {
        if (chosen->links & 1u << kind)
            play(chosen, kind);
    }
    return 0;
}
