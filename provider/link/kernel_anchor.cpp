#include "provider/link/kernel_anchor.hpp"

#include <fcntl.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <climits>

namespace ibwsd {
namespace {

// Runs a system call over the cursor's buffers, a stackful of them at a time.
template <typename Call>
IoResult transfer(IoCursor& cursor, size_t limit, bool once, Call call) {
  IoResult total = 0;
  for (;;) {
    std::array<iovec, 64> storage;
    const std::span<iovec> parts = cursor.describe(storage, limit - total);
    const ssize_t done = call(parts);
    if (done <= 0) {
      return total > 0 || done == 0 ? total : -errno;
    }
    cursor.skip(done);
    total += done;
    size_t offered = 0;
    for (const iovec& part : parts) {
      offered += part.iov_len;
    }
    if (once || static_cast<size_t>(done) < offered || cursor.remaining() == 0 ||
        static_cast<size_t>(total) == limit) {
      return total;
    }
  }
}

}  // namespace

bool KernelAnchor::keep_open() {
  if (!kept_) {
    kept_ = PrivateFd::duplicate(fd_);
    fd_ = kept_ ? kept_.get() : fd_;
  }
  return static_cast<bool>(kept_);
}

void KernelAnchor::release() {
  kept_ = {};
  fd_ = -1;
}

IoResult KernelAnchor::send(IoCursor& from, int flags) {
  flags |= MSG_DONTWAIT | MSG_NOSIGNAL;
  return transfer(from, from.remaining(), false, [&](std::span<iovec> parts) {
    if (parts.size() == 1) {
      return ::send(fd_, parts[0].iov_base, parts[0].iov_len, flags);
    }
    const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    return sendmsg(fd_, &message, flags);
  });
}

IoResult KernelAnchor::receive(IoCursor& into, size_t limit, bool peek) {
  const int flags = MSG_DONTWAIT | (peek ? MSG_PEEK : 0) | (into.discards() ? MSG_TRUNC : 0);
  return transfer(into, limit, peek, [&](std::span<iovec> parts) {
    if (parts.size() <= 1) {
      const iovec part = parts.empty() ? iovec{} : parts[0];
      return recv(fd_, part.iov_base, part.iov_len, flags);
    }
    msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    return recvmsg(fd_, &message, flags);
  });
}

// Setting TCP_NODELAY sends what is queued, even under TCP_CORK.
void KernelAnchor::push() {
  const int before = option(IPPROTO_TCP, TCP_NODELAY);
  set_option(IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(IPPROTO_TCP, TCP_NODELAY, before);
}

void KernelAnchor::acknowledge() {
  set_option(IPPROTO_TCP, TCP_QUICKACK, 1);
}

void KernelAnchor::shut_down(int how) {
  shutdown(fd_, how);
}

void KernelAnchor::reset() {
  const sockaddr nowhere{.sa_family = AF_UNSPEC};
  [[maybe_unused]] const int result = connect(fd_, &nowhere, sizeof nowhere);
}

uint32_t KernelAnchor::events() {
  pollfd entry{fd_, POLLIN | POLLRDNORM | POLLPRI | POLLOUT | POLLWRNORM | POLLRDHUP, 0};
  while (poll(&entry, 1, 0) < 0 && errno == EINTR) {
  }
  return static_cast<uint16_t>(entry.revents);
}

size_t KernelAnchor::queued(unsigned long request) {
  int bytes = 0;
  return ioctl(fd_, request, &bytes) == 0 ? bytes : 0;
}

size_t KernelAnchor::unread() {
  return queued(SIOCINQ);
}

size_t KernelAnchor::unacknowledged() {
  return queued(SIOCOUTQ);
}

KernelAnchor::Counts KernelAnchor::counts(bool connected_by_us) {
  constexpr uint8_t kEstablished = 1;
  const auto read_info = [&] {
    tcp_info info{};
    socklen_t size = sizeof info;
    getsockopt(fd_, IPPROTO_TCP, TCP_INFO, &info, &size);
    return info;
  };
  // The queues are read apart from the totals, so the reading counts only if no segment came
  // between.
  for (tcp_info before = read_info();;) {
    const uint64_t in_queue = unread();
    const uint64_t out_queue = unacknowledged();
    const tcp_info after = read_info();
    if (after.tcpi_bytes_acked == before.tcpi_bytes_acked &&
        after.tcpi_bytes_received == before.tcpi_bytes_received) {
      const uint64_t syn = connected_by_us && after.tcpi_bytes_acked > 0 ? 1 : 0;
      return {after.tcpi_bytes_acked - syn + out_queue, after.tcpi_bytes_received - in_queue,
              after.tcpi_state == kEstablished};
    }
    before = after;
  }
}

std::optional<Duration> KernelAnchor::timeout(int name) {
  timeval value{};
  socklen_t size = sizeof value;
  getsockopt(fd_, SOL_SOCKET, name, &value, &size);
  const Duration span = to_duration({value.tv_sec, value.tv_usec * 1000});
  return span != Duration::zero() ? std::optional(span) : std::nullopt;
}

std::optional<Duration> KernelAnchor::linger_time() {
  linger value{};
  socklen_t size = sizeof value;
  getsockopt(fd_, SOL_SOCKET, SO_LINGER, &value, &size);
  return value.l_onoff != 0 ? std::optional(to_duration({static_cast<unsigned>(value.l_linger), 0}))
                            : std::nullopt;
}

void KernelAnchor::stop_lingering() {
  const linger off{};
  setsockopt(fd_, SOL_SOCKET, SO_LINGER, &off, sizeof off);
}

bool KernelAnchor::nonblocking() const {
  return (fcntl(fd_, F_GETFL) & O_NONBLOCK) != 0;
}

uint64_t KernelAnchor::network() {
  uint64_t cookie = 1;  // Before Linux 5.14 all look alike.
  socklen_t size = sizeof cookie;
  getsockopt(fd_, SOL_SOCKET, SO_NETNS_COOKIE, &cookie, &size);
  return cookie;
}

size_t KernelAnchor::low_water() {
  return std::max(suspended_ ? suspended_->low_water : option(SOL_SOCKET, SO_RCVLOWAT), 1);
}

int KernelAnchor::option(int level, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  getsockopt(fd_, level, name, &value, &size);
  return value;
}

void KernelAnchor::set_option(int level, int name, int value) {
  setsockopt(fd_, level, name, &value, sizeof value);
}

void KernelAnchor::suspend_options() {
  if (!suspended_) {
    suspended_ = {option(SOL_SOCKET, SO_KEEPALIVE), option(IPPROTO_TCP, TCP_USER_TIMEOUT),
                  option(SOL_SOCKET, SO_RCVLOWAT)};
    set_option(SOL_SOCKET, SO_RCVLOWAT, 1);
    set_option(SOL_SOCKET, SO_KEEPALIVE, 0);
    set_option(IPPROTO_TCP, TCP_USER_TIMEOUT, 0);
  }
}

void KernelAnchor::resume_options() {
  if (const auto saved = std::exchange(suspended_, std::nullopt)) {
    set_option(SOL_SOCKET, SO_KEEPALIVE, saved->keepalive);
    set_option(IPPROTO_TCP, TCP_USER_TIMEOUT, saved->user_timeout);
    set_option(SOL_SOCKET, SO_RCVLOWAT, saved->low_water);
  }
}

void KernelAnchor::outlast_silence() {
  set_option(IPPROTO_TCP, TCP_USER_TIMEOUT, INT_MAX);
}

Duration KernelAnchor::patience() const {
  constexpr Duration kLinuxDefault = std::chrono::seconds(924);
  const int chosen = suspended_ ? suspended_->user_timeout : 0;
  return chosen > 0 ? std::chrono::milliseconds(chosen) : kLinuxDefault;
}

int* KernelAnchor::suspended_option(int level, int name) {
  if (suspended_ && level == SOL_SOCKET && name == SO_KEEPALIVE) {
    return &suspended_->keepalive;
  }
  if (suspended_ && level == SOL_SOCKET && name == SO_RCVLOWAT) {
    return &suspended_->low_water;
  }
  if (suspended_ && level == IPPROTO_TCP && name == TCP_USER_TIMEOUT) {
    return &suspended_->user_timeout;
  }
  return nullptr;
}

}  // namespace ibwsd
