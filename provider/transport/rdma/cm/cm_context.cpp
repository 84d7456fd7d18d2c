#include "provider/transport/rdma/cm/cm_context.hpp"

#include "provider/transport/rdma/path/path_manager.hpp"

namespace ibwsd {

CmContext::CmContext(EventLoop& loop, CmChannel& channel)
    : loop_(loop),
      channel_(channel),
      resolver_(loop, channel),
      adapters_(loop, std::bind_front(&CmContext::on_device_event, this)),
      hold_down_(loop, settings().hold_down),
      rail_listener_(channel, host_) {}

PathManager* CmContext::path_manager_of(const TransportUser& user) const {
  const auto found = path_managers_.find(&user);
  return found != path_managers_.end() ? found->second.get() : nullptr;
}

PathManager& CmContext::path_manager_for(const LinkRequest& request) {
  std::shared_ptr<PathManager>& manager = path_managers_[request.user.get()];
  if (!manager) {
    manager = std::make_shared<PathManager>(*this, request);
  }
  return *manager;
}

void CmContext::remove(const TransportUser& user) {
  if (auto entry = path_managers_.extract(&user)) {
    loop_.post([manager = std::move(entry.mapped())] {});
  }
}

void CmContext::keep_until_port_is_up(const Adapter& adapter, std::unique_ptr<CmId> id) {
  if (adapters_.is_open(adapter)) {
    stranded_.emplace(&adapter, std::move(id));
  }
}

// The port's event comes before its addresses and routes are back.
void CmContext::release_stranded(const Adapter& adapter) {
  while (auto entry = stranded_.extract(&adapter)) {
    loop_.post_after(std::chrono::seconds(1), [id = std::shared_ptr(std::move(entry.mapped()))] {});
  }
}

void CmContext::route_events(const Adapter& adapter, uint32_t qp_number, QpEndpoint* endpoint) {
  if (endpoint != nullptr) {
    by_qp_[{&adapter, qp_number}] = endpoint;
  } else {
    by_qp_.erase({&adapter, qp_number});
  }
}

// Whoever is told may make or end endpoints and path managers, so both lists are copied.
void CmContext::on_device_event(const Adapter& adapter, ibv_event_type type, uint32_t qp_number) {
  std::vector<std::shared_ptr<QpEndpoint>> endpoints;
  std::for_each(by_qp_.lower_bound({&adapter, qp_number}),
                by_qp_.upper_bound({&adapter, qp_number != 0 ? qp_number : UINT32_MAX}),
                [&](const auto& entry) { endpoints.push_back(entry.second->shared_from_this()); });
  if (qp_number == 0) {
    resolver_.forget_all();
  }
  if (type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_DEVICE_FATAL) {
    release_stranded(adapter);
  }
  for (const auto& endpoint : endpoints) {
    endpoint->on_device_event(type);
  }
  if (qp_number == 0) {
    for (const auto& [user, manager] : std::unordered_map(path_managers_)) {
      manager->on_rails_changed(type == IBV_EVENT_PORT_ACTIVE);
    }
  }
}

}  // namespace ibwsd
