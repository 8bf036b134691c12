/* Where a tensor lies, and what its streams must finish before it is ours. */
#include <stdlib.h>

#include "base/error.h"
#include "memory/cuda/gpu.h"

/* Moves the ends of row 0 to those of the chosen rows. */
static void reach_rows(const rt_part *part, int64_t *low, int64_t *high)
{
    int64_t lowest = INT64_MAX, highest = INT64_MIN;
    for (int64_t index = 0; index < part->shape[0]; index++) {
        int64_t offset = part->rows[index] * part->strides[0];
        lowest = offset < lowest ? offset : lowest;
        highest = offset > highest ? offset : highest;
    }
    *low += lowest;
    *high += highest;
}

/* False if it is empty. */
static bool find_ends(const rt_part *part, const char **first, const char **last)
{
    int64_t low = 0;
    int64_t high = (int64_t)rt_dtype_size(part->dtype);
    for (unsigned index = 0; index < part->dimensions; index++) {
        if (part->shape[index] == 0)
            return false;
        if (index == 0 && part->rows) {
            reach_rows(part, &low, &high);
            continue;
        }
        int64_t reach = (part->shape[index] - 1) * (part->strides ? part->strides[index] : high);
        *(reach < 0 ? &low : &high) += reach;
    }
    *first = (const char *)part->data + low;
    *last = (const char *)part->data + high - 1;
    return true;
}

/* Memory that is mapped piece by piece, as torch's expandable segments are, may span ranges. */
static rt_status locate(rt_gpu_tensor *self, const char *first, const char *last, uint64_t *id,
                        rt_error *error)
{
    rt_allocation found;
    rt_status status = rt_gpu_find(first, &found, error);
    if (status == RT_OK && (size_t)(last - found.start) >= found.size) {
        if (found.exportable)
            return rt_fail(error, RT_INVALID, "the tensor reaches beyond its CUDA allocation");
        status = rt_gpu_find(last, &(rt_allocation){0}, error);
    }
    if (status != RT_OK)
        return status;
    if (!self->allocation.gpu)
        self->allocation = found;
    self->allocation.resident &= found.resident;
    *id = found.id;
    if (self->allocation.gpu != found.gpu)
        return rt_fail(error, RT_INVALID,
                       "a mapping has tensors on GPUs %d and %d; use one for each",
                       self->allocation.gpu->ordinal, found.gpu->ordinal);
    return RT_OK;
}

static rt_status mark_stream(rt_gpu_tensor *self, rt_cu_stream stream, rt_error *error)
{
    unsigned capturing = 0;
    if (!RT_CUDA(error, cuStreamIsCapturing, stream, &capturing))
        return RT_GPU_FAILED;
    if (capturing)
        return rt_fail(error, RT_INVALID, "a transfer cannot be captured in a CUDA graph");
    if (!(self->events[self->event_count] = rt_gpu_mark(stream, error)))
        return RT_GPU_FAILED;
    self->event_count++;
    return RT_OK;
}

static rt_status mark_streams(rt_gpu_tensor *self, const uintptr_t *streams, size_t count,
                              rt_error *error)
{
    if (!(self->events = malloc(count * sizeof *self->events)))
        return rt_fail(error, RT_NO_MEMORY, "no memory for a transfer");
    if (!rt_gpu_enter(self->allocation.gpu, error))
        return RT_GPU_FAILED;
    rt_status status = RT_OK;
    uintptr_t marked = RT_ON_HOST;
    for (size_t index = 0; index < count && status == RT_OK; index++) {
        if (streams[index] < RT_NO_STREAM && streams[index] != marked)
            status = mark_stream(self, (rt_cu_stream)(marked = streams[index]), error);
    }
    rt_gpu_leave();
    return status;
}

static rt_status locate_parts(rt_gpu_tensor *self, const rt_tensor *tensor,
                              const uintptr_t *streams, rt_bytes description, rt_layout *layout,
                              rt_error *error)
{
    rt_reader reader;
    rt_reader_open(&reader, description);
    for (size_t index = 0; rt_reader_next(&reader);) {
        const char *first, *last;
        uint64_t id = 0;
        bool on_gpu = streams[reader.position] != RT_ON_HOST &&
                      find_ends(&tensor->parts[reader.position], &first, &last);
        rt_status status = on_gpu ? locate(self, first, last, &id, error) : RT_OK;
        if (status != RT_OK)
            return status;
        for (bool more = index < layout->count; more;) {
            layout->pieces[index].on_gpu = on_gpu;
            layout->pieces[index].allocation = id;
            more = ++index < layout->count && layout->pieces[index].continues;
        }
    }
    return RT_OK;
}

rt_status rt_gpu_tensor_open(rt_gpu_tensor *self, const rt_tensor *tensor, const uintptr_t *streams,
                             rt_bytes description, rt_layout *layout, rt_error *error)
{
    *self = (rt_gpu_tensor){0};
    rt_status status = locate_parts(self, tensor, streams, description, layout, error);
    if (status != RT_OK || !self->allocation.gpu)
        return status;
    layout->on_gpu = true;
    status = mark_streams(self, streams, tensor->count, error);
    if (status != RT_OK)
        rt_gpu_tensor_close(self);
    return status;
}

rt_status rt_gpu_tensor_poll(rt_gpu_tensor *self, rt_error *error)
{
    rt_status status = RT_OK;
    while (self->event_count && status == RT_OK) {
        status = rt_gpu_poll(self->allocation.gpu, &self->events[self->event_count - 1], error);
        self->event_count -= status != RT_PENDING;
    }
    return status;
}

/* Destroying an event does not wait for it. */
void rt_gpu_tensor_close(rt_gpu_tensor *self)
{
    if (self->event_count && rt_cuda_load(&(rt_error){0}) == RT_OK &&
        rt_gpu_enter(self->allocation.gpu, NULL)) {
        while (self->event_count)
            rt_cuda.cuEventDestroy(self->events[--self->event_count]);
        rt_gpu_leave();
    }
    free(self->events);
    self->events = NULL;
    self->event_count = 0;
}
