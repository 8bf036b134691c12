/* Asks a provider for the devices that can carry a lane. */
#include <netdb.h>
#include <stdio.h>

#include "transport/ofi/ofi.h"

enum {
    /* With an earlier version, the EFA provider emulates RDMA on some instances that have it. */
    WANTED_API = FI_VERSION(1, 18),
    /* Providers size their own buffers by this, and may need several for one of our sends. */
    QUEUE_SIZE = 4 * RT_OFI_DEPTH,
};

bool rt_ofi_provider_is(const char *name, const char *core)
{
    return strcspn(name, ";") == strlen(core) && strncasecmp(name, core, strlen(core)) == 0;
}

static int query(const char *provider, const char *host, bool writes, struct fi_info **list)
{
    struct fi_info *hints = rt_fi.dupinfo(NULL);
    if (!hints)
        return -FI_ENOMEM;
    bool is_efa = rt_ofi_provider_is(provider, "efa");
    /* With FI_LOCAL_COMM, EFA would use shared memory, where a write cannot be revoked. */
    hints->caps = FI_MSG | FI_SEND | FI_RECV | FI_REMOTE_COMM | (is_efa ? 0 : FI_LOCAL_COMM);
    hints->caps |= writes ? FI_RMA | FI_WRITE | FI_REMOTE_WRITE : 0;
    hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->size = hints->rx_attr->size = QUEUE_SIZE;
    /* Memory is registered on any thread, and several workers share a domain. */
    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->cq_data_size = writes ? sizeof(uint32_t) : 0;
    /* FI_MR_LOCAL also turns the EFA provider's registration cache off. */
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = strdup(provider);
    /* Only newer libraries have efa-direct, which they list first. The two do not interoperate. */
    if (is_efa)
        hints->fabric_attr->name = strdup("efa");
    uint32_t version = (uint32_t)rt_min(rt_fi.version(), WANTED_API);
    uint64_t flags = host[0] ? FI_SOURCE | FI_NUMERICHOST : 0;
    int code = -FI_ENOMEM;
    if (hints->fabric_attr->prov_name)
        code = rt_fi.getinfo(version, host[0] ? host : NULL, NULL, flags, hints, list);
    rt_fi.freeinfo(hints);
    return code;
}

/* net became tcp in 1.18. Before 1.18.2 it does not lock its table of registrations. */
static rt_status check_thread_safety(const char *provider, rt_error *error)
{
    uint32_t version = rt_fi.version();
    const char *unsafe = version < FI_VERSION(1, 18) ? "net" : "tcp";
    if (version >= FI_VERSION(1, 19) || !rt_ofi_provider_is(provider, unsafe))
        return RT_OK;
    return rt_fail(error, RT_UNAVAILABLE,
                   "the provider '%s' of libfabric %u.%u is not thread-safe; "
                   "install 1.19 or later, or set transport to tcp",
                   unsafe, FI_MAJOR(version), FI_MINOR(version));
}

static struct fi_info *list_infos(const char *provider, const char *host, bool *hides_pages,
                                  rt_error *error)
{
    bool on_verbs = rt_ofi_provider_is(provider, "efa") || rt_ofi_provider_is(provider, "verbs");
    *hides_pages = false;
    if (rt_ofi_load(error) || check_thread_safety(provider, error) ||
        (on_verbs && rt_ofi_protect_forks(hides_pages, error)))
        return NULL;
    struct fi_info *list = NULL;
    int code = query(provider, host, true, &list);
    if (code == -FI_ENODATA)
        code = query(provider, host, false, &list);
    if (code == 0)
        return list;
    uint32_t version = rt_fi.version();
    rt_fail(error, RT_UNAVAILABLE,
            "libfabric %u.%u has no device for the provider '%s' with reliable datagrams (%s); "
            "'fi_info -l' lists its providers, and FI_LOG_LEVEL=info has it say more",
            FI_MAJOR(version), FI_MINOR(version), provider, rt_fi.strerror(-code));
    return NULL;
}

static rt_ofi_device describe(const struct fi_info *info)
{
    rt_ofi_device device = {.rate = info->nic && info->nic->link_attr ? info->nic->link_attr->speed
                                                                      : 0};
    snprintf(device.provider, sizeof device.provider, "%s", info->fabric_attr->prov_name);
    snprintf(device.name, sizeof device.name, "%s", info->domain_attr->name);
    bool is_ip = info->addr_format == FI_SOCKADDR || info->addr_format == FI_SOCKADDR_IN ||
                 info->addr_format == FI_SOCKADDR_IN6;
    if (is_ip && info->src_addr)
        getnameinfo(info->src_addr, (socklen_t)info->src_addrlen, device.host, sizeof device.host,
                    NULL, 0, NI_NUMERICHOST);
    return device;
}

/* The first entry for a device is the provider's best. */
static struct fi_info *first_like(struct fi_info *list, const rt_ofi_device *wanted)
{
    for (; list; list = list->next) {
        rt_ofi_device device = describe(list);
        if (strcmp(device.provider, wanted->provider) == 0 &&
            strcmp(device.name, wanted->name) == 0 && strcmp(device.host, wanted->host) == 0)
            break;
    }
    return list;
}

int rt_ofi_list(const char *provider, const char *host, rt_ofi_device *devices, int capacity,
                rt_error *error)
{
    struct fi_info *list = list_infos(provider, host, &(bool){0}, error);
    if (!list)
        return -1;
    int count = 0;
    for (struct fi_info *info = list; info && count < capacity; info = info->next) {
        devices[count] = describe(info);
        /* A core provider may be listed under several utility providers, the best first. */
        count += first_like(list, &devices[count]) == info &&
                 strcmp(devices[count].provider, devices[0].provider) == 0;
    }
    rt_fi.freeinfo(list);
    return count;
}

uint32_t rt_ofi_version(void)
{
    return rt_fi.version ? rt_fi.version() : 0;
}

struct fi_info *rt_ofi_find(rt_ofi_device *device, bool *hides_pages, rt_error *error)
{
    struct fi_info *list = list_infos(device->provider, device->host, hides_pages, error);
    if (!list)
        return NULL;
    struct fi_info *found = first_like(list, device);
    if (found)
        *device = describe(found);
    if (!found || !(found = rt_fi.dupinfo(found)))
        rt_fail(error, RT_UNAVAILABLE, "the provider '%s' has no device %s%s%s", device->provider,
                device->name, device->host[0] ? " at " : "", device->host);
    rt_fi.freeinfo(list);
    return found;
}
