// A connection's way from the kernel to a link and back.
#include "provider/socket/connection.hpp"

#include <sys/epoll.h>

#include "provider/runtime/io_uring_watch.hpp"
#include "provider/support/log.hpp"
#include "provider/support/rules.hpp"

namespace ibwsd {
namespace {

int error_instead_of_fallback(ibwsd_reason reason) {
  switch (reason) {
    case IBWSD_REASON_NO_DEVICE:
    case IBWSD_REASON_NO_ROUTE:
    case IBWSD_REASON_SA_FAILED:
      return EHOSTUNREACH;
    case IBWSD_REASON_SETUP_TIMED_OUT:
    case IBWSD_REASON_NO_REQUEST:
    case IBWSD_REASON_LINK_FAILED:
      return ETIMEDOUT;
    default:
      return ECONNRESET;
  }
}

int64_t worth_needed_for_link(Deadline now) {
  const bool all_get_one =
      settings().offload_short || settings().strict || settings().offload_after.count() == 0;
  return all_get_one ? 0 : short_flows.threshold(now);
}

ibwsd_reason reason_for(const Error& failure_to_start) {
  if (failure_to_start.code == ECANCELED) {
    return IBWSD_REASON_RULES;
  }
  if (failure_to_start.code == ENOKEY) {
    return IBWSD_REASON_WRONG_KEY;
  }
  return failure_to_start.code == ENODEV ? IBWSD_REASON_NO_DEVICE : IBWSD_REASON_NO_RESOURCES;
}

}  // namespace

int Connection::on_connect(const Endpoint& peer, bool in_progress) {
  using Origin = stats::Entry::Origin;
  Lock lock(mutex_);
  if (stage_ == Stage::kUnconnected || !stats_.is_open()) {
    stats_.open(peer, in_progress ? Origin::kConnecting : Origin::kConnected);
    report();
  }
  if (stage_ != Stage::kUnconnected) {
    return 0;
  }
  stage_ = Stage::kYoung;
  if (rules().leave_out(peer, peer.port)) {
    bar(IBWSD_REASON_RULES);
    return 0;
  }
  connected_at_ = Clock::now();
  offload_at_ = connected_at_ + (settings().strict ? Duration{} : settings().offload_after);
  worth_to_earn_link_ = worth_needed_for_link(connected_at_);
  if (earning()) {
    offload_at_ = kNever;
    meeting_.close();
  } else {
    open_meeting(offload_at_);
  }
  if (!settings().strict) {
    if (settings().offload_after.count() == 0) {
      prepare_for_use(lock);
    }
    return 0;
  }

  path_awaited_ = true;
  claim_and_ask(lock);
  if (in_progress && stream_) {
    return 0;
  }
  await(lock, kNever, [&] { return !path_awaited_; });
  if (stream_ && !stream_->has_error()) {
    return 0;
  }
  if (stream_ && link_ != nullptr) {
    return stream_->take_error();
  }
  // The program may try again on the same socket.
  const int error = stream_ ? stream_->take_error() : EHOSTUNREACH;
  if (stream_) {
    stop_intercepting();
  }
  anchor_.option(SOL_SOCKET, SO_ERROR);
  stage_ = Stage::kUnconnected;
  settled_ = false;
  ends_.reset();
  no_queue_pair_.reset();
  return error;
}

void Connection::on_listen() {
  const Guard guard(mutex_);
  settle(IBWSD_REASON_NO_REQUEST);
}

void Connection::on_accept(const Endpoint& peer, const std::shared_ptr<Listener>& listener) {
  Lock lock(mutex_);
  role_ = Role::kServer;
  anchor_.set_accepted(true);
  stage_ = Stage::kYoung;
  reason_ = IBWSD_REASON_NO_REQUEST;
  ends_ = {Endpoint::local_of(anchor_.fd()).value_or(Endpoint{}), peer};
  listener_ = listener;
  stats_.open(peer, stats::Entry::Origin::kAccepted);
  report();
  if (rules().leave_out(peer, ends_->local.port)) {
    bar(IBWSD_REASON_RULES);
    return;
  }
  lock.unlock();
  const Duration delay = settings().strict ? Duration{} : settings().offload_after;
  const Deadline now = Clock::now();
  // A client may make only one connection, and learn nothing from it. Its server can, but holds
  // back only for a while, since the client may know better.
  const int64_t threshold = worth_needed_for_link(now);
  const bool claims_later = !offloader_.hold_cm_listener(*listener) && delay > Duration{} &&
                            (threshold > 0 || offloader_.services(true));
  lock.lock();
  connected_at_ = now;
  worth_to_earn_link_ = threshold;
  offload_at_ = now + delay + std::chrono::seconds(earning() ? 1 : 0);
  open_meeting(offload_at_);
  // A claim wakes another process, which a short connection should not cost.
  if (!claims_later) {
    ask_for_link(lock);
    seek_neighbour_if_due(lock, now);
  }
}

void Connection::await_request(bool holds_cm_listener) {
  // A claim lasts for two request time-outs, and the request may come at any time.
  constexpr int kMostDoublings = 4;
  offloader_.expect(*ends_, weak_from_this());
  if (holds_cm_listener) {
    stage_ = Stage::kAwaiting;
    return;
  }
  offloader_.claim(*listener_, *ends_);
  offload_at_ = Clock::now() + kFirstRedirectPeriod * (1 << claims_);
  claims_ = std::min(claims_ + 1, kMostDoublings);
}

void Connection::on_link_earned() {
  worth_to_earn_link_ = 0;
  const Deadline due = connected_at_ + settings().offload_after;
  if (role_ == Role::kClient && stage_ == Stage::kYoung) {
    offload_at_ = due;
    open_meeting(due);
  } else if (role_ == Role::kServer && meeting_.looks() == 0 && claims_ == 0) {
    offload_at_ = due;
    if (meeting_.is_open()) {
      meeting_.open(due);
    }
  }
}

void Connection::claim_and_ask(Lock& lock) {
  make_mine(lock);
  if (earning() && worth_on_kernel() >= worth_to_earn_link_) {
    on_link_earned();
  }
  // A short connection spends its whole life here, so it is spared the clock.
  if (offload_at_ == kNever) {
    return;
  }
  const Deadline now = Clock::now();
  if (stage_ == Stage::kYoung && now >= offload_at_) {
    ask_for_link(lock);
  }
  seek_neighbour_if_due(lock, now);
}

void Connection::ask_for_link(Lock& lock) {
  const std::shared_ptr<Listener> listener = listener_;
  lock.unlock();
  const auto services = offloader_.services(true);
  const bool holds_cm_listener = services && listener && offloader_.hold_cm_listener(*listener);
  lock.lock();
  if (stage_ != Stage::kYoung) {
    return;
  }
  if (!services && services.error().code == EAGAIN && !settings().strict) {
    reason_ = IBWSD_REASON_NO_DEVICE;
    report();
    offload_at_ = Clock::now() + settings().hold_down;
    return;
  }
  services_ = services ? *services : services_;
  if (!services) {
    rule_out_queue_pair(reason_for(services.error()), services.error().message);
    return;
  }
  if (settings().strict && !stream_) {
    hold_for_link();
  }
  if (stage_ != Stage::kYoung) {
    return;
  }
  if (link_must_wait()) {
    offload_at_ = Clock::now() + std::chrono::milliseconds(10);
    return;
  }
  if (role_ == Role::kServer) {
    await_request(holds_cm_listener);
  } else if (meeting_.is_open() && ends_->are_local()) {
    stage_ = Stage::kAwaiting;
  } else {
    ask_for_queue_pair();
  }
}

// The kernel is still connecting, a stream that another process spilled is not yet plain, another
// process waits on the kernel's socket, or a new io_uring could use it unseen.
bool Connection::link_must_wait() {
  return !find_ends() || (stream_ && stream_->was_attached()) || others_wait() ||
         (IoUringWatch::installed != nullptr && Clock::now() < IoUringWatch::polled_until.load());
}

void Connection::ask_for_queue_pair() {
  stage_ = Stage::kAsking;
  // A connection that has fallen back may have to wait, and its reason stands until then.
  reason_ = links_ == 0 ? IBWSD_REASON_SETTING_UP : reason_;
  report();
  offloader_.connect(shared_from_this());
}

// With IBWSD_NO_IPOIB the stream is there from the start, to keep the program's bytes back.
void Connection::hold_for_link() {
  if (!intercept()) {
    on_link_wanted_in_vain(IBWSD_REASON_NO_RESOURCES, "no descriptor is left");
    return;
  }
  if (role_ == Role::kServer) {
    services_->loop().post_after(settings().cm_retry * kRequestTimeout,
                                 [weak = weak_from_this(), links = links_] {
                                   const auto self = weak.lock();
                                   if (!self) {
                                     return;
                                   }
                                   const Guard guard(self->mutex_);
                                   if (self->links_ == links && self->stream_ && !self->closed_) {
                                     self->on_link_wanted_in_vain(IBWSD_REASON_NO_REQUEST, "");
                                   }
                                 });
  }
}

void Connection::on_link_wanted_in_vain(ibwsd_reason reason, const std::string& detail) {
  reason_ = reason;
  report();
  path_awaited_ = false;
  withdraw();
  if (!settings().strict) {
    log_fallback(detail);
    if (stream_) {
      stage_ = Stage::kOver;
    } else {
      settle(reason);
    }
    return;
  }
  log(Level::kError, Part::kSocket, label_locked(),
      ": failed, as IBWSD_NO_IPOIB is set: ", ibwsd_reason_text(reason),
      detail.empty() ? "" : concat(" (", detail, ")"));
  stage_ = Stage::kOver;
  if (stream_) {
    stream_->abort(error_instead_of_fallback(reason), reason);
    follow_stream();
  } else {
    anchor_.reset();
    settle(reason);
  }
}

void Connection::log_fallback(const std::string& detail) {
  const Level level = reason_ == IBWSD_REASON_LINK_FAILED ? Level::kWarning : Level::kInfo;
  if (logs(level, Part::kSocket) && !closed_ && reason_ != IBWSD_REASON_CLOSING) {
    log(level, Part::kSocket, label_locked(), ": on the kernel: ", ibwsd_reason_text(reason_),
        detail.empty() ? "" : concat(" (", detail, ")"));
  }
}

bool Connection::find_ends() {
  if (!ends_) {
    const auto peer = Endpoint::peer_of(anchor_.fd());
    const auto local = peer ? Endpoint::local_of(anchor_.fd()) : std::nullopt;
    if (local) {
      ends_ = {*local, *peer};
    }
  }
  return ends_.has_value();
}

std::optional<Ends> Connection::ends() {
  const Guard guard(mutex_);
  find_ends();
  return ends_;
}

std::string Connection::label_locked() {
  return find_ends() ? concat(ends_->local.text(), " > ", ends_->peer.text())
                     : concat("descriptor ", anchor_.fd());
}

std::string Connection::label() {
  const Guard guard(mutex_);
  return label_locked();
}

bool Connection::intercept() {
  if (share_ && !share_->intercept()) {
    return false;
  }
  if (!watch_anchor()) {
    if (share_) {
      share_->stop_intercepting();
    }
    return false;
  }
  if (share_) {
    services_->watch_for_requests(OwnerRecord::event_fd());
  }
  stream_ = std::make_unique<Stream>(anchor_, anchor_sent_, anchor_read_, settings().strict);
  if (share_) {
    stream_->on_shared();
  }
  intercepted_ = true;
  services_->enlist(shared_from_this());
  for (const auto& entry : watchers_) {
    entry.first->on_interception(true);
  }
  return true;
}

bool Connection::watch_anchor() {
  anchor_watch_.reset();
  auto watch = EventLoop::Watch::start(services_->loop(), anchor_.fd(),
                                       EPOLLIN | EPOLLPRI | EPOLLOUT | EPOLLRDHUP | EPOLLET,
                                       [weak = weak_from_this()] {
                                         if (const auto self = weak.lock()) {
                                           self->on_anchor_ready();
                                         }
                                       });
  if (watch) {
    anchor_watch_ = std::move(*watch);
  }
  return anchor_watch_ != nullptr;
}

void Connection::on_anchor_ready() {
  Lock lock(mutex_);
  if (!anchor_watch_) {
    return;
  }
  stream_->on_anchor_ready();
  follow_stream();
  // With IBWSD_NO_IPOIB, this is the end of a non-blocking connect.
  if (stage_ == Stage::kYoung && path_awaited_) {
    ask_for_link(lock);
    seek_neighbour_if_due(lock, Clock::now());
  }
}

// Drops the stream. What the anchor then is, the caller decides.
void Connection::stop_intercepting() {
  anchor_sent_ = stream_->sender().anchor_length();
  anchor_read_ = stream_->receiver().anchor_position();
  stream_.reset();
  anchor_.reset_on_close(false);
  anchor_.forget_options();
  liveness_ = {};
  anchor_watch_.reset();
  interest_.reset();
  intercepted_ = false;
  steady_ = reader_waits_ = false;
  yielding_ = false;
  unread_hint_ = 0;
  if (share_ && share_->mine()) {
    share_->stop_intercepting();
  }
  services_->delist(shared_from_this());
  for (const auto& entry : watchers_) {
    entry.first->on_interception(false);
  }
}

[[gnu::noinline]] void Connection::follow_stream_closely() {
  if (const char* violation = stream_->take_violation()) {
    log(Level::kError, Part::kLink, label_locked(), ": the RDMA peer sent ", violation);
  }
  if (stream_->take_lack_of_memory()) {
    log(Level::kError, Part::kSocket, label_locked(), ": reset, as this process is out of memory");
  }
  const bool on_link = stream_->offloaded() && !stream_->moving();
  if (!route_.empty() && on_link) {
    log(Level::kInfo, Part::kSocket, label_locked(),
        std::exchange(carried_, true) ? ": moved: " : ": offloaded: ", route_);
    route_.clear();
    ++counters_.moves;
    anchor_.suspend_options();
    offloader_.review(shared_from_this());
  }
  report();
  if (!stream_->waits_for_link()) {
    interest_.reset();
  }
  if (awaited_ > 0) {
    notify(kAnyStep);
  }
  steady_ = on_link && !closed_ && !yielding_ && !parting_ && !interest_ && awaited_ == 0;

  if (yielding_) {
    finish_yielding();
  }
  const bool keeps_stream = stream_ && !yielding_;
  if (keeps_stream && closed_ && anchor_watch_ && stream_->may_release()) {
    release_anchor();
  } else if (keeps_stream && !closed_ && stream_->on_kernel() &&
             (stream_->was_attached() || stream_->shut())) {
    on_stream_plain();
  }
  if (stream_ && closed_ && !anchor_watch_ && link_ == nullptr) {
    stop_intercepting();
  }

  const bool link_wait_unattended = stream_ && stream_->waits_for_link() && !interest_;
  if (stream_ && !ticking_ && (stream_->needs_tick() || link_wait_unattended || yielding_)) {
    ticking_ = true;
    services_->tick_soon(shared_from_this());
  }
  if (stream_ && !resting_ && stream_->needs_rest()) {
    resting_ = true;
    services_->rest_later(weak_from_this());
  }
}

void Connection::on_stream_plain() {
  const ibwsd_reason barred = share_ && bar_ == IBWSD_REASON_NONE ? share_->bar() : bar_;
  const bool shut = stream_->shut();
  const bool may_offload_again = barred == IBWSD_REASON_NONE && !shut && stage_ != Stage::kOver &&
                                 (role_ == Role::kServer || reason_ != IBWSD_REASON_PROOF_FAILED);
  if (settings().strict && !may_offload_again && !stream_->sender().finished()) {
    on_link_wanted_in_vain(barred != IBWSD_REASON_NONE ? barred : reason_, "");
    return;
  }
  stream_->hand_to_kernel();
  stop_intercepting();
  if (!may_offload_again) {
    settle(barred != IBWSD_REASON_NONE ? barred : reason_);
    return;
  }
  stage_ = Stage::kYoung;
  offload_at_ = Clock::now() + settings().offload_after;
  meeting_.put_off(offload_at_);
  if (settings().strict) {
    hold_for_link();
    look_again_unprompted();
  }
}

void Connection::settle(ibwsd_reason reason) {
  reason_ = reason;
  stage_ = Stage::kOver;
  listener_.reset();
  withdraw();
  // Another holder must not engage a socket that this process uses unseen.
  if (share_ && share_->bar() == IBWSD_REASON_NONE) {
    share_->set_bar(reason);
  }
  settled_ = true;
  report();
  if (links_ > 0) {
    offloader_.review(shared_from_this());
  }
}

// Rules out offload from now on.
void Connection::bar(ibwsd_reason reason) {
  bar_ = reason;
  if (stage_ == Stage::kAsking) {
    offloader_.review(shared_from_this());
  }
  if (!stream_ && !settled()) {
    reason_ = reason;
    if (stage_ != Stage::kUnconnected) {
      log_fallback("");
    }
    settle(reason);
  }
}

void Connection::tick() {
  const Guard guard(mutex_);
  ticking_ = false;
  if (!stream_) {
    return;
  }
  stream_->tick();
  if (stream_->waits_for_link() && !interest_) {
    interest_ = std::make_unique<Progress::Interest>();
  }
  follow_stream();
}

void Connection::rest() {
  const Guard guard(mutex_);
  resting_ = false;
  if (stream_) {
    keep_anchor_known(stream_->rest());
    watch_window();
    if (stream_->input_ignored() && !has_listening_watcher()) {
      services_->look_for_unhooked_waits(weak_from_this());
    }
    follow_stream();
  }
}

void Connection::use_descriptor(int fd) {
  const Guard guard(mutex_);
  const bool watched = std::exchange(anchor_watch_, nullptr) != nullptr;
  anchor_.use_descriptor(fd);
  report();
  if (watched) {
    watch_anchor();
  }
}

void Connection::outlive_descriptor() {
  const Guard guard(mutex_);
  const bool watched = std::exchange(anchor_watch_, nullptr) != nullptr;
  anchor_.keep_open();
  report();
  if (watched) {
    watch_anchor();
  }
}

void Connection::describe_links(ibwsd_info& info) const {
  const bool sends = stream_ && stream_->sender().on_link();
  const bool receives = stream_ && stream_->receiver().on_link();
  info.send_link = sends ? link_->kind() : IBWSD_LINK_KERNEL;
  info.receive_link = receives ? link_->kind() : IBWSD_LINK_KERNEL;
  info.reason = reason_;
  if (sends && receives) {
    info.reason = IBWSD_REASON_NONE;
  } else if (stream_ && stream_->reason() != IBWSD_REASON_NONE && link_ != nullptr) {
    info.reason = stream_->reason();
  }
}

bool Connection::describe(ibwsd_info& info) {
  const Guard guard(mutex_);
  describe_links(info);
  info.counters = counters_;
  info.shm_bytes_sent = shm_bytes_sent_;
  info.shm_bytes_received = shm_bytes_received_;
  if (link_ != nullptr) {
    const bool shm = link_->kind() == IBWSD_LINK_SHM;
    link_->add_counters(info.counters);
    (shm ? info.shm_bytes_sent : info.counters.rdma_bytes_sent) += stream_->sender().written();
    (shm ? info.shm_bytes_received : info.counters.rdma_bytes_received) +=
        stream_->receiver().received();
  }
  const KernelAnchor::Counts counts = anchor_.counts();
  info.counters.kernel_bytes_sent = counts.sent;
  info.counters.kernel_bytes_received = counts.read;
  return stage_ != Stage::kUnconnected && find_ends();
}

}  // namespace ibwsd
