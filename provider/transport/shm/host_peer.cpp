#include "provider/transport/shm/host_peer.hpp"

#include <unistd.h>

#include "provider/support/local_socket.hpp"
#include "provider/support/log.hpp"
#include "provider/support/socket_owner.hpp"

namespace ibwsd {
namespace {

constexpr const char* kHostRoute = "shared memory";

}  // namespace

Status HostPeer::offer(const LinkRequest& request) {
  const uint32_t link = next_link_id();
  return offer_link(
      link, request.user, kHostRoute, [&](const Token& challenge, const PrivateFd& file) {
        const auto offer = encode(Offer{FlowKey::of(request.flow), link, challenge});
        const PrivateFd ownership_fd = request.user->ownership_fd();
        const bool sent = ownership_fd
                              ? send_with_fds(line(), offer, {file.get(), ownership_fd.get()})
                              : send_with_fds(line(), offer, {file.get()});
        return sent ? Status() : system_error("offering the link", errno);
      });
}

Status HostPeer::greet() {
  return make_channel([this](const PrivateFd& file) {
    return send_with_fds(line(), std::array{std::byte{kWireVersion}}, {file.get()})
               ? Status()
               : system_error("greeting the peer's process", errno);
  });
}

bool HostPeer::on_message(std::span<const std::byte> bytes, std::span<PrivateFd> passed) {
  if (!has_channel()) {
    return bytes.size() == 1 && open_channel(passed[0]);
  }
  const auto offer = decode<Offer>(bytes);
  if (is_caller() || !offer || has_link(offer->link)) {
    return false;
  }
  if (const Status taken = on_offer(*offer, passed[0], passed[1]); !taken) {
    log(Level::kInfo, Part::kSetup, offer->flow.ends.text(),
        ": declined shared memory: ", taken.error().message);
    decline(offer->link);
  }
  return true;
}

Status HostPeer::on_offer(const Offer& offer, const PrivateFd& file,
                          const PrivateFd& ownership_fd) {
  const std::shared_ptr<TransportUser> user = listener_.find(offer.flow);
  if (user && !may_hold_other_end(offer.flow, ownership_fd)) {
    return make_error(EACCES, "it comes from a user who does not hold the peer's socket");
  }
  IBWSD_TRY(take_link(offer.link, user, kHostRoute, offer.challenge, file));
  user->handle(LinkReady{Proof::Order::kClientFirst});
  return {};
}

// The client writes its token first, and a server that did not ask for it would read it as data.
bool HostPeer::may_hold_other_end(const FlowKey& flow, const PrivateFd& ownership_fd) const {
  const std::optional<uid_t> user = user_of_peer(line());
  return user && (*user == 0 || *user == geteuid() ||
                  holds_socket(*user, ownership_fd, {flow.ends.peer, flow.ends.local}));
}

}  // namespace ibwsd
