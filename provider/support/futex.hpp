#pragma once

#include <atomic>
#include <cstdint>

#include "provider/support/clock.hpp"

// Sleeping on a word of memory that several processes may map.
namespace ibwsd {

// Returns at once unless the word has the `expected` value. False if a signal ended the sleep. It
// is a cancellation point.
bool futex_wait(std::atomic<uint32_t>& word, uint32_t expected, Duration longest);
// Only the address is used, so the word may be gone.
void futex_wake_all(std::atomic<uint32_t>* word);

}  // namespace ibwsd
