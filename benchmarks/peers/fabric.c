/* A plain loop on libfabric: every tensor is one write with remote data, and both ranks poll. */
#include <dlfcn.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>

#define LOADED(name) ((__typeof__(name) *)dlsym(library, #name))

enum {
    NAME_SIZE = 64,
    BATCH = 16,
};

typedef struct write {
    void *data;
    uint64_t length;
    uint64_t key;
} write;

static struct fid_domain *domain;
static struct fid_ep *endpoint;
static struct fid_av *av;
static struct fid_cq *cq;
static long written, arrived;

/* On the tcp provider at this address. Fills in the endpoint's name. */
bool fabric_open(const char *host, char name[NAME_SIZE])
{
    void *library = dlopen("libfabric.so.1", RTLD_NOW);
    if (!library)
        return false;
    struct fi_info *info, *hints = LOADED(fi_dupinfo)(NULL);
    struct fid_fabric *fabric;
    hints->caps = FI_MSG | FI_RMA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->fabric_attr->prov_name = strdup("tcp");
    return !LOADED(fi_getinfo)(FI_VERSION(1, 17), host, NULL, FI_SOURCE, hints, &info) &&
           !LOADED(fi_fabric)(info->fabric_attr, &fabric, NULL) &&
           !fi_domain(fabric, info, &domain, NULL) &&
           !fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_DATA}, &cq, NULL) &&
           !fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL) &&
           !fi_endpoint(domain, info, &endpoint, NULL) && !fi_ep_bind(endpoint, &av->fid, 0) &&
           !fi_ep_bind(endpoint, &cq->fid, FI_TRANSMIT | FI_RECV) && !fi_enable(endpoint) &&
           !fi_getname(&endpoint->fid, name, &(size_t){NAME_SIZE});
}

bool fabric_connect(const char name[NAME_SIZE])
{
    return fi_av_insert(av, name, 1, NULL, 0, NULL) == 1;
}

/* It stays registered until the process ends. */
bool fabric_expose(const write *target)
{
    struct fid_mr *mr;
    return !fi_mr_reg(domain, target->data, target->length, FI_REMOTE_WRITE, 0, target->key, 0, &mr,
                      NULL);
}

static bool progress(void)
{
    struct fi_cq_data_entry done[BATCH];
    ssize_t count = fi_cq_read(cq, done, BATCH);
    for (ssize_t index = 0; index < count; index++)
        ++*(done[index].flags & FI_REMOTE_WRITE ? &arrived : &written);
    return count >= 0 || count == -FI_EAGAIN;
}

static bool await(long *counter, long count)
{
    while (*counter < count) {
        if (!progress())
            return false;
    }
    *counter -= count;
    return true;
}

static bool write_all(const write *writes, int count)
{
    for (const write *it = writes; it < writes + count;) {
        ssize_t code = fi_writedata(endpoint, it->data, it->length, NULL, 0, 0, 0, it->key, cq);
        if (code && (code != -FI_EAGAIN || !progress()))
            return false;
        it += code == 0;
    }
    return await(&written, count);
}

/* The leader writes and then awaits `incoming` writes. The other does the reverse. */
bool fabric_passes(bool leading, const write *writes, int count, int incoming, int passes,
                   double *stamps)
{
    for (int pass = 0;; pass++) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        stamps[pass] = (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
        if (pass == passes)
            return true;
        if (!await(&arrived, leading ? 0 : incoming) || !write_all(writes, count) ||
            !await(&arrived, leading ? incoming : 0))
            return false;
    }
}
