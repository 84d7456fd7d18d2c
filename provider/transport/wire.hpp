// What the set-up messages of all transports share. docs/protocol.md gives the layouts.
#pragma once

#include "provider/stream/proof.hpp"
#include "provider/support/codec.hpp"
#include "provider/support/log.hpp"
#include "provider/support/result.hpp"

namespace ibwsd {

inline constexpr uint8_t kWireVersion = 16;
inline constexpr std::array<char, 4> kWireMagic{'I', 'W', 'S', 'D'};

// These fail, and never give bytes that could be foretold, if the kernel has none to give.
Result<Token> random_token();
Result<Secrets> fresh_secrets(const Token& peer_challenge = {});

// A message has fields(codec), which lists its fields in order, and in_range().
template <typename Message>
std::vector<std::byte> encode(Message message) {
  constexpr size_t kLargest = 196;  // The private data of a REP.
  std::vector<std::byte> bytes(kLargest);
  Encoder encoder(bytes);
  encoder(kWireMagic, kWireVersion);
  message.fields(encoder);
  bytes.resize(encoder.size());
  return bytes;
}

// The error's code is ENOMSG if the bytes are not ibwsd's at all, EPROTONOSUPPORT if they are
// another version's, and EBADMSG if a field is out of range.
template <typename Message>
Result<Message> decode(std::span<const std::byte> bytes) {
  Decoder decoder(bytes);
  std::array<char, 4> magic{};
  uint8_t version = 0;
  decoder(magic, version);
  if (!decoder.ok() || magic != kWireMagic) {
    return make_error(ENOMSG, "another program has the RDMA port");
  }
  if (version != kWireVersion) {
    return make_error(EPROTONOSUPPORT,
                      concat("it speaks version ", version, ", not ", kWireVersion));
  }
  Message message;
  message.fields(decoder);
  if (!decoder.ok() || !message.in_range()) {
    return make_error(EBADMSG, "its message is cut short or has a field out of range");
  }
  return message;
}

}  // namespace ibwsd
