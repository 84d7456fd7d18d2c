#pragma once

#include "provider/socket/owner_record.hpp"
#include "provider/socket/socket_lock.hpp"
#include "provider/support/mutex.hpp"

namespace ibwsd {

// Keeps a shared socket's checkpoint true whenever the socket's lock is free, so that its owner may
// be killed or stopped.
class Checkpointer final : public Mutex::Observer {
 public:
  explicit Checkpointer(Socket& socket) : socket_(socket) {}

  // For as long as the socket has both a stream and a record.
  void start(OwnerRecord& record) SOCKET_LOCKED;
  void stop() SOCKET_LOCKED;
  // Call before a change that is more than the moving of bytes on a link.
  void invalidate() SOCKET_LOCKED {
    if (record_ != nullptr) [[unlikely]] {
      record_->checkpoint().valid = false;
    }
  }
  // Brings it up to date now, and not only when the lock is released.
  void update() SOCKET_LOCKED;
  // Gives the socket's new stream the state that another process had.
  void recover(OwnerRecord& record) SOCKET_LOCKED;
  void after_fork_in_child() SOCKET_LOCKED { record_ = nullptr; }

  void on_locked() noexcept override;
  void before_unlock() noexcept override;

 private:
  bool is_settled() const SOCKET_LOCKED;
  bool save() SOCKET_LOCKED;

  Socket& socket_;
  OwnerRecord* record_ SOCKET_GUARDED = nullptr;
  bool keeps_leftover_ SOCKET_GUARDED = false;
};

}  // namespace ibwsd
