#include "provider/support/threads.hpp"

#include <dlfcn.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include "provider/support/thread_state.hpp"

namespace ibwsd {
namespace {

constinit std::atomic<unsigned*> glibc_thread_count = nullptr;

void add_to_thread_count(int change) {
  if (unsigned* count = glibc_thread_count) {
    std::atomic_ref(*count) += change;
  }
}

}  // namespace

void UncountedThread::prepare() {
  if (glibc_thread_count == nullptr) {
    // glibc exports it for debuggers.
    glibc_thread_count =
        static_cast<unsigned*>(dlvsym(RTLD_DEFAULT, "__nptl_nthreads", "GLIBC_PRIVATE"));
  }
}

UncountedThread::UncountedThread() {
  add_to_thread_count(-1);
}

// glibc takes the thread off the count as it ends.
UncountedThread::~UncountedThread() {
  add_to_thread_count(1);
}

unsigned program_threads() {
  UncountedThread::prepare();
  unsigned* count = glibc_thread_count;
  return count != nullptr ? std::atomic_ref(*count).load() : 0;
}

void await_thread_release(pid_t thread) {
  while (tgkill(getpid(), thread, 0) == 0) {
    sched_yield();
  }
  // The id goes first and the shared signal handlers next, under a lock that waitid takes too.
  siginfo_t unused{};
  waitid(P_ALL, 0, &unused, WEXITED | WNOHANG | WNOWAIT);
}

bool in_signal_handler() {
  if (this_thread.handled_signal == 0) {
    return false;
  }
  sigset_t blocked{};
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  return in_signal_handler(blocked);
}

// A handler that has left by siglongjmp never returns, but its signal is no longer blocked.
bool in_signal_handler(const sigset_t& blocked) {
  if (this_thread.handled_signal != 0 && sigismember(&blocked, this_thread.handled_signal) == 0) {
    this_thread.handled_signal = 0;
  }
  return this_thread.handled_signal != 0;
}

}  // namespace ibwsd
