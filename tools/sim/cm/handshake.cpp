#include "tools/sim/cm/handshake.hpp"

#include <endian.h>

#include "tools/sim/common/topology.hpp"
#include "tools/sim/sa/subnet_administrator.hpp"

namespace ibwsd::sim {
namespace {

using Kind = CmMessageKind;

constexpr unsigned kResends = 15;
constexpr uint8_t kLargestTimeout = 31;

// An IP connection's REQ gives 36 of its 92 bytes to the addresses.
constexpr uint8_t kIpReqPrivateData = 56;
constexpr uint8_t kIbReqPrivateData = 92;
constexpr uint8_t kRepPrivateData = 196;
constexpr uint8_t kRejPrivateData = 148;

constexpr uint32_t kRejectTimeout = 4;
constexpr uint32_t kRejectNoListener = 8;
constexpr uint32_t kRejectByConsumer = 28;
constexpr uint32_t kRejectVendorOption = 35;

// The receiver is given the whole field, whatever the sender put in it.
bool pad_private_data(rdma_ucm_conn_param& parameters, uint8_t field_size) {
  if (parameters.private_data_len > field_size) return false;
  std::ranges::fill(std::span(parameters.private_data).subspan(parameters.private_data_len), 0);
  parameters.private_data_len = field_size;
  return true;
}

rdma_ucm_conn_param as_seen_by_peer(rdma_ucm_conn_param parameters) {
  std::swap(parameters.responder_resources, parameters.initiator_depth);
  parameters.retry_count = std::min(parameters.retry_count, kMostRetries);
  parameters.rnr_retry_count = std::min(parameters.rnr_retry_count, kMostRetries);
  return parameters;
}

// The sum of a round trip and the adapter's delay, in powers of two.
uint8_t ack_timeout_for(const ibv_path_record& path) {
  const int round_trip = (path.packetlifetime & kSelectedValue) + 1;
  const int timeout = std::max<int>(round_trip, kAdapterAckDelay) +
                      (std::abs(round_trip - kAdapterAckDelay) <= 1 ? 1 : 0);
  return static_cast<uint8_t>(std::min<int>(timeout, kLargestTimeout));
}

ibv_path_record reversed_path(const CmMessage& request) {
  ibv_path_record path = request.path;
  std::swap(path.sgid, path.dgid);
  std::swap(path.slid, path.dlid);
  path.packetlifetime = static_cast<uint8_t>(kSelectorExactly | (request.ack_timeout - 1));
  return path;
}

// The kernel reads every REQ's private data as its own IP header, and takes the REQ for a native
// one only if that has the right version and an unknown kind of address.
bool passes_for_native(const rdma_ucm_conn_param& parameters) {
  const unsigned ip_version = parameters.private_data[1] >> 4;
  return parameters.private_data[0] == 0 && ip_version != 4 && ip_version != 6;
}

CmMessage message_from(const CmId& id, Kind kind) {
  return {.kind = kind,
          .from = id.port,
          .to = id.connection.remote_port,
          .dlid = be16toh(id.path->dlid),
          .sender = id.handle,
          .receiver = id.connection.remote_id};
}

}  // namespace

Handshakes::Handshakes(EventLoop& loop, Fabric& fabric, CmIdTable& ids, const PortSpaces& ports,
                       std::chrono::milliseconds resend_interval)
    : loop_(loop),
      fabric_(fabric),
      ids_(ids),
      ports_(ports),
      resend_interval_(resend_interval),
      wire_(loop, fabric, [this](const CmMessage& message) { receive(message); }) {}

int Handshakes::connect(CmId& id, const rdma_ucm_conn_param& parameters) {
  if (id.state != CmId::State::kRouteResolved || parameters.valid == 0) return EINVAL;
  const ibv_path_record& path = *id.path;
  const PortId local_port = port_with_gid(fabric_, path.sgid);
  rdma_ucm_conn_param offer = as_seen_by_peer(parameters);
  if (local_port != id.port ||
      !pad_private_data(offer,
                        id.source.family() == AF_IB ? kIbReqPrivateData : kIpReqPrivateData)) {
    return EINVAL;
  }

  id.state = CmId::State::kConnecting;
  id.connection = {.remote_port = fabric_.profile == Profile::kRoce
                                      ? port_with_gid(fabric_, path.dgid)
                                      : port_with_lid(fabric_, be16toh(path.dlid)),
                   .receive_psn = random_psn(),
                   .responder_resources = parameters.responder_resources,
                   .initiator_depth = parameters.initiator_depth,
                   .retry_count = offer.retry_count,
                   .ack_timeout = ack_timeout_for(path)};
  CmMessage request = message_from(id, Kind::kReq);
  request.parameters = offer;
  request.psn = id.connection.receive_psn;
  request.port_space = id.port_space;
  request.source = id.source;
  request.destination = id.destination;
  request.path = path;
  request.ack_timeout = id.connection.ack_timeout;
  enter(id, Handshake::kReqSent);
  send_until_answered(id, request);
  return 0;
}

void Handshakes::on_req(const CmMessage& request) {
  if (passive_ids_.contains(request.sender)) return;
  if (request.refused) return send_back(request, Kind::kRej, kRejectByConsumer);
  const uint8_t host = host_of(request.to);
  CmId* listener = ports_.find_listener(host, request.port_space, request.destination);
  // The kernel looks the address up among the interfaces of the port that the REQ came to.
  if (listener == nullptr || request.destination.owner(fabric_) != request.to) {
    return send_back(request, Kind::kRej, kRejectNoListener);
  }
  // A listener that is bound to an address stays on its device when a bond takes the address away.
  if (listener->port != kNoPort &&
      fabric_.ports[listener->port].device != fabric_.ports[request.to].device) {
    return send_back(request, Kind::kRej, kRejectNoListener);
  }
  // For a native request, the kernel looks for the listener in the first network namespace only.
  if (request.destination.family() == AF_IB &&
      (fabric_.in_containers || !passes_for_native(request.parameters))) {
    return send_back(request, Kind::kRej, kRejectByConsumer);
  }
  // A full backlog drops the REQ, so that a resend may get in.
  if (listener->backlog == 0) return;
  --listener->backlog;

  CmId& id = ids_.create(*listener->channel, host, request.port_space);
  passive_ids_[request.sender] = id.handle;
  id.state = CmId::State::kConnecting;
  id.source = request.destination;
  id.destination = request.source;
  id.port = request.to;
  id.path = reversed_path(request);
  id.sgid = id.path->sgid;
  id.dgid = id.path->dgid;
  id.connection = {.state = Handshake::kReqReceived,
                   .remote_port = request.from,
                   .remote_id = request.sender,
                   .remote_qpn = request.parameters.qp_num,
                   .receive_psn = random_psn(),
                   .send_psn = request.psn,
                   .responder_resources = request.parameters.responder_resources,
                   .initiator_depth = request.parameters.initiator_depth,
                   .retry_count = request.parameters.retry_count,
                   .rnr_retry_count = request.parameters.rnr_retry_count,
                   .ack_timeout = request.ack_timeout};
  listener->channel->push({listener->handle,
                           {.uid = listener->user_id,
                            .id = id.handle,
                            .event = static_cast<uint32_t>(CmEventType::kConnectRequest),
                            .param = {.conn = request.parameters}}});
}

int Handshakes::accept(CmId& id, const rdma_ucm_conn_param& parameters) {
  Connection& connection = id.connection;
  if (connection.state != Handshake::kReqReceived) return EINVAL;
  CmMessage reply = message_from(id, Kind::kRep);
  reply.parameters = as_seen_by_peer(parameters);
  reply.parameters.retry_count = 0;
  reply.psn = connection.receive_psn;
  if (!pad_private_data(reply.parameters, kRepPrivateData)) {
    reject(id, kRejectByConsumer, {});
    return EINVAL;
  }
  connection.responder_resources = parameters.responder_resources;
  connection.initiator_depth = parameters.initiator_depth;
  enter(id, Handshake::kRepSent);
  send_until_answered(id, reply);
  return 0;
}

void Handshakes::on_rep(CmId& id, const CmMessage& reply) {
  Connection& connection = id.connection;
  if (connection.state == Handshake::kEstablished) wire_.send(message_from(id, Kind::kRtu));
  if (connection.state != Handshake::kReqSent) return;
  connection.remote_id = reply.sender;
  connection.remote_qpn = reply.parameters.qp_num;
  connection.send_psn = reply.psn;
  connection.responder_resources = reply.parameters.responder_resources;
  connection.initiator_depth = reply.parameters.initiator_depth;
  connection.rnr_retry_count = reply.parameters.rnr_retry_count;
  enter(id, Handshake::kRepReceived);
  id.report(CmEventType::kConnectResponse, 0, reply.parameters);
}

int Handshakes::establish(CmId& id) {
  if (id.connection.state != Handshake::kRepReceived) return EINVAL;
  enter(id, Handshake::kEstablished);
  wire_.send(message_from(id, Kind::kRtu));
  return 0;
}

int Handshakes::notify(CmId& id, uint32_t event) {
  const Handshake state = id.connection.state;
  if (event == IBV_EVENT_PATH_MIG && state == Handshake::kEstablished) {
    // The CM swaps to its alternate path, and it never has one.
    id.connection.remote_port = kNoPort;
    return 0;
  }
  if (event != IBV_EVENT_COMM_EST) return EINVAL;
  if (state != Handshake::kRepSent) return state == Handshake::kEstablished ? EISCONN : EINVAL;
  enter(id, Handshake::kEstablished);
  id.report(CmEventType::kEstablished);
  return 0;
}

int Handshakes::reject(CmId& id, uint32_t reason, std::span<const uint8_t> private_data) {
  if (reason == 0) reason = kRejectByConsumer;
  const Handshake state = id.connection.state;
  const bool in_setup = state == Handshake::kReqSent || state == Handshake::kReqReceived ||
                        state == Handshake::kRepSent || state == Handshake::kRepReceived;
  if (!in_setup || private_data.size() > kRejPrivateData ||
      (reason != kRejectByConsumer && reason != kRejectVendorOption)) {
    return EINVAL;
  }
  CmMessage rejection = message_from(id, Kind::kRej);
  rejection.reject_reason = reason;
  std::ranges::copy(private_data, rejection.parameters.private_data);
  enter(id, state == Handshake::kRepSent ? Handshake::kTimewait : Handshake::kIdle);
  wire_.send(rejection);
  return 0;
}

void Handshakes::on_rej(CmId& id, const CmMessage& rejection) {
  const Handshake state = id.connection.state;
  if (state == Handshake::kIdle || state == Handshake::kDreqReceived ||
      state == Handshake::kTimewait) {
    return;
  }
  const bool qp_was_in_use = state == Handshake::kRepReceived || state == Handshake::kEstablished ||
                             state == Handshake::kDreqSent;
  enter(id, qp_was_in_use ? Handshake::kTimewait : Handshake::kIdle);
  rdma_ucm_conn_param parameters = rejection.parameters;
  parameters.private_data_len = kRejPrivateData;
  id.report(CmEventType::kRejected, static_cast<int>(rejection.reject_reason), parameters);
}

int Handshakes::disconnect(CmId& id) {
  if (id.state != CmId::State::kConnecting && id.state != CmId::State::kListening) return EINVAL;
  if (id.connection.state == Handshake::kEstablished) {
    enter(id, Handshake::kDreqSent);
    send_until_answered(id, message_from(id, Kind::kDreq));
  } else if (id.connection.state == Handshake::kDreqReceived) {
    enter(id, Handshake::kTimewait);
    wire_.send(message_from(id, Kind::kDrep));
  }
  return 0;
}

// The DREP waits for the program's own rdma_disconnect or rdma_destroy_id.
void Handshakes::on_dreq(CmId& id) {
  const Handshake state = id.connection.state;
  if (state == Handshake::kTimewait) wire_.send(message_from(id, Kind::kDrep));
  if (state != Handshake::kEstablished && state != Handshake::kRepSent &&
      state != Handshake::kDreqSent) {
    return;
  }
  enter(id, Handshake::kDreqReceived);
  id.report(CmEventType::kDisconnected);
}

void Handshakes::abandon(CmId& id) {
  if (id.connection.state == Handshake::kReqSent) {
    CmMessage rejection = message_from(id, Kind::kRej);
    rejection.reject_reason = kRejectTimeout;
    wire_.send(rejection);
  } else if (reject(id, kRejectByConsumer, {}) != 0) {
    disconnect(id);
  }
  enter(id, Handshake::kIdle);
}

void Handshakes::receive(const CmMessage& message) {
  if (message.kind == Kind::kReq) return on_req(message);
  const auto passive = passive_ids_.find(message.sender);
  CmId* id = ids_.find(passive != passive_ids_.end() && message.receiver == 0 ? passive->second
                                                                              : message.receiver);
  if (id == nullptr) {
    if (message.kind == Kind::kDreq) send_back(message, Kind::kDrep);
    return;
  }
  const Handshake state = id->connection.state;
  if (message.kind == Kind::kRep) {
    on_rep(*id, message);
  } else if (message.kind == Kind::kRej) {
    on_rej(*id, message);
  } else if (message.kind == Kind::kDreq) {
    on_dreq(*id);
  } else if (message.kind == Kind::kRtu && state == Handshake::kRepSent) {
    enter(*id, Handshake::kEstablished);
    id->report(CmEventType::kEstablished);
  } else if (message.kind == Kind::kDrep && state == Handshake::kDreqSent) {
    enter(*id, Handshake::kTimewait);
    id->report(CmEventType::kDisconnected);
  }
}

void Handshakes::on_timer(CmId& id) {
  Connection& connection = id.connection;
  if (connection.state == Handshake::kTimewait) {
    enter(id, Handshake::kIdle);
    id.report(CmEventType::kTimewaitExit);
  } else if (connection.resends_left > 0) {
    --connection.resends_left;
    wire_.send(connection.unanswered);
    start_timer(id, resend_interval_);
  } else if (connection.state == Handshake::kDreqSent) {
    enter(id, Handshake::kTimewait);
    id.report(CmEventType::kDisconnected, -ETIMEDOUT);
  } else {
    enter(id, Handshake::kIdle);
    id.report(CmEventType::kUnreachable, -ETIMEDOUT);
  }
}

void Handshakes::send_until_answered(CmId& id, const CmMessage& message) {
  id.connection.unanswered = message;
  id.connection.resends_left = kResends;
  start_timer(id, resend_interval_);
  wire_.send(message);
}

void Handshakes::send_back(const CmMessage& message, Kind kind, uint32_t reject_reason) {
  wire_.send({.kind = kind,
              .from = message.to,
              .to = message.from,
              .dlid = fabric_.ports[message.from].lid,
              .receiver = message.sender,
              .reject_reason = reject_reason});
}

void Handshakes::enter(CmId& id, Handshake state) {
  Connection& connection = id.connection;
  connection.state = state;
  connection.timer.reset();
  // After a lost REJ, the resent REQ has made another id, which keeps the entry.
  if (const auto passive = passive_ids_.find(connection.remote_id);
      state == Handshake::kIdle && passive != passive_ids_.end() && passive->second == id.handle) {
    passive_ids_.erase(passive);
  }
  if (state == Handshake::kTimewait) {
    // One ack time-out, of 4.096 us times a power of two.
    start_timer(id, std::chrono::milliseconds(1 << std::max(connection.ack_timeout - 8, 0)));
  }
}

void Handshakes::start_timer(CmId& id, std::chrono::milliseconds delay) {
  id.connection.timer = std::make_unique<Alarm>(loop_, [this, &id] { on_timer(id); });
  id.connection.timer->start(delay);
}

}  // namespace ibwsd::sim
