#pragma once

#include <set>
#include <unordered_map>

#include "provider/runtime/deferred_wake.hpp"
#include "provider/support/shared_memory.hpp"
#include "provider/transport/shm/shm_queue.hpp"

namespace ibwsd {

class ShmLink;

// Carries the events of all the shared-memory links between two processes. It has a queue of events
// each way. Their line, which ShmPeer reads, wakes the service thread and passes WakeSockets.
class ShmChannel {
 public:
  static constexpr size_t kMemorySize = 2 * sizeof(ShmQueue);

  // The two processes take different sides, 0 and 1. `events_taken` is the hub's count.
  ShmChannel(SharedMemory memory, int side, std::shared_ptr<const PrivateFd> line,
             uint64_t& events_taken);

  int side() const { return side_; }
  // For the service thread. See PeerWaker::adopt().
  bool adopt_wake_socket(int index, PrivateFd socket) {
    return waker_->adopt(index, std::move(socket));
  }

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
  // After a post of data. `route` names those who want to be woken for it.
  void wake_sleepers(const std::atomic<WakeMask>& route) {
    if (const WakeMask sleepers = out_.sleepers.load(); sleepers != 0) [[unlikely]] {
      wake(sleepers & route.load());
    }
  }
  // Wakes the peer's service thread, unless that has been done since it last looked.
  [[gnu::noinline]] void wake_service();
  // Gives the peer those of this process's WakeSockets that it lacks.
  void introduce(WakeMask sockets) {
    if (const WakeMask unknown = sockets & ~introduced_.load(std::memory_order_relaxed))
        [[unlikely]] {
      pass_sockets(unknown);
    }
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
    if (any_blocked_.load()) [[unlikely]] {
      unblock();
    }
  }
  void arm(Armed level) {
    if (in_.armed.load() != level) {
      in_.armed = level;
    }
  }
  void show_sleepers(WakeMask sockets, bool asleep) {
    shown_asleep_ = asleep ? shown_asleep_ | sockets : shown_asleep_ & ~sockets;
    if (const WakeMask shown = in_.sleepers.load() & sockets; asleep && shown != sockets) {
      in_.sleepers |= sockets;
    } else if (!asleep && shown != 0) {
      in_.sleepers &= ~sockets;
    }
  }
  // Those of the sleeping sockets that the peer has woken.
  WakeMask woken_by_peer() const {
    return shown_asleep_ != 0 ? shown_asleep_ & ~in_.sleepers.load() & ~WakeSocket::broken() : 0;
  }
  void drain();
  bool peer_gone() const { return peer_gone_; }
  void on_peer_gone();

 private:
  bool has_event() const {
    return in_.entries[taken_ % ShmQueue::kDepth].number.load() == taken_ + 1;
  }
  void wake_peer(bool urgent) {
    const Armed armed = out_.armed.load();
    if (armed == Armed::kForAll || (urgent && armed != Armed::kNo)) [[unlikely]] {
      wake_service();
    }
  }
  [[gnu::noinline]] void wake(WakeMask whom);
  [[gnu::noinline]] void pass_sockets(WakeMask sockets);
  [[gnu::noinline]] bool find_room(uint32_t link) REQUIRES(posting_);
  [[gnu::noinline]] void unblock();
  void deliver(uint32_t most);
  ShmLink* find(uint32_t id);

  SharedMemory memory_;
  int side_;
  std::shared_ptr<PeerWaker> waker_;
  ShmQueue& in_;
  ShmQueue& out_;
  uint64_t& events_taken_;

  uint32_t taken_ = 0;
  std::unordered_map<uint32_t, ShmLink*> links_;
  std::pair<uint32_t, ShmLink*> last_found_{};
  bool peer_gone_ = false;
  WakeMask shown_asleep_ = 0;
  std::atomic<WakeMask> introduced_ = 0;
  std::atomic<bool> any_blocked_ = false;

  alignas(64) Mutex posting_{LockRank::kTransport};
  uint32_t posted_ GUARDED_BY(posting_) = 0;
  uint32_t taken_by_peer_ GUARDED_BY(posting_) = 0;
  std::set<uint32_t> blocked_ GUARDED_BY(posting_);
  uint32_t last_unblocked_ GUARDED_BY(posting_) = 0;
};

}  // namespace ibwsd
