#include "provider/socket/offload_fsm.hpp"

#include <array>

#include "provider/socket/short_flow_filter.hpp"

namespace ibwsd {
namespace {

using enum OffloadFsm::State;
using StreamIs = OffloadFsm::Conditions::Stream;

constexpr Duration kShortWait = std::chrono::milliseconds(10);

ibwsd_reason reason_for(const Error& failure_to_open) {
  switch (failure_to_open.code) {
    case ECANCELED:
      return IBWSD_REASON_RULES;
    case ENOKEY:
      return IBWSD_REASON_WRONG_KEY;
    case ENODEV:
      return IBWSD_REASON_NO_DEVICE;
    default:
      return IBWSD_REASON_NO_RESOURCES;
  }
}

}  // namespace

const char* OffloadFsm::name_of(State state) {
  constexpr std::array kNames{"Idle",       "Deferred", "Discovering", "AwaitingRequest",
                              "Connecting", "Active",   "FallingBack", "Kernel"};
  return kNames[static_cast<size_t>(state)];
}

bool OffloadFsm::allows(State from, State to) {
  switch (to) {
    case kIdle:
      return from == kKernel;
    case kDeferred:
      return from != kKernel;
    case kDiscovering:
      return from == kDeferred || from == kConnecting || from == kFallingBack;
    case kAwaitingRequest:
      return from == kDeferred;
    case kConnecting:
      return from == kDeferred || from == kDiscovering || from == kFallingBack;
    case kActive:
      return from >= kDeferred && from <= kConnecting;
    case kFallingBack:
      return from == kActive;
    case kKernel:
      return true;
  }
  return false;
}

void OffloadFsm::transition(State to) {
  IBWSD_ASSERT(allows(state_, to));
  state_ = to;
  // Only a client in kDiscovering is advertised.
  withdraw_advertisement();
}

ibwsd_reason OffloadFsm::reason() const {
  return off_ && state_ != kKernel && bar_ == IBWSD_REASON_NONE ? IBWSD_REASON_TURNED_OFF : reason_;
}

ibwsd_reason OffloadFsm::peer_reason() const {
  const ibwsd_reason own = reason();
  const bool is_peers_doing = own == IBWSD_REASON_PEER_REFUSED || own == IBWSD_REASON_PEER_LEFT ||
                              own == IBWSD_REASON_NO_REQUEST;
  return is_peers_doing ? peer_reason_ : IBWSD_REASON_NONE;
}

// A server looks for a local client all the while that it also waits for an RDMA request.
bool OffloadFsm::is_discovering() const {
  return discovery_.is_open() && (state_ == kDiscovering || state_ == kAwaitingRequest ||
                                  (state_ == kDeferred && !is_client()));
}

bool OffloadFsm::look_is_due(Deadline now, int64_t worth) const {
  return is_discovering() && !off_ &&
         (now >= discovery_.due() || (!is_client() && discovery_.has_outgrown(worth)));
}

// The thread does not wake for ever for a peer that may never come.
Deadline OffloadFsm::next_step() const {
  if (off_) {
    return kNever;
  }
  return std::min(state_ == kDeferred && redirects_ < 2 && refusals_ == 0 ? due_ : kNever,
                  is_discovering() && discovery_.has_looks_left() ? discovery_.due() : kNever);
}

bool OffloadFsm::must_wait(const Conditions& is) const {
  return !is.ends_known || is.stream == StreamIs::kHadLink || defers_to(is.others_wait) ||
         is.ring_is_polled;
}

void OffloadFsm::on_connected(const Conditions& is, const Start& start) {
  if (state_ != kIdle) {
    return;
  }
  transition(kDeferred);
  role_ = start.role;
  reason_ = is_client() ? reason_ : reason_at_first(role_);
  if (start.excluded) {
    return on_barred(is, IBWSD_REASON_RULES);
  }
  rules_allow_shm_ = start.rules_allow_shm;
  threshold_ = policy_.filters_short_flows() && is.stream == StreamIs::kNone ? start.threshold : 0;
  awaits_path_ = is_client() && !policy_.allows_kernel();
  connected_at_ = is.now - start.age;
  due_ = connected_at_ + policy_.first_delay();
  if (is_earning()) {
    // A client may make only one connection, and learn nothing from it. Its server can.
    due_ = is_client() ? kNever : due_ + kLongestHoldBack;
  }
  open_discovery(due_);
  if (start.peer_is_known && !is_earning() && policy_.hurries_known_peers()) {
    hurry();
  }
}

// Set-up begins with the first call. A server looks for its client once that has made one too.
void OffloadFsm::hurry() {
  due_ = connected_at_;
  is_client() ? open_discovery(due_) : discovery_.expect_peer();
}

void OffloadFsm::on_adopted(const Conditions& is, const Start& start) {
  on_connected(is, start);
  awaits_path_ = false;
  reason_ = IBWSD_REASON_SHARED;
}

// The service thread sees a connect end, and it must not be the one to look for a device.
void OffloadFsm::on_set_up_now(const Conditions& is) {
  if (state_ == kDeferred && (!awaits_path_ || !no_rdma_)) {
    emit(kOpenRdma);
  } else if (state_ == kDeferred && is.ends_known) {
    rule_out_rdma(is, *no_rdma_);
  }
}

void OffloadFsm::on_use(const Conditions& is) {
  if (has_earned(is.worth)) {
    on_link_earned();
  }
  emit(use_is_due(is.now, is.worth) ? kOpenRdma : 0U);
}

void OffloadFsm::on_link_earned() {
  threshold_ = 0;
  if (is_client() ? state_ == kDeferred : discovery_.looks() == 0 && redirects_ == 0) {
    due_ = connected_at_ + policy_.offload_after;
    if (is_client() || discovery_.is_open()) {
      open_discovery(due_);
    }
  }
}

// If another holder has taken the socket, set-up waits for its next use here.
bool OffloadFsm::holds_sends_first(const Conditions& is, Action again) {
  const bool first = !policy_.allows_kernel() && is.stream == StreamIs::kNone;
  emit(first && !is.foreign ? kHoldSends | again : 0);
  return first;
}

void OffloadFsm::on_sends_held(const Conditions& is, bool held) {
  if (!held) {
    give_up(is, IBWSD_REASON_NO_RESOURCES, "no descriptor is left");
  } else if (policy_.allows_kernel() ? is.peer_needs_link : !is_client()) {
    emit(kSetRequestTimer);
  }
}

void OffloadFsm::on_request_timeout(const Conditions& is, uint32_t links_when_set) {
  if (links_ == links_when_set && state_ != kKernel && is.stream != StreamIs::kNone && !is.closed) {
    policy_.allows_kernel()
        ? stop_serving_peer(is)
        : give_up(is, faulted_ ? IBWSD_REASON_LINK_FAILED : IBWSD_REASON_NO_REQUEST);
  }
}

void OffloadFsm::on_set_up_due(const Conditions& is, bool rdma_is_open, bool receives_requests) {
  if (state_ != kDeferred || is.now < due_ || is.stream != StreamIs::kHadNoLink || is.closed ||
      is.leaves_owner || !is.ends_known || !needs_link(is)) {
    return;
  }
  if (rdma_is_open) {
    return on_rdma_opened(is, Status(), receives_requests);
  }
  rule_out_rdma(is, no_rdma_.value_or(RdmaRefusal{IBWSD_REASON_NO_DEVICE}));
}

void OffloadFsm::on_rdma_opened(const Conditions& is, const Status& opened,
                                bool receives_requests) {
  // The outcome of the kernel's connect comes before that of set-up.
  const bool still_connects = !policy_.allows_kernel() && !is.ends_known;
  if (awaits_path_) {
    no_rdma_ = opened
                   ? std::nullopt
                   : std::optional(RdmaRefusal{reason_for(opened.error()), opened.error().message});
  }
  // The socket may have been connected anew while its lock was dropped.
  if (state_ != kDeferred || due_ == kNever || is.closed || (off_ && is_client()) ||
      ((opened || still_connects) && holds_sends_first(is, kOpenRdma))) {
    return;
  }
  if (!opened && opened.error().code == EAGAIN && policy_.allows_kernel()) {
    reason_ = IBWSD_REASON_NO_DEVICE;
    due_ = is.now + policy_.hold_down;
  } else if (!opened && !still_connects) {
    rule_out_rdma(is, {reason_for(opened.error()), opened.error().message});
  } else if (must_wait(is)) {
    due_ = is.now + kShortWait;
  } else if (!is_client() && receives_requests) {
    transition(kAwaitingRequest);
    emit(kRequestRdma);
  } else if (!is_client()) {
    // A redirect lasts for two request time-outs, and the request may come at any time.
    // One that has been followed ends soon, and a client that needs its link asks only once more.
    const int most_doublings = needs_link(is) ? 1 : 4;
    emit(kRequestRedirect | (needs_link(is) ? kSetUpTimer : 0U));
    due_ = is.now + kFirstRedirectPeriod * (1 << redirects_);
    redirects_ = std::min(redirects_ + 1, most_doublings);
  } else if (discovery_.is_open() && is.ends_local) {
    transition(kDiscovering);
  } else {
    connect_rdma();
  }
}

// A connection that has fallen back or been declined may have to wait, and its reason stands until
// then.
void OffloadFsm::show_setting_up() {
  if (links_ == 0 && peer_reason_ == IBWSD_REASON_NONE) {
    reason_ = IBWSD_REASON_SETTING_UP;
  }
}

void OffloadFsm::connect_rdma() {
  transition(kConnecting);
  asked_rdma_ = true;
  show_setting_up();
  emit(kRequestRdma);
}

void OffloadFsm::rule_out_rdma(const Conditions& is, RdmaRefusal refusal) {
  const ibwsd_reason reason = refusal.reason;
  if (!discovery_.is_open()) {
    return give_up(is, reason, refusal.detail);
  }
  transition(kDiscovering);
  no_rdma_ = std::move(refusal);
  // Two ends in one network namespace need no device, so its lack explains nothing.
  reason_ = reason == IBWSD_REASON_NO_DEVICE && is.ends_local ? reason_ : reason;
}

void OffloadFsm::open_discovery(Deadline first_look) {
  if (policy_.shm && rules_allow_shm_) {
    discovery_.open(first_look);
  }
}

void OffloadFsm::on_look_due(const Conditions& is) {
  if (!look_is_due(is.now, is.worth)) {
    return;
  }
  if (must_wait(is) || is.in_signal_handler) {
    return discovery_.put_off(is.now + kShortWait);
  }
  if (is.now >= discovery_.due()) {
    const bool sends_wait_for_rdma = !policy_.allows_kernel() && is_client() && !no_rdma_;
    // Behind NAT, a peer that has left its link may be turned off without this end's seeing that.
    const bool peer_may_be_off =
        peer_reason_ == IBWSD_REASON_TURNED_OFF ||
        (peer_reason_ == IBWSD_REASON_NONE && was_local_ && !is.ends_local);
    // At the other end, the connection may have yet to earn its link.
    const bool peer_may_come =
        policy_.allows_kernel() &&
        (peer_may_be_off || discovery_.worth_seen() < 4 * ShortFlowFilter::kHighestThreshold);
    if (!peer_may_come &&
        !(sends_wait_for_rdma ? discovery_.has_early_looks_left() : discovery_.has_looks_left())) {
      return end_discovery(is,
                           is_client() ? IBWSD_REASON_SETUP_TIMED_OUT : IBWSD_REASON_NO_REQUEST);
    }
    discovery_.count_look(is.now);
  }
  discovery_.see_worth(is.worth);
  emit(kLookForPeer);
}

// An eager socket goes on looking by a timer, since its program may do no I/O until it has a link.
// A server that has lost its link is eager for a while, since its client may be a strict one.
bool OffloadFsm::is_eager(const Conditions& is) const {
  return needs_link(is) || (starts_at_once() && discovery_.has_early_looks_left()) ||
         discovery_.awaits_return();
}

bool OffloadFsm::seeks_refusal(bool found, bool ends_local) const {
  return is_client() ? discovery_.client_seeks_refusal() || (!found && ends_local)
                     : discovery_.server_seeks_refusal() && !found;
}

void OffloadFsm::on_refusal_sought(const Conditions& is, ibwsd_reason peer_reason) {
  const bool is_back = peer_reason_ == IBWSD_REASON_TURNED_OFF;
  // Any other refusal is for good, though its announcement may be taken down.
  if (!is_discovering() || peer_reason == peer_reason_ ||
      (peer_reason == IBWSD_REASON_NONE && !is_back)) {
    return;
  }
  peer_reason_ = peer_reason;
  if (is_back) {
    discovery_.open(is.now);
  }
  if (is_client() && peer_reason != IBWSD_REASON_NONE) {
    reason_ = IBWSD_REASON_PEER_REFUSED;
    actions_.detail = ibwsd_reason_text(peer_reason);
    emit(policy_.allows_kernel() ? kLogFallback : 0U);
  } else if (is_client()) {
    reason_ = IBWSD_REASON_SETTING_UP;
  }
}

void OffloadFsm::on_peer_sought(const Conditions& is, bool found) {
  // The listener of a server that has had a link here may be gone by now.
  found = peer_found_ =
      found || (is_client() && (was_local_ || peer_reason_ == IBWSD_REASON_TURNED_OFF));
  if (!found && is_client()) {
    end_discovery(is, IBWSD_REASON_PLAIN_PEER);
  } else if (found || is_eager(is)) {
    emit(kOpenShm);
  }
}

void OffloadFsm::on_shm_opened(const Conditions& is, bool opened) {
  if (!is_discovering() || is.closed || off_ || (opened && holds_sends_first(is, kOpenShm))) {
    return;
  }
  if (!opened) {
    return end_discovery(is, IBWSD_REASON_NO_RESOURCES);
  }
  if (peer_found_) {
    advertised_ = is_client();
    show_setting_up();
    emit(kRequestShm | (std::exchange(awaits_path_, false) ? kWakeConnect : 0U));
  }
  emit(is_eager(is) ? kSetLookTimer : 0U);
}

void OffloadFsm::end_discovery(const Conditions& is, ibwsd_reason reason) {
  discovery_.close();
  if (no_rdma_ && is_client() && peer_reason_ != IBWSD_REASON_NONE) {
    give_up(is, IBWSD_REASON_PEER_REFUSED, ibwsd_reason_text(peer_reason_));
  } else if (no_rdma_ && no_rdma_->reason == IBWSD_REASON_NO_DEVICE && is.ends_local) {
    give_up(
        is, reason,
        reason == IBWSD_REASON_SETUP_TIMED_OUT ? "the server on this host offered no link" : "");
  } else if (no_rdma_) {
    give_up(is, no_rdma_->reason, no_rdma_->detail);
  } else if (is_client()) {
    connect_rdma();
  }
}

void OffloadFsm::withdraw_advertisement() {
  emit(std::exchange(advertised_, false) ? kCancelShm : 0U);
}

void OffloadFsm::on_path_found(const Conditions& /*is*/) {
  emit(std::exchange(awaits_path_, false) ? kWakeConnect : 0U);
}

void OffloadFsm::on_setup_failed(const Conditions& is, const SetupFailed& failure,
                                 bool peer_is_local) {
  const ibwsd_reason reason = failure.reason;
  peer_has_new_owner_ = false;
  if (state_ != kConnecting || is.closed) {
    return;
  }
  // What the server has announced on this host explains more than that its RDMA port is silent.
  const bool is_explained =
      peer_reason_ != IBWSD_REASON_NONE && refusals_ == 0 &&
      (reason == IBWSD_REASON_NO_ROUTE || reason == IBWSD_REASON_PLAIN_PEER) && !failure.retries &&
      is.ends_local;
  if (is_explained) {
    return give_up(is, IBWSD_REASON_PEER_REFUSED, ibwsd_reason_text(peer_reason_));
  }
  peer_reason_ = failure.peer_reason;
  if (peer_reason_ == IBWSD_REASON_TURNED_OFF && policy_.allows_kernel()) {
    await_turned_off_peer(is);
  } else if (failure.retries) {
    actions_.detail = failure.detail;
    emit(std::exchange(reason_, reason) != reason ? kLogFallback : 0U);
  } else if (reason == IBWSD_REASON_TURNED_OFF ||
             (reason == IBWSD_REASON_SHARED && (is.leaves_owner || !barred(is.shared_bar)))) {
    transition(kDeferred);
  } else if ((reason == IBWSD_REASON_NO_ROUTE || reason == IBWSD_REASON_PLAIN_PEER) &&
             policy_.allows_kernel()) {
    // The peer may be in another network namespace of this host.
    rule_out_rdma(is, {reason, failure.detail});
    if (state_ == kDiscovering && !peer_is_local) {
      end_discovery(is, reason);
    }
  } else {
    give_up(is, reason, failure.detail);
  }
}

// Nothing tells when the peer is turned on again, so a use of the socket asks, ever more rarely.
void OffloadFsm::await_turned_off_peer(const Conditions& is) {
  constexpr Duration kFirstPause = std::chrono::milliseconds(125);
  constexpr int kMostDoublings = 5;
  transition(kDeferred);
  reason_ = IBWSD_REASON_PEER_REFUSED;
  actions_.detail = ibwsd_reason_text(peer_reason_);
  emit(refusals_ == 0 ? kLogFallback : 0U);
  due_ = is.now + kFirstPause * (1 << refusals_);
  refusals_ = std::min(refusals_ + 1, kMostDoublings);
}

// Another process may be the socket's next user, so set-up waits for a use in this one. If an end
// is strict it cannot, since a program may already be waiting for bytes that need the link.
void OffloadFsm::on_setup_resumes(const Conditions& is) {
  if (is.shared && state_ == kConnecting && (!needs_link(is) || is.leaves_owner)) {
    transition(kDeferred);
  }
}

void OffloadFsm::on_obstacle(const Conditions& is, ibwsd_reason obstacle) {
  // A server would go on calling this process until the new owner has advertised.
  if (is.leaves_owner) {
    withdraw_advertisement();
  }
  // Only a client that has asked for an RDMA link will hear that set-up has failed.
  const bool hears_no_more = !is_client() || state_ == kDiscovering;
  if (obstacle == IBWSD_REASON_UNSEEN_IO && hears_no_more && state_ != kKernel) {
    give_up(is, obstacle);
  }
}

void OffloadFsm::on_link_up(const Conditions& /*is*/) {
  transition(kActive);
  redirects_ = refusals_ = 0;
  off_ = faulted_ = peer_has_new_owner_ = false;
  peer_reason_ = IBWSD_REASON_NONE;
  ++links_;
  reason_ = IBWSD_REASON_SETTING_UP;
}

void OffloadFsm::on_link_closed(const Conditions& is, const LinkClosed& closed,
                                ibwsd_link carrier) {
  if (state_ == kActive) {
    transition(kFallingBack);
  }
  link_backoff_.on_link_closed(carrier != IBWSD_LINK_KERNEL);
  was_local_ = carrier == IBWSD_LINK_SHM;
  discovery_.await_return(!is_client() && policy_.allows_kernel() &&
                          (was_local_ || (is.ends_local && carrier == IBWSD_LINK_KERNEL)));
  // A client that is blocked in a call wakes only while it has looks left, so they are counted
  // anew.
  if (was_local_ || (is_client() && policy_.allows_kernel() && discovery_.is_open())) {
    open_discovery(is.now);
  }
  reason_ = closed.reason;
  if (policy_.allows_kernel() && needs_pause()) {
    stop_serving_peer(is);
  }
  faulted_ = closed.fault && !is.closed && reason_ != IBWSD_REASON_CLOSING;
  const bool may_fail = faulted_ && !policy_.allows_kernel();
  if (may_fail && !is.peer_is_shared) {
    return give_up(is, reason_, closed.detail);
  }
  // A killed owner can look like a fault. The replay will tell, unless the anchor is dead too.
  actions_.detail = closed.detail;
  emit(kLogFallback | (may_fail ? kSetRequestTimer : 0U));
}

bool OffloadFsm::needs_pause() const {
  return reason_ == IBWSD_REASON_NO_RESOURCES || link_backoff_.is_hopeless();
}

Duration OffloadFsm::pause_after_link(const Conditions& is) const {
  if (needs_link(is)) {
    return {};
  }
  // Memory that was lacking is likely to be so again.
  if (reason_ == IBWSD_REASON_NO_RESOURCES) {
    return policy_.hold_down;
  }
  return std::max(policy_.first_delay(), link_backoff_.pause());
}

void OffloadFsm::on_stream_back(const Conditions& is) {
  if (faulted_ && is.peers_owner_lives && !policy_.allows_kernel() && state_ == kFallingBack) {
    return give_up(is, IBWSD_REASON_LINK_FAILED);
  }
  const bool may_offload_again = !barred(is.shared_bar) && !is.shut && state_ != kKernel &&
                                 !(is_client() && reason_ == IBWSD_REASON_PROOF_FAILED);
  const ibwsd_reason reason = barred(is.shared_bar) ? bar_or(is.shared_bar) : reason_;
  // Otherwise the stream has come from another process, and this one may have no transport open.
  const bool had_link_here =
      state_ == kFallingBack && (was_local_ ? discovery_.is_open() : asked_rdma_);
  if (may_offload_again) {
    transition(kDeferred);
    peer_has_new_owner_ = is.peer_was_taken_over;
    due_ = is.now + pause_after_link(is);
    needs_link(is) && discovery_.is_open() ? discovery_.open(due_) : discovery_.put_off(due_);
    // Sends wait for a link at one end, and the program here may make no call until they come.
    emit(kDropStream | (policy_.allows_kernel() ? 0U : kHoldSends) |
         (needs_link(is) ? kSetUpTimer : 0U) |
         (needs_link(is) || discovery_.awaits_return() ? kSetLookTimer : 0U));
    if (needs_link(is) && is_client() && had_link_here && !is.leaves_owner && !is.others_wait) {
      was_local_ ? transition(kDiscovering) : connect_rdma();
    }
  } else if (!policy_.allows_kernel() && !is.sends_finished) {
    give_up(is, reason);
  } else if (is.peer_needs_link) {
    stop_serving_peer(is);
  } else if (!is.awaits_sign) {
    emit(kDropStream);
    pass_through(reason);
  }
}

void OffloadFsm::give_up(const Conditions& is, ibwsd_reason reason, const std::string& detail) {
  reason_ = reason;
  awaits_path_ = false;
  actions_.detail = detail;
  // A strict end that has finished its sends waited for the link only for its peer's sake.
  const bool falls_back =
      policy_.allows_kernel() || (is.sends_finished && is.stream == StreamIs::kHadNoLink);
  emit(falls_back ? kLogFallback : kFailConnection);
  is.stream == StreamIs::kNone ? pass_through(reason) : on_aborted(is);
}

void OffloadFsm::on_aborted(const Conditions& is) {
  stop_serving_peer(is);
  transition(kKernel);
  emit((asked_rdma_ ? kCancelRdma : 0U) | (std::exchange(awaits_path_, false) ? kWakeConnect : 0U));
}

void OffloadFsm::pass_through(ibwsd_reason reason) {
  reason_ = reason;
  transition(kKernel);
  emit(kPassThrough | (asked_rdma_ || links_ > 0 ? kCancelRdma : 0U));
}

void OffloadFsm::on_handed_over(const Conditions& /*is*/, ibwsd_reason reason) {
  pass_through(reason);
}

void OffloadFsm::on_barred(const Conditions& is, ibwsd_reason reason) {
  bar_ = reason;
  stop_serving_peer(is);
  emit(is_setting_up() ? kCancelRdma : 0U);
  if (is.stream == StreamIs::kNone && !is.passthrough) {
    emit(state_ != kIdle ? kLogFallback : 0U);
    pass_through(reason);
  } else if (is.stream == StreamIs::kHadNoLink && policy_.allows_kernel()) {
    reason_ = reason;
    on_aborted(is);
  }
}

void OffloadFsm::on_unseen_use(const Conditions& is) {
  const bool is_connected = state_ != kIdle && state_ != kKernel;
  if (is.stream == StreamIs::kNone && is_connected && !policy_.allows_kernel()) {
    bar_ = IBWSD_REASON_UNSEEN_IO;
    return give_up(is, bar_);
  }
  on_barred(is, IBWSD_REASON_UNSEEN_IO);
  if (is.stream != StreamIs::kNone) {
    policy_.allows_kernel() ? emit(kLeaveLink) : give_up(is, IBWSD_REASON_UNSEEN_IO);
  }
}

void OffloadFsm::on_turned_off(const Conditions& is) {
  if (!policy_.allows_kernel() || is.closed || state_ == kIdle || state_ == kKernel) {
    return;
  }
  off_ = true;
  stop_serving_peer(is);
  emit(kAnnounceOff | (state_ == kActive ? kLeaveLink : kLogFallback));
  if (is_client() && (state_ == kDiscovering || state_ == kConnecting)) {
    emit(state_ == kConnecting ? kCancelRdma : 0U);
    transition(kDeferred);
  }
}

void OffloadFsm::on_turned_on(const Conditions& is) {
  if (!std::exchange(off_, false) || state_ == kKernel) {
    return;
  }
  if (reason_ == IBWSD_REASON_TURNED_OFF) {
    reason_ = is_client() ? IBWSD_REASON_SETTING_UP : IBWSD_REASON_NO_REQUEST;
  }
  if (discovery_.is_open()) {
    discovery_.open(is.now);
  }
}

void OffloadFsm::on_connect_failed(const Conditions& is) {
  on_aborted(is);
  transition(kIdle);
  no_rdma_.reset();
  peer_reason_ = IBWSD_REASON_NONE;
}

void OffloadFsm::on_disconnected(const Conditions& is) {
  // Other holders still know the socket by its old addresses.
  if (is.shared || bar_ != IBWSD_REASON_NONE) {
    return pass_through(IBWSD_REASON_CLOSING);
  }
  if (state_ == kKernel) {
    transition(kIdle);
    *this = OffloadFsm(policy_);
  }
}

void OffloadFsm::on_closed(const Conditions& /*is*/) {
  emit((asked_rdma_ || links_ > 0) && state_ != kActive ? kCancelRdma : 0U);
  withdraw_advertisement();
}

void OffloadFsm::on_acquired(const Conditions& is, bool has_stream) {
  if (has_stream) {
    // The connection has earned a link in another process, and the stream must first come back.
    threshold_ = 0;
    on_yielded(is);
    // The client may keep the last owner's link for a while, and is not advertised until then.
    discovery_.await_return(!is_client() && policy_.allows_kernel() &&
                            (is.ends_local || was_local_));
  }
  due_ = is_client() && is_earning() ? kNever : is.now + policy_.first_delay();
  // The former owner's last redirect may overtake this one's first, so that must be renewed soon.
  redirects_ = 0;
  if (state_ != kIdle) {
    open_discovery(due_);
    reason_ = IBWSD_REASON_SHARED;
  }
  if (state_ == kDiscovering || state_ == kAwaitingRequest) {
    transition(kDeferred);
  }
  if (!has_stream && !policy_.allows_kernel()) {
    emit(state_ != kIdle ? kHoldSends : 0U);
  } else if (!has_stream && is.shared_bar != IBWSD_REASON_NONE) {
    on_barred(is, is.shared_bar);
  }
}

// A stream that has had a link comes back first, and that starts the set-up.
void OffloadFsm::on_stream_resumed(const Conditions& is) {
  if (state_ != kDeferred || is.stream != StreamIs::kHadNoLink) {
    return;
  }
  if (needs_link(is)) {
    due_ = is.now;
    open_discovery(due_);
    on_sends_held(is, true);
  }
  emit(discovery_.awaits_return() ? kSetLookTimer : 0U);
}

void OffloadFsm::on_yielded(const Conditions& /*is*/) {
  if (is_setting_up()) {
    transition(kDeferred);
    emit(kCancelRdma);
  }
}

void OffloadFsm::on_fork_in_child(bool unreachable) {
  awaits_path_ = advertised_ = off_ = false;
  if (unreachable || (state_ != kIdle && state_ != kKernel)) {
    transition(unreachable ? kKernel : kDeferred);
  }
}

}  // namespace ibwsd
