#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

namespace ibwsd {

// A process's right to change something that it shares with others, which one of them may take away
// while it is stopped at any instruction. When it goes on, nothing that it does through the lease
// has any effect.
class Lease {
 public:
  // The word's higher bits are free for the lease's user.
  static constexpr uint32_t kProcess = (1U << 23) - 1;  // The holder's id.
  static constexpr uint32_t kRevoked = 1U << 23;
  static constexpr uint32_t kInSystemCall = 1U << 24;

  // The part that lies in shared memory.
  struct Shared {
    std::atomic<uint32_t> word;
    // The thread that is in a system call, or 0 if that call cannot be fenced off.
    std::atomic<pid_t> caller;
  };

  Lease(Shared& shared, uint32_t process) : shared_(&shared), process_(process) {}

  bool is_held_in(uint32_t word) const { return (word & (kProcess | kRevoked)) == process_; }
  bool held() const { return is_held_in(shared_->word); }

  // Also has its effect once the lease is revoked, until another process has it.
  void clear(uint32_t bits) const;
  // These three do nothing once the lease is lost. The first gives the former word.
  std::optional<uint32_t> change(uint32_t cleared, uint32_t set) const;
  // A former holder may finish one such update, unless the place has changed since it lost the
  // lease. So a new holder changes a place before it trusts it, and never repeats a value there.
  template <typename Value, typename Change>
  bool update(std::atomic<Value>& place, Change new_value) const {
    for (Value old = place.load(); held();) {
      if (place.compare_exchange_weak(old, new_value(old))) {
        return true;
      }
    }
    return false;
  }
  // For a call that never blocks. Gives a negated errno value if it fails, and EAGAIN if the lease
  // is lost.
  long system_call(long number, const std::array<long, 6>& arguments) const;

  // For a process that wants the lease, which it has found to be `word`. Gives the word to replace,
  // or nothing while a system call of the holder's may yet take effect.
  std::optional<uint32_t> fence_off_holder(uint32_t word) const;

 private:
  Shared* shared_;
  uint32_t process_;
};

}  // namespace ibwsd
