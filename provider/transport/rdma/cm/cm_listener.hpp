#pragma once

#include <functional>
#include <map>

#include "provider/transport/rdma/cm/request_listener.hpp"
#include "provider/transport/transport.hpp"

namespace ibwsd {

// From a process that has accepted a socket: where the holder of the CmListener is to send its
// peer.
struct RedirectRequest {
  Ends ends;
  uint16_t rdma_port = 0;
  uint16_t refusal = IBWSD_REASON_NONE;  // If there is one, the peer is to be told that instead.
};

// The RDMA listener that goes with a listening TCP address. An RDMA port has one listener, so one
// of the processes that share the address holds it. The others follow: each is connected to the
// holder's control socket, sends its redirect requests there, and tries for the CM listener when
// the holder hangs up.
class CmListener {
 public:
  enum class State { kVacant, kHeld, kFollowing };
  struct Handlers {
    CmId::Handler on_request;
    std::function<void(const RedirectRequest&)> on_redirect_request;
    std::function<void()> on_stepping_down;
  };

  CmListener(CmChannel& channel, HostMonitor& host, const ListenAddress& address,
             rdma_port_space space, Handlers handlers)
      : loop_(channel.loop()),
        channel_(channel),
        host_(host),
        address_(address),
        space_(space),
        handlers_(std::move(handlers)) {}

  // For any thread. The rest is for the service thread.
  State state() const { return state_; }
  const ListenAddress& address() const { return address_; }

  // Holds the CM listener or follows its holder, if it does neither.
  void attend();
  // Has the holder hand the CM listener over, which it does for root alone. Blocks for a moment.
  void take();
  // Leaves it vacant, until the next attend().
  void step_down();
  void ask_for_redirect(const RedirectRequest& redirect_request);
  // The same for any thread of a process that has no CmListener.
  static void tell_holder(const ListenAddress& address, const RedirectRequest& redirect_request);
  // The holder has left this follower's redirect requests unread for a while, and may be stopped.
  bool holder_is_stalled() const;

 private:
  using Line = EventLoop::Watched;

  Status hold_or_follow();
  Status hold(PrivateFd control_socket);
  Status follow();
  void on_holder_gone();
  bool holder_has_unread() const;
  void admit_followers();
  void read_from(int follower);
  void hand_over(int follower);

  EventLoop& loop_;
  CmChannel& channel_;
  HostMonitor& host_;
  ListenAddress address_;
  rdma_port_space space_;
  Handlers handlers_;
  std::atomic<State> state_ = State::kVacant;
  EventLoop::Timer retry_{loop_};
  int failures_ = 0;
  int brief_holders_ = 0;
  Deadline followed_at_;
  Deadline unread_since_;
  std::optional<Line> line_;  // The control socket, or the connection to it.
  std::map<int, Line> followers_;
  std::unique_ptr<RequestListener>
      listener_;  // Last, so that the port is free before a follower is woken.
};

}  // namespace ibwsd
