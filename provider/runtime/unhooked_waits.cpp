#include "provider/runtime/unhooked_waits.hpp"

#include <fcntl.h>
#include <gnu/libc-version.h>
#include <liburing.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <span>

#include "provider/runtime/io_uring_watch.hpp"
#include "provider/support/finally.hpp"
#include "provider/support/log.hpp"
#include "provider/support/private_fd.hpp"
#include "provider/support/proc_files.hpp"
#include "provider/support/text.hpp"

namespace ibwsd {
namespace {

constexpr int kHexadecimal = 16;

std::optional<ino_t> inode_of_socket(int fd) {
  struct stat status {};
  return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? std::optional(status.st_ino)
                                                             : std::nullopt;
}

std::string describe_descriptor(int fd) {
  return read_proc_file(concat("/proc/thread-self/fdinfo/", fd));
}

// The thread may have left its call and freed the memory, which only the kernel can read safely.
template <typename Item>
std::vector<Item> copy_of_array(uint64_t address, uint64_t count) {
  const PrivateFd memory(open("/proc/thread-self/mem", O_RDONLY | O_CLOEXEC));
  std::vector<Item> items(std::min<uint64_t>(count, 4096));
  const ssize_t size =
      pread(memory.get(), items.data(), items.size() * sizeof(Item), static_cast<off_t>(address));
  items.resize(std::max<ssize_t>(size, 0) / sizeof(Item));
  return items;
}

bool reads(const io_uring_sqe& request) {
  constexpr std::array kReads{IORING_OP_READ, IORING_OP_READV, IORING_OP_READ_FIXED, IORING_OP_RECV,
                              IORING_OP_RECVMSG};
  return std::ranges::find(kReads, request.opcode) != kReads.end();
}

AddressRange find_libc_code() {
  const auto within = reinterpret_cast<uintptr_t>(&gnu_get_libc_version);
  for (const AddressRange& range : list_mappings()) {
    if (within >= range.start && within < range.end) {
      return range;
    }
  }
  return {};
}

}  // namespace

bool UnhookedWaits::refresh(int rarity) {
  if (Clock::now() < looked_at_ + rarity * cost_ || descriptors_are_scarce()) {
    return false;
  }
  const Duration before = cpu_time_of_thread();
  by_inode_.clear();
  libc_code_ = libc_code_.end != 0 ? libc_code_ : find_libc_code();
  look_at_descriptors();
  for (const int thread : numbered_entries("/proc/self/task")) {
    look_at_thread(thread);
  }
  cost_ = cpu_time_of_thread() - before;
  looked_at_ = Clock::now();
  return true;
}

UnhookedWaits::Kind UnhookedWaits::on(int socket) const {
  const auto inode = by_inode_.empty() ? std::nullopt : inode_of_socket(socket);
  const auto found = inode ? by_inode_.find(*inode) : by_inode_.end();
  return found != by_inode_.end() ? found->second : Kind::kNone;
}

void UnhookedWaits::note(int fd, Kind kind) {
  if (const auto inode = inode_of_socket(fd)) {
    by_inode_[*inode] = std::max(by_inode_[*inode], kind);
  }
}

void UnhookedWaits::look_at_descriptors() {
  for (const int fd : numbered_entries("/proc/thread-self/fd")) {
    std::array<char, 32> text{};
    if (is_private(fd) ||
        readlink(concat("/proc/thread-self/fd/", fd).c_str(), text.data(), text.size() - 1) < 0) {
      continue;
    }
    if (const std::string_view target = text.data(); target == "anon_inode:[eventpoll]") {
      look_at_epoll_set(fd);
    } else if (target == "anon_inode:[io_uring]") {
      look_at_ring(fd);
    }
  }
}

// Each entry is a line such as "tfd: 5 events: 19 data: 5 pos:0 ino:61af sdev:8".
void UnhookedWaits::look_at_epoll_set(int fd) {
  constexpr std::string_view kLabel = " ino:";
  const std::string description = describe_descriptor(fd);
  std::string_view rest = description;
  for (size_t at = 0; (at = rest.find(kLabel)) != std::string_view::npos;) {
    rest.remove_prefix(at + kLabel.size());
    if (const auto inode = whole_number(take_until(rest, ' '), kHexadecimal)) {
      by_inode_.try_emplace(*inode, Kind::kForReadiness);
    }
  }
}

// The description lists the requests that wait, but not their descriptors. The last requests are
// still in the ring's memory.
void UnhookedWaits::look_at_ring(int fd) {
  constexpr std::string_view kMaskLabel = "SqMask:\t0x";
  const IoUringWatch* rings = IoUringWatch::installed;
  const std::string description =
      rings == nullptr || !rings->follows(fd) ? describe_descriptor(fd) : "";
  if (description.find("PollList:\n  op=") == std::string::npos) {
    return;
  }
  by_unknown_ring_ = true;
  const size_t label = description.find(kMaskLabel);
  std::string_view rest = label != std::string::npos ? &description[label + kMaskLabel.size()] : "";
  const size_t count = whole_number(take_until(rest, '\n'), kHexadecimal).value_or(0) + 1;
  const size_t size = count * sizeof(io_uring_sqe);
  void* const requests =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, IORING_OFF_SQES);
  if (requests == MAP_FAILED) {
    return;
  }
  const Finally unmap([&] { munmap(requests, size); });
  for (const io_uring_sqe& request : std::span(static_cast<const io_uring_sqe*>(requests), count)) {
    if (reads(request) && (request.flags & IOSQE_FIXED_FILE) == 0 &&
        description.find(concat(" op=", unsigned{request.opcode}, ",")) != std::string::npos) {
      note(request.fd, Kind::kForBytes);
    }
  }
}

// For a thread that sleeps in a call, the file has its number, and then in the form "0x1f" six
// arguments, the stack pointer and the instruction pointer.
void UnhookedWaits::look_at_thread(int thread) {
  const std::string line = read_proc_file(concat("/proc/self/task/", thread, "/syscall"));
  std::string_view rest = trimmed(line);
  const int64_t number = whole_number(take_until(rest, ' '), 10).value_or(-1);
  std::array<uint64_t, 8> arguments{};
  for (uint64_t& argument : arguments) {
    take_until(rest, 'x');
    argument = whole_number(take_until(rest, ' '), kHexadecimal).value_or(0);
  }
  // A call through libc has passed the hooks, so its number named no socket of the library's then.
  if (libc_code_.end == 0 ||
      (arguments.back() >= libc_code_.start && arguments.back() < libc_code_.end)) {
    return;
  }
  switch (number) {
    case SYS_read:
    case SYS_readv:
    case SYS_preadv2:
    case SYS_splice:
    case SYS_recvmsg:
    case SYS_recvfrom:
    case SYS_recvmmsg:
      return note(static_cast<int>(arguments[0]), Kind::kForBytes);
#ifdef SYS_poll
    case SYS_poll:
#endif
    case SYS_ppoll:
      return look_at_poll(arguments[0], arguments[1]);
#ifdef SYS_select
    case SYS_select:
#endif
    case SYS_pselect6:
      return look_at_select(arguments[0], arguments[1]);
    default:
      return;
  }
}

void UnhookedWaits::look_at_poll(uint64_t entries, uint64_t count) {
  for (const pollfd& entry : copy_of_array<pollfd>(entries, count)) {
    if ((entry.events & (POLLIN | POLLRDNORM)) != 0) {
      note(entry.fd, Kind::kForReadiness);
    }
  }
}

void UnhookedWaits::look_at_select(uint64_t count, uint64_t set) {
  constexpr size_t kBits = 64;
  const auto words = copy_of_array<uint64_t>(set, (count + kBits - 1) / kBits);
  for (size_t fd = 0; fd < std::min<size_t>(count, words.size() * kBits); ++fd) {
    if ((words[fd / kBits] >> (fd % kBits) & 1) != 0) {
      note(static_cast<int>(fd), Kind::kForReadiness);
    }
  }
}

}  // namespace ibwsd
