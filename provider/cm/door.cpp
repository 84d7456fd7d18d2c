#include "provider/cm/door.hpp"

#include <sys/epoll.h>
#include <sys/un.h>

#include "provider/cm/wire.hpp"
#include "provider/support/codec.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {
namespace {

constexpr size_t kClaimSize = 50;

void claim_fields(auto& codec, auto& claim) {
  for (auto* end : {&claim.ends.local, &claim.ends.peer}) {
    codec(end->family, end->port, end->address, end->scope);
  }
  codec(claim.rdma_port);
}

// An abstract name: it belongs to the network namespace, as the TCP port does, and goes with its
// holder. A forged claim can misdirect a request, which then fails its proof.
struct MailboxName {
  explicit MailboxName(const DoorAddress& door) {
    const std::string name = concat("ibwsd-door-", kWireVersion, "/", door.endpoint.text());
    size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 +
                                  name.copy(address.sun_path + 1, sizeof address.sun_path - 1));
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t size;
};

PrivateFd datagram_socket() {
  return PrivateFd(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

}  // namespace

Result<std::unique_ptr<CmId>> listen_for_requests(CmChannel& channel, const DoorAddress& address,
                                                  CmId::Handler handler) {
  constexpr int kUnreadRequests = 1024;
  auto id = channel.create_id(std::move(handler));
  if (!id) {
    return id;
  }
  if (address.endpoint.family == AF_INET6) {
    std::ignore = (*id)->set_option(RDMA_OPTION_ID_AFONLY, address.ipv6_only ? 1 : 0);
  }
  sockaddr_storage local = address.endpoint.to_sockaddr();
  if (rdma.rdma_bind_addr((*id)->get(), as_sockaddr(local)) != 0 ||
      rdma.rdma_listen((*id)->get(), kUnreadRequests) != 0) {
    return system_error(concat("listening on RDMA port ", address.endpoint.text()).c_str(), errno);
  }
  adopt_cm_context((*id)->get()->verbs);
  return id;
}

Result<std::unique_ptr<Door>> Door::open(EventLoop& loop, CmChannel& channel,
                                         const DoorAddress& address, Handlers handlers) {
  auto door = std::make_unique<Door>();
  door->handlers_ = std::move(handlers);
  door->mailbox_ = datagram_socket();
  const MailboxName name(address);
  if (!door->mailbox_ || bind(door->mailbox_.get(), name.get(), name.size) != 0) {
    return system_error(concat("holding the door of ", address.endpoint.text()).c_str(), errno);
  }
  auto listener = listen_for_requests(channel, address, door->handlers_.on_request);
  if (!listener) {
    return listener.error();
  }
  door->listener_ = std::move(*listener);
  auto watch = EventLoop::Watch::start(loop, door->mailbox_.get(), EPOLLIN,
                                       [self = door.get()] { self->read_claims(); });
  if (!watch) {
    return watch.error();
  }
  door->watch_ = std::move(*watch);
  return door;
}

void Door::send_claim(const DoorAddress& address, const Claim& claim) {
  std::array<std::byte, kClaimSize> bytes{};
  Encoder encoder(bytes);
  claim_fields(encoder, claim);
  const MailboxName name(address);
  const PrivateFd sender = datagram_socket();
  // A claim that finds the mailbox full is made again later.
  sendto(sender.get(), bytes.data(), bytes.size(), 0, name.get(), name.size);
}

void Door::read_claims() {
  constexpr int kMostAtOnce = 64;
  std::array<std::byte, kClaimSize> bytes{};
  for (int count = 0; count < kMostAtOnce; ++count) {
    const ssize_t size = recv(mailbox_.get(), bytes.data(), bytes.size(), 0);
    if (size < 0) {
      return;
    }
    Claim claim;
    Decoder decoder{std::span(bytes).first(size)};
    claim_fields(decoder, claim);
    if (decoder.ok()) {
      handlers_.on_claim(claim);
    }
  }
}

}  // namespace ibwsd
