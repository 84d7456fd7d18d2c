#include "provider/transport/rdma/verbs/fork_safety.hpp"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <utility>

#include "provider/support/mappings.hpp"
#include "provider/transport/rdma/verbs/rdma_api.hpp"

namespace ibwsd {
namespace {

enum class ForkProtection {
  kUndecided,
  kByKernel,
  kByVerbs,
  kUnreliable,  // An ancestor protected pages, and their addresses could not be reserved.
};

// It is remembered because libibverbs opens a netlink socket each time that it is asked.
constinit std::atomic<ForkProtection> protection = ForkProtection::kUndecided;
constinit std::vector<AddressRange>* mappings_at_fork = nullptr;

}  // namespace

Status protect_queues_from_fork() {
  if (protection == ForkProtection::kUnreliable) {
    return make_error(ENODEV,
                      "this kernel has no copy-on-fork, and /proc was unreadable at a fork");
  }
  if (protection != ForkProtection::kUndecided) {
    return {};
  }
  if (rdma.ibv_is_fork_initialized != nullptr &&
      rdma.ibv_is_fork_initialized() == IBV_FORK_UNNEEDED) {
    protection = ForkProtection::kByKernel;
    return {};
  }
  if (const int failure = rdma.ibv_fork_init()) {
    return make_error(ENODEV,
                      error_text("ibv_fork_init", failure) +
                          "; on this kernel, a program that uses verbs needs RDMAV_FORK_SAFE=1");
  }
  protection = ForkProtection::kByVerbs;
  return {};
}

bool kernel_copies_on_fork() {
  return protection == ForkProtection::kByKernel;
}

void note_mappings_before_fork() {
  if (protection == ForkProtection::kByVerbs) {
    mappings_at_fork = new std::vector(list_mappings());
  }
}

void reserve_mappings_after_fork(bool in_child) {
  const std::unique_ptr<std::vector<AddressRange>> mappings(
      std::exchange(mappings_at_fork, nullptr));
  if (!in_child || !mappings) {
    return;
  }
  if (mappings->empty()) {
    protection = ForkProtection::kUnreliable;
  }
  std::ranges::for_each(*mappings, reserve_if_free);
}

}  // namespace ibwsd
