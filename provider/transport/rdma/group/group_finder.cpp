#include "provider/transport/rdma/group/group_finder.hpp"

#include "provider/transport/rdma/cm/known_listeners.hpp"
#include "provider/transport/rdma/group/group_table.hpp"

namespace ibwsd {

GroupFinder::GroupFinder(GroupTable& table, Owner& owner, const Ends& ends, const GroupKey& key,
                         History history)
    : table_(table),
      owner_(owner),
      ends_(ends),
      history_(std::move(history)),
      key_(key),
      pause_(table.context().loop()) {}

void GroupFinder::start() {
  if (history_.last_group && history_.last_group->paths().knows_rails()) {
    // Another group to the same process may have come up since, and one is enough.
    const auto listed =
        history_.last_group->is_up() ? nullptr : table_.listed(history_.last_group->key());
    await(listed ? listed : history_.last_group, Source::kLastGroup);
  } else {
    look();
  }
}

void GroupFinder::stop() {
  pause_.cancel();
  turn_.reset();
  stop_waiting();
}

void GroupFinder::look() {
  if (take_listed()) {
    return;
  }
  turn_ = table_.context().limiter().queue(ends_.peer.with_port(key_.rdma_port), [this] {
    if (!take_listed()) {
      found_group(Source::kFounded);
    }
  });
}

void GroupFinder::found_group(Source source) {
  const std::shared_ptr<LinkGroup> group = table_.found(key_);
  group->paths().connect_by_address(
      ends_, key_.rdma_port, source == Source::kStandby ? kStandbyPortSpace : RDMA_PS_TCP, turn_);
  await(group, source);
}

bool GroupFinder::take_listed() {
  std::shared_ptr<LinkGroup> group = table_.listed(key_);
  if (!group) {
    return false;
  }
  turn_.reset();
  await(std::move(group), Source::kListed);
  return true;
}

void GroupFinder::await(std::shared_ptr<LinkGroup> group, Source source) {
  stop_waiting();
  group_ = std::move(group);
  source_ = source;
  group_->is_up() ? owner_.on_group_found(group_) : group_->add_waiter(*this);
}

void GroupFinder::stop_waiting() {
  if (group_) {
    group_->remove_waiter(*this);
    table_.let_go(std::move(group_));
  }
}

void GroupFinder::on_group_up() {
  turn_.reset();
  if (source_ == Source::kFounded) {
    KnownListeners::answered(ends_.peer);
  }
  group_->remove_waiter(*this);
  owner_.on_group_found(group_);
}

void GroupFinder::on_group_down(const Ending& ending) {
  if (source_ == Source::kStandby) {
    on_standby_down(ending);
  } else if (source_ == Source::kFounded && !table_.listed(key_)) {
    on_refused(ending);
  } else {
    look_again(key_.rdma_port);
  }
}

void GroupFinder::on_refused(const Ending& ending) {
  using enum Ending::Kind;
  switch (ending.kind) {
    case kFinal:
    case kPassing:
      return owner_.on_no_group(ending);
    case kFault:
      return owner_.on_no_group({ending.reason, kPassing, ending.detail});
    case kBusy:
      return wait_out(ending.detail);
    case kNoAnswer:
      return on_no_answer();
    case kNoListener:
      return on_no_listener(ending);
    case kElsewhere:
      if (group_->key().rdma_port == ends_.peer.port) {
        table_.unlist(*group_);
      }
      source_ = Source::kListed;
      return wait_out(ending.detail);
    case kRedirect:
      if (was_redirected() || ending.value == key_.rdma_port) {
        return wait_out(ending.detail);
      }
      if (turn_) {
        turn_->note_redirect();
      }
      return look_again(ending.value);
    case kOtherClass:
      if (key_.tos != 0 || static_cast<uint8_t>(ending.value) == 0) {
        return owner_.on_no_group({ending.reason, kFinal, ending.detail});
      }
      key_.tos = static_cast<uint8_t>(ending.value);
      return look_again(key_.rdma_port);
  }
}

// The process that had the last link may be stopped, while another holder of its socket goes on.
void GroupFinder::on_no_answer() {
  if (source_ == Source::kLastGroup) {
    look_again(ends_.peer.port);
  } else if (++attempts_ < settings().cm_retry && source_ != Source::kStandby &&
             !was_redirected()) {
    ask_standby();
  } else {
    ask_again();
  }
}

// A group that is listed leads to the process that does not answer.
void GroupFinder::ask_standby() {
  stop();
  turn_ = table_.context().limiter().queue(ends_.peer, [this] { found_group(Source::kStandby); });
}

// Most addresses have no standby listener, and anybody may open one. So neither its lack nor its
// refusal says anything about the server.
void GroupFinder::on_standby_down(const Ending& ending) {
  using enum Ending::Kind;
  const bool counts =
      ending.kind == kNoAnswer || ending.kind == kRedirect || ending.kind == kOtherClass;
  counts ? on_refused(ending) : ask_again();
}

void GroupFinder::ask_again() {
  if (attempts_ < (history_.last_group ? 1 : settings().cm_retry)) {
    return look_again(ends_.peer.port);
  }
  owner_.on_no_group(
      {IBWSD_REASON_SETUP_TIMED_OUT, Ending::Kind::kPassing, concat(attempts_, " requests")});
}

void GroupFinder::on_no_listener(const Ending& ending) {
  if (was_redirected() || history_.peer_changes_owner) {
    return wait_out("the process that held the socket is gone");
  }
  owner_.on_no_group({ending.reason, KnownListeners::may_return(ends_.peer)
                                         ? Ending::Kind::kPassing
                                         : Ending::Kind::kFinal});
}

// Most obstacles pass in a moment, but a false request may keep the server for kProofTimeout.
void GroupFinder::wait_out(const std::string& detail) {
  constexpr Duration kShortestPause = std::chrono::milliseconds(2);
  constexpr Duration kLongestPause = std::chrono::seconds(1);
  if (waited_ > kProofTimeout + kLongestPause / 2) {
    return owner_.on_no_group({IBWSD_REASON_PEER_REFUSED, Ending::Kind::kPassing, detail});
  }
  log(Level::kDebug, Part::kSetup, ends_.text(), ": to be asked again: ", detail);
  const Duration pause = std::clamp(waited_, kShortestPause, kLongestPause);
  waited_ += pause;
  pause_.set(pause, [this] {
    key_.rdma_port = ends_.peer.port;
    source_ == Source::kLastGroup ? start() : look();
  });
  turn_.reset();
  group_->remove_waiter(*this);
}

void GroupFinder::look_again(uint16_t rdma_port) {
  stop();
  key_.rdma_port = rdma_port;
  pause_.set({}, [this] { look(); });
}

}  // namespace ibwsd
