#include "provider/transport/shm/shm_peer.hpp"

#include <algorithm>

#include "provider/support/exposed_socket.hpp"
#include "provider/support/poll_now.hpp"

namespace ibwsd {
namespace {

Failure refusal(ibwsd_reason obstacle) {
  return make_error(ECONNREFUSED, ibwsd_reason_text(obstacle));
}

}  // namespace

Status ShmPeer::call(PrivateFd line) {
  role_ = Role::kServer;
  IBWSD_TRY(answer(std::move(line)));
  return greet();
}

Status ShmPeer::answer(PrivateFd line) {
  line_ = std::make_shared<const PrivateFd>(std::move(line));
  auto watch = IBWSD_TRY(
      EventLoop::Watch::start(context_.loop, line_->get(), EPOLLIN, [this] { read_line(); }));
  line_watch_ = std::move(watch);
  leave_if_idle();
  return {};
}

Status ShmPeer::make_channel(const SendChannel& send_channel) {
  const auto file = IBWSD_TRY(SharedMemory::create("ibwsd-channel", ShmChannel::kMemorySize));
  IBWSD_TRY(open_channel(file));
  Status sent = send_channel(file);
  if (!sent) {
    channel_.reset();
  }
  return sent;
}

Status ShmPeer::open_channel(const PrivateFd& file) {
  auto memory = IBWSD_TRY(SharedMemory::map(file, ShmChannel::kMemorySize));
  channel_ = context_.hub.add(std::move(memory), is_caller() ? 0 : 1, line_);
  return {};
}

bool ShmPeer::decline(uint32_t id) {
  if (channel_) {
    channel_->tell_closed(id);
  }
  return has_channel();
}

uint32_t ShmPeer::next_link_id() {
  do {
    ++last_id_;
  } while (last_id_ == 0 || has_link(last_id_));
  return last_id_;
}

Status ShmPeer::offer_link(uint32_t id, const std::shared_ptr<TransportUser>& user,
                           const char* route, const SendOffer& send_offer, Claims claims) {
  const Secrets secrets = IBWSD_TRY(fresh_secrets());
  const auto file = IBWSD_TRY(SharedMemory::create(
      "ibwsd-link",
      std::max(ShmLink::kMappedSize, SharedMemory::largest_up_to(ShmLink::kMemorySize))));
  IBWSD_TRY(attach(id, file, user, secrets, route, std::move(claims)));
  Status sent = send_offer(secrets.own_challenge, file);
  if (!sent) {
    end(id);
  }
  return sent;
}

Status ShmPeer::take_link(uint32_t id, const std::shared_ptr<TransportUser>& user,
                          const char* route, const Token& challenge, const PrivateFd& file,
                          Claims claims) {
  const Secrets secrets = IBWSD_TRY(fresh_secrets(challenge));
  return attach(id, file, user, secrets, route, std::move(claims));
}

void ShmPeer::read_line() {
  constexpr int kMostAtOnce = 32;
  for (int count = 0; count < kMostAtOnce; ++count) {
    std::array<std::byte, 128> bytes{};
    FdMessage received = receive(bytes);
    if (received.size < 0 && errno == EAGAIN) {
      return;
    }
    // A wake-up is lost if the line is full, so any message counts as one.
    if (channel_) {
      context_.hub.on_woken(*channel_);
    }
    if (!take_message(std::move(received), bytes)) {
      return hang_up();
    }
  }
}

bool ShmPeer::take_message(FdMessage received, std::span<const std::byte> bytes) {
  std::vector<PrivateFd>& passed = received.descriptors;
  if (received.size <= 0 || passed.size() > kMostPassed) {
    return false;
  }
  const bool is_wake_up = channel_ && received.size == 1;
  if (is_wake_up && passed.empty()) {
    return true;
  }
  // A descriptor is dropped on the way if this process has no room for it.
  passed.resize(kMostPassed);
  const bool is_sound =
      is_wake_up ? channel_->adopt_wake_socket(std::to_integer<int>(bytes[0]), std::move(passed[0]))
                 : on_message(bytes.first(received.size), passed);
  // A descriptor that nothing takes may cost a LingerLimit's time, so it is the peer's last.
  return is_sound && std::ranges::none_of(passed, &PrivateFd::is_exposed);
}

void ShmPeer::hang_up() {
  line_watch_.reset();
  if (channel_) {
    // The channel keeps the line open until its links have ended.
    stop_receiving(line());
    context_.hub.on_peer_gone(*channel_);
  }
  line_.reset();
  leave_if_idle();
}

void ShmPeer::stop_reading() {
  drop_new_messages(line(), true);
  while (connected() && has_input(line())) {
    read_line();
  }
}

// A wake-up may have been dropped.
void ShmPeer::resume_reading() {
  if (connected()) {
    drop_new_messages(line(), false);
    context_.hub.on_woken(*channel_);
  }
}

Status ShmPeer::require_no_obstacle(TransportUser& user) {
  const ibwsd_reason obstacle = user.obstacle();
  return obstacle == IBWSD_REASON_NONE ? Status() : refusal(obstacle);
}

Status ShmPeer::attach(uint32_t id, const PrivateFd& file,
                       const std::shared_ptr<TransportUser>& user, const Secrets& secrets,
                       const char* route, Claims claims) {
  IBWSD_TRY(channel_ ? Status() : make_error(EBADMSG, "the peer has sent no channel"));
  IBWSD_TRY(user ? Status() : refusal(IBWSD_REASON_CLOSING));
  auto memory = IBWSD_TRY(SharedMemory::map(file, ShmLink::kMappedSize));
  // A peer stays while it has a link.
  const auto on_end = [this, id] {
    context_.loop.post([weak = weak_from_this(), id] {
      if (const auto self = weak.lock()) {
        self->end(id);
      }
    });
  };
  auto link = std::make_unique<ShmLink>(context_.hub, channel_, id, std::move(memory), *user,
                                        on_end, std::move(claims));
  const ibwsd_reason obstacle = user->handle(LinkUp{*link, secrets, route});
  if (obstacle != IBWSD_REASON_NONE) {
    // A socket acts on its obstacle only when it is asked for it.
    IBWSD_TRY(require_no_obstacle(*user));
    return refusal(obstacle);
  }
  Entry& entry = entries_.try_emplace(id, context_.loop).first->second;
  entry.user = user;
  entry.link = std::move(link);
  // Each token waits behind all that TCP has queued.
  entry.proof_timer.set(std::chrono::minutes(2),
                        [&waiting = *user] { waiting.handle(ProofTimedOut{}); });
  idle_timer_.cancel();
  return {};
}

void ShmPeer::end(uint32_t id) {
  if (const auto entry = entries_.extract(id)) {
    entry.mapped().link->stop();
    entry.mapped().user->handle(LinkClosed{IBWSD_REASON_PEER_LEFT});
    leave_if_idle();
  }
}

// The caller hangs up first, so that no offer is on its way then.
void ShmPeer::leave_if_idle() {
  if (entries_.empty()) {
    idle_timer_.set(std::chrono::seconds(connected() ? (is_caller() ? 2 : 4) : 0),
                    context_.on_done);
  }
}

}  // namespace ibwsd
