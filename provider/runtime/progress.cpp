#include "provider/runtime/progress.hpp"

#include "provider/support/finally.hpp"

namespace ibwsd {

constinit std::array<Progress::Slot, Progress::kMostQueues> Progress::slots_{};

void Progress::count_sleeper(WakeMask socket, int change) {
  each_of(direct_, [&](Slot& slot) {
    slot.with_queue([&](EventSource& queue) { queue.count_sleeper(socket, change); });
  });
}

Progress::Sleeper::Sleeper(WakeMask socket, SourceMask queues)
    : socket_(socket), queues_(queues & indirect_) {
  each_of(queues_, [](Slot& slot) { ++slot.sleepers; });
  count_sleeper(socket_, 1);
  if (woken_followers > 0) {
    poll(slept_on());
  }
  arm_and_drain(queues_);
}

Progress::Sleeper::~Sleeper() {
  each_of(queues_, [](Slot& slot) { --slot.sleepers; });
  count_sleeper(socket_, -1);
}

Progress::Lead::Lead(SourceMask queues) {
  if (const SourceMask wanted = queues & indirect_; wanted != 0 && woken_followers <= 0) {
    muted_ = wanted & ~led_.fetch_or(wanted);
  }
  each_of(muted_,
          [](Slot& slot) { slot.with_queue([](EventSource& queue) { queue.mute(true); }); });
}

void Progress::Lead::give_up() {
  each_of(muted_,
          [](Slot& slot) { slot.with_queue([](EventSource& queue) { queue.mute(false); }); });
  if (muted_ != 0) {
    led_ &= ~std::exchange(muted_, 0);
  }
}

size_t Progress::Lead::describe(std::span<pollfd, kMostQueues> into) const {
  size_t count = 0;
  each_of(muted_, [&](Slot& slot) {
    pollfd& entry = into[count++] = {-1, POLLIN, 0};
    slot.with_queue([&](EventSource& queue) { entry.fd = queue.event_fd(); });
  });
  return count;
}

void Progress::Lead::take_events(std::span<const pollfd> polled) const {
  auto entry = polled.begin();
  each_of(muted_, [&](Slot& slot) {
    if ((entry++)->revents != 0) {
      slot.with_queue([](EventSource& queue) { queue.on_event(); });
    }
  });
}

SourceMask Progress::slept_on() {
  SourceMask found = 0;
  each_of(indirect_, [&](Slot& slot) {
    found |= slot.sleepers > 0 ? SourceMask{1} << (&slot - slots_.data()) : 0;
  });
  return found;
}

void Progress::on_follower_running() {
  const Finally leave([] {
    if (--woken_followers <= 0) {
      arm_and_drain(slept_on());
    }
  });
  // If this wakes another follower, no queue needs to be armed.
  if (woken_followers <= 1) {
    poll(slept_on());
  }
}

Progress::Slot* Progress::free_slot() {
  const auto is_free = [](const Slot& slot) { return slot.queue == nullptr; };
  auto* const found = std::find_if(slots_.begin(), slots_.end(), is_free);
  return found != slots_.end() ? found : nullptr;
}

void Progress::fill(Slot& slot, EventSource& source) {
  const Guard guard(slot.mutex);
  slot.queue = &source;
  (source.wakes_directly() ? direct_ : indirect_) |= source.bit();
  source.arm_and_drain();
}

void Progress::remove(const EventSource& source) {
  if (Slot& slot = slots_[std::countr_zero(source.bit())]; slot.queue == &source) {
    const Guard guard(slot.mutex);
    std::exchange(slot.queue, nullptr)->stop_events();
    (source.wakes_directly() ? direct_ : indirect_) &= ~source.bit();
  }
}

void Progress::forget_after_fork() {
  for (Slot& slot : slots_) {
    slot.mutex.reset();
    slot.queue = nullptr;
    slot.sleepers = 0;
  }
  interest_ = woken_followers = 0;
  direct_ = indirect_ = led_ = 0;
}

uint64_t Progress::events_taken() {
  uint64_t sum = 0;
  each_of(direct_ | indirect_, [&](Slot& slot) {
    slot.with_queue([&](const EventSource& queue) { sum += queue.events_taken(); });
  });
  return sum;
}

void Progress::arm_and_drain(SourceMask sources) {
  each_of(sources & (direct_ | indirect_),
          [](Slot& slot) { slot.with_queue([](EventSource& queue) { queue.arm_and_drain(); }); });
}

}  // namespace ibwsd
