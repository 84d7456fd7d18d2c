#pragma once

#include <pthread.h>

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

}  // namespace ibwsd
