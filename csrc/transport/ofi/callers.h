/* A workaround for the reliable datagrams of libfabric's tcp provider. */
#ifndef RT_TRANSPORT_OFI_CALLERS_H
#define RT_TRANSPORT_OFI_CALLERS_H

#include "transport/ofi/library.h"

/*
 * Makes the provider drop the connections that it has accepted for an endpoint which is about to
 * close. Up to 2.6, one whose request is unread keeps a pointer to the freed endpoint, and crashes
 * the domain's next poll. It looks at every descriptor of the process.
 */
void rt_ofi_drop_callers(struct fid_ep *endpoint, struct fid_cq *cq);

#endif
