#pragma once

#include <set>
#include <unordered_map>

#include "provider/link/shm_queue.hpp"
#include "provider/support/shared_memory.hpp"

namespace ibwsd {

class ShmLink;

// What all the shared-memory links between two processes have in common: a queue of events each
// way, and a socket, the bell. That wakes a sleeping reader, and hangs up when its process dies.
class ShmChannel {
 public:
  static constexpr size_t kMemorySize = 2 * sizeof(ShmQueue);

  // The two processes take different sides, 0 and 1.
  ShmChannel(SharedMemory memory, int side, PrivateFd bell);

  int side() const { return side_; }
  int bell() const { return bell_.get(); }

  // For any thread. False if the queue is full; ShmLink::on_room follows. Else the event is in
  // the queue before any later load.
  bool post(const ShmEvent& event) {
    Lock lock(posting_);
    bool urgent = event.kind != ShmEvent::Kind::kData;
    if (posted_ - taken_by_peer_ >= ShmQueue::kDepth / 2) [[unlikely]] {
      if (!find_room(event.link)) {
        return false;
      }
      urgent = urgent || posted_ - taken_by_peer_ >= ShmQueue::kDepth * 3 / 4;
    }
    ShmQueue::Entry& entry = out_.entries[posted_ % ShmQueue::kDepth];
    entry.event = event;
    entry.number.store(++posted_);
    lock.unlock();
    wake_peer(urgent);
    return true;
  }
  // Needs no link, and is never refused.
  void tell_closed(uint32_t link);

  // The rest need the hub's lock.
  void add(uint32_t id, ShmLink& link);
  void remove(uint32_t id);
  // Delivers up to `most` events.
  void take(uint32_t most) {
    if (has_event()) {
      deliver(most);
    }
    if (any_blocked_.load(std::memory_order_relaxed)) [[unlikely]] {
      unblock();
    }
  }
  void arm(Armed level) {
    if (in_.armed.load() != level) {
      in_.armed = level;
    }
  }
  // Leaves a bell that has been rung to whoever will answer it.
  void calm_down() {
    if (Armed all = Armed::kForAll; in_.armed.load(std::memory_order_relaxed) == all) {
      in_.armed.compare_exchange_strong(all, Armed::kForUrgent);
    }
  }
  void drain();
  bool peer_gone() const { return peer_gone_; }
  // False if the peer has gone, which the links are then told.
  bool answer_bell();

 private:
  bool has_event() const {
    return in_.entries[taken_ % ShmQueue::kDepth].number.load() == taken_ + 1;
  }
  void wake_peer(bool urgent) {
    const Armed armed = out_.armed.load();
    if (armed == Armed::kForAll || (urgent && armed != Armed::kNo)) [[unlikely]] {
      ring();
    }
  }
  [[gnu::noinline]] void ring();
  [[gnu::noinline]] bool find_room(uint32_t link);
  [[gnu::noinline]] void unblock();
  void deliver(uint32_t most);
  ShmLink* find(uint32_t id);

  SharedMemory memory_;
  int side_;
  PrivateFd bell_;
  ShmQueue& in_;
  ShmQueue& out_;

  uint32_t taken_ = 0;
  std::unordered_map<uint32_t, ShmLink*> links_;
  std::pair<uint32_t, ShmLink*> last_found_{};
  bool peer_gone_ = false;
  std::atomic<bool> any_blocked_ = false;

  alignas(64) Mutex posting_;  // Guards the rest. Nothing is locked under it.
  uint32_t posted_ = 0;
  uint32_t taken_by_peer_ = 0;
  std::set<uint32_t> blocked_;
};

}  // namespace ibwsd
