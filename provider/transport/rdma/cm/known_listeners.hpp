#pragma once

#include <map>

#include "provider/support/clock.hpp"
#include "provider/support/endpoint.hpp"

namespace ibwsd {

// A CM listener that has answered before is gone for a moment when its device is reset. The list
// outlives fork, unlike the service thread's other state.
class KnownListeners {
 public:
  static void answered(const Endpoint& cm_listener) {
    constexpr size_t kMost = 4096;
    if (all().size() == kMost) {
      all().erase(all().begin());
    }
    all()[cm_listener] = kNever;
  }

  static bool may_return(const Endpoint& cm_listener) {
    const auto found = all().find(cm_listener);
    if (found == all().end()) {
      return false;
    }
    found->second = std::min(found->second, Clock::now() + std::chrono::seconds(5));
    return Clock::now() < found->second;
  }

 private:
  static std::map<Endpoint, Deadline>& all() {
    static auto* const listeners = new std::map<Endpoint, Deadline>;
    return *listeners;
  }
};

}  // namespace ibwsd
