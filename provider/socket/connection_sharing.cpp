// A connection that several processes hold after fork.
#include "provider/socket/connection.hpp"
#include "provider/support/codec.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {

void Connection::before_fork(std::vector<OwnerRecord>& shares) {
  if (needs_share() && !shares.empty()) {
    share_ = std::move(shares.back());
    shares.pop_back();
    if (stream_) {
      share_->intercept();
      stream_->on_shared();
      services_->watch_for_requests(OwnerRecord::event_fd());
    }
  } else if (needs_share() && !stream_) {
    bar(IBWSD_REASON_SHARED);
  } else if (needs_share()) {
    // The child could not reach the stream, and its parent's close would be a false end.
    stream_->abort_for_lack_of_memory();
    follow_stream();
  }
  if (share_) {
    share_->add_holder();
    say_if_waiting();
  }
}

// What refers to the parent's service thread, queue pairs or rings is dropped without a word.
void Connection::after_fork_in_child() {
  mutex_.reset();
  takeover_mutex_.reset();
  taking_over_ = false;
  if (share_) {
    share_->forget_waiting();
  }
  const bool unreachable = stream_ && !share_;
  std::ignore = stream_.release();
  std::ignore = anchor_watch_.release();
  std::ignore = interest_.release();
  anchor_.forget_options();
  liveness_due_ = kNever;
  services_ = nullptr;
  link_ = nullptr;
  on_shared_memory_ = false;
  intercepted_ = reader_waits_ = carried_ = parting_ = ticking_ = resting_ = steady_ = yielding_ =
      path_awaited_ = false;
  shown_at_.reset();
  awaited_ = 0;
  std::erase_if(watchers_, [](const auto& entry) { return !entry.first->survives_fork(); });
  counters_ = {};
  shm_bytes_sent_ = shm_bytes_received_ = 0;
  if (stage_ == Stage::kAsking || stage_ == Stage::kAwaiting) {
    stage_ = Stage::kYoung;
  }
  if (unreachable) {
    // There was no memory for a record. The bytes are in the parent, so any use here must fail.
    anchor_.release();
    stage_ = Stage::kOver;
  }
}

bool Connection::leave_holders() {
  return !share_ || (std::exchange(holding_, false) ? share_->drop_holder() : !yielding_);
}

void Connection::claim() {
  Lock lock(mutex_);
  make_mine(lock);
}

void Connection::review_watchers() {
  Lock lock(mutex_);
  route_wakes();
  if (say_if_waiting()) {
    make_mine(lock);
  }
}

bool Connection::has_listening_watcher() const {
  return std::ranges::any_of(watchers_, [](const auto& entry) { return entry.first->listens(); });
}

bool Connection::say_if_waiting() {
  const bool waiting = share_ && !parting_ && has_listening_watcher();
  if (share_) {
    share_->set_waiting(waiting);
  }
  return waiting;
}

bool Connection::held_elsewhere() {
  const Guard guard(mutex_);
  return is_anothers() && !settled();
}

bool Connection::changing_hands(ibwsd_reason obstacle) {
  const Guard guard(mutex_);
  const bool has_heirs = share_ && !share_->abandoned();
  return !barred() && (obstacle == IBWSD_REASON_SHARED ||
                       (has_heirs && (is_anothers() || parting_ || closed_ || yielding_)));
}

OwnerRecord::Call Connection::hold_plain_socket(Lock& lock) {
  for (; !stream_ && !settled(); make_mine(lock)) {
    if (OwnerRecord::Call call = share_->begin_call(); call || !is_anothers()) {
      return call;
    }
  }
  return nullptr;
}

void Connection::take_over(Lock& lock) {
  if (settled()) {
    return;
  }
  // The owner may be waiting for this process's service thread, which needs other locks than this.
  lock.unlock();
  const Guard one_at_a_time(takeover_mutex_);
  const bool still_theirs = !share_->mine();
  taking_over_ = still_theirs;
  const OwnerRecord::Found found =
      still_theirs ? share_->take_over() : OwnerRecord::Found::kOnKernel;
  const bool needs_services = found != OwnerRecord::Found::kOnKernel || settings().strict;
  auto services = needs_services ? offloader_.services(false) : Result<Services*>(services_);
  lock.lock();
  taking_over_ = false;
  if (!still_theirs) {
    return;
  }

  options_.reset();
  simple_reads_ = false;
  nonblocking_ = anchor_.nonblocking();
  const KernelAnchor::Counts counts = anchor_.counts();
  anchor_sent_ = counts.sent;
  anchor_read_ = counts.read;
  services_ = services ? *services : nullptr;
  offload_at_ = Clock::now() + settings().offload_after;
  if (stage_ != Stage::kUnconnected) {
    open_meeting(offload_at_);
    stage_ = stage_ == Stage::kAwaiting ? Stage::kYoung : stage_;
    reason_ = IBWSD_REASON_SHARED;
  }
  inherited_ = false;
  report();
  if (found == OwnerRecord::Found::kOnKernel && share_->bar() != IBWSD_REASON_NONE &&
      !settings().strict) {
    bar(share_->bar());
  } else if (found == OwnerRecord::Found::kOnKernel) {
    if (settings().strict && services && stage_ != Stage::kUnconnected) {
      hold_for_link();
    }
  } else if (!services || !intercept()) {
    log(Level::kError, Part::kSocket, label_locked(),
        ": reset, as this process cannot take it over");
    anchor_.reset();
    share_->stop_intercepting();
    settle(IBWSD_REASON_NO_RESOURCES);
  } else if (found == OwnerRecord::Found::kRelayed) {
    // The socket now belongs to another holder's relay, and this one must not even touch it.
    anchor_watch_.reset();
    anchor_.release();
    stage_ = Stage::kOver;
    stream_->abort(ECONNRESET, IBWSD_REASON_SHARED);
  } else if (found == OwnerRecord::Found::kLost) {
    log(Level::kWarning, Part::kSocket, label_locked(),
        ": reset, as the process that had its stream was killed");
    stream_->abort(ECONNRESET, IBWSD_REASON_SHARED);
    follow_stream();
  } else {
    Decoder decoder(share_->spill());
    anchor_.options().fields(anchor_.fd(), decoder);
    stream_->fields(decoder);
    share_->clear_spill();
    stream_->leave(IBWSD_REASON_SHARED, true);
    stream_->on_anchor_ready();
    follow_stream();
  }
}

void Connection::yield_if_wanted() {
  const Guard guard(mutex_);
  if (stream_ && share_ && share_->wanted() && anchor_watch_) {
    start_yielding();
    follow_stream();
  }
}

void Connection::start_yielding() {
  if (!std::exchange(yielding_, true)) {
    steady_ = false;
    yield_by_ = Clock::now() + std::chrono::milliseconds(500);
    stream_->leave(IBWSD_REASON_SHARED, true);
  }
}

// Unless another holder has asked, there may be none: one that was killed is still counted. So
// the stream is first brought as near to plain as it will go, and then closing the anchor is safe.
void Connection::finish_yielding() {
  if (link_ != nullptr) {
    return;
  }
  // The others have let go meanwhile, so it falls to this process to end the stream properly.
  if (share_->abandoned() && !share_->wanted()) {
    yielding_ = false;
    if (closed_) {
      stream_->close(anchor_.lingers_zero());
    }
    return;
  }
  const bool tidy =
      stream_->sender().drained() &&
      (stream_->on_kernel() || !stream_->may_return_to_kernel() || Clock::now() >= yield_by_);
  if (tidy || share_->wanted()) {
    spill();
  }
}

void Connection::spill() {
  if (stage_ == Stage::kAsking) {
    stage_ = Stage::kYoung;
    offloader_.review(shared_from_this());
  }
  if (stream_->on_kernel() && !stream_->shut()) {
    share_->release();
  } else {
    Encoder encoder(share_->spill());
    anchor_.options().fields(anchor_.fd(), encoder);
    anchor_.forget_options();
    stream_->fields(encoder);
    share_->release_spilled();
  }
  stop_intercepting();
  if (closed_) {
    anchor_.release();
  }
}

}  // namespace ibwsd
