// A stream's way from link to link: to a second rail, to a standby, and home again.
#include "provider/support/log.hpp"
#include "provider/transport/rdma/cm/acceptor.hpp"
#include "provider/transport/rdma/path/path_manager.hpp"

namespace ibwsd {
namespace {

using std::chrono::milliseconds;
using Cause = Rejection::Cause;
using Kind = Ending::Kind;

// How long a stalled stream waits for a rail before it also tries the anchor.
constexpr Duration kHeadStart = milliseconds(250);
// With IBWSD_NO_IPOIB: about as long as a queue pair's own retries would have lasted.
constexpr Duration kStrictPatience = milliseconds(500);

}  // namespace

void PathManager::accept_spare(std::unique_ptr<CmId> id, const Request& request) {
  if (!carrying_) {
    return reject(*id, {Cause::kDeclined, IBWSD_REASON_PEER_LEFT});
  }
  // Of two requests that cross, the client's goes on.
  if (is_client_ && spare_ && spare_->awaits_reply()) {
    return reject(*id, {Cause::kDuplicate});
  }
  drop_spare();
  const auto acceptor = std::make_shared<Acceptor>(context_, *this, connection_);
  spare_ = acceptor;
  acceptor->start(std::move(id), request, rails_.peer_join_token());
}

void PathManager::call_for_spare(const RailPair& rails) {
  drop_spare();
  const auto connector = std::make_shared<Connector>(context_, *this, connection_);
  spare_ = connector;
  called_ = rails;
  RailRequest call = rail_request(rails);
  call.spare = true;
  call.urgent = lost();
  connector->connect_by_rail(call);
}

void PathManager::drop_spare() {
  called_.reset();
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
  if (called_) {
    context_.hold_down().on_worked(*called_);
  }
  if (lost() || (is_client_ && called_ == rails_.home() && away_)) {
    move_to_spare();
  } else if (logs(Level::kInfo, Part::kFabric)) {
    log(Level::kInfo, Part::kFabric, connection_->label(),
        ": standby: ", ibwsd::describe(endpoint.device(), endpoint.route()));
  }
}

void PathManager::on_spare_ended(const Ending& ending) {
  const bool refused = called_ && ending.kind == Kind::kFinal;
  if (called_ && !spare_->established()) {
    log(Level::kDebug, Part::kSetup, connection_->label(), ": no link to ", called_->remote.text(),
        ": ", ibwsd_reason_text(ending.reason), " (", ending.detail, ")");
    refused ? context_.hold_down().on_worked(*called_) : context_.hold_down().on_missed(*called_);
  }
  std::exchange(spare_, nullptr)->hang_up(ending.reason);
  on_paths_changed();
  called_.reset();
  if (lost()) {
    // A peer that refuses has gone back to the anchor.
    return refused ? fall_back({IBWSD_REASON_LINK_FAILED, Kind::kFault, search_->detail})
                   : search();
  }
  // A peer that closes hangs up its spare link too, and this end will know that in a moment.
  pause_.set(refused ? Duration(settings().hold_down) : milliseconds(50), [this] { plan(); });
}

void PathManager::on_peer_moved(QpEndpoint& endpoint) {
  if (&endpoint == spare_.get()) {
    move_to_spare();
  }
}

void PathManager::move_to_spare() {
  active_->halt();
  if (!spare_->take_stream(active_->migrations())) {
    return fall_back({IBWSD_REASON_LINK_FAILED, Kind::kFault, search_ ? search_->detail : ""});
  }
  if (search_) {
    context_.note_failover();
  }
  former_.push_back(std::exchange(active_, std::exchange(spare_, nullptr)));
  called_.reset();
  pause_.cancel();
  wish_for({});
  review();
}

void PathManager::on_migrated() {
  if (!carrying_ || lost()) {
    return;
  }
  // The adapter does not know that the far end of its alternate path is down as well.
  if (rails_.known() && !rails_.up(RailPair::of(active_->route().path))) {
    active_->end({IBWSD_REASON_LINK_FAILED, Kind::kFault, "both of its paths are down"});
  } else {
    plan();
  }
}

void PathManager::on_link_lost(const Ending& ending) {
  const Deadline now = Clock::now();
  const RailPair failed = RailPair::of(active_->route().path);
  log(Level::kInfo, Part::kSocket, connection_->label(), ": link lost: ", ending.detail);
  context_.hold_down().on_broken(failed, now);
  wish_for({});
  if (!search_) {
    search_ = {.since = now};
    // Rails that connect and then lose data would otherwise be tried in turn for ever.
    constexpr int kMostQuickLosses = 3;
    const bool quick = active_->path_intact() && now < last_loss_ + std::chrono::seconds(1);
    quick_losses_ = quick ? quick_losses_ + 1 : 0;
    last_loss_ = now;
    const Duration head_start = quick_losses_ < kMostQuickLosses ? kHeadStart : Duration{};
    // One port event may end a thousand links, and the time that this takes is not the rails'.
    patience_.set({}, [this, head_start] {
      patience_.set(head_start, [this] { probe_anchor_unless_queued(); });
    });
  }
  search_->failed = failed;
  search_->detail = ending.detail;
  start_round();
}

// While other streams keep arriving on a rail, this one is likely just behind them.
void PathManager::probe_anchor_unless_queued() {
  constexpr Duration kLongestQueue = std::chrono::seconds(5);
  const Deadline now = Clock::now();
  const Deadline failover = context_.last_failover();
  if (failover > search_->since && now < failover + kHeadStart &&
      now < search_->since + kLongestQueue) {
    patience_.set(kHeadStart, [this] { probe_anchor_unless_queued(); });
  } else {
    connection_->send_fallback_probe();
  }
}

void PathManager::start_round() {
  pause_.cancel();
  const std::vector<RailPair> pairs = rails_.ranked(search_->failed, search_->rounds == 0);
  untried_.assign(pairs.begin(), pairs.end());
  search();
}

void PathManager::search() {
  if (spare_ && spare_->established()) {
    if (spare_->path_intact() && rails_.up(RailPair::of(spare_->route().path))) {
      return move_to_spare();
    }
    drop_spare();
  }
  if (spare_) {
    return;
  }
  // A port may have gone down since the round began.
  std::erase_if(untried_,
                [&](const RailPair& pair) { return !context_.adapters().rail_up(pair.local); });
  if (untried_.empty()) {
    return end_round();
  }
  const RailPair rails = untried_.front();
  untried_.pop_front();
  call_for_spare(rails);
}

void PathManager::end_round() {
  constexpr int kMostDoublings = 7;
  const Duration patience = settings().strict ? kStrictPatience : connection_->patience();
  if (Clock::now() - search_->since >= patience) {
    return fall_back({IBWSD_REASON_LINK_FAILED, Kind::kFault, search_->detail});
  }
  connection_->send_fallback_probe();
  const Duration pause = milliseconds(10 << std::min(search_->rounds++, kMostDoublings));
  // The two ends must not keep each other's time, or their requests would always cross.
  const Result<Token> jitter = random_token();
  pause_.set(pause + pause / 256 * (jitter ? std::to_integer<int>((*jitter)[0]) : 0), [this] {
    if (lost()) {
      start_round();
    }
  });
}

void PathManager::plan() {
  if (!is_client_ || !carrying_ || !rails_.known() || !former_.empty() || lost()) {
    return;
  }
  const RailPair home = rails_.home();
  const RailPair current = RailPair::of(active_->route().path);
  if (!std::exchange(away_, current != home) && away_) {
    context_.hold_down().on_broken(home, Clock::now());
  }
  if (std::exchange(home_up_, rails_.up(home)) != rails_.up(home)) {
    context_.hold_down().on_port(home, home_up_);
  }
  if (spare_ && spare_->established() && !rails_.up(RailPair::of(spare_->route().path))) {
    drop_spare();
  }
  if ((spare_ && !spare_->established()) || pause_.pending()) {
    return;
  }
  if (away_ && home_up_) {
    wish_for(home);
  } else {
    wish_for(active_->wants_standby() && !spare_ ? rails_.standby_for(current) : std::nullopt);
  }
}

// A new queue pair, even where APM could migrate back: its handshake shows that the path works.
void PathManager::wish_for(const std::optional<RailPair>& rails) {
  if (std::exchange(wish_, rails) == rails) {
    return;
  }
  clearance_.reset();
  if (rails) {
    clearance_ = context_.hold_down().when_clear(*rails, [this, wanted = *rails] {
      wish_for({});
      // The peer's request has come first; its outcome leads to a new plan.
      if (!spare_ || spare_->established()) {
        call_for_spare(wanted);
      }
    });
  }
}

}  // namespace ibwsd
