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

    EventLoop(rt_engine *engine, int rank) : engine_(engine), rank_(rank)
    {
    }

    // ---- From any thread ----

    void Post(Task task)
    {
        std::call_once(started_, [this] { std::thread([this] { Run(); }).detach(); });
        std::lock_guard<std::mutex> lock(mutex_);
        tasks_.push_back(std::move(task));
        if (tasks_.size() == 1 && wakeup_)
            core->cancel(wakeup_.get());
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
        if (started.ok())
            watched_.push_back({std::move(*started), std::move(ending)});
        return started.status();
    }

    void Run()
    {
        pthread_setname_np(pthread_self(), "rdma_tensorflow");
        for (;;) {
            RunTasks();
            RunEndings();
            RunTimers();
            Wait();
        }
    }

    // The wake-up is a receive that nothing matches. Cancelling it ends the core's wait.
    void RunTasks()
    {
        std::vector<Task> tasks;
        {
            std::lock_guard<std::mutex> lock(mutex_);
            tasks.swap(tasks_);
            if (!wakeup_ || core->transfer_status(wakeup_.get()) != RT_PENDING) {
                auto wakeup =
                    StartReceive(engine_, rank_, {BytesOf(kControlScope), BytesOf("wakeup")});
                bool usable = wakeup.ok() && core->transfer_status(wakeup->get()) == RT_PENDING;
                wakeup_ = usable ? std::move(*wakeup) : nullptr;
            }
        }
        for (Task &task : tasks)
            std::exchange(task, nullptr)();
    }

    void RunEndings()
    {
        std::vector<Watched> ended;
        size_t kept = 0;
        for (Watched &watched : watched_) {
            if (core->transfer_status(watched.transfer.get()) != RT_PENDING)
                ended.push_back(std::move(watched));
            else
                std::swap(watched_[kept++], watched);
        }
        watched_.resize(kept);
        for (Watched &watched : ended)
            std::exchange(watched.ending, nullptr)(watched.transfer);
    }

    void RunTimers()
    {
        while (!timers_.empty() && timers_.begin()->first <= Now())
            timers_.extract(timers_.begin()).mapped()();
    }

    void Wait()
    {
        double seconds = timers_.empty() ? 3600 : std::max(timers_.begin()->first - Now(), 0.0);
        if (!wakeup_) {
            // The engine is closing, and whoever closes it makes the progress.
            std::unique_lock<std::mutex> lock(mutex_);
            std::chrono::duration<double> sleep(watched_.empty() ? seconds : 0.01);
            posted_.wait_for(lock, sleep, [this] { return !tasks_.empty(); });
            return;
        }
        std::vector<rt_transfer *> transfers = {wakeup_.get()};
        for (const Watched &watched : watched_)
            transfers.push_back(watched.transfer.get());
        core->wait(transfers.data(), transfers.size(), RT_UNTIL_ANY, seconds);
    }

    rt_engine *const engine_;
    const int rank_;
    std::once_flag started_;
    std::mutex mutex_;
    std::condition_variable posted_;
    std::vector<Task> tasks_;
    Transfer wakeup_;
    std::vector<Watched> watched_;
    std::multimap<double, Task> timers_;
};

} // namespace rdma_transport

#endif
