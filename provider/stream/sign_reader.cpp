#include "provider/stream/sign_reader.hpp"

#include <poll.h>

#include "provider/stream/receiver.hpp"
#include "provider/stream/token.hpp"
#include "provider/support/finally.hpp"

namespace ibwsd {

// ---- What is expected.

bool SignReader::expects(Kind kind) const {
  return own_.kind == kind || std::ranges::find(earlier_, kind, &Sign::kind) != earlier_.end();
}

bool SignReader::may_expect(uint64_t position) const {
  return !has_earlier() || (position == position_ && !has_begun() && urgent_ != Urgent::kAnnounced);
}

void SignReader::expect(uint64_t position, const Sign& sign) {
  withdraw_own();
  own_ = position >= receiver_.anchor_position() ? sign : Sign{};
  position_ = position;
  urgent_ = Urgent::kExpected;
  urgent_sent_ = false;
}

void SignReader::expect_token(uint64_t position, const Token& challenge) {
  expect(position, {Kind::kToken, challenge});
}

void SignReader::expect_urgent_byte(uint64_t position) {
  expect(position, {Kind::kUrgentByte});
}

void SignReader::expect_nothing_from(uint64_t position) {
  if (position_ >= position) {
    withdraw_own();
  }
}

void SignReader::rule_out(auto is_ruled_out) {
  own_ = is_ruled_out(own_) ? Sign{} : own_;
  std::fill(std::remove_if(earlier_.begin(), earlier_.end(), is_ruled_out), earlier_.end(), Sign{});
  if (!expecting() && has_begun()) {
    receiver_.staged_.push(std::span(seen_).first(std::exchange(seen_size_, 0)));
  }
}

void SignReader::rule_out_all() {
  rule_out([](const Sign& /*sign*/) { return true; });
}

void SignReader::withdraw_own() {
  rule_out([this](const Sign& sign) { return &sign == &own_; });
}

bool SignReader::may_be_inherited() const {
  const bool urgent_byte_comes = urgent_sent_ || urgent_ > Urgent::kExpectedNext;
  return expecting() && position_ == receiver_.anchor_position() && !has_begun() &&
         !(expects_urgent_byte() && urgent_byte_comes) &&
         (own_.kind == Kind::kNone || earlier_.back().kind == Kind::kNone);
}

void SignReader::inherit(const Sign& sign) {
  position_ = receiver_.anchor_position();
  const auto free = std::ranges::find(earlier_, Kind::kNone, &Sign::kind);
  if (free != earlier_.end() && !(sign.kind == Kind::kUrgentByte && expects_urgent_byte())) {
    *free = sign;
  }
}

void SignReader::inherit_from(const SignReader& last) {
  earlier_ = last.earlier_;
  inherit(last.own_);
}

void SignReader::inherit_header(const Token& secret) {
  inherit({Kind::kHeader, secret});
}

// ---- Stripping.

void SignReader::advance() {
  if (expects_urgent_byte()) {
    strip_urgent_byte();
  }
  if (!expects_urgent_byte()) {
    strip_bytes();
  }
}

void SignReader::dig() {
  if (!expecting() || position_ <= receiver_.anchor_position()) {
    return;
  }
  const uint64_t depth = position_ - receiver_.anchor_position();
  // The count of unread bytes stops at the mark.
  const uint64_t wanted = urgent_ == Urgent::kAnnounced ? depth : depth + 1;
  const uint64_t staged = receiver_.staged_.size() + depth;
  if (staged <= kMostStaged && anchor_.unread() >= wanted) {
    receiver_.stage(staged, false);
  }
}

bool SignReader::begins(const Sign& sign, size_t size) const {
  if (sign.kind == Kind::kHeader) {
    return ReplayHeader::begins(std::span(seen_).first(size), sign.key);
  }
  return sign.kind == Kind::kToken &&
         token::begins(std::span(seen_).first<sizeof(Token)>(), size, sign.key);
}

// No read goes past the end of the shortest sign that is expected.
size_t SignReader::next_size() const {
  return (expects(Kind::kToken) ? sizeof(Token) : seen_.size()) - seen_size_;
}

void SignReader::strip_bytes() {
  while (expecting() && receiver_.anchor_position() >= position_) {
    IoCursor missing{std::span(seen_).subspan(seen_size_, next_size())};
    const IoResult got = receiver_.from_anchor(missing, missing.remaining(), true);
    if (got == -EAGAIN) {
      return;
    }
    rule_out([&](const Sign& sign) { return got <= 0 || !begins(sign, seen_size_ + got); });
    if (expecting()) {
      const size_t taken = receiver_.discard_from_anchor(got);
      on_stripped(taken, receiver_.anchor_position());
      anchor_.acknowledge();
    }
  }
}

void SignReader::on_stripped(size_t size, uint64_t end) {
  seen_size_ += static_cast<uint8_t>(size);
  if (size == 0 || next_size() > 0) {
    return;
  }
  const bool is_header = seen_size_ == ReplayHeader::kSize;
  token_matched_ = own_.kind == Kind::kToken;
  stripped_ += std::exchange(seen_size_, 0);
  rule_out_all();
  if (is_header) {
    const ReplayHeader header = ReplayHeader::decode(seen_);
    replay_end_ = end + header.end;
    if (header.offset != 0) {
      receiver_.fail(EPROTO);
    }
  }
}

bool SignReader::is_within_replay() const {
  return receiver_.anchor_position() < replay_end_;
}

void SignReader::catch_up(uint64_t taken) {
  if (!expects_urgent_byte()) {
    const size_t size = std::min<uint64_t>(taken, next_size());
    on_stripped(size, receiver_.anchor_position() + size);
  } else if (taken > 0) {
    rule_out_all();
  }
}

// Only a reset cuts a token short, so what looks like one before a FIN is the program's.
bool SignReader::on_end(bool was_reset) {
  const bool cuts_header = header_has_begun();
  seen_size_ = was_reset || cuts_header ? 0 : seen_size_;
  rule_out_all();
  return !cuts_header;
}

// ---- The urgent byte.

bool SignReader::is_ready_for_urgent_byte() {
  const uint64_t count = receiver_.arrived();
  if (count < position_) {
    return false;
  }
  // A client sends the byte only after the answer. One that is here already was sent for another
  // link, perhaps an impostor's, and says nothing of this one.
  if (count == position_ && urgent_ == Urgent::kExpected && !anchor_.urgent().is_announced()) {
    urgent_ = Urgent::kExpectedNext;
  } else {
    withdraw_own();
    urgent_ = took_urgent_byte() ? Urgent::kExpected : urgent_;
  }
  return true;
}

// The byte is taken at once, so that the program cannot ask for it. It keeps its place in the
// stream all the same.
void SignReader::look_for_urgent_byte() {
  if (urgent_ == Urgent::kExpected || urgent_ == Urgent::kExpectedNext) {
    // Counted first, so that a marked byte cannot arrive in between and seem to have no mark.
    const uint64_t count = urgent_ == Urgent::kExpectedNext ? receiver_.arrived() : 0;
    if (anchor_.urgent().is_announced()) {
      urgent_ = Urgent::kAnnounced;
      anchor_.commit();
    } else if (count > position_) {
      urgent_ = count == position_ + 1 ? Urgent::kUnmarked : Urgent::kExpected;
      anchor_.commit();
    }
  }
  if (urgent_ == Urgent::kAnnounced) {
    anchor_.urgent().take_if(token::kUrgentByte);
  }
}

// The program's own urgent byte may follow, and Linux then makes this one an ordinary byte. So it
// need not be at the mark.
void SignReader::strip_urgent_byte() {
  look_for_urgent_byte();
  if (receiver_.anchor_position() < position_) {
    return;
  }
  UrgentData& urgent = anchor_.urgent();
  const Finally restore([&, programs = urgent.set_inline(true)] {
    if (!programs) {
      urgent.set_inline(false);
    }
  });
  std::byte next{};
  IoCursor into{std::span(&next, 1)};
  const IoResult got = receiver_.from_anchor(into, 1, true);
  if (got == -EAGAIN) {
    return;
  }
  look_for_urgent_byte();
  const bool is_marked = urgent_ == Urgent::kAnnounced;
  const bool has_value = got > 0 && next == token::kUrgentByte;
  // Whether it is the program's own, the peer's next record tells.
  if (has_value && withholds_unmarked_byte() && !receiver_.link_closed_) {
    return;
  }
  const bool has_come = has_value && (is_marked || urgent_byte_is_unmarked());
  if (has_come) {
    urgent.set_outstanding(is_marked);
    stripped_ += static_cast<uint8_t>(receiver_.discard_from_anchor(1));
    urgent_ = is_marked && own_.kind == Kind::kUrgentByte ? Urgent::kTaken : urgent_;
    anchor_.acknowledge();
  }
  rule_out([&](const Sign& sign) { return has_come || sign.kind == Kind::kUrgentByte; });
}

bool SignReader::has_urgent_data() {
  const auto shown = [this] { return (anchor_.events() & POLLPRI) != 0; };
  return shown() && (!expects_urgent_byte() || (look_for_urgent_byte(), shown()));
}

}  // namespace ibwsd
