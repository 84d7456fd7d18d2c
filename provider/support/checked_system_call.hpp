// A check and a system call with no room for a stop between them; see rseq(2).
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

namespace ibwsd {

// Holds while the word's bits within `mask` have `value`.
struct WordCheck {
  const std::atomic<uint32_t>* word;
  uint32_t mask;
  uint32_t value;
};

// It takes the loader's lock. Until it is called, no thread has an area.
void find_rseq_areas();
// The one that glibc has registered for this thread, or null.
void* rseq_area();
// Gives the kernel's result. Empty, with no call made, if the check fails. With an area, it is also
// empty if the thread lost its CPU between the check and the call.
std::optional<long> checked_system_call(void* area, const WordCheck& check, long number,
                                        const std::array<long, 6>& arguments);

}  // namespace ibwsd
