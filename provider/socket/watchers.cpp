#include "provider/socket/socket.hpp"
#include "provider/support/cancellation.hpp"

namespace ibwsd {

void Watchers::watch(Watcher& watcher, uint32_t events) {
  const SocketLock lock(socket_);
  socket_.ownership.acquire();
  add(watcher, events);
  // Another holder may have taken the socket before it could know of the watcher.
  socket_.ownership.acquire();
}

void Watchers::unwatch(Watcher& watcher) {
  const SocketLock lock(socket_);
  remove(watcher);
}

void Watchers::on_listening_changed() {
  const SocketLock lock(socket_);
  if (announce()) {
    socket_.ownership.acquire();
  }
}

std::shared_ptr<ShmFutex> Watchers::futex() {
  const SocketLock lock(socket_);
  return socket_.link.futex();
}

void Watchers::add(Watcher& watcher, uint32_t events, Wait wait) {
  entries_.push_back({&watcher, events, wait});
  ever_had_one_ = true;
  announce();
}

void Watchers::remove(Watcher& watcher) {
  const auto found = std::ranges::find(entries_, &watcher, &Entry::watcher);
  if (found != entries_.end()) {
    *found = entries_.back();
    entries_.pop_back();
    announce();
  }
}

bool Watchers::announce() {
  if (PeerLink* link = socket_.link.get(); link != nullptr && link->wakes_directly()) {
    WakeMask whom = 0;
    for (const auto& entry : entries_) {
      whom |= entry.watcher->listens() ? entry.watcher->wake_mask() : 0;
    }
    link->route_wakes(whom);
  }
  const bool counts = socket_.ownership.shared() && !socket_.teardown.exiting();
  const Wait wait = counts ? longest_wait() : Wait::kNone;
  socket_.ownership.set_wait(wait);
  return wait != Wait::kNone;
}

void Watchers::on_interception(bool intercepted) {
  for (const auto& entry : entries_) {
    entry.watcher->on_interception(intercepted);
  }
}

void Watchers::on_new_link() {
  announce();
  for (const auto& entry : entries_) {
    entry.watcher->on_new_link();
  }
}

Watchers::Wait Watchers::longest_wait() const {
  Wait longest = Wait::kNone;
  for (const Entry& entry : entries_) {
    longest = std::max(longest, entry.watcher->listens() ? entry.wait : Wait::kNone);
  }
  return longest;
}

bool Watchers::await(Deadline deadline, const std::function<bool()>& done) {
  const NoCancellation no_cancellation;
  Waiter& waiter = Waiter::current();
  ++awaiting_;
  const Finally leave([&]() SOCKET_LOCKED {
    remove(waiter);
    --awaiting_;
  });
  socket_.sync();
  waiter.be_woken_by(nullptr);
  add(waiter, kAnyEvent);
  for (waiter.reset(); !done() && Clock::now() < deadline; waiter.reset()) {
    // Some of these states are reached without an event: the kernel's acknowledgement of a byte.
    const Deadline next_look = std::min(deadline, Clock::now() + Stream::kTick);
    socket_.unlocked([&] {
      waiter.wait({}, {.deadline = next_look,
                       .on_links = true,
                       .queues = socket_.link.queue(),
                       .interruptible = false});
    });
  }
  return done();
}

void Watchers::close() {
  for (const auto& entry : std::exchange(entries_, {})) {
    entry.watcher->on_closed();
  }
  announce();
}

void Watchers::after_fork_in_child() {
  awaiting_ = 0;
  std::erase_if(entries_, [](const auto& entry) { return !entry.watcher->survives_fork(); });
}

}  // namespace ibwsd
