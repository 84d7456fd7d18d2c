#pragma once

#include <map>

#include "provider/transport/rdma/cm/listening_id.hpp"
#include "provider/transport/rdma/verbs/host_monitor.hpp"

namespace ibwsd {

// Listens for REQs at an address, on InfiniBand and RoCE devices only. On a host with an iWARP
// device, a wildcard is served by one identifier for each of the host's addresses. Service thread
// only.
class RequestListener {
 public:
  // The handler's events all have a request.
  static Result<std::unique_ptr<RequestListener>> open(CmChannel& channel, HostMonitor& host,
                                                       const ListeningPoint& point,
                                                       CmId::Handler handler);

  uint16_t port() const { return port_; }

 private:
  RequestListener(CmChannel& channel, HostMonitor& host, const ListeningPoint& point,
                  CmId::Handler handler)
      : channel_(channel), host_(host), point_(point), handler_(std::move(handler)) {}

  Status listen();
  bool is_ip_wildcard() const;
  bool wildcard_includes(const Endpoint& address) const;
  void on_devices_changed();
  void listen_per_address();
  void on_addresses_changed();
  void match_addresses();

  CmChannel& channel_;
  HostMonitor& host_;
  ListeningPoint point_;
  CmId::Handler handler_;
  uint16_t port_ = 0;
  std::optional<ListeningId> single_;
  std::map<Endpoint, std::unique_ptr<ListeningId>> per_address_;  // In the place of `single_`.
  HostMonitor::Subscription device_changes_;
  HostMonitor::Subscription address_changes_;
  EventLoop::Timer second_match_{channel_.loop()};
};

}  // namespace ibwsd
