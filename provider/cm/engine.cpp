#include "provider/cm/engine.hpp"

#include <unistd.h>

#include <future>

#include "provider/cm/listener.hpp"
#include "provider/cm/navigator.hpp"
#include "provider/cm/shared_key.hpp"
#include "provider/support/cpu_quota.hpp"
#include "provider/support/log.hpp"
#include "provider/support/rules.hpp"
#include "provider/support/threads.hpp"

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
    return engine ? Result<Services*>(&(*engine)->services()) : engine.error();
  }

  void connect(std::shared_ptr<Connection> connection) override {
    post([connection = std::move(connection)](Engine& engine) {
      engine.board().navigator_for(connection).offload();
    });
  }

  bool hold_door(Listener& listener) override { return listener.hold_door(); }

  void expect(const Ends& ends, std::weak_ptr<Connection> connection) override {
    Engine::running()->lobby().expect(ends, std::move(connection));
  }

  void claim(const Listener& listener, const Ends& ends) override {
    post([address = listener.address(), ends](Engine& engine) {
      engine.lobby().claim(address, ends);
    });
  }

  void forget(const Ends& ends, const Connection& connection) override {
    if (Engine* engine = Engine::running()) {
      engine->lobby().forget(ends, connection);
    }
  }

  void review(std::shared_ptr<Connection> connection) override {
    post([connection = std::move(connection)](Engine& engine) {
      if (Navigator* navigator = engine.board().navigator_of(*connection)) {
        navigator->review();
      }
    });
  }

  bool finds_listener(const Venue& venue) override { return noticeboard::has_listener(venue); }

  std::optional<Whereabouts> find_client(const Venue& venue) override {
    return noticeboard::find(venue);
  }

  void show(std::shared_ptr<Connection> connection, const Venue& venue) override {
    if (const Status shown = reception().show(venue, connection); !shown) {
      log(Level::kInfo, Part::kSetup, "no shared memory: ", shown.error().message);
    }
  }

  void call_on_client(std::shared_ptr<Connection> connection, const Venue& venue,
                      const Whereabouts& client) override {
    post([connection = std::move(connection), venue, client](Engine& engine) {
      engine.neighbourhood().call_on_client(connection, venue, client);
    });
  }

  void withdraw(const Venue& venue) override { reception().withdraw(venue); }

 private:
  static Reception& reception() { return Engine::running()->neighbourhood().reception(); }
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
    return *last_failure;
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
    return Error{ECANCELED, ""};
  }
  if (retired || in_signal_handler()) {
    return Error{EAGAIN, "rdma-core cannot be used now"};
  }
  if (descriptors_are_scarce()) {
    return Error{EMFILE, "the process has few descriptors left"};
  }
  if (const Status loaded = load_rdma(); !loaded) {
    return loaded.error();
  }
  if (const Status loaded = load_shared_key(); !loaded) {
    log(Level::kError, Part::kSetup, loaded.error().message, "; nothing is offloaded");
    return loaded.error();
  }
  auto engine = start();
  if (engine && !(*engine)->has_rdma_) {
    if (const Status opened = (*engine)->channel_.open(); !opened) {
      return Error{a_device_is_missing() ? EAGAIN : ENODEV, opened.error().message};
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
    return Error{EPERM, "the library has left this process"};
  }
  const NoCancellation no_cancellation;
  auto engine = std::make_unique<Engine>();
  if (const Status opened = engine->loop_.open(); !opened) {
    return opened.error();
  }
  if (const Status started = engine->services_.start(); !started) {
    return started.error();
  }
  if (const Status started = engine->loop_.start(); !started) {
    return started.error();
  }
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
  if (Navigator* navigator = engine->board_.navigator_of(connection)) {
    navigator->describe(info);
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
      lobby_.leave_doors(true);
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
  if (const Status opened = has_rdma_ ? channel_.open() : kOk; !opened) {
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
    engine->loop_.call([engine] { engine->lobby_.leave_doors(true); });
    engine->loop_.stop();
    keep_reachable(running_.exchange(nullptr));
  }
}

// The wait is bounded: a signal handler's thread may hold a lock of libc's that rdma-core needs.
void Engine::leave_doors() {
  if (!lobby_.has_doors()) {
    return;
  }
  const auto left = std::make_shared<std::promise<void>>();
  const std::future<void> done = left->get_future();
  loop_.post([this, left] {
    lobby_.leave_doors(false);
    left->set_value();
  });
  done.wait_for(std::chrono::milliseconds(100));
}

void Engine::open_devices() {
  loop_.call([this] { board_.adapters().prepare_all(); });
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
  Share::after_fork_in_child();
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
