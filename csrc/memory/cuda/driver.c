#include "memory/cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include "base/error.h"
#include "memory/region.h"

rt_cuda_driver rt_cuda;

static rt_error failure;
static unsigned generation;

static void *find(void *library, const char *symbol)
{
    void *function = dlsym(library, symbol);
    if (!function)
        rt_fail(&failure, RT_UNAVAILABLE,
                "libcuda has no %s; install a driver for CUDA 11.7 or later", symbol);
    return function;
}

static void load(void)
{
    generation = rt_generation();
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        rt_fail(&failure, RT_UNAVAILABLE, "the CUDA driver cannot be loaded (%s)", dlerror());
        return;
    }
#define RT_FIND(name, suffix, parameters)                                                          \
    rt_cuda.name = (__typeof__(rt_cuda.name))find(library, #name suffix);
    RT_CUDA_FUNCTIONS(RT_FIND)
#undef RT_FIND
    if (!failure.text[0])
        RT_CUDA(&failure, cuInit, 0);
}

rt_status rt_cuda_load(rt_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (failure.text[0])
        return rt_fail(error, RT_UNAVAILABLE, "%s", failure.text);
    if (generation != rt_generation())
        return rt_fail(error, RT_UNAVAILABLE,
                       "CUDA cannot be used in the child of a fork; start processes by 'spawn'");
    return RT_OK;
}

bool rt_cuda_check(unsigned code, const char *function, rt_error *error)
{
    const char *name = NULL;
    if (code && error) {
        rt_cuda.cuGetErrorName(code, &name);
        rt_fail(error, RT_GPU_FAILED, "%s gave %s (%u)", function, name ? name : "an error", code);
    }
    return code == 0;
}
