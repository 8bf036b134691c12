#include "worker/task.h"

static rt_status make_chunk(const rt_gpu *gpu, rt_memory *memory, rt_error *error)
{
    if (!(memory->region = rt_region_share(RT_GPU_CHUNK)))
        return RT_NO_MEMORY;
    memory->data = memory->region->buffer.data;
    memory->locked_by = rt_gpu_lock_pages(gpu, memory->region->buffer, error) ? gpu : NULL;
    return memory->locked_by ? RT_OK : RT_GPU_FAILED;
}

void rt_memory_release(rt_memory *memory, rt_imports *imports, double lease)
{
    if (memory->locked_by)
        rt_gpu_unlock_pages(memory->locked_by, memory->data);
    if (memory->import)
        rt_import_release(imports, memory->import, lease);
    rt_region_release(memory->region);
    *memory = (rt_memory){0};
}

static bool copy(const rt_gpu *gpu, rt_task *task)
{
    const rt_gpu_copy *copy = &task->copy;
    if (copy->layout->on_gpu && task->memory)
        return (task->memory->copy = rt_gpu_start_copy(gpu, copy, &task->error)) != NULL;
    if (copy->layout->on_gpu)
        return rt_gpu_copy_now(gpu, copy, &task->error);
    if (copy->reading)
        rt_layout_read(copy->layout, copy->offset, copy->packed, copy->length);
    else
        rt_layout_write(copy->layout, copy->offset, copy->packed, copy->length);
    return true;
}

static bool export(rt_task *task)
{
    bool exported = rt_gpu_export(&task->tensor->allocation, &task->export->handle, &task->error);
    if (exported && task->region && rt_gpu_begin_export(task->region))
        task->export->lease = RT_GPU_LEASE;
    return exported;
}

static rt_status run(rt_task *task, rt_imports *imports)
{
    const rt_gpu *gpu = task->tensor->allocation.gpu;
    switch (task->kind) {
    case RT_TASK_REGISTER:
        task->code = rt_region_register(task->region, task->lane->can.domain);
        break;
    case RT_TASK_RELEASE:
        rt_memory_release(task->memory, imports, task->export->lease);
        break;
    case RT_TASK_COPY:
        return copy(gpu, task) ? RT_OK : RT_GPU_FAILED;
    case RT_TASK_GET:
        task->code = task->lane->transport->get(task->lane, &task->get);
        break;
    case RT_TASK_CLOSE:
        rt_gpu_tensor_close(task->tensor);
        if (task->export->lease)
            rt_gpu_end_export(task->region);
        rt_region_release(task->region);
        break;
    case RT_TASK_POLL_READY:
        return rt_gpu_tensor_poll(task->tensor, &task->error);
    case RT_TASK_POLL_COPY:
        return rt_gpu_poll(gpu, &task->memory->copy, &task->error);
    case RT_TASK_FLUSH:
        return rt_gpu_flush(gpu, &task->error) ? RT_OK : RT_GPU_FAILED;
    case RT_TASK_EXPORT:
        return export(task) ? RT_OK : RT_GPU_FAILED;
    case RT_TASK_MAKE_CHUNK:
        return make_chunk(gpu, task->memory, &task->error);
    case RT_TASK_MAP_CHUNK:
    case RT_TASK_IMPORT:
        return rt_import_open(imports, task);
    }
    return RT_OK;
}

void rt_task_run(rt_task *task, rt_imports *imports)
{
    task->status = run(task, imports);
}
