// Explicit send and recv, on an endpoint that the program has made.
#ifndef RT_PLUGIN_OPS_H
#define RT_PLUGIN_OPS_H

#include <chrono>
#include <map>
#include <mutex>

#include "message.h"

namespace rdma_transport
{

// An op names its engine by a random token, since a graph can be saved or sent to another process.
class Engines
{
  public:
    static void Add(const std::string &token, rt_engine *engine)
    {
        std::lock_guard<std::mutex> lock(mutex_);
        by_token_[token] = engine;
    }

    static rt_engine *Find(const std::string &token)
    {
        std::lock_guard<std::mutex> lock(mutex_);
        auto place = by_token_.find(token);
        return place == by_token_.end() ? nullptr : place->second;
    }

  private:
    static inline std::mutex mutex_;
    static inline std::map<std::string, rt_engine *> by_token_;
};

class TransferOp : public tf::AsyncOpKernel
{
  public:
    explicit TransferOp(tf::OpKernelConstruction *context) : AsyncOpKernel(context)
    {
        std::string token;
        OP_REQUIRES_OK(context, context->GetAttr("endpoint", &token));
        OP_REQUIRES_OK(context, context->GetAttr("scope", &scope_));
        OP_REQUIRES_OK(context, context->GetAttr("peer", &peer_));
        OP_REQUIRES_OK(context, context->GetAttr("peer_name", &peer_name_));
        OP_REQUIRES_OK(context, context->GetAttr("has_step", &has_step_));
        OP_REQUIRES_OK(context, context->GetAttr("stall_warning", &stall_warning_));
        engine_ = Engines::Find(token);
        OP_REQUIRES(context, engine_,
                    absl::FailedPreconditionError("rdma_transport's send and recv run only in the "
                                                  "process that called or traced them"));
    }

    void ComputeAsync(tf::OpKernelContext *context, DoneCallback done) override
    {
        for (int index : {kKey, kStep, kTimeout})
            OP_REQUIRES_ASYNC(context, context->input(index).dims() == 0,
                              absl::InvalidArgumentError("a key, step or timeout must be a scalar"),
                              done);
        auto job = std::make_shared<Job>();
        job->context = context;
        const tf::tstring &text = context->input(kKey).scalar<tf::tstring>()();
        job->key = {BytesOf(scope_),
                    {text.data(), text.size()},
                    has_step_,
                    context->input(kStep).scalar<uint64_t>()()};
        if (Status status = Start(job.get()); !status.ok())
            return End(*job, status, done);
        if (Wait(*job, kPeek))
            return End(*job, Finish(*job), done);
        // TensorFlow has few threads, and may need them for the op that this one waits for.
        context->env()->SchedClosure([this, job, done] { End(*job, WaitLong(*job), done); });
    }

  protected:
    enum {
        kKey,
        kStep,
        kTimeout,
        kTensor
    };

    struct Job {
        tf::OpKernelContext *context;
        rt_key key;
        std::shared_ptr<Message> message;
        Transfer transfer;
    };

    virtual Status Start(Job *job) = 0;
    virtual bool Wait(const Job &job, double seconds) = 0;
    virtual Status Finish(const Job &job) = 0;

    static bool WaitForEnd(const Job &job, double seconds)
    {
        rt_transfer *transfer = job.transfer.get();
        return core->wait(&transfer, 1, RT_UNTIL_ANY, seconds);
    }

    rt_engine *engine_ = nullptr;
    int peer_;

  private:
    static constexpr double kPeek = 1e-3;
    static constexpr double kSlice = 0.05;

    std::string Subject(const Job &job) const
    {
        bool sending = num_outputs() == 0;
        return StrCat(sending ? "send" : "recv", " of '",
                      Text(job.key.text.data, job.key.text.length).substr(0, 300), "'",
                      has_step_ ? StrCat(" (step ", job.key.step, ")") : "",
                      sending ? " to " : " from ", peer_name_);
    }

    Status WaitLong(const Job &job)
    {
        const double timeout = job.context->input(kTimeout).scalar<double>()();
        tf::CancellationManager *cancellation = job.context->cancellation_manager();
        const auto started = std::chrono::steady_clock::now();
        double warn_after = stall_warning_;
        for (double waited = 0; waited < timeout;) {
            if (Wait(job, std::min(kSlice, timeout - waited)))
                return Finish(job);
            if (cancellation && (cancellation->IsCancelling() || cancellation->IsCancelled()))
                return Withdraw(job, absl::CancelledError("it was cancelled"));
            waited =
                std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
            if (waited >= warn_after) {
                LOG(WARNING) << Subject(job) << " has waited " << int(waited) << " s";
                warn_after = 2 * waited;
            }
        }
        return Withdraw(job,
                        absl::DeadlineExceededError(StrCat("it timed out after ", timeout, " s")));
    }

    // One whose payload is already moving finishes instead, unless its peer has stopped.
    Status Withdraw(const Job &job, const Status &cause)
    {
        core->cancel(job.transfer.get());
        while (!WaitForEnd(job, kSlice))
            core->cancel_stalled(job.transfer.get());
        return core->transfer_status(job.transfer.get()) == RT_CANCELLED ? cause : Finish(job);
    }

    void End(Job &job, const Status &status, const DoneCallback &done) const
    {
        if (!status.ok())
            job.context->SetStatus(
                Reword(status, StrCat(Subject(job), " failed: ", status.message())));
        job.transfer = nullptr;
        job.message = nullptr;
        done();
    }

    std::string scope_;
    std::string peer_name_;
    bool has_step_;
    float stall_warning_;
};

class SendOp : public TransferOp
{
  public:
    using TransferOp::TransferOp;

  private:
    Status Start(Job *job) override
    {
        auto message = Message::OfTensor(job->context->input(kTensor));
        TF_RETURN_IF_ERROR(message.status());
        job->message = *message;
        auto started = StartSend(engine_, peer_, job->key, job->message->tensor());
        if (started.ok())
            job->transfer = std::move(*started);
        return started.status();
    }

    bool Wait(const Job &job, double seconds) override
    {
        return core->buffer_send(job.transfer.get(), seconds);
    }

    // If it is still pending, it has a copy of its own.
    Status Finish(const Job &job) override
    {
        bool pending = core->transfer_status(job.transfer.get()) == RT_PENDING;
        return pending ? absl::OkStatus() : StatusOf(job.transfer);
    }
};

class RecvOp : public TransferOp
{
  public:
    using TransferOp::TransferOp;

  private:
    // The core leaves an array of another dtype queued.
    Status Start(Job *job) override
    {
        unsigned code = CodeOf(output_type(0));
        uint64_t allowed = uint64_t(1) << (code == RT_DTYPE_COUNT ? CodeOf(tf::DT_UINT8) : code);
        auto started = StartReceive(engine_, peer_, job->key, allowed);
        if (started.ok())
            job->transfer = std::move(*started);
        return started.status();
    }

    bool Wait(const Job &job, double seconds) override
    {
        return WaitForEnd(job, seconds);
    }

    Status Finish(const Job &job) override
    {
        if (core->transfer_status(job.transfer.get()) == RT_MISMATCH)
            return Mismatch(Arrival(job.transfer).Outline(), "; it can still be received");
        TF_RETURN_IF_ERROR(StatusOf(job.transfer));
        absl::StatusOr<tf::Tensor> tensor = Arrival(job.transfer).TakeTensor();
        TF_RETURN_IF_ERROR(tensor.status());
        if (tensor->dtype() != output_type(0))
            return Mismatch(NameOf(tensor->dtype()), "");
        job.context->set_output(0, std::move(*tensor));
        return absl::OkStatus();
    }

    static std::string NameOf(tf::DataType dtype)
    {
        const char *name = core->dtype_name(CodeOf(dtype));
        return name ? name : tf::DataTypeString(dtype);
    }

    Status Mismatch(Text found, Text advice) const
    {
        return absl::InvalidArgumentError(
            StrCat("the tensor is ", found, ", but dtype is ", NameOf(output_type(0)), advice));
    }
};

#define RT_REGISTER_TRANSFER_OP(name)                                                              \
    REGISTER_OP(name)                                                                              \
        .Input("key: string")                                                                      \
        .Input("step: uint64")                                                                     \
        .Input("timeout: double")                                                                  \
        .Attr("dtype: type")                                                                       \
        .Attr("endpoint: string")                                                                  \
        .Attr("scope: string")                                                                     \
        .Attr("peer: int")                                                                         \
        .Attr("peer_name: string")                                                                 \
        .Attr("has_step: bool")                                                                    \
        .Attr("stall_warning: float")                                                              \
        .SetIsStateful()                                                                           \
        .SetIsDistributedCommunication()                                                           \
        .SetShapeFn(tf::shape_inference::UnknownShape)

RT_REGISTER_TRANSFER_OP("RdmaTransportSend").Input("tensor: dtype");
RT_REGISTER_TRANSFER_OP("RdmaTransportRecv").Output("tensor: dtype");
REGISTER_KERNEL_BUILDER(Name("RdmaTransportSend").Device(tf::DEVICE_CPU), SendOp);
REGISTER_KERNEL_BUILDER(Name("RdmaTransportRecv").Device(tf::DEVICE_CPU), RecvOp);

} // namespace rdma_transport

#endif
