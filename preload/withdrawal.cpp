#include "preload/withdrawal.hpp"

#include <cstring>

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/faults.hpp"
#include "preload/fork_handlers.hpp"
#include "preload/lifecycle.hpp"
#include "provider/engine.hpp"
#include "provider/support/runtime_directory.hpp"
#include "provider/support/threads.hpp"

namespace ibwsd {
namespace {

constinit Mutex withdrawal_mutex{LockRank::kWithdrawal};

void leave_process(const Trigger& trigger) {
  const std::optional<ProcessStart> own = ProcessStart::own();
  for (const Pin& file : Descriptors::pin_all()) {
    if (file->socket) {
      file->socket->strangers.keep_tickets();
    }
    if (own && file.tracked_socket() != nullptr) {
      file->socket->teardown.start_withdrawal(*own);
    }
  }
  return_all_sockets(trigger);
  // For the sockets that the program has closed, which may still have bytes to deliver.
  const ProcessExit leaving(ExitKind::kExec);
  Descriptors::clear();
  Engine::retire();
  runtime_directory::leave();
  give_back_fault_signals(false);
  // Another thread may be waiting on one of the library's descriptors.
  if (is_only_thread()) {
    drop_process_state();
  }
}

}  // namespace

bool Withdrawal::is_passed_on_in(char* const* environment) {
  for (; environment != nullptr && *environment != nullptr; ++environment) {
    if (std::strcmp(*environment, kVariable) == 0) {
      return true;
    }
  }
  return false;
}

Withdrawal::State Withdrawal::read_environment() {
  State unread = State::kUnread;
  const bool inherited = is_passed_on_in(environ);
  state_.compare_exchange_strong(unread, inherited ? State::kCompleteWithChildren : State::kNone);
  return state_;
}

void Withdrawal::pass_on() {
  if (binds_children()) {
    putenv(const_cast<char*>(kVariable));
  }
}

void Withdrawal::carry_out(Scope scope, const char* trigger) {
  enter([&] {
    const NoCancellation no_cancellation;
    const Guard guard(withdrawal_mutex);
    if (!complete()) {
      Descriptors::own();
      state_ = State::kUnderWay;
      leave_process(trigger);
    }
    const bool with_children = scope == Scope::kWithChildren || binds_children();
    state_ = with_children ? State::kCompleteWithChildren : State::kComplete;
  });
  restore_programs_mask();
}

}  // namespace ibwsd
