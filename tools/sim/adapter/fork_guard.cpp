#include "tools/sim/adapter/fork_guard.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace ibwsd::sim {
namespace {

enum class Protection { kUndecided, kOn, kTooLate };

constinit std::atomic<Protection> protection = Protection::kUndecided;

// The first call decides for good. True if protection is on.
bool decide(Protection wanted) {
  Protection undecided = Protection::kUndecided;
  protection.compare_exchange_strong(undecided, wanted);
  return protection == Protection::kOn;
}

bool overlap(std::span<std::byte> one, std::span<std::byte> other) {
  return one.data() < other.data() + other.size() && other.data() < one.data() + one.size();
}

}  // namespace

ForkGuard::Queue::Queue(ForkGuard& guard) : guard_(guard), forks_before_(guard.forks_) {
  const bool protection_is_on = decide(Protection::kTooLate);
  if (guard.kernel_copies_) return;
  const auto size = static_cast<size_t>(getpagesize());
  void* page = protection_is_on
                   ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                   : MAP_FAILED;
  if (page != MAP_FAILED) {
    page_ = {static_cast<std::byte*>(page), size};
    guard.pin(page_);
  }
  exposed_ = page_.empty() || guard.counted_by_ancestor(page_);
}

ForkGuard::Queue::~Queue() {
  if (page_.empty()) return;
  guard_.unpin(page_);
  munmap(page_.data(), page_.size());
}

int ForkGuard::initialise() const {
  return kernel_copies_ || decide(Protection::kOn) ? 0 : EINVAL;
}

ibv_fork_status ForkGuard::status() const {
  if (kernel_copies_) return IBV_FORK_UNNEEDED;
  return protection == Protection::kOn ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

bool ForkGuard::counted_by_ancestor(std::span<std::byte> pages) const {
  for (const ForkGuard* older = parent_; older != nullptr; older = older->parent_) {
    for (const std::span<std::byte> kept : older->kept_from_children_) {
      if (overlap(kept, pages)) return true;
    }
  }
  return false;
}

void ForkGuard::pin(std::span<std::byte> pages) {
  if (!decide(Protection::kTooLate)) return;
  kept_from_children_.push_back(pages);
  madvise(pages.data(), pages.size(), MADV_DONTFORK);
}

void ForkGuard::unpin(std::span<std::byte> pages) {
  const auto found = std::ranges::find_if(kept_from_children_, [&](std::span<std::byte> kept) {
    return kept.data() == pages.data() && kept.size() == pages.size();
  });
  if (found == kept_from_children_.end()) return;
  kept_from_children_.erase(found);
  madvise(pages.data(), pages.size(), MADV_DOFORK);
  // Regions may share pages.
  for (const std::span<std::byte> kept : kept_from_children_) {
    if (overlap(kept, pages)) madvise(kept.data(), kept.size(), MADV_DONTFORK);
  }
}

}  // namespace ibwsd::sim
