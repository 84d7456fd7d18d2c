#pragma once

#include <array>
#include <atomic>

#include "provider/socket/kernel_traffic.hpp"
#include "provider/socket/offload_fsm.hpp"
#include "provider/socket/provenance.hpp"
#include "provider/socket/socket_host.hpp"
#include "provider/socket/socket_lock.hpp"
#include "provider/stats/entry.hpp"

namespace ibwsd {

// Carries out the decisions of a socket's OffloadFsm.
class OffloadDriver {
 public:
  OffloadDriver(Socket& socket, SocketHost& host)
      : socket_(socket), fsm_(FallbackPolicy::from(settings())), host_(host) {}

  // ---- For the hooks.
  // Call when the kernel's connect has succeeded or begun. Returns 0 or the errno for the program.
  int on_connect(const Endpoint& peer, bool in_progress, const SynMark& syn = {});
  // Whether connect would send a SYN for a connection that may be offloaded.
  bool is_unconnected();
  void on_listen();
  void on_accept(const Endpoint& peer, const std::shared_ptr<RequestSource>& listener);
  // For a connection that has come from another program. A client has no `listener`.
  void on_adopted(const std::shared_ptr<RequestSource>& listener);
  // For a connection that has had a ProvisionalSocket. The first takes no lock but the socket's.
  struct Promotion {
    KernelTraffic traffic;
    int64_t threshold;
    Deadline connected_at;
    std::shared_ptr<RequestSource> listener;  // Null for a client.
    stats::Entry& row;
  };
  void on_promoted(const Promotion& from);
  void after_promotion();
  // OffloadFsm::is_earning(), without the lock.
  bool is_earning() const { return earning_.load(std::memory_order_relaxed); }

  // ---- For the socket's other parts.
  const OffloadFsm& fsm() const SOCKET_LOCKED { return fsm_; }
  // Empty unless the socket is connected, and another program could offload it.
  std::optional<Provenance> provenance() const SOCKET_LOCKED;
  // Gives the machine an event and acts on it, which may drop the lock for a while.
  template <typename Event, typename... Arguments>
  void dispatch(Event event, const Arguments&... arguments) SOCKET_LOCKED {
    const OffloadFsm::State before = fsm_.state();
    (fsm_.*event)(conditions(), arguments...);
    act(before);
  }
  // These take whatever step of set-up is due.
  void on_use() SOCKET_LOCKED;
  void on_anchor_ready() SOCKET_LOCKED;
  // For a new owner, whose program may make no further call until the connection has a link.
  // The second is for the service thread.
  void set_up_without_use() SOCKET_LOCKED;
  void set_up_if_due() SOCKET_LOCKED;
  // Tells the machine of `ibwsd off` or `ibwsd on`, if it has yet to hear of it.
  void follow_switch() SOCKET_LOCKED;
  ibwsd_reason reason_to_stay_off() const SOCKET_LOCKED;
  // Offload is off for the socket for as long as that is KernelTrials::current().
  void join_trial(uint32_t number) SOCKET_LOCKED;
  // For any thread: the process no longer announces that offload is off.
  static void on_off_withdrawn() { ++withdrawals_; }
  // The state machine and the peer know only that offload is off, and not why.
  ibwsd_reason as_shown(ibwsd_reason reason) const SOCKET_LOCKED;
  void on_setup_failed(const SetupFailed& failure) SOCKET_LOCKED;
  void on_stream_arrived(ibwsd_link kind) SOCKET_LOCKED;
  void on_keepalive_changed(ibwsd_link kind) SOCKET_LOCKED;
  void on_close() SOCKET_LOCKED;
  // For a socket whose stream is gone, and which may be connected anew.
  void on_disconnected() SOCKET_LOCKED;
  void after_fork_in_child(bool unreachable) SOCKET_LOCKED;
  // Drops the lock. False if the service thread cannot be started.
  bool start_services() SOCKET_LOCKED;

 private:
  struct RdmaTry {
    Status opened;
    bool receives_requests;
  };

  OffloadFsm::Conditions conditions() const SOCKET_LOCKED;
  void act(OffloadFsm::State before) SOCKET_LOCKED;
  void carry_out(OffloadFsm::Action action, const OffloadFsm::Actions& all) SOCKET_LOCKED;
  void start(Role role, const Endpoint& peer, uint16_t listening_port) SOCKET_LOCKED;
  void note_accepted(const Endpoint& peer,
                     const std::shared_ptr<RequestSource>& listener) SOCKET_LOCKED;
  int await_path() SOCKET_LOCKED;
  void look_if_due(Deadline now) SOCKET_LOCKED;
  void look_for_peer() SOCKET_LOCKED;
  void announce(ibwsd_reason reason, std::optional<ListenAddress> listener = {}) SOCKET_LOCKED;
  void announce_passthrough() SOCKET_LOCKED;
  std::string explanation(const std::string& detail) const SOCKET_LOCKED;
  void learn_syn() SOCKET_LOCKED;
  void set_look_timer() SOCKET_LOCKED;
  Status open(ibwsd_link kind) SOCKET_LOCKED;
  void drop_stream() SOCKET_LOCKED;
  void hold_sends() SOCKET_LOCKED;
  RdmaTry try_rdma() SOCKET_LOCKED;
  void open_rdma() SOCKET_LOCKED;
  void fail_connection(const std::string& detail) SOCKET_LOCKED;
  void log_fallback(const std::string& detail) SOCKET_LOCKED;
  void cancel(ibwsd_link kind) SOCKET_LOCKED;
  void forget() SOCKET_LOCKED;
  Flow flow() const SOCKET_LOCKED;
  LinkRequest request(const std::optional<ListenAddress>& redirect_from = {}) const SOCKET_LOCKED;

  Socket& socket_;
  std::atomic<bool> earning_ = false;
  OffloadFsm fsm_ SOCKET_GUARDED;
  SocketHost& host_;
  // By kind. Each is null until this socket has opened it.
  std::array<Transport*, 1 + stats::kLinkKinds> transports_ SOCKET_GUARDED{};
  std::shared_ptr<RequestSource> listener_ SOCKET_GUARDED;
  uint64_t network_ SOCKET_GUARDED = 0;  // As of the last look for the peer.
  static inline constinit std::atomic<uint32_t> withdrawals_ = 0;
  uint32_t withdrawals_seen_ SOCKET_GUARDED = 0;
  uint32_t trial_ SOCKET_GUARDED = 0;
  ibwsd_reason off_reason_ SOCKET_GUARDED = IBWSD_REASON_TURNED_OFF;
  bool has_tried_rdma_ SOCKET_GUARDED = false;     // In this process.
  bool withdraws_refusal_ SOCKET_GUARDED = false;  // At the close.
};

}  // namespace ibwsd
