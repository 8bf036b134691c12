/* Takes the place of the rest of this folder in a build without the libibverbs headers. */
#include <unistd.h>

#include "base/error.h"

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

rt_link *rt_verbs_open(int socket, const rt_verbs_options *options, rt_verbs_address *mine,
                       rt_error *error)
{
    (void)options;
    (void)mine;
    close(socket);
    absent(error);
    return NULL;
}

rt_status rt_verbs_connect(rt_link *link, const rt_verbs_address *theirs, rt_error *error)
{
    (void)link;
    (void)theirs;
    return absent(error);
}

rt_status rt_verbs_probe(rt_link *link, rt_error *error)
{
    (void)link;
    return absent(error);
}
