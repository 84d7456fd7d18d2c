#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>

// The next definition of each call that a preload may hook. A real device does its work in the
// kernel, so a library in front of the simulator must not see the simulator's own calls.
namespace ibwsd::sim::libc {

template <typename Signature>
class Next {
 public:
  explicit constexpr Next(const char* name) : name_(name) {}

  // Lets the object be called like the function.
  operator Signature*() {
    Signature* function = function_.load(std::memory_order_relaxed);
    if (function == nullptr) {
      function = reinterpret_cast<Signature*>(dlsym(RTLD_NEXT, name_));
      function_.store(function, std::memory_order_relaxed);
    }
    return function;
  }

 private:
  const char* name_;
  std::atomic<Signature*> function_{nullptr};
};

inline constinit Next<int(int)> close{"close"};
inline constinit Next<int(unsigned, unsigned, int)> close_range{"close_range"};
inline constinit Next<void(int)> closefrom{"closefrom"};
inline constinit Next<int(int, int)> dup2{"dup2"};
inline constinit Next<int(int, int, int)> dup3{"dup3"};
inline constinit Next<int(int, const sockaddr*, socklen_t)> bind{"bind"};
inline constinit Next<int(int, const sockaddr*, socklen_t)> connect{"connect"};
inline constinit Next<int(int (*)(void*), void*, int, void*, ...)> clone{"clone"};
inline constinit Next<pid_t()> fork_without_handlers{"_Fork"};
inline constinit Next<int(int, int, ...)> fcntl{"fcntl"};
inline constinit Next<int(int, struct stat*)> fstat{"fstat"};
inline constinit Next<int(int, sockaddr*, socklen_t*)> getsockname{"getsockname"};
inline constinit Next<int(int, int, int, void*, socklen_t*)> getsockopt{"getsockopt"};
inline constinit Next<int(const char*, int, ...)> open{"open"};
inline constinit Next<int(const char*, int, ...)> open64{"open64"};
inline constinit Next<ssize_t(int, void*, size_t)> read{"read"};
inline constinit Next<ssize_t(int, msghdr*, int)> recvmsg{"recvmsg"};
inline constinit Next<ssize_t(int, const msghdr*, int)> sendmsg{"sendmsg"};
inline constinit Next<int(int, int, int, const void*, socklen_t)> setsockopt{"setsockopt"};
inline constinit Next<int(int, int, int)> socket{"socket"};
inline constinit Next<long(long, ...)> syscall{"syscall"};
inline constinit Next<ssize_t(int, const void*, size_t)> write{"write"};

}  // namespace ibwsd::sim::libc
