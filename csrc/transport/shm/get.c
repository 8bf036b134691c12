/*
 * A write into another process cannot be revoked, so the receiver reads. A claim, one word of
 * shared memory for each published tensor, decides between delivered and withdrawn.
 */
#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "memory/copy_threads.h"
#include "transport/shm/shm.h"

static const uint64_t window_size = (uint64_t)256 << 20;

static uint64_t claim_word(uint64_t number, rt_claim state)
{
    return number << 2 | state;
}

/* ---- The sender ---- */

bool rt_shm_publish(rt_lane *lane, uint64_t number, const char *data, const rt_region *region,
                    rt_rbuf *rbuf)
{
    rt_shm *shm = rt_shm_of(lane);
    bool in_heap = region && region->kind == RT_REGION_HEAP;
    if (!in_heap && rbuf->path != RT_PATH_READ)
        return false;
    if (shm->free_claim_count)
        rbuf->rkey = shm->free_claims[--shm->free_claim_count];
    else if (shm->claims_made < RT_SHM_CLAIMS)
        rbuf->rkey = shm->claims_made++;
    else
        return false;
    rbuf->path = in_heap ? RT_PATH_MAP : RT_PATH_READ;
    rbuf->address =
        in_heap ? region->heap_offset + (uint64_t)(data - region->buffer.data) : (uintptr_t)data;
    atomic_store_explicit(&shm->out->claims[rbuf->rkey], claim_word(number, RT_CLAIM_PUBLISHED),
                          memory_order_release);
    return true;
}

rt_status rt_shm_retract(rt_lane *lane, uint64_t number, const rt_rbuf *rbuf, bool force)
{
    rt_shm *shm = rt_shm_of(lane);
    _Atomic uint64_t *claim = &shm->out->claims[rbuf->rkey];
    uint64_t word = claim_word(number, RT_CLAIM_PUBLISHED);
    if (force)
        word = atomic_exchange(claim, 0);
    else if (!atomic_compare_exchange_strong(claim, &word, 0) &&
             word != claim_word(number, RT_CLAIM_DELIVERED))
        return RT_PENDING;
    shm->free_claims[shm->free_claim_count++] = (uint16_t)rbuf->rkey;
    return word == claim_word(number, RT_CLAIM_DELIVERED) ? RT_OK : RT_CANCELLED;
}

/* ---- The receiver ---- */

bool rt_shm_advance(rt_lane *lane, uint64_t number, const rt_rbuf *rbuf, rt_claim from, rt_claim to)
{
    uint64_t word = claim_word(number, from);
    return rbuf->rkey < RT_SHM_CLAIMS &&
           atomic_compare_exchange_strong(&rt_shm_of(lane)->in->claims[rbuf->rkey], &word,
                                          claim_word(number, to));
}

/* The cookie comes in the same call, to prove that the pid still means the same program. */
static int read_process(rt_shm *shm, uint64_t address, char *to, size_t length)
{
    do {
        uint64_t cookie = 0;
        struct iovec local[] = {{&cookie, sizeof cookie}, {to, length}};
        struct iovec remote[] = {{(void *)(uintptr_t)shm->peer_cookie_address, sizeof cookie},
                                 {(void *)(uintptr_t)address, length}};
        ssize_t count = process_vm_readv(shm->pid, local, 2, remote, 2, 0);
        if (count < 0)
            return errno;
        if ((size_t)count < sizeof cookie || cookie != shm->peer_cookie)
            return ESRCH;
        size_t copied = (size_t)count - sizeof cookie;
        if (length && !copied)
            return EFAULT;
        address += copied;
        to += copied;
        length -= copied;
    } while (length);
    return 0;
}

int rt_shm_try_reading(rt_shm *shm)
{
    return shm->pid > 0 ? read_process(shm, 0, &(char){0}, 0) : ESRCH;
}

static const char *window_at(rt_shm *shm, uint64_t index)
{
    rt_window *window = &shm->windows[index % RT_SHM_WINDOWS];
    if (window->data && window->index == index)
        return window->data;
    if (window->data)
        munmap((char *)window->data, window_size);
    const char *data = mmap(NULL, window_size, PROT_READ, MAP_SHARED, shm->peer_heap,
                            (off_t)(index * window_size));
    *window = (rt_window){data == MAP_FAILED ? NULL : data, index};
    if (window->data)
        madvise((char *)data, window_size, MADV_DONTFORK);
    return window->data;
}

/* Touching a mapping beyond the end of its file raises SIGBUS. */
static bool heap_covers(rt_shm *shm, uint64_t offset, size_t length)
{
    struct stat status;
    if (offset + length < offset)
        return false;
    if (offset + length > shm->peer_heap_size && fstat(shm->peer_heap, &status) == 0)
        shm->peer_heap_size = (uint64_t)status.st_size;
    return offset + length <= shm->peer_heap_size;
}

typedef struct reading {
    rt_copy_task task;
    rt_shm *shm;
    uint64_t address; /* in the peer's process, or in ours for a window */
    char *to;
    uint64_t burst;
} reading;

static int copy_from_process(const rt_copy_task *task, size_t offset, size_t length)
{
    const reading *self = (const reading *)task;
    return read_process(self->shm, self->address + offset, self->to + offset, length);
}

static int copy_from_window(const rt_copy_task *task, size_t offset, size_t length)
{
    const reading *self = (const reading *)task;
    rt_copy(self->to + offset, (const char *)(uintptr_t)self->address + offset, length,
            self->burst);
    return 0;
}

static bool sender_sleeps(const rt_copy_task *task)
{
    return ((const reading *)task)->shm->out->reader_asleep == RT_SHM_ASLEEP;
}

static int read_heap(reading *self, uint64_t offset, size_t length)
{
    if (!heap_covers(self->shm, offset, length))
        return EFAULT;
    self->task.copy = copy_from_window;
    while (length) {
        const char *window = window_at(self->shm, offset / window_size);
        if (!window)
            return errno;
        size_t step = rt_min(length, window_size - offset % window_size);
        self->address = (uintptr_t)window + offset % window_size;
        self->task.length = step;
        rt_copy_threads_run(&self->task);
        self->to += step;
        offset += step;
        length -= step;
    }
    return 0;
}

int rt_shm_get(rt_lane *lane, const rt_get *get)
{
    reading self = {
        .task = {copy_from_process, get->length, (int)rt_min(get->spare_cores, RT_MOST_HELPERS),
                 NULL, get->cpus},
        .shm = rt_shm_of(lane),
        .address = get->rbuf.address + get->offset,
        .to = get->target + get->offset,
        .burst = get->burst,
    };
    if (!get->spare_cores && get->may_take_senders_core) {
        self.task.helpers = 1;
        self.task.core_is_free = sender_sleeps;
    }
    if (get->rbuf.path == RT_PATH_MAP)
        return read_heap(&self, self.address, get->length);
    return rt_copy_threads_run(&self.task);
}

bool rt_shm_map(rt_lane *lane, uint64_t offset, rt_buffer *memory)
{
    int heap = rt_shm_of(lane)->peer_heap;
    struct stat status;
    if (fstat(heap, &status) != 0 || offset > (uint64_t)status.st_size ||
        memory->capacity > (uint64_t)status.st_size - offset)
        return false;
    memory->data =
        mmap(NULL, memory->capacity, PROT_READ | PROT_WRITE, MAP_SHARED, heap, (off_t)offset);
    if (memory->data == MAP_FAILED)
        return false;
    madvise(memory->data, memory->capacity, MADV_DONTFORK);
    return true;
}

void rt_shm_unmap_windows(rt_shm *shm)
{
    for (int index = 0; index < RT_SHM_WINDOWS; index++) {
        if (shm->windows[index].data)
            munmap((char *)shm->windows[index].data, window_size);
    }
}
