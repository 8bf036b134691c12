/* Users' tensors. Each lies in one block, with gaps between its parts and its rows. */
#include <sanitizer/asan_interface.h>

#include "memory/description.h"
#include "world.h"

enum {
    BLANK = 0x5a,
    GAP = 3,
    UINT8 = 5,
};

shape array_of(uint64_t size)
{
    return (shape){.count = 1, .extents = {{1, (int64_t)size}}};
}

static void allocate(tensor *self, uint64_t size, bool writable)
{
    memory_kind kind = self->where.kind;
    if (kind == SHARED && !self->where.on_gpu) {
        self->region = rt_region_share(size);
        self->block = (rt_buffer){self->region->buffer.data, size};
        return;
    }
    self->block = (rt_buffer){malloc(size), size};
    if (kind != ORDINARY)
        self->region = rt_region_adopt(self->block.data, size, writable);
    if (self->where.on_gpu)
        self->visible = malloc(size);
}

/* A permutation of twice as many, of which the first `count` are used. */
static int64_t *draw_rows(int64_t count)
{
    int64_t *rows = calloc((size_t)(2 * count) + 1, sizeof *rows);
    for (int64_t index = 0; index < 2 * count; index++) {
        uint64_t other = chance(30) ? (uint64_t)index : below((uint64_t)index + 1);
        rows[index] = rows[other];
        rows[other] = index;
    }
    return rows;
}

void tensor_open(tensor *self, const shape *form, placement where, bool writable)
{
    rt_part parts[MOST_PARTS];
    int64_t strides[MOST_PARTS][2];
    int64_t *rows[MOST_PARTS] = {0};
    uint64_t starts[MOST_PARTS], size = GAP;
    for (unsigned index = 0; index < form->count; index++) {
        const int64_t *extents = form->extents[index];
        bool strided = where.strided >> index & 1;
        strides[index][0] = extents[1] + (strided && !(where.scattered && chance(50)) ? GAP : 0);
        strides[index][1] = 1;
        rt_bytes name = {&"abcdefghijklmnop"[index], form->mapping};
        parts[index] =
            (rt_part){name, NULL, UINT8, 2, extents, strided ? strides[index] : NULL, NULL};
        if (strided && where.scattered)
            parts[index].rows = rows[index] = draw_rows(extents[0]);
        starts[index] = size;
        size += (uint64_t)(extents[0] * strides[index][0]) * (rows[index] ? 2 : 1);
        size += where.abutting ? 0 : GAP;
    }
    where.on_gpu &= form->count != 0;
    where.busy &= where.on_gpu;
    self->where = where;
    world.sheltered++;
    allocate(self, size, writable);
    for (unsigned index = 0; index < form->count; index++)
        parts[index].data = self->block.data + starts[index];
    rt_tensor whole = {form->mapping ? RT_MAPPING
                       : form->count ? RT_ARRAY
                                     : RT_DEAD,
                       form->count,
                       parts,
                       {0}};
    rt_error error;
    EXPECT(rt_description_measure(&whole, &self->description_length, &error) == RT_OK &&
           self->description_length <= sizeof self->description &&
           rt_description_write(&whole, self->description, &error) == RT_OK &&
           rt_layout_init(&self->layout, &whole,
                          (rt_bytes){self->description, self->description_length}));
    world.sheltered--;
    for (unsigned index = 0; index < form->count; index++)
        free(rows[index]);
    self->layout.on_gpu = where.on_gpu;
    for (size_t index = 0; index < self->layout.count; index++)
        self->layout.pieces[index].on_gpu = where.on_gpu;
    tensor_fill(self, NULL);
}

void tensor_reach(tensor *self)
{
    if (self->where.on_gpu)
        ASAN_UNPOISON_MEMORY_REGION(self->block.data, self->block.capacity);
}

void tensor_leave(tensor *self)
{
    if (self->where.on_gpu && !self->card_sees)
        ASAN_POISON_MEMORY_REGION(self->block.data, self->block.capacity);
}

void tensor_fill(tensor *self, const char *bytes)
{
    tensor_reach(self);
    memset(self->block.data, BLANK, self->block.capacity);
    if (bytes)
        rt_layout_write(&self->layout, 0, bytes, self->layout.size);
    if (self->visible)
        memcpy(self->visible, self->block.data, self->block.capacity);
    tensor_leave(self);
}

void tensor_check_gaps(tensor *self)
{
    char *blank = memset(malloc(self->block.capacity + self->layout.size), BLANK,
                         self->block.capacity + self->layout.size);
    rt_layout_write(&self->layout, 0, blank, self->layout.size);
    CHECK(memcmp(self->block.data, blank, self->block.capacity) == 0, "a gap has been written");
    free(blank);
}

void tensor_free(tensor *self)
{
    if (!self->block.data)
        return;
    CHECK(!passing_registrations(self->block), "a registration outlives its transfer");
    CHECK(!self->region || self->region->references == 1, "a region outlives its transfer");
    CHECK(!self->region || !self->region->exports, "an export outlives its transfer");
    tensor_reach(self);
    if (!self->region || self->region->kind != RT_REGION_HEAP)
        free(self->block.data);
    if (self->region)
        rt_region_forget(self->region);
    free(self->visible);
    rt_layout_free(&self->layout);
    self->block = (rt_buffer){0};
}

transfer *owner_of(const void *data)
{
    EACH_TRANSFER(each)
    {
        if ((uintptr_t)data - (uintptr_t)each->tensor.block.data < each->tensor.block.capacity)
            return each;
    }
    return NULL;
}
