#pragma once

#include <poll.h>

#include <atomic>
#include <span>
#include <vector>

#include "provider/runtime/progress.hpp"
#include "provider/runtime/shm_futex.hpp"
#include "provider/runtime/wait_policy.hpp"
#include "provider/runtime/wait_share.hpp"
#include "provider/support/clock.hpp"
#include "provider/support/cpu_quota.hpp"
#include "provider/support/finally.hpp"
#include "provider/support/private_fd.hpp"
#include "provider/support/settings.hpp"
#include "provider/support/thread_state.hpp"

namespace ibwsd {

// Told of changes to a connection, with that connection's lock held.
class Watcher {
 public:
  // These poll events may have come true.
  virtual void on_events(uint32_t events) = 0;
  // Readiness is now to be asked of the connection (`intercepted`), or of the kernel again.
  virtual void on_interception(bool intercepted) = 0;
  // The connection's events come from another queue now.
  virtual void on_new_link() = 0;
  // The connection has forgotten this watcher.
  virtual void on_closed() {}
  // Whom a shared-memory peer is to wake for this watcher. With 0 that is the link's futex.
  virtual WakeMask wake_mask() = 0;
  virtual bool listens() const { return true; }
  virtual bool survives_fork() const { return false; }

 protected:
  ~Watcher() = default;
};

// How one thread waits: choose how to be woken, reset(), watch the connections, look at them, then
// wait().
class Waiter final : public Watcher {
 public:
  enum class Outcome { kWoken, kKernelReady, kTimedOut, kInterrupted, kWouldSleep };
  struct Options {
    Deadline deadline = kNever;
    // Something watched is on a link, so the thread looks after the completion queues.
    bool on_links = false;
    SourceMask queues = kAllSources;  // Those that the watched links use.
    bool interruptible = true;
    bool sleeps = true;  // Or else the caller does, after kWouldSleep.
    // The links are routed to this socket, which one of the descriptors covers, and not to the
    // waiter's own choice.
    std::optional<WakeMask> socket;
  };

  static Waiter& current();
  static void forget_after_fork();

  // The choices. The futex is for one link and no descriptor, and must last until nothing can call
  // wake(). With a null one the thread uses its socket, or else the service thread. The second gets
  // it a socket.
  void be_woken_by(ShmFutex* futex) { futex_ = futex; }
  void be_woken_by_socket();

  void reset() { state_.store(State::kRunning); }
  // The first sleep does this otherwise.
  void open_event_fd();
  // Safe in a signal handler.
  void wake();
  // Also ends when one of `descriptors` is ready, and then sets their `revents`.
  Outcome wait(std::span<pollfd> descriptors, Options options);
  // The same, followed by `clean_up`, even if the thread is cancelled while it sleeps.
  template <typename CleanUp>
  Outcome wait_then(std::span<pollfd> descriptors, const Options& options, CleanUp clean_up) {
    const Finally finally(clean_up);
    return wait(descriptors, options);
  }

  // Polls the links until `done(polls)`, for as long as that has been paying. If it gives up, the
  // wait() that follows goes straight to sleep.
  template <typename Done>
  bool spin_until(SourceMask queues, Done done);
  // A send has left bytes that wait for a completion, so the next wait looks after these too.
  void keep_polling(SourceMask queues) { backed_up_ |= queues; }

  // The connection that this thread used last for a blocking read or a run of sends. Holding it
  // lets the next call on it skip the descriptor table's reference count.
  std::shared_ptr<void> recent;

  void on_events(uint32_t /*events*/) override { wake(); }
  void on_interception(bool /*intercepted*/) override { wake(); }
  void on_new_link() override { wake(); }
  WakeMask wake_mask() override { return futex_ != nullptr ? 0 : socket_.mask(); }

 private:
  enum class State {
    kRunning,
    kOnFutex,
    kFollowing,  // Asleep on `wakes_`, while another thread takes the events.
    kSleeping,
    kWokenByPeer,  // Still asleep, but a peer is waking it, unless that is stopped or killed first.
    kWoken,
  };

  static constexpr int kDefaultPolls = 500;

  // Whoever has asked for longer spins has given the thread a CPU.
  static bool has_own_cpu() { return settings().poll > kDefaultPolls; }
  bool may_poll() const { return settings().poll > 0 && (!share_.is_small() || has_own_cpu()); }
  [[gnu::noinline]] void report_waits();
  bool woken() const { return state_.load(std::memory_order_acquire) == State::kWoken; }
  // False if the thread has been woken already.
  bool fall_asleep(State how) {
    State running = State::kRunning;
    return state_.compare_exchange_strong(running, how);
  }
  // False if the thread has been woken.
  bool get_up(State from);
  // Offers the CPU to other threads. True if one has taken it, now or since the spin's last offer.
  bool cpu_is_wanted(bool first_offer);
  template <typename Done>
  bool yield_until(Done done);
  // Empty if the wait must go on.
  std::optional<Outcome> spin(std::span<pollfd> descriptors, const Options& options);
  Outcome sleep_on_futex(Deadline deadline);
  Outcome sleep_on_links(std::span<pollfd> descriptors, const Options& options);
  Outcome follow(Deadline deadline);
  Outcome sleep(std::span<pollfd> descriptors, std::span<pollfd> queues, Deadline deadline);

  std::atomic<State> state_ = State::kRunning;
  std::atomic<uint32_t> wakes_ = 0;
  ShmFutex* futex_ = nullptr;
  WakeSocket socket_;
  Deadline next_try_for_socket_;
  WaitShare share_;
  uint32_t reports_ = 0;
  SpinPolicy policy_;
  YieldPolicy yield_policy_;
  uint32_t yield_changes_ = 0;
  long involuntary_switches_ = 0;
  bool spun_in_vain_ = false;
  SourceMask backed_up_ = 0;
  std::shared_ptr<const PrivateFd> event_fd_;
  std::vector<pollfd> all_;
};

template <typename Done>
bool Waiter::spin_until(SourceMask queues, Done done) {
  // For longer than a round trip the polls are one pause apart, which leaves the core to a sibling
  // thread. Later ones are spread out more and more, so that together they outlast a sleeping
  // peer's wake-up; otherwise two ends that once slept would go on sleeping.
  constexpr int kClosePolls = 320;
  constexpr int kPollsPerPause = 6;
  constexpr int kMostPauses = 32;
  constexpr int kPollsPerOffer = 48;
  spun_in_vain_ = true;
  if (share_.count_wait()) [[unlikely]] {
    report_waits();
  }
  if (!may_poll() || !policy_.should_spin() || !SpinLimiter::allows_spinning()) {
    return false;
  }
  for (int polls = 1; polls <= settings().poll; ++polls) {
    Progress::poll(queues | backed_up_);
    if (done(polls)) {
      policy_.ended_after(polls);
      spun_in_vain_ = false;
      return true;
    }
    // One visit to a thread's own CPU must not end its spins.
    if (polls % kPollsPerOffer == 0 && cpu_is_wanted(polls == kPollsPerOffer) && !has_own_cpu())
        [[unlikely]] {
      policy_.crowded();
      return false;
    }
    for (int pauses = std::clamp((polls - kClosePolls) / kPollsPerPause, 1, kMostPauses);
         pauses > 0; --pauses) {
      cpu_relax();
    }
  }
  policy_.wasted();
  return false;
}

}  // namespace ibwsd
