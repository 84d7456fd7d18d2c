#include "provider/runtime/deferred_wake.hpp"

#include <span>

#include "provider/support/event_fd.hpp"

namespace ibwsd {

DeferredWake::Held* DeferredWake::of_this_thread() {
  DeferredWake* current = this_thread.deferred_wake;
  if (current == nullptr) {
    return nullptr;
  }
  return current->held_ ? &*current->held_ : &current->held_.emplace(Held{});
}

void DeferredWake::wake(std::atomic<uint32_t>* futex, FutexScope scope) {
  if (Held* held = of_this_thread(); held != nullptr && held->futex_count < held->futexes.size()) {
    held->futexes[held->futex_count++] = {futex, scope};
  } else {
    futex_wake_all(futex, scope);
  }
}

void DeferredWake::wake(const std::shared_ptr<PeerWaker>& waker, WakeMask whom) {
  if (Held* held = of_this_thread(); held != nullptr && (!held->waker || held->waker == waker)) {
    held->waker = waker;
    held->whom |= whom;
  } else {
    waker->wake(whom);
  }
}

void DeferredWake::signal(const std::shared_ptr<const PrivateFd>& event_fd) {
  if (Held* held = of_this_thread();
      held != nullptr && held->event_fd_count < held->event_fds.size()) {
    held->event_fds[held->event_fd_count++] = event_fd;
  } else {
    signal_event_fd(event_fd->get());
  }
}

void DeferredWake::wake_now() {
  if (held_->task) {
    held_->task->run();
  }
  for (const auto& [futex, scope] : std::span(held_->futexes).first(held_->futex_count)) {
    futex_wake_all(futex, scope);
  }
  if (held_->waker) {
    held_->waker->wake(held_->whom);
  }
  for (const auto& event_fd : std::span(held_->event_fds).first(held_->event_fd_count)) {
    signal_event_fd(event_fd->get());
  }
  held_.reset();
}

}  // namespace ibwsd
