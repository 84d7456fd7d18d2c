#include "provider/transport/rdma/cm/connector.hpp"

#include "provider/support/log.hpp"
#include "provider/transport/rdma/cm/shared_key.hpp"

namespace ibwsd {
namespace {

constexpr int kResolveTimeoutMs = 2000;

// The connection manager's reasons for a REJ.
constexpr int kStaleConnection = 10;
constexpr int kRejectedByProgram = 28;

}  // namespace

void Connector::connect_by_address(const Ends& ends, uint16_t rdma_port, rdma_port_space space,
                                   std::shared_ptr<ConnectLimiter::Turn> turn) {
  ends_ = ends;
  rdma_port_ = rdma_port;
  space_ = space;
  turn_ = std::move(turn);
  timer_.set({}, [this] { resolve_address(); });
}

void Connector::connect_by_rail(const RailRequest& call) {
  by_rail_ = call;
  timer_.set({}, [this] {
    timer_.set(kRailTimeout, [this] {
      fail(by_rail_->fabric.infiniband ? IBWSD_REASON_SA_FAILED : IBWSD_REASON_NO_ROUTE,
           "no path was found in time");
    });
    resolve_address();
  });
}

void Connector::note_progress() {
  if (turn_) {
    turn_->note_progress();
  }
}

void Connector::fail(ibwsd_reason reason, const std::string& detail) {
  end({reason, Ending::Kind::kPassing, detail});
}

void Connector::give_up(ibwsd_reason reason, const std::string& detail) {
  end({reason, Ending::Kind::kFinal, detail});
}

bool Connector::resolve(const sockaddr_storage& source, const sockaddr_storage& destination) {
  return id_->resolve_address(source, destination, kResolveTimeoutMs);
}

void Connector::resolve_address() {
  auto id = context_.channel().create_id([this](const CmEvent& event) { on_event(event); }, space_);
  if (!id) {
    return fail(IBWSD_REASON_NO_RESOURCES, id.error().message);
  }
  id_ = std::move(*id);
  id_->set_tos(service_.tos);
  const sockaddr_storage cm_listener = ends_.peer.with_port(rdma_port_).to_sockaddr();
  // The source is named, since a CM listener takes set-up only from the TCP connection's address.
  // Its port is the TCP one if that is free, since no listener can have that while it is in use.
  if (by_rail_ ? resolve(by_rail_->fabric.address_of(by_rail_->rails.local, 0),
                         by_rail_->fabric.address_of(by_rail_->rails.remote, by_rail_->port))
               : resolve(ends_.local.to_sockaddr(), cm_listener) ||
                     resolve(ends_.local.with_port(0).to_sockaddr(), cm_listener)) {
    return;
  }
  // No device has the source address. Only one that has been lost can change that.
  const std::string detail = error_text("rdma_resolve_addr", errno);
  by_rail_ || context_.adapters().any_lost() ? fail(IBWSD_REASON_NO_ROUTE, detail)
                                             : give_up(IBWSD_REASON_NO_ROUTE, detail);
}

void Connector::on_event(const CmEvent& event) {
  log(Level::kDebug, Part::kSetup, label_, ": ", event.text());
  switch (event.type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      return on_address_resolved();
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR:
      return fail(IBWSD_REASON_NO_ROUTE, event.text());
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
      return on_route_resolved();
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
      return on_reply(event);
    case RDMA_CM_EVENT_REJECTED:
      return established_ ? on_cm_failure(event) : on_rejected(event);
    case RDMA_CM_EVENT_UNREACHABLE:
      // The kernel may run out of resends before the request's own time is up.
      return awaits_reply_ && !established_ ? on_no_answer() : on_cm_failure(event);
    default:
      return on_cm_failure(event);
  }
}

void Connector::on_address_resolved() {
  const auto adapter = context_.adapters().of(*id_);
  if (!adapter) {
    return end(Ending::of_device(adapter.error()));
  }
  note_progress();
  adapter_ = *adapter;
  route_.port = id_->get()->port_num;
  if (!adapter_->device->port(route_.port).infiniband) {
    // RoCE has no subnet administrator: the kernel makes the path up from the IP route.
    if (const Status started = id_->resolve_route(kResolveTimeoutMs); !started) {
      fail(IBWSD_REASON_NO_ROUTE, started.error().message);
    }
    return;
  }
  const auto on_path = [this](const Result<Path>& path) {
    if (!path) {
      fail(IBWSD_REASON_SA_FAILED, path.error().message);
    } else if (const Status set = id_->set_path(*path); !set) {
      fail(IBWSD_REASON_NO_ROUTE, set.error().message);
    }
  };
  query_ = context_.resolver().resolve(id_->path(), service_, on_path,
                                       by_rail_ ? std::nullopt : std::optional(ends_));
}

void Connector::on_route_resolved() {
  note_progress();
  take_route();
  owner_->on_path_found();
  request_ = {.client_port = ends_.local.port,
              .server_port = ends_.peer.port,
              .mtu = route_.path.mtu,
              .tos = service_.tos};
  if (settings().use_apm) {
    find_alternate();
  } else {
    send_request();
  }
}

// Nothing that goes wrong here is an error: the connection just has no alternate.
void Connector::find_alternate() {
  const Device& device = *adapter_->device;
  request_.failover = Request::Failover::kNoPath;
  other_port_ = device.sibling_of(route_.port);
  const Port other = other_port_ ? device.port(*other_port_) : Port{};
  if (!other.active || (by_rail_ && by_rail_->urgent)) {
    send_request();
    return;
  }
  request_.failover = Request::Failover::kPortOnly;
  request_.alternate = {
      .local = other.gid,
      .remote = {other.gid.prefix, context_.resolver().sibling_of(route_.path.remote.guid)},
      .pkey = route_.path.pkey};
  query_ =
      context_.resolver().resolve(request_.alternate, service_, [this](const Result<Path>& path) {
        if (path && usable_alternate(*adapter_->device, *other_port_, *path, route_.path)) {
          request_.failover = Request::Failover::kOffered;
          request_.alternate = *path;
        }
        send_request();
      });
}

void Connector::send_request() {
  request_.spare = by_rail_ && by_rail_->spare;
  if (!create_qp(request_.spare)) {
    return;
  }
  const Result<Token> nonce = random_token();
  if (!nonce) {
    return give_up(IBWSD_REASON_NO_RESOURCES, nonce.error().message);
  }
  std::copy_n(nonce->begin(), request_.nonce.size(), request_.nonce.begin());
  request_.mac = by_rail_ ? by_rail_->peer_join_token : mac_of(request_, ends_);
  std::vector<std::byte> data = encode(request_);
  data.insert(data.begin(), by_rail_ && by_rail_->fabric.infiniband ? kNativePrefixSize : 0,
              std::byte{});
  rdma_conn_param how = parameters(data);
  if (rdma.rdma_connect(id_->get(), &how) != 0) {
    fail(IBWSD_REASON_NO_RESOURCES, error_text("rdma_connect", errno));
    return;
  }
  awaits_reply_ = true;
  // The kernel would wait a minute.
  timer_.set(by_rail_ ? kRailTimeout : kRequestTimeout, [this] { on_no_answer(); });
}

void Connector::on_no_answer() {
  context_.resolver().forget(route_.path);
  end({IBWSD_REASON_SETUP_TIMED_OUT, Ending::Kind::kNoAnswer, "no answer came"});
}

void Connector::on_rejected(const CmEvent& event) {
  const auto rejection = decode<Rejection>(event.private_data);
  if (event.status == kStaleConnection) {
    // The peer's kernel still remembers an earlier queue pair that had this one's number.
    end(Ending::busy(event.text()));
  } else if (event.status != kRejectedByProgram ||
             (!rejection && rejection.error().code == ENOMSG)) {
    end({IBWSD_REASON_PLAIN_PEER, Ending::Kind::kNoListener});
  } else if (!rejection) {
    give_up(IBWSD_REASON_PEER_REFUSED, rejection.error().message);
  } else {
    end(Ending::of(*rejection));
  }
}

std::optional<Route> Connector::take_failover_answer(const Reply& reply) {
  if (!settings().use_apm) {
    return std::nullopt;
  }
  apm_state_ = reply.failover == Reply::Failover::kOff ? IBWSD_APM_REFUSED : IBWSD_APM_NO_PATH;
  if (reply.alternate.local.guid != Guid{}) {
    context_.resolver().learn_sibling(route_.path.remote.guid, reply.alternate.local.guid);
  }
  if (reply.failover == Reply::Failover::kNoPath) {
    // No event here tells that the peer's other port has gone down, or has a new LID.
    context_.resolver().forget(request_.alternate);
  }
  if (reply.failover != Reply::Failover::kAccepted || !other_port_) {
    return std::nullopt;
  }
  return usable_alternate(*adapter_->device, *other_port_, reply.alternate.reversed(), route_.path);
}

void Connector::on_reply(const CmEvent& event) {
  const auto reply = decode<Reply>(event.private_data);
  if (!reply) {
    give_up(reply.error().code == ENOMSG ? IBWSD_REASON_PLAIN_PEER : IBWSD_REASON_PEER_REFUSED,
            reply.error().message);
    return;
  }
  if (!same_secret(reply->mac,
                   by_rail_ ? by_rail_->own_join_token : mac_of(*reply, request_.mac))) {
    return give_up(by_rail_ ? IBWSD_REASON_PROOF_FAILED : IBWSD_REASON_WRONG_KEY, "");
  }
  turn_.reset();
  route_.path.mtu = std::min(route_.path.mtu, reply->mtu);
  const std::optional<Route> alternate = take_failover_answer(*reply);
  if (!make_ready(alternate)) {
    return;
  }

  if (rdma.rdma_establish(id_->get()) != 0) {
    const bool given_up = errno == EINVAL;
    const std::string detail = error_text("rdma_establish", errno);
    return given_up ? end(Ending::busy(detail)) : fail(IBWSD_REASON_LINK_FAILED, detail);
  }
  if (by_rail_) {
    // It stands in for the RTU, should that be lost. Otherwise a JOIN does.
    probe();
  }

  on_established();
}

}  // namespace ibwsd
