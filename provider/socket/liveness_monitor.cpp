#include <netinet/in.h>
#include <netinet/tcp.h>

#include "provider/socket/socket.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {

using Name = AnchorOptions::Name;
using std::chrono::seconds;

std::optional<Duration> LivenessMonitor::keepalive_period() const {
  if (socket_.teardown.closed() || socket_.anchor.programs_option(Name::kKeepalive) == 0) {
    return std::nullopt;
  }
  return seconds(std::max(socket_.anchor.programs_option(Name::kKeepIdle), 1));
}

Duration LivenessMonitor::user_timeout() const {
  constexpr Duration kLinuxDefault = seconds(924);
  const int chosen = socket_.anchor.programs_option(Name::kUserTimeout);
  return chosen > 0 ? std::chrono::milliseconds(chosen) : kLinuxDefault;
}

void LivenessMonitor::on_options_changed() {
  if (const PeerLink* link = socket_.link.get()) {
    socket_.offload.on_keepalive_changed(link->kind());
  }
  look_by(Clock::now());
}

void LivenessMonitor::on_link_gone() {
  liveness_.on_link_lost(Clock::now());
  if (keepalive_period()) {
    look_by(Clock::now());
  }
}

void LivenessMonitor::watch_window() {
  const int* timeout = socket_.anchor.options().hidden(Name::kUserTimeout);
  const Stream* stream = socket_.stream();
  if (timeout != nullptr && *timeout > 0 && due_ == kNever && stream != nullptr &&
      stream->sender().on_link() && !stream->sender().writable()) {
    look_by(Clock::now());
  }
}

// A connection that is in use gets as many probes as TCP allows, which cost nothing beside its
// traffic. An idle one gets two within the minute that the most forgetful firewalls remember.
void LivenessMonitor::on_rest(bool was_busy) {
  if (socket_.link.carried() && socket_.driver.watches_anchor()) {
    socket_.anchor.keep_known(seconds(was_busy ? 1 : 25));
  }
  watch_window();
}

void LivenessMonitor::look_by(Deadline when) {
  if (when < due_) {
    socket_.post_after(time_left(when), [this, when]() SOCKET_LOCKED {
      if (due_ == when) {
        look();
      }
    });
    due_ = when;
  }
}

void LivenessMonitor::look() {
  due_ = kNever;
  Stream* stream = socket_.stream();
  if (stream == nullptr || stream->over() || !socket_.driver.watches_anchor()) {
    return;
  }
  KernelAnchor& anchor = socket_.anchor;
  const Liveness::Options options{
      .keepalive = anchor.programs_option(Name::kKeepalive) != 0,
      .idle = seconds(anchor.programs_option(Name::kKeepIdle)),
      .interval = seconds(anchor.programs_option(Name::kKeepInterval)),
      .probes = anchor.option(IPPROTO_TCP, TCP_KEEPCNT),
      .user_timeout = std::chrono::milliseconds(anchor.programs_option(Name::kUserTimeout))};
  const Sender& sender = stream->sender();
  const Liveness::Signs signs{.link_works = socket_.link.get() != nullptr && !stream->moving(),
                              .window_closed = sender.on_link() && !sender.writable(),
                              .peer_read = sender.consumed(),
                              .anchor_silence = anchor.silence()};
  const Liveness::Verdict verdict = liveness_.look(Clock::now(), options, signs);
  if (verdict.timed_out) {
    log(Level::kInfo, Part::kSocket, socket_.label(), ": timed out, as the peer ",
        signs.link_works ? "does not read" : "does not answer");
    return stream->abort(ETIMEDOUT,
                         signs.link_works ? IBWSD_REASON_CLOSING : IBWSD_REASON_LINK_FAILED);
  }
  if (signs.window_closed) {
    stream->probe_peer();
  }
  look_by(verdict.look_again);
}

}  // namespace ibwsd
