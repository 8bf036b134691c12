#include "transport/ofi/library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>

#include "base/error.h"

/* As in enum ibv_fork_status, whose header a build may lack. */
enum {
    FORK_DISABLED,
    FORK_ENABLED
};

rt_ofi_library rt_fi;

static void *library;
static rt_error failure;

/* PSM's libraries come with libfabric, and turn SIGINT, SIGTERM and crashes into exit(1). */
static bool is_of_psm(const struct sigaction *action)
{
    Dl_info owner;
    return dladdr((void *)action->sa_sigaction, &owner) && owner.dli_fname &&
           (strstr(owner.dli_fname, "libinfinipath") || strstr(owner.dli_fname, "libpsm"));
}

static void open_keeping_handlers(void)
{
    struct sigaction before[SIGSYS + 1], after;
    for (int number = 1; number <= SIGSYS; number++)
        sigaction(number, NULL, &before[number]);
    /* AWS's installer puts it in one of the latter two. */
    static const char *const names[] = {"libfabric.so.1", "/opt/amazon/efa/lib/libfabric.so.1",
                                        "/opt/amazon/efa/lib64/libfabric.so.1"};
    for (size_t index = 0; !library && index < sizeof names / sizeof *names; index++) {
        if (!(library = dlopen(names[index], RTLD_NOW | RTLD_LOCAL)) && index == 0)
            rt_fail(&failure, RT_UNAVAILABLE,
                    "libfabric cannot be loaded (%s); install it with AWS's EFA installer, "
                    "'apt-get install libfabric1' or 'dnf install libfabric'",
                    dlerror());
    }
    for (int number = 1; number <= SIGSYS; number++) {
        if (sigaction(number, NULL, &after) == 0 && is_of_psm(&after))
            sigaction(number, &before[number], NULL);
    }
}

static void load(void)
{
    open_keeping_handlers();
    if (!library)
        return;
    failure.text[0] = '\0';
#define RT_FIND(name)                                                                              \
    if (!(rt_fi.name = (__typeof__(rt_fi.name))dlsym(library, "fi_" #name)))                       \
        rt_fail(&failure, RT_UNAVAILABLE, "libfabric has no fi_" #name "; install 1.17 or later");
    RT_OFI_FUNCTIONS(RT_FIND)
#undef RT_FIND
}

rt_status rt_ofi_load(rt_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return failure.text[0] ? rt_fail(error, RT_UNAVAILABLE, "%s", failure.text) : RT_OK;
}

/* A look-up through libfabric finds the libibverbs that it uses itself. */
rt_status rt_ofi_protect_forks(bool *hides_pages, rt_error *error)
{
    int (*status)(void) = (int (*)(void))dlsym(library, "ibv_is_fork_initialized");
    int (*protect)(void) = (int (*)(void))dlsym(library, "ibv_fork_init");
    int before = status ? status() : FORK_DISABLED;
    int code = protect && before == FORK_DISABLED ? protect() : 0;
    if (code)
        return rt_fail_errno(error, RT_UNAVAILABLE, code,
                             "a fork would corrupt libfabric's transfers on this kernel; set "
                             "RDMAV_FORK_SAFE=1 before the process starts. ibv_fork_init failed");
    *hides_pages = protect && before <= FORK_ENABLED;
    return RT_OK;
}
