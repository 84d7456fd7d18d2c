#include "provider/fabric/fork_safety.hpp"

#include <atomic>
#include <cerrno>

#include "provider/fabric/rdma_api.hpp"

namespace ibwsd {
namespace {

// It is remembered because libibverbs opens a netlink socket for each answer.
constinit std::atomic<ibv_fork_status> protection = IBV_FORK_DISABLED;

}  // namespace

Status protect_queues_from_fork() {
  if (protection == IBV_FORK_DISABLED && rdma.ibv_is_fork_initialized != nullptr) {
    protection = rdma.ibv_is_fork_initialized();
  }
  if (protection != IBV_FORK_DISABLED) {
    return kOk;
  }
  if (const int failure = rdma.ibv_fork_init()) {
    return Error{ENODEV, system_error("this kernel needs RDMAV_FORK_SAFE=1 for a program that uses "
                                      "verbs itself: ibv_fork_init",
                                      failure)
                             .message};
  }
  protection = IBV_FORK_ENABLED;
  return kOk;
}

bool kernel_copies_on_fork() {
  return protection == IBV_FORK_UNNEEDED;
}

}  // namespace ibwsd
