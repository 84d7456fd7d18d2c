#include "provider/runtime/progress.hpp"

#include <bit>

namespace ibwsd {

constinit std::array<Progress::Slot, Progress::kMostQueues> Progress::slots_{};

void Progress::each_of(uint32_t chosen, const auto& action) {
  for (; chosen != 0; chosen &= chosen - 1) {
    action(slots_[std::countr_zero(chosen)]);
  }
}

void Progress::count_sleeper(WakeMask socket, int change) {
  each_of(direct_, [&](Slot& slot) {
    slot.with_queue([&](EventSource& queue) { queue.count_sleeper(socket, change); });
  });
}

Progress::Sleeper::Sleeper(WakeMask socket) : socket_(socket) {
  ++sleepers_;
  count_sleeper(socket_, 1);
  each_of(indirect_,
          [](Slot& slot) { slot.with_queue([](EventSource& queue) { queue.arm_and_drain(); }); });
}

Progress::Sleeper::~Sleeper() {
  --sleepers_;
  count_sleeper(socket_, -1);
}

Progress::Lead::Lead() {
  if (const uint32_t indirect = indirect_; indirect != 0 && !led_.exchange(true)) {
    muted_ = indirect;
  }
  each_of(muted_,
          [](Slot& slot) { slot.with_queue([](EventSource& queue) { queue.mute(true); }); });
}

Progress::Lead::~Lead() {
  each_of(muted_,
          [](Slot& slot) { slot.with_queue([](EventSource& queue) { queue.mute(false); }); });
  if (muted_ != 0) {
    led_ = false;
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

Progress::Slot* Progress::free_slot() {
  const auto is_free = [](const Slot& slot) { return slot.queue == nullptr; };
  auto* const found = std::find_if(slots_.begin(), slots_.end(), is_free);
  return found != slots_.end() ? found : nullptr;
}

void Progress::fill(Slot& slot, EventSource& source) {
  const Guard guard(slot.mutex);
  slot.queue = &source;
  count_ = std::max<size_t>(count_, &slot - slots_.data() + 1);
  (source.wakes_directly() ? direct_ : indirect_) |= 1U << (&slot - slots_.data());
  source.arm_and_drain();
}

void Progress::remove(const EventSource& source) {
  for (Slot& slot : slots()) {
    if (slot.queue == &source) {
      const Guard guard(slot.mutex);
      std::exchange(slot.queue, nullptr)->stop_events();
      (source.wakes_directly() ? direct_ : indirect_) &= ~(1U << (&slot - slots_.data()));
    }
  }
}

void Progress::forget_after_fork() {
  for (Slot& slot : slots()) {
    slot.mutex.reset();
    slot.queue = nullptr;
  }
  count_ = 0;
  interest_ = sleepers_ = 0;
  direct_ = indirect_ = 0;
  led_ = false;
}

void Progress::arm_and_drain() {
  for (Slot& slot : slots()) {
    slot.with_queue([](EventSource& queue) { queue.arm_and_drain(); });
  }
}

}  // namespace ibwsd
