#include "provider/stream/proof.hpp"

#include "provider/stream/tick.hpp"
#include "provider/stream/token.hpp"

namespace ibwsd {
namespace {

constexpr int kLongestHoldShift = 5;

}  // namespace

// A second urgent byte could make an ordinary one of the first, so a connection gets no other
// until its server has been proven.
void Proof::start(Order order) {
  order_ = order;
  if (order == Order::kClientFirst) {
    propose(State::kProposed);
  } else if (!urgent_.is_outstanding()) {
    propose(State::kProposedUrgentByte);
  } else {
    state_ = State::kSentUrgentByte;
    link_.send_record(
        record::Propose{.challenge = secrets_.own_challenge, .sign = Sign::kEarlierUrgentByte});
  }
}

// A peer that is slow to answer must not stall the program, so the hold runs out. If the program
// then writes, the offset is proposed anew, with a longer hold.
void Proof::propose(State state) {
  state_ = state;
  proposed_ = sender_.anchor_length();
  hold_ticks_ = 2 << std::min(proposals_++, kLongestHoldShift);
  pace_ticks_ = kPaceTicks;
  paced_ticks_ = 0;
  const bool is_token = state == State::kProposed;
  sender_.push_unsent();
  link_.send_record(record::Propose{.offset = proposed_,
                                    .challenge = secrets_.own_challenge,
                                    .sign = is_token ? Sign::kToken : Sign::kUrgentByte});
}

bool Proof::takes(Sign sign) const {
  if (role_ == Role::kServer && state_ <= State::kAwaitingUrgentByte) {
    return true;
  }
  return sign == Sign::kToken && !peer_proven_ &&
         (state_ == State::kSentUrgentByte || token_written());
}

bool Proof::on_propose(const record::Propose& propose) {
  // The byte itself may have come first.
  if (propose.sign == Sign::kUrgentByteSent) {
    signs_.on_urgent_byte_sent(propose.offset);
    return true;
  }
  // An expectation outlives the link, so one that no send buffer could reach must not be taken on.
  constexpr uint64_t kFarthest = uint64_t{1} << 30;
  if (!takes(propose.sign) || propose.offset > receiver_.anchor_position() + kFarthest) {
    return false;
  }
  reads_slowly_ = receiver_.anchor_position() >
                  std::exchange(position_at_proposal_, receiver_.anchor_position());
  // Member by member: the explorer tells states apart by their bytes, so no padding is copied.
  record::Propose& kept = proposal_.emplace();
  std::tie(kept.offset, kept.challenge, kept.sign) =
      std::tie(propose.offset, propose.challenge, propose.sign);
  take_proposal();
  return true;
}

// The peer has written on since an earlier link, and those bytes will show what came for that one.
// A token is not to be behind bytes that TCP has yet to send.
bool Proof::must_wait(const record::Propose& propose) {
  if (propose.sign == Sign::kEarlierUrgentByte) {
    return signs_.expects_urgent_byte();
  }
  return !signs_.may_expect(propose.offset) ||
         (propose.sign == Sign::kToken && receiver_.arrived() < propose.offset);
}

void Proof::take_proposal() {
  if (!proposal_ || !takes(proposal_->sign) || must_wait(*proposal_)) {
    return;
  }
  const record::Propose propose = *proposal_;
  proposal_.reset();
  if (role_ == Role::kServer && !token_written()) {
    secrets_.peer_challenge = propose.challenge;
    order_ = propose.sign == Sign::kToken ? Order::kClientFirst : Order::kServerFirst;
    state_ = propose.sign == Sign::kToken ? State::kIdle : State::kAwaitingUrgentByte;
  }
  if (state_ == State::kSentUrgentByte) {
    hold_ticks_ = 0;
  }
  challenged_ = propose.sign == Sign::kToken;
  switch (propose.sign) {
    case Sign::kToken:
      signs_.expect_token(propose.offset, secrets_.own_challenge);
      answer(propose.offset);
      break;
    case Sign::kUrgentByte:
      declined_ = !urgent_.may_arrive();
      if (declined_) {
        break;
      }
      signs_.expect_urgent_byte(propose.offset);
      state_ = State::kAwaitingEarlierBytes;
      proposed_ = propose.offset;
      answer_for_urgent_byte();
      break;
    case Sign::kEarlierUrgentByte:
      declined_ = !urgent_.is_outstanding();
      if (!declined_) {
        this->propose(State::kProposed);
      }
      break;
    case Sign::kUrgentByteSent:
      break;
  }
}

void Proof::answer(uint64_t offset) {
  // If this process is killed with the sign unread, its kernel drops what it has yet to send.
  sender_.push();
  sender_.commit();
  link_.send_record(record::Expecting{.offset = offset});
}

void Proof::answer_for_urgent_byte() {
  if (state_ == State::kAwaitingEarlierBytes && signs_.is_ready_for_urgent_byte()) {
    state_ = State::kAwaitingUrgentByte;
    answer(proposed_);
  }
}

bool Proof::on_expecting(const record::Expecting& expecting) {
  if ((state_ != State::kProposed && state_ != State::kProposedUrgentByte) ||
      expecting.offset != proposed_) {
    return false;
  }
  if (state_ == State::kProposed) {
    write_token();
  } else if (sender_.anchor_length() != proposed_) {
    propose(state_);
  } else {
    sender_.inject_urgent_byte();
    sender_.commit();
    urgent_.set_outstanding(true);
    state_ = State::kSentUrgentByte;
    link_.send_record(record::Propose{.offset = proposed_, .sign = Sign::kUrgentByteSent});
    // If its mark is cleared, the server knows the byte only by the silence around it.
    hold_ticks_ = 2 << kLongestHoldShift;
  }
  return true;
}

void Proof::write_token() {
  if (sender_.anchor_length() != proposed_) {
    propose(State::kProposed);
  } else if (sender_.sends_sign_whole()) {
    hold_ticks_ = 0;
    sender_.inject_token(token::make(secrets_.peer_challenge, secrets_.salt));
    state_ = State::kWritten;
  } else {
    state_ = State::kAwaitingWindow;
  }
}

void Proof::gather_earlier_bytes(bool program_needs_link) {
  if (awaits_earlier_bytes() && (program_needs_link || reads_slowly_)) {
    receiver_.gather_up_to(proposal_ ? proposal_->offset : proposed_);
  }
}

bool Proof::check() {
  take_proposal();
  answer_for_urgent_byte();
  if (state_ == State::kAwaitingUrgentByte && signs_.took_urgent_byte()) {
    propose(State::kProposed);
  }
  if (peer_proven_ || !challenged_ || !signs_.token_matched()) {
    return false;
  }
  peer_proven_ = true;
  if (order_ == Order::kServerFirst) {
    urgent_.set_outstanding(false);
  }
  if (!token_written()) {
    propose(State::kProposed);
  }
  return true;
}

bool Proof::waits_for_anchor() const {
  const uint64_t sign = proposal_ ? proposal_->offset : signs_.expecting() ? signs_.position() : 0;
  return sign > receiver_.anchor_position() || state_ == State::kAwaitingWindow ||
         !sender_.drained() || sender_.queued_on_anchor() > 0;
}

// The wait costs nothing for as long as the kernel is still delivering what it has. It is
// limited all the same, since the program may have a time-out.
void Proof::tick_pace() {
  constexpr int kLongestPace = ticks_in(std::chrono::seconds(2));
  if (pace_ticks_ == 0 || awaits_earlier_bytes()) {
    return;
  }
  const bool may_renew = paces_sends() && ++paced_ticks_ < kLongestPace;
  const uint64_t queued = may_renew ? sender_.queued_on_anchor() : queued_at_tick_;
  pace_ticks_ = queued < std::exchange(queued_at_tick_, queued) ? kPaceTicks : pace_ticks_ - 1;
}

bool Proof::tick() {
  hold_ticks_ -= holds_sends() ? 1 : 0;
  tick_pace();
  if (state_ == State::kAwaitingWindow) {
    write_token();
  }
  const bool has_read = receiver_.anchor_position() != position_at_tick_;
  if (!has_read) {
    signs_.dig();
  }
  position_at_tick_ = receiver_.anchor_position();
  return has_read;
}

}  // namespace ibwsd
