// A connection's way from the anchor to a link and back. navigator_failover.cpp has the rest.
#include "provider/cm/navigator.hpp"

#include <bit>

#include "provider/cm/acceptor.hpp"

namespace ibwsd {

using Cause = Rejection::Cause;
using Kind = Ending::Kind;

Navigator::Navigator(Switchboard& board, std::shared_ptr<Connection> connection)
    : board_(board),
      connection_(std::move(connection)),
      is_client_(connection_->role() == Role::kClient),
      book_(std::bind_front(&Adapters::rail_up, &board.adapters())) {}

// The two IP addresses stand for every path between the hosts.
RailPair Navigator::hosts() const {
  const Ends ends = connection_->ends().value_or(Ends{});
  const auto name = [](const Endpoint& end) {
    auto gid = std::bit_cast<Gid>(end.address);
    // No rail has a multicast address, so this cannot be mistaken for one.
    gid.guid.back() ^= std::exchange(gid.prefix.front(), 0xff);
    return gid;
  };
  return {name(ends.local), name(ends.peer)};
}

DeskCall Navigator::desk_call(const RailPair& rails) const {
  return {rails, book_.fabric(), book_.peer_port(), pass_, book_.peer_pass()};
}

void Navigator::offload() {
  if (active_ || clearance_) {
    return;
  }
  if (troubled_at_ && !std::exchange(cleared_, false)) {
    board_.quarantine().on_broken(hosts(), *troubled_at_);
    await_clearance();
    review();
  } else {
    start_calling();
  }
}

void Navigator::await_clearance() {
  clearance_ = board_.quarantine().when_clear(hosts(), [this] {
    clearance_.reset();
    cleared_ = connection_->wait_for_use_if_shared();
    if (!cleared_) {
      start_calling();
    }
  });
}

void Navigator::start_calling() {
  const auto pairs = book_.known() ? book_.ranked({}, false) : std::vector<RailPair>();
  untried_.assign(pairs.begin(), pairs.end());
  call_next();
  review();
}

// The desk comes first, since the door may be gone, or on the rail that failed.
void Navigator::call_next() {
  const auto connector = std::make_shared<Connector>(board_, *this, connection_);
  active_ = connector;
  at_desk_ = !untried_.empty();
  if (at_desk_) {
    const RailPair rails = untried_.front();
    untried_.pop_front();
    connector->call_at_desk(desk_call(rails));
  } else {
    connector->call_at_door(book_.known() ? 1 : settings().cm_retry);
  }
}

void Navigator::on_door_request(std::unique_ptr<CmId> id, const Request& request) {
  accept_first(std::move(id), request, std::nullopt);
}

void Navigator::on_desk_request(std::unique_ptr<CmId> id, const Request& request) {
  if (!book_.known() || (is_client_ && !request.spare)) {
    reject(*id, {Cause::kDeclined, IBWSD_REASON_PEER_LEFT});
  } else if (request.spare) {
    accept_spare(std::move(id), request);
  } else {
    accept_first(std::move(id), request, book_.peer_pass());
  }
}

void Navigator::accept_first(std::unique_ptr<CmId> id, const Request& request,
                             const std::optional<Token>& pass) {
  if (active_) {
    active_->contest();
    return reject(*id, {carrying_ ? Cause::kStale : Cause::kDuplicate});
  }
  const ibwsd_reason obstacle = connection_->obstacle();
  if (obstacle != IBWSD_REASON_NONE) {
    reject(*id, rejection_for(*connection_, obstacle));
    return retire_if_done(obstacle);
  }
  const auto acceptor = std::make_shared<Acceptor>(board_, *this, connection_);
  active_ = acceptor;
  acceptor->start(std::move(id), request, pass);
}

void Navigator::on_ended(Session& session, const Ending& ending) {
  if (&session == spare_.get()) {
    on_spare_ended(ending);
  } else if (!session.attached()) {
    on_set_up_failed(ending);
  } else if ((ending.kind == Kind::kFault || connection_->moving()) && book_.known() && carrying_ &&
             connection_->lose_link()) {
    on_link_lost(ending);
  } else {
    fall_back(ending);
  }
}

void Navigator::on_set_up_failed(const Ending& ending) {
  std::exchange(active_, nullptr)->hang_up(ending.reason);
  // A socket that another process had taken may be back by now, which is no fault of the path's.
  const ibwsd_reason obstacle =
      ending.reason == IBWSD_REASON_SHARED ? ending.reason : connection_->obstacle();
  if (!is_client_ || obstacle != IBWSD_REASON_NONE) {
    return retire_if_done(obstacle);
  }
  if (at_desk_) {
    if (ending.kind == Kind::kFinal) {
      book_.forget_peer();
      untried_.clear();
    }
    return call_next();
  }
  if ((ending.kind == Kind::kFinal && !book_.known()) || settings().no_ipoib) {
    // The path did its part, and others may be waiting to hear that.
    board_.quarantine().on_worked(hosts());
    connection_->give_up(ending.reason, ending.detail);
    return retire();
  }
  connection_->postpone(ending.reason, ending.detail);
  troubled_at_ = Clock::now();
  board_.quarantine().on_missed(hosts());
  await_clearance();
}

void Navigator::review() {
  if (retired_) {
    return;
  }
  if (!active_) {
    return retire_if_done(connection_->obstacle());
  }
  if (!active_->attached()) {
    if (const ibwsd_reason obstacle = connection_->obstacle(); obstacle != IBWSD_REASON_NONE) {
      active_->end({obstacle, Kind::kFinal});
    }
    return;
  }
  if (active_->ended() || !connection_->offloaded() || connection_->moving()) {
    return;
  }
  on_paths_changed();
  if (!std::exchange(carrying_, true)) {
    on_carrying();
  } else if (!former_.empty()) {
    for (const auto& session : std::exchange(former_, {})) {
      session->hang_up(IBWSD_REASON_PEER_LEFT);
    }
    if (std::exchange(search_, std::nullopt)) {
      board_.note_rescue();
    }
    patience_.cancel();
    // What was said on the last link may have been lost with it.
    tell_rails(true);
  }
  active_->keep_alive();
  plan();
}

void Navigator::on_carrying() {
  if (std::exchange(troubled_at_, std::nullopt)) {
    board_.quarantine().on_worked(hosts());
  }
  if (!book_.has_own()) {
    // Without a pass the peer is told of no rail, and a fault leads to the kernel.
    const Result<Token> pass = random_token();
    if (!pass) {
      return;
    }
    pass_ = *pass;
    const Route& route = active_->first_route();
    book_.set_own(board_.adapters().rails_beside(active_->device(), route, RailMessage::kMostRails),
                  {route.path.local_lid != 0, route.path.pkey});
    board_.desk().add(pass_, *this);
  }
  tell_rails(true);
}

void Navigator::tell_rails(bool everything) {
  const uint16_t port = board_.desk().port(book_.fabric().infiniband);
  for (const RailMessage& message : book_.news({.port = port, .pass = pass_}, everything)) {
    active_->tell(message, !everything);
  }
}

void Navigator::on_rail_message(const RailMessage& message) {
  if (connection_->offloaded()) {
    book_.learn(message);
    review();
  }
}

void Navigator::on_rails_changed(bool one_came_up) {
  if (retired_) {
    return;
  }
  if (!carrying_) {
    if (one_came_up && troubled_at_ && is_client_) {
      board_.quarantine().on_new_chance(hosts());
    }
  } else if (!lost()) {
    on_paths_changed();
    tell_rails(false);
    plan();
  } else if (one_came_up && !spare_) {
    start_round();
  }
}

void Navigator::on_close_asked(Session& session) {
  if (&session == active_.get()) {
    fall_back({search_ ? IBWSD_REASON_LINK_FAILED : IBWSD_REASON_PEER_LEFT, Kind::kFinal,
               search_ ? search_->detail : ""});
  }
}

void Navigator::fall_back(const Ending& ending) {
  active_->halt();
  const bool troubled = connection_->detach(ending.reason, ending.detail,
                                            ending.kind == Kind::kFault, active_->migrations());
  former_.push_back(std::exchange(active_, nullptr));
  for (const auto& session : std::exchange(former_, {})) {
    session->hang_up(ending.reason);
  }
  drop_spare();
  if (troubled && troubled_at_ && is_client_) {
    board_.quarantine().on_missed(hosts());
  }
  troubled_at_ = troubled ? std::optional(Clock::now()) : std::nullopt;
  if (!troubled) {
    // One end has passed the socket on, and the next link is another process's.
    book_.forget_peer();
  }
  carrying_ = false;
  search_.reset();
  untried_.clear();
  wish_for({});
  pause_.cancel();
  patience_.cancel();
  retire_if_done(connection_->obstacle());
}

void Navigator::retire_if_done(ibwsd_reason obstacle) {
  if (obstacle != IBWSD_REASON_NONE && obstacle != IBWSD_REASON_SETTING_UP) {
    connection_->give_up(obstacle, "");
    retire();
  } else if (!is_client_ && !book_.known()) {
    retire();
  }
}

void Navigator::retire() {
  retired_ = true;
  clearance_.reset();
  board_.desk().remove(pass_);
  board_.remove(*connection_);
}

// Not at once: to describe a queue pair is to ask its adapter, which may bring more changes.
void Navigator::on_paths_changed() {
  if (std::exchange(report_due_, true)) {
    return;
  }
  board_.loop().post([&board = board_, connection = connection_] {
    if (Navigator* self = board.navigator_of(*connection)) {
      ibwsd_info info{};
      self->describe(info);
      self->report_due_ = false;
      connection->report_paths(info);
    }
  });
}

void Navigator::describe(ibwsd_info& info) {
  if (active_ && active_->attached()) {
    active_->describe(info);
  }
  if (spare_ && spare_->established()) {
    spare_->describe(info.standby);
  }
}

}  // namespace ibwsd
