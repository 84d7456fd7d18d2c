#pragma once

#include <poll.h>

#include <array>
#include <bit>
#include <span>

#include "provider/runtime/event_source.hpp"

namespace ibwsd {

// All the queues of link events in the process, for the threads that wait for a connection.
//
// The queues are always armed for urgent records, and the service thread takes their events. For
// data, a shared-memory peer wakes the very thread that waits. A completion queue cannot: while a
// thread sleeps for one of its links it is armed for everything, and one such sleeper takes the
// events itself. A thread names the completion queues that it needs, and leaves the others alone.
class Progress {
 public:
  static constexpr size_t kMostQueues = 32;

  // While one exists, every completion raises an event. Follow its making with arm_and_drain().
  class Interest {
   public:
    Interest() { ++interest_; }
    Interest(const Interest&) = delete;
    ~Interest() { --interest_; }
  };

  // While one exists, peers wake its WakeSocket for the data of the links that are routed there,
  // and the named queues raise an event for everything. Its making takes the events that came
  // before.
  class Sleeper {
   public:
    explicit Sleeper(WakeMask socket, SourceMask queues = 0);
    Sleeper(const Sleeper&) = delete;
    ~Sleeper();

   private:
    WakeMask socket_;
    SourceMask queues_;
  };

  // A turn at taking the events of those of the named queues for which no other thread has it. None
  // is taken while there are `woken_followers`.
  class Lead {
   public:
    explicit Lead(SourceMask queues);
    Lead(const Lead&) = delete;
    ~Lead() { give_up(); }
    // The next thread to sleep has the turn, and until then the service thread.
    void give_up();
    // Fills in the descriptors to sleep on, and returns how many.
    size_t describe(std::span<pollfd, kMostQueues> into) const;
    void take_events(std::span<const pollfd> polled) const;

   private:
    SourceMask muted_ = 0;
  };
  // For each of `woken_followers`, once it runs. The last of them arms the queues again.
  static void on_follower_running();
  static bool needs_lead() { return indirect_.load() != 0; }
  static bool has_direct_source() { return direct_.load() != 0; }
  static int free_slots() {
    return static_cast<int>(kMostQueues) - std::popcount(direct_ | indirect_);
  }

  // These two are for the service thread. A source must be removed before it is destroyed.
  template <typename Source, typename Open>
  static Result<std::unique_ptr<Source>> add(Open open, const auto&... arguments) {
    Slot* slot = free_slot();
    if (slot == nullptr) {
      return make_error(EMFILE, "the process uses too many devices");
    }
    const SourceMask bit = SourceMask{1} << (slot - slots_.data());
    auto source = std::make_unique<Source>(
        EventSource::Seat{slot->mutex, interest_, slot->sleepers, bit}, arguments...);
    IBWSD_TRY(open(*source));
    fill(*slot, *source);
    return source;
  }
  static void remove(const EventSource& source);
  static void forget_after_fork();

  // Takes one batch from each of these queues, and from each source that wakes directly, unless
  // another thread is at it.
  static void poll(SourceMask queues = kAllSources) {
    const DeferredWake wake;
    each_of((queues & indirect_) | direct_, [](Slot& slot) {
      if (slot.mutex.try_lock()) {
        const Lock lock(slot.mutex, std::adopt_lock);
        if (slot.queue != nullptr) [[likely]] {
          slot.queue->take_batch();
        }
      }
    });
  }
  static void arm_and_drain(SourceMask sources = kAllSources);
  static uint64_t events_taken();

 private:
  struct alignas(64) Slot {
    Mutex mutex{LockRank::kEventSource};
    EventSource* queue;
    std::atomic<int> sleepers;

    void with_queue(const auto& action) {
      const DeferredWake wake;
      const Guard guard(mutex);
      if (queue != nullptr) {
        action(*queue);
      }
    }
  };

  static void each_of(SourceMask chosen, const auto& action) {
    for (; chosen != 0; chosen &= chosen - 1) {
      action(slots_[std::countr_zero(chosen)]);
    }
  }
  static void count_sleeper(WakeMask socket, int change);
  static SourceMask slept_on();
  static Slot* free_slot();
  static void fill(Slot& slot, EventSource& source);

  static std::array<Slot, kMostQueues> slots_;
  static inline constinit std::atomic<int> interest_ = 0;
  // The sources that wake directly, and the others.
  static inline constinit std::atomic<SourceMask> direct_ = 0;
  static inline constinit std::atomic<SourceMask> indirect_ = 0;
  // Every sleep changes this, and every poll reads the two above.
  alignas(64) static inline constinit std::atomic<SourceMask> led_ = 0;
};

}  // namespace ibwsd
