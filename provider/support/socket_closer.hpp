#pragma once

#include <sys/types.h>

#include <array>
#include <vector>

#include "provider/support/private_fd.hpp"
#include "provider/support/threads.hpp"

namespace ibwsd {

// Closes Unix packet sockets that strangers can write to, without blocking. A socket's close also
// closes the descriptors that are queued in it, and a stranger can pass one that lingers for ever.
// For one thread at a time.
class SocketCloser {
 public:
  // A connected or listening socket.
  void close(PrivateFd socket);
  // Tries again to close what it has had to keep open. False if that is still so much that the
  // caller should take on no further socket.
  bool make_room();

 private:
  // False if some are left.
  bool close_waiting_callers(int listener);
  // False if the socket has to stay open for now.
  bool close_in_ending_thread(PrivateFd& socket);
  void keep(PrivateFd socket);

  size_t stack_size_ = modest_stack_size();
  std::vector<PrivateFd> kept_;
  // A device that is slow to close holds its thread up, so their number is bounded.
  std::array<pid_t, 16> ending_threads_{};
};

// Owns a socket, which goes to its closer in the end. With no closer it is closed as usual.
class PeerSocket {
 public:
  PeerSocket() = default;
  explicit PeerSocket(PrivateFd socket, SocketCloser* closer = nullptr)
      : socket_(std::move(socket)), closer_(closer) {}
  PeerSocket(PeerSocket&&) noexcept = default;
  PeerSocket& operator=(PeerSocket other) noexcept {
    std::swap(socket_, other.socket_);
    std::swap(closer_, other.closer_);
    return *this;
  }
  ~PeerSocket() {
    if (closer_ != nullptr && socket_) {
      closer_->close(std::move(socket_));
    }
  }

  int get() const { return socket_.get(); }
  explicit operator bool() const { return static_cast<bool>(socket_); }

 private:
  PrivateFd socket_;
  SocketCloser* closer_ = nullptr;
};

}  // namespace ibwsd
