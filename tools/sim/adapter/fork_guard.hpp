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
  // The driver's memory for one CQ or QP. Making and destroying it needs the process's lock.
  class Queue {
   public:
    explicit Queue(ForkGuard& guard);
    Queue(const Queue&) = delete;
    ~Queue();
    bool is_broken() const {
      return exposed_ && forks_before_ != guard_.forks_.load(std::memory_order_relaxed);
    }

   private:
    ForkGuard& guard_;
    std::span<std::byte> page_;  // Only with fork protection.
    uint32_t forks_before_;
    bool exposed_ = false;
  };

  // `parent` is that of the process from which this one was forked, or null.
  ForkGuard(bool kernel_copies, const ForkGuard* parent)
      : kernel_copies_(kernel_copies), parent_(parent) {}

  // These two are ibv_fork_init and ibv_is_fork_initialized. A child inherits their state.
  int initialise() const;
  ibv_fork_status status() const;

  void after_fork_in_parent() { ++forks_; }

  // For the whole pages of a memory region. These need the process's lock.
  void pin(std::span<std::byte> pages);
  void unpin(std::span<std::byte> pages);

 private:
  // libibverbs counts protected pages by address, and a child inherits the counts without the
  // pages. So it takes whatever the child maps there for protected already.
  bool counted_by_ancestor(std::span<std::byte> pages) const;

  bool kernel_copies_;
  const ForkGuard* parent_;
  std::atomic<uint32_t> forks_ = 0;
  std::list<std::span<std::byte>> kept_from_children_;
};

}  // namespace ibwsd::sim
