#include "provider/transport/kernel/anchor_fd.hpp"

#include <sys/syscall.h>

#include <cerrno>

namespace ibwsd {
namespace {

template <typename Argument>
long in_register(Argument argument) {
  if constexpr (std::is_pointer_v<Argument>) {
    return reinterpret_cast<long>(argument);
  } else {
    return static_cast<long>(argument);
  }
}

}  // namespace

template <typename Function, typename... Arguments>
IoResult AnchorFd::call(long number, Function in_libc, Arguments... arguments) const {
  if (lease_) [[unlikely]] {
    return lease_->system_call(number, {fd_, in_register(arguments)...});
  }
  const IoResult result = in_libc(fd_, arguments...);
  return result < 0 ? -errno : result;
}

// The missing arguments of sendto and recvfrom are 0, which makes them send and recv.
IoResult AnchorFd::send(std::span<iovec> parts, int flags) const {
  if (parts.size() == 1) {
    return call(SYS_sendto, ::send, parts[0].iov_base, parts[0].iov_len, flags);
  }
  const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  return call(SYS_sendmsg, sendmsg, &message, flags);
}

IoResult AnchorFd::receive(std::span<iovec> parts, int flags) const {
  if (parts.size() <= 1) {
    const iovec part = parts.empty() ? iovec{} : parts[0];
    return call(SYS_recvfrom, recv, part.iov_base, part.iov_len, flags);
  }
  msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  return receive(message, flags);
}

IoResult AnchorFd::receive(msghdr& message, int flags) const {
  return call(SYS_recvmsg, recvmsg, &message, flags);
}

void AnchorFd::set_option(int level, int name, int value) const {
  call(SYS_setsockopt, setsockopt, level, name, &value, socklen_t{sizeof value});
}

void AnchorFd::set_linger(const linger& value) const {
  call(SYS_setsockopt, setsockopt, SOL_SOCKET, SO_LINGER, &value, socklen_t{sizeof value});
}

int AnchorFd::take_error() const {
  int error = 0;
  socklen_t size = sizeof error;
  call(SYS_getsockopt, getsockopt, SOL_SOCKET, SO_ERROR, &error, &size);
  return error;
}

void AnchorFd::shut_down(int how) const {
  call(SYS_shutdown, shutdown, how);
}

void AnchorFd::disconnect() const {
  const sockaddr nowhere{.sa_family = AF_UNSPEC};
  call(SYS_connect, connect, &nowhere, socklen_t{sizeof nowhere});
}

}  // namespace ibwsd
