#pragma once

#include <pthread.h>
#include <sys/epoll.h>

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "provider/support/clock.hpp"
#include "provider/support/mutex.hpp"
#include "provider/support/private_fd.hpp"
#include "provider/support/result.hpp"

namespace ibwsd {

// The service thread. It runs with all signals blocked, keeps no process alive, and holds the
// control lock while it runs a task, a timer or a descriptor's handler.
class EventLoop {
 public:
  using Task = std::function<void()>;

  // Runs its handler whenever a descriptor is ready. For any thread; a handler that is already
  // running on the service thread finishes after the watch is gone.
  class Watch {
   public:
    static Result<std::unique_ptr<Watch>> start(EventLoop& loop, int fd, uint32_t events,
                                                Task handler);
    Watch(const Watch&) = delete;
    ~Watch();
    void mute(bool muted);

   private:
    Watch(EventLoop& loop, int fd, uint32_t events) : loop_(loop), fd_(fd), events_(events) {}

    EventLoop& loop_;
    int fd_;
    uint32_t events_;
    uint64_t id_ = 0;
  };

  // A descriptor together with its watch.
  struct Watched {
    static Result<Watched> start(EventLoop& loop, PrivateFd fd, uint32_t events, Task handler);

    PrivateFd fd;
    std::unique_ptr<Watch> watch;
  };

  // For the service thread only.
  class Timer {
   public:
    explicit Timer(EventLoop& loop) : loop_(loop) {}
    Timer(const Timer&) = delete;
    ~Timer() { cancel(); }
    // Replaces what was set before.
    void set(Duration delay, Task task);
    void cancel() { loop_.timers_.erase(key_); }
    bool pending() const { return loop_.timers_.contains(key_); }

   private:
    EventLoop& loop_;
    std::pair<Deadline, uint64_t> key_;
  };

  // Watches may be added between the two.
  Status open();
  Status start();
  // Hands the work to a new thread, which shares the caller's credentials. Keeps the old one if
  // none can start. Either runs `first` before anything else. Needs the control lock.
  void replace_thread(Task first);
  // Ends the thread. Until restart(), call() runs its task on the caller. Not with any lock held.
  void stop();
  Status restart(Task first);
  // For any thread.
  void post(Task task);
  void post_after(Duration delay, Task task);
  // Runs the task there and waits for it. Not for the service thread, nor with any lock held.
  void call(const Task& task);
  Mutex& control() { return control_; }

 private:
  struct Thread {
    pthread_t handle;
    pid_t id;
  };

  void run();
  // False if the thread is to retire.
  bool run_once();
  int wait_time_ms();
  void run_handler(uint64_t id);
  void run_posted();
  void run_posted_here();
  void run_timers();

  size_t stack_size_ = 0;
  Mutex turn_{LockRank::kServiceThread};  // Held by the thread that serves.
  std::optional<Thread> serving_ GUARDED_BY(turn_);
  std::atomic<bool> started_ = false;
  std::atomic<bool> stopped_ = false;
  Mutex control_{LockRank::kControl};
  int successors_ = 0;
  Task first_;
  // Edges are reported only once, so a thread that retires leaves its own to the next.
  std::array<epoll_event, 64> events_{};
  int event_count_ = 0;
  PrivateFd epoll_;
  PrivateFd wake_up_;
  std::map<std::pair<Deadline, uint64_t>, Task> timers_;
  uint64_t last_timer_ = 0;

  Mutex inbox_{LockRank::kEventLoopInbox};
  std::vector<Task> posted_ GUARDED_BY(inbox_);
  std::unordered_map<uint64_t, std::shared_ptr<Task>> handlers_ GUARDED_BY(inbox_);
  uint64_t last_watch_ GUARDED_BY(inbox_) = 0;
};

}  // namespace ibwsd
