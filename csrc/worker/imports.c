/* Keeps a peer's chunks, and the GPU allocations that it has lent, mapped from one use to the next.
 */
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/error.h"
#include "worker/task.h"

enum {
    MOST_IMPORTS = 256
};

static const double trim_interval = 1;

struct rt_import {
    rt_list of_all;
    int peer;
    unsigned attachment;
    uint64_t name; /* the offset in its heap, or the allocation's id */
    bool by_ipc;
    const rt_gpu *gpu; /* that opened it, or locked its pages */
    rt_buffer memory;
    int users;
    bool stale; /* its link has ended */
    double kept_until;
};

static rt_import *find(rt_imports *imports, const rt_import *wanted)
{
    RT_EACH (node, &imports->all) {
        rt_import *import = RT_OWNER(node, rt_import, of_all);
        if (import->name == wanted->name && import->by_ipc == wanted->by_ipc &&
            import->peer == wanted->peer && import->attachment == wanted->attachment &&
            (!wanted->by_ipc || import->gpu == wanted->gpu))
            return import;
    }
    return NULL;
}

static rt_import *add(rt_imports *imports, const rt_import *wanted, rt_task *task)
{
    rt_import *import = malloc(sizeof *import);
    rt_fail(&task->error, RT_NO_MEMORY, "memory ran out");
    if (!import)
        return NULL;
    *import = *wanted;
    if (import->by_ipc
            ? !rt_gpu_import(import->gpu, &task->export->handle, &import->memory, &task->error)
            : !task->lane->transport->map(task->lane, import->name, &import->memory)) {
        free(import);
        return NULL;
    }
    rt_list_append(&imports->all, &import->of_all);
    imports->count++;
    return import;
}

rt_status rt_import_open(rt_imports *imports, rt_task *task)
{
    const rt_gpu *gpu = task->tensor->allocation.gpu;
    bool by_ipc = task->kind == RT_TASK_IMPORT;
    rt_import wanted = {
        .peer = task->peer,
        .attachment = task->attachment,
        .name = by_ipc ? task->export->allocation : task->address,
        .by_ipc = by_ipc,
        .gpu = by_ipc ? gpu : NULL,
        .memory.capacity = RT_GPU_CHUNK,
    };
    rt_import *import = task->memory->import =
        find(imports, &wanted) ?: add(imports, &wanted, task);
    if (!import)
        return RT_UNAVAILABLE;
    import->users++;
    uint64_t start = by_ipc ? task->export->offset : 0;
    uint64_t capacity = import->memory.capacity;
    if (by_ipc && (start > capacity || task->size > capacity - start))
        return rt_fail(&task->error, RT_INVALID, "the tensor reaches beyond what was lent");
    task->memory->data = import->memory.data + start;
    /* With its pages locked here too, the GPU copies straight into the receiver's chunk. */
    if (gpu && !import->gpu && rt_gpu_lock_pages(gpu, import->memory, &task->error))
        import->gpu = gpu;
    return gpu && !import->gpu ? RT_GPU_FAILED : RT_OK;
}

/* False if it is kept. */
static bool close_if_due(rt_imports *imports, rt_import *import, double now)
{
    if (import->users ||
        (now < import->kept_until && imports->count <= MOST_IMPORTS && !import->stale))
        return false;
    rt_list_remove(&import->of_all);
    imports->count--;
    if (import->gpu)
        (import->by_ipc ? rt_gpu_close_import : rt_gpu_unlock_pages)(import->gpu,
                                                                     import->memory.data);
    if (!import->by_ipc)
        munmap(import->memory.data, import->memory.capacity);
    free(import);
    return true;
}

void rt_import_release(rt_imports *imports, rt_import *import, double lease)
{
    double now = rt_now();
    import->users--;
    import->kept_until = import->by_ipc ? fmax(import->kept_until, now + lease) : INFINITY;
    close_if_due(imports, import, now);
}

void rt_imports_mark(rt_imports *imports, const rt_mover *mover)
{
    RT_EACH (node, &imports->all) {
        rt_import *import = RT_OWNER(node, rt_import, of_all);
        const rt_link *link = mover->links[import->peer];
        import->stale = !link->lane || link->attachments != import->attachment;
    }
}

double rt_imports_trim(rt_imports *imports, double now)
{
    double next = imports->count ? now + trim_interval : INFINITY;
    RT_EACH (node, &imports->all) {
        rt_import *import = RT_OWNER(node, rt_import, of_all);
        if (!close_if_due(imports, import, now) && !import->users)
            next = rt_sooner(next, import->kept_until);
    }
    return next;
}
