/*
 * Random schedules.
 *
 *     simulate COUNT [FIRST]   runs that many seeds, and replays a failing one
 *     simulate --seed SEED     runs one, with a trace
 */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "paths.h"
#include "world.h"

/* Each schedule keeps to a few keys, kinds and troubles, so that its transfers meet. */
static struct {
    int keys[2];
    tensor_kind kinds[3];
    unsigned one_way; /* the rest are chances in percent */
    unsigned any_source;
    unsigned pool;
    unsigned progress;
    unsigned cancels;
    unsigned forced; /* of the cancels */
    unsigned restores;
    unsigned aborts;
    unsigned closes;
    unsigned cuts;
    int frozen;
} plan;

static unsigned sometimes(unsigned percent, unsigned value)
{
    return chance(percent) ? value : 0;
}

static int any_rank(void)
{
    return (int)below((unsigned)world.size);
}

static void make_plan(void)
{
    world.habits.defer = sometimes(40, 40);
    world.habits.stream = sometimes(40, 25);
    world.habits.starve = sometimes(15, 15);
    world.habits.exhaust = sometimes(15, 8);
    world.habits.promise = sometimes(50, 50);
    world.habits.scatter = sometimes(50, 30);
    world.habits.roomy_buffer = sometimes(50, 50);
    plan.keys[0] = chance(30) ? PLAIN_KEY : (int)below(KEY_COUNT);
    plan.keys[1] = chance(40) ? plan.keys[0] : (plan.keys[0] + 1) % KEY_COUNT;
    plan.kinds[0] = LARGE + below(KIND_COUNT - LARGE);
    plan.kinds[1] = chance(60) ? plan.kinds[0] : below(KIND_COUNT);
    plan.kinds[2] = below(KIND_COUNT);
    plan.one_way = sometimes(70, 85);
    plan.any_source = sometimes(50, 30);
    plan.pool = 20 + below(60);
    plan.progress = 40 + below(45);
    plan.cancels = sometimes(80, 10 + below(25));
    plan.forced = sometimes(25, 50);
    plan.restores = sometimes(25, 20);
    plan.aborts = sometimes(25, 5);
    plan.closes = sometimes(25, 5);
    plan.cuts = sometimes(45, 10);
    plan.frozen = -1;
}

static void make_members(void)
{
    uint32_t credits = chance(50) ? below(8 * RT_HEADER_OVERHEAD) : RT_CREDITS;
    for (int rank = 0; rank < world.size; rank++) {
        protocol_of(rank)->credits = credits;
        protocol_of(rank)->most_definitions = chance(50) ? 1 : RT_DEFINITIONS;
        protocol_of(rank)->most_asks = chance(50) ? 1 : RT_ASKS;
        protocol_of(rank)->room_for_spares = sometimes(25, 2);
        /* Tags, the low halves of ids, wrap. */
        protocol_of(rank)->last_id = chance(20) ? UINT32_MAX - 3 : 0;
        for (int peer = 0; peer <= rank; peer++) {
            if (peer != rank && chance(15))
                continue;
            dial(rank, peer, chance(25) ? VERBS : below(LINK_KINDS));
            heap_sheltered = peer == rank;
            attach(rank, peer);
            heap_sheltered = false;
            if (peer != rank && chance(90))
                attach(peer, rank);
        }
    }
}

/* ---- Actions ---- */

static void post_something(void)
{
    int from = any_rank();
    int to = any_rank();
    if (chance(plan.one_way)) {
        from = world.size == 3 && chance(25) ? 2 : 0;
        to = 1;
    }
    int key = plan.keys[below(2)];
    tensor_kind kind = plan.kinds[below(3)];
    if (chance(45)) {
        post_send(from, to, key, kind);
        return;
    }
    if (kind == DEAD || chance(plan.pool))
        kind = chance(15) ? POOL_OF_FLOATS : POOL;
    post_receive(to, chance(plan.any_source) ? RT_ANY_PEER : from, key, kind);
}

static void cancel_something(void)
{
    transfer *chosen = NULL;
    unsigned seen = 0;
    EACH_TRANSFER (each) {
        if (each->loan && below(++seen) == 0)
            chosen = each;
    }
    if (chosen && chance(plan.forced))
        cancel_by_force(chosen);
    else if (chosen)
        cancel(chosen);
}

static void restore_something(void)
{
    transfer *chosen = NULL;
    unsigned seen = 0;
    EACH_TRANSFER (each) {
        if (each->arrival && below(++seen) == 0)
            chosen = each;
    }
    if (chosen)
        restore(chosen);
}

static void abort_something(void)
{
    int key = plan.keys[below(2)];
    if (key_at(key)->has_step)
        abort_step(any_rank(), key);
}

static void trouble_a_link(void)
{
    int rank = any_rank();
    int peer = (rank + 1 + (int)below((unsigned)world.size - 1)) % world.size;
    if (end_of(rank, peer)->state == END_UP)
        cut(rank, peer);
    else
        give_up(rank, peer, chance(70) ? RT_UNREACHABLE : RT_PEER_LOST);
}

static void tend_a_link(void)
{
    int rank = any_rank();
    int peer = any_rank();
    const link_end *end = end_of(rank, peer);
    if (rank == peer)
        return;
    if (end->state == END_DOWN && end_of(peer, rank)->state == END_DOWN) {
        if (chance(25) && end->generation && end->generation < MAX_GENERATIONS - 1 &&
            end->generation == end_of(peer, rank)->generation)
            reincarnate(rank, peer);
        dial(rank, peer, below(LINK_KINDS));
    } else if (rt_member_at(protocol_of(rank), peer)->cancel_pending) {
        count(FENCED_WITH_CANCEL_PENDING);
        cut(rank, peer);
    } else if (chance(20)) {
        rt_protocol_heartbeat(protocol_of(rank), peer);
    }
}

static void act(void)
{
    if (chance(plan.cancels))
        cancel_something();
    else if (chance(plan.restores))
        restore_something();
    else if (chance(plan.aborts))
        abort_something();
    else if (chance(plan.closes))
        close_member(any_rank());
    else if (chance(plan.cuts))
        trouble_a_link();
    else if (chance(plan.cuts ? 40 : 20))
        tend_a_link();
    else
        post_something();
}

/* ---- A peer that lies ---- */

static void garble(char *bytes, size_t length)
{
    /* Type, flags, path, number, size and buffer: the fields that get past the decoder. */
    static const unsigned char fields[] = {0, 0, 1, 2, 24, 32, 40};
    for (unsigned left = below(3); left > 0; left--) {
        if (chance(70))
            bytes[fields[below(sizeof fields)] % length] =
                (char)below(chance(50) ? 5 : RT_MESSAGE_TYPES);
        else
            bytes[below((unsigned)length)] ^= (char)(1 << below(8));
    }
}

/* Garbles and repeats the messages that are under way. No payload moves from here on. */
static void forge(void)
{
    TRACE("-- forging");
    world.forged = true;
    for (int attempt = 0; attempt < 40; attempt++) {
        int from = any_rank();
        int to = any_rank();
        frame *next = next_frame(from, to);
        if (chance(10))
            post_something();
        if (chance(5))
            cancel_something();
        if (!next || end_of(to, from)->state != END_UP)
            continue;
        if (next->kind == FRAME_MESSAGE) {
            garble(next->bytes, next->length);
            const char *protocol_error =
                message_feed(from, to, (rt_bytes){next->bytes, next->length});
            count(protocol_error ? FORGERY_REFUSED : FORGERY_TAKEN);
            if (protocol_error)
                cut(to, from);
        }
        if (chance(70)) {
            rt_list_remove(&next->of_lane);
            free(next);
        }
    }
}

static void run(uint64_t seed)
{
    world_open(2 + (int)(seed % 2), seed);
    make_plan();
    make_members();
    for (unsigned actions = 4 + below(plan.cuts ? 50 : 28); actions > 0; actions--) {
        if (chance(10))
            plan.frozen = chance(50) ? any_rank() : -1;
        act();
        while (chance(plan.progress) && advance(plan.frozen))
            continue;
    }
    if (chance(85))
        drain();
    else if (chance(60))
        forge();
    world_close();
}

/* ---- Running ---- */

static char *replay_command[] = {NULL, "--seed", (char[24]){0}, NULL};

/* Tracing every schedule would be slow, so the one that fails is run again. */
static void replay(int signal_number)
{
    (void)signal_number;
    if (fork() == 0) {
        execv(replay_command[0], replay_command);
        _exit(1);
    }
    wait(NULL);
    _exit(1);
}

int main(int argc, char **argv)
{
    if (argc == 3 && strcmp(argv[1], "--seed") == 0) {
        tracing = true;
        TRACE("seed %s; to run it again: %s --seed %s", argv[2], argv[0], argv[2]);
        run(strtoull(argv[2], NULL, 10));
        return 0;
    }
    if (argc != 2 && argc != 3) {
        fprintf(stderr, "usage: %s COUNT [FIRST] | --seed SEED\n", argv[0]);
        return 2;
    }
    replay_command[0] = argv[0];
    signal(SIGABRT, replay);
    unsigned long long first = argc == 3 ? strtoull(argv[2], NULL, 10) : 0;
    unsigned long long schedules = strtoull(argv[1], NULL, 10);
    for (unsigned long long seed = first; seed < first + schedules; seed++) {
        sprintf(replay_command[2], "%llu", seed);
        run(seed);
    }
    signal(SIGABRT, SIG_DFL);
    return report_paths() ? 0 : 1;
}
