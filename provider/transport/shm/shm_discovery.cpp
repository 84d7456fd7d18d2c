#include "provider/transport/shm/shm_discovery.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>

#include "provider/support/cancellation.hpp"
#include "provider/support/clock.hpp"
#include "provider/support/codec.hpp"
#include "provider/transport/wire.hpp"

namespace ibwsd::shm_discovery {
namespace {

// A subject has this many bytes of the file. An advertisement's start and length within them are
// its text.
constexpr int kSpanBits = 26;
constexpr off_t kSpan = off_t{1} << kSpanBits;
static_assert(kMaxDescriptors + ShmAddress::kIds < kSpan);

// A wildcard has this many spans in a row, so that no process's advertisement hides the others' for
// good.
constexpr off_t kSpansOfAWildcard = 64;
// So has a connection. An owner that is stopped cannot take its advertisement down, so the next
// owner posts behind it, and the last one counts.
constexpr off_t kSpansOfAConnection = 64;

// A namespace has one inode wherever /proc is mounted, and containers rarely unshare these two.
PrivateFd open_lock_file() {
  const NoCancellation no_cancellation;
  const int fd = open("/proc/self/ns/time", O_RDONLY | O_CLOEXEC);
  return PrivateFd(fd >= 0 ? fd : open("/proc/self/ns/user", O_RDONLY | O_CLOEXEC));
}

// Kept for good, since /proc may be out of reach later.
int lock_file() {
  static constinit std::atomic<int> kept = -1;
  if (int none = kept; none < 0) {
    if (PrivateFd opened = open_lock_file();
        opened && kept.compare_exchange_strong(none, opened.get())) {
      bequeath(opened.release());
    }
  }
  return kept;
}

// FNV-1a. Two subjects that collide cost a call that is declined.
off_t start_of(const FlowKey& flow) {
  std::array<std::byte, 64> bytes{};
  Encoder encoder(bytes);
  encoder(kWireVersion, flow.network);
  ends_fields(encoder, flow.ends);
  uint64_t hash = 0xcbf29ce484222325;
  for (const std::byte byte : bytes) {
    hash = (hash ^ std::to_integer<uint64_t>(byte)) * 0x100000001b3;
  }
  return static_cast<off_t>(hash >> 2 >> kSpanBits << kSpanBits);
}

FlowKey listener_at(uint16_t port, uint64_t network) {
  return {{.peer = {.port = port}}, network};
}

std::optional<struct flock> frame(int fd, int command, short type, off_t start, off_t length) {
  struct flock range {
    .l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length
  };
  return fcntl(fd, command, &range) == 0 && range.l_type != F_UNLCK ? std::optional(range)
                                                                    : std::nullopt;
}

// Asked in the name of the open file, the kernel also shows this process's own locks.
std::optional<struct flock> look_at(off_t start, off_t spans = 1) {
  return frame(lock_file(), F_OFD_GETLK, F_WRLCK, start, spans * kSpan);
}

std::optional<struct flock> look_for_wildcard(const FlowKey& wildcard) {
  const off_t start = start_of(wildcard);
  std::optional<struct flock> advertisement = look_at(start, kSpansOfAWildcard);
  if (advertisement) {
    // The kernel names the oldest. One that is picked by chance comes first.
    const off_t skipped = Clock::now().time_since_epoch().count() / 64 % kSpansOfAWildcard;
    const off_t own = (advertisement->l_start - start) / kSpan;
    const auto other =
        look_at(start + skipped * kSpan, (skipped < own ? own : kSpansOfAWildcard) - skipped);
    advertisement = other ? other : advertisement;
  }
  return advertisement;
}

std::optional<struct flock> look_for_last(const FlowKey& flow) {
  std::optional<struct flock> last;
  const off_t end = start_of(flow) + kSpansOfAConnection * kSpan;
  for (off_t start = start_of(flow); start < end; start = (last->l_start / kSpan + 1) * kSpan) {
    const std::optional<struct flock> next = look_at(start, (end - start) / kSpan);
    // A lock that begins before the range is no advertisement for it.
    if (!next || next->l_start < start) {
      break;
    }
    last = next;
  }
  return last;
}

void post_at(off_t start, const ShmAddress& address) {
  frame(lock_file(), F_SETLK, F_RDLCK, start + address.handle, 1 + address.id);
}

}  // namespace

PrivateFd announce_listener(uint16_t port, uint64_t network) {
  PrivateFd advertisement = lock_file() >= 0 ? open_lock_file() : PrivateFd();
  for (const uint64_t audience : {network, uint64_t{0}}) {
    frame(advertisement.get(), F_OFD_SETLK, F_RDLCK, start_of(listener_at(port, audience)), 1);
  }
  bequeath(advertisement.get());
  return advertisement;
}

bool has_listener(const FlowKey& flow) {
  return look_at(start_of(listener_at(flow.ends.peer.port, flow.network))).has_value();
}

void post(const FlowKey& flow, const ShmAddress& address) {
  const off_t start = start_of(flow);
  const std::optional<struct flock> last = look_for_last(flow);
  const off_t span = last ? (last->l_start - start) / kSpan + (last->l_pid != getpid() ? 1 : 0) : 0;
  post_at(start + std::min(span, kSpansOfAConnection - 1) * kSpan, address);
}

void take_down(const FlowKey& flow) {
  frame(lock_file(), F_SETLK, F_UNLCK, start_of(flow), kSpansOfAConnection * kSpan);
}

FlowKey wildcard_of(FlowKey flow) {
  flow.ends.local.port = 0;
  return flow;
}

void post_wildcard(const FlowKey& wildcard, const ShmAddress& address) {
  post_at(start_of(wildcard) + address.id % kSpansOfAWildcard * kSpan, address);
}

void take_down_wildcard(const FlowKey& wildcard) {
  frame(lock_file(), F_SETLK, F_UNLCK, start_of(wildcard), kSpansOfAWildcard * kSpan);
}

std::optional<ShmAddress> find(const FlowKey& flow) {
  std::optional<struct flock> advertisement = look_for_last(flow);
  advertisement = advertisement ? advertisement : look_for_wildcard(wildcard_of(flow));
  if (!advertisement) {
    return std::nullopt;
  }
  return ShmAddress{.id = static_cast<uint32_t>(advertisement->l_len - 1),
                    .process = advertisement->l_pid,
                    .handle = static_cast<int>(advertisement->l_start % kSpan)};
}

}  // namespace ibwsd::shm_discovery
