// A bad buffer must give EFAULT, so the library has to get SIGSEGV and SIGBUS before the program
// does. It holds their handlers, and keeps them unblocked on the threads that use it. To the
// program, both look as it left them.
#pragma once

#include <ucontext.h>

#include <csignal>

namespace ibwsd {

inline bool is_fault_signal(int number) {
  return number == SIGSEGV || number == SIGBUS;
}

// For their handler. False if the signal has been dealt with, and the program must not see it.
bool fault_is_the_programs(int number, siginfo_t& info, ucontext_t& interrupted);
// For their handler, where the program has none.
void act_on_fault_by_default(int number, siginfo_t& info, bool ignored);

// For a hook whose call changes the thread's signal mask in an unknown way, or passes it on.
void restore_programs_mask();

// As pthread_sigmask, for the library's own passing changes.
void change_signal_mask(int how, const sigset_t* wanted, sigset_t* before);

}  // namespace ibwsd
