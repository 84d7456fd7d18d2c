// A program may call from a coroutine with a few kilobytes of stack, since a system call needs
// none. So the library works on a stack of its own, one for each thread.
#pragma once

#include <cstddef>
#include <type_traits>

#include "provider/support/thread_state.hpp"

extern "C" void ibwsd_call_on_stack(void* argument, void (*function)(void*), std::byte* top);

namespace ibwsd {

// Address space only, until it is used.
inline constexpr size_t kOwnStackSize = 256 << 10;

// Null if there is no memory for it.
[[gnu::cold]] std::byte* make_own_stack();

// Only inside the library, where none of the program's signal handlers can come to use the stack
// too. Exceptions and thread cancellation unwind through it.
template <typename Body>
[[gnu::always_inline]] inline auto on_own_stack(Body body) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  return body();  // A sanitizer keeps its own account of each thread's stack.
#else
  if constexpr (std::is_void_v<decltype(body())>) {
    void (*const run)(void*) = [](void* it) { (*static_cast<Body*>(it))(); };
    std::byte* stack = this_thread.own_stack != nullptr ? this_thread.own_stack : make_own_stack();
    const auto depth = reinterpret_cast<uintptr_t>(&body) - reinterpret_cast<uintptr_t>(stack);
    if (stack != nullptr && depth >= kOwnStackSize) [[likely]] {
      ibwsd_call_on_stack(&body, run, stack + kOwnStackSize);
    } else {
      run(&body);
    }
  } else {
    decltype(body()) result{};
    on_own_stack([&result, body] { result = body(); });
    return result;
  }
#endif
}

}  // namespace ibwsd
