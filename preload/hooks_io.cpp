// The read, write, send and recv families.
#include <netinet/tcp.h>

#include <climits>

#include "preload/adoption.hpp"
#include "preload/descriptors.hpp"
#include "preload/direct_call.hpp"
#include "preload/entry.hpp"
#include "preload/kernel_pace.hpp"
#include "preload/transfer.hpp"

extern "C" [[noreturn]] void __chk_fail();

IBWSD_NEXT(preadv2)
IBWSD_NEXT(pwritev2)
IBWSD_NEXT(read)
IBWSD_NEXT(readv)
IBWSD_NEXT(recvfrom)
IBWSD_NEXT(recvmmsg)
IBWSD_NEXT(recvmsg)
IBWSD_NEXT(sendmmsg)
IBWSD_NEXT(sendmsg)
IBWSD_NEXT(sendto)
IBWSD_NEXT(write)
IBWSD_NEXT(writev)

namespace ibwsd {
namespace {

constexpr int kSendsOnlyByKernel = MSG_OOB | MSG_FASTOPEN | MSG_ZEROCOPY;
constexpr int kReadsNoStream = MSG_OOB | MSG_ERRQUEUE;

// The program's buffers, or the errno that the kernel has for them.
struct Buffers {
  IoCursor cursor;
  int error = 0;
};

Buffers buffers_of(const void* data, size_t size) {
  return {IoCursor({static_cast<const std::byte*>(data), within_one_transfer(size)}),
          is_null(data) && size > 0 ? EFAULT : 0};
}

Buffers buffers_of(const iovec* parts, size_t count, int too_many) {
  if (count > IOV_MAX || !is_readable(parts, count * sizeof(iovec))) {
    return {IoCursor({}), count > IOV_MAX ? too_many : EFAULT};
  }
  size_t total = 0;
  for (const iovec& part : std::span(parts, count)) {
    if (part.iov_len > SSIZE_MAX || (part.iov_base == nullptr && part.iov_len > 0)) {
      return {IoCursor({}), part.iov_len > SSIZE_MAX ? EINVAL : EFAULT};
    }
    total = within_one_transfer(total + part.iov_len);
  }
  return {IoCursor(std::span(parts, count), total)};
}

// These two try the connection's calls that need no pin, and give 0 if the full call is needed.
ssize_t send_at_once(int fd, const void* data, size_t size, int flags) {
  if ((flags & (kSendsOnlyByKernel | MSG_MORE)) != 0 || is_null(data)) {
    return 0;
  }
  pthread_testcancel();
  return enter_on_this_stack(ssize_t{0}, [&] {
    Socket* socket = Descriptors::recent(fd);
    return socket != nullptr ? socket->io.send_at_once({static_cast<const std::byte*>(data), size})
                             : 0;
  });
}

ssize_t receive_at_once(int fd, void* data, size_t size, int flags) {
  if ((flags & ~MSG_NOSIGNAL) != 0 || is_null(data) || size == 0) {
    return 0;
  }
  pthread_testcancel();
  const uint32_t without_restart = this_thread_signals.without_restart;
  const IoResult got = enter_on_this_stack(IoResult{0}, [&] {
    Socket* socket = Descriptors::recent(fd);
    return socket != nullptr ? socket->io.receive_at_once({static_cast<std::byte*>(data), size})
                             : 0;
  });
  if (got == kRestart) {
    return this_thread_signals.without_restart != without_restart ? with_errno(-EINTR) : 0;
  }
  return got;
}

template <typename Kernel>
[[gnu::noinline]] ssize_t send_buffers(int fd, Buffers buffers, int flags, Kernel kernel) {
  if ((flags & kSendsOnlyByKernel) != 0) [[unlikely]] {
    // This is Linux's answer where Fast Open is turned off, so a program goes on to connect.
    if ((flags & MSG_FASTOPEN) != 0 && !FallbackPolicy::from(settings()).allows_fast_open()) {
      return with_errno(-EOPNOTSUPP);
    }
    lose_sight_of(fd, (flags & MSG_OOB) != 0        ? "MSG_OOB"
                      : (flags & MSG_FASTOPEN) != 0 ? "MSG_FASTOPEN"
                                                    : "MSG_ZEROCOPY");
  }
  const IoResult result = on_socket(fd, [&](Socket& socket) {
    if (!socket.intercepted()) {
      KernelPace::touch();
    }
    return buffers.error != 0 ? -buffers.error : socket.io.send(buffers.cursor, flags);
  });
  return result == kAskKernel ? kernel() : finish_send(result, flags);
}

template <typename Kernel>
ssize_t send_bytes(int fd, const void* data, size_t size, int flags, Kernel kernel) {
  if ((flags & kSendsOnlyByKernel) == 0) {
    const auto at_once = [&] {
      return real::sendto.get()(fd, data, size, flags | MSG_DONTWAIT, nullptr, 0);
    };
    if (const auto sent = try_direct_call(fd, Direction::kSend, at_once, kernel)) {
      return *sent;
    }
  }
  const ssize_t sent = send_at_once(fd, data, size, flags);
  return sent != 0 ? sent : send_buffers(fd, buffers_of(data, size), flags, kernel);
}

// `ours` runs if the library served the call, to fill in what the kernel would. It gives false for
// a bad address.
template <typename Kernel, typename Ours>
[[gnu::noinline]] ssize_t receive_buffers(int fd, Buffers buffers, int flags, Kernel kernel,
                                          Ours ours) {
  if ((flags & kReadsNoStream) != 0) [[unlikely]] {
    return kernel();
  }
  if ((flags & MSG_TRUNC) != 0) [[unlikely]] {
    buffers = {IoCursor::discarding(buffers.cursor.remaining())};
  }
  const IoResult result = on_socket(fd, [&](Socket& socket) {
    return buffers.error != 0 ? -buffers.error : socket.io.receive(buffers.cursor, flags);
  });
  if (result == kAskKernel) {
    return kernel();
  }
  return with_errno(result < 0 || ours() ? result : -EFAULT);
}

// Unlike recv, read returns at once when asked for nothing.
template <typename Kernel>
ssize_t read_buffers(int fd, const Buffers& buffers, int flags, Kernel kernel) {
  return buffers.cursor.remaining() == 0
             ? kernel()
             : receive_buffers(fd, buffers, flags, kernel, [] { return true; });
}

// Apart from their hooks, so that those need no frame, and pass a file's call on by a jump: a
// return that follows a system call is mispredicted.
[[gnu::noinline]] ssize_t read_socket(int fd, void* data, size_t size) {
  const auto kernel = [=] { return real::read(fd, data, size); };
  const auto at_once = [=] {
    return size > 0 ? real::recvfrom.get()(fd, data, size, MSG_DONTWAIT, nullptr, nullptr) : 0;
  };
  if (const auto got = try_direct_call(fd, Direction::kReceive, at_once, kernel)) {
    return *got;
  }
  const ssize_t got = receive_at_once(fd, data, size, 0);
  return got != 0 ? got : read_buffers(fd, buffers_of(data, size), 0, kernel);
}

ssize_t write_by_kernel(int fd, const void* data, size_t size) {
  KernelPace::touch();
  return real::write(fd, data, size);
}

[[gnu::noinline]] ssize_t write_socket(int fd, const void* data, size_t size) {
  return send_bytes(fd, data, size, 0, [=] { return write_by_kernel(fd, data, size); });
}

template <typename Visit>
void each_passed_descriptor(const msghdr& message, Visit visit) {
  auto* walked = const_cast<msghdr*>(&message);
  for (cmsghdr* header = CMSG_FIRSTHDR(walked); header != nullptr;
       header = CMSG_NXTHDR(walked, header)) {
    const auto* end =
        static_cast<const unsigned char*>(message.msg_control) + message.msg_controllen;
    if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS ||
        header->cmsg_len > static_cast<size_t>(end - reinterpret_cast<unsigned char*>(header))) {
      continue;
    }
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
      int passed = -1;
      std::memcpy(&passed, CMSG_DATA(header) + at, sizeof passed);
      visit(passed);
    }
  }
}

// Fills in the control messages, of which TCP_INQ's is the only one. False for a bad address.
bool report_unread(int fd, msghdr& message) {
  const size_t room = message.msg_control != nullptr ? message.msg_controllen : 0;
  message.msg_controllen = 0;
  const auto unread = enter(std::optional<int>(), [&] {
    const Pin file = Descriptors::pin(fd);
    return file && file->socket ? file->socket->options.unread_to_report() : std::nullopt;
  });
  if (!unread) {
    return true;
  }
  const cmsghdr header{std::min(room, CMSG_LEN(sizeof(int))), SOL_TCP, TCP_CM_INQ};
  message.msg_flags |= room < CMSG_LEN(sizeof(int)) ? MSG_CTRUNC : 0;
  if (room < sizeof(cmsghdr)) {
    return true;
  }
  message.msg_controllen = std::min(room, CMSG_SPACE(sizeof(int)));
  auto* const first = static_cast<cmsghdr*>(message.msg_control);
  return guarded_copy(first, &header, sizeof header) &&
         guarded_copy(CMSG_DATA(first), &*unread, header.cmsg_len - sizeof header);
}

void take_passed_descriptors(const msghdr& message, int flags) {
  if (message.msg_control != nullptr) [[unlikely]] {
    each_passed_descriptor(message, [&](int fd) { after_receiving(fd, (flags & MSG_PEEK) != 0); });
  }
}

template <typename Kernel, typename One>
int each_message(int fd, mmsghdr* messages, unsigned count, Kernel kernel, One one) {
  const bool ours = Descriptors::concerns_us(fd) && !is_null(messages) &&
                    enter(true, [&] { return Descriptors::pin(fd).tracked_socket() != nullptr; });
  if (!ours) {
    return kernel();
  }
  int done = 0;
  for (bool more = true; more && done < static_cast<int>(std::min<unsigned>(count, IOV_MAX));
       ++done) {
    const ssize_t moved = is_writable(&messages[done], sizeof(mmsghdr))
                              ? one(messages[done].msg_hdr, done, more)
                              : with_errno(-EFAULT);
    if (moved < 0) {
      return done > 0 ? done : -1;
    }
    messages[done].msg_len = static_cast<unsigned>(moved);
  }
  return done;
}

int flags_of_rwf(int rwf) {
  return (rwf & RWF_NOWAIT) != 0 ? MSG_DONTWAIT : 0;
}

}  // namespace

void before_sending(const msghdr* message) {
  if (Descriptors::any() && !this_thread.inside && is_readable(message, sizeof *message) &&
      message->msg_control != nullptr && message->msg_controllen <= INT_MAX &&
      is_readable(message->msg_control, message->msg_controllen)) [[unlikely]] {
    each_passed_descriptor(*message, before_passing);
  }
}

IBWSD_HOOK ssize_t read(int fd, void* data, size_t size) {
  return Descriptors::concerns_us(fd) ? read_socket(fd, data, size) : real::read(fd, data, size);
}

IBWSD_HOOK ssize_t readv(int fd, const iovec* parts, int count) {
  const auto kernel = [&] { return real::readv(fd, parts, count); };
  return Descriptors::concerns_us(fd)
             ? read_buffers(fd, buffers_of(parts, count, EINVAL), 0, kernel)
             : kernel();
}

IBWSD_HOOK ssize_t preadv2(int fd, const iovec* parts, int count, off_t offset, int rwf) {
  const auto kernel = [&] { return real::preadv2(fd, parts, count, offset, rwf); };
  return offset == -1 && Descriptors::concerns_us(fd)
             ? read_buffers(fd, buffers_of(parts, count, EINVAL), flags_of_rwf(rwf), kernel)
             : kernel();
}

IBWSD_HOOK ssize_t recvfrom(int fd, void* data, size_t size, int flags, sockaddr* address,
                            socklen_t* address_size) {
  const auto kernel = [=] { return real::recvfrom(fd, data, size, flags, address, address_size); };
  if (!Descriptors::concerns_us(fd)) {
    return kernel();
  }
  if ((flags & ~(MSG_DONTWAIT | MSG_NOSIGNAL)) == 0) {
    const auto at_once = [=] {
      return real::recvfrom.get()(fd, data, size, flags | MSG_DONTWAIT, address, address_size);
    };
    if (const auto got = try_direct_call(fd, Direction::kReceive, at_once, kernel)) {
      return *got;
    }
  }
  const auto give_no_address = [=] {
    return address == nullptr || guarded_store(address_size, socklen_t{0});
  };
  const ssize_t got = receive_at_once(fd, data, size, flags);
  if (got > 0 && !give_no_address()) {
    return with_errno(-EFAULT);
  }
  return got != 0 ? got
                  : receive_buffers(fd, buffers_of(data, size), flags, kernel, give_no_address);
}

IBWSD_HOOK ssize_t recv(int fd, void* data, size_t size, int flags) {
  return recvfrom(fd, data, size, flags, nullptr, nullptr);
}

IBWSD_HOOK ssize_t recvmsg(int fd, msghdr* message, int flags) {
  const auto kernel = [&] {
    const ssize_t got = real::recvmsg(fd, message, flags);
    if (got >= 0) {
      take_passed_descriptors(*message, flags);
    }
    return got;
  };
  if (!Descriptors::concerns_us(fd)) {
    return kernel();
  }
  if (!is_writable(message, sizeof *message)) {
    return with_errno(-EFAULT);
  }
  const Buffers buffers = buffers_of(message->msg_iov, message->msg_iovlen, EMSGSIZE);
  return receive_buffers(fd, buffers, flags, kernel, [&] {
    message->msg_namelen = message->msg_name != nullptr ? 0 : message->msg_namelen;
    message->msg_flags = flags & MSG_CMSG_CLOEXEC;
    return report_unread(fd, *message);
  });
}

IBWSD_HOOK int recvmmsg(int fd, mmsghdr* messages, unsigned count, int flags, timespec* timeout) {
  const auto kernel = [&] {
    const int received = real::recvmmsg(fd, messages, count, flags, timeout);
    for (int i = 0; i < received; ++i) {
      take_passed_descriptors(messages[i].msg_hdr, flags);
    }
    return received;
  };
  // The kernel refuses a bad time-out before it looks at the socket.
  if (!Descriptors::concerns_us(fd) ||
      (timeout != nullptr && !(is_writable(timeout, sizeof *timeout) && is_valid(*timeout)))) {
    return kernel();
  }
  const Deadline deadline = timeout != nullptr ? Clock::now() + to_duration(*timeout) : kNever;
  return each_message(
      fd, messages, count, kernel, [&](msghdr& message, int index, bool& more) -> ssize_t {
        // Linux reports a pending error first, even with bytes unread.
        int error = 0;
        socklen_t size = sizeof error;
        if (index == 0 && (flags & MSG_ERRQUEUE) == 0 &&
            getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size) == 0 && error != 0) {
          return with_errno(-error);
        }
        const bool hurries = index > 0 && (flags & MSG_WAITFORONE) != 0;
        const ssize_t got =
            recvmsg(fd, &message, (flags & ~MSG_WAITFORONE) | (hurries ? MSG_DONTWAIT : 0));
        if (timeout != nullptr) {
          *timeout = to_timespec(time_left(deadline));
          more = Clock::now() < deadline;
        }
        return got;
      });
}

IBWSD_HOOK ssize_t write(int fd, const void* data, size_t size) {
  return Descriptors::concerns_us(fd) ? write_socket(fd, data, size)
                                      : write_by_kernel(fd, data, size);
}

IBWSD_HOOK ssize_t writev(int fd, const iovec* parts, int count) {
  const auto kernel = [&] { return KernelPace::touch(), real::writev(fd, parts, count); };
  if (!Descriptors::concerns_us(fd)) {
    return kernel();
  }
  const Buffers buffers = buffers_of(parts, count, EINVAL);
  if (buffers.cursor.remaining() == 0) {
    return kernel();
  }
  const auto at_once = [&] {
    const msghdr message{.msg_iov = const_cast<iovec*>(parts), .msg_iovlen = size_t(count)};
    return real::sendmsg.get()(fd, &message, MSG_DONTWAIT);
  };
  const auto sent = try_direct_call(fd, Direction::kSend, at_once, kernel);
  return sent ? *sent : send_buffers(fd, buffers, 0, kernel);
}

IBWSD_HOOK ssize_t pwritev2(int fd, const iovec* parts, int count, off_t offset, int rwf) {
  const auto kernel = [&] { return real::pwritev2(fd, parts, count, offset, rwf); };
  return offset == -1 && Descriptors::concerns_us(fd)
             ? send_buffers(fd, buffers_of(parts, count, EINVAL), flags_of_rwf(rwf), kernel)
             : kernel();
}

// A connected TCP socket ignores the address.
IBWSD_HOOK ssize_t sendto(int fd, const void* data, size_t size, int flags, const sockaddr* address,
                          socklen_t address_size) {
  const auto kernel = [=] {
    return KernelPace::touch(), real::sendto(fd, data, size, flags, address, address_size);
  };
  return Descriptors::concerns_us(fd) ? send_bytes(fd, data, size, flags, kernel) : kernel();
}

IBWSD_HOOK ssize_t send(int fd, const void* data, size_t size, int flags) {
  return sendto(fd, data, size, flags, nullptr, 0);
}

IBWSD_HOOK ssize_t sendmsg(int fd, const msghdr* message, int flags) {
  const auto kernel = [&] { return KernelPace::touch(), real::sendmsg(fd, message, flags); };
  if (!Descriptors::concerns_us(fd) || !is_readable(message, sizeof *message)) {
    before_sending(message);
    return kernel();
  }
  return send_buffers(fd, buffers_of(message->msg_iov, message->msg_iovlen, EMSGSIZE), flags,
                      kernel);
}

IBWSD_HOOK int sendmmsg(int fd, mmsghdr* messages, unsigned count, int flags) {
  const auto kernel = [&] {
    for (unsigned i = 0; !is_null(messages) && i < std::min<unsigned>(count, IOV_MAX); ++i) {
      before_sending(&messages[i].msg_hdr);
    }
    return real::sendmmsg(fd, messages, count, flags);
  };
  return each_message(fd, messages, count, kernel, [&](msghdr& message, int, bool& more) {
    const ssize_t sent = sendmsg(fd, &message, flags);
    more = sent >= 0 && static_cast<size_t>(sent) ==
                            buffers_of(message.msg_iov, message.msg_iovlen, 0).cursor.remaining();
    return sent;
  });
}

// The names for 64-bit offsets, which are the only offsets on the supported processors.
static_assert(sizeof(off_t) == sizeof(off64_t));

IBWSD_HOOK ssize_t preadv64v2(int fd, const iovec* parts, int count, off64_t offset, int rwf) {
  return preadv2(fd, parts, count, offset, rwf);
}

IBWSD_HOOK ssize_t pwritev64v2(int fd, const iovec* parts, int count, off64_t offset, int rwf) {
  return pwritev2(fd, parts, count, offset, rwf);
}

// The forms that _FORTIFY_SOURCE calls. libc's own would go past the hooks.
IBWSD_HOOK ssize_t __read_chk(int fd, void* data, size_t size, size_t room) {
  return size <= room ? read(fd, data, size) : (__chk_fail(), -1);
}

IBWSD_HOOK ssize_t __recv_chk(int fd, void* data, size_t size, size_t room, int flags) {
  return size <= room ? recv(fd, data, size, flags) : (__chk_fail(), -1);
}

IBWSD_HOOK ssize_t __recvfrom_chk(int fd, void* data, size_t size, size_t room, int flags,
                                  sockaddr* address, socklen_t* address_size) {
  return size <= room ? recvfrom(fd, data, size, flags, address, address_size) : (__chk_fail(), -1);
}

}  // namespace ibwsd
