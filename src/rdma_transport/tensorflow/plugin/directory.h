// Finds the link to the task that holds a tensor. The first time, that task is asked over gRPC for
// its card, which says where it listens, and Python makes the link.
#ifndef RT_PLUGIN_DIRECTORY_H
#define RT_PLUGIN_DIRECTORY_H

#include <set>

#include "event_loop.h"

namespace rdma_transport
{

// The question is a request for the logs of this step. A server without the plug-in has none, and
// says so at once.
constexpr int64_t kCardStep = -0x72646d615f7466;
constexpr int kByGrpc = -1;
// From Python in place of a rank: the task answered over gRPC, but its link port does not.
constexpr int kBlocked = -2;

class Directory
{
  public:
    // With a peer's rank, or kByGrpc.
    using Found = std::function<void(const absl::StatusOr<int> &)>;
    // It may block, and leads to a call of Resolve.
    using Dial = std::function<void(const std::string &route, const std::string &task,
                                    const std::string &card)>;

    Directory(EventLoop *loop, Dial dial) : loop_(loop), dial_(std::move(dial))
    {
    }

    // A task that has restarted has new incarnations, and so is asked again.
    void Find(const tf::Rendezvous::ParsedKey &key, tf::WorkerSession *session, Found found)
    {
        std::string name = StrCat(key.src_device, ";", key.src_incarnation);
        auto [place, fresh] = routes_.try_emplace(name);
        Route &route = place->second;
        if (route.peer) {
            int peer = *route.peer;
            if (std::exchange(route.retry_due, false))
                AskForCard(name, std::string(route.task), session->GetSharedWorkerCache());
            return found(peer);
        }
        route.waiting.push_back(std::move(found));
        if (!fresh)
            return;
        tf::DeviceNameUtils::GetTaskName(key.src, &route.task);
        route.serial = ++serial_;
        loop_->After(kPatience, [this, name, serial = serial_] { StopWaiting(name, serial); });
        AskForCard(name, route.task, session->GetSharedWorkerCache());
    }

    void Resolve(const std::string &name, absl::StatusOr<int> peer)
    {
        auto place = routes_.find(name);
        if (place == routes_.end())
            return;
        if (peer.ok() && *peer == kBlocked) {
            peer = kByGrpc;
            loop_->After(kPatience, [this, name] { AllowRetry(name); });
        }
        if (peer.ok() && *peer != kByGrpc && !linked_.count(*peer))
            peer = absl::UnavailableError(StrCat("the new link to ", place->second.task, " broke"));
        std::vector<Found> waiting = std::exchange(place->second.waiting, {});
        if (peer.ok())
            place->second.peer = *peer;
        else
            routes_.erase(place);
        for (Found &found : waiting)
            found(peer);
    }

    void Add(int peer)
    {
        linked_.insert(peer);
    }

    void Remove(int peer)
    {
        linked_.erase(peer);
        for (auto place = routes_.begin(); place != routes_.end();)
            place = place->second.peer == peer ? routes_.erase(place) : std::next(place);
    }

  private:
    static constexpr int kPatience = 10;

    struct Route {
        std::string task;
        uint64_t serial;
        std::optional<int> peer;
        std::vector<Found> waiting;
        bool retry_due = false;
    };

    // The next tensor starts another attempt at a link, and does not wait for it.
    void AllowRetry(const std::string &name)
    {
        auto place = routes_.find(name);
        if (place != routes_.end() && place->second.peer == kByGrpc)
            place->second.retry_due = true;
    }

    void AskForCard(const std::string &name, const std::string &task,
                    std::shared_ptr<tf::WorkerCacheInterface> workers)
    {
        tf::WorkerInterface *worker = workers->GetOrCreateWorker(task);
        if (!worker)
            return Resolve(name, absl::InternalError(StrCat("the cluster has no task ", task)));
        auto request = std::make_shared<tf::LoggingRequest>();
        auto response = std::make_shared<tf::LoggingResponse>();
        request->add_fetch_step_id(kCardStep);
        auto answered = [=, held = request](const Status &status) {
            loop_->Post([=] {
                workers->ReleaseWorker(task, worker);
                if (status.ok())
                    ReadCard(name, task, *response);
                else
                    Resolve(name, status);
            });
        };
        worker->LoggingAsync(request.get(), response.get(), answered);
    }

    void ReadCard(const std::string &name, const std::string &task,
                  const tf::LoggingResponse &response)
    {
        if (response.step_size() != 1 || response.step(0).step_stats().dev_stats_size() != 1) {
            LOG(WARNING) << "rdma_transport: tensors from " << task
                         << " come by gRPC, since its protocol is not grpc+verbs";
            return Resolve(name, kByGrpc);
        }
        std::string card = response.step(0).step_stats().dev_stats(0).device();
        tf::Env::Default()->SchedClosure([=] { dial_(name, task, card); });
    }

    // Linking needs the GIL at both ends, and a few of TensorFlow's calls wait with it held.
    void StopWaiting(const std::string &name, uint64_t serial)
    {
        auto place = routes_.find(name);
        if (place == routes_.end() || place->second.serial != serial || place->second.peer)
            return;
        LOG(WARNING) << "rdma_transport: there is no link to " << place->second.task << " after "
                     << kPatience << " s; its tensors come by gRPC until there is";
        Resolve(name, kByGrpc);
    }

    EventLoop *const loop_;
    const Dial dial_;
    std::map<std::string, Route> routes_;
    std::set<int> linked_;
    uint64_t serial_ = 0;
};

} // namespace rdma_transport

#endif
