#include "provider/link/deferred_wake.hpp"

#include <span>

#include "provider/support/bell.hpp"
#include "provider/support/futex.hpp"

namespace ibwsd {

DeferredWake::Held* DeferredWake::of_this_thread() {
  DeferredWake* current = this_thread.deferred_wake;
  if (current == nullptr) {
    return nullptr;
  }
  return current->held_ ? &*current->held_ : &current->held_.emplace(Held{});
}

void DeferredWake::wake(std::atomic<uint32_t>* futex) {
  if (Held* held = of_this_thread(); held != nullptr && held->futex == nullptr) {
    held->futex = futex;
  } else {
    futex_wake_all(futex);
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

void DeferredWake::ring(const std::shared_ptr<const PrivateFd>& bell) {
  if (Held* held = of_this_thread(); held != nullptr && held->bell_count < held->bells.size()) {
    held->bells[held->bell_count++] = bell;
  } else {
    ring_bell(bell->get());
  }
}

void DeferredWake::wake_now() {
  if (held_->futex != nullptr) {
    futex_wake_all(held_->futex);
  }
  if (held_->waker) {
    held_->waker->wake(held_->whom);
  }
  for (const auto& bell : std::span(held_->bells).first(held_->bell_count)) {
    ring_bell(bell->get());
  }
  held_.reset();
}

}  // namespace ibwsd
