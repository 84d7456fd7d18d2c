#include "provider/transport/rdma/cm/rail_listener.hpp"

#include "provider/runtime/progress.hpp"
#include "provider/support/log.hpp"
#include "provider/transport/rdma/cm/acceptor.hpp"
#include "provider/transport/rdma/path/path_manager.hpp"

namespace ibwsd {

uint16_t RailListener::port(bool infiniband) {
  std::unique_ptr<RequestListener>& listener = listeners_[infiniband];
  // A kernel without IPv6 refuses the first.
  for (const sockaddr_storage& anywhere :
       {Fabric{infiniband, 0xffff}.address_of({}, 0), Endpoint{AF_INET}.to_sockaddr()}) {
    if (listener || (infiniband && anywhere.ss_family == AF_INET)) {
      break;
    }
    auto opened = RequestListener::open(
        channel_, host_, {anywhere},
        [this, infiniband](CmEvent& event) { on_request(event, infiniband); });
    if (opened) {
      listener = std::move(*opened);
    } else {
      log(Level::kInfo, Part::kSetup, opened.error().message);
    }
  }
  return listener ? listener->port() : 0;
}

// The sender's own join token may still be in a completion queue, so that is taken first.
void RailListener::on_request(CmEvent& event, bool infiniband) {
  Progress::arm_and_drain();
  channel_.loop().post([this, infiniband, kept = std::make_shared<CmEvent>(std::move(event))] {
    answer(*kept, infiniband);
  });
}

void RailListener::answer(CmEvent& event, bool infiniband) {
  const std::span<const std::byte> data = event.private_data;
  const auto request =
      decode<Request>(data.subspan(std::min(infiniband ? kNativePrefixSize : 0, data.size())));
  const auto found = request ? path_managers_.find(request->mac) : path_managers_.end();
  if (found == path_managers_.end()) {
    log(Level::kInfo, Part::kSetup, "rejected a request for a further link: ",
        request ? "its join token is unknown" : request.error().message);
    reject(*event.request, {Rejection::Cause::kDeclined, IBWSD_REASON_PROOF_FAILED});
    return;
  }
  found->second->on_rail_request(std::move(event.request), *request);
}

}  // namespace ibwsd
