/* Opens and closes the members, and chooses what happens next. */
#include "world.h"

enum {
    MOST_STEPS = 5000000
};

struct world world;
bool tracing;

/* SplitMix64. */
uint64_t below(uint64_t limit)
{
    uint64_t value = world.random += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return (value ^ value >> 31) % limit;
}

bool chance(unsigned percent)
{
    return percent && below(100) < percent;
}

static void on_changed(rt_mover *mover)
{
    member_of(mover)->changed = true;
}

static void on_warn(rt_mover *mover, int peer, const char *text)
{
    TRACE("%d: warns about %d: %s", member_of(mover)->rank, peer, text);
    CHECK(world.faults.registration || world.faults.cuda || world.starved, "a warning: %s", text);
}

static member *open_member(int rank)
{
    static const rt_mover_ops ops = {
        .ended = on_ended,
        .changed = on_changed,
        .pushable = on_pushable,
        .fail = on_fail,
        .warn = on_warn,
        .serve_gpu = on_serve_gpu,
    };
    member *self = calloc(1, sizeof *self);
    self->rank = rank;
    self->mover.ops = &ops;
    self->mover.options =
        (rt_options){.size = world.size, .rank = rank, .gpu_ipc = true, .gpudirect = true};
    self->gpu.needs_flush = self->gpu.can_flush = true;
    rt_list_init(&self->copies);
    EXPECT(rt_poller_open(&self->poller) && rt_mover_init(&self->mover));
    links_open(self);
    return self;
}

void world_open(int size, uint64_t seed)
{
    world = (struct world){.random = seed, .size = size, .frozen = -1, .now = 1};
    /* Joint domains are never freed. */
    for (int count = 2; count <= MOCK_CARDS; count++)
        rt_domain_join((rt_domain *[]){mock_domain(0), mock_domain(1), mock_domain(2)}, count);
    world.heap_at_start = heap_in_use();
    for (event kind = 0; kind < EVENTS; kind++)
        world.weights[kind] = 1;
    for (int rank = 0; rank < size; rank++)
        world.members[rank] = open_member(rank);
}

static bool happen_on_link(event kind, link_end *end)
{
    if (!end->link.lane)
        return false;
    switch (kind) {
    case NETWORK_MOVES:
        return mock_step(world.between[end->owner->rank][end->link.peer]);
    case LANE_IS_POLLED:
        return poll_lane(end);
    case LINK_IS_SERVED:
        return end->dirty;
    case LINK_IS_DROPPED:
        if (!end->failing)
            return false;
        drop_link(end, RT_PEER_LOST, "it failed here");
        return true;
    default:
        if (!end->delays_frames)
            return false;
        end->delays_frames = false;
        return end->dirty = true;
    }
}

static bool happen(event kind, member *self)
{
    static bool (*const of_member[EVENTS])(member *) = {
        [TASK_IS_TAKEN] = take_task,     [TASK_RUNS] = run_task,  [TASK_ENDS] = end_task,
        [GPU_IS_POLLED] = poll_gpu,      [GPU_COPIES] = gpu_copy, [KERNEL_ENDS] = gpu_end_kernel,
        [SENDER_BUFFERS] = buffer_sends,
    };
    /* A card and a GPU go on while their process is frozen. */
    bool by_device = kind == NETWORK_MOVES || kind == GPU_COPIES || kind == KERNEL_ENDS;
    if (self->rank == world.frozen && !by_device)
        return false;
    bool happened = of_member[kind] && of_member[kind](self);
    int first = of_member[kind] ? 0 : (int)below((uint64_t)world.size);
    for (int index = 0; !of_member[kind] && !happened && index < world.size; index++)
        happened = happen_on_link(kind, &self->ends[(first + index) % world.size]);
    if (happened && !by_device && kind != TASK_RUNS && kind != TASK_IS_TAKEN)
        flush(self);
    return happened;
}

/* An event of weight 0 happens only when no other can. */
bool step(void)
{
    CHECK(++world.steps < MOST_STEPS, "it never comes to rest");
    world.now += 1e-6;
    if (world.early_timers && chance(2) && run_timer()) {
        world.early_timers--;
        return true;
    }
    unsigned weights[EVENTS], total = 0;
    for (event kind = 0; kind < EVENTS; kind++)
        total += weights[kind] = world.weights[kind];
    while (total) {
        event kind = 0;
        for (uint64_t drawn = below(total); drawn >= weights[kind]; kind++)
            drawn -= weights[kind];
        int first = (int)below((uint64_t)world.size);
        for (int index = 0; index < world.size; index++) {
            if (happen(kind, world.members[(first + index) % world.size]))
                return true;
        }
        total -= weights[kind];
        weights[kind] = 0;
    }
    for (event kind = 0; kind < EVENTS; kind++) {
        for (int rank = 0; !world.weights[kind] && rank < world.size; rank++) {
            if (happen(kind, world.members[rank]))
                return true;
        }
    }
    return run_timer();
}

void settle(void)
{
    wait_patiently();
    while (step()) {
    }
}

static void free_member(member *self)
{
    judge_closed(self);
    while (self->mover.idle_chunk_count)
        gpu_release(&self->mover.idle_chunks[--self->mover.idle_chunk_count]);
    rt_mover_free(&self->mover);
    rt_poller_close(&self->poller);
    free(self);
}

void world_close(void)
{
    world.frozen = -1;
    world.kernels_hang = true;
    for (int rank = 0; rank < world.size; rank++)
        close_member(rank);
    settle();
    EACH_TRANSFER(each)
    {
        CHECK(each->ended, "#%d outlasts its member", each->id);
        free(each->bytes);
        free(each);
    }
    for (int rank = 0; rank < world.size; rank++)
        free_member(world.members[rank]);
    CHECK(!world.lanes, "a lane is still held");
    for (int index = 0; index < world.network_count; index++)
        mock_close(world.networks[index]);
    CHECK(!rt_mr_count(), "a registration is left");
    CHECK(heap_in_use() == world.heap_at_start, "%zu bytes have leaked",
          heap_in_use() - world.heap_at_start);
}
