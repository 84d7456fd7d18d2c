#pragma once

#include <cstdint>

#include "provider/support/clock.hpp"

namespace ibwsd {

// Finds out whether a process gets more done if its threads wait by yielding than by sleeping.
//
// On crowded CPUs a yield spares the wake-up, which can double the throughput. But a yield to a
// thread that only computes loses a time slice, and the kernel does not say who had the CPU. So the
// process now and then sleeps for one slot of time, yields for the next, and compares its links'
// events in the two. The slots follow the clock, so the two ends on one host try the same together.
//
// It reads no clock.
class YieldTrials {
 public:
  static constexpr Duration kSlot = std::chrono::milliseconds(16);

  // Call at the first wait from the time that the last call gave, with the events so far.
  Deadline on_slot(Deadline now, int64_t events);
  bool yields() const { return step_ == Step::kSteady ? has_lead() : step_ == Step::kTimingYields; }

 private:
  enum class Step : uint8_t { kSteady, kTimingSleeps, kTimingYields };
  struct Sample {
    int64_t events = 0;
    double rate = 0;
  };

  static constexpr int64_t kShortestPeriod = 4;  // From trial to trial, in slots.
  static constexpr int64_t kLongestPeriod = 256;
  // Leads are differences as a share of the sum, so this is a gain of about 5%.
  static constexpr double kLeastLead = 0.025;

  bool has_lead() const { return lead_ > kLeastLead; }
  void transition(Step to);
  void follow(const Sample& steady, bool period_has_ended);
  void judge(const Sample& yielding);

  Step step_ = Step::kSteady;
  Deadline since_{};
  int64_t events_ = 0;
  int64_t period_ = kShortestPeriod;
  Sample sleeping_;
  double usual_rate_ = 0;  // With yields.
  double lead_ = 0;        // Of yields, the older trials fading.
};

}  // namespace ibwsd
