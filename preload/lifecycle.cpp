#include "preload/lifecycle.hpp"

#include "preload/descriptors.hpp"
#include "preload/dormant_sockets.hpp"
#include "preload/entry.hpp"
#include "preload/faults.hpp"
#include "preload/provisional_sockets.hpp"
#include "provider/engine.hpp"

namespace ibwsd {
namespace {

void return_sockets(bool own_too, const Trigger& trigger) {
  const std::vector<Pin> files = Descriptors::pin_all();
  std::vector<Returning> sockets;
  for (const Pin& file : files) {
    if (file.tracked_socket() != nullptr && file->socket->ownership.owned_elsewhere()) {
      sockets.push_back({file, Teardown::Use::kPossible});
    } else if (own_too) {
      sockets.push_back({file, Teardown::Use::kMeant});
    }
  }
  return_to_kernel(sockets, trigger);
}

}  // namespace

bool has_sockets() {
  return Descriptors::any() && !this_thread.inside && Descriptors::belong_to_this_process();
}

void before_exit() {
  if (has_sockets()) {
    enter([] { ProcessExit{ExitKind::kExit}; });
  }
}

void return_all_sockets(const Trigger& trigger) {
  return_sockets(true, trigger);
}

void return_sockets_owned_elsewhere() {
  return_sockets(false, "a wait on an epoll set from before exec");
}

ProcessExit::ProcessExit(ExitKind kind) {
  Services::take_turn();
  // So their rows count as closed, and they can be passed on.
  ProvisionalSockets::promote_all();
  if (Engine* engine = Engine::running()) {
    engine->leave_listeners();
    sockets_ = engine->services().intercepted();
  }
  // Those on the kernel too: the service thread may be about to intercept them.
  for (const Pin& file : DormantSockets::start_exit(kind)) {
    if (file->socket) {
      sockets_.push_back(file->socket);
    }
  }
  std::ranges::sort(sockets_);
  sockets_.erase(std::unique(sockets_.begin(), sockets_.end()), sockets_.end());
  for (const auto& socket : sockets_) {
    socket->teardown.start_exit(kind);
  }
  const Deadline deadline = Clock::now() + std::chrono::seconds(1);
  for (const auto& socket : sockets_) {
    socket->teardown.finish_exit(deadline);
  }
  if (kind == ExitKind::kExec && (engine_ = Engine::running()) != nullptr) {
    engine_->before_exec();
  }
}

void ProcessExit::cancel() {
  if (engine_ != nullptr) {
    engine_->after_failed_exec();
  }
  DormantSockets::cancel_exit();
  for (const auto& socket : sockets_) {
    socket->teardown.cancel_exit();
  }
}

}  // namespace ibwsd
