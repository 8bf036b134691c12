/* Opens a device's domain, and registers memory with it. */
#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>

#include "transport/ofi/ofi.h"

/* libfabric's own flag for passing a provider's registration cache by. No header exports it. */
#define MR_NOCACHE (1ULL << 60)

enum {
    KEY_ATTEMPTS = 16
};

/* Only ever grows, so that it needs no lock. */
static _Atomic(rt_ofi_domain *) domains;

rt_status rt_ofi_refused(const rt_ofi_domain *domain, int code, const char *what, rt_error *error)
{
    return rt_fail(error, RT_UNAVAILABLE, "%s of the provider '%s' refused %s: %s%s",
                   domain->device.name, domain->device.provider, what, rt_fi.strerror(-code),
                   code == -FI_ENOMEM ? " (is 'ulimit -l' too small?)" : "");
}

/* Where the key is ours to choose it is random, so that an earlier process's keys do not fit. */
int rt_ofi_register(rt_ofi_domain *domain, rt_buffer buffer, uint64_t access, struct fid_mr **mr)
{
    const struct fi_domain_attr *attributes = domain->info->domain_attr;
    size_t width = attributes->mr_mode & FI_MR_PROV_KEY ? 0 : rt_min(attributes->mr_key_size, 8);
    int code = -FI_ENOKEY;
    for (int attempt = 0; attempt < KEY_ATTEMPTS && code == -FI_ENOKEY; attempt++) {
        uint64_t key = 0;
        if (width && getrandom(&key, width, 0) < 0)
            return -errno;
        code = fi_mr_reg(domain->handle, buffer.data, buffer.capacity, access, 0, key,
                         domain->mr_flags, mr, NULL);
    }
    return code;
}

static int pin(rt_domain *base, const rt_region *region, rt_mr *mr)
{
    rt_ofi_domain *domain = RT_OWNER(base, rt_ofi_domain, base);
    int mode = domain->info->domain_attr->mr_mode;
    struct fid_mr *handle;
    uint64_t access = FI_WRITE | (region->writable ? FI_REMOTE_WRITE : 0);
    int code = -rt_ofi_register(domain, region->buffer, access, &handle);
    if (code)
        return code > 0 && code < FI_ERRNO_OFFSET ? code : EIO;
    *mr = (rt_mr){
        .handle = handle,
        .rkey = fi_mr_key(handle),
        .origin = mode & FI_MR_VIRT_ADDR ? 0 : (uintptr_t)region->buffer.data,
    };
    return 0;
}

static int register_with_provider(rt_domain *base, const rt_region *region, rt_mr *mr)
{
    if (region->gpu)
        return EOPNOTSUPP;
    if (RT_OWNER(base, rt_ofi_domain, base)->info->domain_attr->mr_mode & FI_MR_ALLOCATED)
        return rt_register_within_memlock(base, region, mr, pin);
    return pin(base, region, mr);
}

static void deregister_with_provider(rt_mr *mr)
{
    fi_close(&((struct fid_mr *)mr->handle)->fid);
}

/* A cached registration would outlive its pages. A provider that refuses the flag has no use for
 * it. */
static void bypass_cache(rt_ofi_domain *domain)
{
    struct fid_mr *mr;
    domain->mr_flags = MR_NOCACHE;
    int code = rt_ofi_register(domain, (rt_buffer){(char *)domain, 1}, FI_SEND, &mr);
    if (code == 0)
        fi_close(&mr->fid);
    else if (code == -FI_EBADFLAGS || code == -FI_EINVAL)
        domain->mr_flags = 0;
}

static void discard(rt_ofi_domain *domain)
{
    if (domain->handle)
        fi_close(&domain->handle->fid);
    if (domain->fabric)
        fi_close(&domain->fabric->fid);
    if (domain->info)
        rt_fi.freeinfo(domain->info);
    free(domain);
}

static rt_status build(rt_ofi_domain *domain, rt_error *error)
{
    if (!(domain->info = rt_ofi_find(&domain->device, &domain->base.own_pages_only, error)))
        return RT_UNAVAILABLE;
    int code = rt_fi.fabric(domain->info->fabric_attr, &domain->fabric, NULL)
                   ?: fi_domain(domain->fabric, domain->info, &domain->handle, NULL);
    if (code)
        return rt_ofi_refused(domain, code, "a domain", error);
    bypass_cache(domain);
    /*
     * In libfabric 1.17 this provider crashes if its connection ends inside a write with remote
     * data. Its writes keep their order.
     */
    domain->splits_puts = strcmp(domain->device.provider, "tcp;ofi_rxm") == 0;
    if (domain->info->caps & FI_RMA)
        domain->worth_registering = rt_measure_worth_registering(&domain->base);
    return RT_OK;
}

static rt_ofi_domain *find_from(rt_ofi_domain *domain, const rt_ofi_device *route)
{
    while (domain &&
           (domain->base.generation != rt_generation() ||
            strcmp(domain->device.provider, route->provider) ||
            strcmp(domain->device.name, route->name) || strcmp(domain->device.host, route->host)))
        domain = domain->next;
    return domain;
}

rt_ofi_domain *rt_ofi_domain_open(const rt_ofi_device *route, rt_error *error)
{
    rt_ofi_domain *newest = domains, *other = find_from(newest, route);
    if (other)
        return other;
    rt_ofi_domain *domain = calloc(1, sizeof *domain);
    if (!domain) {
        rt_fail(error, RT_NO_MEMORY, "no memory for a link");
        return NULL;
    }
    domain->device = *route;
    domain->base.register_mr = register_with_provider;
    domain->base.deregister_mr = deregister_with_provider;
    domain->base.generation = rt_generation();
    if (build(domain, error) == RT_OK) {
        /* If another thread was first, its domain serves, so that memory is registered once. */
        for (domain->next = newest; !(other = find_from(domain->next, route));) {
            if (atomic_compare_exchange_strong(&domains, &domain->next, domain))
                return domain;
        }
    }
    discard(domain);
    return other;
}
