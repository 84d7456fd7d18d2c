// system and popen, which start a shell by libc's internal calls.
#include <paths.h>
#include <sys/wait.h>

#include <csignal>
#include <string>

#include "preload/entry.hpp"
#include "preload/faults.hpp"
#include "preload/handover.hpp"
#include "preload/lifecycle.hpp"
#include "provider/support/finally.hpp"
#include "provider/support/log.hpp"

IBWSD_NEXT(popen)
IBWSD_NEXT(system)

namespace ibwsd {
namespace {

// While any thread is in system(), the process ignores SIGINT and SIGQUIT.
class IgnoredInterrupts {
 public:
  IgnoredInterrupts() {
    struct sigaction ignore {};
    ignore.sa_handler = SIG_IGN;
    sigemptyset(&to_reset);
    const Guard guard(mutex_);
    for (size_t i = 0; i < kSignals.size(); ++i) {
      if (users_ == 0) {
        sigaction(kSignals[i], &ignore, &before_[i]);
      }
      if (before_[i].sa_handler != SIG_IGN) {
        sigaddset(&to_reset, kSignals[i]);
      }
    }
    ++users_;
  }
  IgnoredInterrupts(const IgnoredInterrupts&) = delete;
  ~IgnoredInterrupts() {
    const Guard guard(mutex_);
    --users_;
    for (size_t i = 0; users_ == 0 && i < kSignals.size(); ++i) {
      sigaction(kSignals[i], &before_[i], nullptr);
    }
  }

  sigset_t to_reset{};  // In the shell.

 private:
  static constexpr std::array kSignals{SIGINT, SIGQUIT};
  static inline constinit Mutex mutex_{LockRank::kUnranked};
  static inline constinit int users_ = 0;
  static inline constinit std::array<struct sigaction, 2> before_{};
};

// libc's own would return only when the shell has ended. Until then the manifest's descriptors
// would have to stay open, and other threads' children would inherit them.
int run_command(const char* command) {
  const IgnoredInterrupts ignored;
  sigset_t children{};
  sigset_t mask{};
  sigemptyset(&children);
  sigaddset(&children, SIGCHLD);
  pthread_sigmask(SIG_BLOCK, &children, &mask);
  const Finally unblock([&] { pthread_sigmask(SIG_SETMASK, &mask, nullptr); });

  posix_spawnattr_t attributes{};
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &mask);
  posix_spawnattr_setsigdefault(&attributes, &ignored.to_reset);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);
  const std::array<const char*, 4> words{"sh", "-c", command, nullptr};
  pid_t shell = 0;
  const int error = posix_spawn(&shell, _PATH_BSHELL, nullptr, &attributes,
                                const_cast<char**>(words.data()), environ);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) {
    errno = error;
    return W_EXITCODE(127, 0);
  }

  int status = -1;
  const Finally if_cancelled([&] {
    if (shell != 0) {
      const NoCancellation no_cancellation;
      kill(shell, SIGKILL);
      waitpid(shell, nullptr, 0);
    }
  });
  while (waitpid(shell, &status, 0) < 0 && errno == EINTR) {
  }
  shell = 0;
  return status;
}

}  // namespace

IBWSD_HOOK int system(const char* command) {
  if (has_sockets() && !is_null(command)) {
    return run_command(command);
  }
  restore_programs_mask();
  Withdrawal::pass_on();
  return real::system(command);
}

// libc gives the shell this process's own environment, so the variable goes into a comment ahead of
// the command. The shell's copy of the library takes that off again.
IBWSD_HOOK FILE* popen(const char* command, const char* mode) {
  Handover handover(Handover::Start::kSpawn, {_PATH_BSHELL}, environ, nullptr);
  Withdrawal::pass_on();
  if (handover.error() == 0 && *handover.variable() == 0) {
    return forget_stale(real::popen(command, mode));
  }
  std::string longer;
  const Finally free_it([&] { enter([&] { std::string().swap(longer); }); });
  enter([&] {
    longer = handover.error() == 0 ? concat("#", handover.variable(), "\n", command) : "";
  });
  errno = longer.empty() ? ENOMEM : errno;
  FILE* const stream = longer.empty() ? nullptr : real::popen(longer.c_str(), mode);
  if (stream == nullptr) {
    handover.cancel();
  }
  return forget_stale(stream);
}

}  // namespace ibwsd
