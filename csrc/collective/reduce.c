/*
 * Reduces a large tensor, which is cut into a part for each member, a segment of each part in a
 * round. On one host, or with a host each, a member folds everyone's segment of its own part.
 *
 * Where runs of members share hosts, each run has a handler for each part. It goes on with the
 * fold of the run before, so values are still combined in rank order. The result then goes round
 * the handlers, who pass it to their runs. So a byte crosses between hosts as seldom as in a ring.
 */
#include "collective/schedule.h"

enum {
    /* Rounds whose memory is in use at once. Inputs come one round ahead of their fold. */
    INPUT_ROUNDS = 2,
    OUTPUT_ROUNDS = 4,
    TRACKED_ROUNDS = 3,
};

/* One segment that this member handles. */
typedef struct item {
    size_t first_receive, end_receive;
    size_t first_input, end_input;
    size_t result_receive;
} item;

typedef struct plan {
    rt_call *call;
    const rt_partition *runs;
    int me, run, last_run, run_size;
    rt_reduction how;
    const rt_buffer *parts;
    int to;
    char *out;
    uint64_t segment;
    uint64_t widening;                  /* of a partial result */
    size_t handled;                     /* the most parts that this member has */
    uint64_t input_bytes, output_bytes; /* for one of them */
    char *inputs, *outputs;
    item *items;
} plan;

static int handler(const plan *self, int run, int part)
{
    return rt_set_member(self->runs, run, part);
}

static rt_buffer segment_of(const plan *self, int part, uint64_t round)
{
    rt_buffer whole = self->parts[part];
    uint64_t start = round * self->segment;
    return start < whole.capacity
               ? (rt_buffer){whole.data + start, rt_min(whole.capacity - start, self->segment)}
               : (rt_buffer){0};
}

static size_t slot_of(const plan *self, int part, uint64_t round, unsigned rounds)
{
    return round % rounds * self->handled + (size_t)(part / self->run_size);
}

static item *item_of(const plan *self, int part, uint64_t round)
{
    return &self->items[slot_of(self, part, round, TRACKED_ROUNDS)];
}

static int taker_of(const plan *self, int part)
{
    return self->to == RT_TO_ALL ? self->me : self->to == RT_TO_OWNERS ? part : self->to;
}

static rt_buffer result_of(const plan *self, int part, uint64_t round)
{
    rt_buffer result = segment_of(self, part, round);
    if (self->to == RT_TO_OWNERS)
        result.data = self->out + round * self->segment;
    return result;
}

/* The parts that this member handles, and that have a segment in the round. */
#define EACH_HANDLED(part, self, round)                                                            \
    for (int part = (self)->runs->index_of[(self)->me]; part < (self)->call->group->size;          \
         part += (self)->run_size)                                                                 \
        if (segment_of(self, part, round).capacity)

static void receive_inputs(const plan *self, int part, uint64_t round)
{
    rt_call *call = self->call;
    rt_buffer own = segment_of(self, part, round);
    char *room = self->inputs + slot_of(self, part, round, INPUT_ROUNDS) * self->input_bytes;
    item *it = item_of(self, part, round);
    *it = (item){.first_receive = call->actions.count, .first_input = call->inputs.count};
    if (self->run) {
        rt_write_receive(call, "partial", handler(self, self->run - 1, part),
                         (rt_buffer){room, self->widening * own.capacity});
        rt_write_input(call, room);
        room += self->widening * self->segment;
    }
    for (int index = 0; index < self->run_size; index++) {
        int peer = rt_set_member(self->runs, self->run, index);
        rt_write_input(call, peer == self->me ? own.data : room);
        if (peer == self->me)
            continue;
        rt_write_receive(call, "part", peer, (rt_buffer){room, own.capacity});
        room += self->segment;
    }
    it->end_receive = call->actions.count;
    it->end_input = call->inputs.count;
}

/*
 * It comes from whoever sends it in `fold` or `pass_on`. It may lie over this member's own segment,
 * since it can only come once that has been read.
 */
static void receive_result(const plan *self, int part, uint64_t round)
{
    int last = handler(self, self->last_run, part), local = handler(self, self->run, part);
    if (taker_of(self, part) != self->me || last == self->me)
        return;
    int from = self->to != RT_TO_ALL ? last
               : local != self->me   ? local
               : self->run           ? handler(self, self->run - 1, part)
                                     : last;
    size_t action = rt_write_receive(self->call, "result", from, result_of(self, part, round));
    if (local == self->me)
        item_of(self, part, round)->result_receive = action;
}

static void post(const plan *self, uint64_t round)
{
    EACH_HANDLED (part, self, round)
        receive_inputs(self, part, round);
    for (int part = 0; part < self->call->group->size; part++) {
        if (segment_of(self, part, round).capacity)
            receive_result(self, part, round);
    }
    for (int part = 0; part < self->call->group->size; part++) {
        rt_buffer segment = segment_of(self, part, round);
        if (segment.capacity && handler(self, self->run, part) != self->me)
            rt_write_send(self->call, "part", handler(self, self->run, part), segment);
    }
}

/* To the next run that lacks it, and to the rest of this one. */
static void pass_on(const plan *self, int part, rt_buffer result)
{
    int next = self->run == self->last_run ? 0 : self->run + 1;
    if (next != self->last_run)
        rt_write_send(self->call, "result", handler(self, next, part), result);
    for (int turn = 1; turn < self->run_size; turn++)
        rt_write_send(self->call, "result", rt_set_member(self->runs, self->run, part + turn),
                      result);
}

static void fold(const plan *self, int part, uint64_t round)
{
    const item *it = item_of(self, part, round);
    bool is_last = self->run == self->last_run;
    int taker = taker_of(self, part);
    rt_reduction how = self->how;
    how.wide_inputs = self->run && self->widening > 1;
    how.wide_out = !is_last && self->widening > 1;
    how.divisor = is_last ? how.divisor : 1;
    rt_buffer result = segment_of(self, part, round);
    if (is_last && taker == self->me)
        result = result_of(self, part, round);
    else
        result.data =
            self->outputs + slot_of(self, part, round, OUTPUT_ROUNDS) * self->output_bytes;
    rt_write_wait(self->call, it->first_receive, it->end_receive);
    rt_write_fold(self->call, how, it->first_input, it->end_input, result);
    if (!is_last)
        rt_write_send(self->call, "partial", handler(self, self->run + 1, part),
                      (rt_buffer){result.data, self->widening * result.capacity});
    else if (self->to == RT_TO_ALL)
        pass_on(self, part, result);
    else if (taker != self->me)
        rt_write_send(self->call, "result", taker, result);
}

static void forward(const plan *self, int part, uint64_t round)
{
    size_t receive = item_of(self, part, round)->result_receive;
    rt_write_wait(self->call, receive, receive + 1);
    pass_on(self, part, result_of(self, part, round));
}

/* Returns the number of rounds. */
static uint64_t provide(plan *self)
{
    const rt_group *group = self->call->group;
    uint64_t longest = 1, usual = group->options.segment;
    for (int part = 0; part < group->size; part++)
        longest = rt_max(longest, self->parts[part].capacity);
    /* The segments of all the others are held at once. */
    uint64_t segment = rt_max(usual / rt_max((uint64_t)(group->size - 1) / 4, 1), usual / 8);
    self->segment = rt_round_up(rt_min(segment, longest), 64);
    uint64_t rounds = (longest + self->segment - 1) / self->segment;
    self->handled = (size_t)((group->size + self->run_size - 1) / self->run_size);
    self->input_bytes = (self->run_size - 1u + (self->run ? self->widening : 0)) * self->segment;
    bool keeps_all = self->run == self->last_run &&
                     (self->to == RT_TO_ALL || (self->to == RT_TO_OWNERS && !self->run));
    self->output_bytes = keeps_all ? 0 : self->widening * self->segment;
    self->inputs = rt_call_scratch(self->call, rt_min(rounds, INPUT_ROUNDS) * self->handled *
                                                   self->input_bytes);
    self->outputs = rt_call_scratch(self->call, rt_min(rounds, OUTPUT_ROUNDS) * self->handled *
                                                    self->output_bytes);
    self->items = rt_call_record(self->call, TRACKED_ROUNDS * self->handled * sizeof(item));
    return rounds;
}

void rt_reduce_parts(rt_call *call, const rt_text *signature, rt_reduction how,
                     const rt_buffer *parts, int to, char *out)
{
    const rt_group *group = call->group;
    int run = group->runs.set_of[group->me];
    plan self = {
        .call = call,
        .runs = &group->runs,
        .me = group->me,
        .run = run,
        .last_run = group->runs.count - 1,
        .run_size = rt_set_size(&group->runs, run),
        .how = how,
        .parts = parts,
        .to = to,
        .out = out,
        .widening = group->runs.count > 1 && rt_element_is_half(how.element) ? 2 : 1,
    };
    uint64_t rounds = provide(&self);
    if (call->unwritten)
        return;
    /*
     * Round r posts the transfers of r + 1, folds r, forwards r - 1, and awaits all that was
     * started up to round r - 3, whose outputs round r + 1 reuses. Each wait is for something that
     * the others start in an earlier place in this order, so none can deadlock.
     */
    size_t ends[OUTPUT_ROUNDS], awaited = call->actions.count;
    post(&self, 0);
    rt_agree(call, signature);
    for (uint64_t round = 0; round <= rounds && !call->unwritten; round++) {
        post(&self, round + 1);
        EACH_HANDLED (part, &self, round)
            fold(&self, part, round);
        if (round && to == RT_TO_ALL && run != self.last_run) {
            EACH_HANDLED (part, &self, round - 1)
                forward(&self, part, round - 1);
        }
        ends[round % OUTPUT_ROUNDS] = call->actions.count;
        if (round + 1 >= OUTPUT_ROUNDS) {
            rt_write_wait(call, awaited, ends[(round + 1) % OUTPUT_ROUNDS]);
            awaited = ends[(round + 1) % OUTPUT_ROUNDS];
        }
    }
}
