#include "provider/transport/rdma/verbs/adapters.hpp"

#include "provider/support/device_filter.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {
namespace {

std::vector<std::string> device_names() {
  int count = 0;
  const DeviceList list(rdma.ibv_get_device_list(&count));
  std::vector<std::string> names;
  for (const ibv_device* device : std::span(list.get(), list ? count : 0)) {
    if (device->transport_type == IBV_TRANSPORT_IB) {
      names.emplace_back(device->name);
    }
  }
  return names;
}

}  // namespace

Result<std::shared_ptr<Adapter>> Adapters::of(const CmId& id) {
  if (id.get()->verbs == nullptr || id.get()->verbs->device->transport_type != IBV_TRANSPORT_IB) {
    return make_error(EPROTONOSUPPORT, "the device is neither InfiniBand nor RoCE");
  }
  const std::string name = id.get()->verbs->device->name;
  if (!filter_allows(settings().devices.data(), name, id.get()->port_num)) {
    return make_error(EPROTONOSUPPORT,
                      concat("IBWSD_DEVICES leaves out ", name, " port ", id.get()->port_num));
  }
  return prepare(name);
}

void Adapters::prepare_all() {
  for (const std::string& name : device_names()) {
    std::ignore = prepare(name);
  }
}

Result<std::shared_ptr<Adapter>> Adapters::open(const std::string& name) {
  if (const auto known = open_.find(name); known != open_.end()) {
    return known->second;
  }
  if (descriptors_are_scarce()) {
    return make_error(EMFILE, "the process has few descriptors left");
  }
  auto device = IBWSD_TRY(Device::open(
      loop_, name, pinned_,
      [this, name](ibv_event_type type, uint32_t qp_number) { on_event(name, type, qp_number); }));
  auto adapter = std::make_shared<Adapter>(std::move(device));
  survey(*adapter->device);
  if (lost_.erase(name) > 0) {
    log(Level::kInfo, Part::kFabric, name, " is back");
    loop_.post([this, adapter] { handler_(*adapter, IBV_EVENT_PORT_ACTIVE, 0); });
  }
  return open_[name] = std::move(adapter);
}

Result<std::shared_ptr<Adapter>> Adapters::prepare(const std::string& name) {
  auto adapter = open(name);
  if (adapter) {
    IBWSD_TRY((*adapter)->completions.prepare(loop_));
  }
  return adapter;
}

// A rail stays on the list when its address or its device goes, since peers know it by that.
void Adapters::survey(const Device& device) {
  for (int number = 1; number <= device.limits().phys_port_cnt; ++number) {
    const auto port = static_cast<uint8_t>(number);
    if (!device.may_use(port)) {
      continue;
    }
    const Port now = device.port(port);
    for (auto& [address, rail] : rails_) {
      rail.up = rail.device == device.name() && rail.port == port ? now.active : rail.up;
    }
    for (const Gid& address : device.addresses(port)) {
      rails_[address] = {
          device.name(),   port, now.infiniband, now.active, device.limits().sys_image_guid,
          device.is_near()};
    }
  }
}

// Each device has its own event queue, so a port may have come up whose event is still unread.
void Adapters::look_for_rails_beside(const std::string& failed) {
  for (const auto& [name, adapter] : open_) {
    const auto is_down = [&device = name](const auto& entry) {
      return entry.second.device == device && !entry.second.up;
    };
    if (name != failed && std::ranges::any_of(rails_, is_down)) {
      adapter->device->query_ports();
      survey(*adapter->device);
    }
  }
}

std::vector<Gid> Adapters::rails_beside(const Device& device, const Route& route, size_t most) {
  if (!std::exchange(surveyed_all_, true)) {
    for (const std::string& name : device_names()) {
      std::ignore = open(name);
    }
  }
  const Gid& own = route.path.local;
  if (!rails_.contains(own)) {
    const Port port = device.port(route.port);
    rails_[own] = {device.name(), route.port, port.infiniband, port.active};
  }
  return choose_rails(rails_, own, most);
}

bool Adapters::is_open(const Adapter& adapter) const {
  const auto found = open_.find(adapter.device->name());
  return found != open_.end() && found->second.get() == &adapter;
}

// Every connection that leaves by another network asks this, and listing devices is slow.
bool Adapters::any_lost() {
  if (!lost_.empty() || Clock::now() < all_there_until_) {
    return !lost_.empty();
  }
  const bool missing = a_device_is_missing();
  all_there_until_ = Clock::now() + std::chrono::milliseconds(missing ? 0 : 10);
  return missing;
}

bool Adapters::rail_up(const Gid& rail) const {
  const auto found = rails_.find(rail);
  return found != rails_.end() && found->second.up;
}

void Adapters::on_event(const std::string& name, ibv_event_type type, uint32_t qp_number) {
  const std::shared_ptr<Adapter> adapter = open_.at(name);
  // A completion queue cannot be repaired.
  if (type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR) {
    type = IBV_EVENT_DEVICE_FATAL;
    let_go(name);
  } else if (qp_number == 0) {
    survey(*adapter->device);
  }
  if (type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_DEVICE_FATAL) {
    look_for_rails_beside(name);
  }
  handler_(*adapter, type, qp_number);
}

void Adapters::let_go(const std::string& name) {
  log(Level::kWarning, Part::kFabric, name, " has failed or was removed");
  const std::shared_ptr<Adapter> adapter = std::move(open_.extract(name).mapped());
  adapter->device->stop_events();
  adapter->completions.stop_events();
  for (auto& [address, rail] : rails_) {
    rail.up = rail.up && rail.device != name;
  }
  lost_.insert(name);
  look_for_lost(std::chrono::milliseconds(10));
  // The device is in the middle of reporting this.
  loop_.post([adapter] {});
}

// Verbs has no event for a device that appears.
void Adapters::look_for_lost(Duration pause) {
  static constexpr Duration kLongestPause = std::chrono::milliseconds(500);
  search_.set(pause, [this, pause] {
    for (const std::string& name : std::set(lost_)) {
      std::ignore = open(name);
    }
    if (!lost_.empty()) {
      look_for_lost(std::min(2 * pause, kLongestPause));
    }
  });
}

}  // namespace ibwsd
