#include "provider/support/shared_memory.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <sys/syscall.h>
#include <algorithm>
#include <cerrno>

namespace ibwsd {
namespace {

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

}  // namespace

// Past this limit, ftruncate raises SIGXFSZ.
size_t SharedMemory::largest_up_to(size_t wanted) {
  rlimit limit{};
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 ? std::min<size_t>(limit.rlim_cur, wanted) : wanted;
}

Result<PrivateFd> SharedMemory::create(const char* label, size_t size) {
  if (largest_up_to(size) < size) {
    return make_error(EFBIG, "the limit on a file's size (ulimit -f) is too low for shared memory");
  }
  PrivateFd file(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || fchmod(file.get(), S_IRUSR | S_IWUSR) != 0 ||
      ftruncate(file.get(), static_cast<off_t>(size)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, kSeals) != 0) {
    return system_error("making shared memory", errno);
  }
  return file;
}

Result<SharedMemory> SharedMemory::map(const PrivateFd& file, size_t size) {
  struct stat facts {};
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct statfs kind {};
  // A file of huge pages would fault for lack of them.
  if (seals < 0 || (seals & kSeals) != kSeals || fstat(file.get(), &facts) != 0 ||
      facts.st_size < static_cast<off_t>(size) || fstatfs(file.get(), &kind) != 0 ||
      kind.f_type != TMPFS_MAGIC) {
    return make_error(EPROTO, "the peer's shared memory is not sealed, or has the wrong size");
  }
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) {
    return system_error("mapping shared memory", errno);
  }
  madvise(address, size, MADV_DONTFORK);
  madvise(address, size, MADV_DONTDUMP);
  return SharedMemory(address, size, facts.st_size);
}

// With an old size of 0, mremap maps a shared mapping's file a second time. The copy starts where
// the original does, so it is first made long enough and then cut.
Result<SharedMemory> SharedMemory::map_further(size_t offset, size_t size) const {
  if (offset + size > file_size_) {
    return make_error(EFBIG, "the shared memory is too small (see ulimit -f)");
  }
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* const copy = mremap(bytes_.data(), 0, page, MREMAP_MAYMOVE);
  if (copy == MAP_FAILED) {
    return system_error("mapping shared memory", errno);
  }
  SharedMemory mapped(copy, page, 0);
  // After mlockall, growing it would fill every page on the way. A sanitizer ignores libc's call.
  syscall(SYS_munlock, copy, page);
  void* const grown = mremap(copy, page, offset + size, MREMAP_MAYMOVE);
  if (grown == MAP_FAILED) {
    return system_error("mapping shared memory", errno);
  }
  munmap(grown, offset);
  mapped.bytes_ = {static_cast<std::byte*>(grown) + offset, size};
  return mapped;
}

SharedMemory::~SharedMemory() {
  if (!bytes_.empty()) {
    munmap(bytes_.data(), bytes_.size());
  }
}

}  // namespace ibwsd
