#include "provider/cm/switchboard.hpp"

#include "provider/cm/session.hpp"
#include "provider/link/progress.hpp"

namespace ibwsd {

Result<Adapter*> Switchboard::adapter_of(const CmId& id) {
  if (id.get()->verbs == nullptr || id.get()->verbs->device->transport_type != IBV_TRANSPORT_IB) {
    return Error{ENODEV, "the device is neither InfiniBand nor RoCE"};
  }
  return adapter_named(id.get()->verbs->device->name);
}

Result<Adapter*> Switchboard::adapter_named(const std::string& name) {
  if (const auto known = adapters_.find(name); known != adapters_.end()) {
    return &known->second;
  }
  if (!Progress::has_room()) {
    return Error{EMFILE, "the process uses too many devices"};
  }

  auto device = Device::open(loop_, name, [this, name](ibv_event_type type, uint32_t qp_number) {
    on_device_event(adapters_.at(name), type, qp_number);
  });
  if (!device) {
    return device.error();
  }
  auto memory = std::make_unique<MemoryPool>(**device);
  auto completions = CompletionQueue::create(loop_, **device, *memory, Progress::interest());
  if (!completions) {
    return completions.error();
  }
  Progress::add(**completions);
  return &(adapters_[name] = {std::move(*device), std::move(memory), std::move(*completions)});
}

void Switchboard::add(const Connection& connection, std::shared_ptr<Session> session) {
  sessions_[&connection] = std::move(session);
}

void Switchboard::remove(const Connection& connection) {
  sessions_.erase(&connection);
}

Session* Switchboard::session_of(const Connection& connection) const {
  const auto found = sessions_.find(&connection);
  return found != sessions_.end() ? found->second.get() : nullptr;
}

void Switchboard::route_events(const Adapter& adapter, uint32_t qp_number, Session* session) {
  if (session != nullptr) {
    by_qp_[{&adapter, qp_number}] = session;
  } else {
    by_qp_.erase({&adapter, qp_number});
  }
}

void Switchboard::on_device_event(Adapter& adapter, ibv_event_type type, uint32_t qp_number) {
  if (type == IBV_EVENT_SRQ_LIMIT_REACHED) {
    adapter.completions->on_receive_queue_low();
    return;
  }
  if (qp_number == 0) {
    resolver_.forget_all();
  }
  // A session that ends is destroyed later, so the map does not change under this loop.
  const auto first = by_qp_.lower_bound({&adapter, qp_number});
  const auto last = by_qp_.upper_bound({&adapter, qp_number != 0 ? qp_number : UINT32_MAX});
  for (auto entry = first; entry != last; ++entry) {
    entry->second->on_device_event(type);
  }
}

}  // namespace ibwsd
