#include "provider/runtime/io_uring_watch.hpp"
#include "provider/socket/known_peers.hpp"
#include "provider/socket/socket.hpp"
#include "provider/stats/table.hpp"
#include "provider/support/log.hpp"
#include "provider/support/rules.hpp"
#include "provider/support/runtime_directory.hpp"
#include "provider/support/thread_state.hpp"
#include "provider/support/threads.hpp"

namespace ibwsd {

OffloadFsm::Conditions OffloadDriver::conditions() const {
  using Use = OffloadFsm::Conditions::Stream;
  const Stream* stream = socket_.stream();
  const Deadline now = Clock::now();
  return {.now = now,
          .stream = !stream                  ? Use::kNone
                    : stream->was_attached() ? Use::kHadLink
                                             : Use::kHadNoLink,
          .awaits_sign = stream != nullptr && stream->receiver().awaits_only_sign(),
          .shut = stream != nullptr && stream->shut_for_links(),
          .sends_finished = stream != nullptr && stream->sender().finished(),
          .peer_needs_link = stream != nullptr && stream->peer_needs_link(),
          .peer_is_shared = stream != nullptr && stream->peer_is_shared(),
          .peers_owner_lives = stream != nullptr && stream->receiver().peers_owner_replays(),
          .peer_was_taken_over = stream != nullptr && stream->receiver().peer_was_taken_over(),
          .passthrough = socket_.passthrough(),
          .closed = socket_.teardown.closed(),
          .shared = socket_.ownership.shared(),
          .foreign = socket_.ownership.foreign(),
          .leaves_owner = socket_.ownership.foreign() || socket_.teardown.exiting(),
          .others_wait = socket_.ownership.others_wait(),
          .shared_bar = socket_.ownership.bar(),
          .ends_known = socket_.ends.has_value(),
          .ends_local = socket_.ends && socket_.ends->are_local(),
          .ring_is_polled =
              IoUringWatch::installed != nullptr && now < IoUringWatch::polled_until.load(),
          .in_signal_handler = in_signal_handler(),
          .worth = socket_.traffic.worth()};
}

void OffloadDriver::act(OffloadFsm::State before) {
  if (fsm_.state() != before && logs(Level::kDebug, Part::kSocket)) {
    log(Level::kDebug, Part::kSocket, socket_.label(), ": ", OffloadFsm::name_of(before), " -> ",
        OffloadFsm::name_of(fsm_.state()));
  }
  earning_.store(fsm_.is_earning(), std::memory_order_relaxed);
  const OffloadFsm::Actions actions = fsm_.take_actions();
  for (uint32_t left = actions.bits; left != 0; left &= left - 1) {
    carry_out(static_cast<OffloadFsm::Action>(left & -left), actions);
  }
  socket_.stats.publish();
}

void OffloadDriver::carry_out(OffloadFsm::Action action, const OffloadFsm::Actions& all) {
  switch (action) {
    case OffloadFsm::kStopServingPeer:
      return socket_.stream()->stop_serving_peer();
    case OffloadFsm::kCancelShm:
      return cancel(IBWSD_LINK_SHM);
    case OffloadFsm::kCancelRdma:
      return cancel(IBWSD_LINK_RDMA);
    case OffloadFsm::kLogFallback:
      return log_fallback(all.detail);
    case OffloadFsm::kFailConnection:
      return fail_connection(all.detail);
    case OffloadFsm::kLeaveLink:
      return socket_.stream()->leave(
          fsm_.barred(IBWSD_REASON_NONE) ? IBWSD_REASON_UNSEEN_IO : IBWSD_REASON_TURNED_OFF, true);
    case OffloadFsm::kDropStream:
      return drop_stream();
    case OffloadFsm::kPassThrough:
      announce_passthrough();
      listener_.reset();
      socket_.held.forget();
      // Another holder must not intercept a socket that this process uses unseen.
      socket_.ownership.set_bar(fsm_.reason());
      // One that has taken the stream just before it was dropped must give it back first.
      return socket_.driver.set_passthrough((all.bits & OffloadFsm::kDropStream) == 0 ||
                                            !socket_.ownership.stream_is_elsewhere());
    case OffloadFsm::kHoldSends:
      return hold_sends();
    case OffloadFsm::kSetRequestTimer:
      return socket_.post_after(settings().cm_retry * kRequestTimeout,
                                [this, links = fsm_.links()]() SOCKET_LOCKED {
                                  dispatch(&OffloadFsm::on_request_timeout, links);
                                });
    case OffloadFsm::kSetUpTimer:
      return socket_.post_after(time_left(fsm_.set_up_due()),
                                [this]() SOCKET_LOCKED { set_up_if_due(); });
    case OffloadFsm::kOpenRdma:
      return open_rdma();
    case OffloadFsm::kRequestRdma:
      return transports_[IBWSD_LINK_RDMA]->request_link(request());
    case OffloadFsm::kRequestRedirect:
      return transports_[IBWSD_LINK_RDMA]->request_link(request(listener_->address()));
    case OffloadFsm::kLookForPeer:
      return look_for_peer();
    case OffloadFsm::kOpenShm:
      return dispatch(&OffloadFsm::on_shm_opened,
                      !descriptors_are_scarce() && open(IBWSD_LINK_SHM));
    case OffloadFsm::kRequestShm:
      return transports_[IBWSD_LINK_SHM]->request_link(request());
    case OffloadFsm::kSetLookTimer:
      return set_look_timer();
    case OffloadFsm::kWakeConnect:
      return socket_.watchers.notify(kAnyEvent);
    case OffloadFsm::kAnnounceOff:
      return announce(IBWSD_REASON_TURNED_OFF);
  }
}

void OffloadDriver::look_for_peer() {
  const bool ends_local = flow().ends.are_local();
  network_ = ends_local ? socket_.anchor.network() : 0;
  learn_syn();
  const bool found = host_.finds_local_peer(flow());
  if (fsm_.seeks_refusal(found, ends_local)) {
    dispatch(&OffloadFsm::on_refusal_sought, host_.find_local_refusal(flow()));
  }
  dispatch(&OffloadFsm::on_peer_sought, found);
}

void OffloadDriver::announce(ibwsd_reason reason, std::optional<ListenAddress> listener) {
  if (socket_.find_ends()) {
    network_ = flow().ends.are_local() ? socket_.anchor.network() : 0;
    host_.announce({flow(), reason, listener, socket_.stats.trigger_of(reason).is_program()});
  }
}

// A server that the kernel has for good takes no further step, so its client is told why.
void OffloadDriver::announce_passthrough() {
  const ibwsd_reason reason = fsm_.reason();
  const bool is_own_doing = reason == IBWSD_REASON_UNSEEN_IO || reason == IBWSD_REASON_SHARED ||
                            reason == IBWSD_REASON_NO_RESOURCES || reason == IBWSD_REASON_RULES;
  // Whoever gets a ticket may offload the socket, and no client waits for a listener that is left
  // out.
  if (!listener_ || !is_own_doing || socket_.strangers.have_tickets() ||
      rules().offload_nothing(listener_->address().endpoint.port)) {
    return;
  }
  // The rules are applied to a request itself, and a stranger's leaving may let another holder go
  // on.
  const bool declines_request = reason != IBWSD_REASON_RULES && !socket_.strangers.any();
  announce(reason, declines_request ? std::optional(listener_->address()) : std::nullopt);
  // Another program keeps the connection open when this one has closed it.
  withdraws_refusal_ = !socket_.stats.trigger_of(reason).is_program();
}

ibwsd_reason OffloadDriver::reason_to_stay_off() const {
  if (stats::is_turned_off()) {
    return IBWSD_REASON_TURNED_OFF;
  }
  return trial_ != 0 && trial_ == KernelTrials::current() ? IBWSD_REASON_SLOWER : IBWSD_REASON_NONE;
}

ibwsd_reason OffloadDriver::as_shown(ibwsd_reason reason) const {
  if (reason != IBWSD_REASON_NONE && socket_.strangers.has_family_ticket()) {
    return IBWSD_REASON_UNSEEN_IO;
  }
  return reason == IBWSD_REASON_TURNED_OFF ? off_reason_ : reason;
}

void OffloadDriver::join_trial(uint32_t number) {
  trial_ = number;
  follow_switch();
}

void OffloadDriver::follow_switch() {
  const ibwsd_reason reason = reason_to_stay_off();
  const bool off = reason != IBWSD_REASON_NONE;
  off_reason_ = off ? reason : off_reason_;
  // A socket that was not used while offload was on has not seen its announcement go.
  const bool is_unannounced = off && std::exchange(withdrawals_seen_, withdrawals_) != withdrawals_;
  if (off != fsm_.is_off() || is_unannounced) [[unlikely]] {
    dispatch(off ? &OffloadFsm::on_turned_off : &OffloadFsm::on_turned_on);
  }
}

Flow OffloadDriver::flow() const {
  return {fsm_.role(), socket_.ends.value_or(Ends{}), network_, socket_.ownership.common().syn};
}

LinkRequest OffloadDriver::request(const std::optional<ListenAddress>& redirect_from) const {
  return {{socket_.shared_from_this(), &socket_.link},
          flow(),
          !fsm_.may_use_kernel(),
          redirect_from,
          socket_.traffic.thread,
          socket_.stream() != nullptr && socket_.stream()->needs_link() && !fsm_.needs_pause(),
          fsm_.peer_has_new_owner()};
}

void OffloadDriver::start(Role role, const Endpoint& peer, uint16_t listening_port) {
  dispatch(&OffloadFsm::on_connected,
           OffloadFsm::Start{.role = role,
                             .excluded = fsm_.policy().excludes(rules(), peer, listening_port),
                             .rules_allow_shm = !rules().offload_nothing(),
                             .threshold = short_flows.threshold(Clock::now()),
                             .peer_is_known = KnownPeers::has(
                                 role, role == Role::kClient ? peer : socket_.ends->local)});
}

bool OffloadDriver::is_unconnected() {
  const SocketLock lock(socket_);
  return fsm_.state() == OffloadFsm::State::kIdle;
}

int OffloadDriver::on_connect(const Endpoint& peer, bool in_progress, const SynMark& syn) {
  using Origin = stats::Entry::Origin;
  const SocketUpdate update(socket_);
  const bool is_new = fsm_.state() == OffloadFsm::State::kIdle;
  if (fsm_.forbids_connect() && !fsm_.policy().excludes(rules(), peer, peer.port)) {
    fail_connection("");
    socket_.anchor.take_error();
    return fsm_.error();
  }
  if (!is_new && !socket_.stats.is_open() && socket_.passthrough()) {
    log_fallback("");  // The kernel has had the socket since before it was connected.
  }
  if (is_new || !socket_.stats.is_open()) {
    socket_.stats.open(peer, in_progress ? Origin::kConnecting : Origin::kConnected);
  }
  if (!is_new) {
    return 0;
  }
  socket_.traffic.thread = this_threads_number();
  socket_.ownership.common().syn = syn;
  start(Role::kClient, peer, peer.port);
  const bool waits = fsm_.awaits_path();
  if (fsm_.starts_at_once() && fsm_.follows_use()) {
    on_use();
  }
  return waits && !(in_progress && socket_.stream()) ? await_path() : 0;
}

int OffloadDriver::await_path() {
  socket_.watchers.await(kNever, [&]() SOCKET_LOCKED { return !fsm_.awaits_path(); });
  Stream* stream = socket_.stream();
  if (stream != nullptr && (!stream->has_error() || socket_.link.get() != nullptr)) {
    return stream->take_error();
  }
  // The program may try again on the same socket.
  const int error = stream != nullptr ? stream->take_error() : EHOSTUNREACH;
  if (stream != nullptr) {
    socket_.driver.stop();
  }
  socket_.anchor.take_error();
  dispatch(&OffloadFsm::on_connect_failed);
  socket_.driver.set_passthrough(false);
  socket_.ends.reset();
  return error;
}

void OffloadDriver::on_listen() {
  const SocketUpdate update(socket_);
  dispatch(&OffloadFsm::on_handed_over, IBWSD_REASON_NO_REQUEST);
}

void OffloadDriver::note_accepted(const Endpoint& peer,
                                  const std::shared_ptr<RequestSource>& listener) {
  socket_.anchor.set_accepted(true);
  socket_.ends = {Endpoint::local_of(socket_.anchor.fd()).value_or(Endpoint{}), peer};
  listener_ = listener;
}

void OffloadDriver::on_accept(const Endpoint& peer,
                              const std::shared_ptr<RequestSource>& listener) {
  const SocketUpdate update(socket_);
  note_accepted(peer, listener);
  socket_.stats.open(peer, stats::Entry::Origin::kAccepted);
  start(Role::kServer, peer, socket_.ends->local.port);
  if (!fsm_.follows_use()) {
    return;
  }
  // To ask for a redirect wakes another process, which a short connection should not cost.
  const bool may_wait = !fsm_.starts_at_once();
  const bool waits_for_use = socket_.unlocked([&] {
    return !listener->receives_requests() && may_wait &&
           (is_earning() || host_.open(IBWSD_LINK_RDMA));
  });
  if (!waits_for_use) {
    dispatch(&OffloadFsm::on_set_up_now);
    look_if_due(Clock::now());
  }
}

void OffloadDriver::on_promoted(const Promotion& from) {
  const SocketUpdate update(socket_);
  if (from.listener) {
    note_accepted(from.row.peer(), from.listener);
  }
  socket_.traffic = from.traffic;
  socket_.traffic.thread = this_threads_number();
  socket_.stats.take_over(from.row);
  dispatch(&OffloadFsm::on_connected,
           OffloadFsm::Start{.role = from.listener ? Role::kServer : Role::kClient,
                             .rules_allow_shm = !rules().offload_nothing(),
                             .threshold = from.threshold,
                             .age = Clock::now() - from.connected_at});
}

// As after an accept, the holder of the CM listener is ready for a request at once.
void OffloadDriver::after_promotion() {
  const SocketUpdate update(socket_);
  if (listener_ && listener_->holds_cm_listener()) {
    dispatch(&OffloadFsm::on_set_up_now);
  }
}

void OffloadDriver::on_adopted(const std::shared_ptr<RequestSource>& listener) {
  const SocketUpdate update(socket_);
  socket_.anchor.set_accepted(listener != nullptr);
  listener_ = listener;
  dispatch(&OffloadFsm::on_adopted,
           OffloadFsm::Start{.role = listener ? Role::kServer : Role::kClient,
                             .rules_allow_shm = !rules().offload_nothing()});
  if (!socket_.ownership.foreign()) {
    socket_.stats.on_acquired();
  }
}

std::optional<Provenance> OffloadDriver::provenance() const {
  const bool is_client = fsm_.role() == Role::kClient;
  if (fsm_.state() == OffloadFsm::State::kIdle || fsm_.state() == OffloadFsm::State::kKernel ||
      fsm_.barred(socket_.ownership.bar()) || !(is_client || listener_)) {
    return std::nullopt;
  }
  return Provenance{fsm_.role(), is_client ? ListenAddress{} : listener_->address()};
}

void OffloadDriver::on_use() {
  socket_.ownership.acquire();
  // A short connection spends its whole life here, so it is spared the clock.
  if (fsm_.is_dormant(socket_.traffic.worth())) {
    return;
  }
  follow_switch();
  const Deadline now = Clock::now();
  socket_.strangers.look_for(now);
  if (fsm_.use_is_due(now, socket_.traffic.worth())) {
    // A server's completion queue goes by its reader alone, which is the thread that will wait.
    if (fsm_.role() == Role::kClient) {
      socket_.traffic.thread = this_threads_number();
    }
    dispatch(&OffloadFsm::on_use);
  }
  look_if_due(now);
}

// This is how the end of a non-blocking connect is noticed.
void OffloadDriver::on_anchor_ready() {
  if (fsm_.state() == OffloadFsm::State::kDeferred && fsm_.awaits_path()) {
    socket_.find_ends();
    dispatch(&OffloadFsm::on_set_up_now);
    look_if_due(Clock::now());
  }
}

// The service thread takes the later steps, but may neither look for a device nor wait for itself.
void OffloadDriver::set_up_without_use() {
  if (!has_tried_rdma_ && !in_signal_handler()) {
    try_rdma();
  }
  set_up_if_due();
}

void OffloadDriver::set_up_if_due() {
  if (has_tried_rdma_ && !socket_.teardown.closed() && !socket_.teardown.exiting() &&
      !socket_.ownership.foreign()) {
    socket_.find_ends();
    dispatch(&OffloadFsm::on_set_up_due, transports_[IBWSD_LINK_RDMA] != nullptr,
             listener_ && listener_->holds_cm_listener());
    look_if_due(Clock::now());
  }
}

void OffloadDriver::look_if_due(Deadline now) {
  if (fsm_.look_is_due(now, socket_.traffic.worth())) {
    follow_switch();
    socket_.find_ends();
    dispatch(&OffloadFsm::on_look_due);
  }
}

// This waits for the first look, so that a short connection is spared it.
void OffloadDriver::learn_syn() {
  SynMark& syn = socket_.ownership.common().syn;
  if (fsm_.role() == Role::kClient && syn && !has_tcp_timestamps(socket_.anchor.fd())) {
    syn = {};
  } else if (fsm_.role() == Role::kServer && !syn && !flow().ends.local.is_loopback() &&
             runtime_directory::shared_fd() >= 0) {
    syn = saved_syn::take_mark(socket_.anchor.fd());
  }
}

void OffloadDriver::set_look_timer() {
  if (fsm_.is_discovering()) {
    socket_.post_after(time_left(fsm_.next_look()), [this]() SOCKET_LOCKED {
      if (!socket_.teardown.closed() && !socket_.ownership.foreign()) {
        look_if_due(Clock::now());
      }
    });
  }
}

bool OffloadDriver::start_services() {
  const auto services = socket_.unlocked([&] { return host_.start_services(); });
  socket_.services = services.value_or(socket_.services);
  return services.has_value();
}

Status OffloadDriver::open(ibwsd_link kind) {
  Transport* transport = IBWSD_TRY(socket_.unlocked([&] { return host_.open(kind); }));
  if (socket_.services == nullptr && !start_services()) {
    return make_error(EPERM, "the library has left this process");
  }
  transports_[kind] = transport;
  return {};
}

void OffloadDriver::drop_stream() {
  if (socket_.stream()->may_be_renewed()) {
    socket_.driver.renew();
    return dispatch(&OffloadFsm::on_sends_held, true);
  }
  socket_.stream()->hand_to_kernel();
  socket_.driver.stop();
}

// Another thread may start the stream while the lock is dropped, and another holder may take the
// socket at any time.
void OffloadDriver::hold_sends() {
  const bool has_services = socket_.services != nullptr || start_services();
  if (socket_.stream() != nullptr || socket_.passthrough()) {
    return;
  }
  const bool held = has_services && socket_.driver.start();
  if (held || !socket_.ownership.foreign()) {
    dispatch(&OffloadFsm::on_sends_held, held);
  }
}

OffloadDriver::RdmaTry OffloadDriver::try_rdma() {
  const std::shared_ptr<RequestSource> listener = listener_;
  Status opened = open(IBWSD_LINK_RDMA);
  const bool receives_requests =
      opened && listener && socket_.unlocked([&] { return listener->receives_requests(); });
  has_tried_rdma_ = true;
  return {std::move(opened), receives_requests};
}

void OffloadDriver::open_rdma() {
  const RdmaTry tried = try_rdma();
  socket_.find_ends();
  dispatch(&OffloadFsm::on_rdma_opened, tried.opened, tried.receives_requests);
}

void OffloadDriver::on_setup_failed(const SetupFailed& failure) {
  const bool looks = fsm_.state() == OffloadFsm::State::kConnecting && fsm_.may_discover();
  dispatch(&OffloadFsm::on_setup_failed, failure,
           looks && host_.finds_local_peer({Role::kClient, flow().ends, 0, flow().syn}));
}

std::string OffloadDriver::explanation(const std::string& detail) const {
  const Trigger trigger = socket_.stats.trigger_of(fsm_.reason());
  return concat(ibwsd_reason_text(as_shown(fsm_.reason())),
                trigger.empty() ? "" : concat(" (", trigger.text(), ")"),
                detail.empty() ? "" : concat(" (", detail, ")"));
}

void OffloadDriver::fail_connection(const std::string& detail) {
  log(Level::kError, Part::kSocket, socket_.label(),
      ": failed, as IBWSD_NO_IPOIB is set: ", explanation(detail));
  if (Stream* stream = socket_.stream()) {
    stream->abort(fsm_.error(), fsm_.reason());
    socket_.sync();
  } else {
    socket_.anchor.reset();
  }
}

void OffloadDriver::log_fallback(const std::string& detail) {
  const ibwsd_reason reason = fsm_.reason();
  const Level level = reason == IBWSD_REASON_LINK_FAILED ? Level::kWarning : Level::kInfo;
  if (logs(level, Part::kSocket) && !socket_.teardown.closed() && reason != IBWSD_REASON_CLOSING) {
    log(level, Part::kSocket, socket_.label(), ": on the kernel: ", explanation(detail));
  }
}

void OffloadDriver::cancel(ibwsd_link kind) {
  if (transports_[kind] != nullptr) {
    transports_[kind]->cancel(request());
  }
}

void OffloadDriver::on_stream_arrived(ibwsd_link kind) {
  const Flow arrived = flow();
  KnownPeers::add(arrived.role,
                  arrived.role == Role::kClient ? arrived.ends.peer : arrived.ends.local);
  on_keepalive_changed(kind);
  transports_[kind]->on_stream_arrived(request());
}

void OffloadDriver::on_keepalive_changed(ibwsd_link kind) {
  transports_[kind]->set_keepalive(request(), socket_.liveness.keepalive_period());
}

void OffloadDriver::forget() {
  if (std::exchange(withdraws_refusal_, false)) {
    host_.withdraw_refusal(flow());
  }
  listener_.reset();
  for (Transport* transport : transports_) {
    if (transport != nullptr) {
      transport->forget(flow(), socket_.link);
    }
  }
}

void OffloadDriver::on_close() {
  // Many servers call shutdown first, which leaves the socket to the kernel.
  const bool was_followed = !socket_.passthrough() || fsm_.reason() == IBWSD_REASON_CLOSING;
  if (fsm_.has_asked()) {
    const int64_t on_links = socket_.stats.worth_on_links();
    short_flows.on_closed(Clock::now(), socket_.traffic.worth() + on_links, on_links);
  } else if (!is_earning() && socket_.traffic.messages > 0 && was_followed) {
    short_flows.on_closed_on_kernel(Clock::now(), socket_.traffic.worth());
  }
  if (socket_.services != nullptr) {
    dispatch(&OffloadFsm::on_closed);
  }
  forget();
}

void OffloadDriver::on_disconnected() {
  cancel(IBWSD_LINK_RDMA);
  forget();
  // Whatever the service thread has for the old connection must be gone before a new one begins.
  if (Services* services = socket_.services) {
    socket_.unlocked([&] { services->loop().call([] {}); });
  }
  if (!socket_.ownership.shared() && !fsm_.barred(IBWSD_REASON_NONE)) {
    socket_.stats.close(true);
    socket_.stats.reset();
    socket_.anchor.set_accepted(false);
    socket_.ends.reset();
    socket_.traffic = {};
    socket_.tcp_info = {};
    socket_.ownership.common().surplus = {};
    socket_.driver.set_passthrough(false);
  }
  dispatch(&OffloadFsm::on_disconnected);
}

void OffloadDriver::after_fork_in_child(bool unreachable) {
  transports_ = {};
  has_tried_rdma_ = withdraws_refusal_ = false;
  fsm_.on_fork_in_child(unreachable);
}

}  // namespace ibwsd
