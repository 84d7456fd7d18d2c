#include "provider/socket/owner_arena.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "provider/support/log.hpp"
#include "provider/support/proc_files.hpp"
#include "provider/support/shared_memory.hpp"
#include "provider/support/unique_fd.hpp"
#include "provider/transport/wire.hpp"

namespace ibwsd {
namespace {

// Only whole pages can be mapped and freed.
uint64_t in_whole_pages(uint64_t size) {
  const uint64_t page = getpagesize();
  return (size + page - 1) / page * page;
}

constexpr std::string_view kFileName = "ibwsd-owners";

}  // namespace

std::shared_ptr<OwnerArena> OwnerArena::create(size_t slots) {
  const size_t size = (slots + 1) * kSlotSize;
  const std::array<uint64_t, 3> header{size, kWireVersion, in_whole_pages(size)};
  static_assert(sizeof header == sizeof(Header));
  PrivateFd file(memfd_create(kFileName.data(), MFD_CLOEXEC));
  // A later holder may not be allowed to make the file any longer, and its holes cost nothing.
  const size_t length = SharedMemory::largest_up_to(size_t{1} << 50);
  const bool made = length >= size && ftruncate(file.get(), static_cast<off_t>(length)) == 0 &&
                    pwrite(file.get(), header.data(), sizeof header, 0) == sizeof header;
  return made ? open(std::move(file)) : nullptr;
}

std::shared_ptr<OwnerArena> OwnerArena::open(PrivateFd file) {
  auto arena = borrow(file.get());
  if (arena) {
    bequeath(file.get());
    arena->file_ = std::move(file);
  }
  return arena;
}

std::shared_ptr<OwnerArena> OwnerArena::borrow(int fd) {
  std::array<uint64_t, 2> start{};
  const auto& [size, version] = start;
  const bool known = pread(fd, start.data(), sizeof start, 0) == sizeof start && size > kSlotSize &&
                     version == kWireVersion;
  void* address =
      known ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;
  if (address == MAP_FAILED) {
    return nullptr;
  }
  madvise(address, size, MADV_DONTDUMP);
  return std::make_shared<OwnerArena>(std::span(static_cast<std::byte*>(address), size));
}

// The file is not opened for use until it is known to be an arena.
std::shared_ptr<OwnerArena> OwnerArena::open_in(pid_t process, int fd) {
  const std::string directory = concat("/proc/", process);
  const UniqueFd place(::open(concat(directory, "/fd/", fd).c_str(), O_PATH | O_CLOEXEC));
  const std::string path = concat("/proc/self/fd/", place.get());
  struct stat status {};
  const bool is_ours = place && fstat(place.get(), &status) == 0 && status.st_uid == geteuid() &&
                       target_of(path) == concat("/memfd:", kFileName, " (deleted)") &&
                       target_of(directory + "/ns/pid") == target_of("/proc/self/ns/pid");
  return is_ours ? open(PrivateFd(::open(path.c_str(), O_RDWR | O_CLOEXEC))) : nullptr;
}

bool OwnerArena::may_open_another() {
  return count_ < getdtablesize() / 8 && !descriptors_are_scarce();
}

OwnerArena::~OwnerArena() {
  --count_;
  munmap(mapped_.data(), mapped_.size());
}

void OwnerArena::Unmap::operator()(std::byte* address) const {
  munmap(address, extent.size);
}

OwnerArena::Mapping OwnerArena::allocate(size_t size) {
  size = in_whole_pages(size);
  const Extent extent{header().end.fetch_add(size), size};
  const auto offset = static_cast<off_t>(extent.offset);
  const auto length = static_cast<off_t>(size);
  // Unlike a write, a mapping is not subject to the limit on a file's size.
  void* const place = offset + length <= lseek(fd(), 0, SEEK_END) &&
                              fallocate(fd(), FALLOC_FL_KEEP_SIZE, offset, length) == 0
                          ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd(), offset)
                          : MAP_FAILED;
  if (place == MAP_FAILED) {
    free(extent);
    return nullptr;
  }
  return {static_cast<std::byte*>(place), {extent}};
}

bool OwnerArena::read(uint64_t offset, std::span<std::byte> into) const {
  return into.empty() ||
         pread(fd(), into.data(), into.size(), static_cast<off_t>(offset)) == std::ssize(into);
}

void OwnerArena::free(const Extent& extent) {
  if (extent.size > 0) {
    fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(extent.offset),
              static_cast<off_t>(extent.size));
  }
}

}  // namespace ibwsd
