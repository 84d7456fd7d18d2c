#pragma once

#include <atomic>
#include <cstdint>

#include "provider/support/lease.hpp"

namespace ibwsd {

// A word of a checkpoint in shared memory, which a former owner cannot change.
//
// Its writer may be stopped at any instruction, and go on when the memory has a new use. So the
// word also depends on a serial number, which is new for each use.
class FencedWord {
 public:
  // False if the lease is lost.
  bool write(const Lease& lease, uint64_t serial, uint64_t value) {
    return lease.update(word_, [&](uint64_t /*old*/) { return origin(serial) + value; });
  }
  uint64_t read(uint64_t serial) const { return word_.load() - origin(serial); }

  // For an offset, which its writer advances until another process fences it off. The first gives
  // false if that has happened, or if the word has a new use.
  bool advance(uint64_t serial, uint64_t from, uint64_t to) {
    uint64_t expected = origin(serial) + from;
    return word_.compare_exchange_strong(expected, origin(serial) + to);
  }
  // Gives the last offset that it will ever have, unless the lease is lost.
  uint64_t fence(const Lease& lease, uint64_t serial) {
    const uint64_t zero = origin(serial);
    lease.update(word_, [zero](uint64_t old) { return zero + ((old - zero) | kFenced); });
    return read(serial) & ~kFenced;
  }

 private:
  static constexpr uint64_t kFenced = uint64_t{1} << 63;

  // The golden ratio puts the origins of any nearby serial numbers far apart.
  static uint64_t origin(uint64_t serial) { return serial * 0x9e3779b97f4a7c15; }

  std::atomic<uint64_t> word_;
};

}  // namespace ibwsd
