#include "preload/lifecycle.hpp"

#include <pthread.h>

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/epoll_set.hpp"
#include "preload/staging_pipe.hpp"
#include "provider/cm/engine.hpp"
#include "provider/fabric/fork_safety.hpp"

namespace ibwsd {
namespace {

// Stays false for the fork of a crash handler that interrupted the library, whose locks are held.
[[gnu::tls_model("initial-exec")]] constinit thread_local bool program_forks = false;

void before_fork() {
  program_forks = !this_thread.inside;
  if (!program_forks) {
    return;
  }
  this_thread.inside = true;
  Engine::before_fork();
  Descriptors::before_fork();
  size_t unshared = 0;
  for (const OpenFile* file : Descriptors::files_at_fork()) {
    if (file->connection) {
      file->connection->mutex().lock();
      unshared += file->connection->needs_share() ? 1 : 0;
    }
  }
  std::vector<Share> shares = unshared > 0 ? Share::create(unshared) : std::vector<Share>();
  for (const OpenFile* file : Descriptors::files_at_fork()) {
    if (file->connection) {
      file->connection->before_fork(shares);
    }
  }
  for (const OpenFile* file : Descriptors::files_at_fork()) {
    if (file->epoll) {
      file->epoll->before_fork();
    }
  }
  stats::before_fork();
  note_mappings_before_fork();
}

void after_fork(bool in_child) {
  if (!program_forks) {
    return;
  }
  const Inside inside;
  reserve_mappings_after_fork(in_child);
  stats::after_fork(in_child);
  for (const OpenFile* file : Descriptors::files_at_fork()) {
    if (file->connection) {
      in_child ? file->connection->after_fork_in_child() : file->connection->mutex().unlock();
    } else if (file->epoll) {
      file->epoll->after_fork(in_child);
    }
  }
  Descriptors::after_fork(in_child);
  if (in_child) {
    StagingPipe::forget_after_fork();
  }
  in_child ? Engine::after_fork_in_child() : Engine::after_fork_in_parent();
  for (const Pin& file : in_child ? Descriptors::pin_all() : std::vector<Pin>()) {
    if (file->connection) {
      file->connection->report_after_fork();
    }
  }
}

}  // namespace

void follow_forks() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    pthread_atfork(
        before_fork, [] { after_fork(false); }, [] { after_fork(true); });
  });
}

Parting::Parting(Farewell kind) {
  Services::take_turn();
  if (Engine* engine = Engine::running()) {
    engine->leave_doors();
    connections_ = engine->services().engaged();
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
    if (file.unsettled() == nullptr) {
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
