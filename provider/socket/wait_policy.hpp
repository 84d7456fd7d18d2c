// When a waiting thread spins before it sleeps.
#pragma once

#include <algorithm>

namespace ibwsd {

// Spins while that pays, and tries again ever more rarely while it does not. A spin does not pay if
// no answer comes, nor if another thread wants the CPU, however soon the answer would have come.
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
      wasted_backoff_ = 0;
      // Even on busy CPUs a spin often meets no other thread, so it takes many to show a change.
      crowded_backoff_ -= (crowded_backoff_ + kForgetting - 1) / kForgetting;
    }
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

}  // namespace ibwsd
