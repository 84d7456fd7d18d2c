#include "provider/socket/provisional_socket.hpp"

#include "provider/socket/socket.hpp"
#include "provider/support/rules.hpp"

namespace ibwsd {

bool ProvisionalSocket::is_wanted() {
  return short_flows.threshold(Clock::now()) > 0 &&
         FallbackPolicy::from(settings()).filters_short_flows();
}

void ProvisionalSocket::open(int fd, bool nonblocking) {
  fd_ = fd;
  nonblocking_ = nonblocking;
  is_shut_ = false;
  threshold_ = 0;
  traffic_ = published_ = {};
}

bool ProvisionalSocket::on_connect(const Endpoint& peer, bool in_progress) {
  return begin(peer, nullptr, in_progress ? Origin::kConnecting : Origin::kConnected);
}

bool ProvisionalSocket::on_accept(const Endpoint& peer,
                                  const std::shared_ptr<RequestSource>& listener) {
  const bool begun = begin(peer, &listener->address().endpoint, Origin::kAccepted);
  listener_ = begun ? listener : nullptr;
  return begun;
}

bool ProvisionalSocket::begin(const Endpoint& peer, const Endpoint* listening, Origin origin) {
  const uint16_t listening_port = listening != nullptr ? listening->port : peer.port;
  if (is_connected() || FallbackPolicy::from(settings()).excludes(rules(), peer, listening_port)) {
    return false;
  }
  connected_at_ = Clock::now();
  threshold_ = short_flows.threshold(connected_at_);
  if (is_connected()) {
    const ibwsd_reason reason =
        OffloadFsm::reason_at_first(listening != nullptr ? Role::kServer : Role::kClient);
    row_.open(peer, origin);
    // `ibwsd stat` asks the kernel for the exact address.
    row_.show({.fd = fd_, .cause = {.reason = static_cast<uint8_t>(reason)}}, listening);
  }
  return is_connected();
}

bool ProvisionalSocket::is_still_earning() {
  publish_counts();
  return traffic_.worth() < threshold_ &&
         (!listener_ || Clock::now() < connected_at_ + OffloadFsm::kLongestHoldBack);
}

void ProvisionalSocket::publish_counts() {
  row_.count_by_kernel(traffic_.sent - published_.sent, traffic_.read - published_.read);
  published_ = traffic_;
}

void ProvisionalSocket::close() {
  if (is_connected()) {
    publish_counts();
    row_.close(traffic_.messages > 0 || is_shut_, true);
    listener_.reset();
    threshold_ = 0;
  }
}

std::shared_ptr<Socket> ProvisionalSocket::promote(SocketHost& host) {
  auto socket = std::make_shared<Socket>(host, fd_, nonblocking_);
  if (is_connected()) {
    publish_counts();
    socket->offload.on_promoted({.traffic = traffic_,
                                 .threshold = std::exchange(threshold_, 0),
                                 .connected_at = connected_at_,
                                 .listener = std::move(listener_),
                                 .row = row_});
  }
  if (is_shut_) {
    socket->io.shut_down(SHUT_RDWR);
  }
  return socket;
}

}  // namespace ibwsd
