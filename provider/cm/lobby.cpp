#include "provider/cm/lobby.hpp"

#include <unistd.h>

#include <algorithm>

#include "provider/cm/acceptor.hpp"
#include "provider/cm/navigator.hpp"
#include "provider/cm/shared_key.hpp"
#include "provider/support/log.hpp"
#include "provider/support/rules.hpp"

namespace ibwsd {
namespace {

using Cause = Rejection::Cause;

constexpr int kLongestQueue = 4096;

}  // namespace

Door& Lobby::open_door(const DoorAddress& address, int backlog) {
  const Endpoint& at = address.endpoint;
  UsedDoor& used = doors_[at];
  if (!used.door) {
    used.door =
        std::make_unique<Door>(board_.channel(), board_.host(), address,
                               Door::Handlers{[this, at](CmEvent& event) { on_request(at, event); },
                                              [this](const Claim& claim) { on_claim(claim); },
                                              [this, at] { turn_away(at); }});
  }
  ++used.users;
  // The kernel queues one connection more than the backlog, and takes a negative one as the most.
  used.backlog = backlog < 0 ? kLongestQueue : std::min(backlog, kLongestQueue) + 1;
  has_doors_ = true;
  used.door->attend();
  return *used.door;
}

void Lobby::close_door(const DoorAddress& address) {
  const auto used = doors_.find(address.endpoint);
  if (used != doors_.end() && --used->second.users == 0) {
    used->second.door->step_down();
    doors_.erase(used);
    has_doors_ = !doors_.empty();
  }
}

void Lobby::leave_doors(bool even_for_good) {
  for (auto& [endpoint, used] : doors_) {
    if (even_for_good || !used.door->address().needs_privilege() || geteuid() == 0) {
      used.door->step_down();
    }
  }
}

// Their senders ask again in a moment, and then find the door's next holder.
void Lobby::turn_away(const Endpoint& door) {
  std::erase_if(waiting_, [&](const auto& entry) {
    if (entry.second.door == door) {
      reject(*entry.second.id, {Cause::kFull});
    }
    return entry.second.door == door;
  });
  anyone_waits_ = !waiting_.empty();
}

// A side door has no queue: its requests come by redirect, for sockets that are accepted already.
bool Lobby::has_room_at(const Endpoint& door) const {
  const auto held = doors_.find(door);
  const auto waits_there = [&](const auto& entry) { return entry.second.door == door; };
  return held != doors_.end() &&
         (std::ssize(waiting_) < held->second.backlog ||
          std::count_if(waiting_.begin(), waiting_.end(), waits_there) < held->second.backlog);
}

void Lobby::claim(const DoorAddress& address, const Ends& ends) {
  const auto used = doors_.find(address.endpoint);
  if (used == doors_.end()) {
    return;
  }
  const Endpoint local = ends.local.with_port(0);
  auto side_door = side_doors_.find(local);
  if (side_door == side_doors_.end()) {
    auto id = RequestListener::open(board_.channel(), board_.host(), local.to_sockaddr(), false,
                                    [this, local](CmEvent& event) { on_request(local, event); });
    if (!id) {
      log(Level::kWarning, Part::kSetup, id.error().message);
      return;
    }
    side_door = side_doors_.emplace(local, std::move(*id)).first;
  }
  used->second.door->send_claim({ends, side_door->second->port()});
}

void Lobby::on_claim(const Claim& claim) {
  if (claims_.size() < kLongestQueue || claims_.contains(claim.ends)) {
    Redirect& redirect = claims_.try_emplace(claim.ends, board_.loop()).first->second;
    redirect.rdma_port = claim.rdma_port;
    redirect.used = false;
    redirect.expiry.set(2 * kRequestTimeout, [this, ends = claim.ends] { claims_.erase(ends); });
    fetch(claim.ends);
  }
}

void Lobby::expect(const Ends& ends, std::weak_ptr<Connection> connection) {
  const Connection* raw = connection.lock().get();
  {
    const Guard guard(mutex_);
    accepted_[ends] = {raw, std::move(connection)};
  }
  if (anyone_waits_) {
    board_.loop().post([this, ends] { fetch(ends); });
  }
}

void Lobby::forget(const Ends& ends, const Connection& connection) {
  const Guard guard(mutex_);
  const auto found = accepted_.find(ends);
  if (found != accepted_.end() && found->second.first == &connection) {
    accepted_.erase(found);
  }
}

void Lobby::on_request(const Endpoint& door, CmEvent& event) {
  const rdma_addr& addresses = event.request->get()->route.addr;
  const auto local = Endpoint::from(addresses.src_storage);
  const auto peer = Endpoint::from(addresses.dst_storage);
  const auto request = decode_request(event.private_data);
  if (!request || !local || !peer) {
    log(Level::kInfo, Part::kSetup, "rejected a request from ", peer ? peer->text() : "?", ": ",
        request ? "it has no IP address" : request.error().message);
    const bool other_version = !request && request.error().code == EPROTONOSUPPORT;
    reject(*event.request, other_version ? Rejection{Cause::kVersion, kWireVersion}
                                         : Rejection{Cause::kDeclined, IBWSD_REASON_PLAIN_PEER});
    return;
  }

  // The addresses are the connection manager's, so a request from elsewhere matches no socket.
  const Ends ends{local->with_port(request->server_port), peer->with_port(request->client_port)};
  // Without a key here, a client that has one refuses the reply.
  const Token seal = seal_of(*request, {ends.peer, ends.local});
  if (request->spare || (seal != Token{} && !same_secret(seal, request->seal))) {
    log(Level::kWarning, Part::kSetup, "rejected a request from ", peer->text(),
        ": it is not sealed with this host's IBWSD_KEY_FILE");
    reject(*event.request, {Cause::kDeclined, IBWSD_REASON_WRONG_KEY});
    return;
  }
  if (rules().leave_out(ends.peer, ends.local.port)) {
    reject(*event.request, {Cause::kDeclined, IBWSD_REASON_RULES});
    return;
  }
  if (waiting_.contains(ends)) {
    reject(*event.request, {Cause::kDuplicate});
    return;
  }
  // Set first: a socket that is accepted during answer() must find the request.
  anyone_waits_ = true;
  Waiting waiting{std::move(event.request), *request, door};
  if (answer(ends, waiting)) {
    anyone_waits_ = !waiting_.empty();
    return;
  }
  if (!has_room_at(door)) {
    reject(*waiting.id, {Cause::kFull});
    anyone_waits_ = !waiting_.empty();
    return;
  }
  waiting.id->set_handler([this, ends](const CmEvent& /*given_up*/) { stop_waiting(ends); });
  waiting.expiry = std::make_unique<EventLoop::Timer>(board_.loop());
  waiting.expiry->set(2 * kRequestTimeout, [this, ends] { stop_waiting(ends); });
  waiting_.emplace(ends, std::move(waiting));
}

void Lobby::stop_waiting(const Ends& ends) {
  waiting_.erase(ends);
  anyone_waits_ = !waiting_.empty();
}

void Lobby::fetch(const Ends& ends) {
  const auto found = waiting_.find(ends);
  if (found != waiting_.end() && answer(ends, found->second)) {
    stop_waiting(ends);
  }
}

bool Lobby::answer(const Ends& ends, Waiting& waiting) {
  Lock lock(mutex_);
  const auto found = accepted_.find(ends);
  const auto connection = found != accepted_.end() ? found->second.second.lock() : nullptr;
  lock.unlock();

  const Navigator* navigator = connection ? board_.navigator_of(*connection) : nullptr;
  if (connection &&
      ((navigator != nullptr && navigator->busy()) || !connection->held_elsewhere())) {
    board_.navigator_for(connection).on_door_request(std::move(waiting.id), waiting.request);
    return true;
  }
  const auto claim = claims_.find(ends);
  if (claim == claims_.end()) {
    return false;
  }
  Redirect& redirect = claim->second;
  reject(*waiting.id, {Cause::kRedirect, redirect.rdma_port});
  // The client may fork before it follows, and its heir asks before the claim is made again.
  if (!std::exchange(redirect.used, true)) {
    redirect.expiry.set(kFirstClaimPeriod, [this, ends] { claims_.erase(ends); });
  }
  return true;
}

}  // namespace ibwsd
