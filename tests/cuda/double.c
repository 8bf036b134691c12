/*
 * A test double of libcuda, built against the real cuda.h. Device addresses fault on CPU access and
 * are reused under new ids. Work stays queued until somebody waits for it, and then only that
 * stream's runs. Contexts are per thread, and a fault is sticky. Misuse is recorded.
 */
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "double.h"

enum {
    PAGE = 4096,
    GRANULE = 2 << 20,
    BLOCKS = 1024,
    LOCKS = 512
};
enum {
    PLAIN,
    POOLED,
    MANAGED,
    IMPORTED
};

typedef struct {
    char *address, *bytes;
    size_t size;
    long id;
    int kind, file;
} block;
typedef struct {
    char *address;
    size_t size;
} span;
typedef struct {
    int process, file;
    long id;
    size_t size;
} handle;
typedef struct work {
    struct work *next;
    char *to;
    const char *from;
    size_t to_pitch, from_pitch, width, height;
    long to_id, from_id;
    double until;
    bool faults;
} work;
struct CUstream_st {
    work *first, *last;
    long queued, done;
    bool users, capturing;
};
struct CUevent_st {
    CUstream stream;
    long position;
    bool asked;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static block blocks[BLOCKS];
static span locked[LOCKS];
static struct CUstream_st default_stream = {.users = true};
static long last_id;
static _Thread_local int depth;
static const CUcontext primary = (CUcontext)blocks;
double_state double_is = {.copies_allowed = -1};

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static CUresult misuse(const char *what)
{
    snprintf(double_is.misuse, sizeof double_is.misuse, "%s", what);
    return CUDA_ERROR_INVALID_VALUE;
}

static void unlock(int *unused)
{
    (void)unused;
    pthread_mutex_unlock(&lock);
}

static CUresult refusal(const char *name, bool in_context)
{
    if (in_context && !depth)
        return misuse(name), CUDA_ERROR_INVALID_CONTEXT;
    if (double_is.failing[0] && strncmp(name, double_is.failing, strlen(double_is.failing)) == 0)
        return CUDA_ERROR_UNKNOWN;
    return in_context ? (CUresult)double_is.fault : CUDA_SUCCESS;
}

#define LOCK __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define CALL(in_context)                                                                           \
    if (double_is.on_call)                                                                         \
        double_is.on_call();                                                                       \
    LOCK;                                                                                          \
    CUresult refused = refusal(__func__, in_context);                                              \
    if (refused)                                                                                   \
    return refused

/* ---- Memory ---- */

static block *block_at(const void *address)
{
    for (block *it = blocks; it < blocks + BLOCKS && it->address; it++) {
        if (it->id && (size_t)((const char *)address - it->address) < it->size)
            return it;
    }
    return NULL;
}

/* The file's first page counts those who have it open by IPC. */
static _Atomic int *importers(const block *it)
{
    return (_Atomic int *)(it->bytes - PAGE);
}
static size_t room_for(size_t size)
{
    return (size + GRANULE - 1) / GRANULE * GRANULE;
}

static CUdeviceptr map(int file, size_t size, int kind)
{
    block *it = blocks;
    while (it->address && (it->id || room_for(it->size) != room_for(size)))
        it++;
    char *address =
        it->address ?: mmap(NULL, room_for(size), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *bytes = mmap(NULL, PAGE + room_for(size), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    *it = (block){address, bytes + PAGE, size, ++last_id, kind, file};
    return (CUdeviceptr)address;
}

static CUresult unmap(block *it)
{
    munmap(it->bytes - PAGE, PAGE + room_for(it->size));
    close(it->file);
    it->id = 0;
    return CUDA_SUCCESS;
}

CUdeviceptr double_allocate(size_t size, int kind)
{
    LOCK;
    int file = memfd_create("device", MFD_CLOEXEC);
    return ftruncate(file, PAGE + room_for(size)) ? 0 : map(file, size, kind);
}

void double_free(CUdeviceptr address)
{
    LOCK;
    block *it = block_at((void *)address);
    if (*importers(it))
        misuse("memory was freed while another process had it open");
    unmap(it);
}

char *double_bytes(CUdeviceptr address)
{
    LOCK;
    block *it = block_at((void *)address);
    return it ? it->bytes + (address - (CUdeviceptr)it->address) : NULL;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size)
{
    *address = double_allocate(size, PLAIN);
    return CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr address)
{
    double_free(address);
    return CUDA_SUCCESS;
}

static span *lock_at(const void *address)
{
    for (span *it = locked; it < locked + LOCKS; it++) {
        if ((size_t)((const char *)address - it->address) < it->size)
            return it;
    }
    return NULL;
}

CUresult cuMemHostRegister(void *address, size_t size, unsigned flags)
{
    CALL(true);
    if (lock_at(address) || flags != CU_MEMHOSTREGISTER_PORTABLE)
        return misuse("pages were locked twice, or for one context");
    span *it = locked;
    while (it->size)
        it++;
    *it = (span){address, size};
    double_is.locked_bytes += size;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *address)
{
    CALL(false);
    span *it = lock_at(address);
    if (!it)
        return misuse("pages were unlocked that were not locked");
    double_is.locked_bytes -= it->size;
    *it = (span){0};
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values,
                                CUdeviceptr address)
{
    CALL(false);
    block it = *(block_at((void *)address) ?: &(block){0});
    for (unsigned index = 0; index < count; index++) {
        void *value = values[index];
        switch (names[index]) {
        case CU_POINTER_ATTRIBUTE_CONTEXT:
            *(CUcontext *)value = it.id && it.kind != POOLED ? primary : NULL;
            break;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            *(unsigned *)value = it.id ? CU_MEMORYTYPE_DEVICE : 0;
            break;
        case CU_POINTER_ATTRIBUTE_BUFFER_ID:
            *(long long *)value = it.id;
            break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED:
            *(unsigned *)value = it.kind == MANAGED;
            break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
            *(int *)value = it.id ? 0 : -2;
            break;
        case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
            *(bool *)value = it.id && it.kind == PLAIN;
            break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
            *(char **)value = it.address;
            break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
            *(size_t *)value = it.size;
            break;
        default:
            return misuse("an attribute that the double lacks");
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *out, CUdeviceptr address)
{
    CALL(true);
    block *it = block_at((void *)address);
    if (!it || it->kind != PLAIN || it->address != (char *)address)
        return misuse("an export that is not of a plain allocation's start");
    memset(out, 0, sizeof *out);
    memcpy(out, &(handle){getpid(), it->file, it->id, it->size}, sizeof(handle));
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle in, unsigned flags)
{
    CALL(true);
    handle it;
    char path[64];
    memcpy(&it, &in, sizeof it);
    if (it.process == getpid() || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return misuse("a process opened its own handle, or with bad flags");
    snprintf(path, sizeof path, "/proc/%d/fd/%d", it.process, it.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0)
        return CUDA_ERROR_INVALID_HANDLE;
    *address = map(file, it.size, IMPORTED);
    ++*importers(block_at((void *)*address));
    double_is.imports_made++;
    double_is.imports_open++;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
    CALL(true);
    block *it = block_at((void *)address);
    --*importers(it);
    double_is.imports_open--;
    return unmap(it);
}

CUresult cuMemGetHandleForAddressRange(void *out, CUdeviceptr address, size_t size,
                                       CUmemRangeHandleType type, unsigned long long flags)
{
    CALL(true);
    block *it = block_at((void *)address);
    if (!it || it->kind == MANAGED || address % PAGE || size % PAGE || flags ||
        type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD)
        return misuse("a dma-buf that is unaligned or of managed memory");
    *(int *)out = fcntl(it->file, F_DUPFD_CLOEXEC, 0);
    return CUDA_SUCCESS;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target,
                                    CUflushGPUDirectRDMAWritesScope scope)
{
    CALL(true);
    (void)target, (void)scope;
    if (double_is.on_flush)
        double_is.on_flush();
    return CUDA_SUCCESS;
}

/* ---- Streams ---- */

static CUstream stream_of(CUstream stream)
{
    return (uintptr_t)stream <= 2 ? &default_stream : stream;
}

/* Locked pages have the id -1, and other host memory 0. */
static long id_at(const void *address)
{
    block *it = block_at(address);
    return it ? it->id : lock_at(address) ? -1 : 0;
}

static char *reach(const char *address, size_t length)
{
    block *it = block_at(address);
    if (it && length > it->size - (size_t)(address - it->address))
        return NULL;
    return it ? it->bytes + (address - it->address) : (char *)address;
}

static void carry_out(const work *it)
{
    char *to = reach(it->to, (it->height - 1) * it->to_pitch + it->width);
    const char *from = reach(it->from, (it->height - 1) * it->from_pitch + it->width);
    if (!to || !from || id_at(it->to) != it->to_id || id_at(it->from) != it->from_id) {
        misuse("a copy ran out of bounds, or on memory that had been let go");
        return;
    }
    for (size_t row = 0; row < it->height; row++)
        memcpy(to + row * it->to_pitch, from + row * it->from_pitch, it->width);
    *(it->to_id && it->from_id ? &double_is.fast_bytes : &double_is.pageable_bytes) +=
        it->width * it->height;
}

static bool run(CUstream stream, long position)
{
    while (stream->done < position) {
        work *it = stream->first;
        bool running = now() < it->until && !double_is.kernels_end;
        if (!double_is.fault && (running || (!stream->users && !double_is.copies_allowed)))
            return false;
        if (it->faults)
            double_is.fault = CUDA_ERROR_ILLEGAL_ADDRESS;
        if (it->height && !double_is.fault)
            carry_out(it);
        double_is.copies_allowed -= !stream->users && double_is.copies_allowed > 0;
        double_is.copies_queued -= !stream->users;
        stream->first = it->next;
        stream->done++;
        free(it);
    }
    return true;
}

static CUresult enqueue(CUstream stream, work wanted)
{
    stream = stream_of(stream);
    work *it = malloc(sizeof *it);
    *it = wanted;
    it->to_id = id_at(it->to);
    it->from_id = id_at(it->from);
    *(stream->first ? &stream->last->next : &stream->first) = it;
    stream->last = it;
    stream->queued++;
    double_is.copies_queued += !stream->users;
    return CUDA_SUCCESS;
}

/* The user's kernels: a delay, then a copy unless it is empty, or a fault. */
void double_launch(CUstream stream, double seconds, char *to, char *from, size_t size, bool faults)
{
    LOCK;
    enqueue(stream, (work){.to = to,
                           .from = from,
                           .width = size,
                           .height = size != 0,
                           .until = now() + seconds,
                           .faults = faults});
}

CUstream double_stream(bool users)
{
    CUstream stream = calloc(1, sizeof *stream);
    stream->users = users;
    return stream;
}

void double_capture(CUstream stream, bool capturing)
{
    stream->capturing = capturing;
}

CUresult double_synchronize(CUstream stream)
{
    LOCK;
    for (long position = stream_of(stream)->queued; !run(stream_of(stream), position);) {
        pthread_mutex_unlock(&lock);
        usleep(500);
        pthread_mutex_lock(&lock);
    }
    return (CUresult)double_is.fault;
}

CUresult cuStreamSynchronize(CUstream stream)
{
    if (stream_of(stream)->users)
        return misuse("a wait for a stream of the user's");
    return double_synchronize(stream);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    *stream = double_stream(false);
    return flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS
                                           : misuse("a stream that waits for the default one");
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    CALL(true);
    *status = stream_of(stream)->capturing;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    CALL(true);
    return enqueue(stream,
                   (work){.to = (char *)to, .from = (char *)from, .width = size, .height = 1});
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *it, CUstream stream)
{
    CALL(true);
    if (it->srcPitch < it->WidthInBytes || it->dstPitch < it->WidthInBytes ||
        (it->srcPitch | it->dstPitch) >> 31)
        return misuse("a pitch out of range");
    return enqueue(
        stream,
        (work){.to = it->dstMemoryType == CU_MEMORYTYPE_HOST ? it->dstHost : (void *)it->dstDevice,
               .from =
                   it->srcMemoryType == CU_MEMORYTYPE_HOST ? it->srcHost : (void *)it->srcDevice,
               .to_pitch = it->dstPitch,
               .from_pitch = it->srcPitch,
               .width = it->WidthInBytes,
               .height = it->Height});
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    CALL(true);
    (void)flags;
    *event = calloc(1, sizeof **event);
    double_is.events++;
    return CUDA_SUCCESS;
}
CUresult cuEventDestroy(CUevent event)
{
    CALL(false);
    free(event);
    double_is.events--;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    CALL(true);
    *event = (struct CUevent_st){stream_of(stream), stream_of(stream)->queued, false};
    return CUDA_SUCCESS;
}

/* Never at the first asking. */
CUresult cuEventQuery(CUevent event)
{
    CALL(true);
    bool over = event->asked && run(event->stream, event->position);
    event->asked = true;
    return over ? (CUresult)double_is.fault : CUDA_ERROR_NOT_READY;
}

/* ---- The device ---- */

CUresult cuInit(unsigned flags)
{
    return flags || getenv("DOUBLE_HAS_NO_DEVICE") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int *version)
{
    *version = 12040;
    return CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int *count)
{
    *count = 1;
    return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = 0;
    return ordinal ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}
CUresult cuDeviceGetName(char *name, int room, CUdevice device)
{
    (void)device;
    snprintf(name, room, "a test double, so these are not GPU figures");
    return CUDA_SUCCESS;
}
CUresult cuDeviceGetPCIBusId(char *bus, int room, CUdevice device)
{
    (void)device;
    snprintf(bus, room, "0000:3B:00.0");
    return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    (void)device;
    *context = primary;
    return CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext context)
{
    depth++;
    return context == primary ? CUDA_SUCCESS : misuse("a bad context");
}
CUresult cuCtxPopCurrent(CUcontext *context)
{
    *context = primary;
    return depth-- ? CUDA_SUCCESS : misuse("a pop too many");
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    *mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    return CUDA_SUCCESS;
}
int double_context_depth(void)
{
    return depth;
}

CUresult cuGetErrorName(CUresult code, const char **name)
{
    *name = code == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
            : code == CUDA_ERROR_NO_DEVICE     ? "CUDA_ERROR_NO_DEVICE"
                                               : "CUDA_ERROR_UNKNOWN";
    return CUDA_SUCCESS;
}

/* It has dma-buf, and a card's writes are unordered until they are flushed. */
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device)
{
    (void)device;
    *value = name == CU_DEVICE_ATTRIBUTE_MAX_PITCH
                 ? INT32_MAX
                 : name != CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING;
    return CUDA_SUCCESS;
}
