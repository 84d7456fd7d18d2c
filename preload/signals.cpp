// Every handler of the program's is wrapped, so that a signal that finds its thread inside the
// library ends any wait there, and is handled only once the library's locks are released.
#include "preload/signals.hpp"

#include <sys/syscall.h>
#include <ucontext.h>

#include <array>

#include "preload/entry.hpp"
#include "provider/socket/waiter.hpp"

extern "C" sighandler_t bsd_signal(int, sighandler_t) noexcept;

IBWSD_NEXT(sigaction)
IBWSD_NEXT(signal)
IBWSD_NEXT(sysv_signal)

namespace ibwsd {
namespace {

using Handler = void (*)(int, siginfo_t*, void*);

struct ProgramAction {
  std::atomic<Handler> handler;
  std::atomic<bool> takes_info;
};

constinit std::array<ProgramAction, NSIG> program_actions{};

bool comes_from_an_instruction(int number) {
  return number == SIGSEGV || number == SIGBUS || number == SIGFPE || number == SIGILL ||
         number == SIGTRAP || number == SIGSYS || number == SIGABRT;
}

void trampoline(int number, siginfo_t* info, void* context);

// Blocks the signal and sends it again, so that the kernel delivers it later as if for the first
// time: with its own stack, mask and context.
void defer(int number, siginfo_t* info, ucontext_t& interrupted) {
  const int saved_errno = errno;
  struct sigaction action {};
  real::sigaction(number, nullptr, &action);
  if ((action.sa_flags & SA_RESETHAND) != 0 && action.sa_handler == SIG_DFL) {
    action.sa_sigaction = trampoline;
    real::sigaction(number, &action, nullptr);
  }
  sigset_t only{};
  sigaddset(&only, number);
  pthread_sigmask(SIG_BLOCK, &only, nullptr);
  sigaddset(&interrupted.uc_sigmask, number);
  real::syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), number, info);

  __atomic_fetch_or(&this_thread_signals.deferred, uint64_t{1} << (number - 1), __ATOMIC_RELAXED);
  this_thread_signals.without_restart += (action.sa_flags & SA_RESTART) == 0 ? 1 : 0;
  this_thread.interrupted = true;
  if (this_thread.waiter != nullptr) {
    this_thread.waiter->wake();
  }
  errno = saved_errno;
}

void trampoline(int number, siginfo_t* info, void* context) {
  if (this_thread.inside && !comes_from_an_instruction(number)) {
    defer(number, info, *static_cast<ucontext_t*>(context));
    return;
  }
  ++this_thread_signals.handled;
  // A handler that takes only the number ignores the other registers.
  program_actions[number].handler.load()(number, info, context);
}

int set_action(int number, const struct sigaction* wanted, struct sigaction* before) {
  if (number <= 0 || number >= NSIG) {
    return real::sigaction(number, wanted, before);
  }
  ProgramAction& program = program_actions[number];
  const Handler handler_before = program.handler;
  const bool took_info = program.takes_info;

  struct sigaction wrapped {};
  if (wanted != nullptr && wanted->sa_handler != SIG_DFL && wanted->sa_handler != SIG_IGN &&
      wanted->sa_sigaction != trampoline) {
    program.handler = wanted->sa_sigaction;
    program.takes_info = (wanted->sa_flags & SA_SIGINFO) != 0;
    wrapped = *wanted;
    wrapped.sa_sigaction = trampoline;
    wrapped.sa_flags |= SA_SIGINFO;
    wanted = &wrapped;
  }
  const int result = real::sigaction(number, wanted, before);
  if (result == 0 && before != nullptr && before->sa_sigaction == trampoline) {
    before->sa_sigaction = handler_before;
    before->sa_flags &= took_info ? ~0 : ~SA_SIGINFO;
  }
  return result;
}

// libc's older calls reach the kernel past our sigaction. They choose the flags; we wrap
// afterwards.
template <typename Install>
sighandler_t set_handler(Install& install, int number, sighandler_t handler) {
  struct sigaction before {};
  struct sigaction installed {};
  set_action(number, nullptr, &before);
  if (install(number, handler) == SIG_ERR) {
    return SIG_ERR;
  }
  if (real::sigaction(number, nullptr, &installed) == 0) {
    set_action(number, &installed, nullptr);
  }
  return before.sa_handler;
}

}  // namespace

void run_deferred_handlers() {
  this_thread.interrupted = false;
  const uint64_t deferred = __atomic_exchange_n(&this_thread_signals.deferred, 0, __ATOMIC_RELAXED);
  sigset_t signals{};
  for (int number = 1; number < NSIG; ++number) {
    if ((deferred >> (number - 1) & 1) != 0) {
      sigaddset(&signals, number);
    }
  }
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
}

TemporaryMask::TemporaryMask(const sigset_t* mask)
    : set_(mask != nullptr), handled_(this_thread_signals.handled) {
  if (set_) {
    pthread_sigmask(SIG_SETMASK, mask, &before_);
  }
}

TemporaryMask::~TemporaryMask() {
  if (set_) {
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }
}

IBWSD_HOOK int sigaction(int number, const struct sigaction* wanted,
                         struct sigaction* before) noexcept {
  return set_action(number, wanted, before);
}

IBWSD_HOOK sighandler_t signal(int number, sighandler_t handler) noexcept {
  return set_handler(real::signal, number, handler);
}

IBWSD_HOOK sighandler_t bsd_signal(int number, sighandler_t handler) noexcept {
  return set_handler(real::signal, number, handler);
}

IBWSD_HOOK sighandler_t sysv_signal(int number, sighandler_t handler) noexcept {
  return set_handler(real::sysv_signal, number, handler);
}

// What signal() means in a program built for strict ISO C.
IBWSD_HOOK sighandler_t __sysv_signal(int number, sighandler_t handler) noexcept {
  return set_handler(real::sysv_signal, number, handler);
}

}  // namespace ibwsd
