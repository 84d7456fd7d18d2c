#include "provider/listener.hpp"

#include "provider/engine.hpp"
#include "provider/stats/table.hpp"
#include "provider/support/rules.hpp"
#include "provider/support/threads.hpp"
#include "provider/transport/kernel/kernel_anchor.hpp"

namespace ibwsd {

std::shared_ptr<Listener> Listener::create(int fd, int backlog) {
  const auto local = Endpoint::local_of(fd);
  if (!local) {
    return nullptr;
  }
  const bool ipv6_only =
      local->family == AF_INET6 && KernelAnchor(fd).option(IPPROTO_IPV6, IPV6_V6ONLY) != 0;
  auto listener = std::make_shared<Listener>(ListenAddress{*local, ipv6_only}, backlog);
  if (settings().shm && !rules().offload_nothing(local->port) && !descriptors_are_scarce()) {
    listener->advertisement_ =
        ShmTransport::announce_listener(fd, *local, KernelAnchor(fd).network());
  }
  stats::show_process();
  listener->receives_requests();
  return listener;
}

Listener::~Listener() {
  Engine* engine = Engine::running();
  if (engine != nullptr && joined_ == engine) {
    engine->loop().post([engine, address = address_] {
      engine->rdma_transport().request_queue().close_listener(address);
    });
  }
}

Engine* Listener::join() {
  // The service thread may need the lock of a malloc that the handler has interrupted.
  if (in_signal_handler() || Engine::lacks_rdma()) {
    return nullptr;
  }
  const auto engine = Engine::get();
  if (engine && joined_ != *engine) {
    (*engine)->loop().call([&] {
      if (joined_ != *engine) {
        cm_listener_ =
            &(*engine)->rdma_transport().request_queue().open_listener(address_, backlog_);
        joined_ = *engine;
      }
    });
  }
  return engine ? *engine : nullptr;
}

bool Listener::holds_cm_listener() const {
  const Engine* engine = joined_;
  return engine != nullptr && engine == Engine::running() &&
         cm_listener_->state() == CmListener::State::kHeld;
}

bool Listener::receives_requests() {
  Engine* engine = join();
  if (engine == nullptr) {
    return false;
  }
  // No event tells that the address has become one of an RDMA device.
  if (cm_listener_->state() == CmListener::State::kVacant && Clock::now() >= next_try_.load()) {
    next_try_ = Clock::now() + std::chrono::milliseconds(100);
    engine->loop().call([&] { cm_listener_->attend(); });
  }
  return cm_listener_->state() == CmListener::State::kHeld;
}

void Listener::take_cm_listener() {
  if (Engine* engine = join()) {
    engine->loop().call([&] { cm_listener_->take(); });
  }
}

}  // namespace ibwsd
