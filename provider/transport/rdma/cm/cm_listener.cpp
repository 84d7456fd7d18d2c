#include "provider/transport/rdma/cm/cm_listener.hpp"

#include <linux/sockios.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

#include "provider/support/cancellation.hpp"
#include "provider/support/codec.hpp"
#include "provider/support/local_socket.hpp"
#include "provider/support/log.hpp"
#include "provider/transport/rdma/cm/cm_messages.hpp"

namespace ibwsd {
namespace {

using std::chrono::milliseconds;

// A follower's messages differ in their sizes.
constexpr size_t kRedirectRequestSize = 52;
constexpr size_t kHandOverSize = 1;
constexpr int kMostFollowers = 1024;

void redirect_fields(auto& codec, auto& redirect_request) {
  ends_fields(codec, redirect_request.ends);
  codec(redirect_request.rdma_port, redirect_request.refusal);
}

void send_redirect_request(int line, const RedirectRequest& redirect_request) {
  std::array<std::byte, kRedirectRequestSize> bytes{};
  Encoder encoder(bytes);
  redirect_fields(encoder, redirect_request);
  send(line, bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

// A forged redirect request can misdirect a request, which then fails its proof.
LocalName control_name_of(const ListenAddress& cm_listener, rdma_port_space space) {
  return LocalName::abstract(concat(space == RDMA_PS_TCP ? "ibwsd-cm-listener-" : "ibwsd-standby-",
                                    kWireVersion, "/", cm_listener.endpoint.text()));
}

PrivateFd await_descriptor(int line, Deadline deadline) {
  pollfd entry{line, POLLIN, 0};
  const timespec patience = to_timespec(time_left(deadline));
  ppoll(&entry, 1, &patience, nullptr);
  std::array<std::byte, kHandOverSize> content{};
  FdMessage received = receive_with_fds(line, content);
  return received.descriptors.empty() ? PrivateFd() : std::move(received.descriptors.front());
}

// A holder that is on its way out lets go of the control socket and the port one after the other.
bool may_pass(const Error& error) {
  return error.code == EADDRINUSE || error.code == EADDRNOTAVAIL || error.code == ECONNREFUSED;
}

}  // namespace

void CmListener::attend() {
  constexpr int kMostFailures = 10;
  if (state_ != State::kVacant) {
    return;
  }
  retry_.cancel();
  const Status attended = hold_or_follow();
  if (attended) {
    failures_ = 0;
    return;
  }
  log(Level::kDebug, Part::kSetup, attended.error().message);
  if (may_pass(attended.error()) && failures_ < kMostFailures) {
    retry_.set(milliseconds(1 << failures_++), [this] { attend(); });
  }
}

Status CmListener::hold_or_follow() {
  PrivateFd control_socket = control_name_of(address_, space_).bind();
  return control_socket ? hold(std::move(control_socket)) : follow();
}

Status CmListener::hold(PrivateFd control_socket) {
  auto listener = IBWSD_TRY(RequestListener::open(
      channel_, host_, {address_.endpoint.to_sockaddr(), address_.ipv6_only, space_},
      handlers_.on_request));
  if (listen(control_socket.get(), kMostFollowers) != 0) {
    return system_error("opening a CM listener's control socket", errno);
  }
  auto line = IBWSD_TRY(Line::start(loop_, std::move(control_socket), EPOLLIN | EPOLLET,
                                    [this] { admit_followers(); }));
  listener_ = std::move(listener);
  line_.emplace(std::move(line));
  state_ = State::kHeld;
  return {};
}

Status CmListener::follow() {
  PrivateFd socket = control_name_of(address_, space_).connect();
  if (!socket) {
    return make_error(ECONNREFUSED,
                      concat("nobody answers at the CM listener of ", address_.endpoint.text()));
  }
  auto line =
      IBWSD_TRY(Line::start(loop_, std::move(socket), EPOLLRDHUP, [this] { on_holder_gone(); }));
  line_.emplace(std::move(line));
  followed_at_ = Clock::now();
  state_ = State::kFollowing;
  return {};
}

// At once, unless holders keep hanging up.
void CmListener::on_holder_gone() {
  constexpr int kMostInARow = 64;
  constexpr milliseconds kBrief(100);
  step_down();
  brief_holders_ = Clock::now() < followed_at_ + kBrief ? brief_holders_ + 1 : 0;
  if (brief_holders_ < kMostInARow) {
    attend();
  } else {
    retry_.set(kBrief, [this] { attend(); });
  }
}

void CmListener::step_down() {
  retry_.cancel();
  if (state_.exchange(State::kVacant) == State::kHeld) {
    handlers_.on_stepping_down();
  }
  listener_.reset();
  line_.reset();
  followers_.clear();
}

void CmListener::take() {
  const Deadline deadline = Clock::now() + milliseconds(200);
  for (bool asked = false; state_ != State::kHeld && Clock::now() < deadline;) {
    step_down();
    const Status attended = hold_or_follow();
    if (!attended && may_pass(attended.error())) {
      poll(nullptr, 0, 1);
      continue;
    }
    // If the holder changed after the request, a process with the same need has won.
    if (state_ != State::kFollowing || std::exchange(asked, true)) {
      break;
    }
    const std::array<std::byte, kHandOverSize> request{};
    send(line_->fd.get(), request.data(), request.size(), MSG_NOSIGNAL);
    if (PrivateFd control_socket = await_descriptor(line_->fd.get(), deadline)) {
      step_down();
      std::ignore = hold(std::move(control_socket));
    }
  }
  attend();
}

// The control socket itself is passed on, so that no other follower can come between.
void CmListener::hand_over(int follower) {
  listener_.reset();
  if (send_with_fds(follower, std::array<std::byte, kHandOverSize>{}, {line_->fd.get()})) {
    line_->fd.on_handed_over();
  }
  step_down();
  attend();
}

void CmListener::ask_for_redirect(const RedirectRequest& redirect_request) {
  attend();
  if (state_ == State::kFollowing) {
    unread_since_ = holder_has_unread() ? unread_since_ : Clock::now();
    // A request that finds the control socket full is made again later.
    send_redirect_request(line_->fd.get(), redirect_request);
  }
}

bool CmListener::holder_has_unread() const {
  int bytes = 0;
  return ioctl(line_->fd.get(), SIOCOUTQ, &bytes) == 0 && bytes > 0;
}

bool CmListener::holder_is_stalled() const {
  return state_ == State::kFollowing && holder_has_unread() &&
         Clock::now() >= unread_since_ + kFirstRedirectPeriod / 2;
}

void CmListener::tell_holder(const ListenAddress& address,
                             const RedirectRequest& redirect_request) {
  const NoCancellation no_cancellation;
  if (const PrivateFd line = control_name_of(address, RDMA_PS_TCP).connect()) {
    send_redirect_request(line.get(), redirect_request);
  }
}

void CmListener::admit_followers() {
  while (std::ssize(followers_) < kMostFollowers) {
    PrivateFd socket = accept_local(line_->fd.get());
    const int fd = socket.get();
    if (!socket) {
      return;
    }
    if (auto line = Line::start(loop_, std::move(socket), EPOLLIN, [this, fd] { read_from(fd); })) {
      followers_.emplace(fd, std::move(*line));
    }
  }
}

void CmListener::read_from(int follower) {
  constexpr int kMostAtOnce = 64;
  std::array<std::byte, kRedirectRequestSize> bytes{};
  for (int count = 0; count < kMostAtOnce; ++count) {
    const ssize_t size = receive_without_fds(follower, bytes);
    if (size < 0 && errno == EAGAIN) {
      return;
    }
    if (size == kHandOverSize && user_of_peer(follower) == 0U) {
      return hand_over(follower);
    }
    if (size != kRedirectRequestSize) {
      followers_.erase(follower);
      return admit_followers();
    }
    RedirectRequest redirect_request;
    Decoder decoder{std::span(bytes)};
    redirect_fields(decoder, redirect_request);
    if (decoder.ok()) {
      handlers_.on_redirect_request(redirect_request);
    }
  }
}

}  // namespace ibwsd
