/* Checks a collective's tensors, cuts them into parts, signs it, and chooses its algorithm. */
#include <inttypes.h>

#include "collective/schedule.h"

/* One request, as it is being written. */
typedef struct writer {
    rt_call *call;
    const rt_request *request;
    int size;
    int me;
    rt_text *signature;
    rt_write_back *write_backs;
    rt_error *error;
} writer;

const char *rt_collective_name(rt_collective collective)
{
    static const char *const names[RT_COLLECTIVES] = {
        "barrier",    "all_reduce", "reduce",  "reduce_scatter", "broadcast",
        "all_gather", "gather",     "scatter", "all_to_all",     "all_to_all",
    };
    return names[collective];
}

/* ---- Checks. Each returns false, with `unwritten` set. ---- */

#define REFUSE(self, status, ...)                                                                  \
    (((self)->call->unwritten = rt_fail((self)->error, status, __VA_ARGS__)), false)

static const char *show(rt_text *text, const rt_operand *operand)
{
    rt_text_start(text);
    rt_text_add_tensor(text, &operand->part);
    return rt_text_end(text);
}

static bool same_dtype(const rt_operand *one, const rt_operand *other)
{
    return !((one->part.dtype ^ other->part.dtype) & ~(unsigned)RT_BIG_ENDIAN);
}

static bool fits(writer *self, const rt_operand *tensor, const char *role, const rt_operand *like,
                 uint64_t times)
{
    rt_text got, wanted;
    if (same_dtype(tensor, like) && rt_operand_size(tensor) == times * rt_operand_size(like))
        return true;
    if (times == 1)
        return REFUSE(self, RT_MISMATCH, "%s is %s, which does not fit %s", role,
                      show(&got, tensor), show(&wanted, like));
    return REFUSE(self, RT_MISMATCH, "%s is %s, which does not fit %" PRIu64 " times %s", role,
                  show(&got, tensor), times, show(&wanted, like));
}

static bool is_one(writer *self, const rt_operands *tensors, const char *role)
{
    return (tensors->count == 1 && !tensors->listed) ||
           REFUSE(self, RT_INVALID, "%s must be one tensor", role);
}

static bool has_all(writer *self, const rt_operands *tensors, const char *role)
{
    if (!tensors->listed)
        return is_one(self, tensors, role);
    return tensors->count == (size_t)self->size ||
           REFUSE(self, RT_INVALID, "%s must have a tensor for each of %d members, not %zu", role,
                  self->size, tensors->count);
}

/* With `evenly`, every part must fit `like`. Otherwise only this member's must. */
static bool parts_fit(writer *self, const rt_operands *tensors, const char *role,
                      const rt_operand *like, bool evenly)
{
    if (!has_all(self, tensors, role))
        return false;
    if (!tensors->listed)
        return tensors->rows || fits(self, tensors->items, role, like, (uint64_t)self->size);
    for (int index = 0; index < self->size; index++) {
        if ((evenly || index == self->me || !same_dtype(&tensors->items[index], like)) &&
            !fits(self, &tensors->items[index], "a part", like, 1))
            return false;
    }
    return true;
}

static uint64_t rows_of(const rt_operand *tensor)
{
    return tensor->part.dimensions ? (uint64_t)tensor->part.shape[0] : 1;
}

static bool rows_add_up(writer *self, const rt_operands *tensors, const char *role)
{
    uint64_t total = rows_of(tensors->items), left = total;
    if (!tensors->rows)
        return total % (uint64_t)self->size == 0 ||
               REFUSE(self, RT_INVALID,
                      "%s's %" PRIu64 " rows cannot be shared equally by %d members", role, total,
                      self->size);
    int index = 0;
    for (; index < self->size && tensors->rows[index] <= left; index++)
        left -= tensors->rows[index];
    return (index == self->size && !left) ||
           REFUSE(self, RT_INVALID, "the counts of rows do not add up to %s's %" PRIu64, role,
                  total);
}

/* ---- Parts ---- */

static rt_buffer stage(writer *self, const rt_operand *operand, rt_access access)
{
    return rt_stage(self->call, operand, access, &self->write_backs, self->error);
}

/* All empty. NULL without memory. */
static rt_buffer *new_parts(writer *self)
{
    size_t size = (size_t)self->size * sizeof(rt_buffer);
    rt_buffer *parts = rt_call_record(self->call, size);
    return parts ? memset(parts, 0, size) : NULL;
}

/* Without `rows`, the first parts take what does not divide evenly. */
static rt_buffer *cut(writer *self, rt_buffer whole, uint64_t unit, const uint64_t *rows)
{
    rt_buffer *parts = new_parts(self);
    uint64_t units = unit ? whole.capacity / unit : 0, count = (uint64_t)self->size;
    for (uint64_t index = 0; parts && units && index < count; index++) {
        uint64_t share = rows ? rows[index] : units / count + (index < units % count);
        parts[index] = (rt_buffer){whole.data, share * unit};
        whole.data += share * unit;
    }
    return parts;
}

static rt_buffer *parts_of(writer *self, const rt_operands *tensors, rt_access access)
{
    if (!tensors->listed) {
        rt_buffer whole = stage(self, tensors->items, access);
        uint64_t row = whole.capacity / rt_max(rows_of(tensors->items), 1);
        return whole.data || !whole.capacity
                   ? cut(self, whole, tensors->rows ? row : 1, tensors->rows)
                   : NULL;
    }
    rt_buffer *parts = new_parts(self);
    for (int index = 0; parts && index < self->size; index++)
        parts[index] = stage(self, &tensors->items[index], access);
    return parts;
}

/* Parts of which only the one at `position` is not empty. */
static rt_buffer *only_at(writer *self, int position, rt_buffer bytes)
{
    rt_buffer *parts = new_parts(self);
    if (parts)
        parts[position] = bytes;
    return parts;
}

static bool meet(rt_buffer one, rt_buffer other)
{
    return rt_max((uintptr_t)one.data, (uintptr_t)other.data) <
           rt_min((uintptr_t)one.data + one.capacity, (uintptr_t)other.data + other.capacity);
}

/* Copies the sources that the targets would overwrite. This member's own part may stay in place. */
static void set_apart(writer *self, rt_buffer *sources, const rt_buffer *targets)
{
    uintptr_t lowest = UINTPTR_MAX, highest = 0;
    for (int to = 0; to < self->size; to++) {
        lowest = targets[to].capacity ? rt_min(lowest, (uintptr_t)targets[to].data) : lowest;
        highest = rt_max(highest, (uintptr_t)targets[to].data + targets[to].capacity);
    }
    for (int from = 0; from < self->size && lowest < highest; from++) {
        /* Most lie clear of all the targets, which spares a large group the inner loop. */
        bool near = meet(sources[from], (rt_buffer){(char *)lowest, highest - lowest});
        for (int to = 0; near && to < self->size; to++) {
            bool in_place =
                from == self->me && to == from && sources[from].data == targets[to].data;
            if (in_place || !meet(sources[from], targets[to]))
                continue;
            rt_buffer copy = {rt_call_scratch(self->call, sources[from].capacity),
                              sources[from].capacity};
            rt_write_copy(self->call, copy, sources[from].data);
            sources[from] = copy;
            break;
        }
    }
}

/* ---- Signatures ---- */

static void sign_tensor(writer *self, const rt_operand *tensor)
{
    rt_text_add(self->signature, " of ");
    rt_text_add_tensor(self->signature, &tensor->part);
}

static bool are_equal(const writer *self, const rt_buffer *parts)
{
    int same = 1;
    while (same < self->size && parts[same].capacity == parts[0].capacity)
        same++;
    return same == self->size;
}

/* By their numbers of elements, which is one number if they are equal. */
static void sign_parts(writer *self, const rt_operand *like, const rt_buffer *parts)
{
    int count = are_equal(self, parts) ? 1 : self->size;
    rt_text_add(self->signature, " of ");
    rt_text_add(self->signature, rt_dtype_name(like->part.dtype));
    for (int index = 0; index < count; index++) {
        rt_text_add(self->signature, index ? ", " : " in parts of ");
        rt_text_add_number(self->signature,
                           parts[index].capacity / rt_dtype_size(like->part.dtype));
    }
}

static void sign_root(writer *self, const char *preposition)
{
    rt_text_add(self->signature, preposition);
    rt_text_add(self->signature, rt_name_at(self->call->group, self->request->root));
}

static bool choose_reduction(writer *self, const rt_operand *tensor, rt_reduction *how)
{
    rt_operator operation = self->request->operation;
    rt_text_add(self->signature, " by ");
    rt_text_add(self->signature, rt_operator_name(operation));
    self->call->unwritten = self->call->unwritten
                                ?: rt_reduction_choose(operation, tensor->part.dtype,
                                                       (unsigned)self->size, how, self->error);
    return !self->call->unwritten;
}

/* With `by_hosts`, the algorithm depends on who shares a host, so the members must agree on that.
 */
static const rt_text *signed_text(writer *self, bool by_hosts)
{
    if (by_hosts && self->call->group->hosts_hash) {
        rt_text_add(self->signature, ", on hosts laid out as ");
        rt_text_add_number(self->signature, self->call->group->hosts_hash >> 32);
    }
    rt_text_end(self->signature);
    return self->signature;
}

/* ---- The collectives ---- */

static void barrier(writer *self)
{
    if (self->request->text.length) {
        rt_text_start(self->signature);
        rt_text_add_bytes(self->signature, self->request->text);
    }
    rt_agree(self->call, signed_text(self, false));
}

static void reduce(writer *self)
{
    const rt_operand *tensor = self->request->in.items;
    int to = self->request->collective == RT_ALL_REDUCE ? RT_TO_ALL : self->request->root;
    bool takes = to == RT_TO_ALL || to == self->me;
    rt_reduction how;
    if (!is_one(self, &self->request->in, "the tensor"))
        return;
    sign_tensor(self, tensor);
    if (!choose_reduction(self, tensor, &how))
        return;
    if (to != RT_TO_ALL)
        sign_root(self, " to ");
    rt_buffer values = stage(self, tensor, takes ? RT_READS | RT_WRITES : RT_READS);
    bool small = values.capacity <= self->call->group->options.small || self->size == 1;
    const rt_text *signature = signed_text(self, !small);
    if (small) {
        rt_agree_and_reduce(self->call, signature, how, values, takes ? values.data : NULL);
    } else if (!self->call->unwritten) {
        rt_buffer *parts = cut(self, values, rt_dtype_size(tensor->part.dtype), NULL);
        if (parts)
            rt_reduce_parts(self->call, signature, how, parts, to, NULL);
    }
}

static void reduce_scatter(writer *self)
{
    const rt_operands *in = &self->request->in, *out = &self->request->out;
    rt_reduction how;
    if (!is_one(self, out, "the output") || !parts_fit(self, in, "the input", out->items, false) ||
        (in->rows && !rows_add_up(self, in, "the input")))
        return;
    rt_buffer *parts = parts_of(self, in, RT_READS);
    rt_buffer result = stage(self, out->items, RT_WRITES),
              *targets = only_at(self, self->me, result);
    if (self->call->unwritten)
        return;
    if (parts[self->me].capacity != result.capacity || !same_dtype(in->items, out->items)) {
        (void)REFUSE(self, RT_MISMATCH, "the output does not fit this member's rows");
        return;
    }
    if (in->rows)
        sign_tensor(self, in->items);
    else
        sign_parts(self, in->items, parts);
    if (!choose_reduction(self, in->items, &how))
        return;
    set_apart(self, parts, targets);
    rt_reduce_parts(self->call, signed_text(self, true), how, parts, RT_TO_OWNERS, result.data);
}

static void broadcast(writer *self)
{
    const rt_operand *tensor = self->request->in.items;
    if (!is_one(self, &self->request->in, "the tensor"))
        return;
    sign_tensor(self, tensor);
    sign_root(self, " from ");
    rt_buffer values = stage(self, tensor, self->me == self->request->root ? RT_READS : RT_WRITES);
    if (!self->call->unwritten)
        rt_relay(self->call, signed_text(self, true), values, self->request->root);
}

static void all_gather(writer *self)
{
    const rt_operands *in = &self->request->in, *out = &self->request->out;
    if (!is_one(self, in, "the input") || !parts_fit(self, out, "the output", in->items, false))
        return;
    rt_buffer *sources = only_at(self, self->me, stage(self, in->items, RT_READS));
    rt_buffer *targets = parts_of(self, out, RT_WRITES);
    if (self->call->unwritten)
        return;
    if (are_equal(self, targets))
        sign_tensor(self, in->items);
    else
        sign_parts(self, in->items, targets);
    set_apart(self, sources, targets);
    rt_gather_all(self->call, signed_text(self, true), sources[self->me], targets);
}

static void exchange(writer *self, rt_buffer *sources, const rt_buffer *targets)
{
    if (self->call->unwritten)
        return;
    set_apart(self, sources, targets);
    rt_exchange(self->call, signed_text(self, false), sources, targets);
}

static void gather_or_scatter(writer *self)
{
    const rt_request *request = self->request;
    bool gathers = request->collective == RT_GATHER, is_root = self->me == request->root;
    const rt_operands *one = gathers ? &request->in : &request->out;
    const rt_operands *all = gathers ? &request->out : &request->in;
    if (!is_one(self, one, gathers ? "the input" : "the output") ||
        (is_root && !parts_fit(self, all, gathers ? "the output" : "the input", one->items, true)))
        return;
    sign_tensor(self, one->items);
    sign_root(self, gathers ? " to " : " from ");
    rt_buffer *own =
        only_at(self, request->root, stage(self, one->items, gathers ? RT_READS : RT_WRITES));
    rt_buffer *parts =
        is_root ? parts_of(self, all, gathers ? RT_WRITES : RT_READS) : new_parts(self);
    exchange(self, gathers ? own : parts, gathers ? parts : own);
}

static void all_to_all(writer *self)
{
    const rt_operands *in = &self->request->in, *out = &self->request->out;
    if (!is_one(self, in, "the input") || !is_one(self, out, "the output") ||
        !rows_add_up(self, in, "the input") || !fits(self, out->items, "the output", in->items, 1))
        return;
    sign_tensor(self, in->items);
    rt_buffer *sources = parts_of(self, in, RT_READS);
    exchange(self, sources, parts_of(self, out, RT_WRITES));
}

/* A listed part travels with its shape, and a part of one tensor with its number of elements. */
static rt_operand described(const rt_operands *tensors, int index, rt_buffer bytes, int64_t *count)
{
    rt_operand part = rt_operand_at(&tensors->items[tensors->listed ? index : 0], bytes.data);
    *count = (int64_t)(bytes.capacity / rt_dtype_size(part.part.dtype));
    if (!tensors->listed) {
        part.part.dimensions = 1;
        part.part.shape = count;
    }
    return part;
}

static bool own_part_fits(writer *self, const rt_buffer *sources, const rt_buffer *targets)
{
    rt_text sent, expected;
    int64_t counts[2];
    const rt_operands *out = &self->request->out;
    rt_operand source = described(&self->request->in, self->me, sources[self->me], &counts[0]);
    rt_operand target = self->request->dtypes
                            ? *out->items
                            : described(out, self->me, targets[self->me], &counts[1]);
    bool same = strcmp(show(&sent, &source), show(&expected, &target)) == 0;
    return same || REFUSE(self, RT_MISMATCH, "%s sends itself %s, but expects %s",
                          rt_name_at(self->call->group, self->me), sent.bytes, expected.bytes);
}

static void write_parts(writer *self, rt_action_kind kind, const rt_operands *tensors,
                        const rt_buffer *parts)
{
    for (int peer = 0; peer < self->size; peer++) {
        int64_t count;
        rt_operand part = parts ? described(tensors, peer, parts[peer], &count) : (rt_operand){0};
        if (peer != self->me)
            rt_write_described(self->call, kind, "listed", peer, parts ? &part : NULL,
                               self->request->dtypes, self->error);
    }
}

/* Only a receiver can tell that a part does not fit, so the members agree again in the end. */
static void all_to_all_uneven(writer *self)
{
    static const rt_text all_fitted = {21, 0, "the end of all_to_all"};
    const rt_operands *in = &self->request->in, *out = &self->request->out;
    bool has_out = !self->request->dtypes;
    if (!has_all(self, in, "the input") || !(has_out ? has_all : is_one)(self, out, "the output") ||
        (!in->listed && !rows_add_up(self, in, "the input")) ||
        (has_out && !out->listed && !rows_add_up(self, out, "the output")))
        return;
    rt_buffer *sources = parts_of(self, in, RT_READS);
    rt_buffer *targets = has_out ? parts_of(self, out, RT_WRITES)
                                 : only_at(self, self->me, stage(self, out->items, RT_WRITES));
    if (self->call->unwritten || !own_part_fits(self, sources, targets))
        return;
    set_apart(self, sources, targets);
    size_t first = self->call->actions.count;
    rt_text_add(self->signature, " of lists");
    write_parts(self, RT_ACTION_RECEIVE, out, has_out ? targets : NULL);
    size_t end = self->call->actions.count;
    write_parts(self, RT_ACTION_SEND, in, sources);
    rt_agree(self->call, signed_text(self, false));
    rt_write_copy(self->call, targets[self->me], sources[self->me].data);
    rt_write_wait(self->call, first, end);
    rt_agree(self->call, &all_fitted);
}

rt_status rt_call_add(rt_call *call, const rt_request *request, rt_error *error)
{
    static void (*const writers[RT_COLLECTIVES])(writer *) = {
        [RT_BARRIER] = barrier,
        [RT_ALL_REDUCE] = reduce,
        [RT_REDUCE] = reduce,
        [RT_REDUCE_SCATTER] = reduce_scatter,
        [RT_BROADCAST] = broadcast,
        [RT_ALL_GATHER] = all_gather,
        [RT_GATHER] = gather_or_scatter,
        [RT_SCATTER] = gather_or_scatter,
        [RT_ALL_TO_ALL] = all_to_all,
        [RT_ALL_TO_ALL_UNEVEN] = all_to_all_uneven,
    };
    const rt_group *group = call->group;
    if (call->unwritten)
        return rt_fail(error, RT_INVALID, "an earlier part of this call was refused");
    if (request->root < 0 || request->root >= group->size)
        return call->unwritten = rt_fail(error, RT_INVALID, "the root must be from 0 to %d, not %d",
                                         group->size - 1, request->root);
    bool takes_rows = request->collective == RT_ALL_TO_ALL_UNEVEN ||
                      (request->collective == RT_REDUCE_SCATTER && !request->in.listed);
    if ((request->in.rows || request->out.rows) && !takes_rows)
        return call->unwritten = rt_fail(error, RT_INVALID, "this collective takes no rows");
    rt_text *signature = rt_call_record(call, sizeof *signature);
    writer self = {call, request, group->size, group->me, signature, NULL, error};
    size_t first = call->actions.count;
    if (signature) {
        rt_text_start(signature);
        rt_text_add(signature, rt_collective_name(request->collective));
        writers[request->collective](&self);
        rt_write_wait(call, first, call->actions.count);
        rt_write_backs(call, self.write_backs, error);
    }
    if (call->unwritten == RT_NO_MEMORY)
        rt_fail(error, RT_NO_MEMORY, "no memory for %s", rt_collective_name(request->collective));
    if (!call->unwritten && !call->title)
        call->title = signature;
    return call->unwritten;
}
