#include "provider/socket/waiter.hpp"

#include <pthread.h>

#include "provider/link/progress.hpp"
#include "provider/support/bell.hpp"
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
  if (this_thread.waiter != nullptr) {
    this_thread.waiter->bell_ = {};
  }
}

void Waiter::open_bell() {
  if (!bell_ && !descriptors_are_scarce()) {
    bell_ = make_bell();
  }
}

void Waiter::wake() {
  if (this == this_thread.waiter && state_.load(std::memory_order_relaxed) == State::kRunning) {
    state_.store(State::kWoken, std::memory_order_relaxed);
  } else if (const State before = state_.exchange(State::kWoken); before == State::kSleeping) {
    ring_bell(bell_.get());
  } else if (before == State::kNapping) {
    nap_->wake();
  }
}

Waiter::Outcome Waiter::wait(std::span<pollfd> descriptors, const Options& options) {
  const auto interrupted = [&] { return options.interruptible && this_thread.interrupted; };
  if (interrupted()) {
    return Outcome::kInterrupted;
  }
  Outcome outcome = Outcome::kWoken;
  if (!options.on_links) {
    outcome = sleep(descriptors, {}, options.deadline);
  } else if (!spin(descriptors, options.deadline, outcome) &&
             (options.nap == nullptr || !nap(*options.nap, options.deadline, outcome))) {
    outcome = sleep_on_links(descriptors, options.deadline);
  }
  return outcome == Outcome::kWoken && interrupted() ? Outcome::kInterrupted : outcome;
}

bool Waiter::spin(std::span<pollfd> descriptors, Deadline deadline, Outcome& outcome) {
  constexpr int kPollsPerLook = 64;
  const auto done = [&](int polls) {
    // Most answers come before the first look, whose system call would only delay them.
    if (woken() || polls % kPollsPerLook != 0 || polls == kPollsPerLook) {
      return woken();
    }
    if (!descriptors.empty() && poll_now(descriptors) > 0) {
      outcome = Outcome::kKernelReady;
    } else if (deadline != kNever && Clock::now() >= deadline) {
      outcome = Outcome::kTimedOut;
    }
    return outcome != Outcome::kWoken;
  };
  int yields = 2;
  const auto done_after_yield = [&] {
    constexpr int kYieldsPerLook = 4;
    Progress::poll();
    return done(++yields * (kPollsPerLook / kYieldsPerLook));
  };
  const bool ended = (!spun_in_vain_ && spin_until(done)) ||
                     (settings().poll > 0 && yield_policy_.yield_until(done_after_yield));
  spun_in_vain_ = false;
  return ended;
}

bool Waiter::nap(Nap& nap, Deadline deadline, Outcome& outcome) {
  nap_ = &nap;
  Deadline now = Clock::now();
  for (const Deadline until = std::min(deadline, now + Nap::kLongest); now < until;
       now = Clock::now()) {
    const Nap::Ticket ticket = nap.announce();
    if (!nap.attended()) {
      return false;
    }
    Progress::arm_and_drain();
    State running = State::kRunning;
    if (!state_.compare_exchange_strong(running, State::kNapping)) {
      return true;
    }
    const bool interrupted = !nap.sleep(ticket, until - now);
    State napping = State::kNapping;
    state_.compare_exchange_strong(napping, State::kRunning);
    // A futex is no cancellation point, and a cancelled thread must not take the bytes.
    pthread_testcancel();
    if (interrupted) {
      outcome = Outcome::kInterrupted;
      return true;
    }
    Progress::poll();
    if (woken()) {
      return true;
    }
  }
  return false;
}

Waiter::Outcome Waiter::sleep_on_links(std::span<pollfd> descriptors, Deadline deadline) {
  const Progress::Lead lead;
  std::array<pollfd, Progress::kMostQueues> storage{};
  Outcome outcome = Outcome::kWoken;
  do {
    const std::span<pollfd> queues = std::span(storage).first(lead.describe(storage));
    {
      const Progress::Interest interest;
      Progress::arm_and_drain();
      outcome = sleep(descriptors, queues, deadline);
    }
    lead.take_events(queues);
  } while (outcome == Outcome::kWoken && !woken());
  return outcome;
}

Waiter::Outcome Waiter::sleep(std::span<pollfd> descriptors, std::span<pollfd> queues,
                              Deadline deadline) {
  open_bell();
  // Unused entries count against RLIMIT_NOFILE too.
  const auto is_used = [](const pollfd& entry) { return entry.fd >= 0; };
  all_.clear();
  std::ranges::copy_if(descriptors, std::back_inserter(all_), is_used);
  all_.insert(all_.end(), queues.begin(), queues.end());
  all_.push_back({bell_.get(), POLLIN, 0});
  State running = State::kRunning;
  if (!state_.compare_exchange_strong(running, State::kSleeping)) {
    return Outcome::kWoken;
  }

  // There is no bell if no descriptor was left for one.
  const int ready = poll_until(all_, bell_ ? deadline : next_look(deadline));
  State sleeping = State::kSleeping;
  state_.compare_exchange_strong(sleeping, State::kRunning);
  if (ready < 0) {
    return Outcome::kInterrupted;
  }

  if (all_.back().revents != 0) {
    silence_bell(bell_.get());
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
