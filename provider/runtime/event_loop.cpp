#include "provider/runtime/event_loop.hpp"

#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <span>

#include "provider/support/affinity.hpp"
#include "provider/support/event_fd.hpp"
#include "provider/support/linger_limit.hpp"
#include "provider/support/own_stack.hpp"
#include "provider/support/thread_state.hpp"
#include "provider/support/threads.hpp"

namespace ibwsd {
namespace {

constexpr uint64_t kWakeUp = 0;

// A step that fails is given up, and its own timer ends what it belonged to. The others still run.
void run_step(const EventLoop::Task& task) {
  try {
    task();
  } catch (const std::bad_alloc&) {
    return;
  }
}

}  // namespace

Result<std::unique_ptr<EventLoop::Watch>> EventLoop::Watch::start(EventLoop& loop, int fd,
                                                                  uint32_t events, Task handler) {
  std::unique_ptr<Watch> watch(new Watch(loop, fd, events));
  {
    const Guard guard(loop.inbox_);
    watch->id_ = ++loop.last_watch_;
    loop.handlers_.emplace(watch->id_, std::make_shared<Task>(std::move(handler)));
  }
  epoll_event event{.events = events, .data = {.u64 = watch->id_}};
  if (epoll_ctl(loop.epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
    return system_error("watching a descriptor", errno);
  }
  return watch;
}

EventLoop::Watch::~Watch() {
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_DEL, fd_, nullptr);
  const Guard guard(loop_.inbox_);
  loop_.handlers_.erase(id_);
}

void EventLoop::Watch::mute(bool muted) {
  epoll_event event{.events = muted ? 0 : events_, .data = {.u64 = id_}};
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_MOD, fd_, &event);
}

Result<EventLoop::Watched> EventLoop::Watched::start(EventLoop& loop, PrivateFd fd, uint32_t events,
                                                     Task handler) {
  auto watch = IBWSD_TRY(Watch::start(loop, fd.get(), events, std::move(handler)));
  return Watched{std::move(fd), std::move(watch)};
}

void EventLoop::Timer::set(Duration delay, Task task) {
  loop_.control_.assert_held();
  cancel();
  key_ = {Clock::now() + delay, ++loop_.last_timer_};
  loop_.timers_.emplace(key_, std::move(task));
}

Status EventLoop::open() {
  stack_size_ = modest_stack_size();
  epoll_ = PrivateFd(epoll_create1(EPOLL_CLOEXEC));
  wake_up_ = make_event_fd();
  // Edge-triggered, so that the counter need never be read.
  epoll_event event{.events = EPOLLIN | EPOLLET, .data = {.u64 = kWakeUp}};
  if (!epoll_ || !wake_up_ || epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, wake_up_.get(), &event) != 0) {
    return system_error("opening the service thread's descriptors", errno);
  }
  return {};
}

Status EventLoop::start() {
  UncountedThread::prepare();
  sigset_t all{};
  sigset_t before{};
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  pthread_attr_t attributes{};
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_size_);
  started_ = false;
  const int failure = pthread_create(
      &thread, &attributes,
      [](void* loop) -> void* {
        static_cast<EventLoop*>(loop)->run();
        return nullptr;
      },
      this);
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (failure != 0) {
    return system_error("starting the service thread", failure);
  }
  // A thread allocates as it starts, and not every allocator is ready for a fork at that moment.
  started_.wait(false);
  return {};
}

void EventLoop::replace_thread(Task first) {
  first_ = std::move(first);
  successors_ += start() ? 1 : 0;
  signal_event_fd(wake_up_.get());
}

void EventLoop::stop() {
  call([this] { ++successors_; });
  signal_event_fd(wake_up_.get());
  const Guard turn(turn_);
  stopped_ = true;
  if (const auto thread = std::exchange(serving_, std::nullopt)) {
    pthread_join(thread->handle, nullptr);
    await_thread_release(thread->id);
  }
  run_posted_here();
}

Status EventLoop::restart(Task first) {
  first_ = std::move(first);
  successors_ = 0;
  Status started = start();
  stopped_ = !started;
  return started;
}

void EventLoop::run_posted_here() {
  const Guard guard(control_);
  run_posted();
}

void EventLoop::post(Task task) {
  Lock lock(inbox_);
  posted_.push_back(std::move(task));
  const bool first = posted_.size() == 1;
  lock.unlock();
  if (first) {
    signal_event_fd(wake_up_.get());
  }
}

void EventLoop::call(const Task& task) NO_THREAD_SAFETY_ANALYSIS {
  // Shared, since the service thread may still be unlocking when this one has gone on.
  const auto pending = std::make_shared<Mutex>(LockRank::kUnranked);
  pending->lock();
  post([&task, pending]() NO_THREAD_SAFETY_ANALYSIS {
    const Lock release(*pending, std::adopt_lock);
    task();
  });
  if (stopped_) {
    run_posted_here();
  }
  pending->lock();
}

void EventLoop::post_after(Duration delay, Task task) {
  post([this, when = Clock::now() + delay, task = std::move(task)] {
    timers_.emplace(std::pair(when, ++last_timer_), task);
  });
}

void EventLoop::run() {
  this_thread.inside = true;
  stay_on_this_stack();
  const UncountedThread uncounted;
  const LingerTimer linger_timer;
  started_ = true;
  started_.notify_one();
  pthread_setname_np(pthread_self(), "ibwsd");
  apply_affinity_setting();
  const Guard turn(turn_);
  // A thread's end is not under the control lock, and a fork must not find it in the allocator.
  if (const auto former = std::exchange(serving_, Thread{pthread_self(), gettid()})) {
    pthread_join(former->handle, nullptr);
  }
  while (run_once()) {
  }
}

bool EventLoop::run_once() {
  if (event_count_ <= 0) {
    event_count_ =
        epoll_wait(epoll_.get(), events_.data(), static_cast<int>(events_.size()), wait_time_ms());
  }
  const Guard guard(control_);
  if (successors_ > 0) {
    --successors_;
    return false;
  }
  if (const Task first = std::exchange(first_, nullptr)) {
    run_step(first);
  }
  for (const epoll_event& event :
       std::span(events_).first(std::max(std::exchange(event_count_, 0), 0))) {
    run_handler(event.data.u64);
  }
  run_posted();
  run_timers();
  return true;
}

int EventLoop::wait_time_ms() {
  const Guard guard(control_);
  if (first_) {
    return 0;
  }
  if (timers_.empty()) {
    return -1;
  }
  const Duration left =
      std::min<Duration>(time_left(timers_.begin()->first.first), std::chrono::hours(1));
  return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(left).count());
}

void EventLoop::run_handler(uint64_t id) {
  Lock lock(inbox_);
  const auto found = handlers_.find(id);
  if (found != handlers_.end()) {
    const std::shared_ptr<Task> handler = found->second;
    lock.unlock();
    run_step(*handler);
  }
}

void EventLoop::run_posted() {
  Lock lock(inbox_);
  const std::vector<Task> tasks = std::exchange(posted_, {});
  lock.unlock();
  for (const Task& task : tasks) {
    run_step(task);
  }
}

void EventLoop::run_timers() {
  const Deadline now = Clock::now();
  while (!timers_.empty() && timers_.begin()->first.first <= now) {
    run_step(timers_.extract(timers_.begin()).mapped());
  }
}

}  // namespace ibwsd
