#include "provider/transport/rdma/group/link_keeper.hpp"

#include <bit>

#include "provider/transport/rdma/group/group_table.hpp"

namespace ibwsd {

// The two IP addresses stand for every path between the hosts.
RailPair LinkKeeper::hosts() const {
  const auto name = [](const Endpoint& end) {
    auto gid = std::bit_cast<Gid>(end.address);
    // No rail has a multicast address, so this cannot be mistaken for one.
    gid.guid.back() ^= std::exchange(gid.prefix.front(), 0xff);
    return gid;
  };
  return {name(request_.flow.ends.local), name(request_.flow.ends.peer)};
}

// ---- The client.

void LinkKeeper::connect(const LinkRequest& request) {
  is_awaited_ = request.is_awaited;
  // A killed owner's link ends as a broken one does. Only the replay tells them apart.
  if (request.peer_has_new_owner && !finder_ && !member_ && !hold_down_) {
    expect_new_owner();
  }
  find_group_when_clear();
}

void LinkKeeper::find_group_when_clear() {
  // A socket that another holder took has abandoned its link, and may ask before that has closed.
  const bool has_abandoned =
      member_ && member_->state() != GroupMember::State::kJoining && !user_.has_link();
  const Pending was =
      std::exchange(pending_, has_abandoned ? Pending::kLinkEnd : Pending::kNothing);
  if (finder_ || member_ || hold_down_) {
    return;
  }
  if (troubled_at_ && was != Pending::kRequest && !is_awaited_) {
    table_.context().hold_down().on_broken(hosts(), *troubled_at_);
    await_hold_down();
    retire_if_done(user_.obstacle());
  } else {
    start_finding();
  }
}

void LinkKeeper::await_hold_down() {
  hold_down_ = table_.context().hold_down().when_clear(hosts(), [this] {
    hold_down_.reset();
    if (user_.handle(SetupResumes{})) {
      start_finding();
    } else {
      pending_ = Pending::kRequest;
    }
  });
}

void LinkKeeper::on_rail_up() {
  if (is_client() && troubled_at_ && !member_) {
    table_.context().hold_down().on_new_chance(hosts());
  }
}

void LinkKeeper::start_finding() {
  // The peer is spared a set-up whose link would be refused.
  if (const ibwsd_reason obstacle = user_.obstacle(); obstacle != IBWSD_REASON_NONE) {
    return retire_if_done(obstacle);
  }
  finder_ =
      std::make_shared<GroupFinder>(table_, static_cast<GroupFinder::Owner&>(*this),
                                    request_.flow.ends, key_.in_class(wanted_tos()), history_);
  history_.peer_changes_owner = false;
  finder_->start();
}

void LinkKeeper::stop_finding() {
  if (finder_) {
    finder_->stop();
    table_.let_go(std::move(finder_));
  }
}

void LinkKeeper::on_group_found(std::shared_ptr<LinkGroup> group) {
  on_path_found();
  member_ = std::make_shared<GroupMember>(
      table_.context().loop(), static_cast<GroupMember::Owner&>(*this), request_, std::move(group));
  member_->join();
}

void LinkKeeper::on_refused(const Ending& ending) {
  drop_member();
  if (ending.kind == Ending::Kind::kFinal) {
    table_.let_go(std::move(history_.last_group));
  }
  finder_->on_refused(ending);
}

void LinkKeeper::on_no_group(const Ending& ending) {
  stop_finding();
  // A socket that another process had taken may be back by now, which is no fault of the path's.
  const ibwsd_reason obstacle =
      ending.reason == IBWSD_REASON_SHARED ? ending.reason : user_.obstacle();
  if (obstacle != IBWSD_REASON_NONE) {
    return retire_if_done(obstacle);
  }
  const bool knows_rails = history_.last_group && history_.last_group->paths().knows_rails();
  // A peer that is turned off says nothing about the path, so the socket decides when to ask again.
  const bool retries = !request_.strict && ending.peer_reason != IBWSD_REASON_TURNED_OFF &&
                       (ending.kind != Ending::Kind::kFinal || knows_rails);
  user_.handle(SetupFailed{ending.reason, ending.detail, retries, ending.peer_reason});
  if (retries) {
    troubled_at_ = Clock::now();
    table_.context().hold_down().on_missed(hosts());
    await_hold_down();
  } else {
    // The path did its part, and others may be waiting to hear that.
    table_.context().hold_down().on_worked(hosts());
    retire();
  }
}

// ---- The server.

std::optional<Rejection> LinkKeeper::check_request(uint8_t tos) {
  if (member_) {
    member_->on_rival_request();
    const bool proven = member_->state() != GroupMember::State::kProving;
    return Rejection{proven ? Rejection::Cause::kStale : Rejection::Cause::kDuplicate};
  }
  const ibwsd_reason obstacle = user_.obstacle();
  const auto rejection =
      obstacle != IBWSD_REASON_NONE ? std::optional(rejection_for(obstacle)) : check_class(tos);
  retire_if_done(obstacle);
  return rejection;
}

std::optional<Rejection> LinkKeeper::accept(std::shared_ptr<LinkGroup> group, StreamId stream) {
  if (const uint8_t tos = group->key().tos; member_ || check_class(tos)) {
    return check_request(tos).value_or(Rejection{Rejection::Cause::kStale});
  }
  member_ = std::make_shared<GroupMember>(
      table_.context().loop(), static_cast<GroupMember::Owner&>(*this), request_, std::move(group));
  const ibwsd_reason obstacle = member_->accept(stream);
  if (obstacle == IBWSD_REASON_NONE) {
    return std::nullopt;
  }
  const Rejection rejection = rejection_for(obstacle);
  drop_member();
  retire_if_done(user_.obstacle());
  return rejection;
}

// A queue pair has one class for both directions, and the client's choice comes first.
std::optional<Rejection> LinkKeeper::check_class(uint8_t tos) {
  const uint8_t wanted = tos == 0 ? wanted_tos() : 0;
  return wanted != 0 ? std::optional(Rejection{Rejection::Cause::kOtherClass, wanted})
                     : std::nullopt;
}

Rejection LinkKeeper::rejection_for(ibwsd_reason obstacle) {
  // The stream is on its way back from an earlier link, or to a process that will ask for a
  // redirect.
  if (obstacle == IBWSD_REASON_SETTING_UP || user_.changes_owner(obstacle)) {
    return {Rejection::Cause::kStale};
  }
  return {Rejection::Cause::kDeclined, static_cast<uint16_t>(obstacle)};
}

// ---- Both.

uint8_t LinkKeeper::wanted_tos() {
  const uint8_t own = user_.tos();
  return own != 0 ? own : static_cast<uint8_t>(settings().tos);
}

void LinkKeeper::on_group_entered() {
  stop_finding();
  table_.let_go(std::exchange(history_.last_group, member_->group()));
  if (std::exchange(troubled_at_, std::nullopt)) {
    table_.context().hold_down().on_worked(hosts());
  }
}

void LinkKeeper::on_link_closed(bool troubled) {
  drop_member();
  stop_finding();
  if (troubled && troubled_at_ && is_client()) {
    table_.context().hold_down().on_missed(hosts());
  }
  if (troubled) {
    troubled_at_ = Clock::now();
    history_.peer_changes_owner = false;
  } else {
    expect_new_owner();
  }
  pending_ == Pending::kLinkEnd ? find_group_when_clear() : retire_if_done(user_.obstacle());
}

// One end's socket has passed to another process, which is to have the next link.
void LinkKeeper::expect_new_owner() {
  troubled_at_.reset();
  history_.peer_changes_owner = true;
  table_.let_go(std::move(history_.last_group));
}

void LinkKeeper::drop_member() {
  table_.let_go(std::move(member_));
}

void LinkKeeper::cancel() {
  pending_ = Pending::kNothing;
  if (member_ && member_->state() != GroupMember::State::kJoining) {
    return;
  }
  // The socket's next request may be for other addresses, so nothing of this one may be left.
  if (member_) {
    member_->cancel();
    drop_member();
  }
  retire();
}

void LinkKeeper::retire_if_done(ibwsd_reason obstacle) {
  if (obstacle != IBWSD_REASON_NONE && obstacle != IBWSD_REASON_SETTING_UP) {
    user_.handle(SetupFailed{obstacle});
    retire();
  } else if (!is_client() && !history_.last_group) {
    retire();
  }
}

void LinkKeeper::retire() {
  stop_finding();
  hold_down_.reset();
  table_.remove_keeper(user_);
}

}  // namespace ibwsd
