#pragma once

#include <atomic>
#include <cstdint>

namespace ibwsd {

// The library's leaving a process in which it cannot work. Every socket returns to the kernel and
// the service thread ends. From then on a hook makes the program's own system call and no other.
class Withdrawal {
 public:
  enum class Scope : uint8_t { kProcess, kWithChildren };

  // For a hook.
  static void carry_out(Scope scope);
  static void after_fork_in_child() { state_ = State::kNone; }

  static bool begun() { return state_.load() != State::kNone; }
  static bool complete() { return state_.load(std::memory_order_relaxed) >= State::kComplete; }
  static bool binds_children() { return state_ == State::kCompleteWithChildren; }

 private:
  enum class State : uint8_t { kNone, kUnderWay, kComplete, kCompleteWithChildren };

  static inline constinit std::atomic<State> state_ = State::kNone;
};

}  // namespace ibwsd
