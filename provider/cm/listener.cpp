#include "provider/cm/listener.hpp"

#include "provider/cm/engine.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {

std::shared_ptr<Listener> Listener::create(int fd, int backlog) {
  const auto local = Endpoint::local_of(fd);
  if (!local) {
    return nullptr;
  }
  const bool ipv6_only =
      local->family == AF_INET6 && KernelAnchor(fd).option(IPPROTO_IPV6, IPV6_V6ONLY) != 0;
  auto listener = std::make_shared<Listener>(DoorAddress{*local, ipv6_only}, backlog);
  listener->hold_door();
  return listener;
}

Listener::~Listener() {
  Engine* engine = Engine::running();
  if (engine != nullptr && holder_ == engine) {
    engine->loop().post([engine, address = address_] { engine->lobby().close_door(address); });
  }
}

bool Listener::hold_door() {
  const auto engine = Engine::get();
  if (!engine || holder_ == *engine) {
    return static_cast<bool>(engine);
  }
  const Deadline now = Clock::now();
  if (tried_with_.exchange(*engine) == *engine && now < next_try_.load()) {
    return false;
  }
  next_try_ = now + std::chrono::milliseconds(100);

  (*engine)->loop().call([&] {
    if (holder_ == *engine) {
      return;
    }
    if (const Status opened = (*engine)->lobby().open_door(address_, backlog_)) {
      holder_ = *engine;
    } else {
      log(Level::kDebug, Part::kSetup, opened.error().message);
    }
  });
  return holder_ == *engine;
}

}  // namespace ibwsd
