// The private data of a REQ, a REP and a REJ, which anybody on the fabric can send, and the
// messages that set a same-host link up.
#include <cerrno>

#include "provider/transport/rdma/cm/cm_messages.hpp"
#include "provider/transport/shm/directory_peer.hpp"
#include "provider/transport/shm/host_peer.hpp"
#include "tests/fuzz/targets.hpp"

namespace ibwsd::fuzz {
namespace {

// What the connection manager carries, less Linux's own header.
constexpr size_t kRoomInRequest = 56;
constexpr size_t kRoomInReply = 196;
constexpr size_t kRoomInRejection = 148;
constexpr size_t kPreambleSize = 5;

bool sound(const Request& request) {
  return request.mtu >= 1 && request.mtu <= 5 && request.failover <= Request::Failover::kOffered;
}

bool sound(const Reply& reply) {
  return reply.mtu >= 1 && reply.mtu <= 5 && reply.failover <= Reply::Failover::kAccepted;
}

bool sound(const Rejection& rejection) {
  return rejection.cause <= Rejection::Cause::kOtherClass;
}

bool sound(const Offer& offer) {
  return offer.link != 0;
}

bool sound(const DirectoryMessage& message) {
  return message.link != 0 && message.step <= DirectoryMessage::Step::kChannel;
}

template <typename Message>
void check_private_data(Result<Message> (*decode)(Bytes), Bytes bytes, size_t room) {
  const Result<Message> message = decode(bytes);
  if (!message) {
    const int code = message.error().code;
    require(code == ENOMSG || code == EPROTONOSUPPORT || code == EBADMSG, "a documented error");
    require(!message.error().message.empty(), "a refusal names its reason");
    return;
  }
  require(sound(*message), "an accepted message has every field in range");
  const std::vector<std::byte> encoded = encode(*message);
  require(encoded.size() <= std::min(room, bytes.size()), "a message fits, and was all there");
  // Any byte but 0 is a true flag, and comes back as 1.
  const auto same = [](std::byte ours, std::byte theirs) {
    return ours == theirs || (std::is_same_v<Message, Request> && ours == std::byte{1});
  };
  require(std::ranges::equal(encoded, bytes.first(encoded.size()), same), "no field is altered");
  const Result<Message> again = decode(encoded);
  require(again && encode(*again) == encoded, "a message survives a round trip");
  require(!decode(Bytes(encoded).first(encoded.size() - 1)), "a message cut short is refused");
}

void check_private_data(Bytes bytes) {
  check_private_data(decode<Request>, bytes, kRoomInRequest);
  check_private_data(decode<Reply>, bytes, kRoomInReply);
  check_private_data(decode<Rejection>, bytes, kRoomInRejection);
  check_private_data(decode<Offer>, bytes, kRoomInReply);
  check_private_data(decode<DirectoryMessage>, bytes, kRoomInReply);
}

}  // namespace

void private_data(Bytes bytes) {
  check_private_data(bytes);
  // Random bytes would never get past the magic and the version.
  std::vector<std::byte> ours = encode(Rejection{});
  ours.resize(kPreambleSize);
  ours.insert(ours.end(), bytes.begin(), bytes.end());
  check_private_data(ours);
}

}  // namespace ibwsd::fuzz
