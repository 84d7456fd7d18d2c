#include "provider/support/threads.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <span>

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

// glibc takes a thread's variables out of its stack, and a program may have many.
size_t modest_stack_size() {
  size_t size = 1 << 20;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t /*size*/, void* total) {
        for (const auto& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
          *static_cast<size_t*>(total) += segment.p_type == PT_TLS ? segment.p_memsz : 0;
        }
        return 0;
      },
      &size);
  return size;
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
  // A handler that has left by siglongjmp never returns, but its signal is no longer blocked.
  sigset_t blocked{};
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  if (sigismember(&blocked, this_thread.handled_signal) == 0) {
    this_thread.handled_signal = 0;
  }
  return this_thread.handled_signal != 0;
}

}  // namespace ibwsd
