#pragma once

#include <memory>
#include <vector>

#include "provider/stream/records.hpp"

namespace ibwsd {

class Connection;

// Registers the fork handlers. Call before the first descriptor is tracked.
void follow_forks();

// The process's image is about to end, by exit or exec. Hands what the program has written to the
// peers, and what other processes share to them. Only inside the library.
class Parting {
 public:
  explicit Parting(Farewell kind);
  // The exec failed.
  void cancel();

 private:
  std::vector<std::shared_ptr<Connection>> connections_;
};

// Returns to the kernel the sockets that a new program would inherit. Only inside the library.
void return_inheritable_sockets();

}  // namespace ibwsd
