#include "provider/transport/rdma/path/path_manager.hpp"

#include "provider/support/log.hpp"
#include "provider/support/placement.hpp"
#include "provider/transport/rdma/cm/acceptor.hpp"
#include "provider/transport/rdma/cm/shared_key.hpp"

namespace ibwsd {

using Cause = Rejection::Cause;
using Kind = Ending::Kind;

PathManager::PathManager(CmContext& context, PathUser& user, Role role, std::string label,
                         const Service& service)
    : context_(context),
      user_(user),
      role_(role),
      label_(std::move(label)),
      service_(service),
      rails_(std::bind_front(&Adapters::rail_up, &context.adapters())) {}

void PathManager::transition(State to) {
  using enum State;
  IBWSD_ASSERT(to == kDown || (to == kConnecting ? state_ == kDown
                               : to == kUp       ? state_ == kConnecting || state_ == kMoving
                                                 : state_ >= kUp));
  state_ = to;
}

RailRequest PathManager::rail_request(const RailPair& rails) const {
  RailRequest request{rails, rails_.fabric(), rails_.peer_port(), join_token_,
                      rails_.peer_join_token()};
  const IpoibAddress peer = rails_.ipoib_of(rails.remote);
  if (const auto own = peer.port != 0
                           ? context_.ipoib().find(rails.local, request.fabric.pkey, peer.address)
                           : std::nullopt) {
    request.rails = {*own, peer.address};
    request.fabric = {.infiniband = false};
    request.port = peer.port;
  }
  return request;
}

// ---- The first queue pair.

void PathManager::connect_by_address(const Ends& ends, uint16_t rdma_port, rdma_port_space space,
                                     std::shared_ptr<ConnectLimiter::Turn> turn) {
  transition(State::kConnecting);
  const auto connector = std::make_shared<Connector>(context_, *this, label_, service_);
  active_ = connector;
  connector->connect_by_address(ends, rdma_port, space, std::move(turn));
}

void PathManager::connect_by_rails() {
  transition(State::kConnecting);
  refusals_.start_round();
  const std::vector<RailPair> pairs = rails_.ranked({}, false);
  untried_.assign(pairs.begin(), pairs.end());
  connect_next_rails({IBWSD_REASON_NO_ROUTE, Kind::kPassing, "no port is up"});
}

void PathManager::connect_next_rails(const Ending& last) {
  if (last.kind == Kind::kFinal ||
      (last.kind == Kind::kNoListener && refusals_.on_refused(Clock::now()))) {
    rails_.forget_peer();
    untried_.clear();
  }
  if (untried_.empty()) {
    return shut_down(last);
  }
  if (active_) {
    active_->hang_up(last.reason);
  }
  const auto connector = std::make_shared<Connector>(context_, *this, label_, service_);
  active_ = connector;
  connector->connect_by_rail(rail_request(untried_.front()));
  untried_.pop_front();
}

void PathManager::accept(std::unique_ptr<CmId> id, const Request& request,
                         const std::optional<Token>& join_token) {
  transition(State::kConnecting);
  const auto acceptor = std::make_shared<Acceptor>(context_, *this, label_, service_);
  active_ = acceptor;
  acceptor->start(std::move(id), request, join_token);
}

void PathManager::on_rail_request(std::unique_ptr<CmId> id, const Request& request) {
  if (!rails_.known() || (request.spare ? state_ < State::kUp : is_client())) {
    reject(*id, {Cause::kDeclined, IBWSD_REASON_PEER_LEFT});
  } else if (request.spare) {
    accept_spare(std::move(id), request);
  } else {
    // The client has given up whatever this end still has.
    shut_down({IBWSD_REASON_LINK_FAILED, Kind::kFault, "the peer has replaced it"});
    accept(std::move(id), request, rails_.peer_join_token());
  }
}

void PathManager::on_established(QpEndpoint& endpoint) {
  if (&endpoint == spare_.get()) {
    return on_spare_established();
  }
  transition(State::kUp);
  service_ = endpoint.service();
  refusals_.on_connected();
  untried_.clear();
  if (rails_.has_own()) {
    tell_rails(true);
  }
  user_.on_up();
}

void PathManager::on_ended(QpEndpoint& endpoint, const Ending& ending) {
  if (&endpoint == spare_.get()) {
    on_spare_ended(ending);
  } else if (state_ == State::kConnecting && is_client()) {
    connect_next_rails(ending);
  } else if (state_ >= State::kUp && rails_.known() &&
             (ending.kind == Kind::kFault || state_ == State::kMoving)) {
    on_link_lost(ending);
  } else {
    shut_down(ending);
  }
}

void PathManager::shut_down(const Ending& ending) {
  if (state_ == State::kDown) {
    return;
  }
  transition(State::kDown);
  drop_spare();
  search_.finish();
  untried_.clear();
  want_spare({});
  pause_.cancel();
  head_start_.cancel();
  auto endpoints = std::exchange(former_, {});
  if (active_) {
    active_->halt();
    endpoints.push_back(std::exchange(active_, nullptr));
  }
  // The streams replay on their anchors first, which tells the peer more than a DREQ does.
  user_.on_down(ending);
  for (const auto& endpoint : endpoints) {
    endpoint->hang_up(ending.reason);
  }
}

// ---- Rails.

void PathManager::prefer_second_rail() {
  rails_.prefer_second();
  failback_.start_away();
}

bool PathManager::has_join_token(const Token& token) const {
  return rails_.has_own() && same_secret(token, join_token_);
}

bool PathManager::runs_beside(const PathManager& other) const {
  return rails_.known() && other.rails_.known() && rails_.peer_port() == other.rails_.peer_port() &&
         active_->rails().local != other.active_->rails().local &&
         active_->rails().remote != other.active_->rails().remote;
}

void PathManager::on_peer_proven() {
  if (rails_.has_own() || state_ != State::kUp) {
    return;
  }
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
  tell_rails(true);
  plan();
}

IpoibAddress PathManager::ipoib_address_of(const Gid& own_rail) {
  const auto address = context_.ipoib().find(own_rail, rails_.fabric().pkey);
  return address ? IpoibAddress{*address, context_.rail_listener().port(false)} : IpoibAddress{};
}

void PathManager::tell_rails(bool everything) {
  const bool infiniband = rails_.fabric().infiniband;
  const uint16_t port = context_.rail_listener().port(infiniband);
  auto news = rails_.news({.port = port, .join_token = join_token_}, everything);
  // Outside a container a GID is the surer way: it needs neither a route nor ARP.
  const bool by_ipoib = !news.empty() && infiniband && has_own_network();
  for (RailMessage& message : news) {
    message.ipoib = by_ipoib ? ipoib_address_of(message.address) : IpoibAddress{};
    active_->tell(message.encode(), false);
  }
}

// What it says is not used until the peer is proven.
void PathManager::on_rail_message(const RailMessage& message) {
  rails_.learn(message);
  plan();
}

void PathManager::on_rails_changed(bool one_came_up) {
  if (lost() && one_came_up && !spare_) {
    start_round();
  } else if (state_ >= State::kUp && !lost() && rails_.has_own()) {
    on_paths_changed();
    tell_rails(false);
    plan();
  }
}

void PathManager::on_group_message(QpEndpoint& endpoint, const GroupMessage& message) {
  const bool moved = message.type == GroupMessage::Type::kMoved;
  if (moved && &endpoint == spare_.get()) {
    move_to_spare();
  }
  if (&endpoint != active_.get()) {
    return;
  }
  if (!moved) {
    user_.on_message(message);
  } else if (state_ == State::kMoving) {
    on_peer_followed();
  }
}

void PathManager::describe(ibwsd_info& info) {
  if (state_ >= State::kUp) {
    active_->describe(info);
  }
  if (spare_ && spare_->established()) {
    spare_->describe(info.standby);
  }
}

// ---- From one queue pair to the next.

void PathManager::accept_spare(std::unique_ptr<CmId> id, const Request& request) {
  // Of two requests that cross, the client's goes on.
  if (is_client() && spare_ && spare_->awaits_reply()) {
    return reject(*id, {Cause::kDuplicate});
  }
  drop_spare();
  const auto acceptor = std::make_shared<Acceptor>(context_, *this, label_, service_);
  spare_ = acceptor;
  acceptor->start(std::move(id), request, rails_.peer_join_token());
}

void PathManager::connect_spare(const RailPair& rails) {
  drop_spare();
  const auto connector = std::make_shared<Connector>(context_, *this, label_, service_);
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

void PathManager::on_spare_established() {
  on_paths_changed();
  if (spare_rails_) {
    context_.hold_down().on_worked(*spare_rails_);
  }
  if (lost()) {
    move_to_spare();
  } else if (spare_rails_ && failback_.moves_to(rails_, *spare_rails_)) {
    user_.prepare_move([this, spare = std::weak_ptr(spare_)] {
      if (spare_ && spare_ == spare.lock()) {
        move_to_spare();
      }
    });
  } else if (logs(Level::kInfo, Part::kFabric)) {
    log(Level::kInfo, Part::kFabric, label_,
        ": standby: ", ibwsd::describe(spare_->device(), spare_->route()));
  }
}

void PathManager::on_spare_ended(const Ending& ending) {
  const bool refused = spare_rails_ && ending.kind == Kind::kFinal;
  if (spare_rails_ && !spare_->established()) {
    log(Level::kDebug, Part::kSetup, label_, ": no link to ", spare_rails_->remote.text(), ": ",
        ibwsd_reason_text(ending.reason), " (", ending.detail, ")");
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
  // A peer that ends the group hangs up its spare too, and this end will know that in a moment.
  pause_.set(refused ? Duration(settings().hold_down) : std::chrono::milliseconds(50),
             [this] { plan(); });
}

void PathManager::move_to_spare() {
  transition(State::kMoving);
  active_->halt();
  // A peer that has yet to follow is on the first of them, or on the last.
  if (former_.size() == 2) {
    former_.back()->hang_up(IBWSD_REASON_PEER_LEFT);
    former_.pop_back();
  }
  former_.push_back(std::exchange(active_, std::exchange(spare_, nullptr)));
  spare_rails_.reset();
  pause_.cancel();
  want_spare({});
  active_->tell(GroupMessage{GroupMessage::Type::kMoved}.encode(), false);
  user_.on_moving();
  active_->queue_pair()->resume();
}

void PathManager::on_peer_followed() {
  transition(State::kUp);
  for (const auto& endpoint : std::exchange(former_, {})) {
    endpoint->hang_up(IBWSD_REASON_PEER_LEFT);
  }
  if (search_.finish()) {
    context_.note_failover();
  }
  head_start_.cancel();
  // What was said on the last queue pair may have been lost with it.
  tell_rails(true);
  on_paths_changed();
  plan();
  user_.on_up();
}

void PathManager::on_migrated() {
  if (state_ < State::kUp || lost()) {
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
  transition(State::kLost);
  log(Level::kInfo, Part::kSocket, label_, ": link lost: ", ending.detail);
  context_.hold_down().on_broken(active_->rails(), now);
  want_spare({});
  if (const auto head_start =
          search_.on_link_lost(now, active_->rails(), active_->path_intact(), ending.detail)) {
    // One port event may stop a thousand streams, and the time that this takes is not the rails'.
    head_start_.set(
        {}, [this, head_start] { head_start_.set(*head_start, [this] { on_head_start_over(); }); });
  }
  user_.on_lost(ending);
  if (lost()) {
    user_.has_streams() ? start_round() : give_up_search();
  }
}

void PathManager::on_head_start_over() {
  if (search_.probes_anchor(Clock::now(), context_.last_failover())) {
    user_.on_stalled(search_.length(Clock::now()));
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
  pause_.set(search_.end_round(std::to_integer<uint8_t>(random_token().value_or(Token{})[0])),
             [this] {
               if (lost()) {
                 start_round();
               }
             });
  user_.on_stalled(search_.length(Clock::now()));
}

void PathManager::give_up_search() {
  shut_down({IBWSD_REASON_LINK_FAILED, Kind::kFault, search_.detail()});
}

void PathManager::plan() {
  if (!is_client() || state_ != State::kUp || !rails_.known()) {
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
  const bool about_to_move = spare_ && spare_rails_ && failback_.moves_to(rails_, *spare_rails_);
  if ((!spare_ || spare_->established()) && !about_to_move && !pause_.pending()) {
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
