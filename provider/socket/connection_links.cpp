// What the service thread does to a connection as its links come and go.
#include "provider/runtime/io_uring_watch.hpp"
#include "provider/socket/connection.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {

ibwsd_reason Connection::find_obstacle() {
  if (closed_ || (stream_ && stream_->shut())) {
    return IBWSD_REASON_CLOSING;
  }
  if (share_ && share_->bar() != IBWSD_REASON_NONE) {
    return share_->bar();
  }
  if (stage_ == Stage::kOver) {
    return reason_;
  }
  if (is_anothers() || others_wait() || parting_) {
    return IBWSD_REASON_SHARED;
  }
  const IoUringWatch* rings = IoUringWatch::installed;
  if (rings != nullptr && rings->is_polled()) {
    // The first of these has the peer ask again.
    return Clock::now() < IoUringWatch::polled_until.load() ? IBWSD_REASON_SHARED
                                                            : IBWSD_REASON_UNSEEN_IO;
  }
  if (stream_) {
    return stream_->was_attached() ? IBWSD_REASON_SETTING_UP : IBWSD_REASON_NONE;
  }
  // Calls that the library did not see, through io_uring for one, would not see the link either.
  const KernelAnchor::Counts counts = anchor_.counts();
  if (!counts.established) {
    return IBWSD_REASON_CLOSING;
  }
  if (counts.sent == anchor_sent_ && counts.read == anchor_read_ && !has_unhooked_wait()) {
    return IBWSD_REASON_NONE;
  }
  return is_anothers() ? IBWSD_REASON_SHARED : IBWSD_REASON_UNSEEN_IO;
}

// A socket that is read without blocking, and never polled, is waited for in some other way if at
// all.
bool Connection::has_unhooked_wait() {
  constexpr int kRarityIfLikely = 20;
  constexpr int kRarity = 2000;
  if (services_ == nullptr) {
    return false;
  }
  UnhookedWaits& waits = services_->unhooked_waits();
  const bool likely = !was_watched_ && nonblocking();
  waits.refresh(likely ? kRarityIfLikely : kRarity);
  return waits.by_unknown_ring() ||
         (!was_watched_ && waits.on(anchor_.fd()) != UnhookedWaits::Kind::kNone);
}

bool Connection::answer_unhooked_waits(const UnhookedWaits& waits) {
  const Guard guard(mutex_);
  if (link_ == nullptr || closed_ || stream_->receiver().unread_in_ring() == 0 ||
      has_listening_watcher()) {
    return false;
  }
  const UnhookedWaits::Kind kind = waits.on(anchor_.fd());
  if (kind == UnhookedWaits::Kind::kNone && !waits.by_unknown_ring()) {
    return true;
  }
  bar(IBWSD_REASON_UNSEEN_IO);
  if (kind == UnhookedWaits::Kind::kForBytes) {
    // The call would take the header of a replay for the program's bytes.
    log(Level::kError, Part::kSocket, label_locked(), ": reset, as an inline system call reads it");
    stream_->abort(ECONNRESET, IBWSD_REASON_UNSEEN_IO);
  } else {
    stream_->leave(IBWSD_REASON_UNSEEN_IO, true);
  }
  follow_stream();
  return false;
}

ibwsd_reason Connection::obstacle() {
  const Guard guard(mutex_);
  const ibwsd_reason found = find_obstacle();
  if (is_anothers()) {
    // The server finds the oldest notice, and this one would hide the new owner's.
    withdraw();
  }
  const bool nobody_gives_up = role_ == Role::kServer || stage_ == Stage::kAwaiting;
  if (found == IBWSD_REASON_UNSEEN_IO && nobody_gives_up && stage_ != Stage::kOver) {
    on_link_wanted_in_vain(found, "");
  }
  return found;
}

void Connection::on_path_found() {
  const Guard guard(mutex_);
  if (std::exchange(path_awaited_, false)) {
    notify(kAnyEvent);
  }
}

ibwsd_reason Connection::attach(PeerLink& link, const Secrets& secrets, std::string route) {
  SpinLimiter::refresh();
  const Guard guard(mutex_);
  if (const ibwsd_reason found = find_obstacle(); found != IBWSD_REASON_NONE) {
    return found;
  }
  // A client that has stopped waiting for its neighbour may have asked for a queue pair.
  if (link.kind() == IBWSD_LINK_SHM && !seeks_neighbour()) {
    return IBWSD_REASON_SETTING_UP;
  }
  // Those who wait already may have to do so in another way for this kind of link.
  if (stream_) {
    notify(kAnyEvent);
  } else if (!intercept()) {
    return is_anothers() ? IBWSD_REASON_SHARED : IBWSD_REASON_NO_RESOURCES;
  }
  link_ = &link;
  on_shared_memory_ = link.kind() == IBWSD_LINK_SHM;
  route_wakes();
  stage_ = Stage::kAsking;
  withdraw();
  claims_ = 0;
  ++links_;
  route_ = std::move(route);
  reason_ = IBWSD_REASON_SETTING_UP;
  link.deliver_to(stream_.get());
  stream_->attach(link, role_, secrets);
  stats_.start_counting(link.kind());
  report();
  return IBWSD_REASON_NONE;
}

void Connection::start_proof() {
  const Guard guard(mutex_);
  if (link_ != nullptr) {
    stream_->start_proof();
    follow_stream();
  }
}

void Connection::leave(ibwsd_reason reason) {
  const Guard guard(mutex_);
  if (link_ != nullptr) {
    stream_->leave(reason, false);
    follow_stream();
  }
}

bool Connection::offloaded() {
  const Guard guard(mutex_);
  return link_ != nullptr && carried_;
}

bool Connection::moving() {
  const Guard guard(mutex_);
  return link_ != nullptr && stream_->moving();
}

bool Connection::lose_link() {
  const Guard guard(mutex_);
  if (!stream_->can_move()) {
    return false;
  }
  stream_->on_link_lost();
  on_link_gone();
  follow_stream_closely();
  return true;
}

bool Connection::move_to(PeerLink& link, std::string route, uint32_t migrations) {
  const Guard guard(mutex_);
  if (!stream_->can_move()) {
    return false;
  }
  let_go_of_link(migrations);
  link_ = &link;
  route_ = std::move(route);
  stream_->move_to(link);
  link.deliver_to(stream_.get());
  steady_ = false;
  follow_stream();
  return true;
}

void Connection::send_fallback_probe() {
  const Guard guard(mutex_);
  if (link_ != nullptr && stream_->moving() && anchor_watch_) {
    stream_->send_fallback_probe();
    follow_stream();
  }
}

void Connection::on_violation(const PeerLink& link, const char* what) {
  const Guard guard(mutex_);
  if (link_ == &link) {
    stream_->violated(what);
    follow_stream_closely();
  }
}

void Connection::postpone(ibwsd_reason reason, const std::string& detail) {
  const Guard guard(mutex_);
  if (std::exchange(reason_, reason) != reason) {
    report();
    log_fallback(detail);
  }
}

bool Connection::wait_for_use_if_shared() {
  const Guard guard(mutex_);
  if (!share_ || stage_ != Stage::kAsking) {
    return false;
  }
  stage_ = Stage::kYoung;
  return true;
}

void Connection::give_up(ibwsd_reason reason, const std::string& detail) {
  const Guard guard(mutex_);
  if (stage_ != Stage::kAsking || closed_ || role_ == Role::kServer ||
      (stream_ && stream_->was_attached())) {
    return;
  }
  if (reason == IBWSD_REASON_SHARED && (is_anothers() || parting_ || !barred())) {
    stage_ = Stage::kYoung;
  } else if ((reason == IBWSD_REASON_NO_ROUTE || reason == IBWSD_REASON_PLAIN_PEER) &&
             !settings().strict) {
    // The peer may be in another network namespace of this host.
    rule_out_queue_pair(reason, detail);
    if (stage_ == Stage::kAwaiting && !offloader_.finds_listener({*ends_})) {
      end_meeting(reason);
    }
  } else {
    on_link_wanted_in_vain(reason, detail);
  }
}

void Connection::let_go_of_link(uint32_t migrations) {
  link_->add_counters(counters_);
  link_messages_ += link_->messages();
  counters_.migrations += migrations;
  on_shared_memory_ = false;
  std::exchange(link_, nullptr)->deliver_to(nullptr);
}

bool Connection::detach(ibwsd_reason reason, const std::string& detail, bool fault,
                        uint32_t migrations) {
  const Guard guard(mutex_);
  const bool shm = link_->kind() == IBWSD_LINK_SHM;
  let_go_of_link(migrations);
  stats_.stop_counting();
  if (!stream_->moving() && carried_) {
    on_link_gone();
  }
  fault = fault || stream_->moving();
  (shm ? shm_bytes_sent_ : counters_.rdma_bytes_sent) += stream_->sender().written();
  (shm ? shm_bytes_received_ : counters_.rdma_bytes_received) += stream_->receiver().received();
  if (shm && carried_) {
    open_meeting(Clock::now());
  }
  counters_.moves += std::exchange(carried_, false) ? 1 : 0;
  route_.clear();
  const ibwsd_reason own = stream_->reason();
  const bool troubled = fault || own == IBWSD_REASON_NONE || own == IBWSD_REASON_NO_RESOURCES ||
                        stream_->peer_lacked_memory();
  // A server's link may be an impostor's, whose failure must not fail the connection.
  const bool relied_on =
      role_ == Role::kClient || stream_->sender().on_link() || stream_->receiver().on_link();
  stream_->on_link_closed(fault);
  reason_ = own != IBWSD_REASON_NONE ? own : reason;
  if (stream_->reason() == IBWSD_REASON_CLOSING) {
    reason_ = IBWSD_REASON_CLOSING;
  }
  anchor_.resume_options();
  if (settings().strict && fault && relied_on && !closed_ && reason_ != IBWSD_REASON_CLOSING) {
    on_link_wanted_in_vain(reason_, detail);
  } else {
    log_fallback(detail);
    follow_stream();
  }
  return troubled;
}

}  // namespace ibwsd
