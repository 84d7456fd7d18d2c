#include "provider/cm/session.hpp"

#include <sys/random.h>

#include "provider/support/log.hpp"

namespace ibwsd {
namespace {

constexpr uint8_t kRetryForEver = 7;

void describe_route(ibwsd_path& out, const Device& device, const Route& route, uint8_t timeout) {
  device.name().copy(out.device, sizeof out.device - 1);
  route.path.local.to_bytes(out.local_gid);
  route.path.remote.to_bytes(out.remote_gid);
  out.local_lid = route.path.local_lid;
  out.remote_lid = route.path.remote_lid;
  out.mtu = static_cast<uint16_t>(128 << route.path.mtu);
  out.port = route.port;
  out.ack_timeout = timeout;
}

}  // namespace

Session::~Session() {
  drop_link();
}

Token Session::random_token() {
  Token token{};
  // Up to 256 bytes come whole, and this thread gets no signal.
  while (getrandom(token.data(), token.size(), 0) < 0 && errno == EINTR) {
  }
  return token;
}

bool Session::create_link() {
  auto link = RdmaLink::create(board_.loop(), *adapter_, *connection_, weak_from_this());
  if (!link) {
    end(IBWSD_REASON_NO_RESOURCES, link.error().message);
    return false;
  }
  link_ = std::move(*link);
  board_.route_events(*adapter_, link_->qp()->qp_num, this);
  return true;
}

void Session::drop_link() {
  if (link_) {
    board_.route_events(*adapter_, link_->qp()->qp_num, nullptr);
    link_.reset();
  }
}

bool Session::attach(const Secrets& secrets) {
  const ibwsd_reason obstacle =
      connection_->attach(*link_, secrets, ibwsd::describe(*adapter_->device, route_));
  attached_ = obstacle == IBWSD_REASON_NONE;
  if (!attached_) {
    end(obstacle, "");
  }
  return attached_;
}

Status Session::move_qp(ibv_qp_state state) {
  ibv_qp_attr change{.qp_state = state};
  int mask = 0;
  if (rdma.rdma_init_qp_attr(id_->get(), &change, &mask) != 0) {
    return system_error("rdma_init_qp_attr", errno);
  }
  if (state == IBV_QPS_INIT) {
    change.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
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
  if (const int failure = rdma.ibv_modify_qp(link_->qp(), &change, mask)) {
    return system_error("ibv_modify_qp", failure);
  }
  return kOk;
}

bool Session::make_ready(const std::optional<Route>& alternate) {
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    if (const Status moved = move_qp(state); !moved) {
      end(IBWSD_REASON_LINK_FAILED, moved.error().message);
      return false;
    }
  }
  if (alternate) {
    apm_ = std::make_unique<Apm>(
        Apm::Context{board_.loop(), *adapter_->device, board_.resolver(), link_->qp(), ack_timeout_,
                     connection_->label(),
                     [this](const PathMessage& message) { link_->tell(message); }},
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

rdma_conn_param Session::parameters(std::span<const std::byte> private_data) const {
  return {.private_data = private_data.data(),
          .private_data_len = static_cast<uint8_t>(private_data.size()),
          .retry_count = static_cast<uint8_t>(settings().qp_retry),
          .rnr_retry_count = kRetryForEver,
          .srq = 1,
          .qp_num = link_->qp()->qp_num};
}

// Each token waits behind all that TCP has queued, which takes long on a slow or busy connection.
void Session::await_proof() {
  constexpr int kMostPeriods = 30;
  timer_.set(kProofTimeout, [this] {
    if (!established_) {
      end(IBWSD_REASON_SETUP_TIMED_OUT, "no RTU came");
    } else if (connection_->offloaded()) {
      review();
    } else if (contested_ || ++proof_periods_ == kMostPeriods) {
      connection_->leave(IBWSD_REASON_PROOF_FAILED);
    } else {
      await_proof();
    }
  });
}

void Session::on_established() {
  if (!std::exchange(established_, true) && apm_) {
    apm_->review();
  }
}

void Session::review() {
  if (!attached_) {
    if (const ibwsd_reason obstacle = connection_->obstacle(); obstacle != IBWSD_REASON_NONE) {
      end(obstacle, "");
    }
    return;
  }
  if (!connection_->offloaded()) {
    return;
  }
  timer_.cancel();
  // A probe that gets no acknowledgement breaks the link, and the anchor's keep-alive takes over.
  if (const auto period = connection_->keepalive_period()) {
    timer_.set(*period, [this] {
      link_->tell({.type = PathMessage::Type::kProbe, .migrations = UINT32_MAX});
      review();
    });
  }
}

void Session::on_path_message(const PathMessage& message) {
  if (ended_) {
    return;
  }
  if (apm_) {
    apm_->on_message(message);
  }
  if (message.type != PathMessage::Type::kAnswer) {
    link_->tell({.type = PathMessage::Type::kAnswer, .migrations = message.migrations});
  }
}

void Session::on_device_event(ibv_event_type type) {
  if (ended_) {
    return;
  }
  if (type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
      type == IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_DEVICE_FATAL) {
    on_link_ended(true, concat("the device reported event ", static_cast<int>(type)));
  } else if (apm_ && established_) {
    apm_->review();
  }
}

void Session::on_link_ended(bool fault, const std::string& detail) {
  end(fault ? IBWSD_REASON_LINK_FAILED : IBWSD_REASON_PEER_LEFT, detail, fault);
}

void Session::on_cm_failure(const CmEvent& event) {
  switch (event.type) {
    case RDMA_CM_EVENT_DISCONNECTED:
      end(IBWSD_REASON_LINK_FAILED, "the peer disconnected it");
      break;
    case RDMA_CM_EVENT_REJECTED:
      end(IBWSD_REASON_PEER_REFUSED, event.text());
      break;
    case RDMA_CM_EVENT_UNREACHABLE:
      end(IBWSD_REASON_SETUP_TIMED_OUT, event.text());
      break;
    case RDMA_CM_EVENT_CONNECT_ERROR:
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
      end(IBWSD_REASON_LINK_FAILED, event.text(), true);
      break;
    default:
      break;
  }
}

void Session::end(ibwsd_reason reason, const std::string& detail, bool fault) {
  if (std::exchange(ended_, true)) {
    return;
  }
  timer_.cancel();
  query_.reset();
  if (fault) {
    board_.resolver().forget(route_.path);
  }
  if (attached_) {
    link_->stop();
  }
  connection_->detach(reason, detail, fault, apm_ ? apm_->migrations() : 0);
  apm_.reset();
  if (established_) {
    id_->set_handler({});
    rdma.rdma_disconnect(id_->get());
  } else {
    on_giving_up(reason);
    id_.reset();
  }
  // The queue pair stays a little longer, for its last receive buffers to come back.
  board_.loop().post_after(std::chrono::milliseconds(10), [self = shared_from_this()] {});
  board_.remove(*connection_);
}

void Session::describe(ibwsd_info& info) {
  if (!attached_) {
    return;
  }
  info.apm = apm_ ? apm_->state() : apm_state_;
  describe_route(info.active, *adapter_->device, apm_ ? apm_->active() : route_, ack_timeout_);
  if (apm_) {
    describe_route(info.alternate, *adapter_->device, apm_->standby(), ack_timeout_);
    info.counters.migrations += apm_->migrations();
  }
}

}  // namespace ibwsd
