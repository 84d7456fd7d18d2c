#pragma once

#include <memory>
#include <vector>

#include "provider/transport/rdma/verbs/completion_queue.hpp"

namespace ibwsd {

// Chooses a device's completion queue for each new queue pair. The first few threads get one each,
// so that an interrupt wakes the very thread that waits. Service thread only.
class CompletionPool {
 public:
  // Each queue pins memory, and adds two system calls to the sleep of a thread that waits for all.
  static constexpr uint32_t kMostThreads = 4;

  explicit CompletionPool(Device& device) : device_(device) {}

  // Makes sure that there is a queue with room.
  Status prepare(EventLoop& loop);
  Result<std::shared_ptr<CompletionQueue>> for_thread(EventLoop& loop, uint32_t thread);
  // Keeps the first, so that a new link need not wait for one.
  void release_unused();
  // For a device that has failed.
  void stop_events();

 private:
  struct Entry {
    // Shared, since a queue pair's links use it for a while after the queue pair has left it.
    std::shared_ptr<CompletionQueue> queue;
    uint32_t thread = 0;  // Meaningless while the queue is unused.
  };

  // Null if all are full.
  std::shared_ptr<CompletionQueue> least_used() const;
  Result<std::shared_ptr<CompletionQueue>> add(EventLoop& loop, int size, uint32_t thread);
  Result<std::shared_ptr<CompletionQueue>> add_larger(EventLoop& loop, uint32_t thread);

  Device& device_;
  std::vector<Entry> entries_;
};

}  // namespace ibwsd
