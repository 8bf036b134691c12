/* The C library sees only one slice of a long copy, so it never takes it for a long one. */
#include <unistd.h>

#include "base/bytes.h"
#include "memory/copy_threads.h"

#if defined(__x86_64__)
#include <immintrin.h>

enum {
    LINE = 64
};

static uint64_t uncached_from = UINT64_MAX;

__attribute__((constructor)) static void choose_threshold(void)
{
    long cache = sysconf(_SC_LEVEL3_CACHE_SIZE);
    __builtin_cpu_init();
    /* The reported cache may be that of a whole socket, and shared with many. */
    if (__builtin_cpu_supports("avx2"))
        uncached_from = rt_min(cache > 0 ? (uint64_t)cache / 2 : UINT64_MAX, 16 << 20);
}

/* A streaming store does not first read the line that it overwrites. */
__attribute__((target("avx2"))) static void stream(char *to, const char *from, size_t length)
{
    for (size_t offset = 0; offset < length; offset += LINE) {
        __m256i low = _mm256_loadu_si256((const void *)(from + offset));
        __m256i high = _mm256_loadu_si256((const void *)(from + offset + LINE / 2));
        _mm256_stream_si256((void *)(to + offset), low);
        _mm256_stream_si256((void *)(to + offset + LINE / 2), high);
    }
}

void rt_copy_unfenced(char *to, const char *from, size_t length, uint64_t burst)
{
    if (burst < uncached_from || length < RT_SHORTEST_UNCACHED) {
        memcpy(to, from, length);
        return;
    }
    size_t head = -(uintptr_t)to % LINE;
    size_t body = (length - head) / LINE * LINE;
    memcpy(to, from, head);
    stream(to + head, from + head, body);
    memcpy(to + head + body, from + head + body, length - head - body);
}

void rt_copy_fence(uint64_t burst)
{
    if (burst >= uncached_from)
        _mm_sfence();
}
#else
/* Arm's cores notice a run of whole lines by themselves. */
void rt_copy_unfenced(char *to, const char *from, size_t length, uint64_t burst)
{
    (void)burst;
    memcpy(to, from, length);
}

void rt_copy_fence(uint64_t burst)
{
    (void)burst;
}
#endif

void rt_copy(char *to, const char *from, size_t length, uint64_t burst)
{
    rt_copy_unfenced(to, from, length, burst);
    if (length >= RT_SHORTEST_UNCACHED)
        rt_copy_fence(burst);
}
