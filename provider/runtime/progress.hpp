#pragma once

#include <poll.h>

#include <array>
#include <span>

#include "provider/runtime/event_source.hpp"

namespace ibwsd {

// All the queues of link events in the process, for the threads that wait for a connection.
//
// The queues are always armed for urgent records, and the service thread takes their events. For
// data, a shared-memory peer wakes the very thread that waits. A completion queue cannot: while a
// thread sleeps it is armed for everything, and one sleeper takes the events itself.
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
  // and the other queues raise an event for everything. Its making takes the events that came
  // before.
  class Sleeper {
   public:
    explicit Sleeper(WakeMask socket);
    Sleeper(const Sleeper&) = delete;
    ~Sleeper();

   private:
    WakeMask socket_;
  };

  // A turn at taking the events of the queues that wake nobody directly, if no other thread has it.
  class Lead {
   public:
    Lead();
    Lead(const Lead&) = delete;
    ~Lead();
    // Fills in the descriptors to sleep on, and returns how many.
    size_t describe(std::span<pollfd, kMostQueues> into) const;
    void take_events(std::span<const pollfd> polled) const;

   private:
    uint32_t muted_ = 0;  // A bit for each slot.
  };
  static bool needs_lead() { return indirect_.load() != 0; }
  static bool has_direct_source() { return direct_.load() != 0; }

  // These two are for the service thread. A source must be removed before it is destroyed.
  template <typename Source, typename Open>
  static Result<std::unique_ptr<Source>> add(Open open, const auto&... arguments) {
    Slot* slot = free_slot();
    if (slot == nullptr) {
      return make_error(EMFILE, "the process uses too many devices");
    }
    auto source = std::make_unique<Source>(EventSource::Seat{slot->mutex, interest_, sleepers_},
                                           arguments...);
    IBWSD_TRY(open(*source));
    fill(*slot, *source);
    return source;
  }
  static void remove(const EventSource& source);
  static void forget_after_fork();

  // Takes one batch from each queue, unless another thread is at it.
  static void poll() {
    const DeferredWake wake;
    for (Slot& slot : slots()) {
      if (slot.mutex.try_lock()) {
        const Lock lock(slot.mutex, std::adopt_lock);
        if (slot.queue != nullptr) [[likely]] {
          slot.queue->take_batch();
        }
      }
    }
  }
  static void arm_and_drain();

 private:
  struct alignas(64) Slot {
    Mutex mutex{LockRank::kEventSource};
    EventSource* queue;

    void with_queue(const auto& action) {
      const DeferredWake wake;
      const Guard guard(mutex);
      if (queue != nullptr) {
        action(*queue);
      }
    }
  };

  static void count_sleeper(WakeMask socket, int change);
  static void each_of(uint32_t chosen, const auto& action);
  static Slot* free_slot();
  static void fill(Slot& slot, EventSource& source);
  static std::span<Slot> slots() { return {slots_.data(), count_.load(std::memory_order_acquire)}; }

  static std::array<Slot, kMostQueues> slots_;
  static inline constinit std::atomic<size_t> count_ = 0;
  static inline constinit std::atomic<int> interest_ = 0;
  static inline constinit std::atomic<int> sleepers_ = 0;
  // A bit for each slot whose source wakes directly, and for each of the others.
  static inline constinit std::atomic<uint32_t> direct_ = 0;
  static inline constinit std::atomic<uint32_t> indirect_ = 0;
  static inline constinit std::atomic<bool> led_ = false;
};

}  // namespace ibwsd
