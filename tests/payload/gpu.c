/*
 * A pretended GPU. A copy takes effect only when its event completes, a kernel of the user's writes
 * its tensor at some later moment, and what a card has written is visible only after a flush.
 */
#include "base/error.h"
#include "world.h"

struct CUevent_st {
    rt_list of_gpu; /* until it has completed */
    transfer *owner;
    rt_gpu_copy copy;
    rt_import *import;
    bool failed;
};

struct rt_import {
    rt_region *chunk;
    transfer *source; /* by CUDA IPC */
    bool counted;
};

static bool fails(rt_task *task)
{
    if (!chance(world.faults.cuda))
        return false;
    rt_fail(&task->error, RT_GPU_FAILED, "CUDA failed on purpose");
    return true;
}

/* For a failure that no other path makes up for. */
static rt_status fail_transfer(transfer *owner)
{
    owner->gpu_failed = true;
    if (owner->payload.op.sending)
        world.may_fail[owner->rank][owner->payload.op.peer] = true;
    return RT_GPU_FAILED;
}

/* ---- Copies and kernels ---- */

/* What has been freed reads as rubbish. Only a lost link excuses that. */
static void read_lent(const transfer *receive, transfer *source, char *to, uint64_t length)
{
    if (!source->tensor.block.data) {
        CHECK(world.dropped[receive->rank][source->rank], "#%d is read after its end", source->id);
        memset(to, 0xdd, length);
        return;
    }
    tensor_reach(&source->tensor);
    memcpy(to, source->tensor.layout.flat, length);
    tensor_leave(&source->tensor);
}

static void make_copy(transfer *owner, const rt_gpu_copy *copy, const rt_import *import)
{
    tensor *own = &owner->tensor;
    CHECK(own->block.data, "a GPU copies #%d after its end", owner->id);
    if (import && import->source)
        read_lent(owner, import->source, copy->packed, copy->length);
    tensor_reach(own);
    if (copy->reading) {
        rt_layout_read(copy->layout, copy->offset, copy->packed, copy->length);
    } else {
        rt_layout_write(copy->layout, copy->offset, copy->packed, copy->length);
        for (uint64_t done = 0, run; done < copy->length; done += run) {
            char *data;
            run = rt_min(rt_layout_run(copy->layout, copy->offset + done, &data),
                         copy->length - done);
            if (run)
                memcpy(own->visible + (data - own->block.data), data, run);
            run += !run; /* a byte of padding */
        }
    }
    tensor_leave(own);
}

static rt_status start_copy(member *self, transfer *owner, rt_task *task)
{
    CHECK(!owner->tensor.where.busy, "#%d is copied before its kernel has ended", owner->id);
    if (fails(task))
        return fail_transfer(owner);
    if (!task->memory) {
        make_copy(owner, &task->copy, NULL);
        return RT_OK;
    }
    rt_cu_event started = task->memory->copy = malloc(sizeof *started);
    *started = (struct CUevent_st){.owner = owner, task->copy, task->memory->import, fails(task)};
    rt_list_append(&self->copies, &started->of_gpu);
    return RT_OK;
}

bool gpu_copy(member *self)
{
    if (rt_list_empty(&self->copies))
        return false;
    rt_list *node = chance(80) ? self->copies.next : self->copies.previous;
    rt_cu_event copy = RT_OWNER(node, struct CUevent_st, of_gpu);
    TRACE("%d: the GPU copies %lu bytes at %lu of #%d", self->rank, copy->copy.length,
          copy->copy.offset, copy->owner->id);
    rt_list_remove(node);
    if (!copy->failed)
        make_copy(copy->owner, &copy->copy, copy->import);
    self->idle_polls = 0;
    return true;
}

static rt_status poll_copy(transfer *owner, rt_task *task)
{
    rt_cu_event copy = task->memory->copy;
    if (!rt_list_empty(&copy->of_gpu))
        return RT_PENDING;
    bool failed = copy->failed;
    free(copy);
    task->memory->copy = NULL;
    rt_fail(&task->error, RT_GPU_FAILED, "a copy failed on purpose");
    return failed ? fail_transfer(owner) : RT_OK;
}

/* It makes a send's bytes, and overwrites whatever a receive has put there too early. */
bool gpu_end_kernel(member *self)
{
    EACH_TRANSFER(each)
    {
        tensor *own = &each->tensor;
        if (world.kernels_hang || each->rank != self->rank || !own->where.busy || !own->block.data)
            continue;
        TRACE("%d: the kernel of #%d ends", self->rank, each->id);
        own->where.busy = false;
        tensor_fill(own, each->bytes);
        self->idle_polls = 0;
        return true;
    }
    return false;
}

static rt_status flush_writes(transfer *owner, rt_task *task)
{
    tensor *own = &owner->tensor;
    if (fails(task))
        return fail_transfer(owner);
    memcpy(own->visible, own->block.data, own->block.capacity);
    return RT_OK;
}

/* ---- Chunks, and CUDA IPC ---- */

static rt_status make_chunk(member *self, rt_task *task)
{
    rt_memory *memory = task->memory;
    if (!(memory->region = rt_region_share(RT_GPU_CHUNK)))
        return RT_NO_MEMORY;
    memory->data = memory->region->buffer.data;
    memory->locked_by = fails(task) ? NULL : &self->gpu;
    return memory->locked_by ? RT_OK : RT_GPU_FAILED;
}

static void open_import(rt_memory *memory, rt_region *chunk, uint64_t size)
{
    world.sheltered++;
    memory->import = calloc(1, sizeof *memory->import);
    memory->import->chunk = chunk ?: rt_pool_allocate(size);
    memory->data = memory->import->chunk->buffer.data;
    world.sheltered--;
}

/* A chunk that its owner has given up is a hole in the heap, which can still be mapped. */
static rt_status map_chunk(member *self, rt_task *task)
{
    if (chance(world.faults.mapping)) {
        world.may_fail[self->rank][task->peer] = true;
        return RT_UNAVAILABLE;
    }
    rt_region *chunk = heap_find(task->address);
    CHECK(chunk || world.dropped[self->rank][task->peer], "a granted chunk has been freed");
    open_import(task->memory, chunk, RT_GPU_CHUNK);
    return task->tensor->allocation.gpu && fails(task) ? RT_GPU_FAILED : RT_OK;
}

static rt_status export(transfer *owner, rt_task *task)
{
    EXPECT(task->tensor->allocation.exportable && !owner->tensor.where.busy);
    if (fails(task))
        return RT_GPU_FAILED;
    task->export->handle = (rt_cu_handle){{(char)owner->id}};
    if (task->region) {
        task->region->exports++;
        task->export->lease = RT_GPU_LEASE;
    }
    return RT_OK;
}

/* It may fail before the allocation is open, or after. */
static rt_status import(rt_task *task)
{
    transfer *source = world.transfers[(unsigned char)task->export->handle.bytes[0]];
    const tensor *lent = &source->tensor;
    EXPECT(task->export->allocation == (uint64_t)source->id + 1 && task->size == source->size);
    EXPECT(!lent->block.data || lent->block.data + task->export->offset == lent->layout.flat);
    if (fails(task))
        return RT_UNAVAILABLE;
    open_import(task->memory, NULL, task->size);
    task->memory->import->source = source;
    source->imports += task->memory->import->counted = !task->export->lease;
    return fails(task) ? RT_INVALID : RT_OK;
}

void gpu_release(rt_memory *memory)
{
    CHECK(!memory->copy, "memory is released during a copy");
    if (memory->import && memory->import->counted)
        memory->import->source->imports--;
    if (memory->import)
        rt_region_release(memory->import->chunk);
    free(memory->import);
    rt_region_release(memory->region);
    *memory = (rt_memory){0};
}

rt_status gpu_run(member *self, rt_task *task)
{
    uint64_t id = task->tensor->allocation.id;
    transfer *owner = id ? world.transfers[id - 1] : NULL;
    switch (task->kind) {
    case RT_TASK_COPY:
        return start_copy(self, owner, task);
    case RT_TASK_POLL_READY:
        return owner->tensor.where.busy ? RT_PENDING : fails(task) ? fail_transfer(owner) : RT_OK;
    case RT_TASK_POLL_COPY:
        return poll_copy(owner, task);
    case RT_TASK_FLUSH:
        return flush_writes(owner, task);
    case RT_TASK_EXPORT:
        return export(owner, task);
    case RT_TASK_MAKE_CHUNK:
        return make_chunk(self, task);
    case RT_TASK_MAP_CHUNK:
        return map_chunk(self, task);
    case RT_TASK_IMPORT:
        return import(task);
    case RT_TASK_CLOSE:
        free(task->tensor->events);
        if (task->export->lease)
            task->region->exports--;
        rt_region_release(task->region);
        return RT_OK;
    default:
        gpu_release(task->memory);
        return RT_OK;
    }
}
