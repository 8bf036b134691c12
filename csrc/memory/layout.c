#include "memory/layout.h"

#include <stdlib.h>

#include "base/bytes.h"
#include "memory/copy_threads.h"

/* Merges the axes that are adjacent in memory, so that copies are as long as can be. */
static void fold_axes(rt_piece *piece, const rt_part *part, int64_t rows)
{
    piece->run = part->strides && piece->size ? rt_dtype_size(part->dtype) : piece->size;
    piece->axis_count = 0;
    if (piece->run == piece->size)
        return;
    for (unsigned index = part->dimensions; index-- > 0;) {
        rt_axis axis = {index ? part->shape[index] : rows, part->strides[index]};
        rt_axis *inner = piece->axis_count ? &piece->axes[piece->axis_count - 1] : NULL;
        if (axis.extent == 1)
            continue;
        if (!inner && axis.stride == (int64_t)piece->run)
            piece->run *= (uint64_t)axis.extent;
        else if (inner && axis.stride == inner->stride * inner->extent)
            inner->extent *= axis.extent;
        else
            piece->axes[piece->axis_count++] = axis;
    }
}

/* Cuts a tensor into pieces: one for each part, or for each series of consecutive `rows`. */
typedef struct cutter {
    const rt_tensor *tensor;
    rt_reader reader;
    int64_t row; /* the first of this part that is in no piece yet, or 0 between parts */
} cutter;

static void cutter_open(cutter *self, const rt_tensor *tensor, rt_bytes description)
{
    self->tensor = tensor;
    self->row = 0;
    rt_reader_open(&self->reader, description);
}

static bool cut(cutter *self, rt_piece *piece, rt_axis *axes)
{
    const rt_reader *reader = &self->reader;
    if (!self->row && !rt_reader_next(&self->reader))
        return false;
    const rt_part *part = &self->tensor->parts[reader->position];
    int64_t rows = part->dimensions ? part->shape[0] : 1;
    *piece = (rt_piece){part->data, reader->offset, reader->size, .continues = self->row != 0,
                        .axes = axes};
    if (part->rows && reader->size) {
        uint64_t row_size = reader->size / (uint64_t)rows;
        int64_t first = self->row, end = first + 1;
        while (end < rows && part->rows[end] == part->rows[end - 1] + 1)
            end++;
        self->row = end < rows ? end : 0;
        rows = end - first;
        piece->data += part->rows[first] * part->strides[0];
        piece->offset += (uint64_t)first * row_size;
        piece->size = (uint64_t)rows * row_size;
    }
    fold_axes(piece, part, rows);
    return true;
}

bool rt_layout_init(rt_layout *layout, const rt_tensor *tensor, rt_bytes description)
{
    *layout = (rt_layout){0};
    if (tensor->count == 0)
        return true;
    if (tensor->count == 1 && !tensor->parts->strides) {
        *layout = rt_layout_flat(tensor->parts->data, rt_dtype_size(tensor->parts->dtype));
        for (unsigned index = 0; index < tensor->parts->dimensions; index++)
            layout->size *= (uint64_t)tensor->parts->shape[index];
        return true;
    }
    cutter cutter;
    rt_piece piece = {0};
    rt_axis scratch[RT_MAX_DIMENSIONS];
    size_t count = 0, axis_count = 0;
    for (cutter_open(&cutter, tensor, description); cut(&cutter, &piece, scratch); count++)
        axis_count += piece.axis_count;
    if (count <= 1 && axis_count == 0) {
        *layout = rt_layout_flat(piece.data, piece.size);
        return true;
    }

    if (!(layout->pieces = malloc(count * sizeof(rt_piece) + axis_count * sizeof(rt_axis))))
        return false;
    layout->size = piece.offset + piece.size;
    rt_axis *axes = (rt_axis *)(layout->pieces + count);
    for (cutter_open(&cutter, tensor, description); cut(&cutter, &piece, axes);) {
        axes += piece.axis_count;
        layout->pieces[layout->count++] = piece;
    }
    return true;
}

void rt_layout_free(rt_layout *layout)
{
    free(layout->pieces);
    *layout = (rt_layout){0};
}

const rt_piece *rt_layout_piece_at(const rt_layout *layout, uint64_t offset)
{
    size_t low = 0;
    size_t high = layout->count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        if (layout->pieces[middle].offset <= offset)
            low = middle;
        else
            high = middle;
    }
    return &layout->pieces[low];
}

static char *address_of_run(const rt_piece *piece, uint64_t run_index)
{
    char *address = piece->data;
    for (unsigned index = 0; index < piece->axis_count; index++) {
        const rt_axis *axis = &piece->axes[index];
        address += (int64_t)(run_index % (uint64_t)axis->extent) * axis->stride;
        run_index /= (uint64_t)axis->extent;
    }
    return address;
}

static inline void copy_each(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                             size_t run, uint64_t count)
{
    for (int64_t index = 0; index < (int64_t)count; index++)
        memcpy(to + index * to_stride, from + index * from_stride, run);
}

/* A constant length turns memcpy into a single move. */
static void copy_runs(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                      size_t run, uint64_t count)
{
    if (run == 1)
        copy_each(to, to_stride, from, from_stride, 1, count);
    else if (run == 2)
        copy_each(to, to_stride, from, from_stride, 2, count);
    else if (run == 4)
        copy_each(to, to_stride, from, from_stride, 4, count);
    else if (run == 8)
        copy_each(to, to_stride, from, from_stride, 8, count);
    else
        copy_each(to, to_stride, from, from_stride, run, count);
}

rt_rows rt_piece_rows(const rt_piece *piece, uint64_t offset, uint64_t length)
{
    if (!piece->axis_count)
        return (rt_rows){piece->data + offset, rt_min(piece->size - offset, length), 1, 0,
                         piece->on_gpu};
    uint64_t run_index = offset / piece->run;
    uint64_t within = offset % piece->run;
    rt_rows rows = {address_of_run(piece, run_index) + within, rt_min(piece->run - within, length),
                    1, 0, piece->on_gpu};
    if (rows.run == piece->run) {
        uint64_t extent = (uint64_t)piece->axes[0].extent;
        rows.count = rt_min(extent - run_index % extent, length / rows.run);
        rows.stride = piece->axes[0].stride;
    }
    return rows;
}

static void write_rows(rt_rows rows, const char *packed, uint64_t burst)
{
    if (rows.run < RT_SHORTEST_UNCACHED) {
        copy_runs(rows.data, rows.stride, packed, (int64_t)rows.run, rows.run, rows.count);
        return;
    }
    for (uint64_t index = 0; index < rows.count; index++)
        rt_copy_unfenced(rows.data + (int64_t)index * rows.stride, packed + index * rows.run,
                         rows.run, burst);
}

static void copy_piece(const rt_piece *piece, uint64_t offset, char *packed, size_t length,
                       bool reading, uint64_t burst)
{
    while (length) {
        rt_rows rows = rt_piece_rows(piece, offset, length);
        if (reading)
            copy_runs(packed, (int64_t)rows.run, rows.data, rows.stride, rows.run, rows.count);
        else
            write_rows(rows, packed, burst);
        packed += rows.run * rows.count;
        offset += rows.run * rows.count;
        length -= rows.run * rows.count;
    }
}

static void copy_pieces(const rt_layout *layout, uint64_t offset, char *packed, size_t length,
                        bool reading)
{
    const rt_piece *piece = rt_layout_piece_at(layout, offset);
    while (length) {
        uint64_t step;
        if (offset < piece->offset) {
            step = rt_min(piece->offset - offset, length);
            if (reading)
                memset(packed, 0, step);
        } else if (offset < piece->offset + piece->size) {
            step = rt_min(piece->offset + piece->size - offset, length);
            copy_piece(piece, offset - piece->offset, packed, step, reading, layout->size);
        } else {
            piece++;
            continue;
        }
        packed += step;
        offset += step;
        length -= step;
    }
}

void rt_layout_read(const rt_layout *layout, uint64_t offset, char *to, size_t length)
{
    if (!rt_layout_is_flat(layout))
        copy_pieces(layout, offset, to, length, true);
    else if (length)
        memcpy(to, layout->flat + offset, length);
}

void rt_layout_write(const rt_layout *layout, uint64_t offset, const char *from, size_t length)
{
    if (!rt_layout_is_flat(layout)) {
        copy_pieces(layout, offset, (char *)from, length, false);
        rt_copy_fence(layout->size);
    } else if (length) {
        rt_copy(layout->flat + offset, from, length, layout->size);
    }
}

uint64_t rt_layout_run(const rt_layout *layout, uint64_t offset, char **data)
{
    if (offset >= layout->size)
        return 0;
    if (rt_layout_is_flat(layout)) {
        *data = layout->flat + offset;
        return layout->size - offset;
    }
    const rt_piece *piece = rt_layout_piece_at(layout, offset);
    offset -= piece->offset;
    if (offset >= piece->size)
        return 0;
    *data = address_of_run(piece, offset / piece->run) + offset % piece->run;
    return piece->run - offset % piece->run;
}

rt_rows rt_layout_rows(const rt_layout *layout, uint64_t offset, uint64_t length)
{
    if (rt_layout_is_flat(layout))
        return (rt_rows){layout->flat + offset, length, 1, 0, layout->on_gpu};
    const rt_piece *piece = rt_layout_piece_at(layout, offset);
    uint64_t end = piece->offset + piece->size;
    if (offset >= end)
        return (rt_rows){.run = rt_min(piece[1].offset - offset, length), .count = 1};
    return rt_piece_rows(piece, offset - piece->offset, rt_min(end - offset, length));
}

uint64_t rt_layout_list(const rt_layout *layout, uint64_t offset, uint64_t length, char *padding,
                        struct iovec *runs, size_t *count)
{
    if (rt_layout_is_flat(layout)) {
        *runs = (struct iovec){layout->flat + offset, length};
        *count = 1;
        return length;
    }
    const rt_piece *piece = rt_layout_piece_at(layout, offset);
    size_t most = *count;
    uint64_t listed = 0;
    for (*count = 0; listed < length && *count < most;) {
        uint64_t at = offset + listed;
        while (at >= piece->offset + piece->size)
            piece++;
        rt_rows rows =
            at < piece->offset
                ? (rt_rows){padding, rt_min(piece->offset - at, length - listed), .count = 1}
                : rt_piece_rows(piece, at - piece->offset, length - listed);
        for (int64_t index = 0; index < (int64_t)rows.count && *count < most; index++) {
            runs[(*count)++] = (struct iovec){rows.data + index * rows.stride, rows.run};
            listed += rows.run;
        }
    }
    return listed;
}

uint64_t rt_layout_mean_run(const rt_layout *layout)
{
    uint64_t runs = 0;
    for (size_t index = 0; index < layout->count; index++) {
        const rt_piece *piece = &layout->pieces[index];
        runs += piece->axis_count ? piece->size / piece->run : 1;
    }
    return layout->size / rt_max(runs, 1);
}

/* ---- Hulls ---- */

static rt_buffer repeat(rt_buffer hull, int64_t count, int64_t stride)
{
    int64_t reach = (count - 1) * stride;
    return (rt_buffer){hull.data + (reach < 0 ? reach : 0), hull.capacity + (uint64_t)llabs(reach)};
}

rt_buffer rt_piece_hull(const rt_piece *piece)
{
    rt_buffer hull = {piece->data, piece->run};
    for (unsigned index = 0; index < piece->axis_count; index++)
        hull = repeat(hull, piece->axes[index].extent, piece->axes[index].stride);
    return hull;
}

rt_buffer rt_rows_hull(rt_rows rows)
{
    return repeat((rt_buffer){rows.data, rows.run}, (int64_t)rows.count, rows.stride);
}

rt_buffer rt_hull_join(rt_buffer one, rt_buffer other)
{
    uint64_t start = rt_min((uintptr_t)one.data, (uintptr_t)other.data);
    uint64_t end =
        rt_max((uintptr_t)one.data + one.capacity, (uintptr_t)other.data + other.capacity);
    return (rt_buffer){(char *)(uintptr_t)start, end - start};
}

rt_pieces rt_layout_array(const rt_layout *layout, const rt_piece *first)
{
    rt_pieces array = {first + 1, rt_piece_hull(first), first->size};
    for (; array.end < layout->pieces + layout->count && array.end->continues; array.end++) {
        array.hull = rt_hull_join(array.hull, rt_piece_hull(array.end));
        array.size += array.end->size;
    }
    return array;
}
