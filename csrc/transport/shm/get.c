/* Reads what the peer has published: from its process, or through windows on its heap. */
#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "memory/copy_threads.h"
#include "transport/shm/shm.h"

static const uint64_t window_size = (uint64_t)256 << 20;

enum {
    EXTENTS_AT_ONCE = 512,
    RUNS_AT_ONCE = 128,
};

/* ---- The peer's process ---- */

/* The runs of one system call. The first on each side is for the cookie. */
typedef struct vectors {
    struct iovec local[1 + RUNS_AT_ONCE];
    struct iovec remote[1 + RUNS_AT_ONCE];
    size_t local_count;
    size_t remote_count;
    size_t length;
} vectors;

static void clear(vectors *self)
{
    self->local_count = self->remote_count = self->length = 0;
}

static void append(struct iovec *runs, size_t *count, uintptr_t address, size_t length)
{
    if (*count && (uintptr_t)runs[*count].iov_base + runs[*count].iov_len == address)
        runs[*count].iov_len += length;
    else
        runs[++*count] = (struct iovec){(void *)address, length};
}

/* True if it is full. */
static bool add_run(vectors *self, char *to, uint64_t address, size_t length)
{
    append(self->local, &self->local_count, (uintptr_t)to, length);
    append(self->remote, &self->remote_count, address, length);
    self->length += length;
    return self->local_count == RUNS_AT_ONCE || self->remote_count == RUNS_AT_ONCE;
}

/* The cookie comes in the same call, to prove that the pid still means the same program. */
static int read_vectors(rt_shm *shm, vectors *self)
{
    uint64_t cookie = 0;
    size_t length = sizeof cookie + self->length;
    self->local[0] = (struct iovec){&cookie, sizeof cookie};
    self->remote[0] = (struct iovec){(void *)(uintptr_t)shm->peer_cookie_address, sizeof cookie};
    ssize_t count = process_vm_readv(shm->pid, self->local, 1 + self->local_count, self->remote,
                                     1 + self->remote_count, 0);
    clear(self);
    if (count < 0)
        return errno;
    if ((size_t)count < sizeof cookie || cookie != shm->peer_cookie)
        return ESRCH;
    return (size_t)count == length ? 0 : EFAULT;
}

static int read_process(rt_shm *shm, uint64_t address, void *to, size_t length)
{
    vectors only;
    clear(&only);
    add_run(&only, to, address, length);
    return read_vectors(shm, &only);
}

int rt_shm_try_reading(rt_shm *shm)
{
    return shm->pid > 0 ? read_process(shm, 0, &(char){0}, 0) : ESRCH;
}

/* ---- The peer's heap ---- */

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

/* ---- Copying ---- */

/* The part of a get that so many extents cover. */
typedef struct reading {
    rt_copy_task task;
    rt_shm *shm;
    const rt_get *get;
    uint64_t offset;
    size_t count;
    rt_extent extents[EXTENTS_AT_ONCE];
    const char *mapped[EXTENTS_AT_ONCE]; /* where each one's first run is in a window, or NULL */
} reading;

static uint64_t end_of(const rt_extent *extent)
{
    return extent->offset + (uint64_t)extent->run * extent->count;
}

static size_t first_ending_after(const reading *self, uint64_t offset)
{
    size_t low = 0, high = self->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (end_of(&self->extents[middle]) <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Copies what is mapped, and leaves the rest in `pending`. */
static int copy_extent(const reading *self, size_t index, uint64_t at, uint64_t end,
                       vectors *pending)
{
    const rt_extent *extent = &self->extents[index];
    int code = 0;
    while (at < end && !code) {
        uint64_t row = (at - extent->offset) / extent->run;
        uint64_t within = (at - extent->offset) % extent->run;
        uint64_t from = row * (uint64_t)extent->stride + within;
        rt_rows to = rt_layout_rows(&self->get->target, at, rt_min(extent->run - within, end - at));
        if (to.data && self->mapped[index])
            rt_copy_unfenced(to.data, self->mapped[index] + (int64_t)from, to.run,
                             self->get->burst);
        else if (to.data && add_run(pending, to.data, extent->address + from, to.run))
            code = read_vectors(self->shm, pending);
        at += to.run;
    }
    return code;
}

static int copy(const rt_copy_task *task, size_t offset, size_t length)
{
    const reading *self = (const reading *)task;
    uint64_t start = self->offset + offset, end = start + length;
    vectors pending;
    clear(&pending);
    int code = 0;
    for (size_t index = first_ending_after(self, start);
         index < self->count && self->extents[index].offset < end && !code; index++) {
        const rt_extent *extent = &self->extents[index];
        code = copy_extent(self, index, rt_max(start, extent->offset), rt_min(end, end_of(extent)),
                           &pending);
    }
    rt_copy_fence(self->get->burst);
    return code || !pending.length ? code : read_vectors(self->shm, &pending);
}

static bool sender_sleeps(const rt_copy_task *task)
{
    return ((const reading *)task)->shm->out->reader_asleep == RT_SHM_ASLEEP;
}

/* ---- Finding the extents from `offset` on. Each of these sets how much they cover. ---- */

static int find_flat(reading *self, uint64_t length)
{
    uint64_t address = self->get->rbuf.address + self->offset;
    self->mapped[0] = NULL;
    if (self->get->rbuf.path == RT_PATH_MAP) {
        if (!heap_covers(self->shm, address, length))
            return EFAULT;
        const char *window = window_at(self->shm, address / window_size);
        if (!window)
            return errno;
        self->mapped[0] = window + address % window_size;
        length = rt_min(length, window_size - address % window_size);
    }
    self->task.length = length = rt_min(length, window_size);
    self->extents[0] = (rt_extent){self->offset, address, .run = (uint32_t)length, .count = 1};
    self->count = 1;
    return 0;
}

/* NULL unless one window holds it, and takes the place of none whose bit is in `used`. */
static const char *map_extent(rt_shm *shm, const rt_extent *extent, uint64_t *used)
{
    if (extent->heap_offset == RT_NOT_IN_HEAP || extent->stride < 0 ||
        (uint64_t)extent->stride > window_size)
        return NULL;
    uint64_t length = (uint64_t)extent->stride * (extent->count - 1) + extent->run;
    uint64_t index = extent->heap_offset / window_size, within = extent->heap_offset % window_size;
    uint64_t slot = index % RT_SHM_WINDOWS;
    if (within + length > window_size || (*used >> slot & 1 && shm->windows[slot].index != index) ||
        !heap_covers(shm, extent->heap_offset, length))
        return NULL;
    *used |= (uint64_t)1 << slot;
    const char *window = window_at(shm, index);
    return window ? window + within : NULL;
}

/* The cursor is the first extent that has not been copied to its end. */
static int find_in_table(reading *self, uint64_t length)
{
    const rt_get *get = self->get;
    uint64_t left = rt_shm_table_length(&get->rbuf) - *get->cursor;
    size_t count = rt_min(left, EXTENTS_AT_ONCE);
    int code = read_process(self->shm, get->rbuf.address + *get->cursor * sizeof(rt_extent),
                            self->extents, count * sizeof(rt_extent));
    if (code)
        return code;
    uint64_t end = self->offset + length, reached = 0, used = 0;
    for (self->count = 0; self->count < count && reached < end; self->count++) {
        const rt_extent *extent = &self->extents[self->count];
        uint64_t size = (uint64_t)extent->run * extent->count;
        if (!size || extent->offset < reached || extent->offset > get->target.size ||
            size > get->target.size - extent->offset || end_of(extent) <= self->offset)
            return EFAULT;
        reached = end_of(extent);
        self->mapped[self->count] = map_extent(self->shm, extent, &used);
    }
    *get->cursor += self->count - (reached > end);
    /* Padding may follow the last. */
    self->task.length = (count == left ? end : rt_min(reached, end)) - self->offset;
    return 0;
}

int rt_shm_get(rt_lane *lane, const rt_get *get)
{
    reading self;
    self.task =
        (rt_copy_task){copy, 0, (int)rt_min(get->spare_cores, RT_MOST_HELPERS), NULL, get->cpus};
    self.shm = rt_shm_of(lane);
    self.get = get;
    if (!get->spare_cores && get->may_take_senders_core) {
        self.task.helpers = 1;
        self.task.core_is_free = sender_sleeps;
    }
    bool has_table = get->rbuf.path == RT_PATH_READ && rt_shm_table_length(&get->rbuf);
    uint64_t end = get->offset + get->length;
    int code = 0;
    for (self.offset = get->offset; self.offset < end && !code; self.offset += self.task.length) {
        code = (has_table ? find_in_table : find_flat)(&self, end - self.offset);
        code = code ?: rt_copy_threads_run(&self.task);
    }
    return code;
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
