#pragma once

#include <pthread.h>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace ibwsd {

// The library makes calls that are cancellation points while its state is half changed. Only the
// sleep of a call that the program could cancel on Linux may act on a request.
class NoCancellation {
 public:
  NoCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  NoCancellation(const NoCancellation&) = delete;
  ~NoCancellation() { pthread_setcancelstate(before_, nullptr); }

 private:
  int before_ = PTHREAD_CANCEL_ENABLE;
};

// Call before a sleep in which the thread may be cancelled. AddressSanitizer does not clear the
// frames that a cancellation unwinds, and its own code then trips over them.
inline void before_cancellable_sleep() {
#if defined(__SANITIZE_ADDRESS__)
  __asan_handle_no_return();
#endif
}

}  // namespace ibwsd
