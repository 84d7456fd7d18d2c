#include "provider/support/socket_closer.hpp"

#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <csignal>
#include <new>

#include "provider/support/local_socket.hpp"
#include "provider/support/thread_state.hpp"
#include "provider/support/threads.hpp"

namespace ibwsd {
namespace {

constexpr size_t kMostKept = 16;

// With SO_PASSCRED each message brings credentials, which tell an empty one from the queue's end.
// There is room for nothing else, so descriptors show as a truncation.
bool drain_plain_messages(int line) {
  constexpr int kMostMessages = 64;
  if (constexpr int kOn = 1; setsockopt(line, SOL_SOCKET, SO_PASSCRED, &kOn, sizeof kOn) != 0) {
    return false;
  }
  for (int count = 0; count < kMostMessages; ++count) {
    alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(ucred))> control{};
    msghdr message{.msg_control = control.data(), .msg_controllen = control.size()};
    if (recvmsg(line, &message, MSG_PEEK | MSG_DONTWAIT) < 0) {
      if (errno != ECONNRESET) {
        return errno == EAGAIN;
      }
    } else if ((message.msg_flags & MSG_CTRUNC) != 0) {
      return false;
    } else if (reinterpret_cast<const cmsghdr*>(control.data())->cmsg_len == 0) {
      return true;
    } else {
      recv(line, nullptr, 0, MSG_DONTWAIT);
    }
  }
  return false;
}

bool is_listening(int socket) {
  int listening = 0;
  socklen_t size = sizeof listening;
  return getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size) == 0 && listening != 0;
}

// The thread takes a descriptor table of its own, with only the socket in it.
struct Handover {
  enum class State : uint8_t { kStarting, kRefused, kHeldByBoth, kHeldByThread };

  void move_to(State next) {
    state = next;
    state.notify_one();
  }

  static void* run(void* argument) {
    this_thread.inside = true;
    const UncountedThread uncounted;
    auto& handover = *static_cast<Handover*>(argument);
    handover.thread = gettid();
    if (close_range(handover.socket + 1, UINT_MAX, CLOSE_RANGE_UNSHARE) != 0) {
      handover.move_to(State::kRefused);
      return nullptr;
    }
    if (handover.socket > 0) {
      close_range(0, handover.socket - 1, 0);
    }
    handover.move_to(State::kHeldByBoth);
    handover.state.wait(State::kHeldByBoth);
    return nullptr;
  }

  unsigned socket = 0;
  pid_t thread = 0;
  std::atomic<State> state = State::kStarting;
};

}  // namespace

// After the shutdown nothing more can be queued.
void SocketCloser::close(PrivateFd socket) {
  const int saved_errno = errno;
  shutdown(socket.get(), SHUT_RDWR);
  const bool is_empty = is_listening(socket.get()) ? close_waiting_callers(socket.get())
                                                   : drain_plain_messages(socket.get());
  if (!is_empty && !close_in_ending_thread(socket)) {
    keep(std::move(socket));
  }
  errno = saved_errno;
}

bool SocketCloser::close_waiting_callers(int listener) {
  while (kept_.size() < kMostKept) {
    PrivateFd line = accept_local(listener);
    if (!line) {
      return errno == EAGAIN;
    }
    close(std::move(line));
  }
  return false;
}

// With no memory to note it in, the socket stays open for good.
void SocketCloser::keep(PrivateFd socket) {
  try {
    kept_.emplace_back();
    std::swap(kept_.back(), socket);
  } catch (const std::bad_alloc&) {
    socket.release();
  }
}

bool SocketCloser::make_room() {
  while (!kept_.empty() && close_in_ending_thread(kept_.back())) {
    kept_.pop_back();
  }
  return kept_.size() < kMostKept;
}

// Linux lets no socket linger for a thread that is ending, and it ends the join before it closes
// that thread's descriptors. So libc never has a blocked thread to stop at setuid or fork.
bool SocketCloser::close_in_ending_thread(PrivateFd& socket) {
  using State = Handover::State;
  const auto place = std::ranges::find_if(ending_threads_, [](pid_t thread) {
    return thread == 0 || tgkill(getpid(), thread, 0) != 0;
  });
  if (place == ending_threads_.end()) {
    return false;
  }
  Handover handover{.socket = static_cast<unsigned>(socket.get())};
  sigset_t all{};
  sigset_t before{};
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  pthread_attr_t attributes{};
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_size_);
  const int failure = pthread_create(&thread, &attributes, Handover::run, &handover);
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (failure != 0) {
    return false;
  }
  handover.state.wait(State::kStarting);
  if (handover.state == State::kHeldByBoth) {
    socket = {};
    handover.move_to(State::kHeldByThread);
  }
  pthread_join(thread, nullptr);
  *place = handover.thread;
  return !socket;
}

}  // namespace ibwsd
