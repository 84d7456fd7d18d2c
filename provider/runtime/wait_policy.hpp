// When a waiting thread spins, and when it yields, before it sleeps.
#pragma once

#include <sched.h>

#include <algorithm>
#include <utility>

#include "provider/support/clock.hpp"

namespace ibwsd {

// Decides whether a wait begins with a spin. One that did not pay is tried ever more rarely. A spin
// does not pay if no answer comes, nor if another thread wants the CPU, however soon the answer
// would have come.
class SpinPolicy {
 public:
  bool should_spin() {
    skips_left_ -= skips_left_ > 0 ? 1 : 0;
    return skips_left_ == 0;
  }
  // What the first poll finds was there already, as when a peer on this CPU preempted the send to
  // answer it. That says nothing for spinning.
  void ended_after(int polls) {
    if (polls > 1) {
      paid();
    }
  }
  void paid() {
    wasted_backoff_ = 0;
    // Even on busy CPUs a spin often meets no other thread, so it takes many to show a change.
    crowded_backoff_ -= (crowded_backoff_ + kForgetting - 1) / kForgetting;
  }
  void wasted() { back_off(wasted_backoff_, kMostSkipsIfWasted); }
  void crowded() { back_off(crowded_backoff_, kMostSkipsIfCrowded); }

 private:
  static constexpr int kMostSkipsIfWasted = 256;
  static constexpr int kMostSkipsIfCrowded = 1024;
  static constexpr int kForgetting = 32;

  void back_off(int& backoff, int most) {
    skips_left_ = backoff;
    backoff = std::min(4 * backoff + 3, most);
  }

  int wasted_backoff_ = 0;
  int crowded_backoff_ = 0;
  int skips_left_ = 0;
};

// Decides whether a wait begins by yielding the CPU.
//
// Where spinning does not pay, the peer may be waiting for this very CPU, and to yield it costs far
// less than to sleep and be woken. But a thread that yields to a busy stranger loses a whole time
// slice, where a sleeper would have been let in at once. So a long turn ends the yielding for a
// while, unless the process has found that it gains all the same.
class YieldPolicy {
 public:
  // Yields, and looks with `done`, until that is true or seems in vain.
  template <typename Done>
  bool yield_until(bool process_gains, Done done) {
    constexpr int kMostYields = 16;
    constexpr int kPauseFactor = 64;
    const Duration longest_turn = process_gains ? Duration::max() : std::chrono::microseconds(500);
    Deadline before = Clock::now();
    if (before < paused_until_ || !tries_.should_spin()) {
      return false;
    }
    for (int yields = 0; yields < kMostYields && before >= paused_until_; ++yields) {
      sched_yield();
      const Deadline now = Clock::now();
      if (const Duration turn = now - std::exchange(before, now); turn > longest_turn) {
        paused_until_ = now + std::min<Duration>(kPauseFactor * turn, std::chrono::seconds(1));
      }
      if (done()) {
        tries_.paid();
        return true;
      }
    }
    tries_.wasted();
    return false;
  }

 private:
  SpinPolicy tries_;
  Deadline paused_until_;
};

}  // namespace ibwsd
