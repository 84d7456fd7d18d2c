// A connection's search for its other end on this host.
#include "provider/socket/connection.hpp"
#include "provider/support/rules.hpp"
#include "provider/support/socket_owner.hpp"
#include "provider/support/threads.hpp"

namespace ibwsd {
namespace {

// They take 8 s or more.
constexpr int kMostLooks = 12;
// These take about 250 ms: long enough for a peer that sets up at once.
constexpr int kEarlyLooks = 7;

}  // namespace

void Connection::open_meeting(Deadline first_look) {
  if (settings().shm && !rules().offload_nothing()) {
    meeting_.open(first_look);
  }
}

void Connection::rule_out_queue_pair(ibwsd_reason reason, const std::string& detail) {
  // With IBWSD_NO_IPOIB, connect waits for the outcome.
  if (!meeting_.is_open() || (settings().strict && !find_ends())) {
    return on_link_wanted_in_vain(reason, detail);
  }
  stage_ = Stage::kAwaiting;
  no_queue_pair_ = {reason, detail};
  // Two ends in one network namespace need no device, so its lack explains nothing.
  if (reason != IBWSD_REASON_NO_DEVICE || !ends_ || !ends_->are_local()) {
    reason_ = reason;
    report();
  }
}

void Connection::seek_neighbour_if_due(Lock& lock, Deadline now) {
  const bool client = role_ == Role::kClient;
  const bool is_due = now >= meeting_.due();
  if (!seeks_neighbour() || (!is_due && (client || !meeting_.has_outgrown(worth_on_kernel())))) {
    return;
  }
  if (link_must_wait()) {
    return meeting_.put_off(now + std::chrono::milliseconds(10));
  }
  if (in_signal_handler()) {
    return;
  }
  const bool sends_wait_for_rdma = settings().strict && client && !no_queue_pair_;
  // At the other end, the connection may have yet to earn its link.
  const bool peer_may_come =
      !settings().strict && meeting_.worth_seen() < 4 * ShortFlowFilter::kHighestThreshold;
  if (is_due && meeting_.looks() >= (sends_wait_for_rdma ? kEarlyLooks : kMostLooks) &&
      !peer_may_come) {
    return end_meeting(client ? IBWSD_REASON_SETUP_TIMED_OUT : IBWSD_REASON_NO_REQUEST);
  }
  if (is_due) {
    meeting_.count_look(now);
  }
  meeting_.see_worth(worth_on_kernel());
  const FlowKey flow{client ? *ends_ : Ends{ends_->peer, ends_->local},
                     ends_->are_local() ? anchor_.network() : 0};
  const auto address = client ? std::nullopt : offloader_.find_client(flow);
  const bool found = client ? offloader_.finds_listener(flow) : address.has_value();
  if (!found && client) {
    return end_meeting(IBWSD_REASON_PLAIN_PEER);
  }
  const bool eager = settings().strict ||
                     (settings().offload_after.count() == 0 && meeting_.looks() < kEarlyLooks);
  if (!found && !eager) {
    return;
  }
  if (descriptors_are_scarce()) {
    return end_meeting(IBWSD_REASON_NO_RESOURCES);
  }

  lock.unlock();
  const auto services = offloader_.services(false);
  lock.lock();
  if (!seeks_neighbour() || closed_) {
    return;
  }
  if (!services) {
    return end_meeting(IBWSD_REASON_NO_RESOURCES);
  }
  services_ = *services;
  if (settings().strict && !stream_) {
    hold_for_link();
  }
  if (found && seeks_neighbour()) {
    shown_at_ = client ? std::optional(flow) : std::nullopt;
    reason_ = links_ == 0 ? IBWSD_REASON_SETTING_UP : reason_;
    report();
    path_awaited_ = false;
    client ? offloader_.show(shared_from_this(), flow)
           : offloader_.call_on_client(shared_from_this(), flow, *address);
  }
  if (eager) {
    look_again_unprompted();
  }
}

// For a program that may do no I/O until it has its link.
void Connection::look_again_unprompted() {
  if (!seeks_neighbour()) {
    return;
  }
  services_->loop().post_after(time_left(meeting_.due()), [weak = weak_from_this()] {
    const auto self = weak.lock();
    Lock lock = self ? Lock(self->mutex_) : Lock();
    if (self && !self->closed_ && !self->is_anothers()) {
      self->seek_neighbour_if_due(lock, Clock::now());
    }
  });
}

void Connection::end_meeting(ibwsd_reason reason) {
  meeting_.close();
  withdraw();
  if (!no_queue_pair_) {
    if (role_ == Role::kClient) {
      ask_for_queue_pair();
    }
  } else if (no_queue_pair_->reason == IBWSD_REASON_NO_DEVICE && ends_->are_local()) {
    on_link_wanted_in_vain(reason, "");
  } else {
    on_link_wanted_in_vain(no_queue_pair_->reason, no_queue_pair_->detail);
  }
}

PrivateFd Connection::ownership_fd() {
  const Guard guard(mutex_);
  return make_ownership_fd(anchor_.fd());
}

void Connection::withdraw() {
  if (const auto flow = std::exchange(shown_at_, std::nullopt)) {
    offloader_.withdraw(*flow);
  }
}

}  // namespace ibwsd
