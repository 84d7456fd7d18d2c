#include "tools/sim/adapter/fork_guard.hpp"

#include <sys/mman.h>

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

}  // namespace

int ForkGuard::initialise() const {
  return kernel_copies_ || decide(Protection::kOn) ? 0 : EINVAL;
}

ibv_fork_status ForkGuard::status() const {
  if (kernel_copies_) return IBV_FORK_UNNEEDED;
  return protection == Protection::kOn ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

uint32_t ForkGuard::pin_queue() const {
  decide(Protection::kTooLate);
  return harmful_forks_;
}

void ForkGuard::after_fork_in_parent() {
  if (status() == IBV_FORK_DISABLED) ++harmful_forks_;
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
    if (kept.data() < pages.data() + pages.size() && pages.data() < kept.data() + kept.size()) {
      madvise(kept.data(), kept.size(), MADV_DONTFORK);
    }
  }
}

}  // namespace ibwsd::sim
