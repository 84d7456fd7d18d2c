#pragma once

#include <cstddef>
#include <span>

#include "provider/support/private_fd.hpp"
#include "provider/support/result.hpp"

namespace ibwsd {

// A mapping of memory that has no name, so that only a process that is given its descriptor can
// open it, and that goes with its last user. Pages cost nothing until they are touched. The child
// of fork does not get it.
class SharedMemory {
 public:
  // Nobody can change the size, so no access within it faults.
  static Result<PrivateFd> create(const char* label, size_t size);
  // The largest size up to `wanted` that the process may give a file.
  static size_t largest_up_to(size_t wanted);
  // Maps the first `size` bytes. Refuses what create() did not make.
  static Result<SharedMemory> map(const PrivateFd& file, size_t size);
  // Maps another part of the file that map() was given, which may be closed by now.
  Result<SharedMemory> map_further(size_t offset, size_t size) const;

  SharedMemory(SharedMemory&& other) noexcept
      : bytes_(std::exchange(other.bytes_, {})), file_size_(other.file_size_) {}
  ~SharedMemory();

  std::span<std::byte> bytes() const { return bytes_; }
  template <typename Layout>
  Layout& as() const {
    return *reinterpret_cast<Layout*>(bytes_.data());
  }

 private:
  SharedMemory(void* address, size_t size, size_t file_size)
      : bytes_(static_cast<std::byte*>(address), size), file_size_(file_size) {}

  std::span<std::byte> bytes_;
  size_t file_size_;
};

}  // namespace ibwsd
