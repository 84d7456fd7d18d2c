#pragma once

#include <cstddef>
#include <utility>

namespace ibwsd {

// Shrinking a ring takes the service thread from the connections that still wait for a link, so it
// is put off while their number climbs steeply. That cannot last: turnover alone is no climb, and
// one that runs out of pinned memory stops climbing.
class ShrinkThrottle {
 public:
  static constexpr size_t kLeastGain = 200;

  // Call once in each rest period, with the number of intercepted connections.
  bool goes_on(size_t intercepted) {
    return intercepted >= std::exchange(before_, intercepted) + kLeastGain;
  }

 private:
  size_t before_ = 0;
};

}  // namespace ibwsd
