#pragma once

#include <cerrno>
#include <new>

#include "preload/real.hpp"
#include "preload/signals.hpp"
#include "provider/support/guarded_copy.hpp"
#include "provider/support/own_stack.hpp"

namespace ibwsd {

// Marks the thread as running library code. Its own libc calls then pass through the hooks, and the
// program's signal handlers, which may make socket calls or never return, wait until it is out.
class Inside {
 public:
  [[gnu::always_inline]] Inside() : errno_(this_thread.error_number()) {
    this_thread.inside = true;
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }
  Inside(const Inside&) = delete;
  [[gnu::always_inline]] ~Inside() noexcept(false) {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    this_thread.inside = false;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    *this_thread.errno_address = errno_;
    if (this_thread.interrupted.load(std::memory_order_relaxed)) [[unlikely]] {
      run_deferred_handlers();
    }
  }

 private:
  int errno_;
};

// As enter(), for code that goes to the library's own stack by itself when it needs to.
template <typename Result, typename Body>
[[gnu::always_inline]] inline Result enter_on_this_stack(Result out_of_memory, Body body) {
  const Inside inside;
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return out_of_memory;
  }
}

// Runs library code for a hook, and gives `out_of_memory` if it throws for want of that.
template <typename Result, typename Body>
[[gnu::always_inline]] inline Result enter(Result out_of_memory, Body body) {
  const Inside inside;
  Result result = out_of_memory;
  on_own_stack([&] {
    try {
      result = body();
    } catch (const std::bad_alloc&) {
      return;
    }
  });
  return result;
}

template <typename Body>
[[gnu::always_inline]] inline void enter(Body body) {
  enter(false, [&] {
    body();
    return true;
  });
}

// Turns a negated errno value into libc's way of failing.
template <typename Count>
Count with_errno(Count result) {
  if (result < 0) [[unlikely]] {
    this_thread.error_number() = static_cast<int>(-result);
    return -1;
  }
  return result;
}

// libc declares many pointers as never null, and the compiler would drop a plain test. Yet the
// kernel answers a null pointer with EFAULT.
inline bool is_null(const void* pointer) {
  asm("" : "+r"(pointer));
  return pointer == nullptr;
}

}  // namespace ibwsd
