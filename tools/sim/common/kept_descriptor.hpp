#pragma once

#include <optional>

#include "tools/sim/common/descriptor.hpp"

namespace ibwsd::sim {

// A descriptor that a program would not have on real hardware. It leaves the low numbers free, and
// the hooks keep the program from closing it.
class KeptDescriptor {
 public:
  KeptDescriptor() = default;
  KeptDescriptor(const KeptDescriptor&) = delete;
  ~KeptDescriptor() { reset(); }

  int get() const { return fd_.get(); }
  void reset(Descriptor fd = {});
  // For a forked child, in which close_all() has closed it already.
  void forget() { fd_.release(); }

  static bool is_kept(int fd);
  // The lowest one that is `first` or above.
  static std::optional<unsigned> next(unsigned first);
  // For a forked child, which never uses or destroys its parent's.
  static void close_all();

 private:
  Descriptor fd_;
};

}  // namespace ibwsd::sim
