/* libfabric's devices, for whoever chooses the route of an ofi lane. */
#ifndef RDMA_TRANSPORT_OFI_H
#define RDMA_TRANSPORT_OFI_H

#include "rdma_transport.h"

/* One address of one of a provider's domains. It is also the `route` of an ofi lane. */
typedef struct rt_ofi_device {
    char provider[64]; /* in full, as in "verbs;ofi_rxm" */
    char name[64];     /* the domain's */
    char host[64];     /* its IP address, or empty where the provider's addresses are not IP */
    uint64_t rate;     /* in bits per second, or 0 if unknown. A route need not give it. */
} rt_ofi_device;

/*
 * Loads libfabric, and stores at most `capacity` devices: those at `host`, unless that is empty.
 * Returns how many, or -1 for none.
 */
int rt_ofi_list(const char *provider, const char *host, rt_ofi_device *devices, int capacity,
                rt_error *error);
/* Of the library that rt_ofi_list has loaded: the major version in the upper 16 bits. */
uint32_t rt_ofi_version(void);

#endif
