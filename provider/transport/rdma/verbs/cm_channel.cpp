#include "provider/transport/rdma/verbs/cm_channel.hpp"

#include <sys/epoll.h>
#include <sys/random.h>

#include "provider/support/log.hpp"
#include "provider/transport/rdma/path/rail.hpp"

namespace ibwsd {
namespace {

// A TCP listener is offloaded only if the RDMA port of its number is free. The connection manager
// picks any port of the ephemeral range, whereas TCP gives a listener an odd one while it can.
template <typename Bind>
bool bind_to_even_port(sockaddr_storage source, Bind bind) {
  constexpr uint16_t kFirstEphemeral = 32768;
  constexpr uint16_t kEvenEphemerals = (61000 - kFirstEphemeral) / 2;
  if (std::array<uint16_t, 4> draws{};
      port_of(source) == 0 && getrandom(&draws, sizeof draws, GRND_NONBLOCK) == sizeof draws) {
    for (const uint16_t draw : draws) {
      const auto port = static_cast<uint16_t>(kFirstEphemeral + 2 * (draw % kEvenEphemerals));
      if (sockaddr_storage even = with_port(source, port); bind(as_sockaddr(even)) == 0) {
        return true;
      }
    }
  }
  return bind(as_sockaddr(source)) == 0;
}

}  // namespace

bool CmId::bind(const sockaddr_storage& source) {
  return bind_to_even_port(source, [&](sockaddr* own) { return rdma.rdma_bind_addr(get(), own); });
}

bool CmId::resolve_address(const sockaddr_storage& source, sockaddr_storage destination,
                           int timeout_ms) {
  return bind_to_even_port(source, [&](sockaddr* own) {
    return rdma.rdma_resolve_addr(get(), own, as_sockaddr(destination), timeout_ms);
  });
}

Path CmId::path() const {
  const rdma_route& route = id_->route;
  Path path{.local = Gid::from_bytes(route.addr.addr.ibaddr.sgid.raw),
            .remote = Gid::from_bytes(route.addr.addr.ibaddr.dgid.raw),
            .pkey = be16toh(route.addr.addr.ibaddr.pkey)};
  if (route.num_paths > 0) {
    const ibv_sa_path_rec& record = *route.path_rec;
    path.local_lid = be16toh(record.slid);
    path.remote_lid = be16toh(record.dlid);
    path.service_level = record.sl;
    path.mtu = record.mtu;
    path.rate = record.rate;
    path.lifetime = record.packet_life_time;
    path.hop_limit = record.hop_limit;
    path.traffic_class = record.traffic_class;
    path.flow_label = be32toh(record.flow_label);
  }
  return path;
}

// For an InfiniBand or RoCE device, librdmacm would ask ibacm first. It does so on one static
// socket, which has no time-out, is shared with children and may have been closed by the program.
// It has no switch for that, so for this call the identifier shows a device of no known kind.
Status CmId::resolve_route(int timeout_ms) {
  ibv_device device{};
  device.transport_type = IBV_TRANSPORT_UNKNOWN;
  ibv_context context{};
  context.device = &device;
  ibv_context* const real = std::exchange(id_->verbs, &context);
  const int result = rdma.rdma_resolve_route(get(), timeout_ms);
  id_->verbs = real;
  return result == 0 ? Status() : system_error("rdma_resolve_route", errno);
}

Status CmId::set_path(const Path& path) {
  constexpr uint8_t kExactly = 0x80;
  ibv_path_data data{.flags =
                         IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL};
  path.local.to_bytes(data.path.sgid.raw);
  path.remote.to_bytes(data.path.dgid.raw);
  data.path.slid = htobe16(path.local_lid);
  data.path.dlid = htobe16(path.remote_lid);
  data.path.flowlabel_hoplimit = htobe32(path.flow_label << 8 | path.hop_limit);
  data.path.tclass = path.traffic_class;
  data.path.reversible_numpath = IBV_PATH_RECORD_REVERSIBLE;
  data.path.pkey = htobe16(path.pkey);
  data.path.qosclass_sl = htobe16(path.service_level);
  data.path.mtu = kExactly | path.mtu;
  data.path.rate = kExactly | path.rate;
  data.path.packetlifetime = kExactly | path.lifetime;
  if (rdma.rdma_set_option(get(), RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof data) != 0) {
    return system_error("giving the connection manager its path", errno);
  }
  return {};
}

Status CmId::set_option(int name, int value) {
  if (rdma.rdma_set_option(get(), RDMA_OPTION_ID, name, &value, sizeof value) != 0) {
    return system_error("rdma_set_option", errno);
  }
  return {};
}

void CmId::set_tos(uint8_t tos) {
  if (tos != 0) {
    rdma.rdma_set_option(get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof tos);
  }
}

std::string CmEvent::text() const {
  const char* name = rdma.rdma_event_str(type);
  return status < 0 ? error_text(name, -status) : concat(name, ", status ", status);
}

Status CmChannel::open() {
  auto file = std::make_shared<CmFile>();
  file->channel.reset(rdma.rdma_create_event_channel());
  if (!file->channel) {
    return system_error("opening the RDMA connection manager", errno);
  }
  file->descriptor.adopt(file->channel->fd);
  auto watch = IBWSD_TRY(
      EventLoop::Watch::start(loop_, file->channel->fd, EPOLLIN, [this] { read_events(); }));
  watch_ = std::move(watch);
  // The kernel checks the credentials only of the descriptor that an identifier moves to.
  for (CmId* id : file_ ? std::exchange(file_->ids, {}) : std::unordered_set<CmId*>()) {
    if (rdma.rdma_migrate_id(id->get(), file->channel.get()) == 0) {
      id->file_ = file;
      file->ids.insert(id);
    }
  }
  file_ = std::move(file);
  return {};
}

Result<std::unique_ptr<CmId>> CmChannel::create_id(CmId::Handler handler, rdma_port_space space) {
  rdma_cm_id* raw = nullptr;
  if (rdma.rdma_create_id(file_->channel.get(), &raw, nullptr, space) != 0) {
    return system_error("rdma_create_id", errno);
  }
  auto id = std::make_unique<CmId>(file_, raw);
  id->set_handler(std::move(handler));
  return id;
}

void CmChannel::read_events() {
  // Bounded, so that a flood of requests cannot keep the service thread from its other work.
  constexpr int kMostAtOnce = 32;
  for (int count = 0; count < kMostAtOnce; ++count) {
    rdma_cm_event* raw = nullptr;
    if (rdma.rdma_get_cm_event(file_->channel.get(), &raw) != 0) {
      // After either error the descriptor may stay readable for ever.
      if (errno == EACCES || errno == ENODEV) {
        log(Level::kInfo, Part::kSetup, "the connection manager no longer serves this process: ",
            errno == EACCES ? "it has changed its credentials" : "its device is gone");
        watch_.reset();
      }
      return;
    }
    adopt_cm_context(raw->id->verbs);
    const bool is_request = raw->event == RDMA_CM_EVENT_CONNECT_REQUEST;
    const auto* data = static_cast<const std::byte*>(raw->param.conn.private_data);
    CmEvent event{.type = raw->event, .status = raw->status};
    if (data != nullptr) {
      event.private_data.assign(data, data + raw->param.conn.private_data_len);
    }
    const CmId::Handler handler =
        static_cast<CmId*>((is_request ? raw->listen_id : raw->id)->context)->handler_;
    if (is_request) {
      event.request = std::make_unique<CmId>(file_, raw->id);
    }
    rdma.rdma_ack_cm_event(raw);
    if (handler) {
      handler(event);
    }
  }
}

}  // namespace ibwsd
