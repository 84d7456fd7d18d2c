#include "provider/cm/neighbour.hpp"

#include <unistd.h>

#include "provider/socket/connection.hpp"
#include "provider/support/local_socket.hpp"
#include "provider/support/log.hpp"
#include "provider/support/socket_owner.hpp"

namespace ibwsd {
namespace {

constexpr int kCallerSide = 0;

Error refusal(ibwsd_reason obstacle) {
  return {ECONNREFUSED, ibwsd_reason_text(obstacle)};
}

}  // namespace

Status Neighbour::call(PrivateFd line) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return system_error("socketpair", errno);
  }
  PrivateFd own_bell(ends[0]);
  const PrivateFd peer_bell(ends[1]);
  const auto file = SharedMemory::create("ibwsd-channel", ShmChannel::kMemorySize);
  if (!file) {
    return file.error();
  }
  if (Status opened = open_channel(*file, kCallerSide, std::move(own_bell)); !opened) {
    return opened;
  }
  if (!send_parcel(line.get(), std::array{std::byte{kWireVersion}},
                   {file->get(), peer_bell.get()})) {
    return system_error("greeting the peer's process", errno);
  }
  return answer(std::move(line));
}

Status Neighbour::answer(PrivateFd line) {
  auto watched =
      EventLoop::Watched::start(context_.loop, std::move(line), EPOLLIN, [this] { read_line(); });
  if (!watched) {
    return watched.error();
  }
  line_.emplace(std::move(*watched));
  leave_if_idle();
  return kOk;
}

Status Neighbour::open_channel(const PrivateFd& file, int side, PrivateFd bell) {
  auto memory = SharedMemory::map(file, ShmChannel::kMemorySize);
  if (!memory) {
    return memory.error();
  }
  auto channel = context_.hub.add(std::move(*memory), side, std::move(bell));
  if (!channel) {
    return channel.error();
  }
  channel_ = std::move(*channel);
  return kOk;
}

Status Neighbour::offer(const std::shared_ptr<Connection>& connection, const Venue& venue) {
  do {
    ++last_id_;
  } while (last_id_ == 0 || sessions_.contains(last_id_));
  const Result<Secrets> secrets = fresh_secrets();
  if (!secrets) {
    return secrets.error();
  }
  const Offer offer{venue, last_id_, secrets->own_challenge};
  const auto file = SharedMemory::create("ibwsd-link", ShmLink::kMemorySize);
  if (!file) {
    return file.error();
  }
  Status offered = attach(offer.link, *file, connection, *secrets);
  const PrivateFd deed = connection->deed();
  const auto send_with = [&](std::initializer_list<int> descriptors) {
    return send_parcel(line_->fd.get(), encode(offer), descriptors);
  };
  if (offered && !(deed ? send_with({file->get(), deed.get()}) : send_with({file->get()}))) {
    offered = system_error("offering the link", errno);
    end(offer.link);
  }
  return offered;
}

void Neighbour::read_line() {
  constexpr int kMostAtOnce = 32;
  for (int count = 0; count < kMostAtOnce; ++count) {
    std::array<std::byte, 128> bytes{};
    Parcel parcel = receive_parcel(line_->fd.get(), bytes);
    if (parcel.size < 0 && errno == EAGAIN) {
      return;
    }
    const auto offer = decode_offer(std::span(bytes).first(std::max<ssize_t>(parcel.size, 0)));
    // A descriptor is dropped on the way if this process has no room for it.
    parcel.descriptors.resize(kMostPassed);
    if (channel_ && channel_->side() != kCallerSide && offer && !sessions_.contains(offer->link)) {
      if (const Status taken = on_offer(*offer, parcel.descriptors[0], parcel.descriptors[1]);
          !taken) {
        log(Level::kInfo, Part::kSetup, offer->venue.ends.local.text(), " > ",
            offer->venue.ends.peer.text(), ": declined shared memory: ", taken.error().message);
        channel_->tell_closed(offer->link);
      }
    } else if (channel_ || parcel.size != 1 ||
               !open_channel(parcel.descriptors[0], 1 - kCallerSide,
                             std::move(parcel.descriptors[1]))) {
      line_.reset();
      return leave_if_idle();
    }
  }
}

Status Neighbour::on_offer(const Offer& offer, const PrivateFd& file, const PrivateFd& deed) {
  const std::shared_ptr<Connection> connection = context_.reception.find(offer.venue);
  if (!connection) {
    return refusal(IBWSD_REASON_CLOSING);
  }
  if (!may_hold_other_end(offer.venue, deed)) {
    return Error{EACCES, "it comes from a user who does not hold the peer's socket"};
  }
  const Result<Secrets> secrets = fresh_secrets(offer.challenge);
  Status attached = secrets ? attach(offer.link, file, connection, *secrets) : secrets.error();
  if (attached) {
    connection->start_proof();
  }
  return attached;
}

// The client writes its token first, and a server that did not ask for it would read it as data.
bool Neighbour::may_hold_other_end(const Venue& venue, const PrivateFd& deed) const {
  const std::optional<uid_t> user = user_of_peer(line_->fd.get());
  return user && (*user == 0 || *user == geteuid() ||
                  holds_socket(*user, deed, {venue.ends.peer, venue.ends.local}));
}

Status Neighbour::attach(uint32_t id, const PrivateFd& file,
                         const std::shared_ptr<Connection>& connection, const Secrets& secrets) {
  if (const ibwsd_reason obstacle = connection->obstacle(); obstacle != IBWSD_REASON_NONE) {
    return refusal(obstacle);
  }
  auto memory = SharedMemory::map(file, ShmLink::kMemorySize);
  if (!memory) {
    return memory.error();
  }
  // A neighbour stays while it has a session.
  auto link = std::make_unique<ShmLink>(context_.hub, channel_, id, std::move(*memory), *connection,
                                        [this, id] {
                                          context_.loop.post([weak = weak_from_this(), id] {
                                            if (const auto self = weak.lock()) {
                                              self->end(id);
                                            }
                                          });
                                        });
  const ibwsd_reason obstacle = connection->attach(*link, secrets, "shared memory");
  if (obstacle != IBWSD_REASON_NONE) {
    return refusal(obstacle);
  }
  Session& session = sessions_.try_emplace(id, context_.loop).first->second;
  session.connection = connection;
  session.link = std::move(link);
  // Each token waits behind all that TCP has queued.
  session.proof_timer.set(std::chrono::minutes(2), [&waiting = *connection] {
    if (!waiting.offloaded()) {
      waiting.leave(IBWSD_REASON_PROOF_FAILED);
    }
  });
  idle_timer_.cancel();
  return kOk;
}

void Neighbour::end(uint32_t id) {
  if (const auto entry = sessions_.extract(id)) {
    entry.mapped().link->stop();
    entry.mapped().connection->detach(IBWSD_REASON_PEER_LEFT, "", false, 0);
    leave_if_idle();
  }
}

// The caller hangs up first, so that no offer is on its way then.
void Neighbour::leave_if_idle() {
  if (sessions_.empty()) {
    const bool called = channel_ && channel_->side() == kCallerSide;
    idle_timer_.set(std::chrono::seconds(line_ ? (called ? 2 : 4) : 0), context_.on_done);
  }
}

}  // namespace ibwsd
