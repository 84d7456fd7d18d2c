#pragma once

#include <pthread.h>

#include <atomic>
#include <functional>

namespace ibwsd::sim {

// A thread that the program should not notice, since a real adapter needs none. It takes no signal,
// and glibc does not count it, so the process ends with the program's last thread.
class HiddenThread {
 public:
  // `body` returns once is_stopping() is true. `wake` makes it look at that.
  HiddenThread(std::function<void()> body, std::function<void()> wake)
      : body_(std::move(body)), wake_(std::move(wake)) {}
  HiddenThread(const HiddenThread&) = delete;

  // Whether the program has a thread besides the caller. False if that cannot be told.
  static bool program_has_others();

  // For a thread of the program's that ends past glibc, while others go on.
  static void uncount_caller();

  // Returns an errno value, or zero.
  int start();
  // Returns when the kernel no longer counts it as a thread of the process.
  void stop();
  bool is_running() const { return id_.load(std::memory_order_relaxed) != 0; }
  bool is_stopping() const { return stopping_; }

 private:
  void run();

  std::function<void()> body_;
  std::function<void()> wake_;
  pthread_t handle_{};
  std::atomic<pid_t> id_ = 0;
  std::atomic<bool> stopping_ = false;
};

}  // namespace ibwsd::sim
