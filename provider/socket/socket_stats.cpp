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
    entry_.report_to_family();
  }
}

int64_t SocketStats::worth_on_links() const {
  const Totals all = totals();
  return worth_of(all.messages, all.bytes());
}

SocketStats::Carried SocketStats::carried() const {
  const Totals all = totals();
  return {all.bytes() + socket_.traffic.sent + socket_.traffic.read, all.messages};
}

stats::Entry::State SocketStats::state() const {
  const Stream* stream = socket_.stream();
  const OffloadFsm& fsm = socket_.offload.fsm();
  ibwsd_reason reason = fsm.reason();
  stats::Entry::State now{.fd = socket_.anchor.fd(),
                          .moves = static_cast<uint32_t>(past_.counters.moves),
                          .migrations = static_cast<uint32_t>(past_.counters.migrations),
                          .inherited = inherited_,
                          .sole_holder = !socket_.ownership.shared() && !socket_.strangers.any() &&
                                         !came_from_elsewhere_,
                          .peer_vanished = stream != nullptr && stream->receiver().peer_vanished()};
  if (const PeerLink* link = socket_.link.get()) {
    now.send_link = stream->sender().on_link() ? link->kind() : IBWSD_LINK_KERNEL;
    now.receive_link = stream->receiver().on_link() ? link->kind() : IBWSD_LINK_KERNEL;
    if (stream->offloaded() || stream->reason() != IBWSD_REASON_NONE) {
      reason = stream->offloaded() ? IBWSD_REASON_NONE : stream->reason();
    }
  }
  now.cause = {static_cast<uint8_t>(socket_.offload.as_shown(reason)),
               static_cast<uint8_t>(reason == fsm.reason() ? fsm.peer_reason() : IBWSD_REASON_NONE),
               trigger_of(reason)};
  return now;
}

void SocketStats::note_trigger(const Trigger& trigger) {
  if (!socket_.passthrough() && !socket_.offload.fsm().barred(socket_.ownership.bar())) {
    socket_.ownership.common().trigger = trigger;
  }
}

Trigger SocketStats::trigger_of(ibwsd_reason reason) const {
  const Trigger& noted = socket_.ownership.common().trigger;
  if (socket_.offload.as_shown(reason) == IBWSD_REASON_UNSEEN_IO) {
    // Only the stream gives this reason unannounced, when it finds bytes that it did not write.
    return noted.empty() ? "a write past libc" : noted;
  }
  return reason == IBWSD_REASON_SHARED && socket_.strangers.any() ? noted : Trigger();
}

void SocketStats::count_anchor_up_to(uint64_t sent, uint64_t received) {
  const auto advance = [](std::atomic<uint64_t>& counted, uint64_t now) {
    const uint64_t before = counted.load(std::memory_order_relaxed);
    if (now <= before) {
      return uint64_t{0};
    }
    counted.store(now, std::memory_order_relaxed);
    return now - before;
  };
  OwnerRecord::Common& common = socket_.ownership.common();
  sent = advance(common.sent_counted, sent);
  received = advance(common.received_counted, received);
  if (sent + received > 0) {
    entry_.count_by_kernel(sent, received);
  }
}

void SocketStats::count_on_anchor() {
  if (inherited_ || !entry_.is_open()) {
    return;
  }
  if (const Stream* stream = socket_.stream()) {
    count_anchor_up_to(stream->sender().anchor_length(), stream->receiver().anchor_position());
  } else {
    count_anchor_up_to(socket_.traffic.sent, socket_.traffic.read);
  }
}

// The kernel is asked only where calls may have gone uncounted, which spares most closes the call.
void SocketStats::count_unseen_bytes(bool last_holder) {
  if (!entry_.is_open()) {
    return;
  }
  if (inherited_ && socket_.passthrough() && passed_calls_ > 0) {
    inherited_ = false;
  }
  publish();
  const bool others_used_it =
      last_holder && (socket_.ownership.bar() != IBWSD_REASON_NONE || socket_.strangers.any());
  if (!inherited_ && socket_.stream() == nullptr && (socket_.passthrough() || others_used_it)) {
    const KernelAnchor::Counts counts = socket_.anchor.totals();
    count_anchor_up_to(counts.sent, counts.read);
  }
}

void SocketStats::read_kernels_counts() {
  const SocketLock lock(socket_);
  count_unseen_bytes(false);
  entry_.report_to_family();
}

void SocketStats::publish() {
  if (entry_.is_open()) {
    stats::Entry::State now = state();
    if (inherited_ && !socket_.passthrough()) {
      now.cause = {.reason = IBWSD_REASON_SHARED};
    }
    entry_.show(now, socket_.ends ? &socket_.ends->local : nullptr);
    count_on_anchor();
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
  info.reason = now.cause.reason;
  info.peer_reason = now.cause.peer_reason;
  now.cause.trigger.text().copy(info.trigger, sizeof info.trigger - 1);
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
    came_from_elsewhere_ = true;
    // It came by SCM_RIGHTS, and its sender has counted the bytes so far.
    if (!socket_.ownership.shared()) {
      const KernelAnchor::Counts counts = socket_.anchor.counts();
      socket_.ownership.common().sent_counted = counts.sent;
      socket_.ownership.common().received_counted = counts.read;
    }
    open(socket_.ends->peer,
         socket_.offload.fsm().role() == Role::kServer ? Origin::kAccepted : Origin::kConnected);
  }
}

void SocketStats::take_over(stats::Entry& row) {
  entry_ = std::move(row);
  socket_.ownership.common().sent_counted = socket_.traffic.sent;
  socket_.ownership.common().received_counted = socket_.traffic.read;
}

void SocketStats::reopen_after_fork() {
  const SocketUpdate update(socket_);
  inherited_ = came_from_elsewhere_ = true;
  passed_calls_ = 0;
  past_ = {};
  entry_.reopen_after_fork();
}

void SocketStats::reset() {
  past_ = {};
  OwnerRecord::Common& common = socket_.ownership.common();
  common.sent_counted = common.received_counted = 0;
  common.trigger = {};
}

bool SocketStats::was_used() const {
  return socket_.traffic.sent + socket_.traffic.read > 0 || socket_.offload.fsm().links() > 0 ||
         socket_.passthrough();
}

void SocketStats::close(bool last_holder) {
  count_unseen_bytes(last_holder);
  entry_.close(was_used(), last_holder);
}

void SocketStats::on_exit(ExitKind kind, bool last_holder) {
  count_unseen_bytes(last_holder);
  kind == ExitKind::kExit ? entry_.on_exit(was_used(), last_holder) : entry_.report_to_family();
}

}  // namespace ibwsd
