#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "provider/support/checks.hpp"

namespace ibwsd {

// A thread takes locks in this order. It holds two of one rank only around fork.
enum class LockRank : uint8_t {
  kUnranked,  // The heap's, those of system() and vfork, and one that serves as a semaphore.
  kWithdrawal,
  kServiceThread,
  kTakeover,
  kEngineStart,
  kControl,
  kProvisionalSocket,
  kDormantSockets,
  kDescriptorTable,
  kFreeFiles,
  kEventSource,
  kSocket,
  kEpollSet,
  kServices,
  kDoorbell,
  kSendQueue,
  kTransport,
  kStatsTable,
  kSpinBudget,
  kEventLoopInbox,
  kDescriptorLimit,
  kCount,
};

// Asserts that order for one mutex. Without IBWSD_CHECKS it is empty.
#if defined(IBWSD_CHECKS)
class RankCheck {
 public:
  constexpr explicit RankCheck(LockRank rank) : rank_(static_cast<size_t>(rank)) {}
  void before_waiting() const {
    const auto later = held_.begin() + rank_ + (forking_ ? 1 : 0);
    IBWSD_ASSERT(rank_ == 0 || std::all_of(later, held_.end(), [](int count) { return !count; }));
  }
  void on_locked() {
    holder_.store(&held_, std::memory_order_relaxed);
    ++held_[rank_];
  }
  void on_unlocked() {
    held_[rank_] -= held_here() ? 1 : 0;
    holder_.store(nullptr, std::memory_order_relaxed);
  }
  bool held_here() const { return holder_.load(std::memory_order_relaxed) == &held_; }

  // While one exists, its thread may take several locks of one rank.
  struct Fork {
    Fork() { forking_ = true; }
    ~Fork() { forking_ = false; }
  };

 private:
  [[gnu::tls_model("initial-exec")]] static inline constinit thread_local std::array<
      int, size_t(LockRank::kCount)>
      held_{};
  [[gnu::tls_model("initial-exec")]] static inline constinit thread_local bool forking_ = false;
  size_t rank_;
  std::atomic<const void*> holder_ = nullptr;
};
#else
struct RankCheck {
  constexpr explicit RankCheck(LockRank /*rank*/) {}
  void before_waiting() const {}
  void on_locked() {}
  void on_unlocked() {}
  bool held_here() const { return true; }
  struct [[maybe_unused]] Fork {};
};
#endif

}  // namespace ibwsd
