#pragma once

#include <sys/stat.h>
#include <sys/types.h>

#include <cstddef>
#include <span>

// An open /dev/infiniband/rdma_cm is the read end of a pipe whose other end the manager holds.
// So it polls, duplicates and closes like the kernel's file with no hook at all, and a write to it
// fails, which is the hook's cue. The pipe holds one byte while events are queued.
namespace ibwsd::sim {

inline constexpr const char* kCmDevicePath = "/dev/infiniband/rdma_cm";

// These follow the conventions of the system calls.
int open_cm_file(int flags);
ssize_t write_cm_file(int fd, const struct stat& file, std::span<const std::byte> command);

bool is_cm_file(const struct stat& file);

}  // namespace ibwsd::sim
