#include "preload/withdrawal.hpp"

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/lifecycle.hpp"
#include "preload/staging_pipe.hpp"
#include "provider/cm/engine.hpp"
#include "provider/support/threads.hpp"

namespace ibwsd {
namespace {

constinit Mutex withdrawal_mutex;

void leave_process() {
  return_all_sockets();
  // For the sockets that the program has closed, which may still have bytes to deliver.
  const Parting parting(Farewell::kExec);
  Descriptors::clear();
  Engine::retire();
  // Another thread may be waiting on one of the library's descriptors.
  if (is_only_thread()) {
    stats::before_fork();
    stats::after_fork(true);
    StagingPipe::forget_after_fork();
    Engine::let_go_of_descriptors();
  }
}

}  // namespace

void Withdrawal::carry_out(Scope scope) {
  enter([&] {
    const NoCancellation no_cancellation;
    const Guard guard(withdrawal_mutex);
    if (!complete()) {
      Descriptors::own();
      state_ = State::kUnderWay;
      leave_process();
    }
    const bool with_children = scope == Scope::kWithChildren || binds_children();
    state_ = with_children ? State::kCompleteWithChildren : State::kComplete;
  });
}

}  // namespace ibwsd
