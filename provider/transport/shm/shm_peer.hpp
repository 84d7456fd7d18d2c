#pragma once

#include <unordered_map>

#include "provider/transport/shm/shm_link.hpp"
#include "provider/transport/shm/shm_listener.hpp"
#include "provider/transport/wire.hpp"

namespace ibwsd {

// A link, from the server. Its memory comes with it.
struct Offer {
  void fields(auto& codec) {
    ends_fields(codec, flow.ends);
    codec(flow.network, link, challenge);
  }
  bool in_range() const { return link != 0; }

  FlowKey flow;
  uint32_t link = 0;
  Token challenge{};
};

// The shared-memory links to one other process. The server calls, sends the
// channel, and then offers one link after another. Service thread only.
class ShmPeer : public std::enable_shared_from_this<ShmPeer> {
 public:
  struct Context {
    EventLoop& loop;
    ShmHub& hub;
    ShmListener& listener;
    // It has had no link for a while, or has hung up and its last link has ended.
    std::function<void()> on_done;
  };

  explicit ShmPeer(Context context) : context_(std::move(context)) {}

  // One of these two comes first.
  Status call(PrivateFd line);
  Status answer(PrivateFd line);
  bool connected() const { return line_.has_value(); }
  Status offer(const std::shared_ptr<TransportUser>& user, const FlowKey& flow);

 private:
  struct Entry {
    explicit Entry(EventLoop& loop) : proof_timer(loop) {}

    std::shared_ptr<TransportUser> user;
    std::unique_ptr<ShmLink> link;
    EventLoop::Timer proof_timer;
  };

  Status open_channel(const PrivateFd& file, int side, PrivateFd wake_socket);
  void read_line();
  Status on_offer(const Offer& offer, const PrivateFd& file, const PrivateFd& ownership_fd);
  bool may_hold_other_end(const FlowKey& flow, const PrivateFd& ownership_fd) const;
  Status attach(uint32_t id, const PrivateFd& file, const std::shared_ptr<TransportUser>& user,
                const Secrets& secrets);
  void end(uint32_t id);
  void leave_if_idle();

  Context context_;
  std::optional<EventLoop::Watched> line_;
  std::shared_ptr<ShmChannel> channel_;
  std::unordered_map<uint32_t, Entry> entries_;
  uint32_t last_id_ = 0;
  EventLoop::Timer idle_timer_{context_.loop};
};

}  // namespace ibwsd
