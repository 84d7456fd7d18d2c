#include <netinet/in.h>

#include "provider/socket/admission.hpp"
#include "provider/socket/socket.hpp"
#include "provider/support/log.hpp"
#include "provider/support/socket_owner.hpp"

namespace ibwsd {

void LinkBinding::handle(const PathFound& /*event*/) {
  const SocketUpdate update(socket_);
  socket_.offload.dispatch(&OffloadFsm::on_path_found);
}

void LinkBinding::handle(const SetupFailed& event) {
  const SocketUpdate update(socket_);
  socket_.offload.on_setup_failed(event);
}

bool LinkBinding::handle(const SetupResumes& /*event*/) {
  const SocketUpdate update(socket_);
  socket_.offload.dispatch(&OffloadFsm::on_setup_resumes);
  return socket_.offload.fsm().state() != OffloadFsm::State::kDeferred;
}

ibwsd_reason LinkBinding::handle(const LinkUp& event) {
  SpinLimiter::refresh();
  // Each of these handlers makes its copies first, since a failed allocation must change nothing.
  std::string route = event.route;
  const SocketUpdate update(socket_);
  if (const ibwsd_reason found = find_obstacle(socket_); found != IBWSD_REASON_NONE) {
    return found;
  }
  if (!socket_.offload.fsm().takes_link(event.link.kind())) {
    return IBWSD_REASON_SETTING_UP;
  }
  if (socket_.stream() != nullptr) {
    // Those who wait already may have to do so in another way for this kind of link.
    socket_.watchers.notify(kAnyEvent);
  } else if (!socket_.driver.start()) {
    return socket_.ownership.foreign() ? IBWSD_REASON_SHARED : IBWSD_REASON_NO_RESOURCES;
  }
  take(event.link);
  route_ = std::move(route);
  socket_.stream()->attach(*link_, socket_.offload.fsm().role(), event.secrets);
  link_->deliver_to(socket_.stream());
  socket_.stats.on_link_up(*link_);
  socket_.offload.dispatch(&OffloadFsm::on_link_up);
  return IBWSD_REASON_NONE;
}

void LinkBinding::handle(const LinkReady& event) {
  const SocketUpdate update(socket_);
  if (link_ != nullptr) {
    socket_.stream()->start_proof(event.order);
  }
}

void LinkBinding::handle(const ProofTimedOut& /*event*/) {
  const SocketUpdate update(socket_);
  if (link_ != nullptr && !carried_) {
    socket_.stream()->leave(IBWSD_REASON_PROOF_FAILED, false);
  }
}

void LinkBinding::on_carrying() {
  if (!route_.empty()) {
    log(Level::kInfo, Part::kSocket, socket_.label(),
        std::exchange(carried_, true) ? ": moved: " : ": offloaded: ", std::exchange(route_, {}));
    socket_.stats.count_move();
    socket_.anchor.suspend_options();
    link_->on_carrying();
    socket_.offload.on_stream_arrived(link_->kind());
  }
}

bool LinkBinding::handle(const LinkLost& /*event*/) {
  const SocketUpdate update(socket_);
  if (link_ == nullptr || !socket_.stream()->can_move()) {
    return false;
  }
  socket_.stream()->on_link_lost();
  socket_.liveness.on_link_gone();
  return true;
}

void LinkBinding::handle(const FailoverStalled& /*event*/) {
  const SocketUpdate update(socket_);
  if (link_ != nullptr && socket_.stream()->moving() && socket_.driver.watches_anchor()) {
    socket_.stream()->send_fallback_probe();
  }
}

bool LinkBinding::handle(const LinkReplaced& event) {
  std::string route = event.route;
  const SocketUpdate update(socket_);
  if (link_ == nullptr || !socket_.stream()->can_move()) {
    return false;
  }
  let_go(event.earlier_migrations, false);
  take(event.link);
  route_ = std::move(route);
  socket_.stream()->move_to(*link_);
  link_->deliver_to(socket_.stream());
  return true;
}

void LinkBinding::take(PeerLink& link) {
  link_ = &link;
  queue_ = link.queue();
  socket_.watchers.on_new_link();
}

void LinkBinding::let_go(uint32_t migrations, bool last) {
  socket_.stats.on_link_gone(*link_, migrations, last);
  std::exchange(link_, nullptr)->deliver_to(nullptr);
}

bool LinkBinding::handle(const LinkClosed& event) {
  LinkClosed closed = event;
  const SocketUpdate update(socket_);
  if (link_ == nullptr) {
    return false;
  }
  Stream& stream = *socket_.stream();
  const ibwsd_link carrier = carried_ ? link_->kind() : IBWSD_LINK_KERNEL;
  let_go(event.migrations, true);
  if (carried_ && !stream.moving()) {
    socket_.liveness.on_link_gone();
  }
  if (std::exchange(carried_, false)) {
    socket_.stats.count_move();
  }
  route_.clear();
  const bool fault = event.fault || stream.moving();
  const ibwsd_reason own = stream.reason();
  const bool may_change_unseen = stream.peer_may_change_unseen();
  // A server's link may be an impostor's, whose failure must not fail the connection.
  const bool relied_on = socket_.offload.fsm().role() == Role::kClient ||
                         stream.sender().on_link() || stream.receiver().on_link();
  stream.on_link_closed(fault);
  // If the peer's owner is stopped, neither the path nor that process is to be tried again.
  const bool is_explained =
      own != IBWSD_REASON_NONE || may_change_unseen || stream.receiver().peer_was_taken_over();
  const bool troubled =
      fault || !is_explained || own == IBWSD_REASON_NO_RESOURCES || stream.peer_lacked_memory();
  socket_.anchor.resume_options();
  closed.fault = fault && relied_on;
  closed.reason = stream.reason() == IBWSD_REASON_CLOSING ? IBWSD_REASON_CLOSING
                  : own != IBWSD_REASON_NONE              ? own
                                                          : event.reason;
  socket_.offload.dispatch(&OffloadFsm::on_link_closed, closed, carrier);
  return troubled;
}

void LinkBinding::handle(const PathsChanged& event) {
  const SocketLock lock(socket_);
  socket_.stats.publish_paths(event.info);
}

ibwsd_reason LinkBinding::obstacle() {
  const SocketUpdate update(socket_);
  const ibwsd_reason found = find_obstacle(socket_);
  socket_.offload.dispatch(&OffloadFsm::on_obstacle, found);
  return found;
}

bool LinkBinding::changes_owner(ibwsd_reason obstacle) {
  const SocketLock lock(socket_);
  const bool leaves =
      socket_.ownership.state() != Ownership::State::kOwner || !socket_.teardown.open();
  return socket_.strangers.have_tickets() ||
         (!socket_.offload.fsm().barred(socket_.ownership.bar()) &&
          (obstacle == IBWSD_REASON_SHARED || (leaves && socket_.ownership.has_any_holder())));
}

bool LinkBinding::owned_elsewhere() {
  const SocketLock lock(socket_);
  // No owner will ask for the request of such a socket, so any holder may as well refuse it.
  return socket_.ownership.foreign() && !socket_.passthrough() &&
         socket_.ownership.bar() != IBWSD_REASON_UNSEEN_IO;
}

bool LinkBinding::has_link() {
  const SocketLock lock(socket_);
  return link_ != nullptr;
}

bool LinkBinding::peer_writes_to_anchor() {
  const SocketLock lock(socket_);
  return link_ != nullptr && socket_.stream()->peer_writes_to_anchor();
}

TransportUser::Carrier LinkBinding::carrier() {
  const SocketLock lock(socket_);
  if (link_ != nullptr && socket_.stream()->moving()) {
    return Carrier::kBetweenLinks;
  }
  return carried_ ? Carrier::kLink : Carrier::kAnchor;
}

bool LinkBinding::can_move() {
  const SocketLock lock(socket_);
  return link_ != nullptr && socket_.stream()->can_move();
}

uint8_t LinkBinding::tos() {
  const SocketLock lock(socket_);
  return tos_told_ = anchors_tos();
}

uint8_t LinkBinding::anchors_tos() {
  constexpr int kDscp = 0xfc;
  const KernelAnchor& anchor = socket_.anchor;
  const bool ipv6 = socket_.ends && socket_.ends->local.family == AF_INET6;
  const int tos =
      ipv6 ? anchor.option(IPPROTO_IPV6, IPV6_TCLASS) : anchor.option(IPPROTO_IP, IP_TOS);
  return static_cast<uint8_t>(std::max(tos, 0) & kDscp);
}

// The stream goes by way of its anchor to a group of the new class.
void LinkBinding::on_tos_set() {
  // A program may choose a class for each message, and that must not cost a set-up each time.
  constexpr uint32_t kMostMoves = 7;
  const OffloadFsm& fsm = socket_.offload.fsm();
  if (link_ != nullptr && link_->kind() == IBWSD_LINK_RDMA && fsm.role() == Role::kClient &&
      moves_for_tos_ < kMostMoves && anchors_tos() != tos_told_) {
    moves_for_tos_ += socket_.stream()->reason() == IBWSD_REASON_NONE ? 1 : 0;
    socket_.stream()->leave(IBWSD_REASON_SETTING_UP, false);
  }
}

Duration LinkBinding::user_timeout() {
  const SocketLock lock(socket_);
  return socket_.liveness.user_timeout();
}

uint32_t LinkBinding::thread() {
  const SocketLock lock(socket_);
  return socket_.traffic.thread;
}

PrivateFd LinkBinding::ownership_fd() {
  const SocketLock lock(socket_);
  return make_ownership_fd(socket_.anchor.fd());
}

Mutex& LinkBinding::mutex() {
  return socket_.mutex;
}

void LinkBinding::after_link_events() {
  socket_.io.after_link_events();
}

bool LinkBinding::serve_spinning_read(size_t size, ImmData imm) {
  return socket_.io.serve_spinning_read(size, imm);
}

void LinkBinding::abandon() {
  if (link_ != nullptr) {
    let_go(0, true);
  }
  carried_ = false;
  route_.clear();
}

void LinkBinding::after_fork_in_child() {
  link_ = nullptr;
  carried_ = false;
  route_.clear();
}

}  // namespace ibwsd
