#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace differential {

// 0 is the end that connected, and 1 the end that accepted.
using Side = int;

inline Side other(Side side) {
  return 1 - side;
}

inline constexpr size_t kLargestCall = 6 << 20;

// What every stream carries from `offset` on. `size` is at most kLargestCall.
std::span<const std::byte> pattern(uint64_t offset, size_t size);

struct End {
  // Calls use the newest descriptor.
  int fd() const { return descriptors.back(); }

  std::vector<int> descriptors;
  int epoll = -1;
  uint64_t sent = 0;
  uint64_t received = 0;
};

// Both ends of a loopback TCP connection.
struct Pair {
  // libc itself makes the descriptors, so that the preload never learns of them.
  static Pair on_kernel();
  static Pair on_ibwsd();

  End& operator[](Side side) { return ends.at(side); }

  const char* name;
  std::array<End, 2> ends;
};

// The kernel's own count of the bytes that have reached this socket, asked past the preload.
uint64_t bytes_through_kernel(int fd);

}  // namespace differential
