// The core as the plug-in calls it, and what its failures mean to TensorFlow.
#ifndef RT_PLUGIN_CORE_H
#define RT_PLUGIN_CORE_H

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "rdma_transport_table.h"
#include "tensorflow.h"

namespace rdma_transport
{

namespace tf = tensorflow;
using absl::Status;
using absl::StrCat;
using Text = absl::string_view;

inline const rt_table_of_functions *core;

// Of all the servers in this process.
inline struct {
    std::atomic<int64_t> steps;
    std::atomic<int64_t> waiting_requests;
    std::atomic<int64_t> tensors_by_grpc;
} counters;

struct Release {
    void operator()(rt_transfer *transfer) const
    {
        core->transfer_release(transfer);
    }
    void operator()(rt_region *region) const
    {
        core->region_release(region);
    }
};
using Transfer = std::unique_ptr<rt_transfer, Release>;
using Region = std::unique_ptr<rt_region, Release>;

inline rt_bytes BytesOf(Text text)
{
    return {text.data(), text.size()};
}

inline Status StatusOf(rt_status status, const char *detail)
{
    auto told = [detail](Text what) { return detail ? StrCat(what, ": ", detail) : StrCat(what); };
    switch (status) {
    case RT_OK:
        return absl::OkStatus();
    case RT_CANCELLED:
        return absl::CancelledError("it was cancelled");
    case RT_WITHDRAWN:
        return absl::CancelledError("the sender withdrew it");
    case RT_CLOSED:
        return absl::CancelledError(told("the endpoint is closed"));
    case RT_ABORTED:
        return absl::AbortedError(told("the step was aborted"));
    case RT_PEER_LOST:
        return absl::UnavailableError(told("the peer was lost"));
    case RT_UNREACHABLE:
    case RT_UNAVAILABLE:
        return absl::UnavailableError(told("there is no link"));
    case RT_NO_MEMORY:
        return absl::ResourceExhaustedError(told("memory ran out"));
    default:
        return absl::InvalidArgumentError(told("it was refused"));
    }
}

inline Status StatusOf(const Transfer &ended)
{
    return StatusOf(core->transfer_status(ended.get()), core->transfer_detail(ended.get()));
}

inline Status Reword(const Status &status, Text message)
{
    Status reworded(status.code(), message);
    status.ForEachPayload(
        [&reworded](Text name, const absl::Cord &payload) { reworded.SetPayload(name, payload); });
    return reworded;
}

inline absl::StatusOr<Transfer> StartSend(rt_engine *engine, int peer, const rt_key &key,
                                          const rt_tensor &tensor)
{
    rt_status status;
    rt_error error;
    if (rt_transfer *transfer = core->send(engine, peer, &key, &tensor, &status, &error))
        return Transfer(transfer);
    return StatusOf(status, error.text);
}

inline absl::StatusOr<Transfer> StartReceive(rt_engine *engine, int peer, const rt_key &key,
                                             uint64_t dtypes = RT_ALL_DTYPES)
{
    rt_status status;
    rt_error error;
    if (rt_transfer *transfer = core->receive(engine, peer, &key, nullptr, dtypes, &status, &error))
        return Transfer(transfer);
    return StatusOf(status, error.text);
}

} // namespace rdma_transport

#endif
