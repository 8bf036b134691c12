// A tensor on an accelerator goes by way of host memory, as it does with gRPC.
#ifndef RT_PLUGIN_DEVICES_H
#define RT_PLUGIN_DEVICES_H

#include <functional>

#include "core.h"

namespace rdma_transport
{

using Args = tf::Rendezvous::Args;
using Copied = std::function<void(const Status &, const tf::Tensor &)>;

// Null if the tensor is in host memory.
inline tf::DeviceContext *ContextOf(tf::Device *device, const Args &args)
{
    const auto *accelerator = device->tensorflow_accelerator_device_info();
    if (!accelerator || args.alloc_attrs.on_host())
        return nullptr;
    return args.device_context ? args.device_context : accelerator->default_context;
}

struct DeviceCopy {
    tf::Tensor from;
    tf::Tensor to;
};

inline Status NoRoom(const tf::Tensor &tensor, Text where)
{
    return absl::ResourceExhaustedError(
        StrCat("there is no room for ", tensor.TotalBytes(), " bytes on ", where));
}

inline void CopyToHost(tf::Device *device, const Args &args, const tf::Tensor &tensor, Copied done)
{
    tf::DeviceContext *context = ContextOf(device, args);
    if (!context || tensor.NumElements() == 0)
        return done(absl::OkStatus(), tensor);
    tf::AllocatorAttributes pinned;
    pinned.set_on_host(true);
    pinned.set_gpu_compatible(true);
    tf::Allocator *allocator = device->GetAllocator(pinned);
    auto copy = std::make_shared<DeviceCopy>(
        DeviceCopy{tensor, tf::Tensor(allocator, tensor.dtype(), tensor.shape())});
    if (!copy->to.IsInitialized())
        return done(NoRoom(tensor, "the host"), {});
    tf::CopyDeviceToHost(&copy->from, allocator, allocator, "rdma_transport", device, &copy->to,
                         context, [copy, done](const Status &status) { done(status, copy->to); });
}

inline void CopyToDevice(tf::Device *device, const Args &args, const tf::Tensor &tensor,
                         Copied done)
{
    tf::DeviceContext *context = ContextOf(device, args);
    if (!context)
        return done(absl::OkStatus(), tensor);
    auto copy = std::make_shared<DeviceCopy>(DeviceCopy{tensor, {}});
    if (!tf::DataTypeCanUseMemcpy(tensor.dtype()) || tensor.NumElements() == 0) {
        tf::TensorProto proto;
        tensor.AsProtoTensorContent(&proto);
        Status status = device->MakeTensorFromProto(proto, args.alloc_attrs, &copy->to);
        return done(status, copy->to);
    }
    copy->to = tf::Tensor(device->GetAllocator(args.alloc_attrs), tensor.dtype(), tensor.shape());
    if (!copy->to.IsInitialized())
        return done(NoRoom(tensor, device->name()), {});
    context->CopyCPUTensorToDevice(&copy->from, device, &copy->to,
                                   [copy, done](const Status &status) { done(status, copy->to); });
}

} // namespace rdma_transport

#endif
