// Finds in /proc the processes that hold a socket without running the library.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace ibwsd {

// When a process began. A process and all that descend from it have none that is earlier.
struct ProcessStart {
  static constexpr int kBits = 56;

  // Empty without /proc.
  static std::optional<ProcessStart> of(pid_t process);
  // No later than this process's. A child of fork knows it even behind chroot.
  static std::optional<ProcessStart> own();
  static void before_fork();
  static void after_fork_in_child();
  // No later than that of any process which has yet to begin.
  static ProcessStart now();
  auto operator<=>(const ProcessStart&) const = default;

  uint64_t value = 0;  // Clock ticks since boot, and below them the process's id.
};

// The sockets that other processes held, as of one pass through /proc.
class HolderSearch {
 public:
  // While one of these lives, a child that /proc does not show yet may get this process's sockets.
  class Spawn {
   public:
    Spawn() { ++spawns_; }
    Spawn(const Spawn&) = delete;
    ~Spawn() { --spawns_; }
  };
  static void forget_after_fork() { spawns_ = 0; }

  // Looks at the processes that began at `since` or later.
  explicit HolderSearch(ProcessStart since);
  // Whether such a process holds the socket, or might. It may be in other control groups than this
  // one if the socket has been passed by SCM_RIGHTS.
  bool may_be_held(uint64_t inode, ProcessStart since, bool in_any_group) const;

 private:
  void look_at(pid_t process, ProcessStart since, const std::string& own_groups);

  static inline constinit std::atomic<int> spawns_ = 0;

  std::map<uint64_t, ProcessStart> youngest_holders_;  // By the socket's inode.
  // The youngest process that could not be looked at.
  ProcessStart in_doubt_{UINT64_MAX};
  ProcessStart in_doubt_elsewhere_;  // The same in other control groups.
};

}  // namespace ibwsd
