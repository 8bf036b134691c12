// What a consumer says to a producer. Every request gets exactly one answer, a tensor or a status,
// under its rendezvous key and step id. Withdrawing a request only hastens that answer.
//
// The core's aborts play no part. They are remembered, and TensorFlow uses some step ids again.
#ifndef RT_PLUGIN_REQUESTS_H
#define RT_PLUGIN_REQUESTS_H

#include <tuple>

#include "event_loop.h"

namespace rdma_transport
{

constexpr Text kWant = "want";
constexpr Text kWithdraw = "withdraw";

inline rt_key RequestsKey()
{
    return {BytesOf(kControlScope), BytesOf("requests")};
}

struct Channel {
    int peer;
    int64_t step;
    std::string name;

    rt_key key() const
    {
        return {BytesOf(kTensorScope), BytesOf(name), true, uint64_t(step)};
    }
    bool operator<(const Channel &other) const
    {
        return std::tie(peer, step, name) < std::tie(other.peer, other.step, other.name);
    }
};

// A step's requests come in a burst, and share messages.
class Outbox
{
  public:
    explicit Outbox(EventLoop *loop) : loop_(loop)
    {
    }

    void Add(Text verb, const Channel &channel)
    {
        if (unsent_.empty())
            loop_->After(0, [this] { Flush(); });
        std::string &fields = unsent_[channel.peer];
        AppendField(&fields, verb);
        AppendField(&fields, StrCat(channel.step));
        AppendField(&fields, channel.name);
        if (fields.size() >= kFull)
            Flush();
    }

  private:
    // Under what every link sends in one message.
    static constexpr size_t kFull = 6 << 10;

    void Flush()
    {
        for (auto &[peer, fields] : std::exchange(unsent_, {}))
            loop_->Send(peer, RequestsKey(), Message::OfBytes(kRequests, std::move(fields)));
    }

    EventLoop *const loop_;
    std::map<int, std::string> unsent_;
};

inline bool TakeRequest(Text *fields, Text *verb, Channel *channel)
{
    Text step, name;
    if (!TakeField(fields, verb) || !TakeField(fields, &step) || !TakeField(fields, &name))
        return false;
    channel->name = std::string(name);
    return (*verb == kWant || *verb == kWithdraw) && absl::SimpleAtoi(step, &channel->step);
}

} // namespace rdma_transport

#endif
