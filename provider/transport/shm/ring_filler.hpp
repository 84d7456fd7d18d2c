#pragma once

#include <span>

#include "provider/support/adaptive_choice.hpp"

namespace ibwsd {

// Copies large pieces into a ring that another CPU reads. If the two share no cache, taking each
// line back from the reader costs more than writing past the caches, to memory.
class RingFiller {
 public:
  void copy(std::span<const std::byte> from, std::byte* to);

 private:
  // The reader is slower too when it has to go to memory, and only the writer is timed.
  AdaptiveChoice past_caches_{0.6F};
};

}  // namespace ibwsd
