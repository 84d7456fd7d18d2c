#include "provider/support/futex.hpp"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>

#include <cerrno>
#include <climits>

#include "provider/support/cancellation.hpp"

namespace ibwsd {
namespace {

// Not by syscall(), which is one of the preload's hooks and would hold a cancellation back. Gives a
// negated errno value on failure.
[[gnu::always_inline]] inline long futex(void* word, long operation, long value,
                                         const timespec* timeout) {
#if defined(__x86_64__)
  long result = SYS_futex;
  register const timespec* fourth asm("r10") = timeout;
  asm volatile("syscall"
               : "+a"(result)
               : "D"(word), "S"(operation), "d"(value), "r"(fourth)
               : "rcx", "r11", "memory");
  return result;
#elif defined(__aarch64__)
  register long number asm("x8") = SYS_futex;
  register long first asm("x0") = reinterpret_cast<long>(word);
  register long second asm("x1") = operation;
  register long third asm("x2") = value;
  register const timespec* fourth asm("x3") = timeout;
  asm volatile("svc 0"
               : "+r"(first)
               : "r"(number), "r"(second), "r"(third), "r"(fourth)
               : "memory");
  return first;
#endif
}

constexpr long flag_of(FutexScope scope) {
  return scope == FutexScope::kPrivate ? FUTEX_PRIVATE_FLAG : 0;
}

}  // namespace

// It lets a cancellation in as libc's own blocking calls do. That unwinds from any instruction,
// which works only in a frame that has nothing to destroy, so the function must keep a frame of its
// own.
[[gnu::noinline]] bool futex_wait(std::atomic<uint32_t>& word, uint32_t expected, Duration longest,
                                  FutexScope scope) {
  const timespec timeout = to_timespec(longest);
  int type = 0;
  before_cancellable_sleep();
  pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &type);  // NOLINT(cert-pos47-c)
  const bool interrupted = futex(&word, FUTEX_WAIT | flag_of(scope), expected, &timeout) == -EINTR;
  pthread_setcanceltype(type, nullptr);
  // A request may have come with the wake-up, and a cancelled thread must not go on to take bytes.
  pthread_testcancel();
  return !interrupted;
}

void futex_wake_all(std::atomic<uint32_t>* word, FutexScope scope) {
  futex(word, FUTEX_WAKE | flag_of(scope), INT_MAX, nullptr);
}

}  // namespace ibwsd
