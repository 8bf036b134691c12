/* Takes the place of the rest of this folder in a build without the libibverbs headers. */
#include <unistd.h>

#include "rdma_transport_verbs.h"
#include "transport/lane.h"

static rt_status absent(rt_error *error)
{
    return rt_fail(error, RT_UNAVAILABLE,
                   "rdma_transport was built without verbs; run 'apt-get install libibverbs-dev "
                   "ibverbs-providers' or 'dnf install rdma-core-devel', then install "
                   "rdma_transport again with 'pip install --force-reinstall --no-cache-dir'");
}

int rt_verbs_list(rt_verbs_port *ports, int capacity, rt_error *error)
{
    (void)ports;
    (void)capacity;
    absent(error);
    return -1;
}

static rt_lane *open_absent(rt_poller *poller, const rt_lane_options *options, rt_error *error)
{
    (void)poller;
    close(options->socket);
    absent(error);
    return NULL;
}

const rt_transport rt_verbs_transport = {.name = "verbs", .open = open_absent};
