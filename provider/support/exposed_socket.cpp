#include "provider/support/exposed_socket.hpp"

#include <linux/filter.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "provider/support/linger_limit.hpp"

namespace ibwsd {
namespace {

int option_of(int socket, int name) {
  int value = -1;
  socklen_t size = sizeof value;
  getsockopt(socket, SOL_SOCKET, name, &value, &size);
  return value;
}

void turn_on(int socket, int name) {
  const int on = 1;
  setsockopt(socket, SOL_SOCKET, name, &on, sizeof on);
}

void discard_queue(int socket) {
  // An empty packet reads like the end, but for the credentials that there is no room for.
  const bool has_packets = option_of(socket, SO_TYPE) != SOCK_STREAM;
  turn_on(socket, has_packets ? SO_PASSCRED : SO_OOBINLINE);
  std::array<std::byte, 512> scratch;
  for (bool more = true; more;) {
    iovec part{scratch.data(), scratch.size()};
    msghdr message{.msg_iov = &part, .msg_iovlen = 1};
    const LingerLimit limit;
    const ssize_t size = recvmsg(socket, &message, MSG_DONTWAIT);
    more = size < 0 ? errno == ECONNRESET
                    : size > 0 || (has_packets && (message.msg_flags & MSG_CTRUNC) != 0);
  }
}

// After shutdown, accept does not block.
void discard_callers(int listener) {
  for (int line = 0; (line = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
    shutdown(line, SHUT_RD);
    discard_queue(line);
    close(line);
  }
}

}  // namespace

void stop_receiving(int socket) {
  const int saved_errno = errno;
  if (option_of(socket, SO_DOMAIN) != AF_UNIX) {
    const linger off{};
    setsockopt(socket, SOL_SOCKET, SO_LINGER, &off, sizeof off);
  } else if (shutdown(socket, SHUT_RD) == 0) {
    option_of(socket, SO_ACCEPTCONN) == 1 ? discard_callers(socket) : discard_queue(socket);
  }
  errno = saved_errno;
}

void drop_new_messages(int socket, bool on) {
  sock_filter drop = BPF_STMT(BPF_RET, 0);
  const sock_fprog filter{1, &drop};
  setsockopt(socket, SOL_SOCKET, on ? SO_ATTACH_FILTER : SO_DETACH_FILTER, &filter, sizeof filter);
}

bool is_unix_socket(int fd, int type) {
  return option_of(fd, SO_DOMAIN) == AF_UNIX && option_of(fd, SO_TYPE) == type;
}

}  // namespace ibwsd
