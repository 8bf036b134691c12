/*
 * On the wire a catalog is a description's length, that description, and then for each position a
 * twin and a box. All of those numbers have 64 bits.
 */
#include "publish/catalog.h"

#include <stdlib.h>

#include "base/bytes.h"
#include "base/error.h"
#include "base/table.h"
#include "memory/description.h"

enum {
    WORD = sizeof(int64_t)
};

static rt_catalog *allocate(size_t length)
{
    rt_catalog *catalog = malloc(sizeof *catalog + length);
    if (catalog)
        *catalog = (rt_catalog){.references = 1, .length = length};
    return catalog;
}

rt_catalog *rt_catalog_copy(rt_bytes bytes)
{
    rt_catalog *catalog = allocate(bytes.length);
    if (catalog)
        rt_bytes_put(&(char *){catalog->bytes}, bytes);
    return catalog;
}

rt_catalog *rt_catalog_hold(rt_catalog *catalog)
{
    catalog->references++;
    return catalog;
}

void rt_catalog_release(rt_catalog *catalog)
{
    if (catalog && --catalog->references == 0) {
        free(catalog->holdings);
        free(catalog);
    }
}

/* ---- Writing ---- */

static void write_boxes(const rt_value *value, char *to)
{
    static const int64_t origin[RT_MAX_DIMENSIONS];
    for (size_t position = 0; position < value->tensor.count; position++) {
        const rt_part *part = &value->tensor.parts[position];
        const rt_placement *placement = &value->placements[position];
        rt_store(to, WORD, placement->twin);
        to += WORD;
        size_t length = WORD * part->dimensions;
        rt_bytes_put(&to, (rt_bytes){(const char *)(placement->offset ?: origin), length});
        rt_bytes_put(&to, (rt_bytes){(const char *)part->shape, length});
    }
}

static rt_status write_catalog(const rt_value *value, rt_part *wholes, rt_catalog **made,
                               rt_error *error)
{
    rt_tensor whole = value->tensor;
    size_t length, numbers = 0;
    for (size_t position = 0; position < whole.count; position++) {
        wholes[position] = whole.parts[position];
        if (value->placements[position].offset)
            wholes[position].shape = value->placements[position].shape;
        numbers += 1 + 2 * wholes[position].dimensions;
    }
    whole.parts = wholes;
    if (rt_description_measure(&whole, &length, error) != RT_OK)
        return RT_INVALID;
    if (!(*made = allocate(WORD + length + WORD * numbers)))
        return RT_NO_MEMORY;
    rt_store((*made)->bytes, WORD, length);
    write_boxes(value, (*made)->bytes + WORD + length);
    rt_status status = rt_description_write(&whole, (*made)->bytes + WORD, error);
    if (status == RT_OK && (status = rt_catalog_parse(*made)) == RT_INVALID)
        rt_fail(error, status, "a shard does not lie within its tensor");
    return status;
}

rt_catalog *rt_catalog_make(const rt_value *value, rt_status *status, rt_error *error)
{
    rt_catalog *catalog = NULL;
    rt_part *wholes = malloc(value->tensor.count * sizeof *wholes + 1);
    *status = wholes ? write_catalog(value, wholes, &catalog, error) : RT_NO_MEMORY;
    free(wholes);
    if (*status == RT_OK)
        return catalog;
    if (*status == RT_NO_MEMORY)
        rt_fail(error, RT_NO_MEMORY, "no memory to list %zu tensors", value->tensor.count);
    rt_catalog_release(catalog);
    return NULL;
}

/* ---- Parsing ---- */

/* Returns the end of the shapes, which it puts in `numbers`. */
static int64_t *read_description(rt_catalog *catalog, int64_t *numbers)
{
    rt_reader reader;
    rt_reader_open(&reader, catalog->description);
    for (size_t index = 0; rt_reader_next(&reader); index++) {
        const rt_part *part = &reader.part;
        catalog->order[index] = (uint32_t)reader.position;
        catalog->holdings[reader.position] = (rt_holding){
            .name = part->name,
            .shape = memcpy(numbers, part->shape, WORD * part->dimensions),
            .dtype = (uint8_t)part->dtype,
            .dimensions = (uint8_t)part->dimensions,
        };
        numbers += part->dimensions;
    }
    return numbers;
}

static bool read_boxes(rt_catalog *catalog, const int64_t *numbers)
{
    for (size_t position = 0; position < catalog->count; position++) {
        rt_holding *holding = &catalog->holdings[position];
        uint64_t twin = (uint64_t)*numbers++;
        holding->twin = (uint32_t)twin;
        if (twin > position || catalog->holdings[twin].twin != twin)
            return false;
        holding->start = numbers;
        holding->extent = numbers + holding->dimensions;
        numbers += 2 * holding->dimensions;
        for (unsigned axis = 0; axis < holding->dimensions; axis++) {
            if (holding->start[axis] < 0 || holding->extent[axis] < 0 ||
                holding->extent[axis] > holding->shape[axis] - holding->start[axis])
                return false;
        }
    }
    return true;
}

rt_status rt_catalog_parse(rt_catalog *catalog)
{
    if (catalog->length < WORD || rt_load(catalog->bytes, WORD) > catalog->length - WORD)
        return RT_INVALID;
    rt_bytes description = {catalog->bytes + WORD, rt_load(catalog->bytes, WORD)};
    rt_reader reader;
    size_t axes = 0;
    for (rt_reader_open(&reader, description); rt_reader_next(&reader);)
        axes += reader.part.dimensions;
    size_t count = reader.count, boxes = WORD * (count + 2 * axes);
    if (!rt_description_check(description, reader.offset + reader.size) ||
        catalog->length - WORD - description.length != boxes)
        return RT_INVALID;

    size_t size = count * (sizeof(rt_holding) + sizeof(uint32_t)) + WORD * axes + boxes;
    if (!(catalog->holdings = malloc(size + 1)))
        return RT_NO_MEMORY;
    int64_t *numbers = (int64_t *)(catalog->holdings + count);
    catalog->order = (uint32_t *)(numbers + axes + boxes / WORD);
    catalog->count = count;
    catalog->form = reader.form;
    catalog->description = description;
    catalog->footprint = sizeof *catalog + catalog->length + size;
    for (size_t word = 0; word < 2; word++)
        catalog->digest.words[word] = rt_hash_bytes(word, catalog->bytes, catalog->length);
    numbers = read_description(catalog, numbers);
    if (read_boxes(catalog, memcpy(numbers, description.data + description.length, boxes)))
        return RT_OK;
    free(catalog->holdings);
    catalog->holdings = NULL;
    return RT_INVALID;
}
