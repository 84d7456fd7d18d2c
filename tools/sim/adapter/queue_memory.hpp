// A real driver posts and polls without malloc, so a program may do both in a signal handler. What
// the simulator needs for them therefore comes from a heap of its own.
#pragma once

#include <cstddef>
#include <vector>

namespace ibwsd::sim {

void* take_queue_memory(size_t size);
void give_back_queue_memory(void* block, size_t size);
void reset_queue_memory_after_fork();

template <typename T>
struct QueueAllocator {
  using value_type = T;  // NOLINT(readability-identifier-naming)

  QueueAllocator() = default;
  template <typename Other>
  QueueAllocator(const QueueAllocator<Other>& /*other*/) {}

  T* allocate(size_t count) { return static_cast<T*>(take_queue_memory(count * sizeof(T))); }
  void deallocate(T* block, size_t count) { give_back_queue_memory(block, count * sizeof(T)); }
  bool operator==(const QueueAllocator&) const = default;
};

template <typename T>
using QueueVector = std::vector<T, QueueAllocator<T>>;

}  // namespace ibwsd::sim
