// Every handler of the program's is wrapped, so that a signal that finds its thread inside the
// library ends any wait there, and is handled only once the library's locks are released.
#include "preload/signals.hpp"

#include <sys/syscall.h>
#include <ucontext.h>

#include <array>

#include "preload/descriptors.hpp"
#include "preload/entry.hpp"
#include "preload/faults.hpp"
#include "provider/runtime/waiter.hpp"

extern "C" sighandler_t bsd_signal(int, sighandler_t) noexcept;

IBWSD_NEXT(sigaction)
IBWSD_NEXT(signal)
IBWSD_NEXT(sysv_signal)

namespace ibwsd::real {
constinit Next<sighandler_t(int, sighandler_t)> sigset{"sigset"};
}

namespace ibwsd {
namespace {

using Handler = void (*)(int, siginfo_t*, void*);

struct ProgramAction {
  std::atomic<Handler> handler;
  std::atomic<int> flags;
  std::atomic<bool> held;  // The trampoline stays, whatever the handler is.
};

constinit std::array<ProgramAction, NSIG> program_actions{};
constinit std::atomic<bool> holds_fault_signals = false;

bool is_function(Handler handler) {
  const auto plain = reinterpret_cast<sighandler_t>(reinterpret_cast<void*>(handler));
  return plain != SIG_DFL && plain != SIG_IGN;
}

// The program's handler has a signal mask of its own, and its faults are its own too.
class InHandler {
 public:
  explicit InHandler(int number)
      : recovery_(std::exchange(this_thread.fault_recovery, nullptr)),
        unblocked_(this_thread_signals.faults_unblocked),
        signal_(std::exchange(this_thread.handled_signal, static_cast<uint8_t>(number))) {
    this_thread.catches_faults = false;
  }
  InHandler(const InHandler&) = delete;
  ~InHandler() {
    this_thread.catches_faults = false;
    this_thread.fault_recovery = recovery_;
    this_thread_signals.faults_unblocked = unblocked_;
    this_thread.handled_signal = signal_;
  }

 private:
  FaultRecovery* recovery_;
  uint32_t unblocked_;
  uint8_t signal_;
};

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
  change_signal_mask(SIG_BLOCK, &only, nullptr);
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
  auto& interrupted = *static_cast<ucontext_t*>(context);
  if (this_thread.inside && !comes_from_an_instruction(number)) {
    return defer(number, info, interrupted);
  }
  ProgramAction& program = program_actions[number];
  if (program.held && !fault_is_the_programs(number, *info, interrupted)) {
    return;
  }
  const bool resets = program.held && (program.flags & SA_RESETHAND) != 0;
  const Handler handler = resets ? program.handler.exchange(nullptr) : program.handler.load();
  if (!is_function(handler)) {
    return act_on_fault_by_default(number, *info, handler != nullptr);
  }
  ++this_thread_signals.handled;
  note_alternate_stack(interrupted.uc_stack);
  const InHandler in_handler(number);
  // A handler that takes only the number ignores the other registers.
  handler(number, info, context);
}

int set_action(int number, const struct sigaction* wanted, struct sigaction* before) {
  if (number <= 0 || number >= NSIG) {
    return real::sigaction(number, wanted, before);
  }
  ProgramAction& program = program_actions[number];
  const Handler handler_before = program.handler;
  const int flags_before = program.flags;
  constexpr auto kResetHandler = static_cast<int>(SA_RESETHAND);
  const int our_flags = SA_SIGINFO | (program.held ? kResetHandler | SA_ONSTACK | SA_RESTART : 0);

  struct sigaction wrapped {};
  // The child of vfork resets its handlers, but shares this table with its parent.
  if (wanted != nullptr && wanted->sa_sigaction != trampoline &&
      (is_function(wanted->sa_sigaction) ||
       (program.held && Descriptors::belong_to_this_process()))) {
    program.handler = wanted->sa_sigaction;
    program.flags = wanted->sa_flags;
    wrapped = *wanted;
    wrapped.sa_sigaction = trampoline;
    wrapped.sa_flags |=
        SA_SIGINFO | (is_function(wanted->sa_sigaction) ? 0 : SA_ONSTACK | SA_RESTART);
    wrapped.sa_flags &= program.held ? ~kResetHandler : ~0;
    wanted = &wrapped;
  }
  const int result = real::sigaction(number, wanted, before);
  if (result == 0 && before != nullptr && before->sa_sigaction == trampoline) {
    before->sa_sigaction = handler_before;
    before->sa_flags = (before->sa_flags & ~our_flags) | (flags_before & our_flags);
  }
  return result;
}

void set_held(int number, bool held) {
  struct sigaction action {};
  set_action(number, nullptr, &action);
  program_actions[number].held = held;
  set_action(number, &action, nullptr);
}

// libc's older calls reach the kernel past our sigaction. They choose the flags; we wrap
// afterwards.
template <typename Install>
sighandler_t set_handler(Install& install, int number, sighandler_t handler) {
  struct sigaction before {};
  struct sigaction installed {};
  set_action(number, nullptr, &before);
  const sighandler_t result = install(number, handler);
  if (result == SIG_ERR) {
    return SIG_ERR;
  }
  if (real::sigaction(number, nullptr, &installed) == 0) {
    set_action(number, &installed, nullptr);
  }
  return result == SIG_HOLD ? result : before.sa_handler;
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
  change_signal_mask(SIG_UNBLOCK, &signals, nullptr);
}

void hold_fault_signals() {
  if (holds_fault_signals || !Descriptors::belong_to_this_process()) {
    return;
  }
  for (const int number : {SIGSEGV, SIGBUS}) {
    set_held(number, true);
  }
  holds_fault_signals = true;
}

void give_back_fault_signals(bool only_ignored) {
  for (const int number : {SIGSEGV, SIGBUS}) {
    const ProgramAction& program = program_actions[number];
    const bool ignored = program.handler != nullptr && !is_function(program.handler);
    if (program.held && (ignored || !only_ignored)) {
      set_held(number, false);
      holds_fault_signals = this_thread.catches_faults = false;
    }
  }
}

void release_fault_signal(int number) {
  const struct sigaction by_default {};
  real::sigaction(number, &by_default, nullptr);
}

bool TemporaryMask::is_usable(const sigset_t* mask) {
  return mask == nullptr || is_readable(mask, sizeof(uint64_t));
}

TemporaryMask::TemporaryMask(const sigset_t* mask)
    : set_(mask != nullptr), handled_(this_thread_signals.handled) {
  if (set_) {
    prepare_for_faults();
    sigset_t wanted{};
    std::memcpy(&wanted, mask, sizeof(uint64_t));  // The kernel reads no more.
    sigdelset(&wanted, SIGSEGV);
    sigdelset(&wanted, SIGBUS);
    change_signal_mask(SIG_SETMASK, &wanted, &before_);
  }
}

TemporaryMask::~TemporaryMask() {
  if (set_) {
    change_signal_mask(SIG_SETMASK, &before_, nullptr);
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

IBWSD_HOOK sighandler_t ssignal(int number, sighandler_t handler) noexcept {
  return set_handler(real::signal, number, handler);
}

IBWSD_HOOK sighandler_t sigset(int number, sighandler_t handler) noexcept {
  restore_programs_mask();
  return set_handler(real::sigset, number, handler);
}

IBWSD_HOOK sighandler_t sysv_signal(int number, sighandler_t handler) noexcept {
  return set_handler(real::sysv_signal, number, handler);
}

// What signal() means in a program built for strict ISO C.
IBWSD_HOOK sighandler_t __sysv_signal(int number, sighandler_t handler) noexcept {
  return set_handler(real::sysv_signal, number, handler);
}

}  // namespace ibwsd
