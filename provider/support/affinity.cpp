#include "provider/support/affinity.hpp"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>

#include "provider/support/log.hpp"

namespace ibwsd {
namespace {

constexpr size_t kWordsOfCpus = CPU_SETSIZE / 64;
constinit std::array<std::atomic<uint64_t>, kWordsOfCpus> usable_cpus{};
constinit std::atomic<int> usable_cpu_count = 0;
constinit std::atomic<int> online_cpu_count = 0;

// A seccomp filter cannot be asked what it allows, and systemd's usual ones kill for this call. So
// a child makes it, whose end raises no SIGCHLD and leaves no core file.
int set_affinity_from_child(const cpu_set_t& cpus) {
  const pid_t thread = gettid();
  const auto child = static_cast<pid_t>(syscall(SYS_clone, long{CLONE_FILES}, 0L, 0L, 0L, 0L));
  if (child == 0) {
    prctl(PR_SET_DUMPABLE, 0);
    _exit(sched_setaffinity(thread, sizeof cpus, &cpus) == 0 ? 0 : errno);
  }
  int status = 0;
  if (child < 0 || waitpid(child, &status, __WALL) < 0) {
    return errno;
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : EPERM;
}

int set_affinity(const cpu_set_t& cpus) {
  if (prctl(PR_GET_SECCOMP) > 0) {
    return set_affinity_from_child(cpus);
  }
  return sched_setaffinity(0, sizeof cpus, &cpus) == 0 ? 0 : errno;
}

}  // namespace

void count_cpus_of_thread() {
  if (online_cpu_count == 0) {
    online_cpu_count = get_nprocs();
  }
  cpu_set_t cpus{};
  // It fails on a host with more CPUs than the set has room for.
  if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) {
    usable_cpu_count = CPU_SETSIZE;
    return;
  }
  const auto words = std::bit_cast<std::array<uint64_t, kWordsOfCpus>>(cpus);
  for (size_t i = 0; i < kWordsOfCpus; ++i) {
    if (const uint64_t fresh = words[i] & ~usable_cpus[i].load(); fresh != 0) {
      usable_cpu_count += std::popcount(fresh & ~usable_cpus[i].fetch_or(fresh));
    }
  }
}

int cpus_of_threads() {
  return usable_cpu_count.load(std::memory_order_relaxed);
}

int cpus_of_host() {
  return online_cpu_count.load(std::memory_order_relaxed);
}

void apply_affinity_setting() {
  const auto& mask = settings().service_cpus;
  if (std::ranges::all_of(mask, [](uint64_t word) { return word == 0; })) {
    return;
  }
  if (const int error = set_affinity(std::bit_cast<cpu_set_t>(mask)); error != 0) {
    const char* why = error == EINVAL
                          ? "names no CPU that this process may use"
                          : "is ignored, as this process may not call sched_setaffinity";
    log_always(Level::kWarning, concat("IBWSD_POLL_THREAD_AFFINITY_MASK ", why));
  }
}

}  // namespace ibwsd
