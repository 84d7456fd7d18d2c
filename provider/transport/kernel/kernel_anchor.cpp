#include "provider/transport/kernel/kernel_anchor.hpp"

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
#include <cstring>

#include <sys/stat.h>
#include <atomic>
#include <charconv>
#include "provider/support/poll_now.hpp"
#include "provider/support/proc_files.hpp"

namespace ibwsd {
namespace {

using Name = AnchorOptions::Name;

constexpr uint8_t kEstablished = 1;
constexpr uint8_t kTimeWait = 6;  // From here on, the states are those that follow the peer's FIN.
constexpr uint8_t kClose = 7;
constexpr uint8_t kCloseWait = 8;

tcp_info kernel_info(int fd) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size);
  return info;
}

uint64_t acknowledged_in(const tcp_info& info, bool accepted) {
  return info.tcpi_bytes_acked - (!accepted && info.tcpi_bytes_acked > 0 ? 1 : 0);
}

// TCP writes nothing with MSG_TRUNC, but valgrind reports a buffer that does not exist. A peek
// cannot be done in parts.
iovec room_to_discard(size_t size, bool peek) {
  static constinit std::array<std::byte, 64 << 10> never_written{};
  if (peek && size > never_written.size()) {
    return {nullptr, size};
  }
  return {never_written.data(), std::min(size, never_written.size())};
}

// The last of tcp_wmem's three values, up to which Linux grows a send buffer by itself.
uint64_t largest_automatic_send_buffer() {
  static constinit std::atomic<Deadline> read_again{};
  static constinit std::atomic<uint64_t> largest = SocketBuffers{}.send;
  if (const Deadline now = Clock::now(); now >= read_again.load()) {
    read_again = now + std::chrono::seconds(1);
    const std::string text = read_proc_file("/proc/sys/net/ipv4/tcp_wmem");
    uint64_t value = largest;
    std::from_chars(text.data() + (text.rfind('\t') + 1), text.data() + text.size(), value);
    largest = value;
  }
  return largest;
}

// Runs a system call over the cursor's buffers, a stackful of them at a time.
template <typename Call>
IoResult transfer(IoCursor& cursor, size_t limit, bool once, Call call) {
  IoResult total = 0;
  for (;;) {
    std::array<iovec, 64> storage;
    const std::span<iovec> parts = cursor.describe(storage, limit - total);
    const IoResult done = call(parts);
    if (done <= 0) {
      return total > 0 ? total : done;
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
    kept_ = PrivateFd::duplicate(fd());
    fd_.set(kept_ ? kept_.get() : fd());
  }
  return static_cast<bool>(kept_);
}

void KernelAnchor::release() {
  kept_ = {};
  fd_.set(-1);
}

IoResult KernelAnchor::send(IoCursor& from, int flags) {
  flags |= MSG_DONTWAIT | MSG_NOSIGNAL;
  return transfer(from, from.remaining(), false,
                  [&](std::span<iovec> parts) { return fd_.send(parts, flags); });
}

IoResult KernelAnchor::receive(IoCursor& into, size_t limit, bool peek) {
  const int flags = MSG_DONTWAIT | (peek ? MSG_PEEK : 0) | (into.discards() ? MSG_TRUNC : 0);
  return transfer(into, limit, peek, [&](std::span<iovec> parts) {
    if (into.discards() && !parts.empty()) {
      parts[0] = room_to_discard(parts[0].iov_len, peek);
    }
    return fd_.receive(parts, flags);
  });
}

// Setting TCP_NODELAY sends what is queued, even under TCP_CORK.
void KernelAnchor::push() {
  const int before = option(IPPROTO_TCP, TCP_NODELAY);
  set_option(IPPROTO_TCP, TCP_NODELAY, 1);
  if (before == 0) {
    set_option(IPPROTO_TCP, TCP_NODELAY, 0);
  }
}

void KernelAnchor::acknowledge() {
  set_option(IPPROTO_TCP, TCP_QUICKACK, 1);
}

uint32_t KernelAnchor::events() {
  pollfd entry{fd(), POLLIN | POLLRDNORM | POLLPRI | POLLOUT | POLLWRNORM | POLLRDHUP, 0};
  poll_now(std::span(&entry, 1));
  return static_cast<uint16_t>(entry.revents);
}

// A writable socket has a third of its buffer free, and half of that may go on overhead. It also
// has less than half of its limit on unsent bytes.
size_t KernelAnchor::room_when_writable() const {
  const int buffer = option(SOL_SOCKET, SO_SNDBUF) / 6;
  const int unsent = option(IPPROTO_TCP, TCP_NOTSENT_LOWAT) / 2;
  return std::max(unsent > 0 ? std::min(buffer, unsent) : buffer, 1);
}

size_t KernelAnchor::queued(unsigned long request) const {
  int bytes = 0;
  return ioctl(fd(), request, &bytes) == 0 ? bytes : 0;
}

size_t KernelAnchor::unread() {
  return queued(SIOCINQ);
}

size_t KernelAnchor::unacknowledged() {
  return queued(SIOCOUTQ);
}

// Valgrind warns of SIOCOUTQNSD, which it does not know.
size_t KernelAnchor::unsent() {
  return kernel_info(fd()).tcpi_notsent_bytes;
}

// Linux adds to a segment only while that is unsent, and cuts one short only at the window's edge.
// The queue is read first, so an ACK in between only makes the room seem smaller.
bool KernelAnchor::sends_whole(size_t size) {
  const size_t in_flight = unacknowledged();
  const tcp_info info = kernel_info(fd());
  return info.tcpi_notsent_bytes == 0 && in_flight + size <= info.tcpi_snd_wnd;
}

bool KernelAnchor::tells_window() const {
  static constinit std::atomic<bool> known_to = false;
  if (!known_to) {
    tcp_info info{};
    socklen_t size = sizeof info;
    known_to = getsockopt(fd(), IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
               size > offsetof(tcp_info, tcpi_snd_wnd);
  }
  return known_to;
}

bool KernelAnchor::longer_than(uint64_t length) {
  const tcp_info info = kernel_info(fd());
  // In the other states a FIN counts as a byte, or the counts are gone.
  if (info.tcpi_state != kEstablished && info.tcpi_state != kCloseWait) {
    return false;
  }
  const bool in_flight = info.tcpi_unacked > 0 || info.tcpi_notsent_bytes > 0;
  return (in_flight ? counts().sent : acknowledged_in(info, accepted_)) > length;
}

// A reset leads to the same state as two FINs do. But TCP_INQ counts a FIN, and SIOCINQ does not.
bool KernelAnchor::got_fin() {
  const int programs = option(IPPROTO_TCP, TCP_INQ);
  const int on = 1;
  if (kernel_info(fd()).tcpi_state != kClose ||
      setsockopt(fd(), IPPROTO_TCP, TCP_INQ, &on, sizeof on) != 0) {
    return true;
  }
  std::byte byte{};
  iovec into{&byte, 1};
  alignas(cmsghdr) std::array<std::byte, 256> control{};  // Time stamps may come first.
  msghdr message{.msg_iov = &into,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  int queued_with_fin = 0;
  if (fd_.receive(message, MSG_PEEK | MSG_DONTWAIT) >= 0) {
    for (cmsghdr* each = CMSG_FIRSTHDR(&message); each; each = CMSG_NXTHDR(&message, each)) {
      if (each->cmsg_level == IPPROTO_TCP && each->cmsg_type == TCP_CM_INQ) {
        std::memcpy(&queued_with_fin, CMSG_DATA(each), sizeof queued_with_fin);
      }
    }
  }
  setsockopt(fd(), IPPROTO_TCP, TCP_INQ, &programs, sizeof programs);
  return static_cast<size_t>(queued_with_fin) > unread();
}

KernelAnchor::Counts KernelAnchor::counts() {
  // The queues are read apart from the totals, so the reading counts only if no segment came
  // between.
  for (tcp_info before = kernel_info(fd());;) {
    const uint64_t in_queue = unread();
    const uint64_t out_queue = unacknowledged();
    const tcp_info after = kernel_info(fd());
    if (after.tcpi_bytes_acked == before.tcpi_bytes_acked &&
        after.tcpi_bytes_received == before.tcpi_bytes_received) {
      return {acknowledged_in(after, accepted_) + out_queue, after.tcpi_bytes_received - in_queue,
              after.tcpi_state == kEstablished, after.tcpi_state >= kTimeWait};
    }
    before = after;
  }
}

KernelAnchor::Counts KernelAnchor::totals() const {
  const tcp_info info = kernel_info(fd());
  const bool ended = info.tcpi_state >= kTimeWait;
  return {info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes,
          info.tcpi_bytes_received - (ended && info.tcpi_bytes_received > 0 ? 1 : 0),
          info.tcpi_state == kEstablished, ended};
}

// A newer kernel's structure is longer than ours, and an older one's shorter.
size_t KernelAnchor::read_info(std::span<std::byte> into, const InfoCorrection& correction) const {
  auto size = static_cast<socklen_t>(into.size());
  if (getsockopt(fd(), IPPROTO_TCP, TCP_INFO, into.data(), &size) != 0) {
    return 0;
  }
  tcp_info info{};
  const size_t known = std::min<size_t>(size, sizeof info);
  std::memcpy(&info, into.data(), known);
  const auto add = [](__u64& count, int64_t more) { count = std::max<int64_t>(count + more, 0); };
  const auto shorten = [](__u32& idle, Duration most) {
    idle = static_cast<__u32>(std::min<int64_t>(idle, most / std::chrono::milliseconds(1)));
  };
  info.tcpi_state = correction.state.value_or(info.tcpi_state);
  add(info.tcpi_bytes_sent, correction.sent - static_cast<int64_t>(correction.unsent));
  add(info.tcpi_bytes_acked, correction.sent - static_cast<int64_t>(correction.unsent));
  if (correction.anchor_read) {
    info.tcpi_bytes_received = *correction.anchor_read + queued(SIOCINQ);
  }
  add(info.tcpi_bytes_received, correction.received);
  info.tcpi_notsent_bytes += static_cast<__u32>(correction.unsent);
  shorten(info.tcpi_last_data_sent, correction.since_sent);
  shorten(info.tcpi_last_data_recv, correction.since_received);
  shorten(info.tcpi_last_ack_recv, std::min(correction.since_sent, correction.since_received));
  std::memcpy(into.data(), &info, known);
  return size;
}

Duration KernelAnchor::silence() {
  const tcp_info info = kernel_info(fd());
  return std::chrono::milliseconds(std::min(info.tcpi_last_data_recv, info.tcpi_last_ack_recv));
}

std::optional<Duration> KernelAnchor::timeout(int name) {
  timeval value{};
  socklen_t size = sizeof value;
  getsockopt(fd(), SOL_SOCKET, name, &value, &size);
  const Duration span = to_duration({value.tv_sec, value.tv_usec * 1000});
  return span != Duration::zero() ? std::optional(span) : std::nullopt;
}

std::optional<Duration> KernelAnchor::linger_time() {
  const linger value = lingering();
  return value.l_onoff != 0 ? std::optional(to_duration({static_cast<unsigned>(value.l_linger), 0}))
                            : std::nullopt;
}

bool KernelAnchor::nonblocking() const {
  return (fcntl(fd(), F_GETFL) & O_NONBLOCK) != 0;
}

uint64_t KernelAnchor::inode() {
  if (struct stat status{}; inode_ == 0 && fstat(fd(), &status) == 0) {
    inode_ = status.st_ino;
  }
  return inode_;
}

uint64_t KernelAnchor::network() {
  uint64_t cookie = 1;  // Before Linux 5.14 all look alike.
  socklen_t size = sizeof cookie;
  getsockopt(fd(), SOL_SOCKET, SO_NETNS_COOKIE, &cookie, &size);
  return cookie;
}

size_t KernelAnchor::low_water() const {
  return std::max(programs_option(Name::kLowWater), 1);
}

// A receive buffer grows by itself only for a program that reads, so its present size counts.
SocketBuffers KernelAnchor::buffers() const {
  constexpr int kSendBufferIsSet = 1;
  const uint64_t send = option(SOL_SOCKET, SO_SNDBUF);
  const bool is_set = (option(SOL_SOCKET, SO_BUF_LOCK) & kSendBufferIsSet) != 0;
  return {is_set ? send : std::max(send, largest_automatic_send_buffer()),
          static_cast<uint64_t>(option(SOL_SOCKET, SO_RCVBUF))};
}

void KernelAnchor::impose(Name name, int value) {
  options_.impose(name, value, [this] { commit(); });
}

// With a TCP_USER_TIMEOUT, neither unanswered probes nor retransmissions are counted.
void KernelAnchor::suspend_options() {
  impose(Name::kLowWater, 1);
  impose(Name::kUserTimeout, INT_MAX);
}

void KernelAnchor::keep_known(std::chrono::seconds period) {
  int seconds = static_cast<int>(period.count());
  if (programs_option(Name::kKeepalive) != 0) {
    seconds = std::min(seconds, programs_option(Name::kKeepIdle));
  }
  // The idle time comes last: only setting that takes the silence so far into account.
  impose(Name::kKeepalive, 1);
  impose(Name::kKeepInterval, seconds);
  impose(Name::kKeepIdle, seconds);
}

}  // namespace ibwsd
