#pragma once

#include <memory>
#include <vector>

#include "provider/stream/records.hpp"

namespace ibwsd {

class Connection;

// Registers the fork handlers. Call before the first descriptor is tracked.
void follow_forks();
// The handlers themselves, for the kinds of fork that libc runs none for.
void before_fork();
void after_fork(bool in_child);

// These three are for hooks.
bool has_sockets();
void before_exit();
// Another program is about to inherit the descriptors that are not close-on-exec.
void before_spawn();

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

// These return sockets to the kernel, the second those that a new program would inherit. Only
// inside the library.
void return_all_sockets();
void return_inheritable_sockets();

}  // namespace ibwsd
