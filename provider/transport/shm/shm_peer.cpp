#include "provider/transport/shm/shm_peer.hpp"

#include <unistd.h>

#include "provider/support/local_socket.hpp"
#include "provider/support/log.hpp"
#include "provider/support/socket_owner.hpp"
#include "provider/transport/transport.hpp"

namespace ibwsd {
namespace {

constexpr int kCallerSide = 0;

Failure refusal(ibwsd_reason obstacle) {
  return make_error(ECONNREFUSED, ibwsd_reason_text(obstacle));
}

}  // namespace

Status ShmPeer::call(PrivateFd line) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return system_error("socketpair", errno);
  }
  PrivateFd own_end(ends[0]);
  const PrivateFd peer_end(ends[1]);
  const auto file = IBWSD_TRY(SharedMemory::create("ibwsd-channel", ShmChannel::kMemorySize));
  IBWSD_TRY(open_channel(file, kCallerSide, std::move(own_end)));
  if (!send_with_fds(line.get(), std::array{std::byte{kWireVersion}},
                     {file.get(), peer_end.get()})) {
    return system_error("greeting the peer's process", errno);
  }
  return answer(std::move(line));
}

Status ShmPeer::answer(PrivateFd line) {
  auto watched = IBWSD_TRY(
      EventLoop::Watched::start(context_.loop, std::move(line), EPOLLIN, [this] { read_line(); }));
  line_.emplace(std::move(watched));
  leave_if_idle();
  return {};
}

Status ShmPeer::open_channel(const PrivateFd& file, int side, PrivateFd wake_socket) {
  auto memory = IBWSD_TRY(SharedMemory::map(file, ShmChannel::kMemorySize));
  auto channel = IBWSD_TRY(context_.hub.add(std::move(memory), side, std::move(wake_socket)));
  channel_ = std::move(channel);
  return {};
}

Status ShmPeer::offer(const std::shared_ptr<TransportUser>& user, const FlowKey& flow) {
  do {
    ++last_id_;
  } while (last_id_ == 0 || entries_.contains(last_id_));
  const Secrets secrets = IBWSD_TRY(fresh_secrets());
  const Offer offer{flow, last_id_, secrets.own_challenge};
  const auto file = IBWSD_TRY(SharedMemory::create(
      "ibwsd-link",
      std::max(ShmLink::kMappedSize, SharedMemory::largest_up_to(ShmLink::kMemorySize))));
  Status offered = attach(offer.link, file, user, secrets);
  const PrivateFd ownership_fd = user->ownership_fd();
  const auto send_with = [&](std::initializer_list<int> descriptors) {
    return send_with_fds(line_->fd.get(), encode(offer), descriptors);
  };
  if (offered &&
      !(ownership_fd ? send_with({file.get(), ownership_fd.get()}) : send_with({file.get()}))) {
    offered = system_error("offering the link", errno);
    end(offer.link);
  }
  return offered;
}

void ShmPeer::read_line() {
  constexpr int kMostAtOnce = 32;
  for (int count = 0; count < kMostAtOnce; ++count) {
    std::array<std::byte, 128> bytes{};
    FdMessage received = receive_with_fds(line_->fd.get(), bytes);
    if (received.size < 0 && errno == EAGAIN) {
      return;
    }
    const auto offer = decode<Offer>(std::span(bytes).first(std::max<ssize_t>(received.size, 0)));
    // A descriptor is dropped on the way if this process has no room for it.
    received.descriptors.resize(kMostPassed);
    if (channel_ && channel_->side() != kCallerSide && offer && !entries_.contains(offer->link)) {
      if (const Status taken = on_offer(*offer, received.descriptors[0], received.descriptors[1]);
          !taken) {
        log(Level::kInfo, Part::kSetup, offer->flow.ends.text(),
            ": declined shared memory: ", taken.error().message);
        channel_->tell_closed(offer->link);
      }
    } else if (channel_ || received.size != 1 ||
               !open_channel(received.descriptors[0], 1 - kCallerSide,
                             std::move(received.descriptors[1]))) {
      line_.reset();
      return leave_if_idle();
    }
  }
}

Status ShmPeer::on_offer(const Offer& offer, const PrivateFd& file, const PrivateFd& ownership_fd) {
  const std::shared_ptr<TransportUser> user = context_.listener.find(offer.flow);
  if (!user) {
    return refusal(IBWSD_REASON_CLOSING);
  }
  if (!may_hold_other_end(offer.flow, ownership_fd)) {
    return make_error(EACCES, "it comes from a user who does not hold the peer's socket");
  }
  const Result<Secrets> secrets = fresh_secrets(offer.challenge);
  Status attached = secrets ? attach(offer.link, file, user, *secrets) : Failure(secrets.error());
  if (attached) {
    user->handle(LinkReady{});
  }
  return attached;
}

// The client writes its token first, and a server that did not ask for it would read it as data.
bool ShmPeer::may_hold_other_end(const FlowKey& flow, const PrivateFd& ownership_fd) const {
  const std::optional<uid_t> user = user_of_peer(line_->fd.get());
  return user && (*user == 0 || *user == geteuid() ||
                  holds_socket(*user, ownership_fd, {flow.ends.peer, flow.ends.local}));
}

Status ShmPeer::attach(uint32_t id, const PrivateFd& file,
                       const std::shared_ptr<TransportUser>& user, const Secrets& secrets) {
  if (const ibwsd_reason obstacle = user->obstacle(); obstacle != IBWSD_REASON_NONE) {
    return refusal(obstacle);
  }
  auto memory = IBWSD_TRY(SharedMemory::map(file, ShmLink::kMappedSize));
  // A peer stays while it has a link.
  auto link =
      std::make_unique<ShmLink>(context_.hub, channel_, id, std::move(memory), *user, [this, id] {
        context_.loop.post([weak = weak_from_this(), id] {
          if (const auto self = weak.lock()) {
            self->end(id);
          }
        });
      });
  const ibwsd_reason obstacle = user->handle(LinkUp{*link, secrets, "shared memory"});
  if (obstacle != IBWSD_REASON_NONE) {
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
    const bool called = channel_ && channel_->side() == kCallerSide;
    idle_timer_.set(std::chrono::seconds(line_ ? (called ? 2 : 4) : 0), context_.on_done);
  }
}

}  // namespace ibwsd
