// How things travel. A tensor of numbers is the core's array, and is never copied here. Anything
// else is a mapping with one array of bytes, whose name says what they are.
#ifndef RT_PLUGIN_MESSAGE_H
#define RT_PLUGIN_MESSAGE_H

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "core.h"

namespace rdma_transport
{

constexpr Text kProto = "TensorProto";
constexpr Text kStatus = "Status";
constexpr Text kRequests = "Requests";

// ---- Lists of texts, each after its length ----

inline void AppendField(std::string *fields, Text field)
{
    uint32_t length = field.size();
    fields->append(reinterpret_cast<const char *>(&length), sizeof length);
    fields->append(field.data(), length);
}

inline bool TakeField(Text *fields, Text *field)
{
    uint32_t length;
    if (fields->size() < sizeof length)
        return false;
    std::memcpy(&length, fields->data(), sizeof length);
    if (fields->size() - sizeof length < length)
        return false;
    *field = fields->substr(sizeof length, length);
    fields->remove_prefix(sizeof length + length);
    return true;
}

// The payloads matter: one of them tells a step's first error from those that it caused.
inline std::string EncodeStatus(const Status &status)
{
    std::string fields;
    AppendField(&fields, StrCat(status.raw_code()));
    AppendField(&fields, status.message());
    status.ForEachPayload([&fields](Text name, const absl::Cord &payload) {
        AppendField(&fields, name);
        AppendField(&fields, std::string(payload));
    });
    return fields;
}

inline Status DecodeStatus(Text fields)
{
    Text name, value;
    int code;
    if (!TakeField(&fields, &name) || !TakeField(&fields, &value) ||
        !absl::SimpleAtoi(name, &code) || code == 0)
        return absl::InternalError("the peer sent a garbled status");
    Status status(static_cast<absl::StatusCode>(code), value);
    while (TakeField(&fields, &name) && TakeField(&fields, &value))
        status.SetPayload(name, absl::Cord(value));
    return status;
}

// ---- Types ----

// By the core's code. DT_INVALID stands for what TensorFlow lacks.
inline const std::array<tf::DataType, RT_DTYPE_COUNT> &Dtypes()
{
    static const auto dtypes = [] {
        std::array<tf::DataType, RT_DTYPE_COUNT> found{};
        for (unsigned code = 0; code < RT_DTYPE_COUNT; code++) {
            tf::DataType dtype;
            if (tf::DataTypeFromString(core->dtype_name(code), &dtype) &&
                tf::DataTypeCanUseMemcpy(dtype) &&
                size_t(tf::DataTypeSize(dtype)) == core->dtype_size(code))
                found[code] = dtype;
        }
        return found;
    }();
    return dtypes;
}

// RT_DTYPE_COUNT for one that the core lacks.
inline unsigned CodeOf(tf::DataType dtype)
{
    if (dtype == tf::DT_INVALID)
        return RT_DTYPE_COUNT;
    return std::find(Dtypes().begin(), Dtypes().end(), dtype) - Dtypes().begin();
}

// ---- Going out ----

// It owns what a send borrows. An empty one is the dead tensor.
class Message
{
  public:
    Message() = default;
    Message(const Message &) = delete;

    static std::shared_ptr<Message> OfBytes(Text kind, std::string bytes)
    {
        auto message = std::make_shared<Message>();
        message->bytes_ = std::move(bytes);
        message->shape_ = {int64_t(message->bytes_.size())};
        message->Describe(RT_MAPPING, kind, message->bytes_.data(), tf::DT_UINT8);
        return message;
    }

    static std::shared_ptr<Message> OfStatus(const Status &status)
    {
        return OfBytes(kStatus, EncodeStatus(status));
    }

    static absl::StatusOr<std::shared_ptr<Message>> OfTensor(const tf::Tensor &tensor)
    {
        if (CodeOf(tensor.dtype()) == RT_DTYPE_COUNT || tensor.dims() > RT_MAX_DIMENSIONS ||
            !tensor.IsInitialized())
            return OfProto(tensor);
        auto message = std::make_shared<Message>();
        message->held_ = tensor;
        for (int axis = 0; axis < tensor.dims(); axis++)
            message->shape_.push_back(tensor.dim_size(axis));
        message->Describe(RT_ARRAY, {}, tensor.tensor_data().data(), tensor.dtype());
        return message;
    }

    const rt_tensor &tensor() const
    {
        return tensor_;
    }

  private:
    static absl::StatusOr<std::shared_ptr<Message>> OfProto(const tf::Tensor &tensor)
    {
        tf::TensorProto proto;
        std::string bytes;
        tensor.AsProtoTensorContent(&proto);
        if (proto.ByteSizeLong() > INT32_MAX || !proto.SerializeToString(&bytes))
            return absl::InvalidArgumentError(StrCat("a tensor of ",
                                                     tf::DataTypeString(tensor.dtype()),
                                                     " travels as a TensorProto, of under 2 GiB"));
        return OfBytes(kProto, std::move(bytes));
    }

    void Describe(rt_form form, Text name, const char *data, tf::DataType dtype)
    {
        part_.name = BytesOf(name);
        part_.data = const_cast<char *>(data);
        part_.dtype = CodeOf(dtype);
        part_.dimensions = shape_.size();
        part_.shape = shape_.data();
        tensor_ = {form, 1, &part_};
    }

    tf::Tensor held_;
    std::string bytes_;
    std::vector<int64_t> shape_;
    rt_part part_{};
    rt_tensor tensor_{RT_DEAD, 0, nullptr, {}};
};

// ---- Coming in ----

class PoolBuffer : public tf::TensorBuffer
{
  public:
    PoolBuffer(Region region, size_t size)
        : TensorBuffer(core->region_data(region.get())), region_(std::move(region)), size_(size)
    {
    }
    size_t size() const override
    {
        return size_;
    }
    TensorBuffer *root_buffer() override
    {
        return this;
    }
    void FillAllocationDescription(tf::AllocationDescription *description) const override
    {
        description->set_requested_bytes(size_);
        description->set_allocator_name("rdma_transport");
    }

  private:
    Region region_;
    size_t size_;
};

// What a receive found. It must not outlive the receive.
class Arrival
{
  public:
    explicit Arrival(const Transfer &receive) : region_(core->transfer_take(receive.get()))
    {
        if (core->reader_open(&reader_, core->transfer_found(receive.get())))
            core->reader_next(&reader_);
    }

    bool dead() const
    {
        return reader_.form == RT_DEAD;
    }

    bool Holds(Text kind) const
    {
        return reader_.form == RT_MAPPING && reader_.count == 1 &&
               Text(reader_.part.name.data, reader_.part.name.length) == kind;
    }

    Text bytes() const
    {
        if (reader_.size == 0)
            return {};
        return {static_cast<const char *>(core->region_data(region_.get())), reader_.size};
    }

    std::string Outline() const
    {
        if (reader_.form != RT_ARRAY)
            return dead() ? "DEAD" : Holds(kProto) ? "a TensorProto" : "a mapping";
        return StrCat(reader_.part.dtype & RT_BIG_ENDIAN ? "big-endian " : "",
                      core->dtype_name(reader_.part.dtype));
    }

    absl::StatusOr<tf::Tensor> TakeTensor()
    {
        if (Holds(kStatus))
            return DecodeStatus(bytes());
        if (Holds(kProto))
            return ParseProto();
        const rt_part &part = reader_.part;
        if (reader_.form != RT_ARRAY || part.dtype >= RT_DTYPE_COUNT ||
            Dtypes()[part.dtype] == tf::DT_INVALID)
            return absl::InvalidArgumentError(
                StrCat("what came is ", Outline(), ", which a tf.Tensor cannot hold"));
        tf::TensorShape shape;
        TF_RETURN_IF_ERROR(
            tf::TensorShape::BuildTensorShape({part.shape, part.dimensions}, &shape));
        if (reader_.size == 0)
            return tf::Tensor(Dtypes()[part.dtype], shape);
        tf::core::RefCountPtr<tf::TensorBuffer> buffer(
            new PoolBuffer(std::move(region_), reader_.size));
        return tf::Tensor(Dtypes()[part.dtype], shape, std::move(buffer));
    }

  private:
    absl::StatusOr<tf::Tensor> ParseProto() const
    {
        tf::TensorProto proto;
        tf::TensorShape shape;
        tf::Tensor tensor;
        // TensorFlow would fill in any number of missing elements. A real one takes a byte or more.
        if (reader_.size > INT32_MAX || !proto.ParseFromArray(bytes().data(), reader_.size) ||
            !tf::TensorShape::IsValid(proto.tensor_shape()) ||
            !tf::TensorShape::BuildTensorShape(proto.tensor_shape(), &shape).ok() ||
            uint64_t(shape.num_elements()) > reader_.size || !tensor.FromProto(proto))
            return absl::InvalidArgumentError("what came is a TensorProto that cannot be read");
        return tensor;
    }

    Region region_;
    rt_reader reader_{};
};

} // namespace rdma_transport

#endif
