/* What all the engines of this process have done, for monitoring. Every function is thread-safe. */
#ifndef RDMA_TRANSPORT_TOTALS_H
#define RDMA_TRANSPORT_TOTALS_H

#include "rdma_transport.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What a caller has asked for. The messages of a collective or a fetch are not counted apart. */
typedef enum rt_operation {
    RT_OPERATION_RECEIVE,
    RT_OPERATION_SEND,
    RT_OPERATION_FETCH,
    RT_OPERATION_COLLECTIVE,
    RT_OPERATIONS,
} rt_operation;

enum {
    RT_TIME_BUCKETS = 16,
    RT_TRANSPORTS = 4,
};

/* The longest time in each bucket, in seconds. The last is INFINITY. */
extern const double rt_time_bounds[RT_TIME_BUCKETS];

typedef struct rt_operation_totals {
    uint64_t pending;
    uint64_t failed[RT_STATUSES];        /* every time-out is under RT_UNREACHABLE */
    uint64_t succeeded[RT_TIME_BUCKETS]; /* by the time that they took */
    double seconds;                      /* of those that succeeded */
} rt_operation_totals;

typedef struct rt_transport_totals {
    const char *name;
    uint64_t bytes_sent;
    uint64_t bytes_received;
    uint64_t links;
} rt_transport_totals;

typedef struct rt_totals {
    rt_operation_totals operations[RT_OPERATIONS];
    rt_transport_totals transports[RT_TRANSPORTS];
    uint64_t lost_peers; /* links that ended without a goodbye */
    uint64_t buffered_bytes;
    uint64_t rails; /* over all links, as rt_engine_rail_stats gives them */
    uint64_t rails_down;
} rt_totals;

/* The counts include engines that were freed, and start from zero in the child of a fork. */
void rt_process_totals(rt_totals *totals);
/* For a caller that is about to cancel a transfer whose time is up: it counts as a time-out. */
void rt_transfer_mark_overdue(rt_transfer *transfer);

#ifdef __cplusplus
}
#endif
#endif
