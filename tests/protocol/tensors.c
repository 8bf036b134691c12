#include "tensors.h"

#include <stdlib.h>
#include <string.h>

#include "heap.h"
#include "memory/description.h"

enum {
    INT32 = 3,
    FLOAT32 = 10,
    LONGEST_DESCRIPTION = 128,
};

static const uint32_t unwritten = 0xeeeeeeee;

typedef struct matrix {
    const char *name;
    unsigned dtype;
    int64_t shape[2];
} matrix;

static const struct {
    const char *name;
    rt_form form;
    size_t count;
    matrix parts[MAX_PARTS];
} kinds[] = {
    [SMALL] = {"small", RT_ARRAY, 1, {{"", FLOAT32, {2, 2}}}},
    [SMALL_INTEGERS] = {"small integers", RT_ARRAY, 1, {{"", INT32, {2, 2}}}},
    [SMALL_MAPPING] = {"small mapping",
                       RT_MAPPING,
                       1,
                       {{"a name too long to be kept inline", FLOAT32, {1, 3}}}},
    [EMPTY] = {"empty", RT_ARRAY, 1, {{"", FLOAT32, {0, 3}}}},
    [DEAD] = {"dead", RT_DEAD, 0, {{0}}},
    [LARGE] = {"large", RT_ARRAY, 1, {{"", FLOAT32, {4, 6}}}},
    [LARGE_INTEGERS] = {"large integers", RT_ARRAY, 1, {{"", INT32, {4, 6}}}},
    [LARGER] = {"larger", RT_ARRAY, 1, {{"", FLOAT32, {5, 8}}}},
    [LARGE_MAPPING] = {"large mapping",
                       RT_MAPPING,
                       3,
                       {{"b", FLOAT32, {1, 5}}, {"c", FLOAT32, {0, 1}}, {"a", INT32, {3, 2}}}},
    [POOL] = {.name = "pool"},
    [POOL_OF_FLOATS] = {.name = "pool of floats"},
};

static size_t spacing(const tensor *made)
{
    return made->scattered ? 2 : 1;
}

static size_t slot_count(const tensor *made, size_t part)
{
    const int64_t *shape = kinds[made->kind].parts[part].shape;
    return (size_t)(shape[0] * shape[1]) * spacing(made);
}

static uint32_t slot_value(const tensor *made, int mark, size_t part, size_t slot)
{
    if (mark == BLANK || slot % spacing(made))
        return unwritten;
    /* The mark is in both halves, as a piece of payload may end inside an element. */
    return (uint32_t)mark * 0x1000001u | (uint32_t)(part << 16 | slot / spacing(made) << 8);
}

static void describe(tensor *made, const rt_tensor *view)
{
    rt_error error;
    size_t length;
    if (rt_description_measure(view, &length, &error) != RT_OK)
        abort();
    char *description = malloc(length);
    made->description = (rt_bytes){description, length};
    if (rt_description_write(view, description, &error) != RT_OK ||
        !rt_layout_init(&made->layout, view, made->description))
        abort();
}

void tensor_init(tensor *made, tensor_kind kind, bool scattered, int mark)
{
    *made = (tensor){.kind = kind, .scattered = scattered};
    size_t count = kinds[kind].count;
    rt_part parts[MAX_PARTS];
    int64_t strides[MAX_PARTS][2];
    for (size_t part = 0; part < count; part++) {
        const matrix *form = &kinds[kind].parts[part];
        size_t slots = slot_count(made, part);
        made->elements[part] = malloc(slots * sizeof(uint32_t));
        for (size_t slot = 0; slot < slots; slot++)
            made->elements[part][slot] = slot_value(made, mark, part, slot);
        strides[part][1] = 2 * sizeof(uint32_t);
        strides[part][0] = strides[part][1] * form->shape[1];
        parts[scattered ? count - 1 - part : part] = (rt_part){
            .name = {form->name, strlen(form->name)},
            .data = made->elements[part],
            .dtype = form->dtype,
            .dimensions = 2,
            .shape = form->shape,
            .strides = scattered ? strides[part] : NULL,
        };
    }
    heap_sheltered = true;
    describe(made, &(rt_tensor){.form = kinds[kind].form, .count = count, .parts = parts});
    heap_sheltered = false;
}

void tensor_free(tensor *made)
{
    for (size_t part = 0; part < MAX_PARTS; part++)
        free(made->elements[part]);
    free((char *)made->description.data);
    rt_layout_free(&made->layout);
}

int tensor_mark(const tensor *made)
{
    if (made->layout.size == 0)
        return BLANK;
    uint32_t first = made->elements[0][0];
    int mark = first == unwritten ? BLANK : (int)(first >> 24);
    for (size_t part = 0; part < kinds[made->kind].count; part++) {
        size_t slots = slot_count(made, part);
        for (size_t slot = 0; slot < slots; slot++) {
            if (made->elements[part][slot] != slot_value(made, mark, part, slot))
                return TORN;
        }
    }
    return mark;
}

const char *kind_name(tensor_kind kind)
{
    return kinds[kind].name;
}

rt_bytes kind_description(tensor_kind kind)
{
    static char texts[KIND_COUNT][LONGEST_DESCRIPTION];
    static size_t lengths[KIND_COUNT];
    if (lengths[kind] == 0) {
        tensor model;
        tensor_init(&model, kind, false, BLANK);
        lengths[kind] = model.description.length;
        memcpy(texts[kind], model.description.data, lengths[kind]);
        tensor_free(&model);
    }
    return (rt_bytes){texts[kind], lengths[kind]};
}

tensor_kind kind_described(rt_bytes description)
{
    tensor_kind kind = 0;
    while (kind < KIND_COUNT && !rt_description_equal(description, kind_description(kind)))
        kind++;
    return kind;
}

uint64_t kind_dtypes(tensor_kind wanted)
{
    return wanted == POOL_OF_FLOATS ? (uint64_t)1 << FLOAT32 : RT_ALL_DTYPES;
}

bool kind_accepts(tensor_kind wanted, tensor_kind sent)
{
    if (wanted == POOL_OF_FLOATS)
        return sent != SMALL_INTEGERS && sent != LARGE_INTEGERS && sent != LARGE_MAPPING;
    return wanted == POOL || wanted == sent || sent == DEAD;
}
