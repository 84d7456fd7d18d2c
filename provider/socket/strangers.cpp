#include "provider/socket/strangers.hpp"

#include "provider/socket/socket.hpp"
#include "provider/support/runtime_directory.hpp"

namespace ibwsd {

// A socket that is on the kernel for another reason may have holders that nobody has counted.
bool Strangers::before_sending() {
  const SocketLock lock(socket_);
  const std::optional<Provenance> provenance = socket_.offload.provenance();
  const bool may_offer = !ticket_ && provenance && socket_.offload.fsm().may_use_kernel();
  const bool is_offered = may_offer && make_offer(*provenance);
  if (!is_offered && !any() && provenance) {
    ticket_ = Ticket::take(socket_.anchor.fd(), *provenance);
  }
  if (const SynMark& syn = socket_.ownership.common().syn; syn && have_tickets()) {
    attach_mark(socket_.anchor.fd(), syn);
  }
  if (!is_offered) {
    gives_ticket_back_ =
        gives_ticket_back_ && ticket_ && ticket_->issue_another(socket_.anchor.fd());
  }
  return is_offered;
}

// The family gets a new ticket each time, so that a holder which has just found the last one to be
// the only one cannot give it back.
bool Strangers::make_offer(const Provenance& provenance) {
  if (!offer_.make(provenance)) {
    return false;
  }
  const int fd = socket_.anchor.fd();
  const std::optional<Ticket> ticket = Ticket::take(fd, provenance);
  // A ticket that has been taken then stays, for the copy that gets none.
  if (!ticket || !ticket->issue_another(fd)) {
    offer_.withdraw();
    return false;
  }
  if (const off_t last = family_ticket().exchange(ticket->place()); last != 0) {
    Ticket(last).give_back(fd);
  }
  return true;
}

std::atomic<off_t>& Strangers::family_ticket() const {
  return socket_.ownership.common().family_ticket;
}

bool Strangers::has_family_ticket() const {
  return family_ticket() != 0;
}

void Strangers::give_family_ticket_back_if_only_one() {
  const int fd = socket_.anchor.fd();
  off_t place = family_ticket();
  if (place != 0 && Ticket(place).is_only_one(fd) &&
      family_ticket().compare_exchange_strong(place, 0)) {
    Ticket(place).give_back(fd);
    offer_.withdraw();
    socket_.reread_anchor();
  }
}

void Strangers::on_returned_for_sending() {
  const SocketLock lock(socket_);
  if (have_tickets()) {
    Ticket::write_surplus(socket_.anchor.fd(), socket_.ownership.common().surplus);
  }
}

void Strangers::on_received(const Ticket& ticket) {
  const SocketLock lock(socket_);
  socket_.ownership.common().surplus = Ticket::read_surplus(socket_.anchor.fd());
  if (runtime_directory::shared_fd() >= 0) {
    socket_.ownership.common().syn = attached_mark(socket_.anchor.fd());
  }
  ticket_ = ticket;
}

Strangers::Mark Strangers::mark() const {
  return socket_.ownership.common().strangers_mark;
}

void Strangers::expect(ProcessStart since) {
  std::atomic<Mark>& word = socket_.ownership.common().strangers_mark;
  for (Mark old = word;;) {
    const ProcessStart earliest = old != 0 ? std::min(start_in(old), since) : since;
    if (word.compare_exchange_weak(
            old, ((old >> ProcessStart::kBits) + 1) << ProcessStart::kBits | earliest.value)) {
      return;
    }
  }
}

void Strangers::look_for(Deadline now) {
  if (!any() || now < next_look_) {
    return;
  }
  next_look_ = now + std::chrono::milliseconds(10);
  // A stranger may have changed that, and its options.
  socket_.io.set_nonblocking(socket_.anchor.nonblocking());
  socket_.options.forget();
  if (ticket_ && gives_ticket_back_ && ticket_->is_only_one(socket_.anchor.fd())) {
    std::exchange(ticket_, std::nullopt)->give_back(socket_.anchor.fd());
    socket_.reread_anchor();
  }
  give_family_ticket_back_if_only_one();
  if (mark() != 0 && (socket_.services != nullptr || socket_.offload.start_services())) {
    socket_.services->search_for_holders(socket_.weak_from_this(), mark());
  }
}

void Strangers::on_search(Mark mark, const HolderSearch& search) {
  const SocketUpdate update(socket_);
  const bool is_here =
      socket_.teardown.open() && !socket_.ownership.foreign() && !socket_.passthrough();
  const bool in_any_group = socket_.ownership.common().spans_families;
  if (is_here && !search.may_be_held(socket_.anchor.inode(), start_in(mark), in_any_group) &&
      socket_.ownership.common().strangers_mark.compare_exchange_strong(mark, 0)) {
    socket_.stats.note_trigger({});
    socket_.reread_anchor();
  }
}

void Strangers::keep_tickets() {
  const SocketLock lock(socket_);
  gives_ticket_back_ = false;
}

void Strangers::on_last_close() {
  if (!have_tickets() || !std::exchange(gives_ticket_back_, false)) {
    return;
  }
  if (ticket_) {
    ticket_->give_back(socket_.anchor.fd());
  }
  // The children that get a socket are known only while it may be offloaded.
  if (has_family_ticket() && mark() == 0 && socket_.offload.provenance()) {
    Ticket(family_ticket()).give_back(socket_.anchor.fd());
  }
}

}  // namespace ibwsd
