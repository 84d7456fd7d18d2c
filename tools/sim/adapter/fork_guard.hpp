#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstdint>
#include <list>
#include <span>

namespace ibwsd::sim {

// What fork does to a process's pinned pages. Before Linux 5.12 the parent's next write moves it to
// a copy that the adapter does not see, unless ibv_fork_init has kept the pages from the child.
class ForkGuard {
 public:
  explicit ForkGuard(bool kernel_copies) : kernel_copies_(kernel_copies) {}

  // These two are ibv_fork_init and ibv_is_fork_initialized. A child inherits their state.
  int initialise() const;
  ibv_fork_status status() const;

  // A queue keeps the number that it is given when it is made, and is broken once that is old.
  uint32_t pin_queue() const;
  bool has_broken(uint32_t queue) const {
    return queue != harmful_forks_.load(std::memory_order_relaxed);
  }
  void after_fork_in_parent();

  // For the whole pages of a memory region. These need the process's lock.
  void pin(std::span<std::byte> pages);
  void unpin(std::span<std::byte> pages);

 private:
  bool kernel_copies_;
  std::atomic<uint32_t> harmful_forks_ = 0;
  std::list<std::span<std::byte>> kept_from_children_;
};

}  // namespace ibwsd::sim
