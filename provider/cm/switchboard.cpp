#include "provider/cm/switchboard.hpp"

#include "provider/cm/navigator.hpp"

namespace ibwsd {

Switchboard::Switchboard(EventLoop& loop, CmChannel& channel)
    : loop_(loop),
      channel_(channel),
      resolver_(loop, channel),
      adapters_(loop, std::bind_front(&Switchboard::on_device_event, this)),
      quarantine_(loop, settings().hold_down),
      desk_(channel, host_) {}

Navigator* Switchboard::navigator_of(const Connection& connection) const {
  const auto found = navigators_.find(&connection);
  return found != navigators_.end() ? found->second.get() : nullptr;
}

Navigator& Switchboard::navigator_for(const std::shared_ptr<Connection>& connection) {
  std::shared_ptr<Navigator>& navigator = navigators_[connection.get()];
  if (!navigator) {
    navigator = std::make_shared<Navigator>(*this, connection);
  }
  return *navigator;
}

void Switchboard::remove(const Connection& connection) {
  if (auto entry = navigators_.extract(&connection)) {
    loop_.post([navigator = std::move(entry.mapped())] {});
  }
}

void Switchboard::keep_until_port_is_up(const Adapter& adapter, std::unique_ptr<CmId> id) {
  if (adapters_.is_open(adapter)) {
    stranded_.emplace(&adapter, std::move(id));
  }
}

// The port's event comes before its addresses and routes are back.
void Switchboard::release_stranded(const Adapter& adapter) {
  while (auto entry = stranded_.extract(&adapter)) {
    loop_.post_after(std::chrono::seconds(1), [id = std::shared_ptr(std::move(entry.mapped()))] {});
  }
}

void Switchboard::route_events(const Adapter& adapter, uint32_t qp_number, Session* session) {
  if (session != nullptr) {
    by_qp_[{&adapter, qp_number}] = session;
  } else {
    by_qp_.erase({&adapter, qp_number});
  }
}

// Whoever is told may make or end sessions and navigators, so both lists are copied.
void Switchboard::on_device_event(const Adapter& adapter, ibv_event_type type, uint32_t qp_number) {
  std::vector<std::shared_ptr<Session>> sessions;
  std::for_each(by_qp_.lower_bound({&adapter, qp_number}),
                by_qp_.upper_bound({&adapter, qp_number != 0 ? qp_number : UINT32_MAX}),
                [&](const auto& entry) { sessions.push_back(entry.second->shared_from_this()); });
  if (qp_number == 0) {
    resolver_.forget_all();
  }
  if (type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_DEVICE_FATAL) {
    release_stranded(adapter);
  }
  for (const auto& session : sessions) {
    session->on_device_event(type);
  }
  if (qp_number == 0) {
    for (const auto& [connection, navigator] : std::unordered_map(navigators_)) {
      navigator->on_rails_changed(type == IBV_EVENT_PORT_ACTIVE);
    }
  }
}

}  // namespace ibwsd
