#pragma once

#include "provider/stream/carriers.hpp"

namespace ibwsd {

class Receiver;

// The part of a Receiver that keeps the protocol's bytes from the program until the peer's stream
// has left the anchor. Such a **sign** is the peer's token, or the urgent byte that precedes it.
//
// A link may end when the peer has yet to decide whether it writes a sign, or the header of a
// replay. If the peer then writes nothing, the next stream inherits the expectation, since only the
// anchor's next bytes can settle it. So several signs may be expected, but all at one position, and
// at most one of them comes.
class SignReader {
 public:
  SignReader(Receiver& receiver, Anchor& anchor) : receiver_(receiver), anchor_(anchor) {}

  bool expecting() const { return own_.kind != Kind::kNone || has_earlier(); }
  uint64_t position() const { return position_; }
  // Strips what has come.
  void advance();
  // Sets aside the bytes before the sign, for a program that does not read them.
  void dig();
  // Some bytes look like the start of a sign, and may yet be the program's.
  bool in_doubt() const { return has_begun() && !header_has_begun(); }
  // No sign comes, and what has been seen is the program's.
  void rule_out_all();
  uint64_t stripped() const { return stripped_ + seen_size_; }

  // False while an earlier link's sign may come at another position, or has begun to.
  bool may_expect(uint64_t position) const;
  // The peer's answer to `challenge` will be at `position`, unless the peer has written on. This
  // and the next replace what was expected for this link.
  void expect_token(uint64_t position, const Token& challenge);
  void expect_urgent_byte(uint64_t position);
  // The peer will write no sign for this link at or past `position`.
  void expect_nothing_from(uint64_t position);
  bool token_matched() const { return token_matched_; }

  bool expects_urgent_byte() const { return expects(Kind::kUrgentByte); }
  // True once all that precedes the urgent byte has arrived. Only a byte that then arrives by
  // itself is known for that one without its mark.
  bool is_ready_for_urgent_byte();
  bool took_urgent_byte() const { return urgent_ == Urgent::kTaken; }
  // The peer says that the byte at `position` is not its program's.
  void on_urgent_byte_sent(uint64_t position) {
    urgent_sent_ = own_.kind == Kind::kUrgentByte && position == position_;
  }
  // Until it does, a byte that has come there by itself with no mark may be either.
  bool withholds_unmarked_byte() const { return urgent_ == Urgent::kUnmarked && !urgent_sent_; }
  // It has come by itself, and has no mark.
  bool urgent_byte_is_unmarked() const { return urgent_ == Urgent::kUnmarked && urgent_sent_; }
  // Whether the program has urgent data to read.
  bool has_urgent_data();

  // Nothing of a sign has been seen or announced, and the next stream has room for one more.
  bool may_be_inherited() const;
  void inherit_from(const SignReader& last);
  // A replay from offset 0 may begin here, with a header that has this secret.
  void inherit_header(const Token& secret);
  // Such a header has come, and the program has yet to read all of its replay.
  bool is_within_replay() const;

  // The anchor gives no more, after a reset if `was_reset`. False if a header is cut short.
  bool on_end(bool was_reset);
  // The last owner ended during a read that took so many bytes at the sign's position.
  void catch_up(uint64_t taken);
  void fields(auto& codec) {
    // The last two tell a decoder whether more follows.
    codec(replay_end_, stripped_, token_matched_, own_.kind, earlier_.front().kind);
    if (expecting()) {
      codec(position_, own_.key, seen_, seen_size_, urgent_, urgent_sent_);
      for (Sign& sign : earlier_) {
        codec(sign.kind, sign.key);
      }
    }
  }

 private:
  enum class Kind : uint8_t { kNone, kToken, kUrgentByte, kHeader };
  struct Sign {
    Kind kind = Kind::kNone;
    Token key{};  // A token's challenge, or a header's secret.
  };
  enum class Urgent : uint8_t {
    kExpected,
    kExpectedNext,  // The anchor has been seen to end just before it.
    kUnmarked,      // Some firewalls clear TCP's urgent flag.
    kAnnounced,
    kTaken,
  };

  bool has_earlier() const { return earlier_.front().kind != Kind::kNone; }
  bool has_begun() const { return seen_size_ > 0; }
  bool header_has_begun() const {
    return seen_size_ >= ReplayHeader::kSureMatch && expects(Kind::kHeader);
  }
  bool expects(Kind kind) const;
  void expect(uint64_t position, const Sign& sign);
  void inherit(const Sign& sign);
  // Stops expecting the signs for which `is_ruled_out` holds. If none is left, what has been seen
  // is the program's.
  void rule_out(auto is_ruled_out);
  void withdraw_own();
  bool begins(const Sign& sign, size_t size) const;
  size_t next_size() const;
  void strip_bytes();
  // `end` is the anchor's position behind those bytes.
  void on_stripped(size_t size, uint64_t end);
  void look_for_urgent_byte();
  void strip_urgent_byte();

  Receiver& receiver_;
  Anchor& anchor_;
  uint64_t position_ = 0;
  uint64_t replay_end_ = 0;  // A position of the anchor.
  Sign own_;
  std::array<Sign, 3> earlier_;  // Those in use come first.
  std::array<std::byte, ReplayHeader::kSize> seen_{};
  uint8_t seen_size_ = 0;
  uint8_t stripped_ = 0;  // The bytes of whole signs.
  bool token_matched_ = false;
  Urgent urgent_ = Urgent::kExpected;
  bool urgent_sent_ = false;
};

}  // namespace ibwsd
