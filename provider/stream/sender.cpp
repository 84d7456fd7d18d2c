#include "provider/stream/sender.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <bit>
#include <cerrno>
#include <utility>

#include "provider/stream/token.hpp"

namespace ibwsd {

IoResult Sender::write_to_anchor(IoCursor& from, int flags) {
  if (const int error = drain(); error != 0) {
    return -error;
  }
  if (!drained()) {
    return -EAGAIN;
  }
  anchor_.commit();
  const IoResult sent = anchor_.send(from, flags);
  anchor_length_ += std::max<IoResult>(sent, 0);
  return sent;
}

void Sender::inject(std::span<const std::byte> bytes) {
  backlog_.push(bytes);
  anchor_length_ += bytes.size();
  token_waits_ = false;
}

void Sender::inject_own(std::span<const std::byte> bytes) {
  inject(bytes);
  not_programs_ += bytes.size();
}

void Sender::inject_token(const Token& token) {
  inject_own(token);
  token_waits_ = true;
}

void Sender::inject_urgent_byte() {
  inject_own(std::span(&token::kUrgentByte, 1));
  token_waits_ = backlog_.size() == 1;
  urgent_end_ = anchor_length_;
}

void Sender::push_unsent() {
  if (anchor_.unsent() > 0) {
    anchor_.push();
  }
}

bool Sender::sends_sign_whole() {
  static_assert(ReplayHeader::kSureMatch >= sizeof(Token));
  return drained() && anchor_.sends_whole(ReplayHeader::kSureMatch);
}

int Sender::drain() {
  // A socket that is nearly full might take a part of it, and a kill then leave just that.
  if (token_waits_ && (anchor_.events() & POLLOUT) == 0) {
    return 0;
  }
  token_waits_ = false;
  while (!backlog_.empty()) {
    // The urgent byte goes alone, since Linux marks the last byte that it takes of such a send.
    const uint64_t to_urgent = urgent_end_ - std::min(urgent_end_, given_to_anchor());
    IoCursor from(to_urgent == 0 ? backlog_.front()
                                 : backlog_.front().first(std::max<uint64_t>(to_urgent - 1, 1)));
    anchor_.commit();
    const IoResult sent = anchor_.send(from, to_urgent == 1 ? MSG_OOB : 0);
    if (sent == -EAGAIN) {
      return 0;
    }
    if (sent < 0) {
      backlog_.clear();
      return static_cast<int>(-sent);
    }
    backlog_.drop(sent);
    if (backlog_.empty()) {
      anchor_.push();
    }
  }
  if (finished_ && !on_link() && !fin_sent_ && !withholds_fin_) {
    anchor_.commit();
    fin_sent_ = true;
    anchor_.shut_down(SHUT_WR);
  }
  return 0;
}

bool Sender::open(Link& link, const record::RingOffer& ring) {
  kept_ = Ring(link.allocate(ring.size, Link::Use::kSending));
  if (!kept_) {
    return false;
  }
  link_ = &link;
  shares_ring_ = link.shares_rings();
  set_limit(limit_);
  set_window(ring);
  secret_ = ring.move_secret;
  push_unsent();
  link.send_record(record::Open{.epoch = ++epoch_, .anchor_length = anchor_length_});
  return true;
}

// A replay that has no header cannot say where it ends, so it must have all that the peer has.
bool Sender::commit_early_bytes(size_t size) {
  if (written_ == size && size > 0) {
    first_byte_ = kept_.run(0, 1)[0];
  }
  return anchor_.commit();
}

// Small sends would each wait for a line to come back from the reader's cache. Stores to free room
// fetch many at once, which a prefetch does not do for lines that both CPUs hold.
void Sender::prefetch_lines() {
  constexpr size_t kLine = 64;
  if (room_in_ring() >= 2 * kPrefetchSize) {
    const uint64_t start = (written_ / kPrefetchSize + 1) * kPrefetchSize;
    const std::span<std::byte> ahead = kept_.run(start, start + kPrefetchSize);
    for (size_t at = 0; at < ahead.size(); at += kLine) {
      ahead[at] = {};
    }
  }
}

bool Sender::replace_ring(size_t size) {
  Ring ring(link_->allocate(size, Link::Use::kSending));
  if (!ring) {
    return false;
  }
  kept_.copy_to(ring, consumed_, written_);
  link_->retire(kept_.release());
  kept_ = std::move(ring);
  set_limit(limit_);
  if (shares_ring_) {
    window_ = size;
    link_->send_record(record::Switch{.size = size});
  }
  return true;
}

void Sender::set_window(const record::RingOffer& ring) {
  remote_ = {ring.address, ring.key};
  window_ = ring.size;
}

bool Sender::grow(size_t size) {
  const bool grown = replace_ring(size);
  ask_for_window(false);
  return grown;
}

void Sender::ask_for_window(bool urgent) {
  if (window_ < capacity() && (!resizing() || (urgent && asked_ > window_))) {
    asked_ = resizing() ? asked_ : capacity();
    link_->send_record(record::WantRoom{.urgent = urgent, .size = asked_});
  }
}

void Sender::rest() {
  const size_t size = link_->resting_ring_size();
  if (capacity() > size && shares_ring_) {
    replace_ring(size);
  } else if (window_ > size && !resizing()) {
    asked_ = size;
    link_->send_record(record::WantRoom{.size = size});
  } else if (capacity() > window_) {
    replace_ring(window_);
  }
  link_->trim();
}

bool Sender::switch_ring(const record::RingOffer& ring) {
  if (std::exchange(asked_, 0) != ring.size) {
    return false;
  }
  if (!ring.refused) {
    // The program may have woken up since it asked for a smaller one.
    const bool fits = ring.size > window_ ? ring.size <= capacity() || replace_ring(ring.size)
                                          : unread() <= ring.size / 2 && replace_ring(ring.size);
    if (fits) {
      set_window(ring);
    }
    link_->send_record(record::Switch{.declined = !fits});
  }
  ask_for_window(false);
  return true;
}

bool Sender::rndv_send(std::span<const std::byte> bytes, Transfer& transfer) {
  // A replay is told from its header by the first byte, which must have gone through the ring.
  return written_ > 0 && unposted() == 0 && !finished_ && rndv_.rndv_send(*link_, bytes, transfer);
}

bool Sender::on_rndv_ack(uint64_t size) {
  if (!rndv_.awaits_answer() || !rndv_.on_answer(size)) {
    return false;
  }
  if (size > 0) {
    consumed_ = posted_ = written_ += size;
  }
  return true;
}

size_t Sender::accept_behind_rndv(IoCursor& from) {
  const auto piece = from.piece().first(std::min(from.piece().size(), room_behind_rndv()));
  const size_t size = rndv_.queue_behind(piece) && anchor_.commit() ? piece.size() : 0;
  from.skip(size);
  return size;
}

void Sender::accept_cancelled_bytes() {
  if (!rndv_.awaits_answer()) {
    IoCursor from(rndv_.cancelled_bytes());
    const size_t size = std::min(from.remaining(), room_in_ring());
    kept_.put(written_, size, from);
    written_ += size;
    rndv_.drop_cancelled_bytes(size);
  }
}

void Sender::pause() {
  inline_limit_ = 0;
  rndv_.on_rndv_hint(0);
}

void Sender::use(Link& link) {
  link_ = &link;
  asked_ = 0;
}

bool Sender::rewind(const record::Move& move) {
  // It stands for an answer that was lost.
  if (rndv_.awaits_answer() && !on_rndv_ack(move.received - std::min(move.received, posted_))) {
    return false;
  }
  if (move.consumed < consumed_ || move.consumed > move.received || move.received > posted_) {
    return false;
  }
  consumed_ = move.consumed;
  posted_ = move.received;
  return true;
}

bool Sender::resume(const record::RingOffer& ring) {
  if (!replace_ring(std::max<size_t>(ring.size, capacity()))) {
    return false;
  }
  set_window(ring);
  ask_for_window(false);
  inline_limit_ = link_->inline_limit();
  return true;
}

ReplayHeader Sender::header_from(uint64_t start) const {
  return {ReplayHeader::marker_for(first_byte_), secret_, epoch_ + 1, start,
          written_ + rndv_.cancelled_bytes().size()};
}

void Sender::send_fallback_probe() {
  if (!std::exchange(fallback_probe_sent_, true)) {
    const auto header = header_from(0).encode();
    inject_own(std::span(header).first(ReplayHeader::kFallbackProbeSize));
  }
}

bool Sender::skip_replay_to(uint64_t offset) {
  if (offset > posted_) {
    return false;
  }
  replay_floor_ = std::max(replay_floor_, offset);
  return true;
}

bool Sender::reserve_replay() {
  const size_t size =
      ReplayHeader::kSize + (written_ - replay_start()) + rndv_.cancelled_bytes().size();
  return !on_link() || backlog_.reserve(size);
}

void Sender::inject_header(const ReplayHeader& header) {
  if (header.offset > 0 || confirmed_) {
    const auto bytes = header.encode();
    inject_own(
        std::span(bytes).subspan(fallback_probe_sent_ ? ReplayHeader::kFallbackProbeSize : 0));
  }
}

void Sender::recover(std::vector<std::byte> backlog, uint64_t anchor_sent) {
  backlog_ = ByteQueue(std::move(backlog));
  const uint64_t taken = anchor_sent - std::min(anchor_sent, given_to_anchor());
  backlog_.drop(std::min<uint64_t>(taken, backlog_.size()));
  token_waits_ = token_waits_ && taken == 0;
  // The kernel counts a FIN as a byte.
  anchor_length_ = finished_ ? anchor_length_ : std::max(anchor_length_, anchor_sent);
}

void Sender::replay_for_last_owner(const SavedWindow& kept) {
  ReplayHeader header = header_from(kept.begin);
  header.end = kept.end();
  header.takeover = true;
  inject_header(header);
  inject_own(kept.bytes);
}

void Sender::return_to_anchor() {
  if (!on_link()) {
    return;
  }
  const uint64_t start = replay_start();
  inject_header(header_from(start));
  kept_.copy_to(backlog_, start, written_);
  anchor_length_ += written_ - start;
  not_programs_ += written_ - start;
  inject(rndv_.cancelled_bytes());
  release_link();
}

void Sender::abandon() {
  token_waits_ = false;
  backlog_.clear();
  release_link();
}

void Sender::release_link() {
  rndv_.cancel();
  if (on_link()) {
    link_->retire(kept_.release());
  }
  asked_ = 0;
  link_ = nullptr;
  posted_ = written_;
}

}  // namespace ibwsd
