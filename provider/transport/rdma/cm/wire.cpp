#include "provider/transport/rdma/cm/wire.hpp"

#include <sys/random.h>

#include <cerrno>

#include "provider/support/codec.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {
namespace {

constexpr std::array<char, 4> kMagic{'I', 'W', 'S', 'D'};
constexpr size_t kRoomInReply = 196;  // The largest of them.

void fields(auto& codec, Request& request) {
  codec(request.client_port, request.server_port, request.mtu, request.failover);
  alternate_fields(codec, request.alternate);
  codec(request.spare, request.nonce, request.mac);
}

void fields(auto& codec, Reply& reply) {
  codec(reply.challenge, reply.mtu, reply.failover);
  alternate_fields(codec, reply.alternate);
  codec(reply.mac);
}

void fields(auto& codec, Rejection& rejection) {
  codec(rejection.cause, rejection.detail);
}

void fields(auto& codec, Offer& offer) {
  ends_fields(codec, offer.flow.ends);
  codec(offer.flow.network, offer.link, offer.challenge);
}

void rail_fields(auto& codec, auto& rail) {
  codec(rail.index, rail.up, rail.address.prefix, rail.address.guid, rail.port, rail.join_token);
}

bool is_mtu(uint8_t code) {
  return code >= 1 && code <= 5;
}

bool in_range(const Request& request) {
  return is_mtu(request.mtu) && request.failover <= Request::Failover::kOffered;
}

bool in_range(const Reply& reply) {
  return is_mtu(reply.mtu) && reply.failover <= Reply::Failover::kAccepted;
}

bool in_range(const Rejection& rejection) {
  return rejection.cause <= Rejection::Cause::kRedirect;
}

bool in_range(const Offer& offer) {
  return offer.link != 0;
}

template <typename Message>
std::vector<std::byte> encode_message(Message message) {
  std::vector<std::byte> bytes(kRoomInReply);
  Encoder encoder(bytes);
  encoder(kMagic, kWireVersion);
  fields(encoder, message);
  bytes.resize(encoder.size());
  return bytes;
}

template <typename Message>
Result<Message> decode_message(std::span<const std::byte> bytes) {
  Decoder decoder(bytes);
  std::array<char, 4> magic{};
  uint8_t version = 0;
  decoder(magic, version);
  if (!decoder.ok() || magic != kMagic) {
    return make_error(ENOMSG, "another program has the RDMA port");
  }
  if (version != kWireVersion) {
    return make_error(EPROTONOSUPPORT,
                      concat("it speaks version ", version, ", not ", kWireVersion));
  }
  Message message;
  fields(decoder, message);
  if (!decoder.ok() || !in_range(message)) {
    return make_error(EBADMSG, "its message is cut short or has a field out of range");
  }
  return message;
}

}  // namespace

Result<Token> random_token() {
  Token token{};
  ssize_t size = 0;
  do {
    size = getrandom(token.data(), token.size(), 0);
  } while (size < 0 && errno == EINTR);
  // A seccomp filter can make the call return 0.
  if (size != std::ssize(token)) {
    return system_error("getrandom", size < 0 ? errno : EIO);
  }
  return token;
}

Result<Secrets> fresh_secrets(const Token& peer_challenge) {
  Secrets secrets{.peer_challenge = peer_challenge};
  for (Token* secret : {&secrets.own_challenge, &secrets.move_secret, &secrets.salt}) {
    const Token token = IBWSD_TRY(random_token());
    *secret = token;
  }
  return secrets;
}

std::array<std::byte, RailMessage::kSize> RailMessage::encode() const {
  std::array<std::byte, kSize> bytes{};
  Encoder encoder(bytes);
  encoder(kType);
  rail_fields(encoder, *this);
  return bytes;
}

std::optional<RailMessage> RailMessage::decode(std::span<const std::byte> bytes) {
  uint8_t type = 0;
  RailMessage message;
  Decoder decoder(bytes);
  decoder(type);
  rail_fields(decoder, message);
  const bool sound = decoder.ok() && type == kType && message.index < kMostRails;
  return sound ? std::optional(message) : std::nullopt;
}

std::vector<std::byte> encode(const Request& request) {
  return encode_message(request);
}

std::vector<std::byte> encode(const Reply& reply) {
  return encode_message(reply);
}

std::vector<std::byte> encode(const Rejection& rejection) {
  return encode_message(rejection);
}

std::vector<std::byte> encode(const Offer& offer) {
  return encode_message(offer);
}

Result<Offer> decode_offer(std::span<const std::byte> bytes) {
  return decode_message<Offer>(bytes);
}

Result<Request> decode_request(std::span<const std::byte> bytes) {
  return decode_message<Request>(bytes);
}

Result<Reply> decode_reply(std::span<const std::byte> bytes) {
  return decode_message<Reply>(bytes);
}

Result<Rejection> decode_rejection(std::span<const std::byte> bytes) {
  return decode_message<Rejection>(bytes);
}

}  // namespace ibwsd
