#pragma once

#include <sys/epoll.h>

#include <atomic>

#include "provider/runtime/deferred_wake.hpp"
#include "provider/runtime/event_loop.hpp"

namespace ibwsd {

// Which events raise a wake-up.
enum class Armed : uint32_t { kNo, kForUrgent, kForAll };

// A bit for each of the process's EventSources.
using SourceMask = uint32_t;
inline constexpr SourceMask kAllSources = ~SourceMask{0};

// The threads that have been woken from following another, and have yet to get a CPU. The last of
// them takes the events of all completion queues when it does, so none is armed until then: an
// interrupt would only put one more thread in the same run queues. The count may be too low for a
// moment, but never too high.
alignas(64) inline constinit std::atomic<int> woken_followers = 0;

// Where the events of many links arrive. Any thread may poll, but not with a connection's lock
// held: the links take theirs as they get their events.
class EventSource {
 public:
  struct Seat {
    // Not the source's own, since a poll takes it before it knows that the source is still there.
    Mutex& mutex;
    // Counts those who want to be woken by every event, not only by urgent ones.
    const std::atomic<int>& interest;
    // Counts those who sleep until one of its links has an event, unless it wakes them directly.
    const std::atomic<int>& sleepers;
    SourceMask bit;
  };

  explicit EventSource(const Seat& seat)
      : mutex_(seat.mutex), interest_(seat.interest), sleepers_(seat.sleepers), bit_(seat.bit) {}
  EventSource(const EventSource&) = delete;
  virtual ~EventSource() = default;

  SourceMask bit() const { return bit_; }

  // These need the lock.
  virtual void take_batch() = 0;
  // Asks to be woken as `interest` says, then takes all that is there.
  virtual void arm_and_drain() = 0;
  virtual uint64_t events_taken() const = 0;
  // A source that wakes directly has no descriptor. on_event() is for whoever saw it readable.
  virtual int event_fd() const { return -1; }
  virtual void on_event() {}
  // While muted, the service thread leaves event_fd() to a thread that sleeps on it.
  void mute(bool muted) { watch_->mute(muted); }
  // Whether the sender of an event wakes the very thread that waits for it. If not, one of the
  // sleepers takes the events for all.
  virtual bool wakes_directly() const { return false; }
  // A thread begins or ends a sleep on that WakeSocket.
  virtual void count_sleeper(WakeMask /*socket*/, int /*change*/) {}
  void stop_events() { watch_.reset(); }

 protected:
  Status start_events(EventLoop& loop) {
    auto watch = EventLoop::Watch::start(loop, event_fd(), EPOLLIN, [this] {
      const DeferredWake wake;
      const Guard guard(mutex_);
      on_event();
    });
    if (!watch) {
      return Failure(watch.error());
    }
    watch_ = std::move(*watch);
    return {};
  }
  Armed wanted() const {
    const bool wakes_sleeper = sleepers_.load() > 0 && woken_followers.load() <= 0;
    return interest_.load() > 0 || wakes_sleeper ? Armed::kForAll : Armed::kForUrgent;
  }

  Mutex& mutex_;

 private:
  const std::atomic<int>& interest_;
  const std::atomic<int>& sleepers_;
  const SourceMask bit_;
  std::unique_ptr<EventLoop::Watch> watch_;
};

}  // namespace ibwsd
