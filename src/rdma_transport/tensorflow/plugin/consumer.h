// Fetches the tensors that this task's steps need from others.
#ifndef RT_PLUGIN_CONSUMER_H
#define RT_PLUGIN_CONSUMER_H

#include <deque>

#include "devices.h"
#include "directory.h"
#include "requests.h"

namespace rdma_transport
{

struct Fetch {
    using Done = std::function<void(const Status &, const tf::Tensor &, bool dead)>;

    int64_t step;
    tf::Rendezvous::ParsedKey key;
    // These three belong to the step, and may be gone once `done` has been taken.
    Args args;
    tf::WorkerSession *session;
    tf::Device *device;
    Done done;

    bool started = false;
    std::optional<Channel> asked_on;
    std::unique_ptr<tf::CancellationManager> by_grpc;
    Status cancellation;

    void Finish(const Status &status, const tf::Tensor &tensor = {}, bool dead = false)
    {
        if (done)
            std::exchange(done, nullptr)(status, tensor, dead);
    }
};

class Consumer
{
  public:
    Consumer(EventLoop *loop, Directory *directory, const tf::WorkerEnv *environment)
        : loop_(loop), directory_(directory), outbox_(loop), grpc_(environment)
    {
    }

    // ---- From any thread ----

    void Start(std::shared_ptr<Fetch> fetch)
    {
        loop_->Post([this, fetch] {
            fetch->started = true;
            if (!fetch->cancellation.ok())
                return fetch->Finish(fetch->cancellation);
            directory_->Find(fetch->key, fetch->session,
                             [this, fetch](const auto &peer) { Route(fetch, peer); });
        });
    }

    // The step need not wait for the producer, whose answer is thrown away when it comes.
    void Cancel(std::shared_ptr<Fetch> fetch, const Status &cause)
    {
        loop_->Post([this, fetch, cause] {
            if (!fetch->done)
                return;
            fetch->cancellation.Update(cause);
            // Until Start, the caller is still inside the step, which finishing may free.
            if (!fetch->started)
                return;
            if (fetch->by_grpc)
                return fetch->by_grpc->StartCancel();
            if (fetch->asked_on)
                outbox_.Add(kWithdraw, *fetch->asked_on);
            fetch->Finish(cause);
        });
    }

  private:
    // Only the first has been asked for, so that an answer cannot be taken for another's.
    using Queues = std::map<Channel, std::deque<std::shared_ptr<Fetch>>>;

    void Route(const std::shared_ptr<Fetch> &fetch, const absl::StatusOr<int> &peer)
    {
        if (!fetch->done || !peer.ok())
            return fetch->Finish(peer.status());
        if (*peer == kByGrpc)
            return UseGrpc(fetch);
        auto [queue, fresh] =
            queues_.try_emplace({*peer, fetch->step, StrCat(fetch->key.FullKey())});
        queue->second.push_back(fetch);
        if (fresh)
            AskForNext(queue);
    }

    void AskForNext(Queues::iterator queue)
    {
        auto &[channel, fetches] = *queue;
        for (; !fetches.empty(); fetches.pop_front()) {
            Fetch &fetch = *fetches.front();
            if (!fetch.done)
                continue;
            // The receive goes first, so that its buffer is on offer when the request is read.
            Status status = loop_->Receive(channel.peer, channel.key(),
                                           [this, queue](auto &ended) { Answered(queue, ended); });
            if (status.ok()) {
                fetch.asked_on = channel;
                return outbox_.Add(kWant, channel);
            }
            fetch.Finish(Explain(fetch, status));
        }
        queues_.erase(queue);
    }

    void Answered(Queues::iterator queue, const Transfer &receive)
    {
        std::shared_ptr<Fetch> fetch = std::move(queue->second.front());
        queue->second.pop_front();
        Status status = StatusOf(receive);
        // Otherwise the producer would hold the tensor for ever.
        if (absl::IsResourceExhausted(status))
            loop_->Cut(queue->first.peer, status);
        AskForNext(queue);
        if (!status.ok())
            fetch->Finish(Explain(*fetch, status));
        else if (fetch->done)
            Deliver(*fetch, Arrival(receive));
    }

    static void Deliver(Fetch &fetch, Arrival arrival)
    {
        if (arrival.dead())
            return fetch.Finish(absl::OkStatus(), {}, true);
        absl::StatusOr<tf::Tensor> tensor = arrival.TakeTensor();
        if (!tensor.ok())
            return fetch.Finish(Explain(fetch, tensor.status()));
        CopyToDevice(fetch.device, fetch.args, *tensor,
                     [done = std::exchange(fetch.done, nullptr)](auto &status, auto &copy) {
                         done(status, copy, false);
                     });
    }

    // By the last words, ClusterCoordinator tells a lost parameter server from a lost worker.
    static Status Explain(const Fetch &fetch, const Status &status)
    {
        return Reword(status, StrCat("rdma_transport: recv of '", fetch.key.edge_name, "' (step ",
                                     fetch.step, ") failed: ", status.message(),
                                     "\nSee also any GRPC error information from remote target ",
                                     fetch.key.src_device));
    }

    void UseGrpc(const std::shared_ptr<Fetch> &fetch)
    {
        auto step = grpc_.Find(fetch->step);
        if (Status status = step->Initialize(fetch->session); !status.ok())
            return fetch->Finish(status);
        fetch->by_grpc = std::make_unique<tf::CancellationManager>();
        Args args = fetch->args;
        args.cancellation_manager = fetch->by_grpc.get();
        counters.tensors_by_grpc++;
        step->RecvAsync(fetch->key, args,
                        [this, fetch](auto &status, auto &, auto &, auto &tensor, bool dead) {
                            loop_->Post([fetch, status, tensor, dead] {
                                fetch->cancellation.Update(status);
                                fetch->Finish(fetch->cancellation, tensor, dead);
                            });
                        });
    }

    EventLoop *const loop_;
    Directory *const directory_;
    Outbox outbox_;
    Queues queues_;
    tf::RpcRendezvousMgr grpc_;
};

} // namespace rdma_transport

#endif
