#include "provider/transport/rdma/cm/request_listener.hpp"

#include "provider/support/log.hpp"
#include "provider/transport/rdma/verbs/iwarp.hpp"

namespace ibwsd {

Result<std::unique_ptr<RequestListener>> RequestListener::open(CmChannel& channel,
                                                               HostMonitor& host,
                                                               const ListeningPoint& point,
                                                               CmId::Handler handler) {
  std::unique_ptr<RequestListener> listener(
      new RequestListener(channel, host, point, std::move(handler)));
  IBWSD_TRY(listener->listen());
  return listener;
}

Status RequestListener::listen() {
  // This comes first, so that no device can arrive unnoticed after the look for one.
  const auto ip = Endpoint::from(point_.address);
  if (is_ip_wildcard() || (ip && ip->is_loopback())) {
    device_changes_ =
        host_.subscribe(HostMonitor::Topic::kDevices, [this] { on_devices_changed(); });
  }
  ListeningId& single = single_.emplace(channel_, point_, handler_);
  Status listening = single.listen();
  port_ = single.port();
  if (!listening && listening.error().code == ListeningId::kCoversIwarp && is_ip_wildcard()) {
    single_.reset();
    listen_per_address();
    return {};
  }
  return listening;
}

bool RequestListener::is_ip_wildcard() const {
  const auto ip = Endpoint::from(point_.address);
  return ip && ip->address == Endpoint{}.address;
}

bool RequestListener::wildcard_includes(const Endpoint& address) const {
  return address.family == point_.address.ss_family ||
         (address.family == AF_INET && !point_.ipv6_only);
}

void RequestListener::on_devices_changed() {
  if (address_changes_) {
    on_addresses_changed();
  } else if (single_ && single_->on_every_device() && host_has_iwarp()) {
    single_.reset();
    if (is_ip_wildcard()) {
      listen_per_address();
    }
  }
}

void RequestListener::listen_per_address() {
  log(Level::kInfo, Part::kSetup, "the host has an iWARP device, so RDMA port ", port_,
      " is opened at each address of the other devices");
  address_changes_ =
      host_.subscribe(HostMonitor::Topic::kAddresses, [this] { on_addresses_changed(); });
  match_addresses();
}

// A RoCE address can be bound only once its GID exists, which the kernel adds a moment later.
void RequestListener::on_addresses_changed() {
  match_addresses();
  second_match_.set(std::chrono::seconds(1), [this] { match_addresses(); });
}

void RequestListener::match_addresses() {
  const auto addresses = host_addresses();
  if (!addresses) {
    log(Level::kWarning, Part::kSetup, addresses.error().message);
    return;
  }
  std::erase_if(per_address_, [&](const auto& entry) { return !addresses->contains(entry.first); });
  for (const Endpoint& address : *addresses) {
    if (!wildcard_includes(address) || per_address_.contains(address)) {
      continue;
    }
    ListeningPoint point = point_;
    point.address = address.with_port(port_).to_sockaddr();
    auto id = std::make_unique<ListeningId>(channel_, point, handler_);
    // Most failures only mean that the address is not an InfiniBand or RoCE device's.
    if (const Status listening = id->listen()) {
      per_address_.emplace(address, std::move(id));
    } else {
      log(Level::kDebug, Part::kSetup, listening.error().message);
    }
  }
}

}  // namespace ibwsd
