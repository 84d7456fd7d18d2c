#include "tools/ibwsd/stat/supervisor.hpp"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "tools/ibwsd/stat/summary.hpp"

namespace ibwsd::stats {
namespace {

// Job control stops and continues the whole group, this process too.
sigset_t signals_to_take() {
  sigset_t taken{};
  sigfillset(&taken);
  for (const int number : {SIGTSTP, SIGTTIN, SIGTTOU}) {
    sigdelset(&taken, number);
  }
  return taken;
}

int await_child(pid_t child, int signals, Summary& summary) {
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    summary.collect_until(signals);
    for (signalfd_siginfo info{}; read(signals, &info, sizeof info) > 0;) {
      // What the terminal sends has reached the child too, but for a hang-up of the session.
      const bool only_here =
          info.ssi_code <= 0 || (info.ssi_signo == SIGHUP && getsid(0) == getpid());
      if (only_here && static_cast<pid_t>(info.ssi_pid) != child) {
        kill(child, static_cast<int>(info.ssi_signo));
      }
    }
  }
  return status;
}

[[noreturn]] void end_like(int status) {
  if (WIFSIGNALED(status)) {
    prctl(PR_SET_DUMPABLE, 0);  // The child's core must not be overwritten.
    sigset_t fatal{};
    sigemptyset(&fatal);
    sigaddset(&fatal, WTERMSIG(status));
    signal(WTERMSIG(status), SIG_DFL);
    raise(WTERMSIG(status));
    sigprocmask(SIG_UNBLOCK, &fatal, nullptr);
  }
  _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

[[noreturn]] void supervise(pid_t child, int signals, Summary& summary) {
  // Whoever is at their other ends must see the child close them.
  close(STDIN_FILENO);
  close(STDOUT_FILENO);
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);

  const int status = await_child(child, signals, summary);
  std::fputs(summary.finish().c_str(), stderr);
  end_like(status);
}

}  // namespace

Status continue_under_summary() {
  Summary summary;
  IBWSD_TRY(summary.open());
  const sigset_t taken = signals_to_take();
  // It must not take the number of a closed standard stream, which supervise() closes.
  const PrivateFd signals(signalfd(-1, &taken, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!signals) {
    return system_error("signalfd", errno);
  }
  sigset_t inherited_mask{};
  sigprocmask(SIG_BLOCK, &taken, &inherited_mask);
  // If it is ignored, there is no status to wait for.
  const sighandler_t inherited_action = signal(SIGCHLD, SIG_DFL);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) {
    return system_error("fork", errno);
  }
  if (child > 0) {
    supervise(child, signals.get(), summary);
  }
  // The one signal that cannot be passed on.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) {
    raise(SIGKILL);
  }
  signal(SIGCHLD, inherited_action);
  sigprocmask(SIG_SETMASK, &inherited_mask, nullptr);
  setenv("IBWSD_SUMMARY_TICKET", summary.ticket().c_str(), 1);
  return {};
}

}  // namespace ibwsd::stats
