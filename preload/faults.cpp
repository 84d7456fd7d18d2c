#include "preload/faults.hpp"

#include <sys/syscall.h>

#include <utility>

#include "preload/entry.hpp"
#include "provider/support/threads.hpp"

IBWSD_NEXT(pthread_sigmask)
IBWSD_NEXT(sigprocmask)

namespace ibwsd {
namespace {

uint32_t bit_of_signal(int number) {
  return 1U << number;
}

uint32_t fault_signals_in(const sigset_t& set) {
  return (sigismember(&set, SIGSEGV) != 0 ? bit_of_signal(SIGSEGV) : 0) |
         (sigismember(&set, SIGBUS) != 0 ? bit_of_signal(SIGBUS) : 0);
}

void change_fault_signals(int how, uint32_t bits) {
  sigset_t set{};
  for (const int number : {SIGSEGV, SIGBUS}) {
    if ((bits & bit_of_signal(number)) != 0) {
      sigaddset(&set, number);
    }
  }
  if (bits != 0) {
    change_signal_mask(how, &set, nullptr);
  }
}

// The program reads and changes the mask that it set itself. The next guarded access looks anew.
void before_mask_call(int how, const sigset_t* wanted) {
  if (this_thread.inside) {
    return;
  }
  const uint32_t unblocked = std::exchange(this_thread_signals.faults_unblocked, 0);
  change_fault_signals(SIG_BLOCK, unblocked);
  if (this_thread.catches_faults) {
    this_thread.catches_faults =
        unblocked == 0 && (is_null(wanted) || how == SIG_UNBLOCK || fault_signals_in(*wanted) == 0);
  }
}

}  // namespace

void catch_faults() noexcept {
  const int saved_errno = errno;
  hold_fault_signals();
  this_thread.catches_faults = true;
  sigset_t blocked{};
  change_signal_mask(SIG_BLOCK, nullptr, &blocked);
  // A handler's mask is not the thread's, and ends with it.
  if (!in_signal_handler(blocked)) {
    this_thread_signals.faults_unblocked |= fault_signals_in(blocked);
  }
  change_fault_signals(SIG_UNBLOCK, fault_signals_in(blocked));
  errno = saved_errno;
}

bool fault_is_the_programs(int number, const siginfo_t& info, ucontext_t& interrupted) {
  if (info.si_code > 0) {
    return !recover_from_fault(interrupted);
  }
  if ((this_thread_signals.faults_unblocked & bit_of_signal(number)) == 0) {
    return true;
  }
  // It was sent, and the program has blocked it here. So it becomes pending after all.
  const int saved_errno = errno;
  this_thread_signals.faults_unblocked &= ~bit_of_signal(number);
  this_thread.catches_faults = false;
  change_fault_signals(SIG_BLOCK, bit_of_signal(number));
  sigaddset(&interrupted.uc_sigmask, number);
  info.si_code == SI_TKILL ? tgkill(getpid(), gettid(), number) : kill(getpid(), number);
  errno = saved_errno;
  return false;
}

// It comes again as the handler returns, so a core file shows the program's own registers.
void act_on_fault_by_default(int number, siginfo_t& info, bool ignored) {
  if (ignored && info.si_code <= 0) {
    return;
  }
  release_fault_signal(number);
  change_fault_signals(SIG_BLOCK, bit_of_signal(number));
  real::syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), number, &info);
}

void change_signal_mask(int how, const sigset_t* wanted, sigset_t* before) {
  real::pthread_sigmask.get()(how, wanted, before);
}

IBWSD_HOOK int pthread_sigmask(int how, const sigset_t* wanted, sigset_t* before) noexcept {
  before_mask_call(how, wanted);
  return real::pthread_sigmask.get()(how, wanted, before);
}

IBWSD_HOOK int sigprocmask(int how, const sigset_t* wanted, sigset_t* before) noexcept {
  before_mask_call(how, wanted);
  return real::sigprocmask.get()(how, wanted, before);
}

}  // namespace ibwsd
