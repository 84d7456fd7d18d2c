#include "provider/transport/shm/shm_channel.hpp"

#include <bit>

#include "provider/support/cancellation.hpp"
#include "provider/support/local_socket.hpp"
#include "provider/transport/shm/shm_link.hpp"

namespace ibwsd {

using Queues = std::array<ShmQueue, 2>;

ShmChannel::ShmChannel(SharedMemory memory, int side, std::shared_ptr<const PrivateFd> line,
                       uint64_t& events_taken)
    : memory_(std::move(memory)),
      side_(side),
      waker_(std::make_shared<PeerWaker>(std::move(line))),
      in_(memory_.as<Queues>()[side]),
      out_(memory_.as<Queues>()[1 - side]),
      events_taken_(events_taken) {}

void ShmChannel::wake_service() {
  if (out_.armed.exchange(Armed::kNo) != Armed::kNo) {
    DeferredWake::wake(waker_, kWakeService);
  }
}

// The bit of a socket that this process lacks stays set, so that the peer wakes that sleeper
// itself.
void ShmChannel::wake(WakeMask whom) {
  const WakeMask known = whom & waker_->known();
  if (const WakeMask due = known != 0 ? out_.sleepers.fetch_and(~known) & known : 0) {
    DeferredWake::wake(waker_, due);
  }
  if (known != whom) {
    wake_service();
  }
}

// Each goes with one byte, its number. One that finds the line full goes with the next route.
void ShmChannel::pass_sockets(WakeMask sockets) {
  const NoCancellation no_cancellation;
  for (sockets &= ~introduced_.fetch_or(sockets); sockets != 0; sockets &= sockets - 1) {
    const int index = std::countr_zero(sockets);
    if (!send_with_fds(waker_->service(), std::array{static_cast<std::byte>(index)},
                       {WakeSocket::end_for_peers(index)}) &&
        errno == EAGAIN) {
      introduced_ &= ~(WakeMask{1} << index);
    }
  }
}

bool ShmChannel::find_room(uint32_t link) {
  taken_by_peer_ = out_.taken.load(std::memory_order_acquire);
  if (posted_ - taken_by_peer_ < ShmQueue::kDepth) {
    return true;
  }
  blocked_.insert(link);
  any_blocked_ = true;
  out_.writer_waits = 1;
  wake_peer(true);
  return false;
}

// The links take turns, and only while there is room: thousands may wait for a few hundred entries.
void ShmChannel::unblock() {
  Lock lock(posting_);
  for (size_t left = blocked_.size(); left > 0 && posted_ - out_.taken.load() < ShmQueue::kDepth;
       --left) {
    const auto next = blocked_.upper_bound(last_unblocked_);
    const uint32_t id = last_unblocked_ =
        blocked_.extract(next != blocked_.end() ? next : blocked_.begin()).value();
    const Unlocked unlocked(posting_);
    if (ShmLink* link = find(id)) {
      link->on_room();
    } else {
      tell_closed(id);
    }
  }
  any_blocked_ = !blocked_.empty();
  if (any_blocked_ && out_.writer_waits.load() == 0) {
    out_.writer_waits = 1;
    wake_peer(true);
  }
}

void ShmChannel::tell_closed(uint32_t link) {
  post({.link = link, .kind = ShmEvent::Kind::kClosed});
}

void ShmChannel::add(uint32_t id, ShmLink& link) {
  links_[id] = &link;
  last_found_ = {};
  if (peer_gone_) {
    link.on_peer_gone();
  }
}

void ShmChannel::remove(uint32_t id) {
  links_.erase(id);
  last_found_ = {};
}

ShmLink* ShmChannel::find(uint32_t id) {
  if (last_found_.first != id) {
    const auto found = links_.find(id);
    last_found_ = {id, found != links_.end() ? found->second : nullptr};
  }
  return last_found_.second;
}

void ShmChannel::deliver(uint32_t most) {
  const uint32_t end = taken_ + most;
  do {
    const ShmEvent event = in_.entries[taken_++ % ShmQueue::kDepth].event;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    ++events_taken_;
    if (ShmLink* link = find(event.link)) [[likely]] {
      link->on_event(event);
    }
  } while (taken_ != end && has_event());
  in_.taken.store(taken_, std::memory_order_release);
}

void ShmChannel::drain() {
  const bool writer_waits = in_.writer_waits.load() != 0 && in_.writer_waits.exchange(0) != 0;
  take(ShmQueue::kDepth);
  if (writer_waits) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    wake_peer(true);
  }
}

void ShmChannel::on_peer_gone() {
  peer_gone_ = true;
  for (const auto& [id, link] : links_) {
    link->on_peer_gone();
  }
}

}  // namespace ibwsd
