// A connection's way from the anchor to a link and back. navigator_failover.cpp has the rest.
#include "provider/transport/rdma/path/path_manager.hpp"

#include <bit>

#include "provider/transport/rdma/cm/acceptor.hpp"

namespace ibwsd {

using Cause = Rejection::Cause;
using Kind = Ending::Kind;

PathManager::PathManager(CmContext& context, std::shared_ptr<Connection> connection)
    : context_(context),
      connection_(std::move(connection)),
      is_client_(connection_->role() == Role::kClient),
      rails_(std::bind_front(&Adapters::rail_up, &context.adapters())) {}

// The two IP addresses stand for every path between the hosts.
RailPair PathManager::hosts() const {
  const Ends ends = connection_->ends().value_or(Ends{});
  const auto name = [](const Endpoint& end) {
    auto gid = std::bit_cast<Gid>(end.address);
    // No rail has a multicast address, so this cannot be mistaken for one.
    gid.guid.back() ^= std::exchange(gid.prefix.front(), 0xff);
    return gid;
  };
  return {name(ends.local), name(ends.peer)};
}

RailRequest PathManager::rail_request(const RailPair& rails) const {
  return {rails, rails_.fabric(), rails_.peer_port(), join_token_, rails_.peer_join_token()};
}

void PathManager::offload() {
  if (active_ || clearance_) {
    return;
  }
  if (troubled_at_ && !std::exchange(cleared_, false)) {
    context_.hold_down().on_broken(hosts(), *troubled_at_);
    await_clearance();
    review();
  } else {
    start_calling();
  }
}

void PathManager::await_clearance() {
  clearance_ = context_.hold_down().when_clear(hosts(), [this] {
    clearance_.reset();
    cleared_ = connection_->wait_for_use_if_shared();
    if (!cleared_) {
      start_calling();
    }
  });
}

void PathManager::start_calling() {
  const auto pairs = rails_.known() ? rails_.ranked({}, false) : std::vector<RailPair>();
  untried_.assign(pairs.begin(), pairs.end());
  call_next();
  review();
}

// The desk comes first, since the door may be gone, or on the rail that failed.
void PathManager::call_next() {
  const auto connector = std::make_shared<Connector>(context_, *this, connection_);
  active_ = connector;
  by_rail_ = !untried_.empty();
  if (by_rail_) {
    const RailPair rails = untried_.front();
    untried_.pop_front();
    connector->connect_by_rail(rail_request(rails));
  } else {
    connector->connect_by_address(rails_.known() ? 1 : settings().cm_retry);
  }
}

void PathManager::on_address_request(std::unique_ptr<CmId> id, const Request& request) {
  accept_first(std::move(id), request, std::nullopt);
}

void PathManager::on_rail_request(std::unique_ptr<CmId> id, const Request& request) {
  if (!rails_.known() || (is_client_ && !request.spare)) {
    reject(*id, {Cause::kDeclined, IBWSD_REASON_PEER_LEFT});
  } else if (request.spare) {
    accept_spare(std::move(id), request);
  } else {
    accept_first(std::move(id), request, rails_.peer_join_token());
  }
}

void PathManager::accept_first(std::unique_ptr<CmId> id, const Request& request,
                               const std::optional<Token>& join_token) {
  if (active_) {
    active_->on_rival_request();
    return reject(*id, {carrying_ ? Cause::kStale : Cause::kDuplicate});
  }
  const ibwsd_reason obstacle = connection_->obstacle();
  if (obstacle != IBWSD_REASON_NONE) {
    reject(*id, rejection_for(*connection_, obstacle));
    return retire_if_done(obstacle);
  }
  const auto acceptor = std::make_shared<Acceptor>(context_, *this, connection_);
  active_ = acceptor;
  acceptor->start(std::move(id), request, join_token);
}

void PathManager::on_ended(QpEndpoint& endpoint, const Ending& ending) {
  if (&endpoint == spare_.get()) {
    on_spare_ended(ending);
  } else if (!endpoint.attached()) {
    on_set_up_failed(ending);
  } else if ((ending.kind == Kind::kFault || connection_->moving()) && rails_.known() &&
             carrying_ && connection_->lose_link()) {
    on_link_lost(ending);
  } else {
    fall_back(ending);
  }
}

void PathManager::on_set_up_failed(const Ending& ending) {
  std::exchange(active_, nullptr)->hang_up(ending.reason);
  // A socket that another process had taken may be back by now, which is no fault of the path's.
  const ibwsd_reason obstacle =
      ending.reason == IBWSD_REASON_SHARED ? ending.reason : connection_->obstacle();
  if (!is_client_ || obstacle != IBWSD_REASON_NONE) {
    return retire_if_done(obstacle);
  }
  if (by_rail_) {
    if (ending.kind == Kind::kFinal) {
      rails_.forget_peer();
      untried_.clear();
    }
    return call_next();
  }
  if ((ending.kind == Kind::kFinal && !rails_.known()) || settings().strict) {
    // The path did its part, and others may be waiting to hear that.
    context_.hold_down().on_worked(hosts());
    connection_->give_up(ending.reason, ending.detail);
    return retire();
  }
  connection_->postpone(ending.reason, ending.detail);
  troubled_at_ = Clock::now();
  context_.hold_down().on_missed(hosts());
  await_clearance();
}

void PathManager::review() {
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
    for (const auto& endpoint : std::exchange(former_, {})) {
      endpoint->hang_up(IBWSD_REASON_PEER_LEFT);
    }
    if (std::exchange(search_, std::nullopt)) {
      context_.note_failover();
    }
    patience_.cancel();
    // What was said on the last link may have been lost with it.
    tell_rails(true);
  }
  active_->keep_alive();
  plan();
}

void PathManager::on_carrying() {
  if (std::exchange(troubled_at_, std::nullopt)) {
    context_.hold_down().on_worked(hosts());
  }
  if (!rails_.has_own()) {
    // Without a pass the peer is told of no rail, and a fault leads to the kernel.
    const Result<Token> join_token = random_token();
    if (!join_token) {
      return;
    }
    join_token_ = *join_token;
    const Route& route = active_->first_route();
    rails_.set_own(
        context_.adapters().rails_beside(active_->device(), route, RailMessage::kMostRails),
        {route.path.local_lid != 0, route.path.pkey});
    context_.rail_listener().add(join_token_, *this);
  }
  tell_rails(true);
}

void PathManager::tell_rails(bool everything) {
  const uint16_t port = context_.rail_listener().port(rails_.fabric().infiniband);
  for (const RailMessage& message :
       rails_.news({.port = port, .join_token = join_token_}, everything)) {
    active_->tell(message, !everything);
  }
}

void PathManager::on_rail_message(const RailMessage& message) {
  if (connection_->offloaded()) {
    rails_.learn(message);
    review();
  }
}

void PathManager::on_rails_changed(bool one_came_up) {
  if (retired_) {
    return;
  }
  if (!carrying_) {
    if (one_came_up && troubled_at_ && is_client_) {
      context_.hold_down().on_new_chance(hosts());
    }
  } else if (!lost()) {
    on_paths_changed();
    tell_rails(false);
    plan();
  } else if (one_came_up && !spare_) {
    start_round();
  }
}

void PathManager::on_close_asked(QpEndpoint& endpoint) {
  if (&endpoint == active_.get()) {
    fall_back({search_ ? IBWSD_REASON_LINK_FAILED : IBWSD_REASON_PEER_LEFT, Kind::kFinal,
               search_ ? search_->detail : ""});
  }
}

void PathManager::fall_back(const Ending& ending) {
  active_->halt();
  const bool troubled = connection_->detach(ending.reason, ending.detail,
                                            ending.kind == Kind::kFault, active_->migrations());
  former_.push_back(std::exchange(active_, nullptr));
  for (const auto& endpoint : std::exchange(former_, {})) {
    endpoint->hang_up(ending.reason);
  }
  drop_spare();
  if (troubled && troubled_at_ && is_client_) {
    context_.hold_down().on_missed(hosts());
  }
  troubled_at_ = troubled ? std::optional(Clock::now()) : std::nullopt;
  if (!troubled) {
    // One end has passed the socket on, and the next link is another process's.
    rails_.forget_peer();
  }
  carrying_ = false;
  search_.reset();
  untried_.clear();
  wish_for({});
  pause_.cancel();
  patience_.cancel();
  retire_if_done(connection_->obstacle());
}

void PathManager::retire_if_done(ibwsd_reason obstacle) {
  if (obstacle != IBWSD_REASON_NONE && obstacle != IBWSD_REASON_SETTING_UP) {
    connection_->give_up(obstacle, "");
    retire();
  } else if (!is_client_ && !rails_.known()) {
    retire();
  }
}

void PathManager::retire() {
  retired_ = true;
  clearance_.reset();
  context_.rail_listener().remove(join_token_);
  context_.remove(*connection_);
}

// Not at once: to describe a queue pair is to ask its adapter, which may bring more changes.
void PathManager::on_paths_changed() {
  if (std::exchange(report_due_, true)) {
    return;
  }
  context_.loop().post([&context = context_, connection = connection_] {
    if (PathManager* self = context.path_manager_of(*connection)) {
      ibwsd_info info{};
      self->describe(info);
      self->report_due_ = false;
      connection->report_paths(info);
    }
  });
}

void PathManager::describe(ibwsd_info& info) {
  if (active_ && active_->attached()) {
    active_->describe(info);
  }
  if (spare_ && spare_->established()) {
    spare_->describe(info.standby);
  }
}

}  // namespace ibwsd
