// TensorFlow's rendezvous for one step, with remote receives handed to the consumer.
#ifndef RT_PLUGIN_STEP_H
#define RT_PLUGIN_STEP_H

#include "consumer.h"

namespace rdma_transport
{

class Step : public tf::BaseRemoteRendezvous
{
  public:
    using Begun = std::function<void(const Status &)>;

    Step(const tf::WorkerEnv *environment, int64_t id, Consumer *consumer)
        : BaseRemoteRendezvous(environment, id), consumer_(consumer)
    {
        counters.steps++;
    }

    // A request can come before its step, or after it. The base class would keep such a request,
    // and the step with it, for ever, even through an abort.
    void WhenBegun(Begun begun)
    {
        std::unique_lock<std::mutex> lock(mutex_);
        if (!beginning_)
            return waiting_.push_back(std::move(begun));
        lock.unlock();
        begun(*beginning_);
    }

    Status Initialize(tf::WorkerSession *session) override
    {
        Status status = BaseRemoteRendezvous::Initialize(session);
        Begin(status);
        return status;
    }

    void StartAbort(const Status &cause) override
    {
        BaseRemoteRendezvous::StartAbort(cause);
        Begin(tf::StatusGroup::MakeDerived(cause));
    }

    // The base class holds the step until after `done`, by when it may have been cleaned up, and
    // TensorFlow never frees a step that is still held then.
    void RecvAsync(const ParsedKey &key, const Args &args, DoneCallback done) override
    {
        bool remote =
            tf::DeviceNameUtils::HasSomeDetails(key.src) && !IsSameWorker(key.src, key.dst);
        if (remote && is_initialized())
            RecvFromRemoteAsync(key, args, std::move(done));
        else
            BaseRemoteRendezvous::RecvAsync(key, args, std::move(done));
    }

  protected:
    void RecvFromRemoteAsync(const ParsedKey &key, const Args &args, DoneCallback done) override
    {
        auto fetch = std::make_shared<Fetch>();
        fetch->step = step_id_;
        fetch->key = key;
        fetch->args = args;
        fetch->session = session();
        Status status = session()->device_mgr()->LookupDevice(key.dst_device, &fetch->device);
        if (!status.ok())
            return done(status, {}, args, {}, false);
        auto call = std::make_shared<Call>(consumer_, fetch);
        fetch->done = [this, call, args, done = std::move(done)](
                          const Status &status, const tf::Tensor &tensor, bool dead) {
            DeregisterCall(call.get(), args);
            Unref();
            done(status, {}, args, tensor, dead);
        };
        Ref();
        RegisterCall(call.get(), args);
        consumer_->Start(fetch);
    }

  private:
    // How the base class tells of an abort or a cancellation.
    class Call : public tf::BaseRecvTensorCall
    {
      public:
        Call(Consumer *consumer, std::shared_ptr<Fetch> fetch)
            : consumer_(consumer), fetch_(std::move(fetch))
        {
        }
        void StartAbort(const Status &cause) override
        {
            consumer_->Cancel(fetch_, cause);
        }
        void Start(std::function<void()>) override
        {
        }
        Status status() const override
        {
            return absl::OkStatus();
        }

      private:
        Consumer *const consumer_;
        const std::shared_ptr<Fetch> fetch_;
    };

    ~Step() override
    {
        counters.steps--;
    }

    void Begin(const Status &status)
    {
        std::unique_lock<std::mutex> lock(mutex_);
        if (beginning_)
            return;
        beginning_ = status;
        std::vector<Begun> waiting = std::exchange(waiting_, {});
        lock.unlock();
        for (Begun &begun : waiting)
            begun(status);
    }

    Consumer *const consumer_;
    std::mutex mutex_;
    std::optional<Status> beginning_;
    std::vector<Begun> waiting_;
};

class Steps : public tf::BaseRendezvousMgr
{
  public:
    Steps(const tf::WorkerEnv *environment, Consumer *consumer)
        : BaseRendezvousMgr(environment), consumer_(consumer)
    {
    }

  protected:
    tsl::core::RefCountPtr<tf::BaseRemoteRendezvous>
    Create(int64_t id, const tf::WorkerEnv *environment) override
    {
        return tsl::core::RefCountPtr<tf::BaseRemoteRendezvous>(
            new Step(environment, id, consumer_));
    }

  private:
    Consumer *const consumer_;
};

} // namespace rdma_transport

#endif
