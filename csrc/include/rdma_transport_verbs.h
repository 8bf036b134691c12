/* RDMA devices, for whoever chooses the route of a verbs lane. */
#ifndef RDMA_TRANSPORT_VERBS_H
#define RDMA_TRANSPORT_VERBS_H

#include "rdma_transport.h"

/* The `route` of a verbs lane. */
typedef struct rt_verbs_options {
    const char *device;
    int port;
    int gid_index;
    int pkey_index;
    int queue_depth;
    int timeout;
    int retry_count;
    int service_level;
    int mtu;
    int traffic_class;
    bool was_used; /* then the GID is found by these two, since a port that returns may move it */
    uint8_t gid[16];
    uint32_t gid_type;
} rt_verbs_options;

/* One usable or unusable address of one port. */
typedef struct rt_verbs_port {
    char device[64];
    int port;
    int gid_index;
    int roce_version; /* 0 on InfiniBand */
    uint32_t mtu;
    uint32_t interface; /* index of the network interface, or 0 */
    uint8_t gid[16];
    const char *problem; /* NULL when it can be used */
} rt_verbs_port;

/* Stores at most `capacity` ports and returns how many there are, or -1. */
int rt_verbs_list(rt_verbs_port *ports, int capacity, rt_error *error);

#endif
