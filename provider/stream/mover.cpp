#include "provider/stream/mover.hpp"

#include <functional>

#include "provider/stream/stream.hpp"
#include "provider/support/checks.hpp"

namespace ibwsd {
namespace {

// A dying process closes its link and its anchor in no certain order, and the one explains the
// other.
constexpr int kTicksToDie = ticks_in(std::chrono::milliseconds(200));
// A client repeats a refused request for 4.5 s, which must outlast the sum of these two.
constexpr int kLongestStalledProof = ticks_in(std::chrono::milliseconds(1500));
constexpr int kTicksForSign = ticks_in(std::chrono::milliseconds(200));

}  // namespace

// A link may be lost, or end, at any point. The other states follow each other in order.
void Mover::transition(State to) {
  IBWSD_ASSERT(to <= State::kLinkLost || uint8_t(to) == uint8_t(state_) + 1);
  state_ = to;
}

// ---- From the anchor to a link.

void Mover::attach(Link& link, Role role, const Secrets& secrets) {
  stream_.link_ = &link;
  attachment_ = Attachment::kLive;
  secret_ = secrets.move_secret;
  proof_.emplace(role, secrets, link, sender_, receiver_, anchor_.urgent());
  if (link.shares_rings()) {
    receiver_.defer_reset();
  }
  if (!stream_.is_shared()) {
    receiver_.mirror_consumed(link.consumed_word());
  }
  stream_.reset_guard_.tell_anchor_length();
  stream_.buffers_.tell_if_urgent();
}

void Mover::start_proof(Proof::Order order) {
  if (proof_) {
    proof_->start(order);
  }
}

// The step may end a hold on the program's sends.
bool Mover::take_step_of_proof(const auto& step) {
  const bool held = holds_sends();
  const bool paced = paces_sends();
  const bool result = step(*proof_);
  stream_.changes_ |= (held && !holds_sends()) || (paced && !paces_sends()) ? kWritable : 0;
  return result;
}

void Mover::follow_proof() {
  answer_open();
  if (proof_) {
    proof_->gather_earlier_bytes(!stream_.may_use_anchor());
  }
  if (proof_ && take_step_of_proof(std::mem_fn(&Proof::check))) {
    stream_.buffers_.on_peer_proven();
    if (!receiver_.offer_ring(*stream_.link_, stream_.link_->first_ring_size(), secret_)) {
      leave(IBWSD_REASON_NO_RESOURCES, false);
    }
  }
  if (proof_ && proof_->has_failed()) {
    leave(IBWSD_REASON_PROOF_FAILED, false);
  }
  // No byte goes to a peer that has not proved itself, even if its ring is known.
  // A close on the link would not wait for what write_or_queue() has left for the anchor.
  if (proof_ && proof_->peer_proven() && first_ring_ && sender_.drained()) {
    if (sender_.open(*stream_.link_, *first_ring_)) {
      proof_.reset();
      stream_.changes_ |= kWritable;
      if (sender_.finished()) {
        stream_.closer_.finish();
      }
    } else {
      leave(IBWSD_REASON_NO_RESOURCES, false);
    }
  }
}

const char* Mover::handle(const record::Propose& propose) {
  const bool withheld = receiver_.signs().withholds_unmarked_byte();
  const bool is_in_turn =
      !proof_ || take_step_of_proof([&](Proof& proof) { return proof.on_propose(propose); });
  stalled_proof_ticks_ = 0;
  // This record decides what a byte with no mark is.
  if (withheld) {
    stream_.changes_ |= kReadable;
    stream_.follow_receiver();
  }
  if (proof_ && proof_->has_failed()) {
    leave(IBWSD_REASON_PROOF_FAILED, false);
  }
  return is_in_turn ? nullptr : "a proposal out of turn";
}

const char* Mover::handle(const record::Expecting& expecting) {
  if (proof_ && !proof_->on_expecting(expecting)) {
    return "an answer to no proposal";
  }
  stalled_proof_ticks_ = 0;
  stream_.changes_ |= kWritable;
  stream_.drain_anchor();
  return nullptr;
}

const char* Mover::take_first_ring(const record::RingOffer& ring) {
  if (moving()) {
    if (state_ != State::kAwaitingRing || ring.size < sender_.window()) {
      return "a ring out of turn, or smaller than the last";
    }
    finish_move(ring);
    return nullptr;
  }
  if (!proof_) {
    return nullptr;
  }
  if (!proof_->token_written()) {
    return "a ring before the proof";
  }
  // Member by member: the explorer tells states apart by their bytes, so no padding is copied.
  record::RingOffer& first = first_ring_.emplace();
  std::tie(first.key, first.address, first.size, first.move_secret) =
      std::tie(ring.key, ring.address, ring.size, ring.move_secret);
  stream_.follow_receiver();
  return nullptr;
}

const char* Mover::handle(const record::Open& open) {
  // A replay that overtook this record has had its only event.
  if (!receiver_.on_open(open) || receiver_.replay_began()) {
    close_link();
  } else {
    opened_.queue();
    answer_open();
  }
  return nullptr;
}

// The answer lets the peer write a header, which must not be behind bytes that TCP has yet to send.
void Mover::answer_open() {
  if (!opened_.due() || !receiver_.on_link()) {
    return;
  }
  // Until set-up is over, the stream cannot move to another link.
  if (!stream_.may_use_anchor()) {
    receiver_.gather_before_link();
  }
  if (receiver_.has_all_before_link()) {
    opened_.take_turn();
    anchor_.commit();
    stream_.link_->send_record(record::Opened{});
  }
}

const char* Mover::handle(const record::Opened& opened) {
  if (opened.echo && receiver_.on_link()) {
    receiver_.expect_header();
  }
  if (!opened.echo && sender_.on_link() && !sender_.confirmed()) {
    opened_echo_.queue();
    confirm();
  }
  return nullptr;
}

// Our kLeave has told the peer whether to wait for a header.
bool Mover::may_confirm() const {
  return opened_echo_.due() && sender_.on_link() && !leave_.sent();
}

void Mover::confirm() {
  if (may_confirm() && sender_.sends_sign_whole()) {
    opened_echo_.take_turn();
    sender_.confirm();
    anchor_.commit();
    stream_.link_->send_record(record::Opened{.echo = true});
  }
}

// The peer's owner may be stopped, while another holder of its socket waits to set up a link. That
// one is not held up if it uses the anchor and this end may do so too. A client says whether it has
// other holders only as it begins the proof.
void Mover::tick_proof() {
  const bool peer_uses_anchor = take_step_of_proof(std::mem_fn(&Proof::tick));
  const bool may_have_holders = stream_.peer_is_shared() || !proof_->has_begun();
  if (!sender_.drained()) {
    stream_.drain_anchor();
  }
  stream_.follow_receiver();
  const bool may_hold_up = may_have_holders && !(peer_uses_anchor && stream_.may_use_anchor());
  stalled_proof_ticks_ = may_hold_up ? stalled_proof_ticks_ + 1 : 0;
  if (proof_ && stalled_proof_ticks_ == kLongestStalledProof) {
    stalled_proof_ticks_ = 0;
    if (!proof_->waits_for_anchor()) {
      leave(IBWSD_REASON_PEER_LEFT, false);
    }
  }
}

// If the peer's owner is stopped before set-up is over, no header will say that another goes on.
bool Mover::awaits_shared_peer() const {
  return stream_.peer_may_change_unseen() && sender_.on_link() && stays_on_link() && !opened_.due();
}

// ---- From link to link.

bool Mover::can_move() const {
  return stream_.offloaded() && sender_.confirmed() && receiver_.expects_header() &&
         stays_on_link() && !stream_.closer_.peer_exit();
}

void Mover::on_link_lost() {
  transition(State::kLinkLost);
  stream_.pause();
}

void Mover::move_to(Link& link) {
  on_link_lost();
  stream_.buffers_.repeat();
  stream_.closer_.on_new_link();
  stream_.link_ = &link;
  transition(State::kAwaitingMove);
  if (stream_.was_reset()) {
    return link.close();
  }
  sender_.use(link);
  if (!receiver_.move_to(link)) {
    close_link_for_lack_of_memory();
  }
}

// A stranded stream still takes an ending. The adapter has acknowledged it, so the peer may never
// repeat it on the anchor.
bool Mover::ignores(RecordFrame::Type type) const {
  using Type = RecordFrame::Type;
  return state_ == State::kStranded && type != Type::kFinish && type != Type::kClose &&
         type != Type::kExiting;
}

bool Mover::is_out_of_turn(RecordFrame::Type type) const {
  using Type = RecordFrame::Type;
  return moving() && state_ != State::kStranded && type != Type::kMove && type != Type::kRing;
}

const char* Mover::handle(const record::Move& move) {
  if (state_ != State::kAwaitingMove || !sender_.rewind(move)) {
    return "a move out of turn, or to an offset that was never sent";
  }
  // The peer has yet to send what was lost.
  receiver_.set_quiet(false);
  transition(State::kAwaitingRing);
  return nullptr;
}

void Mover::finish_move(const record::RingOffer& ring) {
  if (sender_.resume(ring)) {
    transition(State::kNone);
    stream_.resume();
  } else {
    transition(State::kStranded);
    close_link_for_lack_of_memory();
  }
}

// ---- Back to the anchor.

void Mover::send_fallback_probe() {
  if ((moving() || stream_.closer_.closed()) && sender_.on_link() && !link_ending() &&
      stream_.may_use_anchor()) {
    sender_.send_fallback_probe();
    receiver_.excuse_reset();
    stream_.drain_anchor();
  }
}

void Mover::leave(ibwsd_reason reason, bool refill) {
  if (std::exchange(replay_hold_ticks_, 0) > 0) {
    stream_.changes_ |= kWritable;
    stream_.drain_anchor();
  }
  if (refill && stream_.may_use_anchor()) {
    refill_ = true;
    receiver_.prefer_anchor();
    receiver_.advance();
  }
  if (!stream_.has_link() || leaving() || (stream_.closer_.closed() && sender_.on_link())) {
    return;
  }
  stream_.rndv_.decline_rts();
  leave_.queue();
  stream_.reason_ = reason;
  proof_.reset();
  stream_.changes_ |= sender_.on_link() ? 0 : kWritable;
  link_ticks_left_ = ticks_in(std::chrono::milliseconds(200));
  stream_.pump();
  if (state_ == State::kLinkLost) {
    close_link();
  }
}

void Mover::send_records() {
  if (!sender_.posted_all()) {
    return;
  }
  if (leave_.take_turn()) {
    replay_skips_unread_ =
        !(refill_ && stream_.peer_may_use_anchor()) && receiver_.reserve_leftover();
    anchor_.commit();
    stream_.link_->send_record(record::Leave{
        .unconfirmed = !sender_.confirmed(),
        .lacks_memory = stream_.reason_ == IBWSD_REASON_NO_RESOURCES,
        .anchor_length = sender_.anchor_length(),
        .replay_from = replay_skips_unread_ ? receiver_.received() : receiver_.consumed()});
  }
  if (leaving() && peer_left_ && stream_.link_->acknowledged()) {
    close_link();
  }
}

const char* Mover::handle(const record::Leave& leave_record) {
  if (!sender_.skip_replay_to(leave_record.replay_from)) {
    return "a replay from an offset that was never sent";
  }
  peer_left_ = true;
  peer_lacked_memory_ = leave_record.lacks_memory == 1;
  if (leave_record.unconfirmed) {
    receiver_.expect_no_needless_header();
  }
  stream_.closer_.on_peer_goes_on();
  receiver_.signs().expect_nothing_from(leave_record.anchor_length);
  stream_.changes_ |= receiver_.on_ring() ? 0 : kReadable;
  leave(IBWSD_REASON_PEER_LEFT, false);
  stream_.pump();
  return nullptr;
}

void Mover::close_link() {
  link_ticks_left_ = 0;
  if (attachment_ == Attachment::kLive) {
    attachment_ = Attachment::kEnding;
    stream_.link_->close();
  }
}

void Mover::close_link_for_lack_of_memory() {
  stream_.reason_ = IBWSD_REASON_NO_RESOURCES;
  close_link();
}

void Mover::on_link_closed(bool fault) {
  const Closer& closer = stream_.closer_;
  fault = fault || moving() || receiver_.lost_ring();
  transition(State::kNone);
  stream_.closer_.on_link_closed(fault);
  // A strict end fails for a fault, unless a killed owner may be the cause and another may go on.
  const bool is_fatal = fault && !stream_.peer_is_shared();
  sender_.withhold_fin(sender_.withholds_fin() && !(is_fatal && !stream_.is_shared()));
  secure_link_bytes();
  const Receiver::LinkEnd link_end = kind_of_end(fault);
  replay_hold_ticks_ = peer_may_be_dying(link_end) ? kTicksToDie : replay_hold_ticks_;
  if (stream_.reason_ == IBWSD_REASON_NONE) {
    stream_.reason_ = fault ? IBWSD_REASON_LINK_FAILED : IBWSD_REASON_PEER_LEFT;
  }

  proof_.reset();
  attachment_ = Attachment::kEnding;
  link_ticks_left_ = 0;
  stream_.rndv_.forget_receive();
  receiver_.on_link_closed(link_end);
  receiver_.mirror_consumed(nullptr);
  stream_.reset_guard_.review_unread();
  // The peer may have given up first, but its reset is not the cause.
  if (!stream_.may_use_anchor() && is_fatal && sender_.on_link() && !closer.close_delivered()) {
    stream_.abort(ETIMEDOUT, stream_.reason_);
  }
  stream_.follow_receiver();
  return_to_anchor(link_end);
}

// A peer that lives sends its header now. If it has ended, ours would draw a reset, which drops
// what its kernel has yet to send, and cannot be told from one that reports lost bytes. So its FIN
// gets some time to come first.
bool Mover::peer_may_be_dying(Receiver::LinkEnd link_end) {
  const bool has_gone_silent =
      link_end == Receiver::LinkEnd::kUnexplained && !link_ending() && receiver_.expects_header();
  return (has_gone_silent || link_end == Receiver::LinkEnd::kExiting) &&
         !stream_.closer_.closed() && sender_.on_link() && !receiver_.anchor_spoke();
}

// The rings go with the link. What they hold must fit on the heap or come again in the peer's
// replay, or the stream fails.
void Mover::secure_link_bytes() {
  const Closer& closer = stream_.closer_;
  const bool comes_again = peer_left_ && !replay_skips_unread_ && !stream_.over() &&
                           !closer.peer_exit() && !closer.last_holder_died();
  if (!receiver_.reserve_leftover()) {
    receiver_.drop_unread();
    if (!comes_again) {
      receiver_.fail(ECONNRESET);
      stream_.abort_for_lack_of_memory();
    }
  }
  stream_.rndv_.cancel_or_abort();
  if (!closer.close_delivered() && !closer.last_holder_died() && !sender_.reserve_replay()) {
    stream_.abort_for_lack_of_memory();
  }
}

Receiver::LinkEnd Mover::kind_of_end(bool fault) {
  using LinkEnd = Receiver::LinkEnd;
  const std::optional<record::Exiting>& peer_exit = stream_.closer_.peer_exit();
  if (stream_.over()) {
    return LinkEnd::kFinal;
  }
  if (peer_exit && peer_exit->kind == ExitKind::kExit && !peer_exit->reset) {
    return LinkEnd::kExiting;
  }
  if (fault || (peer_exit && peer_exit->reset)) {
    return LinkEnd::kFault;
  }
  if (peer_exit) {
    receiver_.set_quiet(true);
  }
  return leaving() ? LinkEnd::kAgreed : LinkEnd::kUnexplained;
}

void Mover::return_to_anchor(Receiver::LinkEnd link_end) {
  const Closer& closer = stream_.closer_;
  // It is no fallback to replay what the peer's next owner may lack.
  const bool agreed = link_end == Receiver::LinkEnd::kAgreed && peer_left_ && leave_.sent();
  const bool may_replay = stream_.may_use_anchor() || stream_.peer_is_shared();
  if (!may_replay && agreed && stream_.link_->acknowledged()) {
    sender_.skip_replay_to(sender_.written());
  }
  if (closer.close_delivered() || closer.last_holder_died()) {
    stream_.peer_closed_ = stream_.peer_closed_ || (closer.last_holder_died() && sender_.on_link());
    sender_.abandon();
    stream_.reset_guard_.set(false);
  } else if (!may_replay && !agreed && sender_.on_link() && sender_.needs_replay()) {
    stream_.abort(ECONNRESET, stream_.reason_);
  }
  sender_.return_to_anchor();
  if (!sender_.drained() && (link_end != Receiver::LinkEnd::kAgreed || receiver_.has_end())) {
    receiver_.excuse_reset();
  }
  stream_.link_ = nullptr;
  stream_.drain_anchor();
  stream_.changes_ = kAnyEvent;
}

// ---- Events.

void Mover::on_anchor_ready() {
  if (stream_.peer_needs_link() && stream_.anchor_has_ended()) {
    stream_.stop_serving_peer();
  }
  if (stream_.has_link() && !link_ending() && receiver_.anchor_spoke()) {
    if (!stream_.link_->shares_rings() || receiver_.replay_began() || stream_.peer_closed_ ||
        stream_.closer_.closed()) {
      close_link();
    } else if (link_ticks_left_ == 0) {
      link_ticks_left_ = kTicksToDie;
    }
  }
  if (holds_replay() && receiver_.anchor_spoke()) {
    end_replay_hold();
  }
  stream_.changes_ |= (receiver_.on_ring() ? 0 : kReadable | POLLRDHUP | POLLPRI) |
                      (sender_.on_link() ? 0 : kWritable);
  stream_.follow_receiver();
  stream_.drain_anchor();
  if (proof_ && first_ring_) {
    stream_.follow_receiver();
  }
}

bool Mover::in_doubt() const {
  return !stream_.was_reset() && receiver_.in_doubt();
}

// A sign is written whole, but is given a moment should the route have split it.
void Mover::tick_doubt() {
  doubtful_ticks_ = in_doubt() ? doubtful_ticks_ + 1 : 0;
  if (doubtful_ticks_ >= kTicksForSign) {
    receiver_.end_doubt();
    stream_.changes_ |= kReadable;
    stream_.follow_receiver();
  }
}

bool Mover::waits_for_sign() const {
  return !stream_.has_link() && !stream_.over() && !stream_.closer_.closed() &&
         receiver_.awaits_only_sign();
}

bool Mover::has_waited_for_sign() const {
  return sign_ticks_ >= kTicksForSign && waits_for_sign();
}

bool Mover::needs_tick() const {
  return link_ticks_left_ > 0 || in_doubt() || holds_replay() || proof_ || may_confirm() ||
         awaits_shared_peer() || (waits_for_sign() && sign_ticks_ < kTicksForSign);
}

void Mover::tick() {
  if (proof_) {
    tick_proof();
  }
  confirm();
  sign_ticks_ += waits_for_sign() && sign_ticks_ < kTicksForSign ? 1 : 0;
  if (link_ticks_left_ > 0 && --link_ticks_left_ == 0) {
    close_link();
  }
  if (awaits_shared_peer() && ++set_up_ticks_ == ticks_in(std::chrono::milliseconds(500))) {
    leave(IBWSD_REASON_PEER_LEFT, false);
  }
  if (holds_replay() && --replay_hold_ticks_ == 0) {
    stream_.changes_ |= kWritable;
    stream_.drain_anchor();
  }
  tick_doubt();
}

}  // namespace ibwsd
