#pragma once

#include <optional>

#include "provider/socket/owner_record.hpp"
#include "provider/socket/socket_lock.hpp"
#include "provider/support/clock.hpp"

namespace ibwsd {

// Lets the receiver of SCM_RIGHTS share the sender's OwnerRecord, as a child would. Either of them
// can then offload the socket while the other keeps its copy.
//
// The sender counts one more holder, and notes on the socket where /proc shows its record. A
// receiver of the same user and PID namespace takes that place. Any other goes by its Ticket.
class RecordOffer {
 public:
  explicit RecordOffer(Socket& socket) : socket_(socket) {}

  // For the sender. False if it makes none. One thread at a time may call this or take().
  bool make(const Provenance& provenance) SOCKET_LOCKED;
  // Stops counting the holders whose places nobody has taken.
  void withdraw() SOCKET_LOCKED;
  // Call before this process stops holding the socket.
  void before_leaving() SOCKET_LOCKED;

  // For the receiver: the record, which does not count it yet.
  static std::optional<OwnerRecord> find(int fd, uint64_t inode);
  // False if no place is left.
  static bool take(OwnerRecord& record);

 private:
  Socket& socket_;
  Deadline sent_at_ SOCKET_GUARDED;
  pid_t sender_ SOCKET_GUARDED = 0;
};

}  // namespace ibwsd
