#include "provider/engine.hpp"

#include <unistd.h>

#include <future>

#include "provider/listener.hpp"
#include "provider/support/cpu_quota.hpp"
#include "provider/support/log.hpp"
#include "provider/support/rules.hpp"
#include "provider/support/threads.hpp"
#include "provider/transport/rdma/cm/shared_key.hpp"
#include "provider/transport/rdma/path/path_manager.hpp"

namespace ibwsd {
namespace {

constinit Mutex start_mutex;
constinit Error* last_failure = nullptr;
constinit Deadline next_try{};
constinit bool retired = false;
// Parents' engines and retired ones, kept reachable for leak checkers.
constinit std::vector<Engine*>* inherited = nullptr;

void keep_reachable(Engine* engine) {
  if (engine != nullptr) {
    inherited = inherited != nullptr ? inherited : new std::vector<Engine*>;
    inherited->push_back(engine);
  }
}

class EngineOffloader final : public Offloader {
 public:
  Result<Services*> services(bool for_link) override {
    const auto engine = for_link ? Engine::get() : Engine::get_even_without_rdma();
    return engine ? Result<Services*>(&(*engine)->services()) : Failure(engine.error());
  }

  void connect(std::shared_ptr<Connection> connection) override {
    post([connection = std::move(connection)](Engine& engine) {
      engine.context().path_manager_for(connection).offload();
    });
  }

  bool hold_cm_listener(Listener& listener) override { return listener.hold_cm_listener(); }

  void expect(const Ends& ends, std::weak_ptr<Connection> connection) override {
    Engine::running()->request_queue().expect(ends, std::move(connection));
  }

  void claim(const Listener& listener, const Ends& ends) override {
    post([address = listener.address(), ends](Engine& engine) {
      engine.request_queue().redirect_request(address, ends);
    });
  }

  void forget(const Ends& ends, const Connection& connection) override {
    if (Engine* engine = Engine::running()) {
      engine->request_queue().forget(ends, connection);
    }
  }

  void review(std::shared_ptr<Connection> connection) override {
    post([connection = std::move(connection)](Engine& engine) {
      if (PathManager* manager = engine.context().path_manager_of(*connection)) {
        manager->review();
      }
    });
  }

  bool finds_listener(const FlowKey& flow) override { return shm_discovery::has_listener(flow); }

  std::optional<ShmAddress> find_client(const FlowKey& flow) override {
    return shm_discovery::find(flow);
  }

  void show(std::shared_ptr<Connection> connection, const FlowKey& flow) override {
    if (const Status shown = listener().show(flow, connection); !shown) {
      log(Level::kInfo, Part::kSetup, "no shared memory: ", shown.error().message);
    }
  }

  void call_on_client(std::shared_ptr<Connection> connection, const FlowKey& flow,
                      const ShmAddress& client) override {
    post([connection = std::move(connection), flow, client](Engine& engine) {
      engine.shm_peers().call_on_client(connection, flow, client);
    });
  }

  void withdraw(const FlowKey& flow) override { listener().withdraw(flow); }

 private:
  static ShmListener& listener() { return Engine::running()->shm_peers().listener(); }
  static void post(std::function<void(Engine&)> task) {
    if (Engine* engine = Engine::running()) {
      engine->loop().post([engine, task = std::move(task)] { task(*engine); });
    }
  }
};

constinit EngineOffloader engine_offloader;

}  // namespace

Offloader& Engine::offloader() {
  return engine_offloader;
}

Result<Engine*> Engine::get() {
  if (Engine* engine = running(); engine != nullptr && engine->has_rdma_) {
    return engine;
  }
  const Guard guard(start_mutex);
  // A device may appear later, but looking for one is too slow to do for every connection.
  if (last_failure != nullptr && Clock::now() < next_try) {
    return Failure(*last_failure);
  }
  auto engine = start_with_rdma();
  if (!engine && engine.error().code != EAGAIN) {
    delete std::exchange(last_failure, new Error(engine.error()));
    next_try = Clock::now() + std::chrono::seconds(10);
  }
  return engine;
}

Result<Engine*> Engine::get_even_without_rdma() {
  if (Engine* engine = running()) {
    return engine;
  }
  const Guard guard(start_mutex);
  return start();
}

Result<Engine*> Engine::start_with_rdma() {
  const NoCancellation no_cancellation;
  if (rules().offload_nothing()) {
    return make_error(ECANCELED, "");
  }
  if (retired || in_signal_handler()) {
    return make_error(EAGAIN, "rdma-core cannot be used now");
  }
  if (descriptors_are_scarce()) {
    return make_error(EMFILE, "the process has few descriptors left");
  }
  IBWSD_TRY(load_rdma());
  if (const Status loaded = load_shared_key(); !loaded) {
    log(Level::kError, Part::kSetup, loaded.error().message, "; nothing is offloaded");
    return Failure(loaded.error());
  }
  auto engine = start();
  if (engine && !(*engine)->has_rdma_) {
    if (const Status opened = (*engine)->channel_.open(); !opened) {
      return make_error(a_device_is_missing() ? EAGAIN : ENODEV, opened.error().message);
    }
    (*engine)->has_rdma_ = true;
  }
  return engine;
}

Result<Engine*> Engine::start() {
  if (Engine* engine = running()) {
    return engine;
  }
  if (retired) {
    return make_error(EPERM, "the library has left this process");
  }
  const NoCancellation no_cancellation;
  auto engine = std::make_unique<Engine>();
  IBWSD_TRY(engine->loop_.open());
  IBWSD_TRY(engine->services_.start());
  IBWSD_TRY(engine->loop_.start());
  running_ = engine.get();
  return engine.release();
}

bool Engine::describe(Connection& connection, ibwsd_info& info) {
  Engine* engine = running();
  if (engine == nullptr) {
    return connection.describe(info);
  }
  Services::take_turn();
  Progress::poll();
  const Guard guard(engine->loop_.control());
  const bool known = connection.describe(info);
  if (PathManager* manager = engine->context_.path_manager_of(connection)) {
    manager->describe(info);
  }
  return known;
}

void Engine::change_credentials(const std::function<void()>& change) {
  // libc repeats the change in every thread, and aborts if one gets another result. Capabilities
  // belong to a thread, so only a new one is sure to have the caller's.
  Lock lock(loop_.control());
  loop_.replace_thread({});
  lock.unlock();
  // Behind chroot the channel cannot be opened again, and afterwards its doors could not be shut.
  loop_.call([this] {
    if (has_rdma_ && !channel_.open()) {
      request_queue_.leave_listeners(true);
    }
  });
  lock.lock();
  change();
  // Each thread now has credentials of its own, and a software device takes sends only under the
  // very ones that opened it.
  loop_.replace_thread([this] { reopen_channel(); });
  lock.unlock();
  // The program's next step may be chroot.
  loop_.call([] {});
}

void Engine::reopen_channel() {
  if (const Status opened = has_rdma_ ? channel_.open() : Status(); !opened) {
    log(Level::kWarning, Part::kSetup, opened.error().message);
  }
}

void Engine::without_service_thread(const std::function<void()>& change) {
  const NoCancellation no_cancellation;
  loop_.stop();
  change();
  if (const Status started = loop_.restart([this] { reopen_channel(); }); !started) {
    log(Level::kError, Part::kSetup, started.error().message);
  }
  loop_.call([] {});
}

void Engine::retire() {
  const NoCancellation no_cancellation;
  Lock lock(start_mutex);
  retired = true;
  lock.unlock();
  if (Engine* engine = running()) {
    engine->loop_.call([engine] { engine->request_queue_.leave_listeners(true); });
    engine->loop_.stop();
    keep_reachable(running_.exchange(nullptr));
  }
}

// The wait is bounded: a signal handler's thread may hold a lock of libc's that rdma-core needs.
void Engine::leave_listeners() {
  if (!request_queue_.has_listeners()) {
    return;
  }
  const auto left = std::make_shared<std::promise<void>>();
  const std::future<void> done = left->get_future();
  loop_.post([this, left] {
    request_queue_.leave_listeners(false);
    left->set_value();
  });
  done.wait_for(std::chrono::milliseconds(100));
}

void Engine::open_devices() {
  loop_.call([this] { context_.adapters().prepare_all(); });
}

void Engine::before_fork() {
  start_mutex.lock();
  if (Engine* engine = running()) {
    engine->loop_.control().lock();
  }
}

void Engine::after_fork_in_parent() {
  if (Engine* engine = running()) {
    engine->loop_.control().unlock();
  }
  start_mutex.unlock();
}

void Engine::after_fork_in_child() {
  start_mutex.reset();
  retired = false;
  OwnerRecord::after_fork_in_child();
  keep_reachable(running_.exchange(nullptr));
  let_go_of_descriptors();
}

// Held open, they would keep doors, queue pairs and closed sockets alive.
void Engine::let_go_of_descriptors() {
  Progress::forget_after_fork();
  Services::forget_after_fork();
  Waiter::forget_after_fork();
  WakeSocket::forget_after_fork();
  PeerWaker::forget_after_fork();
  SpinLimiter::forget_after_fork();
  close_private_after_fork();
}

}  // namespace ibwsd
