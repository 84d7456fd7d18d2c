#pragma once

#include <poll.h>

#include <cerrno>
#include <chrono>
#include <optional>
#include <utility>

#include "ibwsd/ibwsd.h"
#include "provider/stream/buffer_exchange.hpp"
#include "provider/stream/closer.hpp"
#include "provider/stream/cork.hpp"
#include "provider/stream/idle_monitor.hpp"
#include "provider/stream/mover.hpp"
#include "provider/stream/reset_guard.hpp"
#include "provider/stream/ring_exchange.hpp"
#include "provider/stream/ring_sizer.hpp"
#include "provider/stream/rndv_exchange.hpp"
#include "provider/stream/tick.hpp"

namespace ibwsd {

inline constexpr uint32_t kReadable = POLLIN | POLLRDNORM;
inline constexpr uint32_t kWritable = POLLOUT | POLLWRNORM;
inline constexpr uint32_t kAnyEvent = ~0U;

// Keeps a TCP connection behaving as on Linux while its bytes move from carrier to carrier.
//
// It does no I/O of its own, reads no clock and takes no lock: the owner feeds it events, and calls
// tick() every kTick while needs_tick() says so. It leaves its moves to a Mover, its endings to
// a Closer and a ResetGuard, and each other kind of record to a part of its own.
class Stream {
 public:
  static constexpr std::chrono::milliseconds kTick = kStreamTick;
  static constexpr std::chrono::seconds kRestPeriod{1};

  // What may carry the program's bytes.
  enum class Carriers : uint8_t { kAny, kLinksOnly };

  Stream(Anchor& anchor, uint64_t anchor_sent, uint64_t anchor_read, Carriers carriers)
      : sender_(anchor, anchor_sent),
        receiver_(anchor, anchor_read),
        anchor_(anchor),
        carriers_(carriers) {
    if (!may_use_anchor()) {
      buffers_.queue();
    }
  }
  Stream(const Stream&) = delete;

  // The program's calls. With `gather`, bytes for the link wait for flush() or a later write. A
  // write may give -EFAULT after some bytes, which the cursor shows, and gives that too when
  // another holder has taken over. It never waits, but without MSG_DONTWAIT its caller is taken to.
  IoResult write(IoCursor& from, int flags, bool gather);
  // For a stream on its anchor, and bytes that cannot be put back. Queues what the anchor refuses.
  IoResult write_or_queue(IoCursor& from, int flags);
  // For a stream on its link: posts a small write from the program's buffer, if it can.
  bool write_inline(std::span<const std::byte> bytes) {
    if (sender_.room() < sender_.depth() / 2 ||
        !sender_.post_and_accept(bytes, ImmData::of(receiver_.consumed()))) {
      return false;
    }
    credit_sent_ = receiver_.consumed();
    on_written();
    return true;
  }
  // Adds to gathered bytes, in a ring that is at most half full. Nothing else changes. False if the
  // buffer is bad.
  [[gnu::always_inline]] bool gather(std::span<const std::byte> bytes) {
    return sender_.append(bytes);
  }
  IoResult read(IoCursor& into, bool peek);
  // Reads from a ring that has bytes, or gives 0 if that could make credit due.
  size_t read_quietly(std::span<std::byte> into) {
    const bool quiet = !read_shut_ && !reset_guard_.armed_for_unread() &&
                       receiver_.received() - credit_sent_ < receiver_.credit_step();
    return quiet ? receiver_.read_run(into) : 0;
  }
  // For bytes that a peek has shown, and that are about to go where they cannot be taken back. No
  // other holder will get the first `size` of them. Read that many next, or call this anew. False
  // if another holder has taken over, and the last such call stands.
  bool commit_peeked(size_t size) { return receiver_.commit_peeked(size); }
  size_t available(size_t enough) { return receiver_.available(enough); }
  // What Linux would still have in the send buffer, for want of room in the peer's receive buffer.
  size_t unsent() const;
  uint32_t events(size_t low_water);
  int shut_down(int how);
  bool input_ended() { return reset_ || receiver_.ended(); }
  bool has_error() const { return error_ != 0; }
  // It was reset, or the peer has closed.
  bool over() const { return reset_ || peer_closed_; }
  bool was_reset() const { return reset_; }
  // Whether Linux would have had a FIN. Empty where the anchor has the answer.
  std::optional<bool> got_fin() const {
    if (reset_) {
      return fin_before_reset_;
    }
    return receiver_.has_end() ? std::optional(true) : std::nullopt;
  }
  // The peer ended its stream, and then reset the connection.
  bool reset_after_end() const { return error_ == EPIPE; }
  int take_error() { return std::exchange(error_, 0); }
  // The program has had this error from the anchor.
  void on_anchor_error(int error) { receiver_.on_error(error); }
  void flush() { pump(); }
  void set_buffers(const SocketBuffers& buffers) { buffers_.set(buffers); }
  // TCP_CORK. write_inline() and gather() are not for a stream whose cork matters.
  void set_cork(bool on) { cork_.set(on); }
  bool cork_matters() const { return cork_.matters(); }
  // Posts what the cork holds back.
  void push() {
    cork_.release();
    pump();
  }
  RndvExchange& rndv() { return rndv_; }
  bool holds_rts() const { return rndv_.holds_rts(); }

  // Endings.
  // The last descriptor is closed. The anchor must stay open until may_release().
  void close(bool abortive) { closer_.close(abortive); }
  bool may_release() { return closer_.may_release(); }
  // After close(): what the program wrote would reach the peer even if the process died now.
  bool outlives_process() { return closer_.outlives_process(); }
  // The process is about to exit or exec. Wait for delivered().
  void announce_exit(ExitKind kind, bool abortive) { closer_.announce_exit(kind, abortive); }
  // The program goes on after all. If it was exiting, it must not write until the link has closed.
  void cancel_exit() { closer_.cancel_exit(); }
  bool delivered() { return closer_.delivered(); }
  // It may use only links, and so takes no byte yet.
  bool awaits_link() const {
    return !may_use_anchor() && !sender_.on_link() && !over() && !sender_.finished();
  }
  // It is leaving its link, and may not use the anchor, which would carry what was written now.
  bool refuses_writes() const { return !may_use_anchor() && mover_.leaving(); }
  bool writes_to_link() const {
    return sender_.on_link() && !sender_.finished() && !refuses_writes();
  }
  // The anchor has ended, so that the peer can write no token for another link.
  bool anchor_has_ended() { return (anchor_.events() & POLLRDHUP) != 0; }
  // For a stream that awaits a link: that FIN is the peer's close.
  void on_closed_before_link();
  void set_bytes_elsewhere(bool any) { reset_guard_.set_bytes_elsewhere(any); }
  // Another process holds the socket too, and may reset it when this one has died.
  void on_shared();
  void probe_peer() { idle_.probe_peer(); }

  // The peer may use only links, and may have more to send. Whenever a link ends, this end must
  // set up the next, even if its program has shut the socket down or makes no call.
  bool peer_needs_link() const { return sender_.withholds_fin(); }
  bool needs_link() const { return !may_use_anchor() || peer_needs_link(); }
  // No link will come for that peer, or it needs none any more.
  void stop_serving_peer();

  // Moves. A stream leaves the anchor once in its life.
  void attach(Link& link, Role role, const Secrets& secrets) { mover_.attach(link, role, secrets); }
  void start_proof(Proof::Order order) { mover_.start_proof(order); }
  // Whether the stream could go on over another link.
  bool can_move() const { return mover_.can_move(); }
  // The link has stopped, and all that had arrived is delivered. It stays attached, taking nothing,
  // until move_to() or on_link_closed(). Both of these need can_move().
  void on_link_lost() { mover_.on_link_lost(); }
  // `link` leads to the same peer, which answers with a move of its own.
  void move_to(Link& link) { mover_.move_to(link); }
  bool moving() const { return mover_.moving(); }
  // Asks the peer, over the anchor, to come back to it. If the anchor's route is dead too, the
  // stream is still free to move to a link.
  void send_fallback_probe() { mover_.send_fallback_probe(); }
  // Moves both directions back to the anchor. With `refill`, the peer replays what is unread here.
  void leave(ibwsd_reason reason, bool refill) { mover_.leave(reason, refill); }
  // Ends the link without waiting for the peer.
  void close_link() { mover_.close_link(); }
  // Fails the connection at both ends.
  void abort(int error, ibwsd_reason reason);
  void abort_for_lack_of_memory();

  // The link's events.
  void on_data(size_t size, ImmData imm);
  // The same for a message of the size of `into`, together with its read_quietly(). Does nothing,
  // and gives false, unless it is the only unread one and there is no more to it. The caller has
  // no use for the changes.
  bool read_on_arrival(ImmData imm, std::span<std::byte> into) {
    if (reset_ || peer_closed_ || read_shut_ || closer_.peer_exit() || congested_ ||
        sender_.rndv_pending() ||
        receiver_.received() + into.size() - credit_sent_ >= receiver_.credit_step() ||
        !receiver_.can_read_on_arrival(into.size()) || !sender_.take_credit(imm.credit))
        [[unlikely]] {
      return false;
    }
    return receiver_.read_on_arrival(into);
  }
  void on_record(const RecordFrame& frame);
  void on_link_ready() { pump(); }
  // The last event of a link that shares its rings: the peer had put this much into them, and
  // used the one of this size last.
  void on_tail(uint64_t offset, size_t ring_size);
  // May follow that: the peer's process is gone. These were its last Link::on_anchor_length() and
  // Link::consumed_word().
  void on_peer_died(std::optional<uint64_t> anchor_length, uint64_t consumed) {
    closer_.on_peer_died(anchor_length, consumed);
  }
  void on_link_closed(bool fault) { mover_.on_link_closed(fault); }
  void on_anchor_ready() { mover_.on_anchor_ready(); }
  [[gnu::cold, gnu::noinline]] void violated(const char* what);
  void tick();

  bool rest() { return idle_.rest(); }
  bool input_ignored() const { return idle_.input_ignored(); }

  bool needs_tick() const;
  bool needs_rest() const {
    return offloaded() && (idle_.is_busy(traffic()) || sizer_.may_shrink());
  }
  // Nothing moves on until the link reports a completion.
  bool waits_for_link() const {
    return link_ != nullptr && !moving() && (congested_ || link_->backed_up());
  }
  // The poll events that may have come true since the last call.
  uint32_t take_changes() { return std::exchange(changes_, 0); }
  // What the peer did wrong, once; else null.
  const char* take_violation() { return std::exchange(violation_, nullptr); }
  // Whether a lack of memory has reset the stream, once.
  bool take_lack_of_memory() { return std::exchange(lacked_memory_, false); }

  bool has_link() const { return link_ != nullptr; }
  bool peer_writes_to_anchor() { return receiver_.replay_began(); }
  bool was_attached() const { return mover_.was_attached(); }
  // It was attached, or has taken the place of one that was.
  bool has_past() const { return was_attached() || is_renewed_; }
  bool offloaded() const { return sender_.on_link() && receiver_.on_link(); }
  // A send that gave EAGAIN will go through in a moment, whatever the peer's program does.
  bool briefly_held() const { return mover_.holds_sends() && may_use_anchor(); }
  // The kernel's socket alone now behaves as this stream would.
  bool on_kernel() const;
  // It has had a link, and the kernel alone will not do: an end needs another, or a sign may yet
  // come for the last. A new stream can now take its place, and set up that link.
  bool may_be_renewed() const;
  void renew_from(Stream& last);
  // Whether on_kernel() can come true without either program's help.
  bool may_return_to_kernel() const;
  // The peer has closed, all is read, and the anchor shows just that.
  bool ended_as_anchor_did();
  // Makes the anchor's state that of the stream, before the stream is dropped.
  void hand_to_kernel();
  bool shut() const { return read_shut_ || sender_.finished(); }
  // A shutdown has ruled another link out.
  bool shut_for_links() const {
    return !peer_needs_link() && (sender_.finished() || (read_shut_ && may_use_anchor()));
  }
  ibwsd_reason reason() const { return reason_; }
  // This is known once the stream is offloaded.
  bool peer_may_use_anchor() const { return buffers_.peer_may_use_anchor(); }
  bool peer_is_shared() const { return buffers_.peer_is_shared(); }
  bool peer_lacked_memory() const { return mover_.peer_lacked_memory(); }
  // Other processes may hold the peer's socket, and one that goes on would write no header.
  bool peer_may_change_unseen() const { return peer_is_shared() && !receiver_.expects_header(); }
  const Sender& sender() const { return sender_; }
  const Receiver& receiver() const { return receiver_; }

  // Another holder has recovered the stream. Ends the link, and leaves the anchor alone.
  void on_superseded();

 private:
  friend class BufferExchange;
  friend class Closer;
  friend class IdleMonitor;
  friend class Mover;
  friend class ResetGuard;
  friend class RingExchange;
  friend class RndvExchange;
  friend class StreamCheckpoint;

  bool may_use_anchor() const { return carriers_ == Carriers::kAny; }
  bool is_shared() const { return sender_.is_shared(); }
  bool carries_records() const { return offloaded() && !moving() && mover_.stays_on_link(); }
  // As if the socket's buffer were full.
  bool blocks_sends() const { return !may_use_anchor() || mover_.paces_sends(); }
  bool holds_sends() const { return blocks_sends() || briefly_held(); }

  IoResult write_to_link(IoCursor& from, int flags, bool gather);
  IoResult write_elsewhere(IoCursor& from, int flags);
  IoResult end_of_input(IoResult result);
  // The reader of a shared ring can see for itself that nothing is missing.
  void on_written() {
    quiet_due_ = !sender_.shares_ring();
    if (quiet_due_ || !link_->tail_visible()) {
      reset_guard_.set(true);
    }
  }
  void pump();
  bool send_credit(bool quiet);
  void tick_sender();
  uint64_t traffic() const {
    return sender_.written() + receiver_.received() + receiver_.consumed();
  }

  // Sending stops when a link is lost, and goes on when the next has a ring.
  void pause();
  void resume();
  void drain_anchor();
  void follow_receiver();
  void abort_after_peers_fin();
  void reset_with(int error);
  // The peer's first bytes may still be on the anchor, and then their loss must show.
  int error_after_peers_end() { return receiver_.ended() ? EPIPE : ECONNRESET; }

  Sender sender_;
  Receiver receiver_;
  Anchor& anchor_;
  ResetGuard reset_guard_{*this};
  Link* link_ = nullptr;
  RndvExchange rndv_{*this};
  uint32_t changes_ = 0;
  uint64_t credit_sent_ = 0;
  Carriers carriers_;
  Cork cork_;
  bool congested_ = false;
  bool quiet_due_ = false;
  bool is_renewed_ = false;

  // What a Linux socket would hold.
  bool read_shut_ = false;
  bool peer_closed_ = false;
  bool reset_ = false;
  bool fin_before_reset_ = false;
  int error_ = 0;
  // Once both directions are shut down, a byte beyond those that were unread draws a reset.
  std::optional<size_t> last_unread_;

  Closer closer_{*this, sender_, receiver_, anchor_};
  Mover mover_{*this, sender_, receiver_, anchor_};

  BufferExchange buffers_{*this};
  RingExchange rings_{*this};
  ibwsd_reason reason_ = IBWSD_REASON_NONE;
  const char* violation_ = nullptr;
  bool lacked_memory_ = false;

  uint64_t written_at_tick_ = 0;
  IdleMonitor idle_{*this};
  RingSizer sizer_{sender_};
  int taken_error_ = 0;  // The kernel reports a reset once, and EPIPE ever after.
};

}  // namespace ibwsd
