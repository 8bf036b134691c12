#include "publish/shards.h"

static void copy_strides(const rt_part *part, int64_t *strides)
{
    int64_t dense = (int64_t)rt_dtype_size(part->dtype);
    for (unsigned axis = part->dimensions; axis-- > 0; dense *= part->shape[axis])
        strides[axis] = part->strides ? part->strides[axis] : dense;
}

static bool note_memory(rt_shards *shards, const rt_value *value)
{
    const rt_tensor *tensor = &value->tensor;
    size_t axes = 0;
    for (size_t position = 0; position < tensor->count; position++)
        axes += tensor->parts[position].dimensions;
    if (!(shards->memory = malloc(tensor->count * sizeof(rt_shard) + axes * sizeof(int64_t) + 1)))
        return false;
    int64_t *strides = (int64_t *)(shards->memory + tensor->count);
    for (size_t position = 0; position < tensor->count; position++) {
        const rt_part *part = &tensor->parts[position];
        bool on_gpu = value->streams && value->streams[position] != RT_ON_HOST;
        shards->memory[position] = (rt_shard){part->data, strides, part->rows, on_gpu};
        shards->rows += part->rows ? (uint64_t)part->shape[0] : 0;
        copy_strides(part, strides);
        strides += part->dimensions;
    }
    return true;
}

rt_status rt_shards_open(rt_shards *shards, const rt_value *value, rt_error *error)
{
    rt_status status;
    *shards = (rt_shards){.catalog = rt_catalog_make(value, &status, error)};
    if (status == RT_OK && !note_memory(shards, value))
        status = rt_fail(error, RT_NO_MEMORY, "no memory to list the tensors");
    if (status == RT_OK && value->streams)
        status = rt_gpu_tensor_open(&shards->gpu, &value->tensor, value->streams,
                                    shards->catalog->description, &(rt_layout){0}, error);
    if (status != RT_OK)
        rt_shards_close(shards);
    else if (shards->gpu.event_count)
        shards->status = RT_PENDING;
    return status;
}

void rt_shards_poll(rt_shards *shards, bool give_up)
{
    shards->status = give_up ? RT_CANCELLED : rt_gpu_tensor_poll(&shards->gpu, &shards->error);
    if (shards->status != RT_PENDING)
        rt_gpu_tensor_close(&shards->gpu);
}

void rt_shards_close(rt_shards *shards)
{
    rt_gpu_tensor_close(&shards->gpu);
    rt_catalog_release(shards->catalog);
    free(shards->memory);
    *shards = (rt_shards){0};
}

/* ---- Pieces ---- */

/* Returns 0 if they are malformed, or more than a reader could need. */
static size_t count_pieces(const rt_shards *shards, const int64_t *pieces, size_t length)
{
    size_t count = 0;
    uint64_t rows = 0;
    for (size_t at = 0; at < length; count++) {
        uint64_t position = (uint64_t)pieces[at++];
        if (position >= shards->catalog->count)
            return 0;
        const rt_holding *held = &shards->catalog->holdings[position];
        if (length - at < 2u * held->dimensions)
            return 0;
        const int64_t *start = pieces + at, *extent = start + held->dimensions;
        for (unsigned axis = 0; axis < held->dimensions; axis++) {
            if (start[axis] < held->start[axis] || extent[axis] <= 0 ||
                extent[axis] > held->extent[axis] - (start[axis] - held->start[axis]))
                return 0;
        }
        rows += shards->memory[position].rows ? (uint64_t)extent[0] : 0;
        if (rows > 4 * shards->rows + RT_MAX_PARTS)
            return 0;
        at += 2u * held->dimensions;
    }
    return count <= RT_MAX_PARTS ? count : 0;
}

static rt_part part_of(const rt_holding *held, const rt_shard *memory, const int64_t *start)
{
    rt_part part = {.data = memory->data,
                    .dtype = held->dtype,
                    .dimensions = held->dimensions,
                    .shape = start + held->dimensions,
                    .strides = memory->strides};
    for (unsigned axis = 0; axis < held->dimensions; axis++) {
        int64_t skipped = start[axis] - held->start[axis];
        if (axis == 0 && memory->rows)
            part.rows = memory->rows + skipped;
        else
            part.data = (char *)part.data + skipped * memory->strides[axis];
    }
    return part;
}

rt_status rt_shards_draft(const rt_shards *shards, const int64_t *pieces, size_t length,
                          const rt_conversation *conversation, rt_draft *draft, rt_error *error)
{
    size_t count = count_pieces(shards, pieces, length);
    if (!count)
        return rt_fail(error, RT_INVALID, "the pieces are too many, or are not all held");
    rt_part *parts = malloc(count * (sizeof *parts + sizeof(uintptr_t)));
    if (!parts)
        return rt_fail(error, RT_NO_MEMORY, "no memory for %zu pieces", count);
    uintptr_t *streams = (uintptr_t *)(parts + count);
    for (size_t index = 0; index < count; index++) {
        const rt_shard *memory = &shards->memory[*pieces];
        parts[index] = part_of(&shards->catalog->holdings[*pieces], memory, pieces + 1);
        streams[index] = memory->on_gpu ? RT_NO_STREAM : RT_ON_HOST;
        pieces += 1 + 2 * parts[index].dimensions;
    }
    rt_status status = rt_conversation_draft_data(
        conversation, parts, count, shards->gpu.allocation.gpu ? streams : NULL, draft, error);
    free(parts);
    return status;
}
