#pragma once

#include <algorithm>

#include "provider/stream/records.hpp"

// The 16 bytes that an end writes into the anchor to show that it holds the TCP connection:
//
//   a fixed prefix (4), the writer's random salt (6), the salt XOR the reader's challenge (6)
//
// The salt never crosses the link, so the reader can neither choose nor foretell a byte after the
// prefix. The challenge is new for each link, so a forger cannot pass a program's bytes off as a
// token. No byte is ASCII, and so a server that does not run ibwsd never finds a command in one.
namespace ibwsd::token {

inline constexpr std::array kPrefix{std::byte{0xf9}, std::byte{0xc1}, std::byte{0xb5},
                                    std::byte{0xd7}};
inline constexpr size_t kSaltSize = (sizeof(Token) - kPrefix.size()) / 2;

// What a client sends first, as urgent data, to a server that it has no reason to trust.
inline constexpr std::byte kUrgentByte{0xfa};

inline Token make(const Token& challenge, std::span<const std::byte> salt) {
  constexpr std::byte kNotAscii{0x80};
  Token made{};
  std::ranges::copy(kPrefix, made.begin());
  for (size_t i = 0; i < kSaltSize; ++i) {
    made[kPrefix.size() + i] = salt[i] | kNotAscii;
    made[kPrefix.size() + kSaltSize + i] = (salt[i] ^ challenge[i]) | kNotAscii;
  }
  return made;
}

// Whether the first `size` bytes of `seen` are the start of an answer to `challenge`.
inline bool begins(std::span<const std::byte, sizeof(Token)> seen, size_t size,
                   const Token& challenge) {
  const Token answer = make(challenge, seen.subspan(kPrefix.size()));
  return std::ranges::equal(seen.first(size), std::span(answer).first(size));
}

}  // namespace ibwsd::token
