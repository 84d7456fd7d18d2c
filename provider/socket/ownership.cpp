#include "provider/socket/socket.hpp"
#include "provider/support/codec.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {

using Found = OwnerRecord::Found;

void Ownership::transition(State to) {
  IBWSD_ASSERT(to != State::kForeign && (state_ == State::kOwner) != (to == State::kOwner));
  state_ = to;
}

void Ownership::take() {
  const SocketLock lock(socket_);
  acquire();
}

bool Ownership::owned_elsewhere() {
  const SocketLock lock(socket_);
  return foreign() && !socket_.passthrough();
}

bool Ownership::needs_record() const {
  return !record_ && !socket_.passthrough();
}

void Ownership::before_fork(std::vector<OwnerRecord>& records) {
  Stream* stream = socket_.stream();
  if (needs_record() && !records.empty()) {
    record_ = std::move(records.back());
    records.pop_back();
    if (stream != nullptr) {
      begin_interception();
      stream->on_shared();
    }
  } else if (needs_record() && stream == nullptr) {
    socket_.offload.dispatch(&OffloadFsm::on_barred, IBWSD_REASON_SHARED);
  } else if (needs_record()) {
    // The child could not reach the stream, and its parent's close would be a false end.
    stream->abort_for_lack_of_memory();
    socket_.sync();
  }
  if (record_) {
    record_->add_holder();
    socket_.watchers.announce();
  }
}

void Ownership::after_fork_in_child() {
  takeover_mutex_.reset();
  state_ = State::kOwner;
  if (record_) {
    record_->forget_waiting();
  }
}

void Ownership::set_bar(ibwsd_reason reason) {
  if (record_ && bar() == IBWSD_REASON_NONE) {
    record_->set_bar(reason);
  }
}

void Ownership::set_waiting(bool waiting) {
  if (record_) {
    record_->set_waiting(waiting);
  }
}

OwnerRecord::Call Ownership::begin_kernel_call() {
  for (; socket_.stream() == nullptr && !socket_.passthrough(); acquire()) {
    if (OwnerRecord::Call call = record_->begin_call(); call || !foreign()) {
      return call;
    }
  }
  return nullptr;
}

bool Ownership::begin_interception() {
  if (record_) {
    socket_.services->watch_for_requests(OwnerRecord::event_fd());
  }
  return !record_ || (state_ != State::kAcquiring && record_->intercept());
}

void Ownership::end_interception() {
  if (yielding()) {
    transition(State::kOwner);
  }
  if (record_ && record_->mine()) {
    record_->stop_intercepting();
  }
}

bool Ownership::stop_holding(bool closes) {
  const bool last =
      !record_ || (std::exchange(holding_, false) ? record_->drop_holder() : !yielding());
  if (last && closes && foreign() && record_->spilled()) {
    take_over();
  }
  return last;
}

void Ownership::hold_again() {
  if (record_ && !std::exchange(holding_, true)) {
    record_->add_holder();
  }
}

// The owner may be waiting for this process's service thread, so no wait here holds the socket's
// lock.
void Ownership::take_over() {
  if (socket_.passthrough()) {
    return;
  }
  std::optional<Guard> one_at_a_time;
  socket_.unlocked([&] { one_at_a_time.emplace(takeover_mutex_); });
  OwnerRecord& record = *record_;
  if (record.mine()) {
    return;
  }
  Found found = Found::kOnKernel;
  bool has_services = false;
  {
    transition(State::kAcquiring);
    const Finally acquired([&]() SOCKET_LOCKED { transition(State::kOwner); });
    found = socket_.unlocked([&] { return record.take_over(); });
    has_services = (found != Found::kOnKernel || socket_.offload.fsm().strict()) &&
                   socket_.offload.start_services();
  }
  const KernelAnchor::Counts counts = socket_.anchor.counts();
  socket_.traffic.sent = counts.sent;
  socket_.traffic.read = counts.read;
  socket_.options.forget();
  socket_.io.set_nonblocking(socket_.anchor.nonblocking());
  socket_.stats.on_acquired();
  socket_.offload.dispatch(&OffloadFsm::on_acquired, found != Found::kOnKernel);
  if (found != Found::kOnKernel) {
    resume_stream(found, has_services);
    socket_.sync();
  }
}

void Ownership::resume_stream(Found found, bool has_services) {
  if (!has_services || !socket_.driver.start()) {
    log(Level::kError, Part::kSocket, socket_.label(),
        ": reset, as this process cannot take it over");
    socket_.anchor.reset();
    end_interception();
    return socket_.offload.dispatch(&OffloadFsm::on_handed_over, IBWSD_REASON_NO_RESOURCES);
  }
  Stream& stream = *socket_.stream();
  if (found == Found::kRelayed) {
    // The socket now belongs to another holder's relay, and this one must not even touch it.
    socket_.driver.unwatch_anchor();
    socket_.anchor.release();
    socket_.offload.dispatch(&OffloadFsm::on_aborted);
    stream.abort(ECONNRESET, IBWSD_REASON_SHARED);
  } else if (found == Found::kLost) {
    log(Level::kWarning, Part::kSocket, socket_.label(),
        ": reset, as the process that had its stream was killed");
    stream.abort(ECONNRESET, IBWSD_REASON_SHARED);
  } else {
    Decoder decoder(record_->spill());
    socket_.anchor.options().fields(socket_.anchor.fd(), decoder);
    stream.fields(decoder);
    socket_.tcp_info.on_stream_resumed(stream);
    record_->clear_spill();
    stream.leave(IBWSD_REASON_SHARED, true);
    stream.on_anchor_ready();
  }
}

void Ownership::yield_if_wanted() {
  const SocketUpdate update(socket_);
  if (record_ && record_->wanted() && socket_.driver.watches_anchor()) {
    start_yielding();
  }
}

void Ownership::start_yielding() {
  if (!yielding()) {
    transition(State::kYielding);
    yield_by_ = Clock::now() + std::chrono::milliseconds(500);
    socket_.stream()->leave(IBWSD_REASON_SHARED, true);
  }
}

// Unless another holder has asked, there may be none: one that was killed is still counted. So the
// stream first gives the kernel all that it can, after which closing the anchor is safe.
void Ownership::finish_yielding() {
  Stream& stream = *socket_.stream();
  if (socket_.link.get() != nullptr) {
    return;
  }
  if (record_->abandoned() && !record_->wanted()) {
    // The others have let go meanwhile, so it falls to this process to end the stream properly.
    transition(State::kOwner);
    if (socket_.teardown.closed()) {
      stream.close(socket_.anchor.lingers_zero());
    }
  } else if (record_->wanted() ||
             (stream.sender().drained() && (stream.on_kernel() || !stream.may_return_to_kernel() ||
                                            Clock::now() >= yield_by_))) {
    spill();
  }
}

void Ownership::spill() {
  socket_.offload.dispatch(&OffloadFsm::on_yielded);
  if (Stream& stream = *socket_.stream(); stream.on_kernel() && !stream.shut()) {
    record_->release();
  } else {
    Encoder encoder(record_->spill());
    socket_.anchor.options().fields(socket_.anchor.fd(), encoder);
    socket_.anchor.forget_options();
    stream.fields(encoder);
    record_->release_spilled();
  }
  socket_.driver.stop();
  if (socket_.teardown.closed()) {
    socket_.anchor.release();
  }
}

void Ownership::on_relayed() {
  if (record_) {
    record_->release_to_relay();
  }
}

}  // namespace ibwsd
