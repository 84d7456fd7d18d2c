// The socket options that the kernel cannot serve alone while a link carries the stream.
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "provider/socket/connection.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {

using Name = AnchorOptions::Name;

const Connection::Options& Connection::options() {
  if (!options_) [[unlikely]] {
    const auto timeout = [&](int name, bool negative) {
      return negative ? Duration::zero() : anchor_.timeout(name);
    };
    options_ = {timeout(SO_RCVTIMEO, negative_timeouts_.receive),
                timeout(SO_SNDTIMEO, negative_timeouts_.send), anchor_.low_water()};
    simple_reads_ = !options_->receive_timeout && options_->low_water == 1;
  }
  return *options_;
}

std::optional<int> Connection::get_option(int level, int name) {
  if (level == SOL_SOCKET && name == SO_ERROR) {
    return take_error();
  }
  const auto hidden = AnchorOptions::name_of(level, name);
  if (!hidden) {
    return std::nullopt;
  }
  Lock lock(mutex_);
  make_mine(lock);
  const int* value = anchor_.options().hidden(*hidden);
  return value != nullptr ? std::optional(*value) : std::nullopt;
}

std::optional<int> Connection::take_error() {
  // The error of a stream that another process has is not the anchor's.
  if (intercepted() || held_elsewhere()) {
    Progress::poll();
    events();
  }
  const Guard guard(mutex_);
  if (!stream_) {
    return std::nullopt;
  }
  const bool is_the_anchors = !stream_->has_error() && (stream_->events(1) & POLLERR) != 0;
  follow_stream();
  if (!stream_) {
    return std::nullopt;
  }
  if (!is_the_anchors) {
    return stream_->take_error();
  }
  const int error = anchor_.option(SOL_SOCKET, SO_ERROR);
  stream_->on_anchor_error(error);
  return error;
}

std::optional<int> Connection::unread_to_report() {
  const Guard guard(mutex_);
  if (!reports_unread_) {
    reports_unread_ = anchor_.option(IPPROTO_TCP, TCP_INQ) != 0;
  }
  if (!*reports_unread_) {
    return std::nullopt;
  }
  const size_t unread = stream_ ? stream_->available(2 * kLargestRing) : anchor_.unread();
  // The end of the stream counts as a byte, so that the program reads again and finds it.
  const bool ended = stream_ ? stream_->input_ended() : (anchor_.events() & POLLRDHUP) != 0;
  if (stream_) {
    follow_stream();
  }
  return static_cast<int>(unread) + (ended ? 1 : 0);
}

linger Connection::lingering() {
  Lock lock(mutex_);
  make_mine(lock);
  return stream_ ? anchor_.lingering() : KernelAnchor(anchor_.fd()).lingering();
}

bool Connection::set_lingering(const linger& value) {
  Lock lock(mutex_);
  make_mine(lock);
  anchor_.set_lingering(value);
  return anchor_.fd() >= 0;
}

void Connection::before_setting_option(int level, int name) {
  if (AnchorOptions::name_of(level, name)) {
    claim();
  }
}

void Connection::on_option_set(int level, int name) {
  const Guard guard(mutex_);
  if (level == SOL_SOCKET) {
    options_.reset();
    simple_reads_ = reader_waits_ = false;
  }
  reports_unread_.reset();
  const auto hidden = AnchorOptions::name_of(level, name);
  if (!stream_ || (!hidden && (level != IPPROTO_TCP || name != TCP_KEEPCNT))) {
    return;
  }
  if (hidden) {
    anchor_.options().on_set(anchor_.fd(), *hidden);
  }
  if (hidden == Name::kLowWater) {
    return notify(kReadable);
  }
  if (link_ != nullptr) {
    offloader_.review(shared_from_this());
  }
  look_at_liveness_by(Clock::now());
}

Connection::NegativeTimeouts Connection::negative_timeouts() {
  const Guard guard(mutex_);
  return negative_timeouts_;
}

void Connection::set_negative_timeouts(NegativeTimeouts negative) {
  const Guard guard(mutex_);
  negative_timeouts_ = negative;
  options_.reset();
  simple_reads_ = reader_waits_ = false;
}

std::optional<Duration> Connection::keepalive_period() {
  const Guard guard(mutex_);
  if (closed_ || anchor_.programs_option(Name::kKeepalive) == 0) {
    return std::nullopt;
  }
  return std::chrono::seconds(std::max(anchor_.programs_option(Name::kKeepIdle), 1));
}

Duration Connection::patience() {
  constexpr Duration kLinuxDefault = std::chrono::seconds(924);
  const Guard guard(mutex_);
  const int chosen = anchor_.programs_option(Name::kUserTimeout);
  return chosen > 0 ? std::chrono::milliseconds(chosen) : kLinuxDefault;
}

// A connection that is in use gets as many probes as TCP allows, which cost nothing beside its
// traffic. An idle one gets two within the minute that the most forgetful firewalls remember.
void Connection::keep_anchor_known(bool busy) {
  if (carried_ && anchor_watch_) {
    anchor_.keep_known(std::chrono::seconds(busy ? 1 : 25));
  }
}

void Connection::on_link_gone() {
  liveness_.on_link_lost(Clock::now());
  if (!closed_ && anchor_.programs_option(Name::kKeepalive) != 0) {
    look_at_liveness_by(Clock::now());
  }
}

void Connection::look_at_liveness_by(Deadline when) {
  if (when >= liveness_due_) {
    return;
  }
  services_->loop().post_after(time_left(when), [weak = weak_from_this(), when] {
    if (const auto self = weak.lock()) {
      const Guard guard(self->mutex_);
      if (self->liveness_due_ == when) {
        self->look_at_liveness();
      }
    }
  });
  liveness_due_ = when;
}

void Connection::look_at_liveness() {
  liveness_due_ = kNever;
  if (!stream_ || stream_->over() || !anchor_watch_) {
    return;
  }
  using std::chrono::seconds;
  const Liveness::Options options{
      .keepalive = anchor_.programs_option(Name::kKeepalive) != 0,
      .idle = seconds(anchor_.programs_option(Name::kKeepIdle)),
      .interval = seconds(anchor_.programs_option(Name::kKeepInterval)),
      .probes = anchor_.option(IPPROTO_TCP, TCP_KEEPCNT),
      .user_timeout = std::chrono::milliseconds(anchor_.programs_option(Name::kUserTimeout))};
  const Sender& sender = stream_->sender();
  const Liveness::Signs signs{.link_works = link_ != nullptr && !stream_->moving(),
                              .window_closed = sender.on_link() && !sender.writable(),
                              .peer_read = sender.consumed(),
                              .anchor_silence = anchor_.silence()};
  const Liveness::Verdict verdict = liveness_.look(Clock::now(), options, signs);
  if (verdict.timed_out) {
    log(Level::kInfo, Part::kSocket, label_locked(), ": timed out, as the peer ",
        signs.link_works ? "does not read" : "does not answer");
    stream_->abort(ETIMEDOUT, signs.link_works ? IBWSD_REASON_CLOSING : IBWSD_REASON_LINK_FAILED);
  } else {
    if (signs.window_closed) {
      stream_->probe_peer();
    }
    look_at_liveness_by(verdict.look_again);
  }
  follow_stream();
}

// For a sender that has found no room.
void Connection::watch_window() {
  const int* timeout = anchor_.options().hidden(Name::kUserTimeout);
  if (timeout != nullptr && *timeout > 0 && liveness_due_ == kNever && stream_ &&
      stream_->sender().on_link() && !stream_->sender().writable()) {
    look_at_liveness_by(Clock::now());
  }
}

}  // namespace ibwsd
