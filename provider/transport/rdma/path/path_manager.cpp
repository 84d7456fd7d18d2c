#include "provider/transport/rdma/path/path_manager.hpp"

#include <bit>

#include "provider/support/log.hpp"
#include "provider/transport/rdma/cm/acceptor.hpp"

namespace ibwsd {

using Cause = Rejection::Cause;
using Carrier = TransportUser::Carrier;
using Kind = Ending::Kind;

PathManager::PathManager(CmContext& context, LinkRequest request)
    : context_(context),
      request_(std::move(request)),
      rails_(std::bind_front(&Adapters::rail_up, &context.adapters())) {}

void PathManager::transition(State to) {
  IBWSD_ASSERT(state_ == State::kOnAnchor || (on_link() && to == State::kOnAnchor));
  state_ = to;
}

// The two IP addresses stand for every path between the hosts.
RailPair PathManager::hosts() const {
  const auto name = [](const Endpoint& end) {
    auto gid = std::bit_cast<Gid>(end.address);
    // No rail has a multicast address, so this cannot be mistaken for one.
    gid.guid.back() ^= std::exchange(gid.prefix.front(), 0xff);
    return gid;
  };
  return {name(request_.flow.ends.local), name(request_.flow.ends.peer)};
}

RailRequest PathManager::rail_request(const RailPair& rails) const {
  return {rails, rails_.fabric(), rails_.peer_port(), join_token_, rails_.peer_join_token()};
}

void PathManager::connect() {
  if (active_ || hold_down_) {
    return;
  }
  if (troubled_at_ && !std::exchange(cleared_, false)) {
    context_.hold_down().on_broken(hosts(), *troubled_at_);
    await_hold_down();
    check_obstacle();
  } else {
    start_connecting();
  }
}

void PathManager::await_hold_down() {
  hold_down_ = context_.hold_down().when_clear(hosts(), [this] {
    hold_down_.reset();
    cleared_ = !user_.handle(SetupResumes{});
    if (!cleared_) {
      start_connecting();
    }
  });
}

void PathManager::start_connecting() {
  const auto pairs = rails_.known() ? rails_.ranked({}, false) : std::vector<RailPair>();
  untried_.assign(pairs.begin(), pairs.end());
  connect_next();
  check_obstacle();
}

// Known rails come first, since the CmListener may be gone, or on the rail that failed.
void PathManager::connect_next() {
  const auto connector = std::make_shared<Connector>(context_, *this, request_);
  active_ = connector;
  by_rail_ = !untried_.empty();
  if (by_rail_) {
    const RailRequest request = rail_request(untried_.front());
    untried_.pop_front();
    connector->connect_by_rail(request);
  } else {
    connector->connect_by_address(rails_.known() ? 1 : settings().cm_retry,
                                  std::exchange(passed_on_, false));
  }
}

// Spares the peer a set-up whose link would be refused.
void PathManager::check_obstacle() {
  const ibwsd_reason obstacle = user_.obstacle();
  if (!active_) {
    retire_if_done(obstacle);
  } else if (obstacle != IBWSD_REASON_NONE) {
    active_->end({obstacle, Kind::kFinal});
  }
}

void PathManager::cancel(ibwsd_reason reason) {
  if (active_ && active_->attached()) {
    return;
  }
  // The socket's next request may be for other addresses, so nothing of this one may be left.
  if (active_) {
    std::exchange(active_, nullptr)->hang_up(reason);
  }
  retire();
}

void PathManager::on_address_request(std::unique_ptr<CmId> id, const Request& request) {
  accept_first(std::move(id), request, std::nullopt);
}

void PathManager::on_rail_request(std::unique_ptr<CmId> id, const Request& request) {
  if (!rails_.known() || (is_client() && !request.spare)) {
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
    return reject(*id, {on_link() ? Cause::kStale : Cause::kDuplicate});
  }
  if (const ibwsd_reason obstacle = user_.obstacle(); obstacle != IBWSD_REASON_NONE) {
    reject(*id, rejection_for(user_, obstacle));
    return retire_if_done(obstacle);
  }
  const auto acceptor = std::make_shared<Acceptor>(context_, *this, request_);
  active_ = acceptor;
  acceptor->start(std::move(id), request, join_token);
}

void PathManager::on_ended(QpEndpoint& endpoint, const Ending& ending) {
  if (&endpoint == spare_.get()) {
    on_spare_ended(ending);
  } else if (!endpoint.attached()) {
    on_set_up_failed(ending);
  } else if ((ending.kind == Kind::kFault || user_.carrier() == Carrier::kBetweenLinks) &&
             rails_.known() && on_link() && user_.handle(LinkLost{})) {
    on_link_lost(ending);
  } else {
    fall_back(ending);
  }
}

void PathManager::on_set_up_failed(const Ending& ending) {
  std::exchange(active_, nullptr)->hang_up(ending.reason);
  // A socket that another process had taken may be back by now, which is no fault of the path's.
  const ibwsd_reason obstacle =
      ending.reason == IBWSD_REASON_SHARED ? ending.reason : user_.obstacle();
  if (!is_client() || obstacle != IBWSD_REASON_NONE) {
    return retire_if_done(obstacle);
  }
  if (by_rail_) {
    if (ending.kind == Kind::kFinal) {
      rails_.forget_peer();
      untried_.clear();
    }
    return connect_next();
  }
  const bool retries = !request_.strict && (ending.kind != Kind::kFinal || rails_.known());
  user_.handle(SetupFailed{ending.reason, ending.detail, retries});
  if (retries) {
    troubled_at_ = Clock::now();
    context_.hold_down().on_missed(hosts());
    await_hold_down();
  } else {
    // The path did its part, and others may be waiting to hear that.
    context_.hold_down().on_worked(hosts());
    retire();
  }
}

// It may have moved on by the time that this is called.
void PathManager::on_stream_arrived() {
  if (!active_ || !active_->attached() || active_->ended() || user_.carrier() != Carrier::kLink) {
    return;
  }
  on_paths_changed();
  if (!on_link()) {
    on_left_anchor();
  } else if (!former_.empty()) {
    for (const auto& endpoint : std::exchange(former_, {})) {
      endpoint->hang_up(IBWSD_REASON_PEER_LEFT);
    }
    if (search_.finish()) {
      context_.note_failover();
    }
    head_start_.cancel();
    // What was said on the last link may have been lost with it.
    tell_rails(true);
  }
  active_->keep_alive(keepalive_);
  plan();
}

void PathManager::set_keepalive(std::optional<Duration> period) {
  keepalive_ = period;
  if (on_link() && !active_->ended() && former_.empty()) {
    active_->keep_alive(keepalive_);
  }
}

void PathManager::on_left_anchor() {
  transition(State::kOnLink);
  if (std::exchange(troubled_at_, std::nullopt)) {
    context_.hold_down().on_worked(hosts());
  }
  if (!rails_.has_own()) {
    // Without a join token the peer is told of no rail, and a fault leads to the kernel.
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

// The message may overtake the socket's word that the stream has arrived.
void PathManager::on_rail_message(const RailMessage& message) {
  if (user_.carrier() != Carrier::kAnchor) {
    rails_.learn(message);
    on_stream_arrived();
  }
}

void PathManager::on_rails_changed(bool one_came_up) {
  if (state_ == State::kOnAnchor && one_came_up && troubled_at_ && is_client()) {
    context_.hold_down().on_new_chance(hosts());
  } else if (on_link() && !lost()) {
    on_paths_changed();
    tell_rails(false);
    plan();
  } else if (on_link() && one_came_up && !spare_) {
    start_round();
  }
}

void PathManager::on_close_asked(QpEndpoint& endpoint) {
  if (&endpoint == active_.get()) {
    fall_back({search_.under_way() ? IBWSD_REASON_LINK_FAILED : IBWSD_REASON_PEER_LEFT,
               Kind::kFinal, search_.detail()});
  }
}

void PathManager::fall_back(const Ending& ending) {
  active_->halt();
  const bool troubled = user_.handle(
      LinkClosed{ending.reason, ending.detail, ending.kind == Kind::kFault, active_->migrations()});
  former_.push_back(std::exchange(active_, nullptr));
  for (const auto& endpoint : std::exchange(former_, {})) {
    endpoint->hang_up(ending.reason);
  }
  drop_spare();
  if (troubled && troubled_at_ && is_client()) {
    context_.hold_down().on_missed(hosts());
  }
  troubled_at_ = troubled ? std::optional(Clock::now()) : std::nullopt;
  passed_on_ = !troubled;
  if (passed_on_) {
    // One end has passed the socket on, and the next link is another process's.
    rails_.forget_peer();
  }
  transition(State::kOnAnchor);
  search_.finish();
  untried_.clear();
  want_spare({});
  pause_.cancel();
  head_start_.cancel();
  retire_if_done(user_.obstacle());
}

void PathManager::retire_if_done(ibwsd_reason obstacle) {
  if (obstacle != IBWSD_REASON_NONE && obstacle != IBWSD_REASON_SETTING_UP) {
    user_.handle(SetupFailed{obstacle});
    retire();
  } else if (!is_client() && !rails_.known()) {
    retire();
  }
}

void PathManager::retire() {
  transition(State::kRetired);
  hold_down_.reset();
  context_.rail_listener().remove(join_token_);
  context_.remove(user_);
}

// Not at once: to describe a queue pair is to ask its adapter, which may bring more changes.
void PathManager::on_paths_changed() {
  if (std::exchange(report_due_, true)) {
    return;
  }
  context_.loop().post([&context = context_, user = request_.user] {
    if (PathManager* self = context.path_manager_of(*user)) {
      PathsChanged changed{};
      self->describe(changed.info);
      self->report_due_ = false;
      user->handle(changed);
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

void PathManager::accept_spare(std::unique_ptr<CmId> id, const Request& request) {
  if (!on_link()) {
    return reject(*id, {Cause::kDeclined, IBWSD_REASON_PEER_LEFT});
  }
  // Of two requests that cross, the client's goes on.
  if (is_client() && spare_ && spare_->awaits_reply()) {
    return reject(*id, {Cause::kDuplicate});
  }
  drop_spare();
  const auto acceptor = std::make_shared<Acceptor>(context_, *this, request_);
  spare_ = acceptor;
  acceptor->start(std::move(id), request, rails_.peer_join_token());
}

void PathManager::connect_spare(const RailPair& rails) {
  drop_spare();
  const auto connector = std::make_shared<Connector>(context_, *this, request_);
  spare_ = connector;
  spare_rails_ = rails;
  RailRequest request = rail_request(rails);
  request.spare = true;
  request.urgent = lost();
  connector->connect_by_rail(request);
}

void PathManager::drop_spare() {
  spare_rails_.reset();
  if (spare_) {
    std::exchange(spare_, nullptr)->hang_up(IBWSD_REASON_SETTING_UP);
    on_paths_changed();
  }
}

void PathManager::on_established(QpEndpoint& endpoint) {
  if (&endpoint != spare_.get()) {
    return;
  }
  on_paths_changed();
  if (spare_rails_) {
    context_.hold_down().on_worked(*spare_rails_);
  }
  if (lost() || (spare_rails_ && failback_.moves_to(rails_, *spare_rails_))) {
    move_to_spare();
  } else if (logs(Level::kInfo, Part::kFabric)) {
    log(Level::kInfo, Part::kFabric, request_.flow.ends.text(),
        ": standby: ", ibwsd::describe(endpoint.device(), endpoint.route()));
  }
}

void PathManager::on_spare_ended(const Ending& ending) {
  const bool refused = spare_rails_ && ending.kind == Kind::kFinal;
  if (spare_rails_ && !spare_->established()) {
    log(Level::kDebug, Part::kSetup, request_.flow.ends.text(), ": no link to ",
        spare_rails_->remote.text(), ": ", ibwsd_reason_text(ending.reason), " (", ending.detail,
        ")");
    refused ? context_.hold_down().on_worked(*spare_rails_)
            : context_.hold_down().on_missed(*spare_rails_);
  }
  std::exchange(spare_, nullptr)->hang_up(ending.reason);
  on_paths_changed();
  spare_rails_.reset();
  if (lost()) {
    // A peer that refuses has gone back to the anchor.
    return refused ? give_up_search() : search();
  }
  // A peer that closes hangs up its spare link too, and this end will know that in a moment.
  pause_.set(refused ? Duration(settings().hold_down) : std::chrono::milliseconds(50),
             [this] { plan(); });
}

void PathManager::on_peer_moved(QpEndpoint& endpoint) {
  if (&endpoint == spare_.get()) {
    move_to_spare();
  }
}

void PathManager::move_to_spare() {
  active_->halt();
  if (!spare_->take_stream(active_->migrations())) {
    return give_up_search();
  }
  if (search_.under_way()) {
    context_.note_failover();
  }
  former_.push_back(std::exchange(active_, std::exchange(spare_, nullptr)));
  spare_rails_.reset();
  pause_.cancel();
  want_spare({});
}

void PathManager::on_migrated() {
  if (!on_link() || lost()) {
    return;
  }
  // The adapter does not know that the far end of its alternate path is down as well.
  if (rails_.known() && !rails_.up(active_->rails())) {
    active_->end({IBWSD_REASON_LINK_FAILED, Kind::kFault, "both of its paths are down"});
  } else {
    plan();
  }
}

void PathManager::on_link_lost(const Ending& ending) {
  const Deadline now = Clock::now();
  log(Level::kInfo, Part::kSocket, request_.flow.ends.text(), ": link lost: ", ending.detail);
  context_.hold_down().on_broken(active_->rails(), now);
  want_spare({});
  if (const auto head_start =
          search_.on_link_lost(now, active_->rails(), active_->path_intact(), ending.detail)) {
    // One port event may end a thousand links, and the time that this takes is not the rails'.
    head_start_.set(
        {}, [this, head_start] { head_start_.set(*head_start, [this] { on_head_start_over(); }); });
  }
  start_round();
}

void PathManager::on_head_start_over() {
  if (search_.probes_anchor(Clock::now(), context_.last_failover())) {
    user_.handle(FailoverStalled{});
  } else {
    head_start_.set(FailoverSearch::kHeadStart, [this] { on_head_start_over(); });
  }
}

void PathManager::start_round() {
  pause_.cancel();
  search_.start_round(rails_);
  search();
}

void PathManager::search() {
  // About as long as a queue pair's own retries would have lasted.
  constexpr Duration kStrictPatience = std::chrono::milliseconds(500);
  if (spare_ && !spare_->established()) {
    return;
  }
  if (spare_ && spare_->path_intact() && rails_.up(spare_->rails())) {
    return move_to_spare();
  }
  drop_spare();
  if (const auto rails = search_.next_pair(rails_)) {
    return connect_spare(*rails);
  }
  const auto pause =
      search_.end_round(Clock::now(), request_.strict ? kStrictPatience : user_.user_timeout(),
                        std::to_integer<uint8_t>(random_token().value_or(Token{})[0]));
  if (!pause) {
    return give_up_search();
  }
  user_.handle(FailoverStalled{});
  pause_.set(*pause, [this] {
    if (lost()) {
      start_round();
    }
  });
}

void PathManager::give_up_search() {
  fall_back({IBWSD_REASON_LINK_FAILED, Kind::kFault, search_.detail()});
}

void PathManager::plan() {
  if (!is_client() || !on_link() || !rails_.known() || !former_.empty() || lost()) {
    return;
  }
  if (spare_ && spare_->established() && !rails_.up(spare_->rails())) {
    drop_spare();
  }
  const auto plan = failback_.plan(rails_, active_->rails(), active_->wants_standby() && !spare_);
  if (plan.left_home) {
    context_.hold_down().on_broken(rails_.home(), Clock::now());
  }
  if (plan.home_port_changed) {
    context_.hold_down().on_port(rails_.home(), failback_.home_up());
  }
  if ((!spare_ || spare_->established()) && !pause_.pending()) {
    want_spare(plan.wanted);
  }
}

void PathManager::want_spare(const std::optional<RailPair>& rails) {
  if (std::exchange(wanted_, rails) == rails) {
    return;
  }
  hold_down_.reset();
  if (rails) {
    hold_down_ = context_.hold_down().when_clear(*rails, [this, wanted = *rails] {
      want_spare({});
      // If the peer's request has come first, its outcome leads to a new plan.
      if (!spare_ || spare_->established()) {
        connect_spare(wanted);
      }
    });
  }
}

}  // namespace ibwsd
