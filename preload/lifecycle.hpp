#pragma once

#include <memory>
#include <vector>

#include "provider/stream/records.hpp"

namespace ibwsd {

class Socket;

// These three are for hooks.
bool has_sockets();
void before_exit();
// Another program is about to inherit the descriptors that are not close-on-exec.
void before_spawn();

// The process's image is about to end, by exit or exec. Hands what the program has written to the
// peers, and what other processes share to them. Only inside the library.
class ProcessExit {
 public:
  explicit ProcessExit(ExitKind kind);
  // The exec failed.
  void cancel();

 private:
  std::vector<std::shared_ptr<Socket>> sockets_;
};

// These return sockets to the kernel, the second those that a new program would inherit. Only
// inside the library.
void return_all_sockets();
void return_inheritable_sockets();

}  // namespace ibwsd
