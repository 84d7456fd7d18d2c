#pragma once

#include "provider/transport/rdma/cm/cm_listener.hpp"
#include "provider/transport/rdma/cm/cm_messages.hpp"

namespace ibwsd {

// A listening address's CM listener, and the **standby listener** that stands in for it. Only its
// holder can answer at a CM listener or close it. So while that process is stopped, the others open
// a second one in another port space, where a client that has had no answer asks next. Service
// thread only.
class PortListeners {
 public:
  PortListeners(CmChannel& channel, HostMonitor& host, const ListenAddress& address,
                const CmListener::Handlers& handlers)
      : primary_(channel, host, address, RDMA_PS_TCP, handlers),
        standby_(channel, host, address, kStandbyPortSpace, handlers),
        standby_expiry_(channel.loop()) {}

  CmListener& primary() { return primary_; }
  // Whether the other processes' redirect requests come here.
  bool hears_workers() const {
    return primary_.state() == CmListener::State::kHeld ||
           (standby_.state() == CmListener::State::kHeld && primary_.holder_is_stalled());
  }

  void ask_for_redirect(const RedirectRequest& redirect_request) {
    if (primary_.holder_is_stalled()) {
      standby_.ask_for_redirect(redirect_request);
      // It outlasts the redirect, and is then left for a process that may need it more.
      standby_expiry_.set(4 * kRequestTimeout, [this] { standby_.step_down(); });
    }
    primary_.ask_for_redirect(redirect_request);
  }

  void step_down() {
    standby_.step_down();
    primary_.step_down();
  }

 private:
  CmListener primary_;
  CmListener standby_;
  EventLoop::Timer standby_expiry_;
};

}  // namespace ibwsd
