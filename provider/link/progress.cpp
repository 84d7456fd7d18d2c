#include "provider/link/progress.hpp"

namespace ibwsd {

Progress::Lead::Lead() : leads_(!led_.exchange(true)) {
  if (leads_) {
    for (CompletionQueue* queue : queues()) {
      queue->mute(true);
      ++muted_;
    }
  }
}

Progress::Lead::~Lead() {
  for (CompletionQueue* queue : queues().first(muted_)) {
    queue->mute(false);
  }
  if (leads_) {
    led_ = false;
  }
}

size_t Progress::Lead::describe(std::span<pollfd, kMostQueues> into) const {
  for (size_t i = 0; i < muted_; ++i) {
    into[i] = {queues_[i]->event_fd(), POLLIN, 0};
  }
  return muted_;
}

void Progress::Lead::take_events(std::span<const pollfd> polled) const {
  for (size_t i = 0; i < muted_; ++i) {
    if (polled[i].revents != 0) {
      queues_[i]->on_event();
    }
  }
}

void Progress::add(CompletionQueue& queue) {
  queues_[count_] = &queue;
  ++count_;
  queue.arm_and_drain();
}

void Progress::forget_after_fork() {
  count_ = 0;
  interest_ = 0;
  led_ = false;
}

void Progress::arm_and_drain() {
  for (CompletionQueue* queue : queues()) {
    queue->arm_and_drain();
  }
}

}  // namespace ibwsd
