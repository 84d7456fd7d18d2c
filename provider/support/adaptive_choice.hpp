#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "provider/support/clock.hpp"

namespace ibwsd {

// Chooses between the usual way of moving bytes and another, where only the machine can tell which
// is faster. Both are timed, and the one that is behind is tried ever more rarely.
class AdaptiveChoice {
 public:
  // The other way leads while it takes less than `share` of the usual one's time.
  explicit AdaptiveChoice(float share) : share_(share) {}

  bool try_other() {
    constexpr unsigned kLongestPeriod = 1024;
    const bool other_leads = costs_[1] <= share_ * costs_[0];
    if (std::exchange(other_led_, other_leads) != other_leads) {
      period_ = kShortestPeriod;
    }
    if (++turns_ < period_) {
      return other_leads;
    }
    turns_ = 0;
    period_ = std::min(2 * period_, kLongestPeriod);
    return !other_leads;
  }

  void note(bool other, size_t bytes, Duration time) {
    float& cost = costs_[other ? 1 : 0];
    const float sample = static_cast<float>(time.count()) / static_cast<float>(bytes);
    // A turn that the scheduler held up says little, and one that was quick says much.
    if (cost == 0) {
      cost = sample;
    } else {
      cost += sample < cost ? (sample - cost) / 2 : (std::min(sample, 2 * cost) - cost) / 4;
    }
  }

 private:
  static constexpr unsigned kShortestPeriod = 8;

  float share_;
  std::array<float, 2> costs_{};  // For each byte. 0: not known yet.
  unsigned turns_ = 0;
  unsigned period_ = kShortestPeriod;
  bool other_led_ = true;
};

}  // namespace ibwsd
