// Access to memory that the program has named, which may be unmapped, protected or truncated at any
// moment. Where the kernel would give EFAULT, these give false.
#pragma once

#include <ucontext.h>

#include <cstddef>
#include <cstring>
#include <optional>

#include "provider/support/thread_state.hpp"

// Sanitizers must see each copy, so their builds have none in assembly.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define IBWSD_HAS_SHORT_COPY
extern "C" bool ibwsd_short_copy(void* to, const void* from, size_t size) noexcept;
#endif

namespace ibwsd {

// Has this thread's faults sent to recover_from_fault(). The preload defines it; elsewhere a fault
// stays fatal.
[[gnu::cold]] void catch_faults() noexcept;
// For the handler of a fault. True if a guarded access caused it, which then ends when the handler
// returns.
bool recover_from_fault(ucontext_t& context) noexcept;

[[gnu::always_inline]] inline void prepare_for_faults() {
  if (!this_thread.catches_faults) [[unlikely]] {
    catch_faults();
  }
}

bool call_guarded(void (*function)(void*), void* argument) noexcept;

// A fault abandons `access` where it is, so it must take no lock and own nothing.
template <typename Access>
bool guarded(Access access) {
  prepare_for_faults();
  return call_guarded([](void* it) { (*static_cast<Access*>(it))(); }, &access);
}

[[gnu::always_inline]] inline bool guarded_copy(void* to, const void* from, size_t size) {
#if defined(IBWSD_HAS_SHORT_COPY)
  // Up to here, setting a point of return would cost more than the copy.
  constexpr size_t kLongestShortCopy = 256;
  if (size <= kLongestShortCopy) {
    prepare_for_faults();
    return ibwsd_short_copy(to, from, size);
  }
#endif
  return size == 0 ||
         (to != nullptr && from != nullptr && guarded([=] { std::memcpy(to, from, size); }));
}

template <typename T>
std::optional<T> guarded_load(const T* from) {
  T value;
  return guarded_copy(&value, from, sizeof value) ? std::optional(value) : std::nullopt;
}

template <typename T>
bool guarded_store(T* to, const T& value) {
  return guarded_copy(to, &value, sizeof value);
}

// For arrays that are used in place. They try one byte of each page, and change none.
bool is_readable(const void* start, size_t size);
bool is_writable(void* start, size_t size);

}  // namespace ibwsd
