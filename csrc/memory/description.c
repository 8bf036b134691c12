#include "memory/description.h"

#include <stdlib.h>

#include "base/bytes.h"
#include "base/error.h"

enum {
    HEAD = 8,      /* form, count */
    PART_HEAD = 4, /* dtype, dimensions, length of the name */
    POSITION = 4,
    STRUCTURE_LENGTH = 4,
    PART_ALIGNMENT = 64,
};

static const uint64_t largest_payload = (uint64_t)1 << 62;

static const struct {
    const char *name;
    size_t size;
} dtypes[RT_DTYPE_COUNT] = {
    {"bool", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"float16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex64", 8},
    {"complex128", 16},
    {"bfloat16", 2},
    {"complex32", 4},
    {"float80", 16},
    {"complex160", 32},
    {"float128", 16},
    {"complex256", 32},
    {"float8_e3m4", 1},
    {"float8_e4m3", 1},
    {"float8_e4m3b11fnuz", 1},
    {"float8_e4m3fn", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
    {"float4_e2m1fn", 1},
    {"float6_e2m3fn", 1},
    {"float6_e3m2fn", 1},
    {"int2", 1},
    {"int4", 1},
    {"uint2", 1},
    {"uint4", 1},
};

const char *rt_dtype_name(unsigned code)
{
    code &= ~(unsigned)RT_BIG_ENDIAN;
    return code < RT_DTYPE_COUNT ? dtypes[code].name : NULL;
}

size_t rt_dtype_size(unsigned code)
{
    code &= ~(unsigned)RT_BIG_ENDIAN;
    return code < RT_DTYPE_COUNT ? dtypes[code].size : 0;
}

/* Zero extents are left out of the bound, as array libraries refuse such shapes too. */
static bool size_of(const rt_part *part, uint64_t *size)
{
    uint64_t product = rt_dtype_size(part->dtype);
    bool empty = false;
    if (product == 0 || (product == 1 && part->dtype & RT_BIG_ENDIAN))
        return false;
    for (unsigned index = 0; index < part->dimensions; index++) {
        int64_t extent = part->shape[index];
        empty |= extent == 0;
        if (extent < 0 || __builtin_mul_overflow(product, rt_max((uint64_t)extent, 1), &product))
            return false;
    }
    *size = empty ? 0 : product;
    return product <= largest_payload;
}

static bool has_names(rt_form form)
{
    return form == RT_MAPPING || form == RT_TREE;
}

static bool count_suits(rt_form form, size_t count)
{
    return has_names(form) ? count <= RT_MAX_PARTS : count == (form == RT_ARRAY);
}

int rt_compare_names(rt_bytes left, rt_bytes right)
{
    size_t shared = rt_min(left.length, right.length);
    int order = shared ? memcmp(left.data, right.data, shared) : 0;
    return order ? order : (left.length > right.length) - (left.length < right.length);
}

/* ---- Writing ---- */

static rt_status check_part(const rt_part *part, uint64_t *total, rt_error *error)
{
    uint64_t size;
    if (part->dimensions > RT_MAX_DIMENSIONS)
        return rt_fail(error, RT_INVALID, "a tensor has %u dimensions; the limit is %d",
                       part->dimensions, RT_MAX_DIMENSIONS);
    if (part->name.length > RT_MAX_PART_NAME)
        return rt_fail(error, RT_INVALID, "a name in the mapping has %zu bytes; the limit is %d",
                       part->name.length, RT_MAX_PART_NAME);
    if (!size_of(part, &size) || (*total += size + PART_ALIGNMENT) > largest_payload)
        return rt_fail(error, RT_INVALID, "a tensor has an impossible dtype or shape");
    return RT_OK;
}

rt_status rt_description_measure(const rt_tensor *tensor, size_t *length, rt_error *error)
{
    if (!count_suits(tensor->form, tensor->count))
        return rt_fail(error, RT_INVALID, "the mapping has %zu tensors; the limit is %d",
                       tensor->count, RT_MAX_PARTS);
    uint64_t total = 0;
    *length = HEAD + (tensor->form == RT_TREE ? tensor->structure.length + STRUCTURE_LENGTH : 0);
    for (size_t index = 0; index < tensor->count; index++) {
        const rt_part *part = &tensor->parts[index];
        if (check_part(part, &total, error) != RT_OK)
            return RT_INVALID;
        *length += PART_HEAD + 8 * (size_t)part->dimensions;
        if (has_names(tensor->form))
            *length += part->name.length + POSITION;
    }
    if (*length > RT_MAX_DESCRIPTION)
        return rt_fail(error, RT_INVALID, "the %s take %zu bytes; the limit is %d",
                       tensor->form == RT_TREE ? "tree's paths, shapes and plain values"
                                               : "mapping's names and shapes",
                       *length, RT_MAX_DESCRIPTION);
    return RT_OK;
}

static char *write_part(char *to, const rt_part *part, rt_bytes name)
{
    rt_store(to, 1, part->dtype);
    rt_store(to + 1, 1, part->dimensions);
    rt_store(to + 2, 2, name.length);
    to += PART_HEAD;
    rt_bytes_put(&to, (rt_bytes){(const char *)part->shape, 8 * (size_t)part->dimensions});
    rt_bytes_put(&to, name);
    return to;
}

static int compare_parts(const void *left, const void *right)
{
    return rt_compare_names((*(const rt_part *const *)left)->name,
                            (*(const rt_part *const *)right)->name);
}

/* Sorting by name lets two mappings be compared as bytes, whatever their order. */
static rt_status write_mapping(const rt_tensor *tensor, char *to, rt_error *error)
{
    const rt_part **sorted = malloc((tensor->count + 1) * sizeof *sorted);
    if (!sorted)
        return rt_fail(error, RT_NO_MEMORY, "no memory to describe the mapping");
    for (size_t index = 0; index < tensor->count; index++)
        sorted[index] = &tensor->parts[index];
    qsort(sorted, tensor->count, sizeof *sorted, compare_parts);

    rt_status status = RT_OK;
    for (size_t index = 0; index < tensor->count; index++) {
        if (index && compare_parts(&sorted[index - 1], &sorted[index]) == 0)
            status = rt_fail(error, RT_INVALID, "two tensors in the mapping have one name");
        to = write_part(to, sorted[index], sorted[index]->name);
    }
    for (size_t index = 0; index < tensor->count; index++)
        rt_store(to + index * POSITION, POSITION, (uint64_t)(sorted[index] - tensor->parts));
    free(sorted);
    if (tensor->form == RT_TREE) {
        to += tensor->count * POSITION;
        rt_bytes_put(&to, tensor->structure);
        rt_store(to, STRUCTURE_LENGTH, tensor->structure.length);
    }
    return status;
}

rt_status rt_description_write(const rt_tensor *tensor, char *to, rt_error *error)
{
    rt_store(to, 4, tensor->form);
    rt_store(to + 4, 4, tensor->count);
    if (has_names(tensor->form))
        return write_mapping(tensor, to + HEAD, error);
    if (tensor->form == RT_ARRAY)
        write_part(to + HEAD, tensor->parts, (rt_bytes){0});
    return RT_OK;
}

/* ---- Reading ---- */

/* Takes a tree's structure off the end of its description. */
static bool split_structure(rt_bytes *description, rt_bytes *structure)
{
    if (description->length < HEAD + STRUCTURE_LENGTH)
        return false;
    description->length -= STRUCTURE_LENGTH;
    size_t length = rt_load(description->data + description->length, STRUCTURE_LENGTH);
    if (length > description->length - HEAD)
        return false;
    description->length -= length;
    *structure = (rt_bytes){description->data + description->length, length};
    return true;
}

bool rt_reader_open(rt_reader *reader, rt_bytes description)
{
    reader->count = 0;
    reader->index = 0;
    reader->offset = 0;
    reader->size = 0;
    reader->structure = (rt_bytes){0};
    if (description.length < HEAD || rt_load(description.data, 4) > RT_TREE)
        return false;
    reader->form = (rt_form)rt_load(description.data, 4);
    if (reader->form == RT_TREE && !split_structure(&description, &reader->structure))
        return false;
    size_t count = rt_load(description.data + 4, 4);
    size_t positions = has_names(reader->form) ? count * POSITION : 0;
    if (!count_suits(reader->form, count) || positions > description.length - HEAD)
        return false;
    reader->count = count;
    reader->cursor = description.data + HEAD;
    reader->end = description.data + description.length - positions;
    return true;
}

bool rt_reader_next(rt_reader *reader)
{
    if (reader->index == reader->count || reader->end - reader->cursor < PART_HEAD)
        return false;
    rt_part *part = &reader->part;
    *part = (rt_part){
        .dtype = (unsigned)rt_load(reader->cursor, 1),
        .dimensions = (unsigned)rt_load(reader->cursor + 1, 1),
        .name.length = rt_load(reader->cursor + 2, 2),
        .shape = reader->extents,
    };
    const char *shape = reader->cursor + PART_HEAD;
    size_t shape_length = 8 * (size_t)part->dimensions;
    if (part->dimensions > RT_MAX_DIMENSIONS ||
        shape_length + part->name.length > (size_t)(reader->end - shape))
        return false;
    for (unsigned index = 0; index < part->dimensions; index++)
        reader->extents[index] = (int64_t)rt_load(shape + 8 * index, 8);
    part->name.data = shape + shape_length;

    reader->offset = rt_round_up(reader->offset + reader->size, PART_ALIGNMENT);
    if (!size_of(part, &reader->size) || reader->offset + reader->size > largest_payload)
        return false;
    reader->position = 0;
    if (has_names(reader->form))
        reader->position = rt_load(reader->end + reader->index * POSITION, POSITION);
    reader->cursor = part->name.data + part->name.length;
    reader->index++;
    return true;
}

/*
 * Whoever rebuilds a mapping in its order counts on every position being filled once. Checking a
 * range of them at a time needs no allocation, whose failure would be blamed on the peer.
 */
static bool positions_are_distinct(const rt_reader *reader)
{
    uint8_t taken[8192];
    for (size_t first = 0; reader->count > 1 && first < reader->count; first += 8 * sizeof taken) {
        size_t range = rt_min(reader->count - first, 8 * sizeof taken);
        memset(taken, 0, (range + 7) / 8);
        for (size_t index = 0; index < reader->count; index++) {
            uint64_t bit = rt_load(reader->end + index * POSITION, POSITION) - first;
            if (bit >= range)
                continue;
            if (taken[bit / 8] >> bit % 8 & 1)
                return false;
            taken[bit / 8] |= (uint8_t)(1 << bit % 8);
        }
    }
    return true;
}

bool rt_description_check(rt_bytes description, uint64_t size)
{
    rt_reader reader;
    if (!rt_reader_open(&reader, description))
        return false;
    size_t longest_name = has_names(reader.form) ? RT_MAX_PART_NAME : 0;
    rt_bytes previous = {0};
    while (rt_reader_next(&reader)) {
        if (reader.part.name.length > longest_name || reader.position >= reader.count)
            return false;
        if (reader.index > 1 && rt_compare_names(previous, reader.part.name) >= 0)
            return false;
        previous = reader.part.name;
    }
    return reader.index == reader.count && reader.cursor == reader.end &&
           reader.offset + reader.size == size && positions_are_distinct(&reader) &&
           (reader.form != RT_TREE || rt_structure_check(reader.structure, reader.count));
}

/* What counts in comparing: all that comes before the positions and the structure. */
static rt_bytes compared(rt_bytes description)
{
    rt_reader reader;
    if (has_names((rt_form)rt_load(description.data, 4)) && rt_reader_open(&reader, description))
        description.length = (size_t)(reader.end - description.data);
    return description;
}

bool rt_description_equal(rt_bytes left, rt_bytes right)
{
    return rt_bytes_equal(compared(left), compared(right));
}

bool rt_description_is_tree(rt_bytes description)
{
    return rt_load(description.data, 4) == RT_TREE;
}

bool rt_description_is_dead(rt_bytes description)
{
    return rt_load(description.data, 4) == RT_DEAD;
}

bool rt_description_within(rt_bytes description, uint64_t allowed)
{
    rt_reader reader;
    rt_reader_open(&reader, description);
    while (rt_reader_next(&reader)) {
        if (!(allowed >> (reader.part.dtype & ~(unsigned)RT_BIG_ENDIAN) & 1))
            return false;
    }
    return true;
}
