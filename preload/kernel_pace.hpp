#pragma once

#include "provider/support/clock.hpp"

namespace ibwsd {

// When a poll that has offloaded connections ready also asks the kernel about its other
// descriptors. Every time would cost a system call per message; never would starve them.
class KernelPace {
 public:
  // The thread did something that may have made one of the kernel's descriptors ready.
  static void touch() { touched_ = true; }
  static bool touched() { return touched_; }
  static bool due() {
    constexpr Duration kLongestGap = std::chrono::microseconds(20);
    return touched_ || Clock::now() - last_ >= kLongestGap;
  }
  static void asked(bool any_ready) {
    touched_ = any_ready;
    last_ = Clock::now();
  }

 private:
  [[gnu::tls_model("initial-exec")]] static inline constinit thread_local bool touched_ = false;
  [[gnu::tls_model("initial-exec")]] static inline constinit thread_local Deadline last_{};
};

}  // namespace ibwsd
