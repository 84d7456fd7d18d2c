#include "preload/fork_handlers.hpp"

#include <pthread.h>

#include "preload/dormant_sockets.hpp"
#include "preload/entry.hpp"
#include "preload/epoll_set.hpp"
#include "preload/lifecycle.hpp"
#include "preload/provisional_sockets.hpp"
#include "preload/set_wait.hpp"
#include "preload/staging_pipe.hpp"
#include "preload/vfork_parent.hpp"
#include "preload/withdrawal.hpp"
#include "provider/engine.hpp"
#include "provider/socket/known_peers.hpp"
#include "provider/support/ring_budget.hpp"
#include "provider/support/runtime_directory.hpp"
#include "provider/transport/rdma/verbs/fork_safety.hpp"
#include "provider/transport/shm/shm_refusals.hpp"

namespace ibwsd {
namespace {

// Stays false for the fork of a crash handler that interrupted the library, whose locks are held.
[[gnu::tls_model("initial-exec")]] constinit thread_local bool program_forks = false;
// Under the descriptor table's lock: there was no memory for the OwnerRecords.
constinit bool records_are_lacking = false;
[[gnu::tls_model("initial-exec")]] constinit thread_local bool last_try = false;

template <auto kPart>
void each(auto visit) {
  Descriptors::each_at_fork([&](const OpenFile& file) {
    if (file.*kPart) {
      visit(*(file.*kPart));
    }
  });
}

void lock_sockets() {
  size_t needed = 0;
  each<&OpenFile::socket>([&](Socket& socket) NO_THREAD_SAFETY_ANALYSIS {
    socket.mutex.lock();
    needed += socket.ownership.needs_record() ? 1 : 0;
  });
  std::vector<OwnerRecord> records = Descriptors::make_records(needed);
  records_are_lacking = records.size() < needed;
  if (!records_are_lacking || last_try) {
    DormantSockets::count_child();
    each<&OpenFile::socket>(
        [&](Socket& socket) NO_THREAD_SAFETY_ANALYSIS { socket.ownership.before_fork(records); });
  }
}

void unlock_sockets(bool in_child) {
  each<&OpenFile::socket>([&](Socket& socket) NO_THREAD_SAFETY_ANALYSIS {
    in_child ? socket.after_fork_in_child() : socket.mutex.unlock();
  });
}

void lock_epoll_sets() {
  each<&OpenFile::epoll>([](EpollSet& set) { set.sharing.before_fork(); });
}

void unlock_epoll_sets(bool in_child) {
  each<&OpenFile::epoll>([&](EpollSet& set) { set.sharing.after_fork(in_child); });
}

void show_inherited_sockets() {
  for (const Pin& file : Descriptors::pin_all_but_dormant()) {
    if (file->socket) {
      file->socket->stats.reopen_after_fork();
    }
    if (file->listener) {
      stats::show_process();
    }
  }
}

struct ForkHandler {
  void (*before)() = nullptr;
  void (*after)(bool in_child) = nullptr;
  void (*in_child)() = nullptr;
  // As `in_child`, for state that belongs to one process. It also runs when the library withdraws.
  void (*forget)() = nullptr;
};

// As with pthread_atfork, `before` runs from the last row up, which is the order of the lock ranks,
// and the others run from the first row down.
constexpr std::array kHandlers{
    ForkHandler{.before = note_mappings_before_fork, .after = reserve_mappings_after_fork},
    ForkHandler{.before = ProcessStart::before_fork, .in_child = ProcessStart::after_fork_in_child},
    ForkHandler{.before = stats::before_fork,
                .after = stats::after_fork,
                .forget = stats::forget_after_fork},
    ForkHandler{.before = lock_epoll_sets, .after = unlock_epoll_sets},
    ForkHandler{.before = lock_sockets, .after = unlock_sockets},
    ForkHandler{.before = ProvisionalSockets::lock_spares,
                .after = ProvisionalSockets::unlock_spares},
    ForkHandler{.before = Descriptors::before_fork, .after = Descriptors::after_fork},
    ForkHandler{.before = DormantSockets::before_fork, .after = DormantSockets::after_fork},
    ForkHandler{.before = Engine::before_fork, .after = Engine::after_fork},
    ForkHandler{.before = ProvisionalSockets::before_fork, .after = ProvisionalSockets::after_fork},
    ForkHandler{.in_child = Withdrawal::after_fork_in_child},
    ForkHandler{.in_child = OwnerRecord::after_fork_in_child},
    ForkHandler{.before = Ticket::on_child_started},
    ForkHandler{.forget = VforkParent::forget_after_fork},
    ForkHandler{.forget = HolderSearch::forget_after_fork},
    ForkHandler{.in_child = SetWait::forget_after_fork},
    ForkHandler{.forget = StagingPipe::forget_after_fork},
    ForkHandler{.forget = Progress::forget_after_fork},
    ForkHandler{.forget = Services::forget_after_fork},
    ForkHandler{.forget = KernelTrials::forget_after_fork},
    ForkHandler{.forget = KnownPeers::forget_after_fork},
    ForkHandler{.forget = Waiter::forget_after_fork},
    ForkHandler{.forget = WakeSocket::forget_after_fork},
    ForkHandler{.forget = PeerWaker::forget_after_fork},
    ForkHandler{.forget = runtime_directory::forget_after_fork},
    ForkHandler{.forget = SpinLimiter::forget_after_fork},
    ForkHandler{.forget = RingBudget::forget_after_fork},
    ForkHandler{.in_child = shm_refusals::forget_after_fork},
    // Held open, they would keep listeners, queue pairs and closed sockets alive.
    ForkHandler{.forget = close_private_after_fork},
    // Only now may the child open a descriptor.
    ForkHandler{.in_child = show_inherited_sockets},
};

void call(auto* handler, auto... arguments) {
  if (handler != nullptr) {
    handler(arguments...);
  }
}

// A shell's child may start any program. If that needed a relay, the shell would lose the stream.
void relay_standard_streams() {
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    try {
      if (const Pin file = Descriptors::pin(fd);
          file.tracked_socket() != nullptr && file->socket->teardown.needs_relay()) {
        return_to_kernel(file, "fork, with the socket as a standard stream");
      }
    } catch (const std::bad_alloc&) {
      return;
    }
  }
}

void lock_all() {
  const RankCheck::Fork holds_many_of_a_rank;
  std::for_each(kHandlers.rbegin(), kHandlers.rend(), [](const auto& row) { call(row.before); });
}

void unlock_all(bool in_child) {
  for (const ForkHandler& row : kHandlers) {
    call(row.after, in_child);
    if (in_child) {
      call(row.in_child);
      call(row.forget);
    }
  }
}

}  // namespace

// A socket with no record could not be taken over by the child, so the kernel gets it first.
void before_fork() {
  program_forks = !this_thread.inside && !Withdrawal::binds_children() && Descriptors::owned_here();
  if (program_forks) {
    this_thread.inside = true;
    on_own_stack([] {
      relay_standard_streams();
      last_try = false;
      lock_all();
      if (records_are_lacking) {
        unlock_all(false);
        return_all_sockets("fork, with no memory to share the socket");
        last_try = true;
        lock_all();
      }
    });
  }
}

void after_fork(bool in_child) {
  if (program_forks) {
    enter([&] { unlock_all(in_child); });
  }
}

void drop_process_state() {
  for (const ForkHandler& row : kHandlers) {
    call(row.forget);
  }
}

void follow_forks() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    pthread_atfork(
        before_fork, [] { after_fork(false); }, [] { after_fork(true); });
  });
}

}  // namespace ibwsd
