#include "provider/transport/rdma/rdma_transport.hpp"

namespace ibwsd {

void RdmaTransport::request_link(const LinkRequest& request) {
  if (request.flow.role == Role::kClient) {
    return channel_.loop().post([this, request] { groups_.keeper_for(request).connect(request); });
  }
  request_queue().expect(request);
  if (request.redirect_from) {
    channel_.loop().post([this, address = *request.redirect_from, ends = request.flow.ends] {
      request_queue().ask_for_redirect(address, ends);
    });
  }
}

void RdmaTransport::cancel(const LinkRequest& request) {
  channel_.loop().post([this, user = request.user] {
    if (LinkKeeper* keeper = groups_.keeper_of(*user)) {
      keeper->cancel();
    }
  });
}

void RdmaTransport::forget(const Flow& flow, const TransportUser& user) {
  request_queue().forget(flow.ends, user);
}

void RdmaTransport::on_stream_arrived(const LinkRequest& request) {
  channel_.loop().post([this, user = request.user] {
    if (GroupMember* member = member_of(*user)) {
      member->on_stream_arrived();
    }
  });
}

void RdmaTransport::set_keepalive(const LinkRequest& request, std::optional<Duration> period) {
  channel_.loop().post([this, user = request.user, period] {
    if (GroupMember* member = member_of(*user)) {
      member->set_keepalive(period);
    }
  });
}

void RdmaTransport::announce(const Refusal& refusal) {
  if (request_queue().has_listeners()) {
    channel_.loop().post([this, refusal] {
      request_queue().decline(*refusal.listener, refusal.flow.ends, refusal.reason);
    });
  }
}

void RdmaTransport::describe(const TransportUser& user, ibwsd_info& info) {
  if (GroupMember* member = member_of(user)) {
    member->describe(info);
  }
}

GroupMember* RdmaTransport::member_of(const TransportUser& user) const {
  const LinkKeeper* keeper = groups_.keeper_of(user);
  return keeper != nullptr ? keeper->member() : nullptr;
}

}  // namespace ibwsd
