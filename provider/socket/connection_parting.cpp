// The ways in which a connection leaves the library's hands: close, exit, exec, unseen use.
#include "provider/socket/connection.hpp"
#include "provider/support/log.hpp"
#include "provider/transport/kernel/relay.hpp"

namespace ibwsd {

using std::chrono::milliseconds;

void Connection::close() {
  if (intercepted()) {
    Progress::poll();
  }
  Lock lock(mutex_);
  const bool last = leave_holders();
  if (last && is_anothers() && share_->spilled()) {
    take_over(lock);
  }
  if ((stage_ == Stage::kAsking || links_ > 0) && link_ == nullptr) {
    offloader_.review(shared_from_this());
  }
  if (stage_ == Stage::kAsking || links_ > 0) {
    short_flows.on_closed(Clock::now(), worth_on_kernel() + worth_on_links(), worth_on_links());
  } else if (!earning() && kernel_messages_ > 0 && !settled()) {
    short_flows.on_closed_on_kernel(Clock::now(), worth_on_kernel());
  }
  closed_ = true;
  report_closed(last);
  for (const auto& entry : std::exchange(watchers_, {})) {
    entry.first->on_closed();
  }
  say_if_waiting();
  steady_ = false;
  listener_.reset();
  withdraw();
  if (role_ == Role::kServer) {
    offloader_.forget(*ends_, *this);
  }
  if (!stream_) {
    anchor_.release();
    return;
  }
  const Duration linger = last ? anchor_.linger_time().value_or(Duration{}) : Duration{};
  if (linger > Duration{}) {
    // It is waited for here. The kernel's close may be left to the service thread, which must not.
    anchor_.set_lingering({});
  }
  if (!last) {
    start_yielding();
  } else if (!yielding_) {
    stream_->close(anchor_.lingers_zero());
  }
  follow_stream();

  const auto released = [&] { return anchor_.fd() < 0; };
  if (linger > Duration{}) {
    await(lock, Clock::now() + linger, released);
  }
  if (!released()) {
    await_handover(lock, last);
  }
  if (released()) {
    return;
  }
  // The rest goes on in the background.
  anchor_watch_.reset();
  const bool kept = anchor_.keep_open();
  watch_anchor();
  if (!kept && !await(lock, Clock::now() + milliseconds(2000), released)) {
    stream_->abort(ECONNRESET, IBWSD_REASON_NO_RESOURCES);
    release_anchor();
    follow_stream();
  }
}

// A program may be killed as soon as its close has returned, so by then its bytes must be in the
// peer's memory, in the kernel or with a relay. An adapter acknowledges in microseconds.
void Connection::await_handover(Lock& lock, bool last) {
  // With no route at all, a server that closes a thousand sockets must not wait for each.
  static constinit std::atomic<Deadline> waited_in_vain{};
  constexpr Duration kLongestWait = std::chrono::seconds(3);
  const auto safe = [&] { return anchor_.fd() < 0 || stream_->outlives_process(); };
  if (safe()) {
    return;
  }
  const Deadline start = Clock::now();
  const bool hurries = start < waited_in_vain.load() + 2 * kLongestWait;
  if (!await(lock, start + (hurries ? milliseconds(2) : kLongestWait),
             [&] { return safe() || link_ == nullptr; })) {
    waited_in_vain = hurries ? waited_in_vain.load() : Clock::now();
    return;
  }
  // A backlog waits for the peer's program, and this process must not.
  const auto backed_up = [&] { return !stream_->sender().drained(); };
  if (!await(lock, Clock::now() + milliseconds(hurries ? 0 : 100),
             [&] { return safe() || backed_up(); })) {
    waited_in_vain = hurries ? waited_in_vain.load() : Clock::now();
  } else if (!safe() && last && !yielding_) {
    hand_to_relay({});
    anchor_.release();
  }
}

int64_t Connection::worth_on_links() const {
  const int64_t on_former =
      worth_of(link_messages_, shm_bytes_sent_ + shm_bytes_received_ + counters_.rdma_bytes_sent +
                                   counters_.rdma_bytes_received);
  if (link_ == nullptr) {
    return on_former;
  }
  return on_former +
         worth_of(link_->messages(), stream_->sender().written() + stream_->receiver().received());
}

void Connection::release_anchor() {
  anchor_watch_.reset();
  anchor_.resume_options();
  anchor_.release();
  stream_->close_link();
  notify(kAnyStep);
}

void Connection::on_disconnect() {
  Lock lock(mutex_);
  make_mine(lock);
  if (stream_) {
    stream_->abort(ECONNRESET, IBWSD_REASON_CLOSING);
    follow_stream();
  }
  stage_ = Stage::kOver;
  withdraw();
  await(lock, kNever, [&] { return link_ == nullptr; });
  if (stream_) {
    stop_intercepting();
  }
  if (role_ == Role::kServer) {
    offloader_.forget(*ends_, *this);
  }
  // Other holders still know the socket by its old addresses.
  if (share_ || bar_ != IBWSD_REASON_NONE) {
    return settle(IBWSD_REASON_CLOSING);
  }
  // Whatever the service thread has for the old connection must be gone before a new one begins.
  if (Services* services = services_) {
    offloader_.review(shared_from_this());
    lock.unlock();
    services->loop().call([] {});
    lock.lock();
  }
  report_closed(true);
  stage_ = Stage::kUnconnected;
  reason_ = IBWSD_REASON_TOO_YOUNG;
  role_ = Role::kClient;
  anchor_.set_accepted(false);
  listener_.reset();
  ends_.reset();
  no_queue_pair_.reset();
  meeting_.close();
  counters_ = {};
  anchor_sent_ = anchor_read_ = shm_bytes_sent_ = shm_bytes_received_ = links_ = 0;
  kernel_messages_ = link_messages_ = 0;
  worth_to_earn_link_ = 0;
  settled_ = false;
}

void Connection::return_to_kernel(Use use, const Replace& replace) {
  constexpr ibwsd_reason kReason = IBWSD_REASON_UNSEEN_IO;
  Progress::poll();
  Lock lock(mutex_);
  make_mine(lock);
  bar(kReason);
  if (!stream_) {
    notify(kAnyEvent);
    return;
  }
  if (settings().strict) {
    on_link_wanted_in_vain(kReason, "");
  } else {
    stream_->leave(kReason, true);
    follow_stream();
  }
  await(lock, kNever, [&] { return link_ == nullptr; });
  // The peer's header comes in a moment, unless the peer is stopped. A backlog may never drain.
  await(lock, Clock::now() + milliseconds(500), [&] {
    return !stream_ || !stream_->may_return_to_kernel() ||
           (stream_->receiver().on_anchor_only() && (anchor_.events() & POLLOUT) == 0);
  });
  if (!stream_) {
    return;
  }
  if (stream_->ended_as_anchor_did()) {
    stream_->hand_to_kernel();
    stop_intercepting();
  } else if (use == Use::kByChild) {
    return;
  } else if (use == Use::kMeant || meant_to_pass_on_ || !left_to_other_holders(lock, replace)) {
    hand_to_relay(replace);
  }
  settle(kReason);
}

// Only one holder can have a stream that is not in the kernel. If the others keep their
// descriptors, they are the likelier users, and the new program gets a socket that fails.
bool Connection::left_to_other_holders(Lock& lock, const Replace& replace) {
  const auto alone = [&] { return !share_ || !share_->has_other_holders() || !stream_; };
  if (await(lock, Clock::now() + milliseconds(50), alone)) {
    return !stream_;
  }
  replace(PrivateFd(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)).get());
  spill();
  return true;
}

// For a stream that has no link and that the kernel cannot take over. With no `replace`, the
// program is done with it.
void Connection::hand_to_relay(const Replace& replace) {
  const auto substitute = start_relay(*stream_, anchor_, static_cast<bool>(replace));
  anchor_.forget_options();
  if (!substitute) {
    log(Level::kError, Part::kSocket, label_locked(), ": reset, as ", substitute.error().message);
    anchor_.reset();
  } else if (replace) {
    anchor_watch_.reset();
    replace(substitute->get());
  }
  if (share_) {
    share_->release_to_relay();
  }
  stop_intercepting();
}

void Connection::start_parting(Farewell kind) {
  Progress::poll();
  Lock lock(mutex_);
  parting_ = true;
  steady_ = false;
  say_if_waiting();
  withdraw();
  const bool last = leave_holders();
  if (!stream_ || closed_) {
    return;
  }
  if (last) {
    stream_->say_farewell(kind, anchor_.lingers_zero());
  } else {
    start_yielding();
  }
  follow_stream();
}

void Connection::finish_parting(Deadline deadline) {
  Lock lock(mutex_);
  const auto done = [&] {
    return !stream_ || anchor_.fd() < 0 || (!yielding_ && stream_->delivered());
  };
  // A backlog waits for the peer's program, and this process must not.
  const auto needs_relay = [&] { return link_ == nullptr && !stream_->sender().drained(); };
  await(lock, deadline, [&] { return done() || needs_relay(); });
  if (done()) {
    return;
  }
  stream_->close_link();
  await(lock, Clock::now() + milliseconds(1000), [&] { return link_ == nullptr; });
  if (done() || link_ != nullptr) {
    return;
  }
  if (yielding_ && !closed_) {
    spill();
  } else {
    hand_to_relay({});
    settle(IBWSD_REASON_CLOSING);
  }
}

// Another thread, or a late exit handler, sends when the peer has been told the stream's end.
void Connection::leave_link_for_late_send(Lock& lock) {
  if (stream_ && stream_->sender().on_link() && !closed_) {
    stream_->take_back_farewell();
    stream_->leave(IBWSD_REASON_CLOSING, false);
    follow_stream();
    await(lock, kNever, [&] { return link_ == nullptr; });
  }
}

void Connection::cancel_parting() {
  Lock lock(mutex_);
  parting_ = false;
  if (closed_) {
    return;
  }
  if (share_ && !std::exchange(holding_, true)) {
    share_->add_holder();
  }
  if (say_if_waiting()) {
    make_mine(lock);
  }
  if (stream_) {
    stream_->take_back_farewell();
    follow_stream();
  }
}

}  // namespace ibwsd
