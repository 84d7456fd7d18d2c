#include "provider/stream/receiver.hpp"

#include <poll.h>

#include <cerrno>
#include <limits>
#include <utility>

namespace ibwsd {
namespace {

constexpr uint64_t kNoLimit = std::numeric_limits<uint64_t>::max();
constexpr size_t kStagingPiece = 4096;

}  // namespace

// Goes on until nothing is left: an edge-triggered reader takes a short read for an empty socket.
IoResult Receiver::read_across_moves(IoCursor& into) {
  IoResult total = 0;
  while (into.remaining() > 0) {
    advance();
    const IoResult got = staged_.empty() ? take(into, false) : read_staged(into);
    if (got <= 0) {
      return total > 0 ? total : got;
    }
    total += got;
  }
  advance();
  return total;
}

IoResult Receiver::read_staged(IoCursor& into) {
  const IoCursor start = into;
  const IoResult got = staged_.pop(into);
  committed_ = 0;
  if (!anchor_.commit()) {
    into = start;
    return -EAGAIN;
  }
  return got;
}

// A peek leaves its bytes in the ring, or else stages them if there is memory.
bool Receiver::commit_peeked(size_t size) {
  if (on_ring()) {
    return commit_read(size);
  }
  committed_ = std::min(size, staged_.size());
  return anchor_.commit();
}

IoResult Receiver::peek(IoCursor into) {
  if (!on_ring()) {
    stage(into.remaining(), true);
  }
  return staged_.empty() ? take(into, true) : staged_.peek(into);
}

IoResult Receiver::probe() {
  advance();
  std::array<std::byte, 1> byte{};
  IoCursor into(byte);
  return staged_.empty() ? take(into, true) : 1;
}

size_t Receiver::available(size_t enough) {
  if (!reached_ring()) {
    stage(enough, false);
  }
  return staged_.size() + (reached_ring() ? unread_in_ring() : 0);
}

// A peek cannot look past a token or a move, so the bytes that it wants are gathered first. They
// are copied before they are taken, so that a checkpoint never lacks them.
void Receiver::stage(size_t wanted, bool even_from_ring) {
  std::vector<std::byte> buffer;
  for (advance(); staged_.size() < wanted && (even_from_ring || !reached_ring()); advance()) {
    buffer.resize(kStagingPiece);
    IoCursor into{std::span(buffer).first(std::min(buffer.size(), wanted - staged_.size()))};
    const IoResult got = staged_.reserve(into.remaining()) ? take(into, true) : -ENOMEM;
    if (got <= 0) {
      return;
    }
    staged_.push(std::span(buffer).first(got));
    staging_ = got;
    anchor_.commit();
    IoCursor nowhere = IoCursor::discarding(got);
    const IoResult taken = std::max<IoResult>(take(nowhere, false), 0);
    staged_.take_back(std::exchange(staging_, 0) - taken);
    // Another holder has taken over, and the ring would show the same bytes for ever.
    if (taken == 0) {
      return;
    }
  }
}

// The count of unread bytes stops at the mark of urgent data.
void Receiver::gather_up_to(uint64_t position) {
  const uint64_t depth = position - std::min(position, anchor_position_);
  if (phase_ == Phase::kAnchor && depth > 0 && staged_.size() + depth <= kMostStaged) {
    stage(staged_.size() + std::min<uint64_t>(depth, anchor_.unread()), false);
  }
}

IoResult Receiver::take(IoCursor& into, bool peek) {
  if (phase_ == Phase::kAnchor) {
    return take_before_link(into, peek);
  }
  if (phase_ != Phase::kAnchorAgain) {
    return take_from_link(into, peek);
  }
  const IoResult got = from_anchor(into, kNoLimit, peek);
  replay_offset_ += got > 0 && !peek ? got : 0;
  // The FIN may follow much later, or be withheld for the next link.
  return got == -EAGAIN && has_all_bytes() ? 0 : got;
}

IoResult Receiver::take_before_link(IoCursor& into, bool peek) {
  uint64_t limit = opened_ ? link_start_ - anchor_position_ : kNoLimit;
  if (signs_.expecting()) {
    limit = signs_.position() - std::min(signs_.position(), anchor_position_);
  }
  return limit > 0 ? from_anchor(into, limit, peek) : -EAGAIN;
}

IoResult Receiver::take_from_link(IoCursor& into, bool peek) {
  const size_t size = std::min(into.remaining(), unread_in_ring());
  if (size == 0) {
    if (has_end_) {
      return 0;
    }
    return ended_ ? -failure_ : -EAGAIN;
  }
  const auto copy = [&] {
    return link_closed_ ? leftover_.peek(into) >= 0 : ring_.get(consumed_, size, into);
  };
  if (peek) {
    return copy() ? static_cast<IoResult>(size) : -EFAULT;
  }
  const IoResult got = read_from_link(into, size, copy);
  leftover_.drop(link_closed_ && got > 0 ? size : 0);
  return got;
}

IoResult Receiver::from_anchor(IoCursor& into, uint64_t limit, bool peek) {
  if (ended_) {
    return -failure_;
  }
  if (!peek) {
    taking_ = true;
    anchor_.commit();
  }
  IoResult got = anchor_error_ != 0 ? -anchor_error_ : anchor_.receive(into, limit, peek);
  got = got == 0 && reset_unreported_ ? -ECONNRESET : got;
  taking_ = false;
  if (got > 0) {
    anchor_position_ += peek ? 0 : got;
  } else if (got == 0 && ring_) {
    // The FIN may have overtaken the link's records. It ends the link, and that brings them all.
    return -EAGAIN;
  } else if (got != -EAGAIN && got != -EFAULT) {
    anchor_error_ = static_cast<int>(-got);
    if (anchor_error_ != 0 && defers_reset_ && !link_closed_) {
      return -EAGAIN;
    }
    vanished_ =
        phase_ == Phase::kAwaitingReplay && header_size_ <= ReplayHeader::kFallbackProbeSize;
    // A killed peer's kernel resets the connection if our token was unread.
    const bool explained = anchor_error_ == ECONNRESET && anchor_position_ >= final_length_;
    end_with(failure_at_anchor_end(explained ? 0 : anchor_error_));
    return -failure_;
  }
  return got;
}

void Receiver::end_with(int failure) {
  ended_ = true;
  const bool is_whole = signs_.on_end(failure != 0 || cut_short_ || anchor_error_ != 0);
  failure_ = failure != 0 || is_whole ? failure : ECONNRESET;
}

// The anchor's FIN is the stream's end only if no byte can be missing before it.
int Receiver::failure_at_anchor_end(int anchor_error) const {
  if (vanished_) {
    const bool told = has_end_ || link_end_ == LinkEnd::kExiting;
    if (anchor_error != 0 && !(told && reset_excused_)) {
      return has_end_ ? EPIPE : anchor_error;
    }
    const bool fault = link_end_ == LinkEnd::kFault || header_size_ > 0;
    return told || (quiet_ && !fault) ? 0 : ECONNRESET;
  }
  bool whole = has_end_;
  if (phase_ == Phase::kAnchor) {
    whole = !opened_ && !signs_.is_within_replay();
  } else if (phase_ == Phase::kAnchorAgain) {
    whole = replay_offset_ >= replay_end_;
  }
  if (anchor_error != 0) {
    return anchor_error;
  }
  return whole ? 0 : ECONNRESET;
}

void Receiver::advance() {
  if (phase_ == Phase::kAnchor) {
    signs_.advance();
    if (opened_ && anchor_position_ == link_start_) {
      phase_ = Phase::kLink;
    }
  }
  if (phase_ == Phase::kLink && link_closed_ && link_end_ != LinkEnd::kFinal) {
    const bool headerless = received_ == 0 && header_outlook_ == Outlook::kOnlyIfNeeded;
    phase_ = headerless ? Phase::kSkippingReplay : Phase::kAwaitingReplay;
  }
  if (phase_ == Phase::kAwaitingReplay) {
    read_header();
  }
  if (phase_ == Phase::kSkippingReplay) {
    skip_replay();
  }
}

size_t Receiver::discard_from_anchor(size_t size) {
  IoCursor nowhere = IoCursor::discarding(size);
  return std::max<IoResult>(from_anchor(nowhere, size, false), 0);
}

bool Receiver::cut_off_after(size_t size) {
  if (available(size + 1) <= size || reached_ring()) {
    return false;
  }
  skipped_ += staged_.size() - size;
  staged_.take_back(staged_.size() - size);
  end_with(ECONNRESET);
  return true;
}

bool Receiver::in_doubt() const {
  return signs_.in_doubt() || doubts_header();
}

void Receiver::end_doubt() {
  advance();
  if (doubts_header()) {
    phase_ = Phase::kSkippingReplay;
    header_outlook_ = Outlook::kComes;
  } else if (signs_.in_doubt()) {
    signs_.rule_out_all();
  }
}

// False while that is open; if the replay has no header, the phase moves on.
bool Receiver::header_starts() {
  // Looked at first, so that no byte can come between it and the peek.
  const uint32_t ending = anchor_.events() & (POLLRDHUP | POLLHUP);
  // A peer that never learnt that we saw it leave may end its stream with nothing to replay.
  if (ending != 0 && received_ == 0 && link_end_ != LinkEnd::kExiting && anchor_.unread() == 0) {
    phase_ = Phase::kSkippingReplay;
    return false;
  }
  IoCursor start{std::span(header_).first(ReplayHeader::kSureMatch)};
  const IoResult got = from_anchor(start, start.remaining(), true);
  if (got <= 0) {
    return false;
  }
  bool starts = header_[0] != first_byte_;
  if (received_ == 0) {
    starts = ReplayHeader::begins(std::span(header_).first(got), secret_);
    const bool sure = static_cast<size_t>(got) == ReplayHeader::kSureMatch;
    if (starts && !sure && ending == 0) {
      header_outlook_ = Outlook::kInDoubt;
      return false;
    }
    // A reset may cut a header short, and a FIN never does.
    starts = starts && (sure || ending != POLLRDHUP);
  }
  phase_ = starts ? phase_ : Phase::kSkippingReplay;
  header_outlook_ = Outlook::kComes;
  return starts;
}

void Receiver::read_header() {
  if (header_outlook_ != Outlook::kComes && !header_starts()) {
    return;
  }
  while (header_size_ < header_.size()) {
    IoCursor rest{std::span(header_).subspan(header_size_)};
    const IoResult got = from_anchor(rest, rest.remaining(), true);
    const size_t taken = got > 0 ? discard_from_anchor(got) : 0;
    if (taken == 0) {
      return;
    }
    header_size_ += taken;
  }
  const ReplayHeader header = ReplayHeader::decode(header_);
  if (header.secret != secret_ || header.epoch <= epoch_ ||
      header.offset > std::min(header.end, received_) ||
      (!header.takeover && header.end < received_)) {
    return end_with(EPROTO);
  }
  // The bytes of a rendezvous that the last owner was killed in are counted as if the replay ended
  // with them.
  const uint64_t beyond = received_ - std::min(received_, header.end);
  peer_was_taken_over_ = header.takeover;
  needless_until_ = beyond > 0 ? received_ : 0;
  replay_offset_ = header.offset + beyond;
  replay_end_ = header.end + beyond;
  phase_ = Phase::kSkippingReplay;
}

// Skips only as far as the program has read, so that the anchor can take over at any moment.
void Receiver::skip_replay() {
  for (const uint64_t end = std::max(consumed_, needless_until_); replay_offset_ < end;) {
    const size_t got = discard_from_anchor(end - replay_offset_);
    if (got == 0) {
      return;
    }
    replay_offset_ += got;
    skipped_ += got;
  }
  if (replay_offset_ == consumed_ && (prefer_anchor_ || consumed_ == received_)) {
    replay_end_ = std::max(replay_end_, received_);
    received_ = consumed_;
    leftover_ = {};
    phase_ = Phase::kAnchorAgain;
    anchor_.acknowledge();
  }
}

void Receiver::stage_until_on_anchor() {
  while (link_closed_ && !on_anchor_or_staged()) {
    const size_t before = staged_.size();
    stage(before + kStagingPiece, true);
    if (staged_.size() == before) {
      return;
    }
  }
}

bool Receiver::on_anchor_only() const {
  return staged_.empty() && on_anchor_or_staged();
}

bool Receiver::on_anchor_or_staged() const {
  const bool never_left = phase_ == Phase::kAnchor && !opened_ && !signs_.expecting() &&
                          (prefer_anchor_ || !signs_.is_within_replay());
  const bool back =
      phase_ == Phase::kAnchorAgain && (prefer_anchor_ || replay_offset_ >= replay_end_);
  return (never_left || back) && failure() == 0 && !explains_reset() && !reset_unreported_;
}

bool Receiver::awaits_only_sign() const {
  if (!link_closed_ || ended_ || explains_reset() || reset_unreported_) {
    return false;
  }
  if (phase_ == Phase::kAnchor) {
    return signs_.may_be_inherited();
  }
  // A sender that has had no OPENED writes no header, and may have nothing to replay.
  return phase_ == Phase::kAwaitingReplay && header_outlook_ == Outlook::kUnknown &&
         received_ == 0 && replay_end_ == 0 && link_end_ != LinkEnd::kExiting;
}

void Receiver::inherit_from(Receiver& last) {
  staged_ = std::exchange(last.staged_, {});
  signs_.inherit_from(last.signs_);
  if (last.phase_ == Phase::kAwaitingReplay) {
    signs_.inherit_header(last.secret_);
  }
}

bool Receiver::awaits_protocol_bytes() {
  advance();
  const bool awaits = signs_.expecting() || (opened_ && phase_ != Phase::kAnchorAgain);
  return awaits && (anchor_.events() & POLLRDHUP) == 0;
}

bool Receiver::may_reach_anchor() const {
  if (!staged_.empty() || failure() != 0 || vanished_ || explains_reset() || reset_unreported_) {
    return false;
  }
  if (phase_ == Phase::kAnchor) {
    return !opened_ &&
           (!signs_.expecting() || anchor_position_ >= signs_.position() || !link_closed_);
  }
  if (phase_ == Phase::kLink) {
    return !link_closed_;
  }
  return phase_ == Phase::kAnchorAgain ||
         (!ended_ && std::max(replay_offset_, needless_until_) <= consumed_);
}

bool Receiver::ended() {
  if (has_end_ && has_all_before_link()) {
    return phase_ != Phase::kAnchorAgain || replay_offset_ + anchor_.unread() >= replay_end_;
  }
  return ended_ || (!ring_ && (anchor_.events() & POLLRDHUP) != 0);
}

bool Receiver::anchor_spoke() {
  return (anchor_.events() & (POLLRDHUP | POLLERR)) != 0 || replay_began();
}

bool Receiver::offer_ring(Link& link, size_t size, const Token& secret) {
  Ring ring(link.allocate(size, Link::Use::kReceiving));
  if (!ring) {
    return false;
  }
  secret_ = secret;

  announce(link, ring);
  (ring_ ? offered_ : ring_) = std::move(ring);
  return true;
}

// The peer has copied the unread bytes there.
void Receiver::follow_to_ring(Link& link, size_t size) {
  Ring next(lost_ring_ ? nullptr : link.allocate(size, Link::Use::kReceiving));
  lost_ring_ = !next;
  if (lost_ring_) {
    // A ring grows only for more bytes, so no end without them is clean.
    replay_end_ = received_ + 1;
  } else {
    ring_ = std::move(next);
  }
}

void Receiver::announce(Link& link, const Ring& ring) const {
  link.send_record(
      record::RingOffer{.key = ring.block().key,
                        .address = reinterpret_cast<uintptr_t>(ring.block().bytes.data()),
                        .size = ring.capacity(),
                        .move_secret = secret_});
}

// The peer may have switched to the offered ring, and filled it, with a record that was lost.
bool Receiver::move_to(Link& link) {
  const size_t size = std::max(ring_.capacity(), offered_.capacity());
  offered_ = {};
  Ring ring(link.allocate(size, Link::Use::kReceiving));
  if (!ring) {
    return false;
  }
  ring_.copy_to(ring, consumed_, received_);
  ring_ = std::move(ring);
  link.send_record(record::Move{.consumed = consumed_, .received = received_});
  announce(link, ring_);
  return true;
}

bool Receiver::on_open(const record::Open& open) {
  // If reads have passed the offset, the link died and this is the replay that has no header.
  if (!ring_ || opened_ || open.anchor_length < anchor_position_) {
    return false;
  }
  opened_ = true;
  link_start_ = open.anchor_length;
  epoch_ = open.epoch;
  advance();
  return true;
}

bool Receiver::on_switch(bool declined) {
  Ring next(offered_.release());
  if (!next || (!declined && unread_in_ring() > next.capacity())) {
    return false;
  }
  if (!declined) {
    ring_.copy_to(next, consumed_, received_);
    ring_ = std::move(next);
  }
  return true;
}

bool Receiver::on_end(uint64_t offset) {
  has_end_ = opened_ && offset == received_;
  return has_end_;
}

void Receiver::drop_unread() {
  replay_end_ = std::exchange(received_, consumed_);
  has_end_ = quiet_ = false;
}

// Does what would have followed the read during which the last owner ended.
void Receiver::catch_up(uint64_t taken) {
  if (signs_.expecting() && anchor_position_ >= signs_.position()) {
    signs_.catch_up(taken);
  } else if (phase_ == Phase::kAwaitingReplay) {
    header_size_ = std::min<uint64_t>(header_size_ + taken, header_.size());
  } else if (phase_ != Phase::kAnchor) {
    replay_offset_ += taken;
  }
  anchor_position_ += taken;
}

void Receiver::recover(std::vector<std::byte> staged, SavedWindow unread, uint64_t consumed,
                       uint64_t anchor_read) {
  const uint64_t taken =
      std::exchange(taking_, false) ? anchor_read - std::min(anchor_read, anchor_position_) : 0;
  catch_up(taken);
  const uint64_t read = consumed - std::min(consumed, consumed_);
  staged_ = ByteQueue(std::move(staged));
  staged_.take_back(staging_ - std::min(staging_, taken + read));
  staging_ = 0;
  leftover_ = ByteQueue(std::move(unread.bytes));
  leftover_.drop(std::min<uint64_t>(read, leftover_.size()));
  consumed_ += read;
  const uint64_t had = std::exchange(received_, consumed_ + leftover_.size());
  // What only the ring had must come again before the stream can end.
  if (had > received_) {
    replay_end_ = std::max(replay_end_, had);
    has_end_ = false;
  }
}

void Receiver::on_link_closed(LinkEnd link_end) {
  if (!link_closed_) {
    ring_.copy_to(leftover_, consumed_, received_);
  }
  ring_ = {};
  offered_ = {};
  link_closed_ = true;
  link_end_ = link_end;
  advance();
}

}  // namespace ibwsd
