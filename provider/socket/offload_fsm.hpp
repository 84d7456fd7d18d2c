#pragma once

#include <optional>
#include <string>
#include <utility>

#include "provider/socket/discovery_backoff.hpp"
#include "provider/socket/fallback_policy.hpp"
#include "provider/socket/link_backoff.hpp"
#include "provider/support/result.hpp"
#include "provider/transport/transport.hpp"

namespace ibwsd {

// Decides each step of a socket's way to a link, or back to the kernel.
//
// It does no I/O, reads no clock and takes no lock. Its owner gives it an event, and then carries
// out take_actions(). The socket's lock is dropped for some actions, so any event may come in any
// state.
class OffloadFsm {
 public:
  enum class State : uint8_t {
    kIdle,             // The socket is not connected.
    kDeferred,         // Set-up waits for the first use of the socket after a certain time.
    kDiscovering,      // The socket looks for its peer on this host, and for no RDMA link.
    kAwaitingRequest,  // A server is ready for its client's RDMA request.
    kConnecting,       // A client has asked for an RDMA link.
    kActive,           // The stream has a link.
    kFallingBack,      // The link is gone, and the stream is on its way back to the anchor.
    kKernel,           // No link will come.
  };
  static const char* name_of(State state);
  static bool allows(State from, State to);
  // Why a connection is on the kernel before its set-up begins.
  static ibwsd_reason reason_at_first(Role role) {
    return role == Role::kClient ? IBWSD_REASON_TOO_YOUNG : IBWSD_REASON_NO_REQUEST;
  }
  // How long a server lets a connection earn its link. The client may know better.
  static constexpr Duration kLongestHoldBack = std::chrono::seconds(1);

  // What the socket's other parts know at the moment of an event.
  struct Conditions {
    enum class Stream : uint8_t { kNone, kHadNoLink, kHadLink };
    Deadline now;
    Stream stream = Stream::kNone;
    bool awaits_sign = false;      // The last link's peer may yet write to the anchor for it.
    bool shut = false;             // A shutdown has ruled another link out.
    bool sends_finished = false;   // The program has shut down its sending.
    bool peer_needs_link = false;  // It is strict, and may have more to send.
    bool peer_is_shared = false;
    bool peers_owner_lives = false;  // It has outlived the last link.
    bool peer_was_taken_over = false;
    bool passthrough = false;
    bool closed = false;
    bool shared = false;        // Another process may hold the socket.
    bool foreign = false;       // Another process owns it.
    bool leaves_owner = false;  // That, or this one is exiting.
    bool others_wait = false;   // Another process waits on the kernel's socket.
    ibwsd_reason shared_bar = IBWSD_REASON_NONE;
    bool ends_known = false;  // The kernel has finished connecting.
    bool ends_local = false;
    bool ring_is_polled = false;  // A new io_uring could use the socket unseen.
    bool in_signal_handler = false;
    int64_t worth = 0;  // Of the traffic on the kernel; see worth_of().
  };

  // They are carried out in this order. The event that answers one follows the colon.
  enum Action : uint32_t {
    kStopServingPeer = 1U << 0,  // See Stream.
    kCancelShm = 1U << 1,
    kCancelRdma = 1U << 2,
    kLogFallback = 1U << 3,
    kFailConnection = 1U << 4,  // With error().
    kLeaveLink = 1U << 5,
    kDropStream = 1U << 6,
    kPassThrough = 1U << 7,
    kHoldSends = 1U << 8,        // Start a stream: on_sends_held.
    kSetRequestTimer = 1U << 9,  // : on_request_timeout
    kSetUpTimer = 1U << 10,      // For set_up_due(): on_set_up_due
    kOpenRdma = 1U << 11,        // : on_rdma_opened
    kRequestRdma = 1U << 12,
    kRequestRedirect = 1U << 13,
    kLookForPeer = 1U << 14,  // : on_peer_sought
    kOpenShm = 1U << 15,      // : on_shm_opened
    kRequestShm = 1U << 16,
    kSetLookTimer = 1U << 17,  // For next_look(): on_look_due
    kWakeConnect = 1U << 18,
    kAnnounceOff = 1U << 19,
  };
  struct Actions {
    uint32_t bits = 0;
    std::string detail;  // For the log.
  };

  explicit OffloadFsm(const FallbackPolicy& policy) : policy_(policy) {}
  Actions take_actions() { return std::exchange(actions_, {}); }

  // ---- The program's events.
  struct Start {
    Role role;
    bool excluded = false;  // By the rules.
    bool rules_allow_shm = true;
    int64_t threshold = 0;  // ShortFlowFilter's.
    Duration age{};
    bool peer_is_known = false;
  };
  void on_connected(const Conditions& is, const Start& start);
  // The connection has come from another program.
  void on_adopted(const Conditions& is, const Start& start);
  // Set-up is to begin without waiting for a use.
  void on_set_up_now(const Conditions& is);
  void on_use(const Conditions& is);
  // No link is to be set up from now on.
  void on_barred(const Conditions& is, ibwsd_reason reason);
  // The same, and the stream must go too: the socket is about to be used past the hooks.
  void on_unseen_use(const Conditions& is);
  // The kernel, or a relay, has the socket for good, and there is no stream.
  void on_handed_over(const Conditions& is, ibwsd_reason reason);
  // The stream has been reset by other means.
  void on_aborted(const Conditions& is);
  // The second of these follows on_aborted(), once the stream is gone.
  void on_connect_failed(const Conditions& is);
  void on_disconnected(const Conditions& is);
  void on_closed(const Conditions& is);

  // ---- The operator's. They do nothing if the kernel is not allowed.
  void on_turned_off(const Conditions& is);
  void on_turned_on(const Conditions& is);

  // ---- The answers to actions.
  void on_sends_held(const Conditions& is, bool held);
  void on_request_timeout(const Conditions& is, uint32_t links_when_set);
  // This one may come on the service thread, which must not be the one to look for a device.
  void on_set_up_due(const Conditions& is, bool rdma_is_open, bool receives_requests);
  void on_rdma_opened(const Conditions& is, const Status& opened, bool receives_requests);
  void on_look_due(const Conditions& is);
  // It comes before on_peer_sought(), if seeks_refusal().
  void on_refusal_sought(const Conditions& is, ibwsd_reason peer_reason);
  void on_peer_sought(const Conditions& is, bool found);
  void on_shm_opened(const Conditions& is, bool opened);

  // ---- The transports' events, and the stream's.
  void on_path_found(const Conditions& is);
  void on_setup_failed(const Conditions& is, const SetupFailed& failure, bool peer_is_local);
  void on_setup_resumes(const Conditions& is);
  // A link could not be attached now, for this reason if there is one.
  void on_obstacle(const Conditions& is, ibwsd_reason obstacle);
  void on_link_up(const Conditions& is);
  // It counts as a fault only if the connection had come to rely on the link.
  // `carrier` is the link's kind if the stream had come onto it, and otherwise the kernel.
  void on_link_closed(const Conditions& is, const LinkClosed& closed, ibwsd_link carrier);
  // The stream is on the anchor, and is needed no more unless it awaits a sign.
  void on_stream_back(const Conditions& is);

  // ---- Other processes. With `has_stream`, the last owner has left a stream to go on from.
  void on_acquired(const Conditions& is, bool has_stream);
  // That stream is here now.
  void on_stream_resumed(const Conditions& is);
  void on_yielded(const Conditions& is);
  // It gives no actions. With `unreachable`, the stream is the parent's and cannot be taken over.
  void on_fork_in_child(bool unreachable);

  State state() const { return state_; }
  Role role() const { return role_; }
  ibwsd_reason reason() const;
  // The peer's own reason, if it is known and is what keeps the connection on the kernel.
  ibwsd_reason peer_reason() const;
  bool is_off() const { return off_; }
  // Whether a look with this result is to be followed by one for the peer's reason.
  bool seeks_refusal(bool found, bool ends_local) const;
  int error() const { return FallbackPolicy::error_for(reason_); }
  uint32_t links() const { return links_; }
  const FallbackPolicy& policy() const { return policy_; }
  bool may_use_kernel() const { return policy_.allows_kernel(); }
  bool barred(ibwsd_reason shared_bar) const { return bar_or(shared_bar) != IBWSD_REASON_NONE; }
  // The kernel has had the socket since before its connect, and is not allowed to carry it.
  bool forbids_connect() const {
    return state_ == State::kKernel && bar_ == IBWSD_REASON_UNSEEN_IO && !may_use_kernel();
  }
  bool has_asked() const { return is_setting_up() || links_ > 0; }
  bool is_discovering() const;
  // A client that has stopped looking for a local peer may have asked for an RDMA link.
  bool takes_link(ibwsd_link kind) const { return kind != IBWSD_LINK_SHM || is_discovering(); }
  bool may_discover() const { return discovery_.is_open(); }
  // The connection has to show by its traffic that it is worth a link.
  bool is_earning() const { return threshold_ > 0; }
  bool starts_at_once() const { return policy_.first_delay() == Duration{}; }
  // connect() has not finished until this is false.
  bool awaits_path() const { return awaits_path_; }
  // The next link would likely end as the last did, even if an end cannot do without it.
  bool needs_pause() const;
  // See LinkRequest.
  bool peer_has_new_owner() const { return peer_has_new_owner_; }
  // Whether a link is put off for a process that would not see its bytes.
  bool defers_to(bool others_wait) const { return others_wait && policy_.allows_kernel(); }

  // Cheap tests that spare most calls an event: whether on_use() or on_look_due() could ever act,
  // whether they could for all their clock might say, and whether each does.
  bool follows_use() const { return state_ == State::kDeferred || is_discovering(); }
  bool is_dormant(int64_t worth) const { return due_ == kNever && !has_earned(worth); }
  bool use_is_due(Deadline now, int64_t worth) const {
    // A server that is turned off still sees to it that a request gets its answer.
    return (has_earned(worth) || (state_ == State::kDeferred && now >= due_)) &&
           !(off_ && is_client());
  }
  bool look_is_due(Deadline now, int64_t worth) const;
  Deadline set_up_due() const { return due_; }
  Deadline next_look() const { return discovery_.due(); }
  // When a thread that blocks in a call should wake to take the next step.
  Deadline next_step() const;

 private:
  struct RdmaRefusal {
    ibwsd_reason reason;
    std::string detail;
  };

  void transition(State to);
  void emit(uint32_t actions) { actions_.bits |= actions; }
  bool is_client() const { return role_ == Role::kClient; }
  bool is_setting_up() const { return state_ >= State::kConnecting && state_ != State::kKernel; }
  bool has_earned(int64_t worth) const { return is_earning() && worth >= threshold_; }
  ibwsd_reason bar_or(ibwsd_reason other) const { return bar_ != IBWSD_REASON_NONE ? bar_ : other; }
  bool must_wait(const Conditions& is) const;
  // True if a stream has to be started first. `again` then repeats the action that led here.
  bool holds_sends_first(const Conditions& is, Action again);
  bool needs_link(const Conditions& is) const {
    return !policy_.allows_kernel() || is.peer_needs_link;
  }
  void stop_serving_peer(const Conditions& is) { emit(is.peer_needs_link ? kStopServingPeer : 0U); }
  bool is_eager(const Conditions& is) const;
  void hurry();
  void on_link_earned();
  Duration pause_after_link(const Conditions& is) const;
  void show_setting_up();
  void await_turned_off_peer(const Conditions& is);
  void connect_rdma();
  void rule_out_rdma(const Conditions& is, RdmaRefusal refusal);
  void open_discovery(Deadline first_look);
  void end_discovery(const Conditions& is, ibwsd_reason reason);
  void withdraw_advertisement();
  void give_up(const Conditions& is, ibwsd_reason reason, const std::string& detail = "");
  void pass_through(ibwsd_reason reason);

  State state_ = State::kIdle;
  Role role_ = Role::kClient;
  bool awaits_path_ = false;
  bool asked_rdma_ = false;  // The transport keeps what it has learnt until it is told to cancel.
  bool advertised_ = false;  // This host's servers can find the client.
  bool peer_found_ = false;  // By the last look.
  bool was_local_ = false;   // The last link was shared memory.
  bool rules_allow_shm_ = true;
  bool faulted_ = false;  // The last link here ended with a fault.
  bool peer_has_new_owner_ = false;
  bool off_ = false;
  int refusals_ = 0;   // By a peer that is turned off, since the last link.
  int redirects_ = 0;  // Asked for since the last link or change of owner.
  LinkBackoff link_backoff_;
  uint32_t links_ = 0;
  ibwsd_reason reason_ = IBWSD_REASON_TOO_YOUNG;
  ibwsd_reason peer_reason_ = IBWSD_REASON_NONE;
  ibwsd_reason bar_ = IBWSD_REASON_NONE;
  int64_t threshold_ = 0;
  Deadline connected_at_;
  Deadline due_;  // The end of kDeferred.
  DiscoveryBackoff discovery_;
  FallbackPolicy policy_;
  Actions actions_;
  std::optional<RdmaRefusal> no_rdma_;  // Why only shared memory is left.
};

}  // namespace ibwsd
