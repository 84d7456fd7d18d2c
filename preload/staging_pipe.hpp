#pragma once

#include <array>
#include <memory>
#include <span>

#include "provider/stream/io_cursor.hpp"
#include "provider/support/private_fd.hpp"

namespace ibwsd {

// A buffer, and a pipe that is empty between calls. Only through another pipe can one read or
// write a blocking pipe of the program's without waiting. Only inside the library.
class StagingPipe {
 public:
  static constexpr size_t kPiece = 64 << 10;
  struct GiveBack {
    void operator()(StagingPipe* pipe) const;
  };
  using Lease = std::unique_ptr<StagingPipe, GiveBack>;

  // Empty if no descriptors are left.
  static Lease acquire();
  static void forget_after_fork();

  std::span<std::byte> buffer(size_t size) { return std::span(buffer_).first(size); }
  // None of these waits. From a part of the buffer to `pipe`, as much as fits. The rest stays.
  IoResult put(int pipe, std::span<std::byte> bytes);
  // From `pipe` to the buffer:
  IoResult take(int pipe, size_t most);

 private:
  void empty(std::span<std::byte> room);

  PrivateFd reading_;
  PrivateFd writing_;
  std::array<std::byte, kPiece> buffer_;
};

}  // namespace ibwsd
