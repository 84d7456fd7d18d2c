#include "provider/transport/shm/ring_filler.hpp"

#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace ibwsd {
namespace {

constexpr size_t kSmallestTimed = 16 << 10;

void copy_past_caches(std::span<const std::byte> from, std::byte* to) {
  size_t done = 0;
#if defined(__x86_64__)
  constexpr size_t kLine = 64;
  done = -reinterpret_cast<uintptr_t>(to) % kLine;
  std::memcpy(to, from.data(), done);
  for (; from.size() - done >= kLine; done += kLine) {
    const auto* source = reinterpret_cast<const __m128i*>(&from[done]);
    auto* target = reinterpret_cast<__m128i*>(to + done);
    for (size_t part = 0; part < kLine / sizeof(__m128i); ++part) {
      _mm_stream_si128(target + part, _mm_loadu_si128(source + part));
    }
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from.data() + done, from.size() - done);
}

}  // namespace

void RingFiller::copy(std::span<const std::byte> from, std::byte* to) {
  if (from.size() < kSmallestTimed) {
    std::memcpy(to, from.data(), from.size());
    return;
  }
  const bool past_caches = past_caches_.try_other();
  const Deadline start = Clock::now();
  if (past_caches) {
    copy_past_caches(from, to);
  } else {
    std::memcpy(to, from.data(), from.size());
  }
  past_caches_.note(past_caches, from.size(), Clock::now() - start);
}

}  // namespace ibwsd
