#pragma once

#include <csignal>
#include <cstdint>

namespace ibwsd {

struct SignalState {
  uint64_t deferred = 0;          // Bit N - 1 for signal N.
  uint32_t handled = 0;           // Counts the handlers that have run on this thread.
  uint32_t without_restart = 0;   // Counts the deferred signals that lacked SA_RESTART.
  uint32_t faults_unblocked = 0;  // Bit N for signal N, which the program believes to be blocked.
};

[[gnu::tls_model("initial-exec")]] inline constinit thread_local SignalState this_thread_signals;

// Lets in the signals that came while the thread was inside the library.
void run_deferred_handlers();

// From the first on, SIGSEGV and SIGBUS come to the library even if the program has no handler.
void hold_fault_signals();
// Undoes that, until a guarded access needs them again.
void give_back_fault_signals(bool only_ignored);
// Gives the signal its default action in the kernel.
void release_fault_signal(int number);

// The signal mask of one call to ppoll, pselect or epoll_pwait. Make it before entering the
// library.
class TemporaryMask {
 public:
  // False for a bad address.
  static bool is_usable(const sigset_t* mask);
  explicit TemporaryMask(const sigset_t* mask);
  TemporaryMask(const TemporaryMask&) = delete;
  ~TemporaryMask();
  // A handler has run since the mask was set, so the call must not wait.
  bool interrupted() const { return set_ && this_thread_signals.handled != handled_; }

 private:
  bool set_;
  uint32_t handled_;
  sigset_t before_;
};

}  // namespace ibwsd
