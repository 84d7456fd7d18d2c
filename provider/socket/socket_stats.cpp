#include "provider/socket/socket.hpp"

namespace ibwsd {

// A stream's offsets run on from link to link, so its bytes are added with its last link only.
void SocketStats::Totals::add(const PeerLink& link, const Stream* stream) {
  link.add_counters(counters);
  messages += link.messages();
  if (stream != nullptr) {
    const bool shm = link.kind() == IBWSD_LINK_SHM;
    (shm ? shm_bytes_sent : counters.rdma_bytes_sent) += stream->sender().written();
    (shm ? shm_bytes_received : counters.rdma_bytes_received) += stream->receiver().received();
  }
}

SocketStats::Totals SocketStats::totals() const {
  Totals all = past_;
  if (const PeerLink* link = socket_.link.get()) {
    all.add(*link, socket_.stream());
  }
  return all;
}

void SocketStats::on_link_gone(const PeerLink& link, uint32_t migrations, bool last) {
  past_.add(link, last ? socket_.stream() : nullptr);
  past_.counters.migrations += migrations;
  if (last) {
    entry_.stop_counting();
  }
}

int64_t SocketStats::worth_on_links() const {
  const Totals all = totals();
  return worth_of(all.messages, all.shm_bytes_sent + all.shm_bytes_received +
                                    all.counters.rdma_bytes_sent +
                                    all.counters.rdma_bytes_received);
}

stats::Entry::State SocketStats::state() const {
  const Stream* stream = socket_.stream();
  stats::Entry::State now{.fd = socket_.anchor.fd(),
                          .reason = socket_.offload.fsm().reason(),
                          .moves = static_cast<uint32_t>(past_.counters.moves),
                          .migrations = static_cast<uint32_t>(past_.counters.migrations),
                          .inherited = inherited_,
                          .peer_vanished = stream != nullptr && stream->receiver().peer_vanished()};
  if (const PeerLink* link = socket_.link.get()) {
    now.send_link = stream->sender().on_link() ? link->kind() : IBWSD_LINK_KERNEL;
    now.receive_link = stream->receiver().on_link() ? link->kind() : IBWSD_LINK_KERNEL;
    if (stream->offloaded() || stream->reason() != IBWSD_REASON_NONE) {
      now.reason = stream->offloaded() ? IBWSD_REASON_NONE : stream->reason();
    }
  }
  return now;
}

void SocketStats::publish() {
  if (entry_.is_open()) {
    stats::Entry::State now = state();
    now.reason = inherited_ && !socket_.passthrough() ? uint32_t{IBWSD_REASON_SHARED} : now.reason;
    entry_.show(now, socket_.ends ? &socket_.ends->local : nullptr);
  }
}

void SocketStats::publish_paths(ibwsd_info info) {
  info.counters.migrations += past_.counters.migrations;
  entry_.show_paths(info);
}

bool SocketStats::describe(ibwsd_info& info) {
  const SocketLock lock(socket_);
  const stats::Entry::State now = state();
  const Totals all = totals();
  const KernelAnchor::Counts counts = socket_.anchor.counts();
  info.send_link = now.send_link;
  info.receive_link = now.receive_link;
  info.reason = now.reason;
  info.counters = all.counters;
  info.counters.kernel_bytes_sent = counts.sent;
  info.counters.kernel_bytes_received = counts.read;
  info.shm_bytes_sent = all.shm_bytes_sent;
  info.shm_bytes_received = all.shm_bytes_received;
  return socket_.offload.fsm().state() != OffloadFsm::State::kIdle && socket_.find_ends();
}

// A socket that has come from another program gets its row when it is first used.
void SocketStats::on_acquired() {
  using Origin = stats::Entry::Origin;
  inherited_ = false;
  if (!is_open() && !socket_.teardown.closed() && socket_.find_ends()) {
    open(socket_.ends->peer,
         socket_.offload.fsm().role() == Role::kServer ? Origin::kAccepted : Origin::kConnected);
  }
}

void SocketStats::reopen_after_fork() {
  const SocketUpdate update(socket_);
  inherited_ = true;
  reset();
  entry_.reopen_after_fork();
}

void SocketStats::close(bool last_holder) {
  entry_.close(socket_.traffic.sent + socket_.traffic.read > 0 ||
                   socket_.offload.fsm().links() > 0 || socket_.passthrough(),
               last_holder);
}

}  // namespace ibwsd
