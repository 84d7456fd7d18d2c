#include "provider/socket/ticket.hpp"

#include <fcntl.h>

#include <cstring>

#include "provider/transport/wire.hpp"

namespace ibwsd {
namespace {

// A place has a random part, and above that these bits. Its lowest bit is clear, since the kernel
// would join two locks that touch.
constexpr off_t kRandomPart = (off_t{1} << 56) - 2;
constexpr off_t kServer = off_t{1} << 56;
constexpr off_t kAnyAddress = off_t{1} << 57;
constexpr off_t kIpv6 = off_t{1} << 58;
constexpr off_t kIpv6Only = off_t{1} << 59;
constexpr off_t kUnclaimed = off_t{1} << 60;
// Above the tickets, a count is a lock at that distance from the middle of its range.
constexpr off_t kCountRange = off_t{1} << 61;
constexpr off_t kSentCount = kCountRange;
constexpr off_t kReceivedCount = 2 * kCountRange;
// Above those, an address is a lock whose distance has these fields.
constexpr off_t kAddress = 3 * kCountRange;
constexpr int kSlotBits = 16;
constexpr int kDescriptorBits = 21;

struct flock byte_range(short type, off_t start, off_t length) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
}

bool set_lock(int fd, short type, off_t place) {
  struct flock range = byte_range(type, place, 1);
  return fcntl(fd, F_OFD_SETLK, &range) == 0;
}

std::optional<off_t> add_lock(int fd, off_t bits) {
  const Result<Token> random = random_token();
  off_t place = 0;
  std::memcpy(&place, random.value_or(Token{}).data(), sizeof place);
  place = (place & kRandomPart) | bits | 2;
  return random && set_lock(fd, F_RDLCK, place) ? std::optional(place) : std::nullopt;
}

// Asked in the name of the process, the kernel shows the locks of the open file. If it cannot tell,
// the answer is `start`.
std::optional<off_t> find_lock(int fd, off_t start, off_t length) {
  struct flock range = byte_range(F_WRLCK, start, length);
  fcntl(fd, F_GETLK, &range);
  return range.l_type != F_UNLCK ? std::optional(range.l_start) : std::nullopt;
}

}  // namespace

std::optional<Ticket> Ticket::take(int fd, const Provenance& provenance) {
  const auto place = add_lock(fd, 0);
  return place ? std::optional(Ticket(*place, provenance)) : std::nullopt;
}

bool Ticket::issue_another(int fd) const {
  const Endpoint& listening = provenance_.listener.endpoint;
  return add_lock(fd, kUnclaimed | (provenance_.role == Role::kServer ? kServer : 0) |
                          (listening.address == Endpoint{}.address ? kAnyAddress : 0) |
                          (listening.family == AF_INET6 ? kIpv6 : 0) |
                          (provenance_.listener.ipv6_only ? kIpv6Only : 0))
      .has_value();
}

// Two receivers may claim the same ticket. Another then stays for good, which is safe.
std::optional<Ticket> Ticket::claim(int fd) {
  const off_t issued = find_lock(fd, kUnclaimed, kUnclaimed).value_or(kUnclaimed);
  const auto local = issued > kUnclaimed ? Endpoint::local_of(fd) : std::nullopt;
  if (!local) {
    return std::nullopt;
  }
  const Endpoint any{sa_family_t((issued & kIpv6) != 0 ? AF_INET6 : AF_INET), local->port};
  const auto ticket =
      take(fd, {(issued & kServer) != 0 ? Role::kServer : Role::kClient,
                {(issued & kAnyAddress) != 0 ? any : *local, (issued & kIpv6Only) != 0}});
  if (ticket) {
    set_lock(fd, F_UNLCK, issued);
  }
  return ticket;
}

void Ticket::write_surplus(int fd, const TcpInfo::Surplus& surplus) {
  struct flock earlier = byte_range(F_UNLCK, kSentCount, kAddress - kSentCount);
  fcntl(fd, F_OFD_SETLK, &earlier);
  set_lock(fd, F_RDLCK, kSentCount + kCountRange / 2 + surplus.sent);
  set_lock(fd, F_RDLCK, kReceivedCount + kCountRange / 2 + surplus.received);
}

TcpInfo::Surplus Ticket::read_surplus(int fd) {
  const auto count_in = [&](off_t range) {
    const off_t middle = range + kCountRange / 2;
    return find_lock(fd, range, kCountRange).value_or(middle) - middle;
  };
  return {count_in(kSentCount), count_in(kReceivedCount)};
}

void Ticket::write_address(int fd, const RecordAddress& address) {
  struct flock earlier = byte_range(F_UNLCK, kAddress, 0);
  fcntl(fd, F_OFD_SETLK, &earlier);
  const off_t fields = (off_t{address.process} << kDescriptorBits | address.arena_fd) << kSlotBits |
                       static_cast<off_t>(address.slot);
  set_lock(fd, F_RDLCK, kAddress + fields);
}

std::optional<Ticket::RecordAddress> Ticket::read_address(int fd) {
  const off_t fields = find_lock(fd, kAddress, 0).value_or(kAddress) - kAddress;
  if (fields <= 0) {
    return std::nullopt;
  }
  return RecordAddress{static_cast<pid_t>(fields >> (kDescriptorBits + kSlotBits)),
                       static_cast<int>(fields >> kSlotBits) & ((1 << kDescriptorBits) - 1),
                       static_cast<size_t>(fields & ((1 << kSlotBits) - 1))};
}

// A receiver takes its ticket before it removes the one that was issued, and issues one before it
// gives its own back. So neither step can hide it from all these looks.
bool Ticket::is_only_one(int fd) const {
  const auto none_is_unclaimed = [fd] { return !find_lock(fd, kUnclaimed, kUnclaimed); };
  return none_is_unclaimed() && !find_lock(fd, 0, place_) &&
         !find_lock(fd, place_ + 1, kUnclaimed - place_ - 1) && none_is_unclaimed();
}

void Ticket::give_back(int fd) const {
  if (children_ == children_before_) {
    set_lock(fd, F_UNLCK, place_);
  }
}

}  // namespace ibwsd
