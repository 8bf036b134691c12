// Answers other tasks' requests for the tensors that this task's steps make.
#ifndef RT_PLUGIN_PRODUCER_H
#define RT_PLUGIN_PRODUCER_H

#include "step.h"

namespace rdma_transport
{

class Producer
{
  public:
    Producer(EventLoop *loop, Directory *directory, const tf::WorkerEnv *environment)
        : loop_(loop), directory_(directory), environment_(environment)
    {
    }

    // Until the link ends.
    void Serve(int peer)
    {
        Status status = loop_->Receive(peer, RequestsKey(), [this, peer](const Transfer &receive) {
            Status status = StatusOf(receive);
            if (status.ok())
                status = Read(peer, Arrival(receive));
            if (status.ok())
                Serve(peer);
            else
                Forget(peer, status);
        });
        if (!status.ok())
            Forget(peer, status);
    }

  private:
    // Only `requests_` owns one, so TensorFlow's callbacks find it gone once it has been answered.
    struct Request {
        Channel channel;
        tf::Rendezvous::ParsedKey key;
        tf::Device *device;
        tsl::core::RefCountPtr<tf::RemoteRendezvous> step;
    };
    using Ticket = std::weak_ptr<Request>;

    Status Read(int peer, const Arrival &arrival)
    {
        const Status garbled = absl::InternalError("it sent a garbled request");
        if (!arrival.Holds(kRequests))
            return garbled;
        Channel channel{peer};
        Text verb;
        for (Text fields = arrival.bytes(); !fields.empty();) {
            if (!TakeRequest(&fields, &verb, &channel))
                return garbled;
            auto known = requests_.find(channel);
            if (known == requests_.end() && verb == kWant)
                Admit(channel);
            else if (verb == kWant)
                return garbled;
            else if (known != requests_.end())
                Answer(known->second, Message::OfStatus(absl::CancelledError("withdrawn")));
        }
        return absl::OkStatus();
    }

    // A peer that said goodbye hangs up by itself, once it has all that it was sent.
    void Forget(int peer, const Status &cause)
    {
        if (!absl::IsUnavailable(cause) && !absl::IsCancelled(cause))
            loop_->Cut(peer, cause);
        directory_->Remove(peer);
        auto first = requests_.lower_bound({peer, INT64_MIN});
        auto last = requests_.lower_bound({peer + 1, INT64_MIN});
        counters.waiting_requests -= std::distance(first, last);
        requests_.erase(first, last);
    }

    Status FindSource(Request *request) const
    {
        tf::Rendezvous::ParsedKey &key = request->key;
        TF_RETURN_IF_ERROR(tf::Rendezvous::ParseKey(request->channel.name, &key));
        TF_RETURN_IF_ERROR(environment_->device_mgr->LookupDevice(
            tf::DeviceNameUtils::LocalName(key.src_device), &request->device));
        if (request->device->attributes().incarnation() == key.src_incarnation)
            return absl::OkStatus();
        return absl::AbortedError(
            StrCat(key.src_device, " has restarted since the step was built"));
    }

    void Admit(const Channel &channel)
    {
        auto request = requests_[channel] = std::make_shared<Request>();
        counters.waiting_requests++;
        request->channel = channel;
        if (Status status = FindSource(request.get()); !status.ok())
            return Answer(request, Message::OfStatus(status));
        request->step = environment_->rendezvous_mgr->Find(channel.step);
        static_cast<Step &>(*request->step)
            .WhenBegun([this, ticket = Ticket(request)](auto &status) {
                loop_->Post([this, ticket, status] { AwaitTensor(ticket, status); });
            });
    }

    void AwaitTensor(const Ticket &ticket, const Status &beginning)
    {
        std::shared_ptr<Request> request = ticket.lock();
        if (!request)
            return;
        if (!beginning.ok())
            return Answer(request, Message::OfStatus(beginning));
        auto made = [this, ticket, device = request->device](const Status &status, const Args &args,
                                                             const Args &, const tf::Tensor &tensor,
                                                             bool dead) {
            if (!status.ok() || dead)
                return PostAnswer(ticket,
                                  dead ? std::make_shared<Message>() : Message::OfStatus(status));
            CopyToHost(device, args, tensor, [this, ticket](auto &status, auto &copy) {
                auto message = status.ok() ? Message::OfTensor(copy) : status;
                PostAnswer(ticket, message.ok() ? *message : Message::OfStatus(message.status()));
            });
        };
        // From here on TensorFlow holds the step, for as long as the request waits.
        auto step = std::move(request->step);
        static_cast<Step &>(*step).RecvLocalAsync(request->key, made);
    }

    void PostAnswer(const Ticket &ticket, std::shared_ptr<Message> message)
    {
        loop_->Post([this, ticket, message] {
            if (std::shared_ptr<Request> request = ticket.lock())
                Answer(request, message);
        });
    }

    void Answer(std::shared_ptr<Request> request, std::shared_ptr<Message> message)
    {
        requests_.erase(request->channel);
        counters.waiting_requests--;
        loop_->Send(request->channel.peer, request->channel.key(), std::move(message));
    }

    EventLoop *const loop_;
    Directory *const directory_;
    const tf::WorkerEnv *const environment_;
    std::map<Channel, std::shared_ptr<Request>> requests_;
};

} // namespace rdma_transport

#endif
