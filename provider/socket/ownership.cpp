#include "provider/socket/socket.hpp"

namespace ibwsd {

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

bool Ownership::is_shared() {
  const SocketLock lock(socket_);
  return has_other_holders();
}

bool Ownership::needs_record() const {
  return !record_ && !socket_.passthrough();
}

void Ownership::inherit(OwnerRecord record) {
  const SocketLock lock(socket_);
  record_ = std::move(record);
  socket_.io.keep_nonblocking_in(&record_->common().nonblocking);
}

OwnerRecord* Ownership::add_holder(std::vector<OwnerRecord>& records) {
  if (needs_record() && !records.empty()) {
    record_ = std::move(records.back());
    records.pop_back();
    record_->common().strangers_mark = own_common_.strangers_mark.load();
    record_->common().surplus = own_common_.surplus;
    record_->common().sent_counted = own_common_.sent_counted.load();
    record_->common().received_counted = own_common_.received_counted.load();
    record_->common().trigger = own_common_.trigger;
    record_->common().syn = own_common_.syn;
    record_->common().nonblocking = socket_.io.nonblocking();
    socket_.io.keep_nonblocking_in(&record_->common().nonblocking);
    if (socket_.stream() != nullptr) {
      begin_interception();
    }
  }
  if (!record_) {
    return nullptr;
  }
  record_->add_holder();
  socket_.watchers.announce();
  if (socket_.stream() != nullptr) {
    on_stream_started();
  }
  return &*record_;
}

void Ownership::before_fork(std::vector<OwnerRecord>& records) {
  if (add_holder(records) != nullptr || socket_.passthrough()) {
    return;
  }
  if (Stream* stream = socket_.stream()) {
    // The child could not reach the stream, and its parent's close would be a false end.
    stream->abort_for_lack_of_memory();
    socket_.sync();
  } else {
    socket_.offload.dispatch(&OffloadFsm::on_barred, IBWSD_REASON_SHARED);
  }
}

bool Ownership::others_wait() const {
  const Deadline until = others_wait_until();
  return until != Deadline() && Clock::now() < until;
}

Deadline Ownership::others_wait_until() const {
  if (socket_.strangers.any()) {
    return kNever;
  }
  const bool peer_needs_link = socket_.stream() != nullptr && socket_.stream()->peer_needs_link();
  return record_ && !peer_needs_link ? record_->others_wait_until() : Deadline();
}

bool Ownership::hides_link_from_waiters() const {
  return record_ && socket_.link.get() != nullptr && socket_.stream()->needs_link() &&
         record_->others_wait_until() == kNever;
}

void Ownership::after_fork_in_child() {
  takeover_mutex_.reset();
  state_ = State::kOwner;
  if (record_) {
    record_->forget_wait();
  }
}

void Ownership::set_bar(ibwsd_reason reason) {
  if (record_ && bar() == IBWSD_REASON_NONE && !is_stranger_) {
    record_->set_bar(reason);
  }
}

void Ownership::set_wait(OwnerRecord::Wait wait) {
  if (record_) {
    record_->set_wait(wait);
  }
}

OwnerRecord::Call Ownership::begin_kernel_call(OwnerRecord::CallKind kind) {
  for (; record_ && socket_.stream() == nullptr && !socket_.passthrough(); acquire()) {
    // A fence has its cost, and only a holder makes another.
    OwnerRecord::Call call =
        record_->begin_call(has_other_holders() ? kind : OwnerRecord::CallKind::kPinned);
    if (call || !foreign()) {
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

void Ownership::on_stream_started() {
  if (record_) {
    socket_.checkpointer.start(*record_);
  }
}

// The service thread must not wait for a thread of the program that is taking the socket.
void Ownership::reclaim_if_unattended() {
  if (foreign() && record_->unattended() && takeover_mutex_.try_lock()) {
    const Lock one_at_a_time(takeover_mutex_, std::adopt_lock);
    go_on_from([fd = socket_.anchor.fd()](OwnerRecord& record) {
      return record.reclaim(fd, Clock::now() + kLongestTry);
    });
    socket_.offload.set_up_if_due();
  }
}

// The anchor and its options are the other process's now, so nothing here may touch them.
void Ownership::on_superseded() {
  socket_.anchor.forget_options();
  socket_.held.forget();
  socket_.owner_watch.on_stream_lost();
  socket_.stream()->on_superseded();
  socket_.link.abandon();
  socket_.driver.stop();
  socket_.offload.dispatch(&OffloadFsm::on_yielded);
  socket_.watchers.notify(kAnyEvent);
  socket_.teardown.on_stream_passed_on();
}

void Ownership::end_interception() {
  if (yielding()) {
    transition(State::kOwner);
  }
  if (record_ && record_->mine()) {
    record_->stop_intercepting();
  }
}

bool Ownership::stop_holding() {
  if (!record_) {
    return true;
  }
  // A close may be followed by the exit, or the other way round. The anchor may be gone by then, so
  // the second must take nothing over.
  if (!holding_) {
    return record_->abandoned() && !yielding();
  }
  // The service thread may be taking the socket back, and needs its descriptor for that.
  while (state_ == State::kAcquiring) {
    socket_.unlocked([&] { const Guard wait(takeover_mutex_); });
  }
  // Only a holder that has the stream can end it properly, and the dead one is still counted.
  if (foreign() && record_->orphaned()) {
    take_record();
  }
  // That drops the lock, so another thread may have let go meanwhile.
  const bool last = std::exchange(holding_, false) ? record_->drop_holder() : record_->abandoned();
  socket_.checkpointer.let_go_if_superseded();
  if (last && foreign() && record_->spilled()) {
    take_record();
  }
  return last;
}

// The child of fork keeps its parent's Socket for ever, and must not keep the arena too.
void Ownership::drop_record() {
  if (socket_.services == nullptr && state_ == State::kOwner) {
    socket_.io.keep_nonblocking_in(nullptr);
    record_.reset();
  }
}

void Ownership::hold_again() {
  if (record_ && !std::exchange(holding_, true)) {
    record_->add_holder();
  }
}

bool Ownership::take_over(Deadline deadline) {
  const bool taken = take_record(deadline);
  if (taken && socket_.stream() != nullptr && socket_.stream()->needs_link()) {
    // That drops the lock, and another holder may have the socket again by then.
    socket_.offload.set_up_without_use();
    return !foreign() || take_record(deadline);
  }
  return taken;
}

// The owner may be waiting for this process's service thread, so no wait here holds the socket's
// lock.
bool Ownership::take_record(Deadline deadline) {
  if (socket_.passthrough()) {
    return true;
  }
  std::optional<Guard> one_at_a_time;
  socket_.unlocked([&] { one_at_a_time.emplace(takeover_mutex_); });
  return go_on_from([fd = socket_.anchor.fd(), deadline](OwnerRecord& record) {
    return record.take_over(fd, deadline);
  });
}

bool Ownership::go_on_from(const std::function<OwnerRecord::Found(OwnerRecord&)>& take) {
  using Found = OwnerRecord::Found;
  OwnerRecord& record = *record_;
  if (record.mine()) {
    return true;
  }
  Found found = Found::kOnKernel;
  bool has_services = false;
  {
    transition(State::kAcquiring);
    const Finally acquired([&]() SOCKET_LOCKED { transition(State::kOwner); });
    found = socket_.unlocked([&] { return take(record); });
    if (found == Found::kBusy) {
      return false;
    }
    has_services = (found != Found::kOnKernel || !socket_.offload.fsm().may_use_kernel()) &&
                   socket_.offload.start_services();
  }
  socket_.reread_anchor();
  socket_.stats.on_acquired();
  socket_.offload.dispatch(&OffloadFsm::on_acquired, found != Found::kOnKernel);
  if (found != Found::kOnKernel) {
    socket_.spill.resume(found, has_services);
    socket_.offload.dispatch(&OffloadFsm::on_stream_resumed);
    socket_.sync();
  }
  return true;
}

void Ownership::yield_if_wanted() {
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
      stream.close(socket_.anchor.lingers_zero() || socket_.held.size() > 0);
    }
  } else if (record_->wanted() ||
             (stream.sender().drained() && (stream.on_kernel() || !stream.may_return_to_kernel() ||
                                            Clock::now() >= yield_by_))) {
    socket_.spill.leave_for_next_owner();
  }
}

void Ownership::on_relayed() {
  if (record_) {
    record_->release_to_relay();
  }
}

}  // namespace ibwsd
