#pragma once

#include "provider/stream/rendezvous.hpp"
#include "provider/stream/socket_buffers.hpp"

namespace ibwsd {

// The outgoing direction. It starts on the anchor, may move to a link and on to others, and may
// come back. Offsets count from the first byte that went to a link; those bytes are kept until the
// peer's program has read them, so that any move can replay them.
//
// The ring that keeps them is the socket's send buffer. It grows without the peer's help, and the
// peer's ring, which is the window, follows it.
class Sender {
 public:
  // A write is accepted in pieces, so that the peer copies one out while the next is copied in.
  static constexpr size_t kPiece = (64 << 10) - kOddMargin;

  Sender(Anchor& anchor, uint64_t anchor_length) : anchor_(anchor), anchor_length_(anchor_length) {}

  // On the anchor.
  IoResult write_to_anchor(IoCursor& from, int flags);
  // Queues bytes for drain() to send.
  void inject(std::span<const std::byte> bytes);
  // Queues the token, which drain() sends ahead of any more of the program's bytes.
  void inject_token(const Token& token);
  // The same for token::kUrgentByte.
  void inject_urgent_byte();
  // Whether a token or a header that came next would reach the peer in one piece. No other may be
  // written, since the peer could not tell its first part from the program's bytes.
  bool sends_sign_whole();
  // Returns the anchor's errno if it is broken, else 0.
  int drain();
  void push() { anchor_.push(); }
  void push_unsent();
  void commit() { anchor_.commit(); }
  bool drained() const { return backlog_.empty(); }
  size_t queued_on_anchor() { return anchor_.unacknowledged(); }
  uint64_t anchor_length() const { return anchor_length_; }
  // The same without the backlog.
  uint64_t given_to_anchor() const { return anchor_length_ - backlog_.size(); }
  // How many more bytes the program has sent than the anchor has been given. The anchor lacks the
  // link's, and has the protocol's and a replay's.
  int64_t surplus() const {
    return static_cast<int64_t>(written_ + backlog_.size() - not_programs_);
  }
  // An end of the anchor now would cut a token, a header or a replay short.
  bool owes_anchor() const { return !backlog_.empty() && !token_waits_; }
  // A call that the library did not see has written to the anchor.
  bool anchor_has_strays() { return !fin_sent_ && anchor_.longer_than(given_to_anchor()); }
  bool fin_sent() const { return fin_sent_; }

  // Moves to the link, given the peer's first kRing. False if there is no memory for that.
  bool open(Link& link, const record::RingOffer& ring);
  bool on_link() const { return link_ != nullptr; }
  bool shares_ring() const { return shares_ring_; }
  // Other processes may hold the socket.
  void on_shared() { shared_ = true; }
  bool is_shared() const { return shared_; }
  // The peer knows that the stream has left the anchor.
  void confirm() {
    confirmed_ = true;
    inline_limit_ = link_->inline_limit();
  }
  bool confirmed() const { return confirmed_; }

  // A move to another link: cancel_rndv(), pause(), use(), then the peer's kMove and kRing. The
  // last two give false if the record does not fit what was sent, or if there is no memory.
  void pause();
  void use(Link& link);
  bool rewind(const record::Move& move);
  bool resume(const record::RingOffer& ring);
  // Starts the replay's header on the anchor, without leaving the link.
  void send_fallback_probe();
  bool fallback_probe_sent() const { return fallback_probe_sent_; }

  // On the link.
  size_t room() const { return rndv_.busy() ? 0 : room_in_ring(); }
  bool writable() const {
    return rndv_.busy() ? room_behind_rndv() >= limit_ / 4 : room_in_ring() >= depth_ / 4;
  }
  // How many unread bytes there may be with the present ring.
  size_t depth() const { return depth_; }
  // The same with any ring; see most_unread().
  size_t limit() const { return limit_; }
  void set_limit(size_t limit) {
    limit_ = limit;
    depth_ = std::min(capacity(), limit);
  }
  // Gives 0 if the buffers are bad, if there is no room, or if another holder has taken over.
  size_t accept(IoCursor& from) {
    const IoCursor start = from;
    const size_t size = std::min({from.remaining(), room(), kPiece});
    const auto fill = [&](std::span<std::byte> part) { return link_->fill(part, from); };
    if (size > inline_limit_ && shares_ring_ ? !kept_.copy_runs(written_, size, from, fill)
                                             : !kept_.put(written_, size, from)) [[unlikely]] {
      return 0;
    }
    written_ += size;
    const bool is_early = written_ == size || !confirmed_;
    if (is_early ? !commit_early_bytes(size) : shared_ && !anchor_.commit_sent()) [[unlikely]] {
      written_ -= size;
      from = start;
      return 0;
    }
    if (shares_ring_) {
      link_->on_accepted(written_);
    }
    return size;
  }
  // The same for a few bytes that there is room for, behind others that are not yet posted. The
  // sender must be confirmed().
  [[gnu::always_inline]] bool append(std::span<const std::byte> bytes) {
    const std::span<std::byte> run = kept_.run(written_, written_ + bytes.size());
    if (run.size() < bytes.size()) [[unlikely]] {
      if (IoCursor from(bytes); !kept_.put(written_, bytes.size(), from)) {
        return false;
      }
    } else if (!guarded_copy(run.data(), bytes.data(), run.size())) [[unlikely]] {
      return false;
    }
    written_ += bytes.size();
    if (shares_ring_) {
      link_->on_accepted(written_);
      if (written_ % kPrefetchSize < bytes.size()) [[unlikely]] {
        prefetch_lines();
      }
    }
    return true;
  }
  // Accepts and posts a small write in one step, or does nothing. The caller has seen to the room.
  bool post_and_accept(std::span<const std::byte> bytes, ImmData imm) {
    const size_t position = written_ & (window_ - 1);
    if (bytes.empty() || bytes.size() > inline_limit_ || bytes.size() > postable() ||
        posted_ != written_ || written_ == 0) {
      return false;
    }
    const std::span<std::byte> place = kept_.run(written_, written_ + bytes.size());
    // The ring's line is seldom in the cache, so a short message is posted from the stack, and
    // copied into the ring while it is on its way.
    std::array<std::byte, 256> staging;
    const bool stages = !shares_ring_ && bytes.size() <= staging.size();
    const std::span<std::byte> copy = stages ? std::span(staging).first(bytes.size()) : place;
    if (!guarded_copy(copy.data(), bytes.data(), bytes.size()) ||
        !link_->write(copy, 0, remote_, position, imm)) {
      return false;
    }
    if (stages) {
      std::memcpy(place.data(), copy.data(), copy.size());
    }
    posted_ = written_ += bytes.size();
    return true;
  }
  // Gives the link what it will take of the accepted bytes. True if it took any.
  bool post(ImmData imm) {
    const uint64_t before = posted_;
    while (posted_ < written_ && postable() > 0) {
      const std::span<const std::byte> run =
          kept_.run(posted_, std::min(written_, posted_ + postable()));
      if (!link_->write(run, kept_.block().key, remote_, posted_ & (window_ - 1), imm)) {
        break;
      }
      posted_ += run.size();
    }
    return posted_ != before;
  }
  size_t unposted() const { return written_ - posted_; }
  bool posted_all() const { return unposted() == 0 && !rndv_pending(); }
  size_t unread() const { return written_ - consumed_; }
  uint64_t written_since_credit() const { return written_ - written_at_credit_; }
  size_t unsent() const { return unposted() + rndv_.cancelled_bytes().size() + backlog_.size(); }
  uint64_t written() const { return written_; }
  uint64_t consumed() const { return consumed_; }
  // False if the peer claims to have read what was never sent.
  bool take_credit(uint32_t credit) {
    const uint64_t gain = (credit - consumed_) & ImmData::kCreditMask;
    if (gain > posted_ - consumed_) {
      return false;
    }
    consumed_ += gain;
    written_at_credit_ = gain > 0 ? written_ : written_at_credit_;
    return true;
  }
  // For a credit that was not taken: whether it lies behind the last one, and not ahead of it.
  bool goes_back(uint32_t credit) const {
    return ((consumed_ - credit) & ImmData::kCreditMask) <= ImmData::kCreditMask / 2;
  }

  // Rendezvous. The offsets count offered bytes only once the peer has taken them, or the ring has.
  bool rndv_pending() const { return rndv_.busy(); }
  bool rndv_call_waits() const { return rndv_.awaits_answer() && !rndv_.is_cancelled(); }
  size_t rndv_hint() const { return rndv_.rndv_hint(); }
  void on_rndv_hint(uint64_t size) { rndv_.on_rndv_hint(size); }
  bool rndv_send(std::span<const std::byte> bytes, Transfer& transfer);
  RndvSender::Cancellation cancel_rndv() { return rndv_.cancel_rndv(); }
  // False if that much was not offered.
  bool on_rndv_ack(uint64_t size);
  // A reader that is stopped gives no answer, and the send buffer must still fill as on Linux.
  size_t room_behind_rndv() const {
    const size_t used = unread() + rndv_.cancelled_bytes().size();
    return rndv_.is_cancelled() ? limit_ - std::min(limit_, used) : 0;
  }
  // Takes what fits of the cursor's next buffer. Gives 0 as accept() does, or if there is no
  // memory.
  size_t accept_behind_rndv(IoCursor& from);
  // Puts into the ring what fits of a cancelled rendezvous.
  void accept_cancelled_bytes();

  size_t capacity() const { return kept_.capacity(); }
  size_t window() const { return window_; }
  // The peer has been asked for a ring of another size.
  bool resizing() const { return asked_ > 0; }
  // False if there is no memory for a ring of this size.
  bool grow(size_t size);
  // Asks for a window as large as the ring, if it is smaller. Only an urgent request is repeated.
  void ask_for_window(bool urgent);
  // Gives back the memory of a ring that the peer has emptied.
  void rest();
  // Takes a later kRing. False if it is not the one asked for.
  bool switch_ring(const record::RingOffer& ring);

  // Ends the direction. On a link the caller announces it; on the anchor a FIN follows the backlog.
  void finish() { finished_ = true; }
  bool finished() const { return finished_; }
  // No token could follow a FIN, so it waits for as long as another link is to be set up.
  void withhold_fin(bool withhold) { withholds_fin_ = withhold; }
  bool withholds_fin() const { return withholds_fin_; }

  // The peer needs no replay below `offset`. False if that was never sent.
  bool skip_replay_to(uint64_t offset);
  bool needs_replay() const { return replay_start() < written_ || rndv_pending(); }
  // False if there is no memory for the replay. Otherwise return_to_anchor() needs no more.
  bool reserve_replay();
  void return_to_anchor();
  // Forgets the link and all unsent bytes: nobody is left to read them.
  void abandon();

  // For StreamCheckpoint. The state is all but the bytes.
  void fields(auto& codec, bool& on_link) {
    codec(anchor_length_, token_waits_, urgent_end_, finished_, fin_sent_, withholds_fin_, on_link,
          confirmed_, fallback_probe_sent_, first_byte_, secret_, epoch_);
  }
  ByteWindow backlog() const { return backlog_.window(); }
  // What a replay would carry.
  ByteWindow kept() const {
    ByteWindow window = kept_.window(on_link() ? replay_start() : written_, written_);
    window.parts[2] = rndv_.cancelled_bytes();
    return window;
  }
  // After fields(). The kernel had been given `anchor_sent` bytes when the last owner ended.
  void recover(std::vector<std::byte> backlog, uint64_t anchor_sent);
  // Follows that for a sender that was on a link, in the place of return_to_anchor().
  void replay_for_last_owner(const SavedWindow& kept);

 private:
  uint64_t replay_start() const { return std::max(consumed_, replay_floor_); }
  static constexpr size_t kPrefetchSize = 2048;

  [[gnu::cold, gnu::noinline]] bool commit_early_bytes(size_t size);
  void prefetch_lines();
  size_t room_in_ring() const { return depth_ - std::min(depth_, kOddMargin + unread()); }
  // What the next write may carry before the window ends or wraps.
  size_t postable() const {
    return window_ - std::max<size_t>(posted_ - consumed_, posted_ & (window_ - 1));
  }
  ReplayHeader header_from(uint64_t start) const;
  bool replace_ring(size_t size);
  void set_window(const record::RingOffer& ring);
  void inject_own(std::span<const std::byte> bytes);
  void inject_header(const ReplayHeader& header);
  void release_link();

  Link* link_ = nullptr;
  Ring kept_;
  size_t depth_ = 0;
  RemoteRing remote_;
  size_t window_ = 0;  // The size of the peer's ring, which is never larger than `kept_`.
  size_t inline_limit_ = 0;
  uint64_t written_ = 0;   // Accepted from the program.
  uint64_t posted_ = 0;    // Given to the link.
  uint64_t consumed_ = 0;  // Read by the peer's program, as far as we know.
  uint64_t replay_floor_ = 0;
  uint64_t written_at_credit_ = 0;
  size_t limit_ = most_unread({}, {});
  size_t asked_ = 0;  // The peer has been asked for a ring of this size.
  bool shares_ring_ = false;
  bool shared_ = false;
  RndvSender rndv_;
  std::byte first_byte_{};
  Token secret_{};
  uint32_t epoch_ = 0;
  bool confirmed_ = false;
  bool fallback_probe_sent_ = false;

  Anchor& anchor_;
  uint64_t anchor_length_;     // The backlog included.
  uint64_t not_programs_ = 0;  // Of those.
  ByteQueue backlog_;
  bool token_waits_ = false;  // The backlog is a whole token or an urgent byte, and nothing else.
  uint64_t urgent_end_ = 0;   // The anchor's length with the last urgent byte.
  bool finished_ = false;
  bool fin_sent_ = false;
  bool withholds_fin_ = false;
};

}  // namespace ibwsd
