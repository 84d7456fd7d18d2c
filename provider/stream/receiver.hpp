#pragma once

#include <atomic>
#include <cerrno>
#include <utility>

#include "provider/stream/carriers.hpp"
#include "provider/stream/sign_reader.hpp"
#include "provider/stream/socket_buffers.hpp"

namespace ibwsd {

// The incoming direction. The program's bytes come from up to three places in turn: the anchor
// (less the peer's token), the ring, and the anchor again (less the header and the part of the
// replay that the ring had already). Offsets count from the first byte that came by the link.
//
// Reads give a count, 0 at the end, -EAGAIN, or, again and again, the error that ended it.
class Receiver {
 public:
  Receiver(Anchor& anchor, uint64_t anchor_position)
      : anchor_(anchor), anchor_position_(anchor_position) {}

  IoResult read(IoCursor& into) {
    if (!on_ring()) [[unlikely]] {
      return read_across_moves(into);
    }
    if (consumed_ == received_) {
      return has_end_ ? 0 : -EAGAIN;
    }
    const size_t size = std::min(into.remaining(), unread_in_ring());
    return read_from_link(into, size, [&] { return ring_.get(consumed_, size, into); });
  }
  // The same for a stream on its ring that no other holder can take over, or 0 if the bytes wrap
  // around its end or `into` is bad.
  size_t read_run(std::span<std::byte> into) {
    const size_t size = std::min(into.size(), unread_in_ring());
    const std::span<const std::byte> run = ring_.run(consumed_, consumed_ + size);
    if (run.size() != size || !guarded_copy(into.data(), run.data(), size)) [[unlikely]] {
      return 0;
    }
    consume(size);
    return size;
  }
  IoResult peek(IoCursor into);
  // See Stream.
  bool commit_peeked(size_t size);
  // What a one-byte peek would give.
  IoResult probe();
  // The bytes that a read could have now, counted up to about `enough`.
  size_t available(size_t enough);
  // Away from the ring: if more than `size` bytes are unread, drops the rest and fails.
  bool cut_off_after(size_t size);
  // Takes the steps that need no read by the program.
  void advance();

  // The next byte is in the ring of a live link, or will be.
  bool on_ring() const { return reached_ring() && staged_.empty(); }
  size_t unread_in_ring() const { return received_ - consumed_; }
  bool on_link() const { return opened_ && !link_closed_; }
  // What is left on the anchor is the program's, and there is nothing elsewhere.
  bool on_anchor_only() const;
  // A token, a header or bytes that the ring had already may yet come on the anchor.
  bool awaits_protocol_bytes();
  // The peer will write no more.
  bool ended();
  bool has_end() const { return has_end_; }
  // The link has told the end, and no byte before it has yet to come by a replay.
  bool has_all_bytes() const {
    return has_end_ && (phase_ != Phase::kAnchorAgain || replay_offset_ >= replay_end_);
  }
  int failure() const { return ended_ ? failure_ : 0; }
  // The anchor ended with no replay: the peer's process is gone.
  bool peer_vanished() const { return vanished_; }
  // The replay's header is from another holder of the peer's socket.
  bool peer_was_taken_over() const { return peer_was_taken_over_; }
  // It is from the process that had the link.
  bool peers_owner_replays() const {
    return header_size_ == header_.size() && !peer_was_taken_over_;
  }
  // The anchor shows bytes or an end that it would not show while the peer used the link.
  bool anchor_spoke();
  // The anchor's position behind the bytes that it has for this end.
  uint64_t arrived() { return anchor_position_ + anchor_.unread(); }
  // Sets aside those that precede `position`, so that TCP goes on delivering the rest.
  void gather_up_to(uint64_t position);
  void gather_before_link() { gather_up_to(link_start_); }
  bool has_all_before_link() { return phase_ != Phase::kAnchor || arrived() >= link_start_; }
  bool replay_began() { return opened_ && arrived() > link_start_; }

  SignReader& signs() { return signs_; }
  const SignReader& signs() const { return signs_; }
  // Some bytes look like the start of the token or the header, and may yet be the program's.
  bool in_doubt() const;
  // They are, since the rest of a real one would have come with them.
  void end_doubt();

  // These give false if the peer broke the protocol.
  bool on_open(const record::Open& open);
  bool on_switch(bool declined);
  bool on_end(uint64_t offset);
  bool on_data(size_t size, bool quiet) {
    if (size == 0) {
      quiet_ = quiet_ || quiet;
      return true;
    }
    if (!opened_ || has_end_ || lost_ring_ || size > ring_.capacity() - unread_in_ring()) {
      return false;
    }
    if (received_ == 0) [[unlikely]] {
      first_byte_ = ring_.run(0, 1)[0];
      anchor_.commit();
    }
    received_ += size;
    quiet_ = false;
    return true;
  }

  // A message that is read as it arrives.
  bool can_read_on_arrival(size_t size) const {
    return size > 0 && opened_ && !has_end_ && !lost_ring_ && received_ == consumed_ &&
           received_ > 0 && size <= ring_.capacity() - ring_.position(consumed_);
  }
  bool read_on_arrival(std::span<std::byte> into) {
    const std::byte* const message = ring_.run(consumed_, consumed_ + into.size()).data();
    if (!guarded_copy(into.data(), message, into.size())) [[unlikely]] {
      return false;
    }
    received_ += into.size();
    consume(into.size());
    quiet_ = false;
    return true;
  }

  bool on_rts() {
    quiet_ = false;
    return received_ > 0 && !has_end_;
  }
  // The program is to have `size` bytes that passed no ring. False if another holder has taken
  // over.
  bool on_rndv_read(size_t size) {
    if (!commit_read(size)) {
      return false;
    }
    received_ += size;
    consume(size);
    return true;
  }
  bool at_ring_end() const { return on_ring() && unread_in_ring() == 0 && !has_end_; }
  // Offers the peer a ring, the first or one of another size. False if there is no memory for it.
  bool offer_ring(Link& link, size_t size, const Token& secret);
  // Follows the peer of a link that shares its rings into another. If there is no memory for that,
  // the rest of the stream can only come by a replay.
  void follow_to_ring(Link& link, size_t size);
  bool lost_ring() const { return lost_ring_; }
  // Starts a move to another link, with a ring there. False if there is no memory for it.
  bool move_to(Link& link);
  // Whether all that the peer's program has sent is known to be here.
  void set_quiet(bool quiet) { quiet_ = quiet; }
  void expect_header() { header_outlook_ = Outlook::kComes; }
  bool expects_header() const { return header_outlook_ == Outlook::kComes; }
  // The peer will send a header only if it has bytes to skip.
  void expect_no_needless_header() { header_outlook_ = Outlook::kOnlyIfNeeded; }
  bool offering() const { return static_cast<bool>(offered_); }
  size_t capacity() const { return ring_.capacity(); }
  // The peer is owed credit once the program has read this much.
  size_t credit_step() const { return std::min(ring_.capacity(), limit_) / 4; }
  // See most_unread().
  void set_limit(size_t limit) { limit_ = limit; }
  uint64_t consumed() const { return consumed_; }
  uint64_t received() const { return received_; }
  // As Sender::surplus(), for the bytes that have been taken from the anchor.
  int64_t surplus() const {
    return static_cast<int64_t>(received_ - signs_.stripped() - header_size_ - skipped_);
  }
  uint64_t anchor_position() const { return anchor_position_; }

  enum class LinkEnd : uint8_t {
    kFinal,        // The peer closed its socket: the ring holds the rest.
    kAgreed,       // A move back to the anchor.
    kFault,        // The same, but bytes may have been lost on the way.
    kUnexplained,  // A move, or the death of the peer.
    kExiting,      // A move, or the exit that the peer announced.
  };
  // Before on_link_closed(), which moves the unread bytes to the heap. If the first gives false,
  // there is no memory for that. After the second, only a replay of them can end the stream
  // cleanly.
  bool reserve_leftover() { return link_closed_ || leftover_.reserve(unread_in_ring()); }
  void drop_unread();
  void fail(int error) { end_with(error); }
  void on_link_closed(LinkEnd link_end);
  // If the peer has exited, our own replay draws a reset. That says nothing about a stream whose
  // end the link has told.
  void excuse_reset() { reset_excused_ = true; }
  // A link that shares its rings may explain a reset, so until it closes reads do not report one.
  void defer_reset() { defers_reset_ = true; }
  // The peer died as the socket's only holder, having given the anchor `length` bytes.
  void on_last_holder_died(uint64_t length) { final_length_ = length; }
  // The anchor reports an error only once, so the read that follows may take its end for a FIN.
  // EPIPE marks a reset behind a FIN, which cuts nothing short.
  void on_error(int error) { cut_short_ = cut_short_ || (error != 0 && error != EPIPE); }
  // The same for a reset that the program has not had, and that a read must therefore report.
  void on_unreported_reset() { reset_unreported_ = true; }
  // Where the replay has bytes that the ring had too, leave them on the anchor.
  void prefer_anchor() { prefer_anchor_ = true; }
  // For a stream that must not wait for its program to read before it can take another link. The
  // second is on_anchor_only() but for the staged bytes, and the first stages what is in its way.
  void stage_until_on_anchor();
  bool on_anchor_or_staged() const;
  // The link has ended, and all that keeps the stream from the anchor is that a sign or a header
  // may come next. The peer may never write one.
  bool awaits_only_sign() const;
  // That expectation and the staged bytes pass to the stream that takes this one's place.
  void inherit_from(Receiver& last);
  // Whether on_anchor_only() can still come true without the program's reading.
  bool may_reach_anchor() const;

  // Keeps consumed() in `word` too, unless that is null.
  void mirror_consumed(std::atomic<uint64_t>* word) { consumed_word_ = word; }
  // Other processes may hold the socket.
  void on_shared() {
    shared_ = true;
    consumed_word_ = nullptr;
  }

  // For StreamCheckpoint. The state is all but the bytes.
  void fields(auto& codec) {
    codec(phase_, link_end_, link_closed_, opened_, quiet_, has_end_, ended_, vanished_, failure_,
          received_, consumed_, anchor_position_, link_start_, first_byte_, secret_, epoch_,
          replay_end_, reset_excused_, cut_short_, header_outlook_, anchor_error_, final_length_,
          taking_, staging_);
    if (phase_ != Phase::kAnchor) {
      codec(header_, header_size_, replay_offset_, needless_until_);
    }
    signs_.fields(codec);
  }
  ByteWindow staged() const { return staged_.window(committed_); }
  // The link's unread bytes. Those in a ring are left out unless `even_in_ring`.
  ByteWindow unread(bool even_in_ring) const {
    return link_closed_ ? ByteWindow{consumed_, {leftover_.front()}}
                        : ring_.window(consumed_, even_in_ring ? received_ : consumed_);
  }
  // After fields(). The last owner had read the link's bytes up to `consumed`, and the anchor's up
  // to `anchor_read`.
  void recover(std::vector<std::byte> staged, SavedWindow unread, uint64_t consumed,
               uint64_t anchor_read);
  // Follows that for a receiver that had a link, in the place of on_link_closed().
  void on_link_abandoned(LinkEnd link_end) {
    link_end_ = std::exchange(link_closed_, true) ? link_end_ : link_end;
  }

 private:
  friend class SignReader;

  enum class Phase : uint8_t { kAnchor, kLink, kAwaitingReplay, kSkippingReplay, kAnchorAgain };
  enum class Outlook : uint8_t { kUnknown, kComes, kOnlyIfNeeded, kInDoubt };

  void consume(size_t size) {
    consumed_ += size;
    if (consumed_word_ != nullptr) {
      consumed_word_->store(consumed_, std::memory_order_relaxed);
    }
  }
  bool commit_read(size_t size) { return !shared_ || anchor_.commit_read(consumed_ + size); }
  // `copy` fills the cursor with the link's next `size` bytes, or gives false if it is bad.
  template <typename Copy>
  [[gnu::always_inline]] IoResult read_from_link(IoCursor& into, size_t size, Copy copy) {
    const IoCursor start = into;
    if (!copy()) [[unlikely]] {
      return -EFAULT;
    }
    if (!commit_read(size)) [[unlikely]] {
      into = start;
      return -EAGAIN;
    }
    consume(size);
    return static_cast<IoResult>(size);
  }
  IoResult read_across_moves(IoCursor& into);
  IoResult read_staged(IoCursor& into);
  IoResult take(IoCursor& into, bool peek);
  IoResult take_before_link(IoCursor& into, bool peek);
  IoResult take_from_link(IoCursor& into, bool peek);
  IoResult from_anchor(IoCursor& into, uint64_t limit, bool peek);
  void catch_up(uint64_t taken);
  bool reached_ring() const { return phase_ == Phase::kLink && !link_closed_; }
  void stage(size_t wanted, bool even_from_ring);
  size_t discard_from_anchor(size_t size);
  void announce(Link& link, const Ring& ring) const;
  bool doubts_header() const {
    return phase_ == Phase::kAwaitingReplay && header_outlook_ == Outlook::kInDoubt && !ended_;
  }
  bool header_starts();
  void read_header();
  void skip_replay();
  // The kernel would show the program a reset that only our own token has drawn.
  bool explains_reset() const { return final_length_ != UINT64_MAX; }
  void end_with(int failure);
  int failure_at_anchor_end(int anchor_error) const;

  Phase phase_ = Phase::kAnchor;
  bool link_closed_ = false;
  bool opened_ = false;
  bool quiet_ = true;
  bool has_end_ = false;  // The stream ends at `received_`.
  bool lost_ring_ = false;
  bool shared_ = false;
  Ring ring_;
  uint64_t received_ = 0;
  uint64_t consumed_ = 0;
  size_t limit_ = most_unread({}, {});
  std::atomic<uint64_t>* consumed_word_ = nullptr;
  ByteQueue staged_;        // Taken early from where they were; they precede all else.
  uint64_t staging_ = 0;    // So many of their last may not have left that place yet.
  uint64_t committed_ = 0;  // So many of their first count as read for the other holders.
  Ring offered_;
  ByteQueue leftover_;  // What the ring held when the link closed.

  Anchor& anchor_;
  uint64_t anchor_position_;
  uint64_t link_start_ = 0;
  bool taking_ = false;  // A call to the kernel may be moving the anchor's position.
  bool ended_ = false;   // The anchor gives no more.
  bool vanished_ = false;
  bool reset_excused_ = false;
  bool cut_short_ = false;
  bool reset_unreported_ = false;
  int failure_ = 0;
  bool defers_reset_ = false;
  int anchor_error_ = 0;  // The anchor reports it only once.
  uint64_t final_length_ = UINT64_MAX;

  SignReader signs_{*this, anchor_};

  LinkEnd link_end_ = LinkEnd::kAgreed;
  bool prefer_anchor_ = false;
  bool peer_was_taken_over_ = false;
  std::byte first_byte_{};
  Token secret_{};
  uint32_t epoch_ = 0;
  std::array<std::byte, ReplayHeader::kSize> header_{};
  uint64_t header_size_ = 0;
  Outlook header_outlook_ = Outlook::kUnknown;
  uint64_t replay_offset_ = 0;
  uint64_t replay_end_ = 0;
  uint64_t needless_until_ = 0;  // Below this offset the replay may have other bytes than the ring.
  uint64_t skipped_ = 0;         // Cut off, or replayed though the ring had them.
};

}  // namespace ibwsd
