#pragma once

#include <atomic>
#include <optional>

#include "provider/runtime/holder_search.hpp"
#include "provider/socket/record_offer.hpp"
#include "provider/socket/socket_lock.hpp"
#include "provider/socket/ticket.hpp"
#include "provider/support/clock.hpp"

namespace ibwsd {

// Keeps a socket on the kernel for as long as it may have a holder that no OwnerRecord counts.
// Those that got it by SCM_RIGHTS have tickets, and those that do not run the library are found in
// /proc.
class Strangers {
 public:
  explicit Strangers(Socket& socket) : socket_(socket), offer_(socket) {}

  // For SCM_RIGHTS. Call the first two before and after the socket returns to the kernel. The first
  // gives true if it has made a RecordOffer, and the socket need not stay there for good.
  bool before_sending();
  void on_returned_for_sending();
  void on_received(const Ticket& ticket);
  // This process goes on holding the socket when the library has closed it.
  void keep_tickets();

  // Says that processes from some start on may hold the socket. It is 0 if none does, and changes
  // whenever there is one more.
  using Mark = uint64_t;
  // For Services: takes the mark away, if it is still there and the search has found no holder.
  void on_search(Mark mark, const HolderSearch& search);
  static ProcessStart start_in(Mark mark) {
    return {mark & ((Mark{1} << ProcessStart::kBits) - 1)};
  }

  bool any() const SOCKET_LOCKED { return have_tickets() || mark() != 0; }
  bool have_tickets() const SOCKET_LOCKED { return ticket_ || has_family_ticket(); }
  // After a RecordOffer, one ticket stands for all the processes that share the record.
  bool has_family_ticket() const SOCKET_LOCKED;
  // A new program would not know of that one.
  bool has_own_ticket() const SOCKET_LOCKED { return ticket_.has_value(); }
  // A process that begins at `since` or later is to use the socket without the library.
  void expect(ProcessStart since) SOCKET_LOCKED;
  // Call when the socket is used. It may drop the lock.
  void look_for(Deadline now) SOCKET_LOCKED;
  void before_leaving() SOCKET_LOCKED { offer_.before_leaving(); }
  // No process that shares an OwnerRecord with this one holds it any more.
  void on_last_close() SOCKET_LOCKED;

 private:
  Mark mark() const SOCKET_LOCKED;
  std::atomic<off_t>& family_ticket() const SOCKET_LOCKED;
  bool make_offer(const Provenance& provenance) SOCKET_LOCKED;
  void give_family_ticket_back_if_only_one() SOCKET_LOCKED;

  Socket& socket_;
  RecordOffer offer_;
  std::optional<Ticket> ticket_ SOCKET_GUARDED;
  bool gives_ticket_back_ SOCKET_GUARDED = true;
  Deadline next_look_ SOCKET_GUARDED;
};

}  // namespace ibwsd
