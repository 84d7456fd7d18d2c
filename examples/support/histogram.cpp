#include "examples/support/histogram.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace example {

namespace {

// A bucket is named by a value's leading bits and by the number of bits dropped after them.
constexpr int kLeadingBits = 8;
constexpr uint64_t kLeadingMask = (1U << kLeadingBits) - 1;

uint64_t bucket_of(uint64_t value) {
  const uint64_t dropped = std::bit_width(value >> kLeadingBits);
  return dropped << kLeadingBits | value >> dropped;
}

uint64_t middle_of(uint64_t bucket) {
  const uint64_t width = uint64_t{1} << (bucket >> kLeadingBits);
  return (bucket & kLeadingMask) * width + width / 2;
}

}  // namespace

Histogram::Histogram() : buckets_(bucket_of(UINT64_MAX) + 1) {}

void Histogram::record(std::chrono::nanoseconds duration) {
  ++buckets_[bucket_of(duration.count())];
  ++count_;
}

std::chrono::nanoseconds Histogram::percentile(double percent) const {
  const double rank = std::max(1.0, std::ceil(percent / 100 * static_cast<double>(count_)));
  uint64_t seen = 0;
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    seen += buckets_[bucket];
    if (static_cast<double>(seen) >= rank) return std::chrono::nanoseconds(middle_of(bucket));
  }
  return {};
}

}  // namespace example
