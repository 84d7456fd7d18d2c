#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

namespace example {

// Durations to within 0.4%, in constant memory, so that a run may last for days.
class Histogram {
 public:
  Histogram();

  void record(std::chrono::nanoseconds duration);
  // `percent` is in 0..100. Zero if nothing was recorded.
  std::chrono::nanoseconds percentile(double percent) const;
  uint64_t count() const { return count_; }

 private:
  std::vector<uint64_t> buckets_;
  uint64_t count_ = 0;
};

}  // namespace example
