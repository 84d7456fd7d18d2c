#pragma once

#include <optional>

#include "ibwsd/ibwsd.h"
#include "provider/stream/proof.hpp"
#include "provider/stream/queued.hpp"

namespace ibwsd {

class Stream;

// The part of a Stream that takes it from one carrier to the next. Stream says what its owner's
// calls mean.
class Mover {
 public:
  Mover(Stream& stream, Sender& sender, Receiver& receiver, Anchor& anchor)
      : stream_(stream), sender_(sender), receiver_(receiver), anchor_(anchor) {}

  // From the anchor to a link.
  void attach(Link& link, Role role, const Secrets& secrets);
  void start_proof(Proof::Order order);
  // Call after the receiver has looked at the anchor.
  void follow_proof();
  void give_up_proof() { proof_.reset(); }
  bool was_attached() const { return attachment_ != Attachment::kNone; }
  // See Proof.
  bool holds_sends() const { return proof_ && proof_->holds_sends(); }
  bool paces_sends() const { return proof_ && proof_->paces_sends(); }
  const Token& secret() const { return secret_; }

  // From link to link.
  bool can_move() const;
  bool moving() const { return state_ != State::kNone; }
  void on_link_lost();
  void move_to(Link& link);

  // Back to the anchor.
  void send_fallback_probe();
  void leave(ibwsd_reason reason, bool refill);
  // Takes the steps of leave() that wait behind the data.
  void send_records();
  void close_link();
  void on_link_closed(bool fault);
  bool leaving() const { return leave_.any(); }
  bool link_ending() const { return attachment_ == Attachment::kEnding; }
  bool stays_on_link() const { return !leaving() && !link_ending(); }
  bool peer_left() const { return peer_left_; }
  bool peer_lacked_memory() const { return peer_lacked_memory_; }
  // Our kLeave has told the peer not to send the unread bytes again.
  bool replay_skips_unread() const { return replay_skips_unread_; }
  // Nothing may be written to the anchor yet.
  bool holds_replay() const { return replay_hold_ticks_ > 0; }
  void end_replay_hold() { replay_hold_ticks_ = 0; }
  // Receiver::awaits_only_sign() has held for longer than a peer needs to write one.
  bool has_waited_for_sign() const;

  // During a move, most records are left out or out of turn.
  bool ignores(RecordFrame::Type type) const;
  bool is_out_of_turn(RecordFrame::Type type) const;
  // Each gives what the peer did wrong, or null.
  const char* handle(const record::Propose& propose);
  const char* handle(const record::Expecting& expecting);
  const char* handle(const record::Open& open);
  const char* handle(const record::Opened& opened);
  const char* handle(const record::Move& move);
  const char* handle(const record::Leave& leave_record);
  // The same for the first ring on a link.
  const char* take_first_ring(const record::RingOffer& ring);

  void on_anchor_ready();
  bool needs_tick() const;
  void tick();

 private:
  friend class StreamCheckpoint;

  // The way from one link to the next.
  enum class State : uint8_t {
    kNone,
    kLinkLost,
    kAwaitingMove,
    kAwaitingRing,
    kStranded,  // The peer has moved, but there is no memory to send from, and the link is ending.
  };
  enum class Attachment : uint8_t { kNone, kLive, kEnding };  // The last also when it has ended.

  void transition(State to);
  void finish_move(const record::RingOffer& ring);
  void close_link_for_lack_of_memory();
  bool peer_may_be_dying(Receiver::LinkEnd link_end);
  void secure_link_bytes();
  Receiver::LinkEnd kind_of_end(bool fault);
  void return_to_anchor(Receiver::LinkEnd link_end);
  bool take_step_of_proof(const auto& step);
  void tick_proof();
  void answer_open();
  bool may_confirm() const;
  void confirm();
  bool awaits_shared_peer() const;
  bool waits_for_sign() const;
  bool in_doubt() const;
  void tick_doubt();

  State state_ = State::kNone;
  Attachment attachment_ = Attachment::kNone;
  Queued opened_;
  Queued opened_echo_;
  Queued leave_;
  bool refill_ = false;
  bool replay_skips_unread_ = false;
  bool peer_left_ = false;
  bool peer_lacked_memory_ = false;
  int link_ticks_left_ = 0;
  int replay_hold_ticks_ = 0;
  int stalled_proof_ticks_ = 0;
  int set_up_ticks_ = 0;
  int sign_ticks_ = 0;
  int doubtful_ticks_ = 0;

  Stream& stream_;
  Sender& sender_;
  Receiver& receiver_;
  Anchor& anchor_;
  Token secret_{};              // For the header of the peer's replay.
  std::optional<Proof> proof_;  // Until the sender is on the link, or set-up is given up.
  std::optional<record::RingOffer> first_ring_;
};

}  // namespace ibwsd
