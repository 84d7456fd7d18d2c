#include "examples/client/pattern.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace example {

namespace {

using Word = std::array<std::byte, sizeof(uint64_t)>;
constexpr size_t kWordSize = sizeof(Word);

// Both steps are one to one, so no two words of a stream are equal.
Word word_holding(uint64_t offset) {
  constexpr uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
  const uint64_t product = (offset / kWordSize + 1) * kOddMultiplier;
  return std::bit_cast<Word>(product ^ product >> 32);
}

}  // namespace

void fill_pattern(std::span<std::byte> bytes, uint64_t offset) {
  size_t done = 0;
  const auto fill_bytewise_until = [&](size_t end) {
    for (; done < end; ++done) {
      bytes[done] = word_holding(offset + done)[(offset + done) % kWordSize];
    }
  };
  fill_bytewise_until(std::min(bytes.size(), (kWordSize - offset % kWordSize) % kWordSize));
  for (; done + kWordSize <= bytes.size(); done += kWordSize) {
    std::memcpy(&bytes[done], word_holding(offset + done).data(), kWordSize);
  }
  fill_bytewise_until(bytes.size());
}

Status check_pattern(std::span<const std::byte> bytes, uint64_t offset) {
  std::array<std::byte, 4096> scratch;
  while (!bytes.empty()) {
    const auto expected = std::span(scratch).first(std::min(bytes.size(), scratch.size()));
    fill_pattern(expected, offset);
    if (std::memcmp(expected.data(), bytes.data(), expected.size()) != 0) {
      const auto [sent, echoed] = std::mismatch(expected.begin(), expected.end(), bytes.begin());
      return make_error(EBADMSG, "wrong byte at offset " +
                                     std::to_string(offset + (sent - expected.begin())) +
                                     ": sent " + std::to_string(std::to_integer<int>(*sent)) +
                                     ", got " + std::to_string(std::to_integer<int>(*echoed)));
    }
    bytes = bytes.subspan(expected.size());
    offset += expected.size();
  }
  return {};
}

}  // namespace example
