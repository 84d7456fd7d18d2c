#include "provider/socket/socket.hpp"
#include "provider/support/log.hpp"
#include "provider/transport/kernel/relay.hpp"

namespace ibwsd {

using std::chrono::milliseconds;

void Teardown::close() {
  if (socket_.intercepted()) {
    Progress::poll();
  }
  const SocketUpdate update(socket_);
  KernelAnchor& anchor = socket_.anchor;
  tell_end_before_leaving();
  socket_.strangers.before_leaving();
  const bool last = socket_.ownership.stop_holding();
  if (awaits_link_to_close(last)) {
    socket_.watchers.close();
    return transition(State::kAwaitingLink);
  }
  begin_close(last);
  if (socket_.stream() == nullptr) {
    socket_.ownership.drop_record();
    return anchor.release();
  }
  const Duration linger = last ? anchor.linger_time().value_or(Duration{}) : Duration{};
  if (linger > Duration{}) {
    // It is waited for here. The kernel's close may be left to the service thread, which must not.
    anchor.set_lingering({});
  }
  close_or_yield_stream(last);
  socket_.sync();
  const auto released = [&]() SOCKET_LOCKED { return anchor.fd() < 0; };
  if (linger > Duration{}) {
    socket_.watchers.await(Clock::now() + linger, released);
  }
  if (!released()) {
    await_handover(last);
  }
  // The rest goes on in the background, if a descriptor is left for that.
  if (!released() && !socket_.driver.keep_anchor_open() &&
      !socket_.watchers.await(Clock::now() + milliseconds(2000), released)) {
    socket_.stream()->abort(ECONNRESET, IBWSD_REASON_NO_RESOURCES);
    socket_.driver.release_anchor();
  }
}

// The other holders may never use the socket, so the sends that are held are not left to them.
bool Teardown::awaits_link_to_close(bool last) {
  if (socket_.held.size() == 0 ||
      (last && (socket_.anchor.lingers_zero() || await_held_sends(milliseconds(100))))) {
    return false;
  }
  return socket_.driver.keep_anchor_open();
}

void Teardown::close_or_yield_stream(bool last) {
  if (!last) {
    socket_.ownership.start_yielding();
  } else if (!socket_.ownership.yielding()) {
    socket_.stream()->close(socket_.anchor.lingers_zero());
  }
}

// The other holders may never use the socket, so a shutdown is not left to wait for their link.
void Teardown::tell_end_before_leaving() {
  const auto is_told = [&]() SOCKET_LOCKED {
    const Stream* stream = socket_.stream();
    return stream == nullptr || stream->sender().on_link() || socket_.held.size() > 0 ||
           !(socket_.held.output_shut() ||
             (stream->peer_needs_link() && stream->sender().finished()));
  };
  if (!is_told() && socket_.ownership.has_other_holders() &&
      !socket_.watchers.await(Clock::now() + milliseconds(100), is_told)) {
    socket_.held.stop_holding_shutdown();
    socket_.stream()->stop_serving_peer();
  }
}

void Teardown::begin_close(bool last) {
  transition(State::kClosed);
  if (last) {
    socket_.strangers.on_last_close();
  }
  socket_.offload.on_close();
  socket_.stats.close(last);
  socket_.watchers.close();
  if (last && socket_.held.size() > 0) {
    socket_.stream()->abort(ECONNRESET, IBWSD_REASON_CLOSING);
  }
}

// The program makes no more calls that could take the steps of set-up.
bool Teardown::await_held_sends(Duration longest) {
  const auto sent = [&]() SOCKET_LOCKED { return socket_.held.size() == 0; };
  const Deadline deadline = sent() ? Deadline() : Clock::now() + longest;
  while (!sent() && Clock::now() < deadline) {
    socket_.offload.on_use();
    socket_.watchers.await(std::min(deadline, Clock::now() + Stream::kTick), sent);
  }
  return sent();
}

void Teardown::follow_held_sends() {
  if (state_ == State::kAwaitingLink && socket_.held.size() == 0) {
    const bool last = !socket_.ownership.has_any_holder();
    begin_close(last);
    close_or_yield_stream(last);
  }
}

void Teardown::on_stream_passed_on() {
  if (state_ == State::kAwaitingLink) {
    begin_close(false);
  }
  if (closed()) {
    socket_.anchor.release();
  }
}

// A program may be killed as soon as its close has returned, so by then its bytes must be in the
// peer's memory, in the kernel or with a relay. An adapter acknowledges in microseconds.
void Teardown::await_handover(bool last) {
  // With no route at all, a server that closes a thousand sockets must not wait for each.
  static constinit std::atomic<Deadline> waited_in_vain{};
  constexpr Duration kLongestWait = std::chrono::seconds(3);
  const auto safe = [&]() SOCKET_LOCKED {
    return socket_.anchor.fd() < 0 || socket_.stream()->outlives_process();
  };
  if (safe()) {
    return;
  }
  const auto off_link = [&]() SOCKET_LOCKED { return safe() || socket_.link.get() == nullptr; };
  // A backlog waits for the peer's program, and this process must not.
  const auto decided = [&]() SOCKET_LOCKED {
    return safe() || !socket_.stream()->sender().drained();
  };
  const bool hurries = Clock::now() < waited_in_vain.load() + 2 * kLongestWait;
  if (!socket_.watchers.await(Clock::now() + (hurries ? milliseconds(2) : kLongestWait),
                              off_link) ||
      !socket_.watchers.await(Clock::now() + milliseconds(hurries ? 0 : 100), decided)) {
    waited_in_vain = hurries ? waited_in_vain.load() : Clock::now();
  } else if (!safe() && last && !socket_.ownership.yielding()) {
    hand_to_relay({});
    socket_.anchor.release();
  }
}

bool Teardown::await_link_end(Deadline deadline) {
  return socket_.watchers.await(deadline,
                                [&]() SOCKET_LOCKED { return socket_.link.get() == nullptr; });
}

void Teardown::on_disconnect() {
  const SocketUpdate update(socket_);
  socket_.ownership.acquire();
  if (socket_.stream() != nullptr) {
    socket_.stream()->abort(ECONNRESET, IBWSD_REASON_CLOSING);
  }
  socket_.offload.dispatch(&OffloadFsm::on_aborted);
  await_link_end();
  if (socket_.stream() != nullptr) {
    socket_.driver.stop();
  }
  socket_.offload.on_disconnected();
}

void Teardown::start_return(Use use, const Trigger& trigger,
                            std::optional<ProcessStart> until_gone) {
  Progress::poll();
  const SocketUpdate update(socket_);
  if (use == Use::kBrief) {
    return start_brief_return();
  }
  socket_.ownership.acquire();
  socket_.stats.note_trigger(trigger);
  if (Stream* stream = socket_.stream()) {
    stream->stop_serving_peer();
  }
  if ((!until_gone && use != Use::kOffered) || !may_offload_again()) {
    return socket_.offload.dispatch(&OffloadFsm::on_unseen_use);
  }
  if (until_gone) {
    socket_.strangers.expect(*until_gone);
  }
  if (Stream* stream = socket_.stream()) {
    stream->leave(IBWSD_REASON_SHARED, true);
  }
}

bool Teardown::may_offload_again() const {
  return socket_.offload.provenance() && socket_.offload.fsm().may_use_kernel();
}

bool Teardown::acquire_for_brief_return() {
  const bool returns = socket_.offload.fsm().may_use_kernel() &&
                       (socket_.stream() != nullptr || socket_.ownership.stream_is_elsewhere());
  if (returns) {
    socket_.ownership.acquire();
  }
  return returns;
}

void Teardown::start_brief_return() {
  if (acquire_for_brief_return() && socket_.stream() != nullptr) {
    socket_.stream()->stop_serving_peer();
    socket_.stream()->leave(IBWSD_REASON_SHARED, true);
  }
}

void Teardown::finish_brief_return(std::optional<Deadline>& deadline) {
  if (acquire_for_brief_return()) {
    await_return(deadline);
  }
}

bool Teardown::needs_relay() {
  Progress::poll();
  const SocketUpdate update(socket_);
  if (socket_.ownership.stream_is_elsewhere() && (socket_.anchor.events() & POLLRDHUP) != 0) {
    socket_.ownership.acquire();
  }
  return socket_.stream() != nullptr && socket_.offload.fsm().may_use_kernel() &&
         socket_.stream()->over();
}

void Teardown::start_withdrawal(ProcessStart own) {
  const SocketUpdate update(socket_);
  if (may_offload_again()) {
    socket_.strangers.expect(own);
    socket_.ownership.become_stranger();
  }
}

void Teardown::await_return(std::optional<Deadline>& deadline) {
  if (socket_.offload.fsm().barred(IBWSD_REASON_NONE) && !socket_.passthrough()) {
    socket_.offload.dispatch(&OffloadFsm::on_unseen_use);
  }
  if (socket_.stream() == nullptr) {
    return socket_.watchers.notify(kAnyEvent);
  }
  await_link_end();
  // The peer's header comes in a moment, unless the peer is stopped. A backlog may never drain.
  deadline = deadline.value_or(Clock::now() + milliseconds(500));
  socket_.watchers.await(*deadline, [&]() SOCKET_LOCKED {
    const Stream* stream = socket_.stream();
    return stream == nullptr || !stream->may_return_to_kernel() ||
           (stream->receiver().on_anchor_only() && (socket_.anchor.events() & POLLOUT) == 0);
  });
}

void Teardown::finish_return(Use use, const Replace& replace, std::optional<Deadline>& deadline) {
  const SocketUpdate update(socket_);
  if (use == Use::kBrief) {
    return finish_brief_return(deadline);
  }
  // Another holder may take the stream at any point.
  do {
    socket_.ownership.acquire();
    await_return(deadline);
    if (socket_.stream() != nullptr) {
      hand_over(use, replace, *deadline);
    }
  } while (!socket_.passthrough() && socket_.ownership.stream_is_elsewhere());
}

// For a stream that has not returned to the kernel by itself.
void Teardown::hand_over(Use use, const Replace& replace, Deadline deadline) {
  socket_.offload.dispatch(&OffloadFsm::on_barred, IBWSD_REASON_UNSEEN_IO);
  if (socket_.stream()->ended_as_anchor_did()) {
    socket_.stream()->hand_to_kernel();
    socket_.driver.stop();
  } else if ((use != Use::kPossible || meant_to_pass_on_ ||
              !left_to_other_holders(replace, deadline)) &&
             !hand_to_relay(replace)) {
    return;
  }
  socket_.offload.dispatch(&OffloadFsm::on_handed_over, IBWSD_REASON_UNSEEN_IO);
}

// Only one holder can have a stream that is not in the kernel. If the others keep their
// descriptors, they are the likelier users, and the new program gets a socket that fails.
bool Teardown::left_to_other_holders(const Replace& replace, Deadline deadline) {
  const auto alone = [&]() SOCKET_LOCKED {
    return !socket_.ownership.has_other_holders() || socket_.stream() == nullptr;
  };
  if (socket_.watchers.await(std::min(Clock::now(), deadline) + milliseconds(50), alone)) {
    return socket_.stream() == nullptr;
  }
  replace(PrivateFd(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)).get());
  socket_.spill.leave_for_next_owner();
  return true;
}

// For a stream that has no link and that the kernel cannot take over. With no `replace`, the
// program is done with it. False if another holder has taken it first.
bool Teardown::hand_to_relay(const Replace& replace) {
  if (!socket_.checkpointer.give_up()) {
    return false;
  }
  const auto substitute =
      start_relay(*socket_.stream(), socket_.anchor, static_cast<bool>(replace));
  socket_.anchor.forget_options();
  if (!substitute) {
    log(Level::kError, Part::kSocket, socket_.label(), ": reset, as ", substitute.error().message);
    socket_.anchor.reset();
  } else if (replace) {
    socket_.driver.unwatch_anchor();
    replace(substitute->get());
  }
  socket_.ownership.on_relayed();
  socket_.driver.stop();
  return true;
}

void Teardown::start_exit(ExitKind kind) {
  Progress::poll();
  const SocketUpdate update(socket_);
  // Set-up succeeds or fails by then.
  if (!await_held_sends((settings().cm_retry + 1) * kRequestTimeout)) {
    socket_.stream()->abort(ECONNRESET, IBWSD_REASON_SETUP_TIMED_OUT);
  }
  tell_end_before_leaving();
  transition(State::kExiting);
  socket_.watchers.announce();
  socket_.offload.dispatch(&OffloadFsm::on_obstacle, IBWSD_REASON_SHARED);
  socket_.strangers.before_leaving();
  const bool last = socket_.ownership.stop_holding();
  socket_.stats.on_exit(kind, last);
  if (last && kind == ExitKind::kExit && !closed()) {
    socket_.strangers.on_last_close();
  }
  if (Stream* stream = socket_.stream(); stream != nullptr && !closed()) {
    last ? stream->announce_exit(kind, socket_.anchor.lingers_zero())
         : socket_.ownership.start_yielding();
  }
}

void Teardown::finish_exit(Deadline deadline) {
  const SocketUpdate update(socket_);
  const auto done = [&]() SOCKET_LOCKED {
    return socket_.stream() == nullptr || socket_.anchor.fd() < 0 ||
           (!socket_.ownership.yielding() && socket_.stream()->delivered());
  };
  // A backlog waits for the peer's program, and this process must not.
  socket_.watchers.await(deadline, [&]() SOCKET_LOCKED {
    return done() || (socket_.link.get() == nullptr && !socket_.stream()->sender().drained());
  });
  if (done()) {
    return;
  }
  socket_.stream()->close_link();
  if (!await_link_end(Clock::now() + milliseconds(1000)) || done()) {
    return;
  }
  if (socket_.ownership.yielding()) {
    socket_.spill.leave_for_next_owner();
  } else if (hand_to_relay({})) {
    socket_.offload.dispatch(&OffloadFsm::on_handed_over, IBWSD_REASON_CLOSING);
  }
}

void Teardown::leave_link_for_late_send() {
  if (Stream* stream = socket_.stream(); stream != nullptr && stream->sender().on_link()) {
    stream->cancel_exit();
    stream->leave(IBWSD_REASON_CLOSING, false);
    await_link_end();
  }
}

void Teardown::cancel_exit() {
  const SocketUpdate update(socket_);
  if (closed()) {
    return;
  }
  transition(State::kOpen);
  socket_.ownership.hold_again();
  if (socket_.watchers.announce()) {
    socket_.ownership.acquire();
  }
  if (socket_.stream() != nullptr) {
    socket_.stream()->cancel_exit();
  }
}

}  // namespace ibwsd
