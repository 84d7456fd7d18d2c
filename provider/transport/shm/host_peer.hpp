#pragma once

#include "provider/transport/shm/shm_listener.hpp"
#include "provider/transport/shm/shm_peer.hpp"

namespace ibwsd {

// A link, from the server. Its memory comes with it.
struct Offer {
  void fields(auto& codec) {
    ends_fields(codec, flow.ends);
    codec(flow.network, link, challenge);
  }
  bool in_range() const { return link != 0; }

  FlowKey flow;
  uint32_t link = 0;
  Token challenge{};
};

// A peer that was found by the connection's addresses. The kernel says who its user is.
class HostPeer final : public ShmPeer {
 public:
  HostPeer(Context context, ShmListener& listener)
      : ShmPeer(std::move(context)), listener_(listener) {}

  Status offer(const LinkRequest& request);

 private:
  Status greet() override;
  bool on_message(std::span<const std::byte> bytes, std::span<PrivateFd> passed) override;
  Status on_offer(const Offer& offer, const PrivateFd& file, const PrivateFd& ownership_fd);
  bool may_hold_other_end(const FlowKey& flow, const PrivateFd& ownership_fd) const;

  ShmListener& listener_;
};

}  // namespace ibwsd
