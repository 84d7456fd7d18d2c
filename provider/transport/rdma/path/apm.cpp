#include "provider/transport/rdma/path/apm.hpp"

#include "provider/support/codec.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {
namespace {

constexpr Duration kFirstDelay = std::chrono::milliseconds(2);
constexpr Duration kLongestDelay = std::chrono::seconds(30);

void message_fields(auto& codec, auto& message) {
  codec(message.type, message.migrations);
  alternate_fields(codec, message.path);
}

}  // namespace

std::array<std::byte, PathMessage::kSize> PathMessage::encode() const {
  std::array<std::byte, kSize> bytes{};
  Encoder encoder(bytes);
  message_fields(encoder, *this);
  return bytes;
}

std::optional<PathMessage> PathMessage::decode(std::span<const std::byte> bytes) {
  PathMessage message;
  Decoder decoder(bytes);
  message_fields(decoder, message);
  const bool known = message.type >= Type::kProbe && message.type <= Type::kAnswer;
  return decoder.ok() && known ? std::optional(message) : std::nullopt;
}

std::string describe(const Device& device, const Route& route) {
  const Path& path = route.path;
  const std::string ends = path.local_lid != 0
                               ? concat("LID ", path.local_lid, " -> ", path.remote_lid)
                               : concat("GID ", path.local.text(), " -> ", path.remote.text());
  return concat(device.name(), " port ", route.port, ", ", ends);
}

std::optional<Route> usable_alternate(const Device& device, uint8_t port, Path path,
                                      const Path& primary) {
  constexpr uint16_t kFirstMulticastLid = 0xc000;
  constexpr uint8_t kServiceLevels = 16;
  const Port local = device.port(port);
  const bool leaves_from_port =
      local.active && path.local.guid == local.gid.guid && local.has_lid(path.local_lid);
  const bool well_formed = path.remote_lid != 0 && path.remote_lid < kFirstMulticastLid &&
                           path.service_level < kServiceLevels && path.hop_limit <= 1;
  // Both paths of a queue pair share one MTU and one partition.
  if (!leaves_from_port || !well_formed || path.mtu < primary.mtu ||
      !device.pkey_index(port, primary.pkey)) {
    return std::nullopt;
  }
  path.local.prefix = path.remote.prefix = local.gid.prefix;
  path.pkey = primary.pkey;
  path.mtu = primary.mtu;
  return Route{port, path};
}

bool Apm::load(const Route& standby) {
  const Path& path = standby.path;
  const uint8_t lid_bits = context_.device.port(standby.port).lid_mask_bits;
  ibv_qp_attr change{};
  change.qp_state = IBV_QPS_RTS;
  change.path_mig_state = IBV_MIG_REARM;
  change.alt_port_num = change.alt_ah_attr.port_num = standby.port;
  change.alt_pkey_index = context_.device.pkey_index(standby.port, path.pkey).value_or(0);
  change.alt_timeout = context_.ack_timeout;
  change.alt_ah_attr.dlid = path.remote_lid;
  change.alt_ah_attr.sl = path.service_level;
  change.alt_ah_attr.src_path_bits = static_cast<uint8_t>(path.local_lid & ((1U << lid_bits) - 1));
  change.alt_ah_attr.static_rate = path.rate;
  if (const int failure = rdma.ibv_modify_qp(
          context_.qp, &change, IBV_QP_STATE | IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)) {
    log(Level::kWarning, Part::kFabric, context_.label, ": ",
        error_text("loading the alternate path", failure));
    return false;
  }
  standby_ = standby;
  state_ = IBV_MIG_REARM;
  context_.on_change();
  delay_ = kFirstDelay;
  query_.reset();
  return true;
}

// No event reports ARMED, and PATH_MIG may come late, so the queue pair itself is asked.
void Apm::refresh() {
  ibv_qp_attr now{};
  ibv_qp_init_attr unused{};
  if (state_ == IBV_MIG_MIGRATED ||
      rdma.ibv_query_qp(context_.qp, &now, IBV_QP_STATE | IBV_QP_PATH_MIG_STATE, &unused) != 0 ||
      now.qp_state != IBV_QPS_RTS || now.path_mig_state == state_) {
    return;
  }
  state_ = now.path_mig_state;
  context_.on_change();
  if (state_ == IBV_MIG_ARMED) {
    timer_.cancel();
    log(Level::kInfo, Part::kFabric, context_.label, ": armed: alternate ",
        describe(context_.device, standby_));
  } else if (state_ == IBV_MIG_MIGRATED) {
    std::swap(active_, standby_);
    ++migrations_;
    context_.resolver.forget(standby_.path);
    log(Level::kInfo, Part::kFabric, context_.label,
        ": migrated: ", describe(context_.device, active_));
    peer_followed_ = false;
    make_peer_follow();
  }
}

// The peer migrates on our first packet, and an idle connection would send none. On a busy one the
// probe may wait for news of the peer's receives, which the old path has lost.
void Apm::make_peer_follow() {
  context_.tell_peer({.type = PathMessage::Type::kProbe, .migrations = migrations_});
  context_.send_packet();
}

// Left to itself, the queue pair would migrate only when its retries have run out.
void Apm::migrate_if_cut_off() {
  refresh();
  if (state_ == IBV_MIG_ARMED && !context_.device.port(active_.port).active &&
      context_.device.port(standby_.port).active) {
    ibv_qp_attr change{};
    change.qp_state = IBV_QPS_RTS;
    change.path_mig_state = IBV_MIG_MIGRATED;
    rdma.ibv_modify_qp(context_.qp, &change, IBV_QP_STATE | IBV_QP_PATH_MIG_STATE);
    refresh();
  }
}

void Apm::review() {
  delay_ = kFirstDelay;
  step();
}

void Apm::step() {
  migrate_if_cut_off();
  if (state_ == IBV_MIG_REARM) {
    // The offer and its answer are also the traffic, both ways, that arming needs.
    context_.tell_peer({PathMessage::Type::kOffer, migrations_, standby_.path});
  } else if (state_ == IBV_MIG_MIGRATED && !peer_followed_) {
    // REARM clears the bit in our packets that makes the peer migrate, hence the wait for it. A
    // link that is backed up drops path messages, so the probe is repeated.
    make_peer_follow();
  } else if (state_ == IBV_MIG_MIGRATED && context_.device.port(standby_.port).active) {
    ask_for_standby();
  } else {
    return;
  }
  timer_.set(delay_, [this] { step(); });
  delay_ = std::min(delay_ * 2, kLongestDelay);
}

void Apm::ask_for_standby() {
  if (query_) {
    return;
  }
  query_ =
      context_.resolver.resolve(standby_.path, context_.service, [this](const Result<Path>& found) {
        query_.reset();
        const auto route =
            found ? usable_alternate(context_.device, standby_.port, *found, active_.path)
                  : std::nullopt;
        if (route && load(*route)) {
          step();
        } else {
          context_.resolver.forget(standby_.path);
        }
      });
}

void Apm::on_message(const PathMessage& message) {
  migrate_if_cut_off();
  if (message.type == PathMessage::Type::kAnswer) {
    if (message.migrations == migrations_ && !std::exchange(peer_followed_, true)) {
      review();
    }
    return;
  }
  if (message.type == PathMessage::Type::kOffer && state_ != IBV_MIG_ARMED) {
    const auto route =
        usable_alternate(context_.device, standby_.port, message.path.reversed(), active_.path);
    const bool is_news =
        route && route->path.remote == standby_.path.remote &&
        (state_ == IBV_MIG_MIGRATED || route->path.local_lid != standby_.path.local_lid ||
         route->path.remote_lid != standby_.path.remote_lid);
    if (is_news && load(*route)) {
      peer_followed_ = true;
      step();
    }
  }
}

ibwsd_apm Apm::state() {
  refresh();
  // A queue pair stays armed when its alternate's cable is pulled, but would survive nothing.
  if (state_ == IBV_MIG_MIGRATED || !context_.device.port(standby_.port).active) {
    return IBWSD_APM_MIGRATED;
  }
  return state_ == IBV_MIG_ARMED ? IBWSD_APM_ARMED : IBWSD_APM_ARMING;
}

}  // namespace ibwsd
