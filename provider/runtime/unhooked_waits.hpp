#pragma once

#include <sys/types.h>

#include <unordered_map>

#include "provider/support/clock.hpp"
#include "provider/support/mappings.hpp"

namespace ibwsd {

// Finds, through /proc, the waits that the program has begun by inline system calls. They watch the
// kernel's socket, so bytes on a link would never end them. For the service thread.
class UnhookedWaits {
 public:
  enum class Kind {
    kNone,
    kForReadiness,  // The program will read through the library once the kernel's socket has bytes.
    kForBytes,      // The waiting call itself takes whatever comes to the kernel's socket.
  };

  // Looks again, unless that would take more than a part in `rarity` of a CPU. True if it looked.
  bool refresh(int rarity);
  // As of the last look. Ask only about a socket on which the library was not waiting itself.
  Kind on(int socket) const;
  // An io_uring that the library does not follow has waited for a descriptor, and may use any
  // socket next.
  bool by_unknown_ring() const { return by_unknown_ring_; }

 private:
  void look_at_descriptors();
  void look_at_epoll_set(int fd);
  void look_at_ring(int fd);
  void look_at_thread(int thread);
  void look_at_poll(uint64_t entries, uint64_t count);
  void look_at_select(uint64_t count, uint64_t set);
  void note(int fd, Kind kind);

  std::unordered_map<ino_t, Kind> by_inode_;
  AddressRange libc_code_;
  bool by_unknown_ring_ = false;
  Deadline looked_at_;
  Duration cost_{};
};

}  // namespace ibwsd
