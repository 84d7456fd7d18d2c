#include "provider/transport/rdma/cm/qp_endpoint.hpp"

#include "provider/support/log.hpp"
#include "provider/transport/rdma/path/mtu.hpp"

namespace ibwsd {
namespace {

using Kind = Ending::Kind;

constexpr uint8_t kRetryForEver = 7;

void describe_route(ibwsd_path& out, const Device& device, const Route& route, uint8_t timeout) {
  device.name().copy(out.device, sizeof out.device - 1);
  route.path.local.to_bytes(out.local_gid);
  route.path.remote.to_bytes(out.remote_gid);
  out.local_lid = route.path.local_lid;
  out.remote_lid = route.path.remote_lid;
  out.mtu = static_cast<uint16_t>(mtu_bytes(route.path.mtu));
  out.port = route.port;
  out.ack_timeout = timeout;
}

}  // namespace

QpEndpoint::~QpEndpoint() {
  drop_qp();
}

void QpEndpoint::take_route() {
  route_ = {id_->get()->port_num, id_->path()};
  const Port port = device().port(route_.port);
  route_.path.mtu = local_mtu(*id_, device(), port);
  // On RoCE, Linux leaves a part of the peer's MAC address in their place.
  if (!port.infiniband) {
    route_.path.local_lid = route_.path.remote_lid = 0;
  } else if (service_.tos != 0 && !service_.level) {
    service_.level = route_.path.service_level;
  }
}

bool QpEndpoint::create_qp(bool spare) {
  auto pair = QueuePair::create(context_.loop(), adapter_, weak_from_this(), owner_->thread());
  if (!pair) {
    end(Ending::of_device(pair.error()));
    return false;
  }
  pair_ = std::move(*pair);
  if (spare) {
    pair_->stand_by();
  }
  context_.route_events(*adapter_, pair_->qp()->qp_num, this);
  return true;
}

void QpEndpoint::drop_qp() {
  if (pair_ && pair_->qp() != nullptr) {
    context_.route_events(*adapter_, pair_->qp()->qp_num, nullptr);
    pair_->drop_qp();
  }
}

Status QpEndpoint::move_qp(ibv_qp_state state) {
  ibv_qp_attr change{.qp_state = state};
  int mask = 0;
  if (rdma.rdma_init_qp_attr(id_->get(), &change, &mask) != 0) {
    // The connection manager has no attributes for a request that the peer has given up.
    return system_error("rdma_init_qp_attr", errno == EINVAL ? ECONNABORTED : errno);
  }
  if (state == IBV_QPS_INIT) {
    change.qp_access_flags =
        IBV_ACCESS_REMOTE_WRITE | (settings().no_read ? 0 : IBV_ACCESS_REMOTE_READ);
  } else if (state == IBV_QPS_RTR) {
    constexpr uint8_t kRnrWait = 12;  // 0.64 ms. The CM's own is 655 ms.
    change.path_mtu = static_cast<ibv_mtu>(route_.path.mtu);
    change.min_rnr_timer = kRnrWait;
    mask |= IBV_QP_MIN_RNR_TIMER;
  } else {
    change.timeout = ack_timeout_ = ack_timeout(change.timeout, settings().pkt_life);
    change.retry_cnt = static_cast<uint8_t>(settings().qp_retry);
    change.rnr_retry = kRetryForEver;  // A stopped peer is not a dead one.
  }
  if (const int failure = rdma.ibv_modify_qp(pair_->qp(), &change, mask)) {
    return system_error("ibv_modify_qp", failure);
  }
  return {};
}

bool QpEndpoint::make_ready(const std::optional<Route>& alternate) {
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    if (const Status moved = move_qp(state); !moved) {
      // A server that exits in the midst of the handshake has passed its socket on.
      end(moved.error().code == ECONNABORTED
              ? Ending::busy(moved.error().message)
              : Ending{IBWSD_REASON_LINK_FAILED, Kind::kPassing, moved.error().message});
      return false;
    }
    if (const Status posted = state == IBV_QPS_INIT ? pair_->post_receives() : Status(); !posted) {
      end(Ending::of_device(posted.error()));
      return false;
    }
  }
  if (alternate) {
    apm_ = std::make_unique<Apm>(
        Apm::Context{context_.loop(), *adapter_->device, context_.resolver(), service_, pair_->qp(),
                     ack_timeout_, label_,
                     [this](const PathMessage& message) { tell(message.encode(), true); },
                     [this] { pair_->sends().post_empty_write(); },
                     [this] { owner_->on_paths_changed(); }},
        route_, *alternate);
    if (!apm_->load(*alternate)) {
      apm_.reset();
      apm_state_ = IBWSD_APM_NO_PATH;
    } else {
      apm_state_ = IBWSD_APM_ARMING;
    }
  }
  return true;
}

rdma_conn_param QpEndpoint::parameters(std::span<const std::byte> private_data) const {
  return {.private_data = private_data.data(),
          .private_data_len = static_cast<uint8_t>(private_data.size()),
          .responder_resources = 1,
          .initiator_depth = 1,
          .retry_count = static_cast<uint8_t>(settings().qp_retry),
          .rnr_retry_count = kRetryForEver,

          .qp_num = pair_->qp()->qp_num};
}

void QpEndpoint::on_established() {
  if (std::exchange(established_, true)) {
    return;
  }
  timer_.cancel();
  if (apm_) {
    apm_->review();
  }
  owner_->on_established(*this);
}

void QpEndpoint::probe() {
  tell(PathMessage{PathMessage::Type::kProbe, UINT32_MAX}.encode(), true);
}

void QpEndpoint::tell(std::span<const std::byte> message, bool may_drop) {
  pair_->sends().tell(message, may_drop);
}

void QpEndpoint::on_message(std::span<const std::byte> bytes) {
  if (ended_) {
    return;
  }
  last_heard_ = Clock::now();
  if (const auto about_path = PathMessage::decode(bytes)) {
    on_path_message(*about_path);
  } else if (const auto about_rail = RailMessage::decode(bytes)) {
    owner_->on_rail_message(*about_rail);
  } else if (const auto about_group = GroupMessage::decode(bytes)) {
    owner_->on_group_message(*this, *about_group);
  } else {
    log(Level::kError, Part::kLink, label_,
        ": the RDMA peer sent a message of an unknown type, or out of range");
    on_link_failed("the peer broke the protocol");
  }
}

void QpEndpoint::on_path_message(const PathMessage& message) {
  if (apm_) {
    apm_->on_message(message);
  }
  if (message.type != PathMessage::Type::kAnswer) {
    tell(PathMessage{PathMessage::Type::kAnswer, message.migrations}.encode(), true);
  }
  follow_apm();
}

void QpEndpoint::follow_apm() {
  if (apm_ && std::exchange(migrations_, apm_->migrations()) != apm_->migrations()) {
    owner_->on_migrated();
  }
}

bool QpEndpoint::path_intact() const {
  const Port port = device().port(route().port);
  return port.active && (!port.infiniband || port.has_lid(route().path.local_lid));
}

void QpEndpoint::on_device_event(ibv_event_type type) {
  const bool device_lost = type == IBV_EVENT_DEVICE_FATAL;
  if (device_lost || type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
      type == IBV_EVENT_QP_ACCESS_ERR) {
    on_link_failed(concat("the device reported event ", static_cast<int>(type)));
    if (device_lost) {
      drop_qp();
    }
    return;
  }
  if (ended_ || !established_) {
    return;
  }
  if (apm_) {
    apm_->review();
  }
  // Left to itself, the queue pair would break only when its retries have run out.
  if (path_intact()) {
    follow_apm();
  } else {
    on_link_failed("its port went down, or got a new LID");
  }
}

void QpEndpoint::on_link_failed(const std::string& detail) {
  end({IBWSD_REASON_LINK_FAILED, Kind::kFault, detail});
}

void QpEndpoint::on_cm_failure(const CmEvent& event) {
  switch (event.type) {
    case RDMA_CM_EVENT_DISCONNECTED:
      return end({IBWSD_REASON_LINK_FAILED, Kind::kPassing, "the peer disconnected it"});
    case RDMA_CM_EVENT_REJECTED:
      return end({IBWSD_REASON_PEER_REFUSED, Kind::kPassing, event.text()});
    case RDMA_CM_EVENT_UNREACHABLE:
      return end({IBWSD_REASON_SETUP_TIMED_OUT, Kind::kPassing, event.text()});
    case RDMA_CM_EVENT_CONNECT_ERROR:
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
      return on_link_failed(event.text());
    default:
      return;
  }
}

void QpEndpoint::end(const Ending& ending) {
  if (ended_) {
    return;
  }
  if (ending.kind == Kind::kFault) {
    context_.resolver().forget(route().path);
  }
  halt();
  owner_->on_ended(*this, ending);
}

void QpEndpoint::halt() {
  if (std::exchange(ended_, true)) {
    return;
  }
  timer_.cancel();

  turn_.reset();
  query_.reset();
  if (pair_ && pair_->qp() != nullptr) {
    pair_->stop();
  }
  migrations_ = migrations();
  route_ = route();
  apm_.reset();
  if (id_) {
    id_->set_handler({});
  }
}

bool QpEndpoint::on_dead_ethernet_port() const {
  if (!pair_) {
    return false;
  }
  // The port's event may still be on its way.
  return !device().port(route_.port).infiniband && !device().query_port(route_.port).active;
}

void QpEndpoint::hang_up(ibwsd_reason reason) {
  halt();
  owner_ = nullptr;
  if (id_ && on_dead_ethernet_port()) {
    // A DREQ or a REJ would find no route, and Soft-RoCE in Linux 6.1 then takes no connection
    // manager's message on that device ever again.
    context_.keep_until_port_is_up(*adapter_, std::move(id_));
  } else if (established_) {
    rdma.rdma_disconnect(id_->get());
  } else {
    on_giving_up(reason);
    id_.reset();
  }
  // The endpoint may be in the middle of reporting its end.
  context_.loop().post([self = shared_from_this()] {});
}

void QpEndpoint::describe(ibwsd_path& path) const {
  describe_route(path, device(), route(), ack_timeout_);
}

void QpEndpoint::describe(ibwsd_info& info) {
  info.apm = apm_ ? apm_->state() : apm_state_;
  describe(info.active);
  // RoCE has the port's default class where none was asked for.
  info.traffic_class = service_.tos != 0 ? service_.tos : route().path.traffic_class;
  info.service_level = route().path.service_level;
  if (apm_) {
    describe_route(info.alternate, device(), apm_->standby(), ack_timeout_);
  }
  info.counters.migrations += migrations();
}

}  // namespace ibwsd
