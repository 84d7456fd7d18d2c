#include "preload/epoll_set.hpp"

namespace ibwsd {

int EpollInterestList::control(int operation, int fd, OpenFile& file, const epoll_event& event) {
  const std::shared_ptr<Socket>& socket = file.socket;
  const Key key{fd, socket.get()};
  EpollLock lock(set_);
  auto found = entries_.find(key);
  if (found == entries_.end() && operation == EPOLL_CTL_ADD && !socket->passthrough()) {
    lock.unlock();
    Descriptors::join_epoll_set(file, set_.shared_from_this());
    add_entry(fd, socket);
    lock.lock();
    found = entries_.find(key);
  } else if (found != entries_.end() &&
             (set_.sharing.inherited() ||
              (operation == EPOLL_CTL_ADD && !found->second->intercepted))) {
    const EpollEntry::Ref entry = found->second;
    lock.unlock();
    set_.sharing.inherited() ? set_.sharing.adopt(*entry) : socket->ownership.take();
    lock.lock();
    found = entries_.find(key);
  }
  if (found != entries_.end() && (found->second->listed || operation == EPOLL_CTL_ADD)) {
    const int result = change(operation, *found->second, event);
    const EpollEntry::Ref may_be_ready = found->second->listed ? found->second->queued : nullptr;
    lock.unlock();
    if (operation != EPOLL_CTL_MOD) {
      socket->watchers.on_listening_changed();
    }
    if (may_be_ready) {
      announce_change(*may_be_ready, operation == EPOLL_CTL_ADD);
    }
    return result;
  }
  lock.unlock();
  return set_.kernel.control(operation, fd, event);
}

void EpollInterestList::adopt(int fd, OpenFile& file, const epoll_event& event) {
  Descriptors::join_epoll_set(file, set_.shared_from_this());
  add_entry(fd, file.socket);
  EpollLock lock(set_);
  EpollEntry& entry = *entries_.at({fd, file.socket.get()});
  entry.event = event;
  list(entry, true);
  lock.unlock();
  file.socket->watchers.on_listening_changed();
}

// As on Linux, a change wakes a thread only if the entry is ready.
void EpollInterestList::announce_change(EpollEntry& entry, bool added) {
  EpollLock lock(set_);
  if (!set_.sleepers.any_follows_links() && !set_.exposure.is_exposed()) {
    return;
  }
  if (added) {
    // What came before the link was routed to this set has woken nobody.
    lock.unlock();
    Progress::arm_and_drain();
    lock.lock();
  }
  if (set_.ready.look_at(entry) != 0) {
    set_.ready.enqueue(entry);
  }
}

void EpollInterestList::add_entry(int fd, const std::shared_ptr<Socket>& socket) {
  const auto entry = std::make_shared<EpollEntry>(set_.shared_from_this(), fd, socket);
  socket->watchers.watch(*entry, kAnyEvent);
  const bool is_first = [&] {
    const SocketLock socket_held(*socket);
    const EpollLock lock(set_);
    entry->intercepted = socket->stream() != nullptr;
    set_.waits.on_new_queue(socket->link.queue());
    return entries_.try_emplace({fd, socket.get()}, entry).second;
  }();
  if (!is_first) {
    socket->watchers.unwatch(*entry);
  }
}

int EpollInterestList::change(int operation, EpollEntry& entry, const epoll_event& event) {
  const bool adds = operation == EPOLL_CTL_ADD;
  if (adds && entry.listed) {
    return -EEXIST;
  }
  // The call came by the entry's number, so that names the socket again.
  if (entry.kernel_fd == EpollEntry::kNoNumber) {
    entry.kernel_fd = entry.fd;
  }
  if (operation == EPOLL_CTL_DEL) {
    const int result = entry.intercepted ? 0 : set_.kernel.control(operation, entry);
    list(entry, false);
    return result;
  }
  const bool exclusive = ((event.events | entry.event.events) & EPOLLEXCLUSIVE) != 0;
  if (!adds && (operation != EPOLL_CTL_MOD || exclusive)) {
    return -EINVAL;
  }
  // The kernel would do nothing, unless another process has changed the set.
  if (!adds && !set_.sharing.shared() && event.events == entry.event.events &&
      event.data.u64 == entry.event.data.u64 && (event.events & (EPOLLET | EPOLLONESHOT)) == 0) {
    return 0;
  }
  const epoll_event before = std::exchange(entry.event, event);
  entry.armed = true;
  // Even if it is intercepted: after fork, all processes must know it by one tag.
  if (entry.one_shot()) {
    set_.kernel.give_tag(entry);
  }
  // An exclusive entry passes through the kernel's set even if it is intercepted, for its checks.
  if (!entry.intercepted || exclusive) {
    if (const int result = set_.kernel.control(operation, entry); result != 0) {
      entry.event = before;
      return result;
    }
    if (entry.intercepted) {
      set_.kernel.control(EPOLL_CTL_DEL, entry);
    }
  }
  if (adds) {
    list(entry, true);
  }
  set_.ready.add(entry);
  return 0;
}

void EpollInterestList::list(EpollEntry& entry, bool listed) {
  entry.listed = listed;
  entry.in_use.store(listed, std::memory_order_relaxed);
  if (entry.intercepted) {
    count_intercepted(listed);
  }
  if (!listed) {
    entry.event = {};
    entry.kernel_fd = entry.fd;
    set_.kernel.drop_tag(entry);
  }
}

void EpollInterestList::count_intercepted(bool one_more) {
  intercepted_ += one_more ? 1 : -1;
  set_.waits.on_intercepted_changed();
  // A thread that waits with nothing intercepted does not look after the links.
  if (one_more) {
    using enum EpollSleepers::Whom;
    set_.sleepers.rouse(intercepted_ == 1 ? kAll : kInKernel);
  }
}

void EpollInterestList::place(EpollEntry& entry, bool intercepted) {
  if (std::exchange(entry.intercepted, intercepted) != intercepted && entry.listed) {
    set_.kernel.control(intercepted ? EPOLL_CTL_DEL : EPOLL_CTL_ADD, entry);
    set_.kernel.count_move();
    count_intercepted(intercepted);
    set_.ready.enqueue(entry);
  }
}

bool EpollInterestList::release_number(const Key& key, Number number) {
  const EpollLock lock(set_);
  const auto found = entries_.find(key);
  if (found == entries_.end() || !found->second->listed || found->second->kernel_fd != key.first) {
    return false;
  }
  // An entry that this process has left alone is the parent's, which still has the number.
  EpollEntry& entry = *found->second;
  if (number == Number::kClosed || !entry.in_use) {
    entry.kernel_fd = EpollEntry::kNoNumber;
  }
  return entry.in_use;
}

bool EpollInterestList::renumber(const Key& key, int duplicate) {
  const EpollLock lock(set_);
  const auto found = entries_.find(key);
  if (found == entries_.end() || !found->second->in_use) {
    return true;
  }
  EpollEntry& entry = *found->second;
  if (entry.intercepted) {
    entry.kernel_fd = duplicate;
    return true;
  }
  if (set_.kernel.control(EPOLL_CTL_DEL, entry) != 0) {
    return false;
  }
  entry.kernel_fd = duplicate;
  set_.kernel.count_move();
  return set_.kernel.control(EPOLL_CTL_ADD, entry) == 0;
}

void EpollInterestList::erase(EpollEntry& entry) {
  if (entry.listed) {
    list(entry, false);
  }
  set_.kernel.drop_tag(entry);
  entries_.erase({entry.fd, entry.socket.get()});
}

std::vector<EpollEntry::Ref> EpollInterestList::all() {
  std::vector<EpollEntry::Ref> all;
  const EpollLock lock(set_);
  for (const auto& [key, entry] : entries_) {
    all.push_back(entry);
  }
  return all;
}

void EpollInterestList::after_fork_in_child() {
  for (const auto& [key, entry] : entries_) {
    entry->intercepted = entry->is_ours_to_report();
    entry->in_use = false;
  }
}

}  // namespace ibwsd
