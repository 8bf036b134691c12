/* libibverbs, loaded when first needed, so that one build runs with and without it. */
#ifndef RT_TRANSPORT_VERBS_LIBRARY_H
#define RT_TRANSPORT_VERBS_LIBRARY_H

#include <infiniband/verbs.h>

#include "rdma_transport.h"

/* The member's name, the symbol, and its version: unversioned look-ups may find the 1.0 ABI. */
#define RT_VERBS_FUNCTIONS(X)                                                                      \
    X(get_device_list, ibv_get_device_list, "1.1")                                                 \
    X(free_device_list, ibv_free_device_list, "1.1")                                               \
    X(get_device_name, ibv_get_device_name, "1.1")                                                 \
    X(open_device, ibv_open_device, "1.1")                                                         \
    X(close_device, ibv_close_device, "1.1")                                                       \
    X(query_device, ibv_query_device, "1.1")                                                       \
    X(query_port, ibv_query_port, "1.1")                                                           \
    X(query_gid, _ibv_query_gid_ex, "1.11")                                                        \
    X(is_fork_initialized, ibv_is_fork_initialized, "1.13")                                        \
    X(fork_init, ibv_fork_init, "1.1")                                                             \
    X(alloc_pd, ibv_alloc_pd, "1.1")                                                               \
    X(dealloc_pd, ibv_dealloc_pd, "1.1")                                                           \
    X(reg_mr, ibv_reg_mr_iova2, "1.8")                                                             \
    X(reg_dmabuf_mr, ibv_reg_dmabuf_mr, "1.12")                                                    \
    X(dereg_mr, ibv_dereg_mr, "1.1")                                                               \
    X(create_comp_channel, ibv_create_comp_channel, "1.0")                                         \
    X(destroy_comp_channel, ibv_destroy_comp_channel, "1.0")                                       \
    X(create_cq, ibv_create_cq, "1.1")                                                             \
    X(resize_cq, ibv_resize_cq, "1.1")                                                             \
    X(destroy_cq, ibv_destroy_cq, "1.1")                                                           \
    X(get_cq_event, ibv_get_cq_event, "1.1")                                                       \
    X(ack_cq_events, ibv_ack_cq_events, "1.1")                                                     \
    X(create_srq, ibv_create_srq, "1.1")                                                           \
    X(destroy_srq, ibv_destroy_srq, "1.1")                                                         \
    X(create_qp, ibv_create_qp, "1.1")                                                             \
    X(modify_qp, ibv_modify_qp, "1.1")                                                             \
    X(destroy_qp, ibv_destroy_qp, "1.1")                                                           \
    X(get_async_event, ibv_get_async_event, "1.1")                                                 \
    X(ack_async_event, ibv_ack_async_event, "1.1")                                                 \
    X(event_type_str, ibv_event_type_str, "1.1")                                                   \
    X(wc_status_str, ibv_wc_status_str, "1.1")

typedef struct rt_verbs_library {
#define RT_DECLARE(member, symbol, version) __typeof__(symbol) *member;
    RT_VERBS_FUNCTIONS(RT_DECLARE)
#undef RT_DECLARE
} rt_verbs_library;

extern rt_verbs_library rt_ibv;

rt_status rt_verbs_load(rt_error *error);

#endif
