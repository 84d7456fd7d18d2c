#include "tools/sim/adapter/hidden_thread.hpp"

#include <sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>

#include "tools/sim/common/libc.hpp"

namespace ibwsd::sim {
namespace {

// glibc calls exit when this falls to zero. The lookup comes at load time, since it takes the
// loader's lock, which a thread that waits for the simulator may hold later.
constinit unsigned* counted_threads = nullptr;

[[gnu::constructor]] void find_thread_count() {
  counted_threads =
      static_cast<unsigned*>(dlvsym(RTLD_DEFAULT, "__nptl_nthreads", "GLIBC_PRIVATE"));
}

// A joined thread is still a member of the process for a moment.
void await_release(pid_t thread) {
  while (libc::syscall(SYS_tgkill, getpid(), thread, 0) == 0) sched_yield();
  // The kernel drops the id and then the rest under one lock, for which any waitid has to wait.
  siginfo_t ignored{};
  libc::syscall(SYS_waitid, P_ALL, 0, &ignored, WEXITED | WNOHANG | WNOWAIT, nullptr);
}

}  // namespace

bool HiddenThread::program_has_others() {
  return counted_threads != nullptr && std::atomic_ref(*counted_threads) > 1;
}

void HiddenThread::uncount_caller() {
  if (program_has_others()) --std::atomic_ref(*counted_threads);
}

int HiddenThread::start() {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  stopping_ = false;
  const auto enter = [](void* self) -> void* {
    static_cast<HiddenThread*>(self)->run();
    return nullptr;
  };
  const int error = pthread_create(&handle_, nullptr, enter, this);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  // A thread allocates as it starts, and must not be at that when the caller forks.
  if (error == 0) id_.wait(0);
  return error;
}

void HiddenThread::run() {
  pthread_setname_np(pthread_self(), "sim-adapter");
  unsigned* const count = counted_threads;
  if (count != nullptr) --std::atomic_ref(*count);
  id_ = gettid();
  id_.notify_one();
  body_();
  // glibc takes it off the count once more as it ends.
  if (count != nullptr) ++std::atomic_ref(*count);
}

void HiddenThread::stop() {
  int cancel_state = 0;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
  stopping_ = true;
  wake_();
  pthread_join(handle_, nullptr);
  await_release(id_.exchange(0));
  pthread_setcancelstate(cancel_state, nullptr);
}

}  // namespace ibwsd::sim
