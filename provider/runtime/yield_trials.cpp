#include "provider/runtime/yield_trials.hpp"

#include <algorithm>
#include <utility>

#include "provider/support/checks.hpp"

namespace ibwsd {

void YieldTrials::transition(Step to) {
  IBWSD_ASSERT(to == Step::kSteady || uint8_t(to) == uint8_t(step_) + 1);
  step_ = to;
}

Deadline YieldTrials::on_slot(Deadline now, int64_t events) {
  const Deadline start = std::exchange(since_, now);
  const int64_t count = std::max<int64_t>(events - std::exchange(events_, events), 0);
  const double slots = std::chrono::duration<double>(now - start) / kSlot;
  const Sample sample{count, static_cast<double>(count) / slots};
  const int64_t slot = now.time_since_epoch() / kSlot;
  switch (step_) {
    case Step::kSteady:
      follow(sample, slot / period_ != start.time_since_epoch() / kSlot / period_);
      break;
    case Step::kTimingSleeps:
      sleeping_ = sample;
      transition(Step::kTimingYields);
      break;
    case Step::kTimingYields:
      judge(sample);
      transition(Step::kSteady);
      break;
  }
  // A sample must not be a mere end of a slot.
  return Deadline(((now + kSlot / 2).time_since_epoch() / kSlot + 1) * kSlot);
}

void YieldTrials::follow(const Sample& steady, bool period_has_ended) {
  constexpr double kLowestRate = 128;  // For each slot. A slower process sleeps.
  const bool is_busy = steady.rate >= kLowestRate;
  // A thread that only computes may have come.
  if (has_lead() && (!is_busy || 2 * steady.rate < usual_rate_)) {
    period_ = kShortestPeriod;
    lead_ = is_busy ? lead_ : 0;
  }
  usual_rate_ += (steady.rate - usual_rate_) / 8;
  if (is_busy && period_has_ended) {
    transition(Step::kTimingSleeps);
  }
}

// A load that its clients pace gives a tie, and sleeps then save CPU time.
void YieldTrials::judge(const Sample& yielding) {
  // So that one clear loss ends the yielding.
  constexpr double kMostLead = 0.15;
  // Few events differ more by chance.
  constexpr double kEventsByChance = 8;
  const double lead =
      (yielding.rate - sleeping_.rate) / std::max(yielding.rate + sleeping_.rate, 1.0) -
      kEventsByChance / static_cast<double>(yielding.events + sleeping_.events + 1);
  const bool had_lead = has_lead();
  lead_ = std::clamp((lead_ + lead) / 2, -kMostLead, kMostLead);
  usual_rate_ = yielding.rate;
  if (has_lead() != had_lead) {
    period_ = kShortestPeriod;
  } else {
    period_ = std::clamp((lead > kLeastLead) == had_lead ? 2 * period_ : period_ / 2,
                         kShortestPeriod, kLongestPeriod);
  }
}

}  // namespace ibwsd
