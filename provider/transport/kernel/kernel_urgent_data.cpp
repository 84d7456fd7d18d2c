#include "provider/transport/kernel/kernel_urgent_data.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>

#include "provider/support/poll_now.hpp"
#include "provider/support/proc_files.hpp"
#include "provider/transport/kernel/anchor_options.hpp"

namespace ibwsd {

// A socket's owner gets SIGURG. With tcp_stdurg, Linux marks the byte after the one that it means.
bool KernelUrgentData::may_arrive() {
  return fcntl(fd_.get(), F_GETOWN) == 0 &&
         !read_proc_file("/proc/sys/net/ipv4/tcp_stdurg").starts_with('1');
}

IoResult KernelUrgentData::receive(std::byte& byte, int flags) {
  const bool programs = set_inline(false);
  iovec into{&byte, 1};
  const IoResult result = fd_.receive(std::span(&into, 1), MSG_OOB | MSG_DONTWAIT | flags);
  if (programs) {
    set_inline(true);
  }
  return result;
}

// After a reset only poll tells, and before the byte has come only a read does.
bool KernelUrgentData::is_announced() {
  std::byte byte{};
  if (const IoResult got = receive(byte, MSG_PEEK); got != -ENOTCONN) {
    return got >= 0 || got == -EAGAIN;
  }
  pollfd entry{fd_.get(), POLLPRI, 0};
  poll_now(std::span(&entry, 1));
  return (entry.revents & POLLPRI) != 0;
}

void KernelUrgentData::take_if(std::byte value) {
  if (std::byte byte{}; receive(byte, MSG_PEEK) > 0 && byte == value) {
    receive(byte, 0);
  }
}

// Each change is undone a moment later, which an owner that has lost its lease must still do.
bool KernelUrgentData::set_inline(bool on) {
  const bool was_on = socket_option(fd_.get(), SOL_SOCKET, SO_OOBINLINE) != 0;
  if (on != was_on) {
    set_socket_option(fd_.get(), SOL_SOCKET, SO_OOBINLINE, on ? 1 : 0);
  }
  return was_on;
}

// TCP makes no use of this option, and it stays with the socket however that is passed on.
bool KernelUrgentData::is_outstanding() {
  return socket_option(fd_.get(), SOL_SOCKET, SO_NO_CHECK) != 0;
}

void KernelUrgentData::set_outstanding(bool outstanding) {
  fd_.set_option(SOL_SOCKET, SO_NO_CHECK, outstanding ? 1 : 0);
}

}  // namespace ibwsd
