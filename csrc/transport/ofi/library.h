/* libfabric, loaded when first needed, so that one build runs with and without it. */
#ifndef RT_TRANSPORT_OFI_LIBRARY_H
#define RT_TRANSPORT_OFI_LIBRARY_H

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include "rdma_transport.h"

/*
 * All other calls are inline, through the objects' tables. The library may be newer than these
 * headers: it only ever appends to an fi_info, so it must be the one to allocate them.
 */
#define RT_OFI_FUNCTIONS(X) X(version) X(getinfo) X(dupinfo) X(freeinfo) X(fabric) X(strerror)

typedef struct rt_ofi_library {
#define RT_DECLARE(name) __typeof__(fi_##name) *name;
    RT_OFI_FUNCTIONS(RT_DECLARE)
#undef RT_DECLARE
} rt_ofi_library;

extern rt_ofi_library rt_fi;

/* Endpoint options that the headers of 1.17 lack. Older libraries refuse them. */
enum {
    RT_FI_OPT_SHARED_MEMORY_PERMITTED = 11,
    RT_FI_OPT_MAX_MSG_SIZE = 12,
    RT_FI_OPT_EFA_EMULATED_WRITE = -(0xefa << 16) + 2,
};

rt_status rt_ofi_load(rt_error *error);
/*
 * Before a provider on libibverbs is used: keeps a fork from corrupting its transfers, for which
 * EFA's would abort the process. `hides_pages` says that a child will lack registered pages.
 */
rt_status rt_ofi_protect_forks(bool *hides_pages, rt_error *error);

#endif
