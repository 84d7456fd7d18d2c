#pragma once

#include <atomic>

#include "provider/support/clock.hpp"

namespace ibwsd {

// What the preload knows of the program's io_urings, for those who decide on a link.
class IoUringWatch {
 public:
  // Whether the library sees each of the ring's requests before the kernel does.
  virtual bool follows(int ring) const = 0;
  // Whether a kernel thread may take a request unseen. For the service thread.
  virtual bool is_polled() const = 0;

  // Null until the program uses a ring.
  static inline constinit std::atomic<const IoUringWatch*> installed = nullptr;
  // Until then a new ring's thread polls it, even if it is never used.
  static inline constinit std::atomic<Deadline> polled_until{};

 protected:
  ~IoUringWatch() = default;
};

}  // namespace ibwsd
