#pragma once

#include <functional>
#include <memory>

#include "provider/runtime/event_loop.hpp"
#include "provider/transport/shm/directory_locks.hpp"

namespace ibwsd {

// A client process's listening socket in the runtime directory. Others may rename, replace or
// remove any file there, so a file is opened once, checked, and then used by its descriptor.
// Service thread only.
class DirectorySocket {
 public:
  using OnCaller = std::function<void(PrivateFd line)>;

  static Result<std::unique_ptr<DirectorySocket>> open(EventLoop& loop, const OnCaller& on_caller);
  static Result<PrivateFd> call(const DirectoryAddress& address);
  // Removes the sockets of processes that have ended, as far as this user may.
  static void remove_leftovers();

  explicit DirectorySocket(uint32_t name);
  DirectorySocket(const DirectorySocket&) = delete;
  ~DirectorySocket();

  const DirectoryAddress& address() const { return address_; }
  // False if its file has been removed or replaced.
  bool is_reachable() const;
  void close();

 private:
  Status listen(EventLoop& loop, PrivateFd socket, const OnCaller& on_caller);

  DirectoryAddress address_;
  PrivateFd socket_;
  std::unique_ptr<EventLoop::Watch> watch_;
};

}  // namespace ibwsd
