#pragma once

#include <functional>
#include <vector>

#include "provider/runtime/waiter.hpp"
#include "provider/socket/owner_record.hpp"
#include "provider/socket/socket_lock.hpp"

namespace ibwsd {

// Those who wait for something to happen to a socket.
class Watchers {
 public:
  using Wait = OwnerRecord::Wait;

  explicit Watchers(Socket& socket) : socket_(socket) {}

  // ---- For poll and epoll.
  // The watcher hears of `events`, and when interception begins or ends.
  void watch(Watcher& watcher, uint32_t events);
  void unwatch(Watcher& watcher);
  // Call when a watcher has begun or ceased to listen.
  void on_listening_changed();
  // For a thread that waits for nothing else. Null unless the link's peer can wake it there.
  std::shared_ptr<ShmFutex> futex();

  // ---- For the socket's other parts.
  void add(Watcher& watcher, uint32_t events, Wait wait = Wait::kLasting) SOCKET_LOCKED;
  void remove(Watcher& watcher) SOCKET_LOCKED;
  // Tells the link and the socket's other holders who waits. True if this process must own it.
  bool announce() SOCKET_LOCKED;
  void notify(uint32_t events) SOCKET_LOCKED {
    for (const Entry& entry : entries_) {
      if ((events & entry.events) != 0) {
        entry.watcher->on_events(events);
      }
    }
  }
  void on_interception(bool intercepted) SOCKET_LOCKED;
  void on_new_link() SOCKET_LOCKED;
  bool empty() const SOCKET_LOCKED { return entries_.empty(); }
  bool any_listens() const SOCKET_LOCKED { return longest_wait() != Wait::kNone; }
  // The program has waited for the socket through the library, at any time.
  bool ever_had_one() const SOCKET_LOCKED { return ever_had_one_; }

  // Waits, uninterrupted by signals, for a state that the socket reaches by itself. It drops the
  // lock meanwhile, and gives `done()`.
  bool await(Deadline deadline, const std::function<bool()>& done) SOCKET_LOCKED;
  bool any_awaits_step() const SOCKET_LOCKED { return awaiting_ > 0; }
  void on_step() SOCKET_LOCKED { notify(any_awaits_step() ? kAnyStep : 0); }

  void close() SOCKET_LOCKED;
  void after_fork_in_child() SOCKET_LOCKED;

 private:
  // No poll has this event, so it wakes only a thread in await().
  static constexpr uint32_t kAnyStep = 1U << 20;

  struct Entry {
    Watcher* watcher;
    uint32_t events;
    Wait wait;
  };

  Wait longest_wait() const SOCKET_LOCKED;

  Socket& socket_;
  std::vector<Entry> entries_ SOCKET_GUARDED;
  int awaiting_ SOCKET_GUARDED = 0;
  bool ever_had_one_ SOCKET_GUARDED = false;
};

}  // namespace ibwsd
