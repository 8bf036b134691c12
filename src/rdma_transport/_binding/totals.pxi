# What all the endpoints of the process have done.

cdef extern from "rdma_transport_totals.h" nogil:
    enum:
        RT_OPERATION_RECEIVE, RT_OPERATION_SEND, RT_OPERATION_FETCH, RT_OPERATION_COLLECTIVE
        RT_OPERATIONS, RT_STATUSES, RT_TIME_BUCKETS, RT_TRANSPORTS

    const double rt_time_bounds[RT_TIME_BUCKETS]

    ctypedef struct rt_operation_totals:
        uint64_t pending
        uint64_t failed[RT_STATUSES]
        uint64_t succeeded[RT_TIME_BUCKETS]
        double seconds

    ctypedef struct rt_transport_totals:
        const char *name
        uint64_t bytes_sent
        uint64_t bytes_received
        uint64_t links

    ctypedef struct rt_totals:
        rt_operation_totals operations[RT_OPERATIONS]
        rt_transport_totals transports[RT_TRANSPORTS]
        uint64_t lost_peers
        uint64_t buffered_bytes
        uint64_t rails
        uint64_t rails_down

    void rt_process_totals(rt_totals *)
    void rt_transfer_mark_overdue(rt_transfer *)

cdef dict operation_names = {
    RT_OPERATION_SEND: "send",
    RT_OPERATION_RECEIVE: "recv",
    RT_OPERATION_FETCH: "fetch",
    RT_OPERATION_COLLECTIVE: "collective",
}
cdef dict error_names = {
    RT_CANCELLED: "TransferCancelledError",
    RT_WITHDRAWN: "TransferCancelledError",
    RT_CLOSED: "TransferCancelledError",
    RT_ABORTED: "StepAbortedError",
    RT_MISMATCH: "TensorMismatchError",
    RT_PEER_LOST: "PeerLostError",
    RT_UNREACHABLE: "TransferTimeoutError",
    RT_NO_MEMORY: "MemoryError",
    RT_INVALID: "ConfigError",
    RT_UNAVAILABLE: "ConfigError",
    RT_GPU_FAILED: "TransportError",
}


cdef dict operation_totals(const rt_operation_totals *counts):
    cdef int status
    errors = dict.fromkeys(error_names.values(), 0)
    for status, name in error_names.items():
        errors[name] += counts.failed[status]
    return {
        "pending": counts.pending,
        "errors": errors,
        "times": {rt_time_bounds[it]: counts.succeeded[it] for it in range(RT_TIME_BUCKETS)},
        "seconds": counts.seconds,
    }


def totals():
    """What all of this process's endpoints have done, as plain data. Closed ones still count.

    `times` counts the successes by the upper bound of their seconds, and `seconds` is their sum.
    It never starts an endpoint.
    """
    cdef rt_totals counts
    cdef rt_transport_totals transport
    cdef int index
    with nogil:
        rt_process_totals(&counts)
    operations, transports = {}, {}
    for index, name in operation_names.items():
        operations[name] = operation_totals(&counts.operations[index])
    for index in range(RT_TRANSPORTS):
        transport = counts.transports[index]
        transports[text_at(transport.name)] = {
            "bytes_sent": transport.bytes_sent,
            "bytes_received": transport.bytes_received,
            "links": transport.links,
        }
    return {
        "ops": operations,
        "transports": transports,
        "lost_peers": counts.lost_peers,
        "buffered_bytes": counts.buffered_bytes,
        "lanes": counts.rails,
        "lanes_down": counts.rails_down,
    }
