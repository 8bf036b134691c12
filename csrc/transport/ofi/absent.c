/* Takes the place of the rest of this folder in a build without libfabric's headers. */
#include "rdma_transport_ofi.h"
#include "transport/lane.h"

int rt_ofi_list(const char *provider, const char *host, rt_ofi_device *devices, int capacity,
                rt_error *error)
{
    (void)provider;
    (void)host;
    (void)devices;
    (void)capacity;
    rt_fail(error, RT_UNAVAILABLE,
            "rdma_transport was built without ofi; run 'apt-get install libfabric-dev' or 'dnf "
            "install libfabric-devel', or set CPATH=/opt/amazon/efa/include, then install "
            "rdma_transport again with 'pip install --force-reinstall --no-cache-dir'");
    return -1;
}

uint32_t rt_ofi_version(void)
{
    return 0;
}

static rt_lane *open_without_ofi(rt_poller *poller, const rt_lane_options *options, rt_error *error)
{
    (void)poller;
    rt_close(&(int){options->socket});
    rt_ofi_list("", "", NULL, 0, error);
    return NULL;
}

const rt_transport rt_ofi_transport = {.name = "ofi", .open = open_without_ofi};
