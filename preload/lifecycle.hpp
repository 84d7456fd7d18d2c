#pragma once

#include <memory>
#include <vector>

#include "provider/stream/records.hpp"
#include "provider/support/trigger.hpp"

namespace ibwsd {

class Engine;
class Socket;

// These two are for hooks.
bool has_sockets();
void before_exit();

// The process's image is about to end, by exit or exec. Hands what the program has written to the
// peers, and what other processes share to them. Only inside the library.
class ProcessExit {
 public:
  explicit ProcessExit(ExitKind kind);
  // The exec failed.
  void cancel();

 private:
  std::vector<std::shared_ptr<Socket>> sockets_;
  Engine* engine_ = nullptr;  // If it has been told of an exec.
};

// These return sockets to the kernel. Only inside the library.
void return_all_sockets(const Trigger& trigger);
void return_sockets_owned_elsewhere();

}  // namespace ibwsd
