#include "provider/socket/passing.hpp"

#include "provider/socket/socket.hpp"

namespace ibwsd {

// A socket that is on the kernel for another reason may have holders that nobody has counted.
void Passing::before_sending() {
  const SocketLock lock(socket_);
  const std::optional<Provenance> provenance = socket_.offload.provenance();
  if (!ticket_ && provenance) {
    ticket_ = Ticket::take(socket_.anchor.fd(), *provenance);
  }
  gives_ticket_back_ = gives_ticket_back_ && ticket_ && ticket_->issue_another(socket_.anchor.fd());
}

void Passing::on_received(const Ticket& ticket) {
  const SocketLock lock(socket_);
  ticket_ = ticket;
}

void Passing::look_for_strangers(Deadline now) {
  if (!ticket_ || now < next_look_) {
    return;
  }
  next_look_ = now + std::chrono::milliseconds(10);
  if (gives_ticket_back_ && ticket_->is_only_one(socket_.anchor.fd())) {
    std::exchange(ticket_, std::nullopt)->give_back(socket_.anchor.fd());
    socket_.reread_anchor();
  }
}

void Passing::on_last_close() {
  if (ticket_ && std::exchange(gives_ticket_back_, false)) {
    ticket_->give_back(socket_.anchor.fd());
  }
}

}  // namespace ibwsd
