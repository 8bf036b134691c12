/* The library's entry points: what the provider offers, and its rule about forks. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

#include "strict.h"

#define EXPORT __attribute__((visibility("default")))

enum {
    MR_MODES = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY
};

typedef struct fabric {
    struct fid_fabric facade;
    struct fid_fabric *real;
} fabric;

struct fi_info *real_info;
static rt_ofi_library real;
static bool forks_protected;

bool has(const char *trait)
{
    return strstr(getenv("STRICT_EFA") ?: "", trait);
}

void violation(const char *format, ...)
{
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "strict EFA: %s\n", text);
    FILE *report = fopen(getenv("STRICT_EFA_REPORT") ?: "", "a");
    if (report) {
        fprintf(report, "%s\n", text);
        fclose(report);
    }
    abort();
}

__attribute__((constructor)) static void load_real(void)
{
    void *library = dlopen(REAL_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        violation("%s", dlerror());
#define FIND(name) real.name = (__typeof__(real.name))dlsym(library, "fi_" #name);
    RT_OFI_FUNCTIONS(FIND)
}

static void find_tcp(void)
{
    struct fi_info *hints = real.dupinfo(NULL);
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->tx_attr->size = hints->rx_attr->size = QUEUE;
    /* That is the name in 1.17 of what later versions call tcp. */
    hints->fabric_attr->prov_name = strdup(real.version() < FI_VERSION(1, 18) ? "net" : "tcp");
    if (real.getinfo(FI_VERSION(1, 17), "127.0.0.1", NULL, FI_SOURCE, hints, &real_info))
        violation("the real libfabric has no tcp provider");
    real.freeinfo(hints);
}

struct fi_info *copy_real_info(void)
{
    return real.dupinfo(real_info);
}

void free_real_info(struct fi_info *info)
{
    real.freeinfo(info);
}

/* ---- Forks. These two stand for libibverbs's, which a look-up through libfabric finds. ---- */

EXPORT int ibv_is_fork_initialized(void)
{
    return has("old-kernel") ? forks_protected : 2;
}

EXPORT int ibv_fork_init(void)
{
    forks_protected = true;
    return 0;
}

static void refuse_fork(void)
{
    violation("a fork without fork safety");
}

/* ---- The fabric ---- */

static int close_fabric(struct fid *fid)
{
    int code = fi_close(&((fabric *)fid)->real->fid);
    free(fid);
    return code;
}

static int make_domain(struct fid_fabric *self, struct fi_info *info, struct fid_domain **made,
                       void *context)
{
    struct fid_domain *inner;
    if (!ibv_is_fork_initialized())
        pthread_atfork(refuse_fork, NULL, NULL);
    return fi_domain(((fabric *)self)->real, real_info, &inner, context)
               ?: open_domain(inner, info, made);
}

EXPORT int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **made, void *context)
{
    static struct fi_ops closing = {.size = sizeof closing, .close = close_fabric};
    static struct fi_ops_fabric operations = {.size = sizeof operations, .domain = make_domain};
    if (strcmp(attributes->name, "efa"))
        violation("the fabric is %s, which older libraries lack", attributes->name);
    fabric *self = calloc(1, sizeof *self);
    self->facade = (struct fid_fabric){.fid.ops = &closing, .ops = &operations};
    *made = &self->facade;
    return real.fabric(real_info->fabric_attr, &self->real, context);
}

/* ---- Listing ---- */

static void rename_to(char **name, const char *text)
{
    free(*name);
    *name = strdup(text);
}

static struct fi_info *describe(const struct fi_info *hints, const char *device)
{
    struct fi_info *info = copy_real_info();
    info->caps = hints->caps;
    info->mode = FI_CONTEXT2 | (hints->mode & FI_RX_CQ_DATA);
    info->addr_format = FI_ADDR_EFA;
    info->ep_attr->protocol = FI_PROTO_EFA;
    info->ep_attr->max_msg_size = 1 << 30;
    info->tx_attr->msg_order = info->rx_attr->msg_order = 0;
    info->domain_attr->mr_mode = MR_MODES;
    info->domain_attr->cq_data_size = 4;
    rename_to(&info->domain_attr->name, device);
    rename_to(&info->fabric_attr->prov_name, "efa");
    rename_to(&info->fabric_attr->name, hints->fabric_attr->name ?: "efa-direct");
    return info;
}

EXPORT int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                      const struct fi_info *hints, struct fi_info **list)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)flags;
    if (version < FI_VERSION(1, 18))
        violation("API version %u.%u emulates RDMA", FI_MAJOR(version), FI_MINOR(version));
    if (node || service || strcmp(hints->fabric_attr->prov_name, "efa") ||
        !(hints->mode & FI_CONTEXT2) || (hints->domain_attr->mr_mode & MR_MODES) != MR_MODES ||
        hints->domain_attr->cq_data_size > 4 || hints->tx_attr->msg_order || hints->caps & FI_FENCE)
        return -FI_ENODATA;
    pthread_once(&once, find_tcp);
    *list = describe(hints, "efa_0-rdm");
    if (has("two-cards"))
        (*list)->next = describe(hints, "efa_1-rdm");
    return 0;
}

EXPORT uint32_t fi_version(void)
{
    return FI_VERSION(2, 0);
}

EXPORT struct fi_info *fi_dupinfo(const struct fi_info *info)
{
    return real.dupinfo(info);
}

EXPORT void fi_freeinfo(struct fi_info *info)
{
    real.freeinfo(info);
}

EXPORT const char *fi_strerror(int code)
{
    return real.strerror(code);
}
