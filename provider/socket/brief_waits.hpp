#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>

#include "provider/support/clock.hpp"

namespace ibwsd {

// The blocking calls that wait for a socket in its holders' processes. Such a call holds another
// holder's link back only while it renews its wait, which a stopped or dead process does not do.
// If a wait is overlooked, the call finds the link at its next renewal. It lies in shared memory.
class BriefWaits {
 public:
  static constexpr Duration kRenewalPeriod = std::chrono::milliseconds(500);

  void begin(pid_t process);
  void end(pid_t process);
  // For a process that has lost the socket during its wait.
  void renew(pid_t process);
  // `last_may_wait` is false if the last owner is dead, or is sure to notice its loss.
  void on_taken_over(pid_t by, bool last_may_wait);
  // Until when a process other than this one counts as waiting. It is Deadline() if none does.
  Deadline others_until(pid_t process) const;

 private:
  std::atomic<pid_t> of_owner_;
  std::atomic<uint64_t> of_another_;  // The time at which it runs out, above the process's id.
};

}  // namespace ibwsd
