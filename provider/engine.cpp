#include "provider/engine.hpp"

#include <unistd.h>

#include "provider/socket/offload_driver.hpp"
#include "provider/socket/socket.hpp"
#include "provider/stats/table.hpp"
#include "provider/support/cancellation.hpp"
#include "provider/support/futex.hpp"
#include "provider/support/log.hpp"
#include "provider/support/rules.hpp"
#include "provider/support/threads.hpp"
#include "provider/transport/rdma/cm/shared_key.hpp"
#include "provider/transport/shm/shm_refusals.hpp"

namespace ibwsd {
namespace {

constexpr std::chrono::milliseconds kBriefWait{100};

constinit Mutex start_mutex{LockRank::kEngineStart};
constinit Error* last_failure GUARDED_BY(start_mutex) = nullptr;
constinit std::atomic<Deadline> next_try{};
constinit bool retired GUARDED_BY(start_mutex) = false;
// Parents' engines and retired ones, kept reachable for leak checkers.
constinit std::vector<Engine*>* inherited = nullptr;

void keep_reachable(Engine* engine) {
  if (engine != nullptr) {
    inherited = inherited != nullptr ? inherited : new std::vector<Engine*>;
    inherited->push_back(engine);
  }
}

// Starts the engine for a socket that needs it.
class EngineHost final : public SocketHost {
 public:
  Result<Services*> start_services() override {
    return &IBWSD_TRY(Engine::get_even_without_rdma())->services();
  }
  Result<Transport*> open(ibwsd_link kind) override {
    if (kind == IBWSD_LINK_RDMA) {
      return &IBWSD_TRY(Engine::get())->rdma_transport();
    }
    return &IBWSD_TRY(Engine::get_even_without_rdma())->shm_transport();
  }
  bool finds_local_peer(const Flow& flow) override {
    // A process without a service thread learns only here that it has been turned on.
    if (!stats::is_turned_off() && KernelTrials::current() == 0) {
      shm_refusals::withdraw_turned_off();
      OffloadDriver::on_off_withdrawn();
    }
    return ShmTransport::finds_peer(flow);
  }
  void announce(const Refusal& refusal) override {
    if (settings().shm) {
      shm_refusals::announce(refusal.flow, refusal.reason);
    }
    if (Engine* engine = Engine::running(); engine != nullptr && refusal.listener) {
      engine->rdma_transport().announce(refusal);
    } else if (refusal.listener && refusal.goes_to_program) {
      // The child of fork has no engine, and is about to be replaced.
      CmListener::tell_holder(
          *refusal.listener,
          {.ends = refusal.flow.ends, .refusal = static_cast<uint16_t>(refusal.reason)});
    }
  }
  void withdraw_refusal(const Flow& flow) override { shm_refusals::withdraw(flow); }
  ibwsd_reason find_local_refusal(const Flow& flow) override { return shm_refusals::find(flow); }
};

constinit EngineHost engine_host;

}  // namespace

SocketHost& Engine::socket_host() {
  return engine_host;
}

bool Engine::lacks_rdma() {
  const Deadline until = next_try;
  return until != Deadline{} && Clock::now() < until;
}

Result<Engine*> Engine::get() {
  if (Engine* engine = running(); engine != nullptr && engine->has_rdma_) {
    return engine;
  }
  const Guard guard(start_mutex);
  // A device may appear later, but looking for one is too slow to do for every connection.
  if (lacks_rdma()) {
    return Failure(*last_failure);
  }
  auto engine = start_with_rdma();
  if (!engine && engine.error().code != EAGAIN) {
    delete std::exchange(last_failure, new Error(engine.error()));
    next_try = Clock::now() + std::chrono::seconds(10);
  } else {
    next_try = Deadline{};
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

Result<Engine*> Engine::start_with_rdma() REQUIRES(start_mutex) {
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
    if (const Status opened = (*engine)->rdma_.channel().open(); !opened) {
      return make_error(a_device_is_missing() ? EAGAIN : ENODEV, opened.error().message);
    }
    (*engine)->has_rdma_ = true;
  }
  return engine;
}

Result<Engine*> Engine::start() REQUIRES(start_mutex) {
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

bool Engine::describe(Socket& socket, ibwsd_info& info) {
  Engine* engine = running();
  if (engine == nullptr) {
    return socket.stats.describe(info);
  }
  Services::take_turn();
  Progress::poll();
  const Guard guard(engine->loop_.control());
  const bool known = socket.stats.describe(info);
  engine->rdma_.describe(socket.link, info);
  return known;
}

void Engine::change_credentials(const std::function<void()>& change) {
  // libc repeats the change in every thread, and aborts if one gets another result. Capabilities
  // belong to a thread, so only a new one is sure to have the caller's.
  Lock lock(loop_.control());
  loop_.replace_thread({});
  lock.unlock();
  // Behind chroot the channel cannot be opened again, and afterwards its CM listeners could not be
  // shut.
  loop_.call([this] {
    if (has_rdma_ && !rdma_.channel().open()) {
      rdma_.request_queue().leave_listeners(true);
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
  if (const Status opened = has_rdma_ ? rdma_.channel().open() : Status(); !opened) {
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
    engine->loop_.call([engine] { engine->rdma_.request_queue().leave_listeners(true); });
    engine->loop_.stop();
    keep_reachable(running_.exchange(nullptr));
  }
}

// The wait is bounded: a signal handler's thread may hold a lock of libc's that rdma-core needs.
void Engine::call_within(Duration patience, std::function<void()> task) {
  const NoCancellation no_cancellation;
  const auto ended = std::make_shared<std::atomic<uint32_t>>(0);
  loop_.post([task = std::move(task), ended] {
    task();
    *ended = 1;
    futex_wake_all(ended.get(), FutexScope::kPrivate);
  });
  const Deadline deadline = Clock::now() + patience;
  for (Deadline now = Clock::now(); *ended == 0 && now < deadline; now = Clock::now()) {
    futex_wait(*ended, 0, deadline - now, FutexScope::kPrivate);
  }
}

void Engine::leave_listeners() {
  if (rdma_.request_queue().has_listeners()) {
    call_within(kBriefWait, [this] { rdma_.request_queue().leave_listeners(false); });
  }
}

// The new program could hang if this were left undone, so a busy host must not cut it short.
void Engine::before_exec() {
  const std::chrono::seconds patience(in_signal_handler() ? 1 : 30);
  call_within(patience, [this] { shm_.peers().before_exec(); });
}

void Engine::after_failed_exec() {
  call_within(kBriefWait, [this] { shm_.peers().after_failed_exec(); });
}

void Engine::open_devices() {
  loop_.call([this] { rdma_.context().adapters().prepare_all(); });
}

void Engine::before_fork() NO_THREAD_SAFETY_ANALYSIS {
  start_mutex.lock();
  if (Engine* engine = running()) {
    engine->loop_.control().lock();
  }
}

void Engine::after_fork(bool in_child) NO_THREAD_SAFETY_ANALYSIS {
  if (Engine* engine = running()) {
    in_child ? engine->loop_.control().reset() : engine->loop_.control().unlock();
  }
  if (in_child) {
    retired = false;
    keep_reachable(running_.exchange(nullptr));
  }
  in_child ? start_mutex.reset() : start_mutex.unlock();
}

}  // namespace ibwsd
