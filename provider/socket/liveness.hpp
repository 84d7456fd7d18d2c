#pragma once

#include <optional>

#include "provider/support/clock.hpp"

namespace ibwsd {

// Decides when SO_KEEPALIVE or TCP_USER_TIMEOUT would have ended the connection on Linux. The
// kernel cannot: it sees neither the link's traffic nor its stalls. Reads no clock and does no I/O.
class Liveness {
 public:
  struct Options {
    bool keepalive = false;
    Duration idle{};
    Duration interval{};
    int probes = 0;
    Duration user_timeout{};  // 0 if it is not set.
  };
  struct Signs {
    // A link carries the stream, and has not failed. Its own probes see to that.
    bool link_works = false;
    // The peer's program has left no room, having read up to `peer_read`.
    bool window_closed = false;
    uint64_t peer_read = 0;
    // Since the last segment on the anchor.
    Duration anchor_silence{};
  };
  struct Verdict {
    bool timed_out = false;
    Deadline look_again = kNever;
  };

  void on_link_lost(Deadline now) { lost_at_ = now; }

  Verdict look(Deadline now, const Options& options, const Signs& signs) {
    if (!signs.link_works) {
      stall_.reset();
      return look_for_peer(now, options, signs);
    }
    if (!signs.window_closed || options.user_timeout == Duration::zero()) {
      stall_.reset();
      return {};
    }
    if (!stall_ || stall_->peer_read != signs.peer_read) {
      stall_ = {now, signs.peer_read};
    }
    // The caller asks the peer at each look, since a slow reader's credit comes in large steps.
    constexpr int kLooks = 8;
    constexpr Duration kShortestPause = std::chrono::milliseconds(25);
    // Linux judges only when it sends a window probe, and the first goes after 200 ms.
    constexpr Duration kFirstProbe = std::chrono::milliseconds(200);
    return {now - stall_->since >= options.user_timeout + kFirstProbe,
            now + std::max(options.user_timeout / kLooks, kShortestPause)};
  }

 private:
  struct Stall {
    Deadline since;
    uint64_t peer_read;
  };

  Verdict look_for_peer(Deadline now, const Options& options, const Signs& signs) const {
    const bool has_timeout = options.user_timeout > Duration::zero();
    if (!options.keepalive || !lost_at_) {
      return {};
    }
    const Duration probing = has_timeout
                                 ? std::max(options.user_timeout - options.idle, options.interval)
                                 : options.probes * options.interval;
    // It took an unanswered probe, or unanswered data, to lose the link.
    const Deadline end = std::max(*lost_at_, now - signs.anchor_silence + options.idle) + probing;
    return {now >= end, end};
  }

  std::optional<Deadline> lost_at_;
  std::optional<Stall> stall_;
};

}  // namespace ibwsd
