#include "preload/provisional_sockets.hpp"

#include "preload/epoll_set.hpp"
#include "preload/vfork_parent.hpp"
#include "provider/engine.hpp"
#include "provider/listener.hpp"

namespace ibwsd {
namespace {

constinit Mutex spare_mutex{LockRank::kFreeFiles};
// They are reused and never freed, so that a look-up needs no lock.
constinit OpenFile* spare_files GUARDED_BY(spare_mutex) = nullptr;
constinit std::atomic<int> forks_in_progress = 0;

ProvisionalFile& take_spare() {
  const Guard guard(spare_mutex);
  return spare_files != nullptr
             ? static_cast<ProvisionalFile&>(*std::exchange(spare_files, spare_files->next))
             : *new ProvisionalFile;
}

void keep_spare(ProvisionalFile& file) {
  const Guard guard(spare_mutex);
  file.next = std::exchange(spare_files, &file);
}

void forget(int fd, ProvisionalFile& file) {
  file.provisional.close();
  Descriptors::remove_provisional(fd);
  keep_spare(file);
}

// No other thread sees the Socket before it is in its epoll set.
Pin replace_with_socket(int fd, ProvisionalFile& file) {
  Pin promoted =
      Descriptors::make_file({.socket = file.provisional.promote(Engine::socket_host())});
  if (file.epoll_set != ProvisionalFile::kNoSet) {
    const Pin set =
        Descriptors::is_epoll(file.epoll_set) ? Descriptors::pin(file.epoll_set) : Pin();
    if (!set || !set->epoll) {
      return {};
    }
    set->epoll->interest.adopt(fd, *promoted, file.interest);
  }
  promoted.update_hint();
  Descriptors::replace_provisional(fd, *promoted);
  return promoted;
}

Pin promote_locked(int fd, ProvisionalFile& file) {
  try {
    if (Pin promoted = replace_with_socket(fd, file)) {
      keep_spare(file);
      return promoted;
    }
  } catch (const std::bad_alloc&) {
    // Its peer gets no answer, as from a program without the library.
  }
  forget(fd, file);
  return {};
}

}  // namespace

std::optional<int> ProvisionalSockets::control(int set, int operation, int fd, epoll_event event) {
  return serve(fd, [&](ProvisionalFile& file) -> std::optional<int> {
    const bool is_its_set = file.epoll_set == ProvisionalFile::kNoSet ? Descriptors::is_epoll(set)
                                                                      : file.epoll_set == set;
    // The library has to follow the state of these.
    if (!is_its_set || (event.events & (EPOLLONESHOT | EPOLLEXCLUSIVE)) != 0) {
      return std::nullopt;
    }
    if (real::epoll_ctl.get()(set, operation, fd, &event) != 0) {
      return -errno;
    }
    file.epoll_set = operation == EPOLL_CTL_DEL ? ProvisionalFile::kNoSet : set;
    file.interest = event;
    return 0;
  });
}

bool ProvisionalSockets::add(int fd, bool nonblocking, auto begin) {
  if (!ProvisionalSocket::is_wanted()) {
    return false;
  }
  Descriptors::drop_stale(fd);
  ProvisionalFile& file = take_spare();
  const Guard guard(file.mutex);
  if (!Descriptors::add_provisional(fd, file, forks_in_progress)) {
    keep_spare(file);
    return false;
  }
  file.epoll_set = ProvisionalFile::kNoSet;
  file.provisional.open(fd, nonblocking);
  const bool begun = begin(file.provisional);
  if (!begun) {
    forget(fd, file);
  }
  return begun;
}

bool ProvisionalSockets::add(int fd, bool nonblocking) {
  return add(fd, nonblocking, [](ProvisionalSocket& /*socket*/) { return true; });
}

// An RDMA request finds only a Socket. Either it sees this one, or this call sees it wait.
bool ProvisionalSockets::add_accepted(int fd, bool nonblocking, const Endpoint& peer,
                                      const std::shared_ptr<Listener>& listener) {
  const bool added = add(
      fd, nonblocking, [&](ProvisionalSocket& socket) { return socket.on_accept(peer, listener); });
  Engine* const engine = Engine::running();
  if (added && engine != nullptr && listener->holds_cm_listener() &&
      engine->rdma_transport().request_queue().call_when_one_waits(promote_all)) {
    promote(fd);
  }
  return added;
}

bool ProvisionalSockets::remove(int fd) {
  ProvisionalFile* const file = find(fd);
  if (file == nullptr) {
    return false;
  }
  const Guard guard(file->mutex);
  const bool is_there = find(fd) == file;
  if (is_there) {
    forget(fd, *file);
  }
  return is_there;
}

void ProvisionalSockets::promote(int fd) {
  const auto promote_here = [fd] {
    ProvisionalFile* const file = find(fd);
    if (file == nullptr) {
      return;
    }
    Lock lock(file->mutex);
    const Pin promoted = find(fd) == file ? promote_locked(fd, *file) : Pin();
    lock.unlock();
    if (promoted) {
      promoted->socket->offload.after_promotion();
    }
  };
  on_own_stack([&] {
    if (Descriptors::are_borrowed()) {
      VforkParent::ask([&](const VforkParent::Send& /*send*/) { promote_here(); });
    } else {
      promote_here();
    }
  });
}

void ProvisionalSockets::promote_all() {
  Descriptors::each_provisional(promote);
}

void ProvisionalSockets::before_fork() {
  ++forks_in_progress;
  promote_all();
}

void ProvisionalSockets::after_fork(bool in_child) {
  in_child ? forks_in_progress = 0 : --forks_in_progress;
}

void ProvisionalSockets::lock_spares() NO_THREAD_SAFETY_ANALYSIS {
  spare_mutex.lock();
}

// A thread that had found a file just before it became a spare may hold its lock.
void ProvisionalSockets::unlock_spares(bool in_child) NO_THREAD_SAFETY_ANALYSIS {
  for (OpenFile* file = spare_files; in_child && file != nullptr; file = file->next) {
    static_cast<ProvisionalFile*>(file)->mutex.reset();
  }
  in_child ? spare_mutex.reset() : spare_mutex.unlock();
}

}  // namespace ibwsd
