// The grpc+verbs server: TensorFlow's gRPC server with another rendezvous.
#ifndef RT_PLUGIN_SERVER_H
#define RT_PLUGIN_SERVER_H

#include "producer.h"

namespace rdma_transport
{

constexpr Text kProtocol = "grpc+verbs";

// What Python answers when a server is made.
struct Opening {
    rt_engine *engine;
    char card[64];
    char problem[2048];
};

class Exchange;

// Python's part. Each takes the GIL, so none is called from the event loop or a thread of gRPC's.
inline struct Hooks {
    void (*open)(const char *server_def, size_t length, Opening *opening);
    void (*start)(rt_engine *engine, Exchange *exchange);
    void (*dial)(rt_engine *engine, const char *route, const char *task, const char *card,
                 const char *addresses);
    void (*close)(rt_engine *engine);
} hooks;

// Set before Python ends, after which it must not be called.
inline std::atomic<bool> python_is_gone;

// All that a server adds to gRPC's. It is never freed, since Python and the event loop may outlive
// the server.
class Exchange
{
  public:
    Exchange(rt_engine *engine, rt_cq *cq, const tf::WorkerEnv *environment)
        : engine_(engine), loop_(engine, cq),
          directory_(&loop_,
                     [this](auto &route, auto &task, auto &card) { Dial(route, task, card); }),
          consumer_(&loop_, &directory_, environment), producer_(&loop_, &directory_, environment)
    {
    }

    Consumer *consumer()
    {
        return &consumer_;
    }

    // Each session may have a cluster of its own, with tasks that this server's lacks.
    void Learn(const tf::ClusterDef &cluster)
    {
        std::lock_guard<std::mutex> lock(mutex_);
        for (const tf::JobDef &job : cluster.job()) {
            for (const auto &[index, address] : job.tasks()) {
                std::deque<std::string> &known = addresses_[StrCat(job.name(), ":", index)];
                known.erase(std::remove(known.begin(), known.end(), address), known.end());
                known.push_front(address);
                known.resize(std::min(known.size(), kMostAddresses));
            }
        }
    }

    void Linked(int peer)
    {
        loop_.Post([this, peer] {
            directory_.Add(peer);
            producer_.Serve(peer);
        });
    }

    void Dialled(const std::string &route, const absl::StatusOr<int> &peer)
    {
        loop_.Post([this, route, peer] { directory_.Resolve(route, peer); });
    }

  private:
    static constexpr size_t kMostAddresses = 8;

    void Dial(const std::string &route, const std::string &task, const std::string &card)
    {
        if (python_is_gone)
            return Dialled(route, kByGrpc);
        tf::DeviceNameUtils::ParsedName parts;
        tf::DeviceNameUtils::ParseFullName(task, &parts);
        std::string name = StrCat(parts.job, ":", parts.task);
        std::unique_lock<std::mutex> lock(mutex_);
        std::string addresses = absl::StrJoin(addresses_[name], ",");
        lock.unlock();
        hooks.dial(engine_, route.c_str(), name.c_str(), card.c_str(), addresses.c_str());
    }

    rt_engine *const engine_;
    EventLoop loop_;
    Directory directory_;
    Consumer consumer_;
    Producer producer_;
    std::mutex mutex_;
    std::map<std::string, std::deque<std::string>> addresses_;
};

class Worker : public tf::GrpcWorker
{
  public:
    Worker(tf::WorkerEnv *environment, const tf::ConfigProto &config, std::string card)
        : GrpcWorker(environment, config), card_(std::move(card))
    {
    }

    void LoggingAsync(const tf::LoggingRequest *request, tf::LoggingResponse *response,
                      tf::StatusCallback done) override
    {
        if (request->fetch_step_id_size() != 1 || request->fetch_step_id(0) != kCardStep ||
            python_is_gone)
            return GrpcWorker::LoggingAsync(request, response, std::move(done));
        response->add_step()->mutable_step_stats()->add_dev_stats()->set_device(card_);
        done(absl::OkStatus());
    }

  private:
    const std::string card_;
};

class Server : public tf::GrpcServer
{
  public:
    Server(const tf::ServerDef &definition, const Opening &opening, rt_cq *cq)
        : GrpcServer(definition, tf::Env::Default()), opening_(opening),
          exchange_(new Exchange(opening.engine, cq, worker_env()))
    {
        hooks.start(opening_.engine, exchange_);
    }

    // TensorFlow destroys only a server that has not started.
    ~Server() override
    {
        if (!python_is_gone)
            hooks.close(opening_.engine);
    }

    Status Build(tf::DeviceMgr *devices)
    {
        tf::GrpcServerOptions options;
        options.local_device_mgr = devices;
        options.rendezvous_mgr_func = [this](const tf::WorkerEnv *environment) {
            return new Steps(environment, exchange_->consumer());
        };
        options.worker_func = [this](tf::WorkerEnv *environment, const tf::ConfigProto &config) {
            return std::make_unique<Worker>(environment, config, opening_.card);
        };
        return Init(options);
    }

  protected:
    Status WorkerCacheFactory(const tf::WorkerCacheFactoryOptions &options,
                              tf::WorkerCacheInterface **workers) override
    {
        exchange_->Learn(options.cluster_def);
        return GrpcServer::WorkerCacheFactory(options, workers);
    }

  private:
    const Opening opening_;
    Exchange *const exchange_;
};

class ServerFactory : public tf::ServerFactory
{
  public:
    bool AcceptsOptions(const tf::ServerDef &definition) override
    {
        return definition.protocol() == kProtocol;
    }

    Status NewServer(const tf::ServerDef &definition, const Options &options,
                     std::unique_ptr<tf::ServerInterface> *made) override
    {
        Opening opening{};
        std::string encoded = definition.SerializeAsString();
        hooks.open(encoded.data(), encoded.size(), &opening);
        if (!opening.engine)
            return absl::InvalidArgumentError(StrCat("rdma_transport: ", opening.problem));
        rt_cq *cq = core->cq_open(opening.engine, false);
        if (!cq) {
            hooks.close(opening.engine);
            return absl::ResourceExhaustedError("rdma_transport: no memory for a server");
        }
        auto server = std::make_unique<Server>(definition, opening, cq);
        TF_RETURN_IF_ERROR(server->Build(options.local_device_mgr));
        *made = std::move(server);
        return absl::OkStatus();
    }
};

// A cluster resolver makes a session's target from TF_CONFIG's rpc_layer.
class SessionFactory : public tf::SessionFactory
{
  public:
    bool AcceptsOptions(const tf::SessionOptions &options) override
    {
        return absl::StartsWith(options.target, StrCat(kProtocol, "://"));
    }

    Status NewSession(const tf::SessionOptions &options, tf::Session **session) override
    {
        return tf::NewSession(ByGrpc(options), session);
    }

    Status Reset(const tf::SessionOptions &options,
                 const std::vector<std::string> &containers) override
    {
        return tf::Reset(ByGrpc(options), containers);
    }

  private:
    static tf::SessionOptions ByGrpc(tf::SessionOptions options)
    {
        options.target.replace(0, kProtocol.size(), "grpc");
        return options;
    }
};

} // namespace rdma_transport

#endif
