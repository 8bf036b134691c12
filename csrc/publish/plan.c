#include "publish/plan.h"

#include "memory/description.h"
#include "memory/text.h"

enum {
    /* A large box is cut into slabs of about this size, so that replicas share it. */
    SLAB_BYTES = RT_SCALED(32 << 20),
    MOST_SLABS = 1024,
};

/* A source's box of the tensor that is being planned. */
typedef struct holder {
    rt_share *share;
    const rt_holding *held;
} holder;

/* Of the tensors that are tied in the target, the first that a source lists is read for all. */
typedef struct tie {
    bool is_read;
    const rt_bytes *published_as; /* the first name that it is tied to there; NULL if it is empty */
} tie;

typedef struct planner {
    rt_plan *plan;
    tie *ties; /* by the target's positions */
    bool is_listed;
    holder *holders;
    size_t holder_count;
    const rt_holding *wanted;
    rt_numbers uncovered; /* a stack of boxes */
    size_t boxes;
} planner;

/* A box is `dimensions` starts, and then as many extents. */
typedef int64_t box[2 * RT_MAX_DIMENSIONS];

static bool append(rt_numbers *numbers, const int64_t *items, size_t count)
{
    if (numbers->count + count >= numbers->capacity) {
        size_t capacity = 2 * (numbers->count + count) + 1;
        int64_t *grown = realloc(numbers->items, capacity * sizeof *grown);
        if (!grown)
            return false;
        *numbers = (rt_numbers){grown, numbers->count, capacity};
    }
    memcpy(numbers->items + numbers->count, items, count * sizeof *items);
    numbers->count += count;
    return true;
}

/* ---- Boxes ---- */

/* False if they have nothing in common. */
static bool intersect(const int64_t *one, const rt_holding *held, int64_t *common)
{
    unsigned dimensions = held->dimensions;
    for (unsigned axis = 0; axis < dimensions; axis++) {
        int64_t start = (int64_t)rt_max((uint64_t)one[axis], (uint64_t)held->start[axis]);
        int64_t end = (int64_t)rt_min((uint64_t)(one[axis] + one[dimensions + axis]),
                                      (uint64_t)(held->start[axis] + held->extent[axis]));
        if (end <= start)
            return false;
        common[axis] = start;
        common[dimensions + axis] = end - start;
    }
    return true;
}

static uint64_t bytes_in(const rt_holding *tensor, const int64_t *extent)
{
    uint64_t bytes = rt_dtype_size(tensor->dtype);
    for (unsigned axis = 0; axis < tensor->dimensions; axis++)
        bytes *= (uint64_t)extent[axis];
    return bytes;
}

/* Pushes the part of `whole` from `start` to `end` along one axis, unless that is empty. */
static bool push_slice(planner *self, const int64_t *whole, unsigned axis, int64_t start,
                       int64_t end)
{
    unsigned dimensions = self->wanted->dimensions;
    if (end <= start)
        return true;
    if (!append(&self->uncovered, whole, 2 * dimensions))
        return false;
    int64_t *slice = self->uncovered.items + self->uncovered.count - 2 * dimensions;
    if (dimensions) {
        slice[axis] = start;
        slice[dimensions + axis] = end - start;
    }
    self->boxes++;
    return true;
}

static bool push_slabs(planner *self)
{
    const rt_holding *wanted = self->wanted;
    uint64_t bytes = bytes_in(wanted, wanted->extent);
    if (!wanted->dimensions || !bytes)
        return push_slice(self, wanted->start, 0, 0, bytes != 0);
    uint64_t slabs = self->holder_count > 1 ? rt_min(bytes / SLAB_BYTES + 1, MOST_SLABS) : 1;
    int64_t first = wanted->start[0], thickness = (wanted->extent[0] - 1) / (int64_t)slabs + 1;
    for (int64_t end = first + wanted->extent[0]; end > first; end -= thickness) {
        if (!push_slice(self, wanted->start, 0, end - first > thickness ? end - thickness : first,
                        end))
            return false;
    }
    return true;
}

/* Pushes what is left of `whole` around `piece`, to which it shrinks `whole`. */
static bool push_rest(planner *self, int64_t *whole, const int64_t *piece)
{
    unsigned dimensions = self->wanted->dimensions;
    for (unsigned axis = 0; axis < dimensions; axis++) {
        if (!push_slice(self, whole, axis, piece[axis] + piece[dimensions + axis],
                        whole[axis] + whole[dimensions + axis]) ||
            !push_slice(self, whole, axis, whole[axis], piece[axis]))
            return false;
        whole[axis] = piece[axis];
        whole[dimensions + axis] = piece[dimensions + axis];
    }
    return true;
}

/* ---- One tensor ---- */

static rt_status refuse_box(planner *self, const int64_t *missing)
{
    rt_text text;
    rt_text_start(&text);
    for (unsigned axis = 0, dimensions = self->wanted->dimensions; axis < dimensions; axis++) {
        rt_text_add(&text, axis ? ", " : "");
        rt_text_add_number(&text, (uint64_t)missing[axis]);
        rt_text_add(&text, ":");
        rt_text_add_number(&text, (uint64_t)(missing[axis] + missing[dimensions + axis]));
    }
    return rt_fail(&self->plan->error, RT_MISMATCH, "has the box [%s], which no source holds",
                   rt_text_end(&text));
}

static const holder *least_loaded(const planner *self, const int64_t *wanted)
{
    const holder *best = NULL;
    box common;
    for (const holder *it = self->holders; it < self->holders + self->holder_count; it++) {
        if ((!best || it->share->bytes < best->share->bytes) && intersect(wanted, it->held, common))
            best = it;
    }
    return best;
}

static bool assign(planner *self, const holder *source, const int64_t *piece)
{
    rt_share *share = source->share;
    int64_t theirs = source->held - share->catalog->holdings;
    int64_t ours = self->wanted - self->plan->target.catalog->holdings;
    size_t length = 2u * self->wanted->dimensions;
    share->bytes += bytes_in(self->wanted, piece + self->wanted->dimensions);
    return append(&share->theirs, &theirs, 1) && append(&share->theirs, piece, length) &&
           append(&share->ours, &ours, 1) && append(&share->ours, piece, length);
}

static rt_status cover(planner *self)
{
    size_t length = 2u * self->wanted->dimensions, pieces = 0;
    if (!push_slabs(self))
        return RT_NO_MEMORY;
    while (self->boxes) {
        box whole, piece;
        self->boxes--;
        self->uncovered.count -= length;
        memcpy(whole, self->uncovered.items + self->uncovered.count, length * sizeof *whole);
        const holder *source = least_loaded(self, whole);
        if (!source)
            return refuse_box(self, whole);
        if (++pieces > RT_MAX_PARTS)
            return rt_fail(&self->plan->error, RT_MISMATCH, "would come in more than %d pieces",
                           RT_MAX_PARTS);
        intersect(whole, source->held, piece);
        if (!assign(self, source, piece) || !push_rest(self, whole, piece))
            return RT_NO_MEMORY;
    }
    return RT_OK;
}

static const char *show(rt_text *text, const rt_holding *tensor)
{
    rt_text_start(text);
    rt_text_add(text, tensor->dtype & RT_BIG_ENDIAN ? "big-endian " : "");
    rt_text_add_tensor(text, &(rt_part){.dtype = tensor->dtype,
                                        .dimensions = tensor->dimensions,
                                        .shape = tensor->shape});
    return rt_text_end(text);
}

static bool are_alike(const rt_holding *one, const rt_holding *other)
{
    return one->dtype == other->dtype && one->dimensions == other->dimensions &&
           memcmp(one->shape, other->shape, one->dimensions * sizeof *one->shape) == 0;
}

/* Names are sought in rising order. */
static const rt_holding *seek(rt_share *share, rt_bytes name)
{
    const rt_catalog *catalog = share->catalog;
    for (; share->cursor < catalog->count; share->cursor++) {
        const rt_holding *held = &catalog->holdings[catalog->order[share->cursor]];
        int order = rt_compare_names(held->name, name);
        if (order >= 0)
            return order ? NULL : held;
    }
    return NULL;
}

static rt_status find_holders(planner *self)
{
    rt_plan *plan = self->plan;
    rt_text theirs, ours;
    box common;
    self->is_listed = false;
    self->holder_count = 0;
    for (size_t turn = 0; turn < plan->count; turn++) {
        size_t index = (plan->first + turn) % plan->count;
        const rt_holding *held = seek(&plan->shares[index], self->wanted->name);
        if (held && !are_alike(held, self->wanted)) {
            plan->culprit = index;
            return rt_fail(&plan->error, RT_MISMATCH, "is %s there, but %s %s", show(&theirs, held),
                           show(&ours, self->wanted),
                           plan->region ? "at another source" : "in out");
        }
        self->is_listed |= held != NULL;
        if (held && intersect(self->wanted->start, held, common))
            self->holders[self->holder_count++] = (holder){&plan->shares[index], held};
    }
    return RT_OK;
}

/* ---- The whole ---- */

static rt_status check_forms(rt_plan *plan)
{
    static const char *const forms[] = {[RT_ARRAY] = "one tensor",
                                        [RT_MAPPING] = "a mapping",
                                        [RT_DEAD] = "DEAD",
                                        [RT_TREE] = "a Tree"};
    rt_form form = plan->shares->catalog->form;
    const rt_catalog *out = plan->target.catalog;
    for (size_t index = 1; index < plan->count; index++) {
        rt_form other = plan->shares[index].catalog->form;
        plan->culprit = index;
        if (other != form)
            return rt_fail(&plan->error, RT_MISMATCH, "is %s there, but %s at another source",
                           forms[other], forms[form]);
    }
    plan->culprit = 0;
    if (out && form != RT_DEAD && out->form != form)
        return rt_fail(
            &plan->error, RT_MISMATCH, "is %s, but out is %s%s", forms[form], forms[out->form],
            form == RT_TREE || out->form == RT_TREE ? "; use rt.Tree at both ends or at neither"
                                                    : "");
    return RT_OK;
}

static rt_status cover_once(planner *self)
{
    tie *tie = &self->ties[self->wanted->twin];
    const holder *first = self->holder_count ? self->holders : NULL;
    const rt_bytes *name = first ? &first->share->catalog->holdings[first->held->twin].name : NULL;
    if (!tie->is_read) {
        *tie = (struct tie){true, name};
        return cover(self);
    }
    if (!name || !tie->published_as || rt_bytes_equal(*name, *tie->published_as))
        return RT_OK;
    self->plan->culprit = (size_t)(first->share - self->plan->shares);
    return rt_fail(
        &self->plan->error, RT_MISMATCH,
        "is tied to another tensor in out, but not there; if they are equal, leave it out "
        "at either end");
}

static rt_status cover_all(planner *self)
{
    const rt_catalog *target = self->plan->target.catalog;
    rt_status status = RT_OK;
    for (size_t index = 0; index < target->count && status == RT_OK; index++) {
        self->wanted = &target->holdings[target->order[index]];
        self->plan->name = self->wanted->name;
        if ((status = find_holders(self)) == RT_OK && self->is_listed)
            status = cover_once(self);
    }
    for (size_t position = 0; position < target->count && status == RT_OK; position++) {
        self->plan->name = target->holdings[position].name;
        if (!self->ties[target->holdings[position].twin].is_read)
            status = rt_fail(&self->plan->error, RT_MISMATCH, "is in out, but no source has it");
    }
    return status;
}

rt_status rt_plan_make(rt_plan *plan)
{
    rt_status status = check_forms(plan);
    if (status != RT_OK || plan->shares->catalog->form == RT_DEAD ||
        (!plan->target.catalog && (status = rt_result_allocate(plan)) != RT_OK))
        return status;
    planner self = {.plan = plan, .holders = malloc(plan->count * sizeof(holder))};
    self.ties = calloc(plan->target.catalog->count + 1, sizeof *self.ties);
    status = self.holders && self.ties ? cover_all(&self) : RT_NO_MEMORY;
    free(self.ties);
    free(self.holders);
    free(self.uncovered.items);
    return status == RT_NO_MEMORY ? rt_fail(&plan->error, status, "no memory for a plan") : status;
}

void rt_plan_free(rt_plan *plan)
{
    for (size_t index = 0; index < plan->count; index++) {
        free(plan->shares[index].theirs.items);
        free(plan->shares[index].ours.items);
    }
    rt_shards_close(&plan->target);
    rt_region_release(plan->region);
}
