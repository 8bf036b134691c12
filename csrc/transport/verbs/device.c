/* Devices, their ports and addresses, and registration with them. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "memory/cuda/gpu.h"
#include "transport/verbs/verbs.h"

enum {
    GID_INDEXES = 256 /* an address vector has one byte for it */
};

/* Only ever grows, so that it needs no lock. */
static _Atomic(rt_device *) devices;

static struct ibv_mr *register_dma_buf(rt_device *device, const rt_region *region, unsigned access)
{
    uint64_t offset;
    int descriptor = rt_gpu_dma_buf(region, &offset);
    if (descriptor < 0)
        return NULL;
    struct ibv_mr *key =
        rt_ibv.reg_dmabuf_mr(device->protection, offset, region->buffer.capacity,
                             (uintptr_t)region->buffer.data, descriptor, (int)access);
    close(descriptor);
    return key;
}

static int pin(rt_domain *domain, const rt_region *region, rt_mr *mr)
{
    rt_device *device = RT_OWNER(domain, rt_device, domain);
    /* Completions, never payload bytes, tell us what has arrived, so ordering may be relaxed. */
    unsigned access = IBV_ACCESS_RELAXED_ORDERING;
    if (region->writable)
        access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    struct ibv_mr *key = region->gpu ? register_dma_buf(device, region, access) : NULL;
    bool by_dma_buf = key != NULL;
    /* With nvidia-peermem loaded, this takes a GPU's addresses too. */
    if (!key)
        key = rt_ibv.reg_mr(device->protection, region->buffer.data, region->buffer.capacity,
                            (uintptr_t)region->buffer.data, access);
    if (!key)
        return errno ? errno : ENOMEM;
    *mr = (rt_mr){.handle = key, .lkey = key->lkey, .rkey = key->rkey, .by_dma_buf = by_dma_buf};
    return 0;
}

static int register_region(rt_domain *domain, const rt_region *region, rt_mr *mr)
{
    return region->gpu ? pin(domain, region, mr)
                       : rt_register_within_memlock(domain, region, mr, pin);
}

static void deregister_region(rt_mr *mr)
{
    rt_ibv.dereg_mr(mr->handle);
}

static rt_device *find_open(const char *name)
{
    rt_device *device = devices;
    while (device && (device->domain.generation != rt_generation() || strcmp(device->name, name)))
        device = device->next;
    return device;
}

static rt_device *open_listed(struct ibv_device *listed, rt_error *error)
{
    const char *name = rt_ibv.get_device_name(listed);
    rt_device *device = find_open(name);
    if (device)
        return device;
    device = calloc(1, sizeof *device);
    if (!device || !(device->context = rt_ibv.open_device(listed)) ||
        (errno = rt_ibv.query_device(device->context, &device->limits)) ||
        !(device->protection = rt_ibv.alloc_pd(device->context))) {
        rt_fail_errno(error, RT_UNAVAILABLE, errno, "RDMA device %s cannot be opened", name);
        if (device && device->context)
            rt_ibv.close_device(device->context);
        free(device);
        return NULL;
    }
    snprintf(device->name, sizeof device->name, "%s", name);
    fcntl(device->context->async_fd, F_SETFL, O_NONBLOCK);
    device->domain = (rt_domain){
        .register_mr = register_region,
        .deregister_mr = deregister_region,
        .own_pages_only = rt_ibv.is_fork_initialized() == IBV_FORK_ENABLED,
        .generation = rt_generation(),
    };
    device->worth_registering = rt_measure_worth_registering(&device->domain);
    device->next = devices;
    rt_device *other;
    while (!(other = find_open(name))) {
        if (atomic_compare_exchange_strong(&devices, &device->next, device))
            return device;
    }
    /* Another thread was first, and with two domains all memory would be registered twice. */
    rt_ibv.dealloc_pd(device->protection);
    rt_ibv.close_device(device->context);
    free(device);
    return other;
}

rt_device *rt_device_open(const char *name, rt_error *error)
{
    if (rt_verbs_load(error) != RT_OK)
        return NULL;
    rt_device *device = find_open(name);
    if (device)
        return device;
    rt_fail(error, RT_UNAVAILABLE, "there is no RDMA device named %s", name);
    struct ibv_device **list = rt_ibv.get_device_list(NULL);
    for (struct ibv_device **listed = list; listed && *listed; listed++) {
        if (strcmp(rt_ibv.get_device_name(*listed), name) == 0)
            device = open_listed(*listed, error);
    }
    if (list)
        rt_ibv.free_device_list(list);
    return device;
}

rt_status rt_device_refused(const rt_device *device, int code, const char *what, rt_error *error)
{
    return rt_fail_errno(error, RT_UNAVAILABLE, code, "%s refused %s%s", device->name, what,
                         code == ENOMEM ? " (is 'ulimit -l' too small?)" : "");
}

/* ---- Ports ---- */

/* The library's entry point fills in an older, shorter structure. */
static int query_port(struct ibv_context *context, int port, struct ibv_port_attr *attributes)
{
    *attributes = (struct ibv_port_attr){0};
    return rt_ibv.query_port(context, (uint8_t)port, (struct _compat_ibv_port_attr *)attributes);
}

bool rt_device_port_is_down(const rt_device *device, int port)
{
    struct ibv_port_attr attributes;
    return !query_port(device->context, port, &attributes) && attributes.state != IBV_PORT_ACTIVE;
}

static int query_gid(struct ibv_context *context, int port, int index, struct ibv_gid_entry *entry)
{
    return rt_ibv.query_gid(context, (uint32_t)port, (uint32_t)index, entry, 0, sizeof *entry);
}

static uint32_t mtu_in_bytes(enum ibv_mtu mtu)
{
    return 128u << mtu;
}

/* A port that returns may have the GID at another index. */
static int find_gid(rt_device *device, rt_verbs_options *route, struct ibv_gid_entry *entry)
{
    for (int tried = 0; tried < GID_INDEXES; tried++) {
        int index = (route->gid_index + tried) % GID_INDEXES;
        if (query_gid(device->context, route->port, index, entry) == 0 &&
            entry->gid_type == route->gid_type && !memcmp(entry->gid.raw, route->gid, 16)) {
            route->gid_index = index;
            return 0;
        }
    }
    return ENODATA;
}

rt_status rt_device_address(rt_device *device, rt_verbs_options *options, rt_verbs_address *address,
                            struct ibv_port_attr *port, rt_error *error)
{
    struct ibv_gid_entry gid;
    int code = query_port(device->context, options->port, port);
    if (!code && port->state != IBV_PORT_ACTIVE)
        return rt_fail(error, RT_UNAVAILABLE, "port %d of %s is not active", options->port,
                       device->name);
    if (!code)
        code = options->was_used
                   ? find_gid(device, options, &gid)
                   : query_gid(device->context, options->port, options->gid_index, &gid);
    if (code)
        return rt_fail_errno(error, RT_UNAVAILABLE, code, "%s has no port %d with GID index %d",
                             device->name, options->port, options->gid_index);
    if (options->pkey_index >= port->pkey_tbl_len)
        return rt_fail(error, RT_UNAVAILABLE,
                       "RDMA_PKEY is %d, but the partition table of port %d of %s ends at index %d",
                       options->pkey_index, options->port, device->name, port->pkey_tbl_len - 1);
    uint32_t mtu = mtu_in_bytes(port->active_mtu);
    if (options->mtu > (int)mtu)
        return rt_fail(error, RT_UNAVAILABLE, "RDMA_MTU is %d, but port %d of %s runs at %u",
                       options->mtu, options->port, device->name, mtu);
    *address = (rt_verbs_address){
        .lid = port->lid,
        .mtu = (uint16_t)(options->mtu > 0 ? (uint32_t)options->mtu : mtu),
        .ethernet = port->link_layer == IBV_LINK_LAYER_ETHERNET,
        .global = (port->flags & IBV_QPF_GRH_REQUIRED) != 0,
    };
    memcpy(address->gid, gid.gid.raw, sizeof address->gid);
    memcpy(options->gid, gid.gid.raw, sizeof options->gid);
    options->gid_type = gid.gid_type;
    options->was_used = true;
    return RT_OK;
}

typedef struct listing {
    rt_verbs_port *ports;
    int capacity;
    int count;
} listing;

static void add(listing *listing, const rt_verbs_port *port)
{
    if (listing->count < listing->capacity)
        listing->ports[listing->count] = *port;
    listing->count++;
}

static void list_port(listing *listing, struct ibv_context *context, rt_verbs_port *port)
{
    struct ibv_port_attr attributes;
    int before = listing->count;
    if (query_port(context, port->port, &attributes) || attributes.state != IBV_PORT_ACTIVE) {
        port->problem = "the port is not active";
        add(listing, port);
        return;
    }
    port->mtu = mtu_in_bytes(attributes.active_mtu);
    for (int index = 0; index < attributes.gid_tbl_len; index++) {
        struct ibv_gid_entry entry;
        /* The table has holes. */
        if (query_gid(context, port->port, index, &entry))
            continue;
        rt_verbs_port address = *port;
        address.gid_index = index;
        address.interface = entry.ndev_ifindex;
        if (attributes.link_layer == IBV_LINK_LAYER_ETHERNET)
            address.roce_version = entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 2 : 1;
        memcpy(address.gid, entry.gid.raw, sizeof address.gid);
        add(listing, &address);
    }
    port->problem = "the port has no address";
    if (listing->count == before)
        add(listing, port);
}

static const char *unsupported(const struct ibv_device *device)
{
    if (device->transport_type == IBV_TRANSPORT_IWARP)
        return "iWARP needs rdma_cm, which is not supported";
    if (device->transport_type != IBV_TRANSPORT_IB)
        return "it has no reliable-connected queue pairs (as with AWS EFA)";
    return NULL;
}

static void list_device(listing *listing, struct ibv_device *device)
{
    rt_verbs_port template = {.gid_index = -1, .problem = unsupported(device)};
    snprintf(template.device, sizeof template.device, "%s", rt_ibv.get_device_name(device));
    struct ibv_context *context = template.problem ? NULL : rt_ibv.open_device(device);
    struct ibv_device_attr limits;
    if (context && rt_ibv.query_device(context, &limits) == 0) {
        for (template.port = 1; template.port <= limits.phys_port_cnt; template.port++) {
            rt_verbs_port port = template;
            list_port(listing, context, &port);
        }
    } else {
        if (!template.problem)
            template.problem = "it cannot be opened; is /dev/infiniband there, and writable?";
        add(listing, &template);
    }
    if (context)
        rt_ibv.close_device(context);
}

int rt_verbs_list(rt_verbs_port *ports, int capacity, rt_error *error)
{
    if (rt_verbs_load(error) != RT_OK)
        return -1;
    listing listing = {ports, capacity, 0};
    struct ibv_device **list = rt_ibv.get_device_list(NULL);
    for (struct ibv_device **device = list; device && *device; device++)
        list_device(&listing, *device);
    if (list)
        rt_ibv.free_device_list(list);
    return listing.count;
}
