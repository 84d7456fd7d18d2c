#pragma once

#include <algorithm>
#include <chrono>
#include <ctime>

namespace ibwsd {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using Deadline = Clock::time_point;

inline constexpr Deadline kNever = Deadline::max();

inline timespec to_timespec(Duration span) {
  const auto seconds = std::chrono::duration_cast<std::chrono::seconds>(span);
  return {seconds.count(), (span - seconds).count()};
}

inline bool is_valid(const timespec& span) {
  return span.tv_sec >= 0 && span.tv_nsec >= 0 && span.tv_nsec < 1'000'000'000;
}

// Saturates at a century, so that adding the result to the clock cannot overflow.
inline Duration to_duration(const timespec& span) {
  constexpr time_t kCentury = 100LL * 365 * 24 * 3600;
  return std::chrono::seconds(std::min(span.tv_sec, kCentury)) + Duration(span.tv_nsec);
}

inline Duration time_left(Deadline deadline) {
  return std::max(deadline - Clock::now(), Duration::zero());
}

inline Duration cpu_time_of_thread() {
  timespec used{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return to_duration(used);
}

}  // namespace ibwsd
