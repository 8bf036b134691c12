/*
 * Finds the registration under which a fragment is put from or into the tensor's own memory: one
 * that lasts, a span that several pieces share, or a segment of one piece. The last two may include
 * gaps, but only within an array, since other memory could be freed while it is registered.
 */
#include <stdlib.h>

#include "payload/pipeline.h"

enum {
    /* How many times its useful bytes a registration may be, if the alternative is a copy. */
    SPARSEST = 4,
    /* The same, if the alternative is a registration for each run. */
    SPARSEST_OF_LONG_RUNS = 16,
};

/* Pieces `first` to `end`, before they are joined with their neighbours in memory. */
typedef struct candidate {
    rt_span span;
    uint64_t size;
    size_t first;
    size_t end;
} candidate;

struct rt_spans {
    rt_span **of_piece;
    size_t count;
    candidate candidates[];
};

static const rt_layout *layout_of(const rt_pipeline *pipeline)
{
    return &rt_pipeline_op(pipeline)->layout;
}

static bool is_dense(const rt_pipeline *pipeline, rt_buffer hull, uint64_t size, uint64_t run)
{
    bool long_runs = run >= pipeline->lane->can.worth_registering;
    return hull.capacity / (long_runs ? SPARSEST_OF_LONG_RUNS : SPARSEST) <= size;
}

/* Host memory in a mapping with a GPU's is staged. */
static bool may_move_in_place(const rt_layout *layout, const rt_piece *piece)
{
    return piece->run >= RT_SHORTEST_RUN && piece->on_gpu == layout->on_gpu;
}

static rt_region *find_lasting(const rt_piece *piece, bool writing)
{
    rt_buffer hull = rt_piece_hull(piece);
    return rt_region_find_in(piece->allocation, hull.data, hull.capacity, writing);
}

static bool is_lasting(const rt_piece *piece, bool writing)
{
    rt_region *region = find_lasting(piece, writing);
    rt_region_release(region);
    return region != NULL;
}

bool rt_in_place_is_lasting(const rt_layout *target)
{
    uint64_t lasting = 0;
    for (size_t index = 0; index < target->count; index++) {
        const rt_piece *piece = &target->pieces[index];
        lasting += piece->run >= RT_SHORTEST_RUN && is_lasting(piece, true) ? piece->size : 0;
    }
    return lasting > target->size / 2;
}

/* ---- Spans ---- */

/* An array's rows are one candidate if they are dense enough, and else each piece is one. */
static void list_candidates(const rt_pipeline *pipeline, rt_spans *spans)
{
    const rt_layout *layout = layout_of(pipeline);
    for (size_t index = 0; index < layout->count;) {
        const rt_piece *piece = &layout->pieces[index];
        rt_pieces array = rt_layout_array(layout, piece);
        size_t end = (size_t)(array.end - layout->pieces);
        uint64_t run = piece->axis_count ? piece->run : array.size / (end - index);
        bool whole = is_dense(pipeline, array.hull, array.size, run);
        if (whole && run >= RT_SHORTEST_RUN)
            spans->candidates[spans->count++] =
                (candidate){{.hull = array.hull}, array.size, index, end};
        for (; index < end; index++, piece++) {
            if (!whole && piece->run >= RT_SHORTEST_RUN)
                spans->candidates[spans->count++] =
                    (candidate){{.hull = rt_piece_hull(piece)}, piece->size, index, index + 1};
        }
    }
}

static int by_address(const void *one, const void *other)
{
    uintptr_t left = (uintptr_t)((const candidate *)one)->span.hull.data;
    uintptr_t right = (uintptr_t)((const candidate *)other)->span.hull.data;
    return (left > right) - (left < right);
}

/* Whether one box of columns goes on in the other, as if they were cut from one array. */
static bool is_next_box(const rt_piece *one, const rt_piece *other)
{
    if (!one->axis_count || !other->axis_count)
        return false;
    const rt_axis *rows = &one->axes[one->axis_count - 1];
    return one->run == other->run && rows->stride == other->axes[other->axis_count - 1].stride &&
           (uintptr_t)other->data - (uintptr_t)one->data == (uint64_t)(rows->extent * rows->stride);
}

/* Those that do not overlap are joined only up to a length, so that registering is pipelined. */
static bool joins(const rt_piece *pieces, rt_buffer hull, const candidate *next)
{
    const rt_piece *one = &pieces[next[-1].first], *other = &pieces[next->first];
    uintptr_t end = (uintptr_t)hull.data + hull.capacity, start = (uintptr_t)next->span.hull.data;
    if (one->allocation != other->allocation)
        return false;
    return start < end || ((start == end || is_next_box(one, other)) &&
                           hull.capacity + next->span.hull.capacity <= 2 * RT_SEGMENT);
}

/* The first of the candidates that are joined holds their span. */
static void join_candidates(const rt_pipeline *pipeline, rt_spans *spans)
{
    const rt_piece *pieces = layout_of(pipeline)->pieces;
    candidate *last = spans->candidates + spans->count;
    for (candidate *first = spans->candidates, *next; first < last; first = next) {
        rt_span *span = &first->span;
        uint64_t size = first->size;
        for (next = first + 1; next < last && joins(pieces, span->hull, next); next++) {
            span->hull = rt_hull_join(span->hull, next->span.hull);
            size += next->size;
        }
        bool shared = next - first > 1 || first->end - first->first > 1;
        if (!shared || size < pipeline->lane->can.worth_registering ||
            !is_dense(pipeline, span->hull, size, pieces[first->first].run))
            continue;
        for (const candidate *each = first; each < next; each++) {
            for (size_t index = each->first; index < each->end; index++) {
                spans->of_piece[index] = span;
                span->end = rt_max(span->end, pieces[index].offset + pieces[index].size);
            }
        }
    }
}

/* Without memory there are none, which only costs time. */
static void plan_spans(rt_pipeline *pipeline)
{
    size_t count = layout_of(pipeline)->count;
    rt_spans *spans = calloc(1, sizeof *spans + count * (sizeof(candidate) + sizeof(rt_span *)));
    pipeline->has_planned_spans = true;
    if (!(pipeline->spans = spans))
        return;
    spans->of_piece = (rt_span **)(spans->candidates + count);
    list_candidates(pipeline, spans);
    qsort(spans->candidates, spans->count, sizeof(candidate), by_address);
    join_candidates(pipeline, spans);
}

static rt_span *span_of(rt_pipeline *pipeline, const rt_piece *piece)
{
    const rt_layout *layout = layout_of(pipeline);
    if (layout->count > 1 && !pipeline->has_planned_spans)
        plan_spans(pipeline);
    rt_span *span = pipeline->spans ? pipeline->spans->of_piece[piece - layout->pieces] : NULL;
    return span && !span->refused ? span : NULL;
}

rt_region *rt_in_place_leftover(rt_pipeline *pipeline)
{
    rt_span *span = &pipeline->segment;
    while (!span->region && pipeline->spans && pipeline->spans->count)
        span = &pipeline->spans->candidates[--pipeline->spans->count].span;
    rt_region *region = span->region;
    span->region = NULL;
    return region;
}

/* ---- Segments ---- */

static bool is_worth_segments(const rt_pipeline *pipeline, const rt_piece *piece)
{
    uint64_t worth = pipeline->lane->can.worth_registering;
    return piece->run >= worth || (piece->size >= worth && is_dense(pipeline, rt_piece_hull(piece),
                                                                    piece->size, piece->run));
}

/* Whatever the grants are, since the receiver's may be far shorter than is worth registering. */
static rt_span cut_segment(const rt_pipeline *pipeline, const rt_piece *piece, uint64_t offset)
{
    const rt_layout *layout = layout_of(pipeline);
    uint64_t end = piece->offset + piece->size;
    bool dense = is_dense(pipeline, rt_piece_hull(piece), piece->size, piece->run);
    const rt_span whole = {.hull = rt_piece_hull(piece), .end = end};
    /* A GPU's memory is dear to register, whatever its size. */
    if (dense && piece->on_gpu)
        return whole;
    char *data = NULL;
    uint64_t run = rt_layout_run(layout, offset, &data);
    uint64_t length = dense ? end - offset : run;
    /* A short end is not worth a registration, so the last segment takes it in. */
    if (length >= RT_SEGMENT + pipeline->lane->can.worth_registering)
        length = RT_SEGMENT;
    rt_buffer hull = {data, 0};
    for (uint64_t done = 0; done < length;) {
        rt_rows rows = rt_layout_rows(layout, offset + done, length - done);
        hull = rt_hull_join(hull, rt_rows_hull(rows));
        done += rows.run * rows.count;
    }
    /* With its axes out of order, every segment would reach across most of the piece. */
    if (!is_dense(pipeline, hull, 2 * length, piece->run))
        return whole;
    return (rt_span){.hull = hull, .end = offset + length};
}

static rt_span *segment_at(rt_pipeline *pipeline, const rt_piece *piece, uint64_t offset)
{
    if (offset >= pipeline->segment.end) {
        /* One is left only if the end of it was granted by another path. */
        rt_region_release(pipeline->segment.region);
        pipeline->segment = cut_segment(pipeline, piece, offset);
    }
    return &pipeline->segment;
}

/* ---- Fragments ---- */

uint64_t rt_in_place_distance(rt_pipeline *pipeline, uint64_t offset, uint64_t length)
{
    const rt_op *op = rt_pipeline_op(pipeline);
    if (rt_layout_is_flat(&op->layout) || pipeline->stages_all)
        return length;
    const rt_piece *end = op->layout.pieces + op->layout.count;
    for (const rt_piece *piece = rt_layout_piece_at(&op->layout, offset) + 1;
         piece < end && piece->offset - offset < length; piece++) {
        if (may_move_in_place(&op->layout, piece) &&
            (is_worth_segments(pipeline, piece) || is_lasting(piece, !op->sending) ||
             span_of(pipeline, piece)))
            return piece->offset - offset;
    }
    return length;
}

/* Where the pieces end that follow this one without padding, and lie in the region too. */
static uint64_t end_within(const rt_piece *piece, const rt_region *region, uint64_t limit)
{
    uint64_t end = piece->offset + piece->size;
    for (int count = 1; count < RT_MOST_EXTENTS && end < limit; count++) {
        piece++;
        if (piece->offset != end || piece->run < RT_SHORTEST_RUN ||
            !rt_buffer_covers(region->buffer, rt_piece_hull(piece)))
            break;
        end += piece->size;
    }
    return rt_min(end, limit);
}

static rt_region *hold_span(const rt_pipeline *pipeline, rt_span *span)
{
    bool writing = !rt_pipeline_op(pipeline)->sending;
    if (!span->region &&
        (span->region = rt_region_borrow(span->hull.data, span->hull.capacity, writing)))
        span->region->gpu = rt_pipeline_gpu(pipeline);
    return span->region ? rt_region_hold(span->region) : NULL;
}

bool rt_in_place_take(rt_pipeline *pipeline, rt_fragment *fragment)
{
    const rt_op *op = rt_pipeline_op(pipeline);
    const rt_layout *layout = &op->layout;
    uint64_t offset = fragment->offset, limit = offset + fragment->length;
    bool flat = rt_layout_is_flat(layout);
    const rt_piece whole = {
        .data = layout->flat, .size = layout->size, .run = layout->size, .on_gpu = layout->on_gpu};
    const rt_piece *piece = flat ? &whole : rt_layout_piece_at(layout, offset);
    /* A small tensor's pool buffer is freed without being deregistered. */
    if (pipeline->stages_all || layout->size <= RT_SMALL_SIZE ||
        !may_move_in_place(layout, piece) || offset >= piece->offset + piece->size)
        return false;
    rt_region *region = pipeline->payload->region ? rt_region_hold(pipeline->payload->region)
                        : flat                    ? NULL
                                                  : find_lasting(piece, !op->sending);
    rt_span *span = region ? NULL : span_of(pipeline, piece);
    if (!region && !span && is_worth_segments(pipeline, piece))
        span = segment_at(pipeline, piece, offset);
    if (!region && !(span && (region = hold_span(pipeline, span))))
        return false;
    fragment->length = end_within(piece, region, span ? rt_min(limit, span->end) : limit) - offset;
    if (!op->sending)
        fragment->length = rt_scatter_reach(layout, offset, fragment->length);
    fragment->span = span;
    fragment->memory = (rt_memory){.region = region};
    rt_layout_run(layout, offset, &fragment->memory.data);
    return true;
}
