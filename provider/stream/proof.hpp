#pragma once

#include <optional>

#include "provider/stream/receiver.hpp"
#include "provider/stream/sender.hpp"

namespace ibwsd {

enum class Role : uint8_t { kClient, kServer };

// The random values of one link. The server's challenge travels in JOINED, or in its offer of
// shared memory.
struct Secrets {
  Token own_challenge{};   // What the peer's token must answer.
  Token peer_challenge{};  // Known to the client only; the server learns it from kPropose.
  Token move_secret{};
  Token salt{};  // For this end's token.
};

// Each end shows that it holds the TCP connection by writing an answer to the other's challenge
// into it, at an offset that the other has confirmed. A peer's program that does not run ibwsd
// would read that token, so no end writes one without a reason to trust its peer.
class Proof {
 public:
  enum class Order : uint8_t {
    // For a server that has the shared key, or that has been proven before.
    kClientFirst,
    // The client begins with an urgent byte, which such a program does not read.
    kServerFirst,
  };

  Proof(Role role, const Secrets& secrets, Link& link, Sender& sender, Receiver& receiver,
        UrgentData& urgent)
      : role_(role),
        secrets_(secrets),
        link_(link),
        sender_(sender),
        receiver_(receiver),
        signs_(receiver.signs()),
        urgent_(urgent) {}

  // For the client, once the link is connected.
  void start(Order order);
  // These two give false if the peer broke the protocol.
  bool on_propose(const record::Propose& propose);
  bool on_expecting(const record::Expecting& expecting);
  // The peer's token waits for earlier bytes. Unless they are taken off the anchor, a peer that
  // writes faster than the program reads, or one that it waits for, would never get its turn.
  void gather_earlier_bytes(bool program_needs_link);
  // Call after the receiver has looked at the anchor. True, once, when the peer is proven.
  bool check();
  // True if bytes have been read from the anchor since the last call.
  bool tick();

  // The anchor's length must stay as proposed, so the program's sends wait.
  bool holds_sends() const { return hold_ticks_ > 0; }
  // A bulk sender waits too, for a while: each token is behind all that the kernel has buffered,
  // and the link is about to be far faster. An end that waits for its peer's bytes does not,
  // since it might stop reading them.
  bool paces_sends() const {
    constexpr uint64_t kMostBytes = 256 << 10;
    return pace_ticks_ > 0 && !awaits_earlier_bytes() &&
           sender_.anchor_length() - length_at_start_ > kMostBytes;
  }
  // This end takes no urgent byte, or the route has cleared its mark, so that it proves nothing.
  bool has_failed() const {
    return declined_ || (state_ == State::kAwaitingUrgentByte && signs_.urgent_byte_is_unmarked());
  }
  // The client has made its first proposal.
  bool has_begun() const { return state_ != State::kIdle || challenged_ || proposal_; }
  bool token_written() const { return state_ == State::kWritten; }
  bool peer_proven() const { return peer_proven_; }
  // A sign may be behind bytes that TCP has yet to deliver, or that the program has yet to read.
  bool waits_for_anchor() const;

 private:
  using Sign = record::Propose::Sign;
  enum class State : uint8_t {
    kIdle,
    kAwaitingEarlierBytes,  // This and the next are the server's.
    kAwaitingUrgentByte,
    kProposedUrgentByte,  // This and the next are the client's.
    kSentUrgentByte,
    kProposed,
    kAwaitingWindow,  // The peer expects the token, but TCP has no room for all of it.
    kWritten,
  };

  static constexpr int kPaceTicks = 25;

  bool awaits_earlier_bytes() const { return proposal_ || state_ == State::kAwaitingEarlierBytes; }
  void tick_pace();
  void propose(State state);
  bool takes(Sign sign) const;
  bool must_wait(const record::Propose& propose);
  void take_proposal();
  void answer(uint64_t offset);
  void answer_for_urgent_byte();
  void write_token();

  Role role_;
  Secrets secrets_;
  Link& link_;
  Sender& sender_;
  Receiver& receiver_;
  SignReader& signs_;
  UrgentData& urgent_;
  Order order_ = Order::kClientFirst;
  State state_ = State::kIdle;
  uint64_t proposed_ = 0;  // In kAwaitingEarlierBytes, by the peer.
  int proposals_ = 0;
  int hold_ticks_ = 0;
  int pace_ticks_ = kPaceTicks;  // That are left.
  int paced_ticks_ = 0;
  uint64_t queued_at_tick_ = 0;
  uint64_t length_at_start_ = sender_.anchor_length();
  std::optional<record::Propose> proposal_;     // The peer's, until it can be answered.
  uint64_t position_at_proposal_ = UINT64_MAX;  // The receiver's, at the peer's last.
  bool reads_slowly_ = false;
  bool declined_ = false;
  bool challenged_ = false;
  bool peer_proven_ = false;
  uint64_t position_at_tick_ = 0;
};

}  // namespace ibwsd
