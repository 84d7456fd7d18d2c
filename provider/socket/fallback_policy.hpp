#pragma once

#include <cerrno>

#include "ibwsd/ibwsd.h"
#include "provider/support/clock.hpp"
#include "provider/support/settings.hpp"

namespace ibwsd {

// What the settings make of a connection that has no link. Only OffloadFsm asks.
struct FallbackPolicy {
  static FallbackPolicy from(const Settings& settings) {
    return {.strict = settings.strict,
            .shm = settings.shm,
            .offload_short = settings.offload_short,
            .offload_after = settings.offload_after,
            .hold_down = settings.hold_down};
  }

  // If not, sends are held back until a link is up, and the want of one fails the connection.
  bool allows_kernel() const { return !strict; }
  // From connect or accept until set-up.
  Duration first_delay() const { return strict ? Duration{} : offload_after; }
  // Whether a connection may have to earn its link; see ShortFlowFilter.
  bool filters_short_flows() const { return !offload_short && first_delay() > Duration{}; }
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
};

}  // namespace ibwsd
