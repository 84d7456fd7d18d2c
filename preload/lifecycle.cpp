#include "preload/lifecycle.hpp"

#include <pthread.h>

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/epoll_set.hpp"
#include "preload/faults.hpp"
#include "preload/set_wait.hpp"
#include "preload/staging_pipe.hpp"
#include "preload/withdrawal.hpp"
#include "provider/engine.hpp"
#include "provider/transport/rdma/verbs/fork_safety.hpp"

namespace ibwsd {
namespace {

// Stays false for the fork of a crash handler that interrupted the library, whose locks are held.
[[gnu::tls_model("initial-exec")]] constinit thread_local bool program_forks = false;

std::vector<OwnerRecord> make_records(size_t count) {
  try {
    return count > 0 ? OwnerRecord::create(count) : std::vector<OwnerRecord>();
  } catch (const std::bad_alloc&) {
    return {};
  }
}

// False if a connection has no record by which the child could take it over.
bool lock_for_fork(bool last_try) {
  Engine::before_fork();
  Descriptors::before_fork();
  size_t unshared = 0;
  Descriptors::each_at_fork([&](const OpenFile& file) {
    if (file.connection) {
      file.connection->mutex().lock();
      unshared += file.connection->needs_share() ? 1 : 0;
    }
  });
  std::vector<OwnerRecord> shares = make_records(unshared);
  const bool shares_all = shares.size() == unshared;
  Descriptors::each_at_fork([&](const OpenFile& file) {
    if (file.connection && (shares_all || last_try)) {
      file.connection->before_fork(shares);
    }
  });
  Descriptors::each_at_fork([](const OpenFile& file) {
    if (file.epoll) {
      file.epoll->before_fork();
    }
  });
  stats::before_fork();
  note_mappings_before_fork();
  return shares_all;
}

void unlock_after_fork(bool in_child) {
  reserve_mappings_after_fork(in_child);
  stats::after_fork(in_child);
  Descriptors::each_at_fork([&](const OpenFile& file) {
    if (file.connection) {
      in_child ? file.connection->after_fork_in_child() : file.connection->mutex().unlock();
    } else if (file.epoll) {
      file.epoll->after_fork(in_child);
    }
  });
  Descriptors::after_fork(in_child);
  if (!in_child) {
    return Engine::after_fork_in_parent();
  }
  Withdrawal::after_fork_in_child();
  StagingPipe::forget_after_fork();
  SetWait::forget_after_fork();
  Engine::after_fork_in_child();
  for (const Pin& file : Descriptors::pin_all()) {
    if (file->connection) {
      file->connection->report_after_fork();
    }
  }
}

}  // namespace

void before_fork() {
  program_forks = !this_thread.inside && !Withdrawal::binds_children() && Descriptors::owned_here();
  if (program_forks) {
    this_thread.inside = true;
    on_own_stack([] {
      if (!lock_for_fork(false)) {
        unlock_after_fork(false);
        return_all_sockets();
        lock_for_fork(true);
      }
    });
  }
}

void after_fork(bool in_child) {
  if (program_forks) {
    enter([&] { unlock_after_fork(in_child); });
  }
}

void follow_forks() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    pthread_atfork(
        before_fork, [] { after_fork(false); }, [] { after_fork(true); });
  });
}

bool has_sockets() {
  return Descriptors::any() && !this_thread.inside && Descriptors::belong_to_this_process();
}

void before_exit() {
  if (has_sockets()) {
    enter([] { Parting{Farewell::kExit}; });
  }
}

void before_spawn() {
  restore_programs_mask();
  if (has_sockets()) {
    enter(return_inheritable_sockets);
  }
}

void return_all_sockets() {
  for (const Pin& file : Descriptors::pin_all()) {
    const bool is_anothers = file.tracked_socket() != nullptr && file->connection->held_elsewhere();
    return_to_kernel(file, is_anothers ? Connection::Use::kPossible : Connection::Use::kMeant);
  }
}

Parting::Parting(Farewell kind) {
  Services::take_turn();
  if (Engine* engine = Engine::running()) {
    engine->leave_listeners();
    connections_ = engine->services().intercepted();
  }
  // The plain ones too: the service thread may be about to engage them.
  for (const Pin& file : Descriptors::pin_all()) {
    if (file->connection && (file->connection->shared() || !file->connection->settled())) {
      connections_.push_back(file->connection);
    }
  }
  std::ranges::sort(connections_);
  connections_.erase(std::unique(connections_.begin(), connections_.end()), connections_.end());
  for (const auto& connection : connections_) {
    connection->start_parting(kind);
  }
  const Deadline deadline = Clock::now() + std::chrono::seconds(1);
  for (const auto& connection : connections_) {
    connection->finish_parting(deadline);
  }
}

void Parting::cancel() {
  for (const auto& connection : connections_) {
    connection->cancel_parting();
  }
}

void return_inheritable_sockets() {
  for (const Pin& file : Descriptors::pin_all()) {
    if (file.tracked_socket() == nullptr) {
      continue;
    }
    const std::vector<int> descriptors = Descriptors::descriptors_of(*file);
    if (std::any_of(descriptors.begin(), descriptors.end(),
                    [](int fd) { return fcntl(fd, F_GETFD) == 0; })) {
      return_to_kernel(file, Connection::Use::kPossible);
    }
  }
}

}  // namespace ibwsd
