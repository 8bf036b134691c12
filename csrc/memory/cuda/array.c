/* Blocking copies of one array, which need no engine. */
#include <stdlib.h>

#include "base/error.h"
#include "memory/cuda/gpu.h"
#include "memory/description.h"

struct rt_gpu_array {
    rt_gpu_tensor tensor;
    rt_layout layout;
};

static rt_status describe(rt_gpu_array *array, const rt_part *part, uintptr_t stream,
                          rt_error *error)
{
    rt_tensor tensor = {.form = RT_ARRAY, .count = 1, .parts = part};
    char text[16 + 8 * RT_MAX_DIMENSIONS];
    rt_bytes description = {text, 0};
    if (rt_description_measure(&tensor, &description.length, error) != RT_OK)
        return RT_INVALID;
    rt_description_write(&tensor, text, error);
    if (!rt_layout_init(&array->layout, &tensor, description))
        return rt_fail(error, RT_NO_MEMORY, "no memory to describe a tensor");
    return rt_gpu_tensor_open(&array->tensor, &tensor, &stream, description, &array->layout, error);
}

rt_gpu_array *rt_gpu_array_open(const rt_part *part, uintptr_t stream, rt_status *status,
                                rt_error *error)
{
    rt_gpu_array *array = calloc(1, sizeof *array);
    *status = array ? describe(array, part, stream, error)
                    : rt_fail(error, RT_NO_MEMORY, "no memory to describe a tensor");
    if (*status == RT_OK)
        return array;
    rt_gpu_array_close(array);
    return NULL;
}

rt_status rt_gpu_array_poll(rt_gpu_array *array, rt_error *error)
{
    return rt_gpu_tensor_poll(&array->tensor, error);
}

rt_status rt_gpu_array_copy(rt_gpu_array *array, char *host, bool reading, rt_error *error)
{
    rt_gpu_copy copy = {&array->layout, 0, array->layout.size, host, reading};
    const rt_gpu *gpu = array->tensor.allocation.gpu;
    return !gpu || rt_gpu_copy_now(gpu, &copy, error) ? RT_OK : RT_GPU_FAILED;
}

void rt_gpu_array_close(rt_gpu_array *array)
{
    if (!array)
        return;
    rt_gpu_tensor_close(&array->tensor);
    rt_layout_free(&array->layout);
    free(array);
}
