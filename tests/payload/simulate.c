/* Draws lanes, tensors, faults and a schedule from each seed, and has the oracle judge them. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "memory/copy_threads.h"
#include "world.h"

#define ONE_OF(...)                                                                                \
    (((const unsigned[]){__VA_ARGS__})[below(sizeof((unsigned[]){__VA_ARGS__}) / sizeof(unsigned))])

/* Each seed leaves most things out, so that the rest meet more often. Chances are in percent. */
static struct {
    shape shapes[KEYS];
    unsigned keys;
    unsigned on_gpu, strided, lasting, buffered;
    unsigned cancels, stalls, aborts, cuts, harms, closes;
    unsigned pace; /* the most steps between two actions */
} plan;

static uint64_t draw_size(void)
{
    if (chance(3))
        return below(2);
    uint64_t threshold = chance(4) ? (RT_WINDOW + 1) * RT_SEGMENT
                                   : ONE_OF(RT_SMALL_SIZE, RT_MAX_EAGER, RT_COPY_AT_ONCE, RT_BOUNCE,
                                            RT_WORTH_SHARING, RT_GPU_CHUNK, RT_SEGMENT, RT_SEGMENT,
                                            2 * RT_SEGMENT, 4 * RT_SEGMENT);
    return chance(40) ? threshold - 1 + below(3) : threshold / 2 + below(threshold);
}

static shape draw_shape(void)
{
    shape form = {.mapping = chance(30), .count = !chance(2)};
    if (form.mapping)
        form.count = 1 + (unsigned)below(MOST_PARTS);
    for (unsigned index = 0; index < form.count; index++) {
        uint64_t size = !form.mapping || chance(20) ? draw_size() : below(RT_BOUNCE / 4);
        uint64_t rows = ONE_OF(1, 1, 2, 3, 40, 150);
        form.extents[index][0] = (int64_t)rows;
        form.extents[index][1] = (int64_t)((size + rows - 1) / rows);
    }
    return form;
}

static placement draw_placement(void)
{
    return (placement){
        .kind = !chance(plan.lasting) ? ORDINARY : ONE_OF(REGISTERED, SHARED),
        .strided = chance(plan.strided) ? (unsigned)below(1 << MOST_PARTS) | 1 : 0,
        .scattered = chance(50),
        .abutting = chance(30),
        .on_gpu = chance(plan.on_gpu),
        .unexportable = chance(10),
        .managed = chance(10),
        .busy = chance(40),
    };
}

static mock_options draw_lane(void)
{
    mock_options options = {
        .can.max_frame = ONE_OF(400, 2000, 9000),
        .can.eager_limit = ONE_OF(RT_SMALL_SIZE / 2, RT_SMALL_SIZE, RT_MAX_EAGER),
        .can.batches = chance(30),
        .window = ONE_OF(500, 5000, 50000),
        .put_slots = ONE_OF(1, 4, 32, 300),
        .claims = ONE_OF(1, 8, 8),
        .duplicates = ONE_OF(0, 10, 30),
    };
    rt_capabilities *can = &options.can;
    switch (plan.harms ? 3 : below(5)) {
    case 0:
        options.splits_chunks = true;
        break;
    case 1:
    case 2:
        can->shares_heap = true;
        can->gets = chance(60);
        can->same_process = chance(10);
        break;
    default:
        can->puts = true;
        can->max_put = chance(10) ? 128 : ONE_OF(1000, 5000, 1 << 30, 1 << 30);
        can->max_copied_put = (uint32_t)rt_min(can->max_put, ONE_OF(128, 1000));
        can->worth_registering =
            ONE_OF(RT_SMALL_SIZE, RT_BOUNCE / 4, 2 * RT_BOUNCE, 2 * RT_SEGMENT);
        options.cards = (int)(plan.harms ? ONE_OF(2, 3) : ONE_OF(0, 0, 1, 2));
        options.ends_alone = options.cards && chance(70);
        can->puts = !options.cards || chance(90);
    }
    return options;
}

static void make_plan(void)
{
    plan.keys = 1 + (unsigned)below(KEYS);
    for (int key = 0; key < KEYS; key++)
        plan.shapes[key] = draw_shape();
    plan.on_gpu = ONE_OF(0, 0, 50, 90);
    plan.strided = ONE_OF(0, 20, 70);
    plan.lasting = ONE_OF(0, 30, 80);
    plan.buffered = ONE_OF(0, 0, 50);
    plan.cancels = ONE_OF(0, 10, 30);
    plan.stalls = ONE_OF(0, 80);
    plan.aborts = ONE_OF(0, 0, 0, 5);
    plan.cuts = ONE_OF(0, 0, 8);
    plan.harms = ONE_OF(0, 0, 0, 0, 10, 40);
    world.has_standby = chance(30);
    world.early_timers = ONE_OF(0, 20);
    plan.closes = ONE_OF(0, 0, 0, 5);
    plan.pace = ONE_OF(3, 20, 100, 400);
    for (event kind = 0; kind < EVENTS; kind++)
        world.weights[kind] = ONE_OF(0, 1, 10, 10, 10, 50);
    for (int rank = 0; rank < world.size; rank++) {
        member *self = world.members[rank];
        self->mover.cores.spare = (int)below(2);
        self->mover.cores.suffice = chance(70);
        self->mover.options.gpu_ipc = chance(80);
        self->mover.options.gpudirect = chance(80);
        self->gpu.can_flush = chance(90);
    }
    world.faults = (faults){
        .heap = ONE_OF(0, 0, 0, 0, 2, 10),
        .registration = ONE_OF(0, 0, 10, 50, 100),
        .cuda = ONE_OF(0, 0, 3, 20),
        .mapping = ONE_OF(0, 0, 0, 10),
        .delayed_frames = ONE_OF(0, 30),
    };
}

/* ---- What users do ---- */

static void run_steps(uint64_t most)
{
    wait_patiently();
    for (uint64_t steps = below(most + 1); steps && step(); steps--) {
    }
}

static bool can_act(int rank)
{
    return rank != world.frozen && !world.members[rank]->mover.closed;
}

static void post(bool sending, int from, int to, int key)
{
    shape form = chance(10) ? draw_shape() : plan.shapes[key];
    if (sending && can_act(from)) {
        transfer *send = post_send(from, to, key, &form, draw_placement());
        if (chance(plan.buffered))
            want_buffer(send);
    } else if (!sending && can_act(to)) {
        post_receive(to, chance(8) ? RT_ANY_PEER : from, key,
                     form.count && chance(75) ? &form : NULL, draw_placement());
    }
}

static void cancel_any(void)
{
    transfer *pending[MOST_TRANSFERS];
    uint64_t count = 0;
    EACH_TRANSFER(each)
    {
        if (!each->ended && can_act(each->rank))
            pending[count++] = each;
    }
    if (!count)
        return;
    transfer *chosen = pending[below(count)];
    if (chosen->payload.op.cancel_reason == RT_OK || chance(30))
        cancel(chosen);
    if (!chance(plan.stalls))
        return;
    int peer = chosen->payload.op.peer;
    if (chance(50) && peer != RT_ANY_PEER)
        world.frozen = peer;
    run_steps(5);
    stop_stalled(chosen, ONE_OF(0, 0, 3));
}

static void link_if_apart(int first, int second)
{
    if (!end_of(first, second)->link.lane && !end_of(second, first)->link.lane && can_act(first) &&
        can_act(second) && world.network_count < MOST_NETWORKS)
        connect_members(first, second, draw_lane());
}

static void act(void)
{
    int from = chance(70) ? 0 : (int)below((uint64_t)world.size);
    int to = (from + 1 + (int)below((uint64_t)world.size - 1)) % world.size;
    int either = chance(50) ? from : to;
    int key = (int)below(plan.keys);
    bool sender_first = chance(50);
    if (chance(80))
        link_if_apart(from, to);
    post(sender_first, from, to, key);
    run_steps(plan.pace / 4);
    if (chance(80))
        post(!sender_first, from, to, key);
    for (int round = 0; round < 3; round++) {
        run_steps(plan.pace);
        if (chance(plan.cancels))
            cancel_any();
        if (chance(plan.harms))
            harm_card(either, from + to - either, (int)below(MOCK_CARDS), (harm)below(HARMS));
    }
    if (chance(plan.harms))
        mend_cards();
    if (chance(plan.harms) && bond_of(end_of(from, to)))
        mock_refuse_steps(world.between[from][to], (unsigned)below(4), 1);
    if (chance(plan.harms) && world.frozen < 0) {
        mend_cards();
        settle();
        judge_bonds();
    }
    if (chance(plan.aborts) && can_act(either))
        abort_step(either, key);
    if (chance(plan.cuts))
        cut(from, to);
    if (chance(plan.closes) && can_act(either))
        (chance(60) ? leave : close_member)(either);
    if (chance(world.frozen < 0 ? 5 : 40))
        world.frozen = world.frozen < 0 ? either : -1;
    if (chance(15))
        world.kernels_hang = !world.kernels_hang;
}

/* Receives, until one gets nothing, every tensor that has not been asked for. */
static void drain(int from, int to, int key)
{
    for (const transfer *last = NULL; !last || (last->ended && last->payload.op.arrival) ||
                                      (last->ended && last->payload.op.status == RT_WITHDRAWN);) {
        last = post_receive(to, from, key, NULL, (placement){0});
        settle();
    }
}

static void finish(void)
{
    if (chance(50)) {
        settle();
        judge_independence();
    }
    world.frozen = -1;
    world.kernels_hang = false;
    mend_cards();
    settle();
    judge_rest();
    judge_bonds();
    world.faults.heap = 0;
    int count = world.transfer_count;
    for (int index = 0; index < count; index++) {
        const transfer *each = world.transfers[index];
        const rt_op *op = &each->payload.op;
        if (op->sending && !each->other_end && can_act(op->peer))
            drain(each->rank, op->peer, each->key);
    }
    judge_rest();
    judge_losses();
}

static void run(uint64_t seed)
{
    world_open(2 + (seed % 3 == 0), seed);
    make_plan();
    for (uint64_t actions = 1 + below(12); actions; actions--)
        act();
    if (chance(85))
        finish();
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
    return 0;
}
