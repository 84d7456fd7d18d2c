#include "provider/cm/acceptor.hpp"

#include "provider/support/log.hpp"

namespace ibwsd {

void reject(const CmId& id, const Rejection& rejection) {
  const std::vector<std::byte> data = encode(rejection);
  rdma.rdma_reject(id.get(), data.data(), static_cast<uint8_t>(data.size()));
}

void Acceptor::start(Switchboard& board, const std::shared_ptr<Connection>& connection,
                     std::unique_ptr<CmId> id, const Request& request) {
  const auto adapter = board.adapter_of(*id);
  if (!adapter) {
    log(Level::kWarning, Part::kSetup, connection->label(), ": ", adapter.error().message);
    reject(*id, {Rejection::Cause::kDeclined, IBWSD_REASON_NO_RESOURCES});
    return;
  }
  const auto self = std::make_shared<Acceptor>(board, connection);
  board.add(*connection, self);
  self->adapter_ = *adapter;
  self->route_ = {id->get()->port_num, id->path()};
  self->route_.path.mtu = self->reply_.mtu =
      std::min({self->route_.path.mtu, request.mtu, (*adapter)->device->best_mtu()});
  self->id_ = std::move(id);
  self->id_->set_handler([raw = self.get()](const CmEvent& event) { raw->on_event(event); });
  self->decide_failover(request);
}

void Acceptor::decide_failover(const Request& request) {
  if (!settings().use_apm || request.failover == Request::Failover::kOff) {
    apm_state_ = settings().use_apm ? IBWSD_APM_REFUSED : IBWSD_APM_OFF;
    return send_reply({});
  }
  apm_state_ = IBWSD_APM_NO_PATH;
  reply_.failover = Reply::Failover::kNoPath;
  const Device& device = *adapter_->device;
  const auto port = device.sibling_of(route_.port);
  const Port other = port ? device.port(*port) : Port{};
  reply_.alternate.local = other.gid;
  if (!other.active || request.failover == Request::Failover::kNoPath) {
    return send_reply({});
  }
  const Path guess = request.alternate.reversed();
  if (guess.local.guid == other.gid.guid) {
    const bool offered = request.failover == Request::Failover::kOffered;
    return send_reply(offered ? usable_alternate(device, *port, guess, route_.path) : std::nullopt);
  }

  // The client guessed wrong. This end knows both ports now, so it asks for the path itself, but
  // it answers before the client's patience ends.
  const Path ends{.local = other.gid,
                  .remote = {other.gid.prefix, guess.remote.guid},
                  .pkey = route_.path.pkey};
  timer_.set(kRequestTimeout / 2, [this] { send_reply({}); });
  query_ = board_.resolver().resolve(ends, [this, port](const Result<Path>& path) {
    send_reply(path ? usable_alternate(*adapter_->device, *port, *path, route_.path)
                    : std::nullopt);
  });
}

void Acceptor::send_reply(const std::optional<Route>& alternate) {
  query_.reset();
  reply_.challenge = random_token();
  if (!create_link() || !attach({reply_.challenge, {}, random_token()}) || !make_ready(alternate)) {
    return;
  }
  if (apm_state_ == IBWSD_APM_ARMING) {
    reply_.failover = Reply::Failover::kAccepted;
    reply_.alternate = alternate->path;
  }
  const std::vector<std::byte> data = encode(reply_);
  rdma_conn_param how = parameters(data);
  if (rdma.rdma_accept(id_->get(), &how) != 0) {
    end(IBWSD_REASON_LINK_FAILED, system_error("rdma_accept", errno).message);
    return;
  }
  await_proof();
}

void Acceptor::on_event(const CmEvent& event) {
  if (logs(Level::kDebug, Part::kSetup)) {
    log(Level::kDebug, Part::kSetup, connection_->label(), ": ", event.text());
  }
  if (event.type == RDMA_CM_EVENT_ESTABLISHED) {
    on_established();
  } else {
    on_cm_failure(event);
  }
}

// Data on the queue pair stands for an RTU that was lost or overtaken.
void Acceptor::on_first_message() {
  if (!ended_ && !established_) {
    rdma.rdma_notify(id_->get(), IBV_EVENT_COMM_EST);
    on_established();
  }
}

void Acceptor::on_giving_up(ibwsd_reason reason) {
  reject(*id_, {Rejection::Cause::kDeclined, static_cast<uint16_t>(reason)});
}

}  // namespace ibwsd
