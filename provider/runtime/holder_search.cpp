#include "provider/runtime/holder_search.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <ctime>
#include <set>

#include "provider/support/clock.hpp"
#include "provider/support/log.hpp"
#include "provider/support/private_fd.hpp"
#include "provider/support/proc_files.hpp"

namespace ibwsd {
namespace {

constexpr int kProcessIdBits = 22;

constinit ProcessStart last_fork;
constinit std::optional<ProcessStart> own_start;

uint64_t number_in(std::string_view text) {
  uint64_t number = 0;
  std::from_chars(text.begin(), text.end(), number);
  return number;
}

}  // namespace

std::optional<ProcessStart> ProcessStart::of(pid_t process) {
  // The name in the second field may hold any character.
  constexpr int kFieldsAfterName = 20;
  const std::string text = read_proc_file(concat("/proc/", process, "/stat"));
  std::string_view rest = std::string_view(text).substr(text.rfind(')') + 1);
  for (int field = 0; field < kFieldsAfterName; ++field) {
    take_until(rest, ' ');
  }
  return rest.empty() ? std::nullopt
                      : std::optional(ProcessStart{number_in(rest) << kProcessIdBits | process});
}

std::optional<ProcessStart> ProcessStart::own() {
  return own_start ? own_start : of(getpid());
}

void ProcessStart::before_fork() {
  last_fork = now();
}

void ProcessStart::after_fork_in_child() {
  own_start = {last_fork.value | getpid()};
}

ProcessStart ProcessStart::now() {
  timespec since_boot{};
  clock_gettime(CLOCK_BOOTTIME, &since_boot);
  const Duration tick = Duration(std::chrono::seconds(1)) / sysconf(_SC_CLK_TCK);
  return {static_cast<uint64_t>(to_duration(since_boot) / tick) << kProcessIdBits};
}

// A holder may fork and let go between the listing and the look at it, so the search ends only with
// a listing that shows no new process.
HolderSearch::HolderSearch(ProcessStart since) {
  constexpr int kMostListings = 8;
  // /proc may be that of another PID namespace, or hide other users' processes.
  if (spawns_ > 0 || descriptors_are_scarce() || target_of("/proc/self") != concat(getpid()) ||
      !ProcessStart::of(1)) {
    return;
  }
  const std::string own_groups = read_proc_file("/proc/self/cgroup");
  std::set<pid_t> seen{getpid()};
  in_doubt_ = {};
  for (int listing = 0; listing < kMostListings; ++listing) {
    const size_t before = seen.size();
    const std::vector<int> processes = numbered_entries("/proc");
    for (const pid_t process : processes) {
      if (seen.insert(process).second) {
        look_at(process, since, own_groups);
      }
    }
    if (seen.size() == before && !processes.empty()) {
      return;
    }
  }
  in_doubt_ = {UINT64_MAX};
}

void HolderSearch::look_at(pid_t process, ProcessStart since, const std::string& own_groups) {
  constexpr std::string_view kSocket = "socket:[";
  const std::string directory = concat("/proc/", process, "/");
  const std::optional<ProcessStart> start = ProcessStart::of(process);
  if (!start) {
    in_doubt_ = access(directory.c_str(), F_OK) == 0 ? ProcessStart{UINT64_MAX} : in_doubt_;
    return;
  }
  if (*start < since) {
    return;
  }
  // A process of another user can be a descendant only if it shares this one's control groups.
  if (target_of(directory + "root").empty() && errno != ENOENT && errno != ESRCH) {
    ProcessStart& youngest =
        read_proc_file(directory + "cgroup") == own_groups ? in_doubt_ : in_doubt_elsewhere_;
    youngest = std::max(youngest, *start);
  }
  for (const int fd : numbered_entries((directory + "fd").c_str())) {
    if (const std::string target = target_of(concat(directory, "fd/", fd));
        target.starts_with(kSocket)) {
      ProcessStart& youngest = youngest_holders_[number_in(target.substr(kSocket.size()))];
      youngest = std::max(youngest, *start);
    }
  }
}

bool HolderSearch::may_be_held(uint64_t inode, ProcessStart since, bool in_any_group) const {
  const auto found = youngest_holders_.find(inode);
  return in_doubt_ >= since || (in_any_group && in_doubt_elsewhere_ >= since) ||
         (found != youngest_holders_.end() && found->second >= since);
}

}  // namespace ibwsd
