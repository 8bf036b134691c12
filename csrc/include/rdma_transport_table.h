/* The binding hides the core's symbols, so a plug-in in the same process calls through this. */
#ifndef RDMA_TRANSPORT_TABLE_H
#define RDMA_TRANSPORT_TABLE_H

#include "rdma_transport.h"

/* Goes up when this list, or anything that its functions take, changes. */
#define RT_TABLE_VERSION 4

#define RT_TABLE_FUNCTIONS(EACH)                                                                   \
    EACH(dtype_name)                                                                               \
    EACH(dtype_size)                                                                               \
    EACH(reader_open)                                                                              \
    EACH(reader_next)                                                                              \
    EACH(region_data)                                                                              \
    EACH(region_release)                                                                           \
    EACH(engine_drop)                                                                              \
    EACH(send)                                                                                     \
    EACH(receive)                                                                                  \
    EACH(wait)                                                                                     \
    EACH(buffer_send)                                                                              \
    EACH(cancel)                                                                                   \
    EACH(cancel_stalled)                                                                           \
    EACH(transfer_status)                                                                          \
    EACH(transfer_peer)                                                                            \
    EACH(transfer_detail)                                                                          \
    EACH(transfer_found)                                                                           \
    EACH(transfer_take)                                                                            \
    EACH(transfer_release)                                                                         \
    EACH(cq_open)                                                                                  \
    EACH(cq_close)                                                                                 \
    EACH(cq_add)                                                                                   \
    EACH(cq_wait)                                                                                  \
    EACH(cq_wake)

#define RT_TABLE_FIELD(name) __typeof__(rt_##name) *name;
#define RT_TABLE_ENTRY(name) rt_##name,

typedef struct rt_table_of_functions {
    unsigned version;
    RT_TABLE_FUNCTIONS(RT_TABLE_FIELD)
} rt_table_of_functions;

#endif
