#ifndef RT_BASE_CLOCK_H
#define RT_BASE_CLOCK_H

#include <time.h>

/* Seconds on the monotonic clock. */
static inline double rt_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* One turn of a spin, which leaves the core to its other hardware thread. */
static inline void rt_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline double rt_sooner(double left, double right)
{
    return left < right ? left : right;
}

#endif
