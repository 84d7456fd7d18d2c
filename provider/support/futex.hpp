#pragma once

#include <atomic>
#include <cstdint>

#include "provider/support/clock.hpp"

// Sleeping on a word of memory.
namespace ibwsd {

// Who uses the word. The kernel finds one that other processes may map at a greater cost.
enum class FutexScope : uint8_t { kShared, kPrivate };

// Returns at once unless the word has the `expected` value. False if a signal ended the sleep. It
// is a cancellation point.
bool futex_wait(std::atomic<uint32_t>& word, uint32_t expected, Duration longest,
                FutexScope scope = FutexScope::kShared);
// Only the address is used, so the word may be gone.
void futex_wake_all(std::atomic<uint32_t>* word, FutexScope scope = FutexScope::kShared);

}  // namespace ibwsd
