#pragma once

#include <sys/types.h>

#include <atomic>
#include <optional>

#include "provider/socket/provenance.hpp"
#include "provider/socket/tcp_info.hpp"

namespace ibwsd {

// Counts the processes that hold a socket after SCM_RIGHTS, which share nothing but the socket. A
// ticket is a lock on one of its bytes. The lock belongs to the open file, so it outlasts a holder
// that is killed, or that does not run the library, and the others then stay on the kernel.
class Ticket {
 public:
  // For a process that is about to pass a socket on for the first time.
  static std::optional<Ticket> take(int fd, const Provenance& provenance);
  // For one that has received it. Empty unless a ticket was issued for that copy.
  static std::optional<Ticket> claim(int fd);
  // A child gets copies of the descriptors, but no tickets.
  static void on_child_started() { ++children_; }

  // The sender's correction of TCP_INFO travels in the same way.
  static void write_surplus(int fd, const TcpInfo::Surplus& surplus);
  static TcpInfo::Surplus read_surplus(int fd);

  // So does the place of a RecordOffer.
  struct RecordAddress {
    pid_t process;
    int arena_fd;
    size_t slot;
  };
  static void write_address(int fd, const RecordAddress& address);
  static std::optional<RecordAddress> read_address(int fd);

  // For a ticket that another process has taken, and shares with this one.
  explicit Ticket(off_t place, const Provenance& provenance = {})
      : place_(place), provenance_(provenance) {}

  off_t place() const { return place_; }
  const Provenance& provenance() const { return provenance_; }
  // For a copy that is about to be sent. Returns false if there can be none.
  bool issue_another(int fd) const;
  bool is_only_one(int fd) const;
  // Does nothing if a child may hold the socket.
  void give_back(int fd) const;

 private:
  static inline constinit std::atomic<uint64_t> children_ = 0;

  off_t place_;
  Provenance provenance_;
  uint64_t children_before_ = children_;
};

}  // namespace ibwsd
