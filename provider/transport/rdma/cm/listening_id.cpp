#include "provider/transport/rdma/cm/listening_id.hpp"

#include "provider/support/endpoint.hpp"
#include "provider/support/log.hpp"
#include "provider/transport/rdma/path/rail.hpp"
#include "provider/transport/rdma/verbs/iwarp.hpp"

namespace ibwsd {
namespace {

// Linux ties neither a wildcard nor a loopback address to a device, and listens for it on all of
// them. For AF_IB it leaves out those that have no GIDs.
bool spans_devices(const rdma_cm_id& bound) {
  return bound.verbs == nullptr && bound.route.addr.src_addr.sa_family != AF_IB;
}

bool covers_iwarp(const rdma_cm_id& bound) {
  if (bound.verbs != nullptr) {
    return bound.verbs->device->transport_type == IBV_TRANSPORT_IWARP;
  }
  return spans_devices(bound) && host_has_iwarp();
}

std::string listening_at(const sockaddr_storage& address) {
  const auto ip = Endpoint::from(address);
  return concat("listening on RDMA port ", ip ? ip->text() : "0");
}

}  // namespace

uint16_t ListeningId::port() const {
  return port_of(point_.address);
}

bool ListeningId::on_every_device() const {
  return id_ && spans_devices(*id_->get());
}

Status ListeningId::listen() {
  constexpr int kUnreadRequests = 1024;
  const std::string action = listening_at(point_.address);
  auto id =
      IBWSD_TRY(channel_.create_id([this](CmEvent& event) { on_event(event); }, point_.space));
  if (point_.address.ss_family == AF_INET6) {
    std::ignore = id->set_option(RDMA_OPTION_ID_AFONLY, point_.ipv6_only ? 1 : 0);
  }
  // Binding only finds the device and reserves an RDMA port. The device hears of it at the listen.
  rdma_cm_id* raw = id->get();
  if (!id->bind(point_.address)) {
    return system_error(action.c_str(), errno);
  }
  adopt_cm_context(raw->verbs);
  point_.address = raw->route.addr.src_storage;
  if (covers_iwarp(*raw)) {
    return make_error(kCoversIwarp, action + ": an iWARP device would take the TCP port");
  }
  if (rdma.rdma_listen(raw, kUnreadRequests) != 0) {
    return system_error(action.c_str(), errno);
  }
  id_ = std::move(id);
  return {};
}

void ListeningId::on_event(CmEvent& event) {
  if (event.request) {
    handler_(event);
  } else if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL ||
             event.type == RDMA_CM_EVENT_ADDR_CHANGE) {
    // A bond that fails over takes the address to another device, and the identifier stays behind.
    // A client that asks meanwhile takes this end for one without ibwsd.
    id_.reset();
    listen_again(std::chrono::milliseconds(10));
  }
}

void ListeningId::listen_again(Duration pause) {
  static constexpr Duration kLongestPause = std::chrono::milliseconds(500);
  if (const Status listening = listen(); !listening && listening.error().code != kCoversIwarp) {
    retry_.set(pause, [this, pause] { listen_again(std::min(2 * pause, kLongestPause)); });
  }
}

}  // namespace ibwsd
