// The one thread that owns a server's transfers. Others hand it tasks, so its state has no locks,
// and TensorFlow is never called back from inside one of its own calls.
#ifndef RT_PLUGIN_EVENT_LOOP_H
#define RT_PLUGIN_EVENT_LOOP_H

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "message.h"

namespace rdma_transport
{

// Tensors travel in the first. The second has only the plug-in's own standing receives.
constexpr Text kTensorScope = RT_INTERNAL_SCOPE "tensorflow";
constexpr Text kControlScope = RT_INTERNAL_SCOPE "tensorflow control";

// It is never destroyed, as a server that has started never is.
class EventLoop
{
  public:
    using Task = std::function<void()>;
    using Ending = std::function<void(const Transfer &)>;

    EventLoop(rt_engine *engine, rt_cq *cq) : engine_(engine), cq_(cq)
    {
    }

    // ---- From any thread ----

    void Post(Task task)
    {
        std::call_once(started_, [this] { std::thread([this] { Run(); }).detach(); });
        std::unique_lock<std::mutex> lock(mutex_);
        tasks_.push_back(std::move(task));
        if (tasks_.size() > 1)
            return;
        lock.unlock();
        core->cq_wake(cq_);
        posted_.notify_one();
    }

    // ---- From its own thread ----

    void After(double seconds, Task task)
    {
        timers_.emplace(Now() + seconds, std::move(task));
    }

    Status Receive(int peer, const rt_key &key, Ending ending)
    {
        return Watch(StartReceive(engine_, peer, key), std::move(ending));
    }

    // The peer waits for everything that is sent. If this cannot go, only a cut will tell it.
    void Send(int peer, const rt_key &key, std::shared_ptr<Message> message)
    {
        auto ending = [this, peer, message](const Transfer &send) {
            if (core->transfer_status(send.get()) == RT_NO_MEMORY)
                Cut(peer, StatusOf(send));
        };
        Status status = Watch(StartSend(engine_, peer, key, message->tensor()), ending);
        if (!status.ok())
            Cut(peer, status);
    }

    void Cut(int peer, const Status &cause)
    {
        core->engine_drop(engine_, peer, std::string(cause.message()).c_str());
    }

  private:
    static constexpr int kBatch = 64;

    struct Watched {
        Transfer transfer;
        Ending ending;
    };

    static double Now()
    {
        auto now = std::chrono::steady_clock::now().time_since_epoch();
        return std::chrono::duration<double>(now).count();
    }

    Status Watch(absl::StatusOr<Transfer> started, Ending ending)
    {
        if (!started.ok())
            return started.status();
        auto *watched = new Watched{std::move(*started), std::move(ending)};
        // A closed engine queues nothing, and the transfer has ended already.
        if (!core->cq_add(cq_, watched->transfer.get(), watched))
            After(0, [watched] { RunEnding(watched); });
        return absl::OkStatus();
    }

    static void RunEnding(void *context)
    {
        std::unique_ptr<Watched> watched(static_cast<Watched *>(context));
        watched->ending(watched->transfer);
    }

    void Run()
    {
        pthread_setname_np(pthread_self(), "rdma_tensorflow");
        for (;;) {
            RunTasks();
            RunTimers();
            AwaitEndings();
        }
    }

    void RunTasks()
    {
        std::vector<Task> tasks;
        {
            std::lock_guard<std::mutex> lock(mutex_);
            tasks.swap(tasks_);
        }
        for (Task &task : tasks)
            std::exchange(task, nullptr)();
    }

    void RunTimers()
    {
        while (!timers_.empty() && timers_.begin()->first <= Now())
            timers_.extract(timers_.begin()).mapped()();
    }

    // Waits for a transfer, a task or a timer, and runs the endings of the transfers.
    void AwaitEndings()
    {
        double seconds = timers_.empty() ? 3600 : std::max(timers_.begin()->first - Now(), 0.0);
        void *ended[kBatch];
        int count = core->cq_wait(cq_, ended, kBatch, seconds);
        for (int index = 0; index < count; index++)
            RunEnding(ended[index]);
        if (count < 0) {
            // The engine is closed, so its queue waits no more. Tasks still come.
            std::unique_lock<std::mutex> lock(mutex_);
            posted_.wait_for(lock, std::chrono::duration<double>(seconds),
                             [this] { return !tasks_.empty(); });
        }
    }

    rt_engine *const engine_;
    rt_cq *const cq_;
    std::once_flag started_;
    std::mutex mutex_;
    std::condition_variable posted_;
    std::vector<Task> tasks_;
    std::multimap<double, Task> timers_;
};

} // namespace rdma_transport

#endif
