#include "provider/cm/listener.hpp"

#include "provider/cm/engine.hpp"
#include "provider/support/rules.hpp"
#include "provider/support/threads.hpp"

namespace ibwsd {

std::shared_ptr<Listener> Listener::create(int fd, int backlog) {
  const auto local = Endpoint::local_of(fd);
  if (!local) {
    return nullptr;
  }
  const bool ipv6_only =
      local->family == AF_INET6 && KernelAnchor(fd).option(IPPROTO_IPV6, IPV6_V6ONLY) != 0;
  auto listener = std::make_shared<Listener>(DoorAddress{*local, ipv6_only}, backlog);
  if (settings().shm && !rules().offload_nothing(local->port) && !descriptors_are_scarce()) {
    listener->notice_ = noticeboard::announce_listener(local->port, KernelAnchor(fd).network());
  }
  listener->hold_door();
  return listener;
}

Listener::~Listener() {
  Engine* engine = Engine::running();
  if (engine != nullptr && joined_ == engine) {
    engine->loop().post([engine, address = address_] { engine->lobby().close_door(address); });
  }
}

Engine* Listener::join() {
  // The service thread may need the lock of a malloc that the handler has interrupted.
  if (in_signal_handler()) {
    return nullptr;
  }
  const auto engine = Engine::get();
  if (engine && joined_ != *engine) {
    (*engine)->loop().call([&] {
      if (joined_ != *engine) {
        door_ = &(*engine)->lobby().open_door(address_, backlog_);
        joined_ = *engine;
      }
    });
  }
  return engine ? *engine : nullptr;
}

bool Listener::hold_door() {
  Engine* engine = join();
  if (engine == nullptr) {
    return false;
  }
  // No event tells that the address has become one of an RDMA device.
  if (door_->state() == Door::State::kVacant && Clock::now() >= next_try_.load()) {
    next_try_ = Clock::now() + std::chrono::milliseconds(100);
    engine->loop().call([&] { door_->attend(); });
  }
  return door_->state() == Door::State::kHeld;
}

void Listener::take_door() {
  if (Engine* engine = join()) {
    engine->loop().call([&] { door_->take(); });
  }
}

}  // namespace ibwsd
