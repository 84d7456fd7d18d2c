#include "provider/socket/blocking_call.hpp"

#include "provider/socket/socket.hpp"

namespace ibwsd {

// A thread that blocks in a call is using the socket, so it wakes for the next step of set-up.
Deadline BlockingCall::next_step() const {
  const OffloadFsm& fsm = socket_.offload.fsm();
  return fsm.defers_to(socket_.ownership.others_wait()) ? socket_.ownership.others_wait_until()
                                                        : fsm.next_step();
}

inline Waiter::Outcome BlockingCall::sleep(std::span<pollfd> polled, const Waiter::Options& how) {
  return socket_.unlocked([&] {
    Services::take_turn();
    return Waiter::current().wait(polled, how);
  });
}

// To take the socket back at each renewal would count as a use of it.
Waiter::Outcome BlockingCall::sleep_and_renew(std::span<pollfd> polled, Waiter::Options how) {
  for (const Deadline end = how.deadline;;) {
    how.deadline = std::min(end, Clock::now() + BriefWaits::kRenewalPeriod);
    const Waiter::Outcome outcome = sleep(polled, how);
    if (outcome != Waiter::Outcome::kTimedOut || how.deadline == end) {
      return outcome;
    }
    if (socket_.ownership.foreign()) {
      socket_.ownership.record().renew_wait();
    }
    if (socket_.stream() != nullptr || socket_.ownership.stream_is_elsewhere()) {
      return Waiter::Outcome::kWoken;
    }
  }
}

IoResult BlockingCall::block(size_t low_water, bool for_hold) {
  const SocketOptions::ForWaits options = socket_.options.for_waits();
  const bool reads = events_ != kWritable;
  const auto timeout = reads ? options.receive_timeout : options.send_timeout;
  if (!deadline_) {
    deadline_ = timeout ? Clock::now() + *timeout : kNever;
  }
  const std::shared_ptr<ShmFutex> futex = slept_long_ ? nullptr : socket_.link.futex();
  Waiter::Options how{.deadline = for_hold ? kNever : *deadline_,
                      .on_links = socket_.stream() != nullptr,
                      .queues = socket_.link.queue(),
                      .interruptible = !for_hold};
  // It is woken if another holder takes the stream, and without a stream it has to look.
  const bool renews_wait = !how.on_links && socket_.ownership.has_other_holders();
  const Deadline next_look = futex ? Clock::now() + ShmFutex::kLongestSleep : next_step();
  const bool wakes_early = next_look < how.deadline;
  how.deadline = wakes_early ? next_look : how.deadline;
  KernelAnchor& anchor = socket_.anchor;
  pollfd polled{anchor.fd(), static_cast<short>(events_), 0};
  const bool moves_low_water = !how.on_links && reads && low_water != options.low_water;
  if (moves_low_water) {
    anchor.set_option(SOL_SOCKET, SO_RCVLOWAT, static_cast<int>(std::min(low_water, kLargestRing)));
  }
  Waiter& waiter = Waiter::current();
  if (socket_.driver.steady()) {
    socket_.io.make_recent();
  }
  waiter.be_woken_by(futex.get());
  waiter.reset();
  socket_.watchers.add(
      waiter, events_ | POLLERR | POLLHUP,
      how.on_links || renews_wait ? Watchers::Wait::kBrief : Watchers::Wait::kLasting);
  // The thread may be cancelled in its sleep.
  const Finally unwatch([&]() SOCKET_LOCKED { socket_.watchers.remove(waiter); });
  if (socket_.ownership.foreign() && !socket_.passthrough()) [[unlikely]] {
    waiter.wake();
  }
  const std::span descriptors(&polled, how.on_links ? 0 : 1);
  const Waiter::Outcome outcome =
      renews_wait ? sleep_and_renew(descriptors, how) : sleep(descriptors, how);
  // The stream may have been offloaded during the wait.
  int* suspended = anchor.options().hidden(AnchorOptions::Name::kLowWater);
  if (moves_low_water && suspended != nullptr) {
    *suspended = static_cast<int>(options.low_water);
  } else if (moves_low_water) {
    anchor.set_option(SOL_SOCKET, SO_RCVLOWAT, static_cast<int>(options.low_water));
  }
  anchor_failed_ = (polled.revents & POLLERR) != 0;
  slept_long_ = futex && outcome == Waiter::Outcome::kTimedOut;
  if (outcome == Waiter::Outcome::kInterrupted && how.interruptible) {
    return timeout ? -EINTR : kRestart;
  }
  return outcome == Waiter::Outcome::kTimedOut && !wakes_early ? -EAGAIN : 0;
}

}  // namespace ibwsd
