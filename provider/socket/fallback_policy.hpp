#pragma once

#include <cerrno>

#include "ibwsd/ibwsd.h"
#include "provider/support/clock.hpp"
#include "provider/support/rules.hpp"
#include "provider/support/settings.hpp"

namespace ibwsd {

// What the settings make of a connection that has no link. Nothing else asks for strict mode.
struct FallbackPolicy {
  static FallbackPolicy from(const Settings& settings) {
    return {.strict = settings.strict,
            .shm = settings.shm,
            .offload_short = settings.offload_short,
            .offload_after = settings.offload_after,
            .hold_down = settings.hold_down,
            .trial_after = settings.trial_after};
  }

  // If not, sends are held back until a link is up, and the want of one fails the connection.
  bool allows_kernel() const { return !strict; }
  // TCP Fast Open connects by sending, and nothing may be sent before the link is up.
  bool allows_fast_open() const { return allows_kernel(); }
  // A client that holds its sends back would never end the wait of TCP_DEFER_ACCEPT.
  bool allows_deferred_accept() const { return allows_kernel(); }
  // Whether bytes that are written at exit may still need rdma-core to be loaded.
  bool needs_link_at_exit() const { return strict; }
  // Rules that cannot be read allow no offload, but excuse no connection from strict mode.
  bool excludes(const Rules& rules, const Endpoint& peer, uint16_t listening_port) const {
    return rules.broken() ? allows_kernel() : rules.leave_out(peer, listening_port);
  }
  // From connect or accept until set-up.
  Duration first_delay() const { return strict ? Duration{} : offload_after; }
  // Whether KnownPeers are spared that. A longer delay than the default is meant for all.
  bool hurries_known_peers() const { return first_delay() <= std::chrono::milliseconds(2); }
  // Whether a connection may have to earn its link; see ShortFlowFilter.
  bool filters_short_flows() const { return !offload_short && first_delay() > Duration{}; }
  // See TrialPolicy.
  Duration first_trial() const { return strict ? Duration{} : trial_after; }
  // The program's error, in the place of a fallback.
  static int error_for(ibwsd_reason reason) {
    switch (reason) {
      case IBWSD_REASON_NO_DEVICE:
      case IBWSD_REASON_NO_ROUTE:
      case IBWSD_REASON_SA_FAILED:
        return EHOSTUNREACH;
      case IBWSD_REASON_SETUP_TIMED_OUT:
      case IBWSD_REASON_NO_REQUEST:
      case IBWSD_REASON_LINK_FAILED:
        return ETIMEDOUT;
      default:
        return ECONNRESET;
    }
  }

  bool strict = false;
  bool shm = true;
  bool offload_short = false;
  Duration offload_after{};
  Duration hold_down{};
  Duration trial_after{};
};

}  // namespace ibwsd
