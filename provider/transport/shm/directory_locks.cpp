#include "provider/transport/shm/directory_locks.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "provider/support/runtime_directory.hpp"

namespace ibwsd {
namespace {

// A claim's start has its subject and the inode, and its length is the name. The subjects are the
// ports, and then the values of a timestamp's lowest byte. There is no port 0, so that range has
// the listeners' byte and then one byte for each name.
constexpr off_t kBytesOfInode = DirectoryAddress::kNames;
constexpr off_t kBytesOfSubject = kBytesOfInode << 32;
constexpr off_t kPorts = 1 << 16;
constexpr int kByteValues = 1 << 8;
constexpr off_t kListenersByte = 0;

// The timestamps' advertisements follow. One's start has its tier, its first timestamp's lowest
// byte and the port, and its length is the number of its timestamps. A tier has the advertisements
// up to a length, so that a search need not go through all the short ones to find the few long
// ones.
constexpr off_t kFirstAdvertisement = (kPorts + kByteValues) * kBytesOfSubject;
constexpr off_t kBytesOfPort = off_t{2} * kByteValues;
constexpr off_t kBytesOfTimestamp = kPorts * kBytesOfPort;
constexpr auto kLongestInTier = std::to_array({4, 16, 64, kByteValues});

off_t start_of_claim(off_t subject, const DirectoryAddress& address) {
  return subject * kBytesOfSubject + address.inode * kBytesOfInode;
}

off_t start_of_advertisements(size_t tier, int low_byte) {
  return kFirstAdvertisement +
         (static_cast<off_t>(tier) * kByteValues + low_byte) * kBytesOfTimestamp;
}

bool set_range(int fd, short type, off_t start, off_t length) {
  struct flock range {
    .l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length
  };
  return fcntl(fd, F_OFD_SETLK, &range) == 0;
}

// Asked in the name of the process, the kernel also shows the locks of this process's open files.
// Empty if the kernel does not say.
std::optional<struct flock> lock_in(off_t start, off_t end) {
  struct flock range {
    .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = start, .l_len = end - start
  };
  const int fd = runtime_directory::shared_fd();
  return fd >= 0 && fcntl(fd, F_GETLK, &range) == 0 ? std::optional(range) : std::nullopt;
}

bool is_known_free(off_t start, off_t end) {
  const auto found = start < end ? lock_in(start, end) : std::nullopt;
  return start == end || (found && found->l_type == F_UNLCK);
}

// The kernel names one lock of a range at a time, so the search goes on at both sides of that.
std::vector<struct flock> locks_in(std::vector<std::pair<off_t, off_t>> ranges) {
  constexpr size_t kMostQuestions = 64;
  std::vector<struct flock> locks;
  for (size_t next = 0; next < std::min(ranges.size(), kMostQuestions); ++next) {
    const auto [start, end] = ranges[next];
    const auto found = start < end ? lock_in(start, end) : std::nullopt;
    if (found && found->l_type != F_UNLCK && found->l_start >= start && found->l_len > 0 &&
        found->l_len < end - found->l_start) {
      locks.push_back(*found);
      ranges.emplace_back(start, found->l_start);
      ranges.emplace_back(found->l_start + found->l_len, end);
    }
  }
  return locks;
}

}  // namespace

void directory_locks::announce_listener() {
  set_range(runtime_directory::shared_fd(), F_RDLCK, kListenersByte, 1);
}

bool directory_locks::has_listener() {
  const auto found = lock_in(kListenersByte, kListenersByte + 1);
  return found && found->l_type != F_UNLCK;
}

std::optional<DirectoryAddress> directory_locks::find_claim(uint16_t port) {
  const auto found = lock_in(port * kBytesOfSubject, (port + 1) * kBytesOfSubject);
  if (!found || found->l_type == F_UNLCK || found->l_len <= 0 || found->l_len >= kBytesOfInode) {
    return std::nullopt;
  }
  return DirectoryAddress{.name = static_cast<uint32_t>(found->l_len),
                          .inode = static_cast<uint32_t>(found->l_start / kBytesOfInode)};
}

std::set<uint16_t> directory_locks::ports_with_timestamp(uint8_t low_byte) {
  std::vector<std::pair<off_t, off_t>> ranges;
  for (size_t tier = 0; tier < kLongestInTier.size(); ++tier) {
    const int earliest = low_byte + 1 - kLongestInTier[tier];
    ranges.emplace_back(start_of_advertisements(tier, std::max(earliest, 0)),
                        start_of_advertisements(tier, low_byte + 1));
    if (earliest < 0) {
      ranges.emplace_back(start_of_advertisements(tier, earliest + kByteValues),
                          start_of_advertisements(tier, kByteValues));
    }
  }
  std::set<uint16_t> ports;
  for (const struct flock& lock : locks_in(std::move(ranges))) {
    if (static_cast<uint8_t>(low_byte - lock.l_start / kBytesOfTimestamp) < lock.l_len) {
      ports.insert(static_cast<uint16_t>(lock.l_start / kBytesOfPort));
    }
  }
  return ports;
}

void directory_locks::hold_name(uint32_t name) {
  set_range(runtime_directory::own_fd(), F_RDLCK, name, 1);
}

void directory_locks::release_name(uint32_t name) {
  set_range(runtime_directory::own_fd(), F_UNLCK, name, 1);
}

bool directory_locks::is_name_held(uint32_t name) {
  return !is_known_free(name, off_t{name} + 1);
}

Result<std::shared_ptr<DirectoryLock>> DirectoryLock::Table::claim_port(
    uint16_t port, const DirectoryAddress& address) {
  return lock(start_of_claim(port, address), address.name);
}

Result<std::shared_ptr<DirectoryLock>> DirectoryLock::Table::claim_timestamp(
    uint8_t low_byte, const DirectoryAddress& address) {
  return lock(start_of_claim(kPorts + low_byte, address), address.name);
}

Result<std::shared_ptr<DirectoryLock>> DirectoryLock::Table::advertise_timestamp(
    const SynMark& mark, uint16_t port) {
  const int length = mark.slack + 1;
  const size_t tier = std::ranges::lower_bound(kLongestInTier, length) - kLongestInTier.begin();
  return lock(
      start_of_advertisements(tier, static_cast<uint8_t>(mark.timestamp)) + port * kBytesOfPort,
      length);
}

Result<std::shared_ptr<DirectoryLock>> DirectoryLock::Table::lock(off_t start, off_t length) {
  std::shared_ptr<DirectoryLock> use;  // Its destructor takes the mutex.
  const Guard guard(mutex_);
  size_t& uses = uses_[start];
  use = std::make_shared<DirectoryLock>(*this, start, length);
  ++uses;
  if (!set_range(runtime_directory::own_fd(), F_RDLCK, start, length)) {
    return system_error("locking the runtime directory", errno);
  }
  return use;
}

void DirectoryLock::Table::unlock(off_t start, off_t length) {
  const Guard guard(mutex_);
  if (const auto uses = uses_.find(start); --uses->second == 0) {
    set_range(runtime_directory::own_fd(), F_UNLCK, start, length);
    uses_.erase(uses);
  }
}

// Behind NAT a relay can name another port to each end, so the timestamp is claimed too. Two
// processes' connections with one timestamp then take turns.
Result<Claims> Claims::post(DirectoryLock::Table& table, const DirectoryAddress& address,
                            uint16_t port, const SynMark& mark) {
  Claims claims;
  auto of_port = IBWSD_TRY(table.claim_port(port, address));
  IBWSD_TRY(claims.keep_if_unrivalled(std::move(of_port)));
  for (uint32_t later = 0; later <= mark.slack; ++later) {
    auto of_timestamp =
        IBWSD_TRY(table.claim_timestamp(static_cast<uint8_t>(mark.timestamp + later), address));
    IBWSD_TRY(claims.keep_if_unrivalled(std::move(of_timestamp)));
  }
  return claims;
}

Status Claims::keep_if_unrivalled(std::shared_ptr<DirectoryLock> claim) {
  const off_t own = claim->start();
  const off_t first = own / kBytesOfSubject * kBytesOfSubject;
  // After chroot the answers would be about another file.
  if (!is_known_free(first, own) || !is_known_free(own + kBytesOfInode, first + kBytesOfSubject) ||
      runtime_directory::is_absent()) {
    return make_error(EADDRINUSE, "another process claims the connection in the runtime directory");
  }
  locks_.push_back(std::move(claim));
  return {};
}

}  // namespace ibwsd
