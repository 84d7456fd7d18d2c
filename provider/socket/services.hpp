#pragma once

#include <atomic>
#include <set>
#include <unordered_set>

#include <map>
#include "provider/runtime/event_loop.hpp"
#include "provider/runtime/unhooked_waits.hpp"
#include "provider/socket/kernel_trials.hpp"
#include "provider/socket/shrink_throttle.hpp"
#include "provider/support/thread_state.hpp"

namespace ibwsd {

class Socket;

// Does for intercepted sockets what cannot wait for their program's next call. Any thread may ask,
// with a socket's lock held.
class Services {
 public:
  using Ref = std::shared_ptr<Socket>;

  explicit Services(EventLoop& loop) : loop_(loop) {}
  Status start();
  EventLoop& loop() { return loop_; }

  // An intercepted connection is kept alive here, past its last descriptor if it has bytes to
  // deliver.
  void enlist(Ref socket);
  void delist(const Ref& socket);
  std::vector<Ref> intercepted();

  // StreamDriver::tick() follows within Stream::kTick.
  void tick_soon(Ref socket);
  // StreamDriver::rest() follows within Stream::kRestPeriod, or when the ShrinkThrottle allows.
  void rest_later(std::weak_ptr<Socket> socket);
  // end_unhooked_waits() follows, and then ever more rarely while it gives true.
  // For the service thread, as is the next.
  void look_for_unhooked_waits(std::weak_ptr<Socket> socket);
  UnhookedWaits& unhooked_waits() { return unhooked_waits_; }
  // Strangers::on_search() follows, with a search that begins after this call.
  void search_for_holders(std::weak_ptr<Socket> socket, uint64_t mark);
  // SocketIo::flush() follows soon after `now`, or when any thread reads or waits.
  void flush_soon(Socket& socket, Deadline now);
  // Listens for other processes that ask for a connection. Needs no lock but the caller's.
  void watch_for_requests(int event_fd);

  // For the start of a call that reads or waits: whatever was gathered may be what it waits for.
  static void take_turn() {
    ++this_thread.turns;
    if (Services* services = gathering_.load(std::memory_order_relaxed)) [[unlikely]] {
      services->flush_all();
    }
  }
  static bool must_flush() { return gathering_.load(std::memory_order_relaxed) != nullptr; }
  static void forget_after_fork() { gathering_ = nullptr; }

 private:
  void tick_all();
  void rest_all();
  void flush_all();
  void look_at_ignored();
  void search_all();
  void watch_switch() REQUIRES(mutex_);

  static inline constinit std::atomic<Services*> gathering_ = nullptr;

  EventLoop& loop_;
  PrivateFd flush_timer_;
  std::unique_ptr<EventLoop::Watch> flush_watch_;

  // For the service thread.
  KernelTrials trials_{*this, loop_};
  UnhookedWaits unhooked_waits_;
  std::set<std::weak_ptr<Socket>, std::owner_less<>> ignored_;
  EventLoop::Timer ignored_timer_{loop_};
  Duration ignored_pause_{};

  Mutex mutex_{LockRank::kServices};
  std::unique_ptr<EventLoop::Watch> request_watch_ GUARDED_BY(mutex_);
  std::unique_ptr<EventLoop::Watch> switch_watch_ GUARDED_BY(mutex_);
  std::unordered_set<Ref> intercepted_ GUARDED_BY(mutex_);
  std::vector<Ref> to_tick_ GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<Socket>> to_rest_ GUARDED_BY(mutex_);
  bool rest_due_ GUARDED_BY(mutex_) = false;
  ShrinkThrottle shrink_throttle_ GUARDED_BY(mutex_);
  std::vector<Ref> to_flush_ GUARDED_BY(mutex_);
  Deadline flush_at_ GUARDED_BY(mutex_);
  std::map<std::weak_ptr<Socket>, uint64_t, std::owner_less<>> to_search_ GUARDED_BY(mutex_);
  Deadline next_search_ GUARDED_BY(mutex_);
};

}  // namespace ibwsd
