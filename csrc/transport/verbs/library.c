#include "transport/verbs/library.h"

#include <dlfcn.h>
#include <pthread.h>

#include "base/error.h"

rt_verbs_library rt_ibv;

static rt_error failure;

static void *find(void *library, const char *symbol, const char *version)
{
    void *function = dlvsym(library, symbol, version);
    if (!function)
        rt_fail(&failure, RT_UNAVAILABLE, "libibverbs has no %s; install rdma-core 35 or later",
                symbol);
    return function;
}

static void load(void)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        rt_fail(&failure, RT_UNAVAILABLE,
                "libibverbs cannot be loaded (%s); install it with "
                "'apt-get install libibverbs1 ibverbs-providers' or 'dnf install libibverbs'",
                dlerror());
        return;
    }
#define RT_FIND(member, symbol, version)                                                           \
    rt_ibv.member = (__typeof__(rt_ibv.member))find(library, #symbol, "IBVERBS_" version);
    RT_VERBS_FUNCTIONS(RT_FIND)
#undef RT_FIND
    if (failure.text[0] || rt_ibv.is_fork_initialized() != IBV_FORK_DISABLED)
        return;
    /* Otherwise a fork would leave the card with the child's copies of our pages and queues. */
    int code = rt_ibv.fork_init();
    if (code)
        rt_fail_errno(&failure, RT_UNAVAILABLE, code,
                      "a fork would corrupt RDMA transfers on this kernel; set RDMAV_FORK_SAFE=1, "
                      "or use a kernel with copy-on-fork. ibv_fork_init failed");
}

rt_status rt_verbs_load(rt_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (!failure.text[0])
        return RT_OK;
    *error = failure;
    return RT_UNAVAILABLE;
}
