#include "provider/runtime/waiter.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>

#include "provider/runtime/progress.hpp"
#include "provider/runtime/yield_trials.hpp"
#include "provider/support/affinity.hpp"
#include "provider/support/event_fd.hpp"
#include "provider/support/poll_now.hpp"
#include "provider/support/settings.hpp"
#include "provider/support/thread_state.hpp"

namespace ibwsd {
namespace {

constinit pthread_key_t waiter_key{};

void destroy_waiter(void* /*unused*/) {
  const bool was_inside = std::exchange(this_thread.inside, true);
  delete std::exchange(this_thread.waiter, nullptr);
  this_thread.inside = was_inside;
}

// The thread that changes `next_slot` to kNever has the trials to itself.
struct alignas(64) ProcessYields {
  std::atomic<Deadline> next_slot{};
  std::atomic<uint32_t> changes = 0;  // It is odd while the process gains by yields.
  YieldTrials trials;
};
constinit ProcessYields process_yields;

uint32_t follow_yield_trials() {
  auto& [next_slot, changes, trials] = process_yields;
  const Deadline now = Clock::now();
  if (Deadline due = next_slot; now >= due && next_slot.compare_exchange_strong(due, kNever)) {
    const Deadline next = trials.on_slot(now, static_cast<int64_t>(Progress::events_taken()));
    changes += trials.yields() != (changes % 2 == 1) ? 1 : 0;
    next_slot = next;
  }
  return changes;
}

// For a wait that the kernel cannot do, where looking again soon is all that can be done.
Deadline next_look(Deadline deadline) {
  return std::min(deadline, Clock::now() + std::chrono::milliseconds(1));
}

// As ppoll, but it fails only for a signal. The kernel refuses more entries than RLIMIT_NOFILE, may
// lack the memory, or may have a seccomp filter. Then this returns early.
int poll_until(std::span<pollfd> entries, Deadline until) {
  timespec timeout = until != kNever ? to_timespec(time_left(until)) : timespec{};
  const int ready =
      ppoll(entries.data(), entries.size(), until != kNever ? &timeout : nullptr, nullptr);
  if (ready >= 0 || errno == EINTR) [[likely]] {
    return ready;
  }
  if (const int ready_now = poll_now(entries); ready_now > 0) {
    return ready_now;
  }
  timeout = to_timespec(time_left(next_look(until)));
  return clock_nanosleep(CLOCK_MONOTONIC, 0, &timeout, nullptr) == EINTR ? -1 : 0;
}

}  // namespace

Waiter& Waiter::current() {
  if (this_thread.waiter == nullptr) [[unlikely]] {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, [] { pthread_key_create(&waiter_key, destroy_waiter); });
    this_thread.waiter = new Waiter;
    pthread_setspecific(waiter_key, this_thread.waiter);
  }
  return *this_thread.waiter;
}

void Waiter::forget_after_fork() {
  std::construct_at(&process_yields);
  if (this_thread.waiter != nullptr) {
    this_thread.waiter->event_fd_ = {};
    this_thread.waiter->socket_.forget();
  }
}

void Waiter::open_event_fd() {
  if (!event_fd_ && !descriptors_are_scarce()) {
    if (PrivateFd event_fd = make_event_fd()) {
      event_fd_ = std::make_shared<const PrivateFd>(std::move(event_fd));
    }
  }
}

void Waiter::be_woken_by_socket() {
  futex_ = nullptr;
  if (!socket_ && Progress::has_direct_source() && Clock::now() >= next_try_for_socket_) {
    socket_ = WakeSocket::acquire();
    next_try_for_socket_ = Clock::now() + std::chrono::seconds(1);
  }
}

void Waiter::wake() {
  const bool is_own = this == this_thread.waiter;
  if (is_own && state_.load(std::memory_order_relaxed) == State::kRunning) {
    state_.store(State::kWoken, std::memory_order_relaxed);
    return;
  }
  const WakeMask by_peer = is_own ? 0 : this_thread.woken_by_peer;
  State seen = State::kSleeping;
  if ((by_peer & socket_.mask()) != 0 &&
      (state_.compare_exchange_strong(seen, State::kWokenByPeer) || seen == State::kWokenByPeer)) {
    return;
  }
  const State before = state_.exchange(State::kWoken);
  if (before == State::kSleeping || before == State::kWokenByPeer) {
    // A signal's handler may have interrupted the thread's own list of wake-ups.
    if (event_fd_) {
      is_own ? signal_event_fd(event_fd_->get()) : DeferredWake::signal(event_fd_);
    }
  } else if (before == State::kFollowing) {
    ++woken_followers;
    ++wakes_;
    if (!is_own) {
      DeferredWake::wake(&wakes_, FutexScope::kPrivate);
    }
  } else if (before == State::kOnFutex && (by_peer & kWakeFutex) == 0) {
    futex_->wake();
  }
}

bool Waiter::get_up(State from) {
  const bool by_itself = state_.compare_exchange_strong(from, State::kRunning);
  if (!by_itself) {
    state_.store(State::kWoken, std::memory_order_relaxed);
  }
  return by_itself;
}

Waiter::Outcome Waiter::wait(std::span<pollfd> descriptors, Options options) {
  const auto interrupted = [&] { return options.interruptible && this_thread.interrupted; };
  if (interrupted()) {
    return Outcome::kInterrupted;
  }
  options.queues |= std::exchange(backed_up_, 0);
  Outcome outcome = Outcome::kWoken;
  if (!options.on_links) {
    outcome = sleep(descriptors, {}, options.deadline);
  } else if (const auto spun = spin(descriptors, options)) {
    outcome = *spun;
  } else if (!options.sleeps) {
    return interrupted() ? Outcome::kInterrupted : Outcome::kWouldSleep;
  } else {
    outcome = futex_ != nullptr && !options.socket ? sleep_on_futex(options.deadline)
                                                   : sleep_on_links(descriptors, options);
  }
  return outcome == Outcome::kWoken && interrupted() ? Outcome::kInterrupted : outcome;
}

template <typename Done>
bool Waiter::yield_until(Done done) {
  if (settings().poll == 0 || !SpinLimiter::allows_spinning()) {
    return false;
  }
  const uint32_t changes = follow_yield_trials();
  const bool process_gains = changes % 2 == 1;
  // What the thread has learnt before must not spoil a trial.
  if (process_gains && std::exchange(yield_changes_, changes) != changes) {
    yield_policy_ = {};
  }
  return (process_gains || may_poll()) && yield_policy_.yield_until(process_gains, done);
}

std::optional<Waiter::Outcome> Waiter::spin(std::span<pollfd> descriptors, const Options& options) {
  constexpr int kPollsPerLook = 64;
  Outcome outcome = Outcome::kWoken;
  const auto done = [&](int polls) {
    // Most answers come before the first look, whose system call would only delay them.
    if (woken() || polls % kPollsPerLook != 0 || polls == kPollsPerLook) {
      return woken();
    }
    if (!descriptors.empty() && poll_now(descriptors) > 0) {
      outcome = Outcome::kKernelReady;
    } else if (options.deadline != kNever && Clock::now() >= options.deadline) {
      outcome = Outcome::kTimedOut;
    }
    return outcome != Outcome::kWoken;
  };
  int yields = 2;
  const auto done_after_yield = [&] {
    constexpr int kYieldsPerLook = 4;
    Progress::poll(options.queues);
    return done(++yields * (kPollsPerLook / kYieldsPerLook));
  };
  const bool ended =
      (!spun_in_vain_ && spin_until(options.queues, done)) || yield_until(done_after_yield);
  spun_in_vain_ = false;
  return ended ? std::optional(outcome) : std::nullopt;
}

void Waiter::report_waits() {
  constexpr uint32_t kReportsPerLook = 4096;
  static constinit std::atomic<uint32_t> total = 0;
  if (reports_++ % kReportsPerLook == 0) {
    count_cpus_of_thread();
  }
  // A peer on this host needs as many CPUs again.
  const int cpus = Progress::has_direct_source() ? std::min(cpus_of_threads(), cpus_of_host() / 2)
                                                 : cpus_of_threads();
  share_.on_report(total += WaitShare::kWaitsPerReport, std::max(cpus, 1));
}

bool Waiter::cpu_is_wanted(bool first_offer) {
  const auto count_switches = [] {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nivcsw;
  };
  const long before = first_offer ? count_switches() : involuntary_switches_;
  sched_yield();
  involuntary_switches_ = count_switches();
  return involuntary_switches_ != before;
}

Waiter::Outcome Waiter::sleep_on_futex(Deadline deadline) {
  for (Deadline now = Clock::now(); now < deadline; now = Clock::now()) {
    const ShmFutex::Ticket ticket = futex_->announce();
    Progress::arm_and_drain();
    if (!fall_asleep(State::kOnFutex)) {
      return Outcome::kWoken;
    }
    {
      const Finally awake([this] { get_up(State::kOnFutex); });
      if (!futex_->sleep(ticket, deadline - now)) {
        return Outcome::kInterrupted;
      }
    }
    Progress::poll();
    if (woken()) {
      return Outcome::kWoken;
    }
  }
  return Outcome::kTimedOut;
}

Waiter::Outcome Waiter::sleep_on_links(std::span<pollfd> descriptors, const Options& options) {
  // A thread that has nothing to do must not be woken for each of another thread's messages.
  constexpr Duration kLongestLeadForOthers = std::chrono::milliseconds(2);
  std::optional<Deadline> first_woken_for_others;
  Progress::Lead lead(options.queues);
  const bool on_own_socket = !options.socket && socket_;
  std::array<pollfd, Progress::kMostQueues + 1> storage;
  const auto queues = std::span(storage).first<Progress::kMostQueues>();
  Outcome outcome = Outcome::kWoken;
  do {
    const size_t count = lead.describe(queues);
    pollfd& socket = storage[count] = {socket_.fd(), POLLIN, 0};
    {
      const Progress::Sleeper sleeper(options.socket.value_or(socket_.mask()), options.queues);
      const auto own = std::span(storage).first(count + (on_own_socket ? 1 : 0));
      outcome = descriptors.empty() && own.empty() ? follow(options.deadline)
                                                   : sleep(descriptors, own, options.deadline);
    }
    lead.take_events(queues);
    if (socket.revents != 0) {
      socket_.drain();
    }
    if (count > 0 && !woken()) {
      const Deadline now = Clock::now();
      first_woken_for_others = first_woken_for_others.value_or(now);
      if (now - *first_woken_for_others > kLongestLeadForOthers) {
        lead.give_up();
      }
    }
  } while (outcome == Outcome::kWoken && !woken());
  return outcome;
}

// With no descriptor to watch, a futex spares the thread a poll and the reading of its eventfd.
Waiter::Outcome Waiter::follow(Deadline deadline) {
  const uint32_t wakes = wakes_;
  if (!fall_asleep(State::kFollowing)) {
    return Outcome::kWoken;
  }
  const Finally awake([this] {
    if (!get_up(State::kFollowing)) {
      Progress::on_follower_running();
    }
  });
  const Duration longest = std::min<Duration>(time_left(deadline), std::chrono::hours(24));
  if (!futex_wait(wakes_, wakes, longest, FutexScope::kPrivate)) {
    return Outcome::kInterrupted;
  }
  return !woken() && Clock::now() >= deadline ? Outcome::kTimedOut : Outcome::kWoken;
}

Waiter::Outcome Waiter::sleep(std::span<pollfd> descriptors, std::span<pollfd> queues,
                              Deadline deadline) {
  open_event_fd();
  // Unused entries count against RLIMIT_NOFILE too.
  const auto is_used = [](const pollfd& entry) { return entry.fd >= 0; };
  all_.clear();
  std::ranges::copy_if(descriptors, std::back_inserter(all_), is_used);
  all_.insert(all_.end(), queues.begin(), queues.end());
  all_.push_back({event_fd_ ? event_fd_->get() : -1, POLLIN, 0});
  if (!fall_asleep(State::kSleeping)) {
    return Outcome::kWoken;
  }

  // There is no eventfd if no descriptor was left for one.
  const int ready = poll_until(all_, event_fd_ ? deadline : next_look(deadline));
  get_up(State::kSleeping);
  if (ready < 0) {
    return Outcome::kInterrupted;
  }

  if (all_.back().revents != 0) {
    clear_event_fd(event_fd_->get());
  }
  auto polled = all_.begin();
  for (pollfd& entry : descriptors) {
    entry.revents = is_used(entry) ? (polled++)->revents : short{0};
  }
  std::copy_n(polled, queues.size(), queues.begin());
  if (std::any_of(descriptors.begin(), descriptors.end(),
                  [](const pollfd& entry) { return entry.revents != 0; })) {
    return Outcome::kKernelReady;
  }
  return ready == 0 && Clock::now() >= deadline ? Outcome::kTimedOut : Outcome::kWoken;
}

}  // namespace ibwsd
