#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "provider/stream/stream.hpp"

// Carriers that move nothing until they are told to. The methods are safe across threads; the
// public fields are for tests with one thread.
namespace ibwsd::test {

using Wire = std::recursive_mutex;

// Stands for a state, so that an exploration can tell that it has been there.
struct Digest {
  uint64_t value = 0;

  template <typename... Words>
  void add(Words... words) {
    ((value = (value ^ value >> 29 ^ static_cast<uint64_t>(words)) * 0x9e3779b97f4a7c15 + 1), ...);
  }
};

// One socket of a Linux TCP connection.
class FakeAnchor final : public Anchor, public UrgentData {
 public:
  FakeAnchor(Wire& wire, FakeAnchor& peer, size_t buffer)
      : wire_(wire), peer_(peer), buffer_(buffer) {}

  IoResult send(IoCursor& from, int flags) override;
  IoResult receive(IoCursor& into, size_t limit, bool peek) override;
  void push() override;
  void acknowledge() override;
  void shut_down(int how) override;
  void reset() override;
  void reset_on_close(bool on) override;
  uint32_t events() override;
  size_t unread() override;
  size_t unsent() override { return unacknowledged(); }
  size_t unacknowledged() override;
  bool sends_whole(size_t size) override;
  bool longer_than(uint64_t length) override;
  bool got_fin() override;
  bool commit() override { return on_commit(Commit::kAll, 0); }
  bool commit_sent() override { return on_commit(Commit::kSent, 0); }
  bool commit_read(uint64_t offset) override { return on_commit(Commit::kRead, offset); }
  UrgentData& urgent() override { return *this; }
  bool may_arrive() override { return takes_urgent_data; }
  bool is_announced() override;
  void take_if(std::byte value) override;
  bool set_inline(bool on) override;
  bool is_outstanding() override { return outstanding_; }
  void set_outstanding(bool outstanding) override;

  void close();
  uint64_t read_with_fin() const { return read + (got_fin_ ? 1 : 0); }
  bool ended() const { return got_fin_ || dead_; }
  bool can_transmit() const;
  bool reset_is_coming() const;
  // Takes one segment to the peer: a reset, up to `most` bytes, or the FIN.
  void transmit(size_t most);
  // The route may split a segment that TCP has sent whole, but no time passes between its parts.
  void finish_segment();
  // What an edge-triggered epoll would report.
  bool has_edge() const;
  void clear_edge();
  void describe(Digest& digest) const;

  enum class Commit { kAll, kSent, kRead };
  std::function<bool(Commit, uint64_t offset)> on_commit = [](Commit, uint64_t) { return true; };
  // Another holder has taken the stream, so the calls that AnchorFd fences do nothing.
  bool fenced = false;
  // Runs before each call that would leave a trace if its process were killed.
  std::function<void()> before_effect = [] {};
  bool closed = false;
  // Its route is dead.
  bool blocked = false;
  uint64_t sent = 0;
  uint64_t read = 0;
  // Bytes were read whose ACK Linux would delay.
  bool owes_ack = false;
  // Bytes were sent that Nagle's algorithm might hold back.
  bool unpushed = false;
  bool resets_on_close = false;
  int linger_calls = 0;
  bool takes_urgent_data = true;
  bool route_clears_marks = false;
  int urgent_sends = 0;

 private:
  bool takes_effect() const { return before_effect(), !fenced; }
  void on_urgent_pointer(uint64_t offset);
  bool urgent_byte_is_here() const { return mark_ && *mark_ < read + incoming_.size(); }
  // So many of the first incoming bytes are left out of a read.
  size_t hidden() const { return urgent_byte_is_here() && *mark_ == read && !inline_ ? 1 : 0; }
  void deliver(size_t size);
  void break_off();
  void on_reset();

  Wire& wire_;
  FakeAnchor& peer_;
  size_t buffer_;
  ByteQueue outgoing_;
  // What sends_whole() has last agreed to, as counts of `sent`. TCP may split any other bytes.
  uint64_t whole_from_ = 0;
  uint64_t whole_to_ = 0;
  ByteQueue incoming_;
  bool write_shut_ = false;
  bool read_shut_ = false;
  bool fin_due_ = false;
  bool got_fin_ = false;
  bool reset_due_ = false;
  bool dead_ = false;
  bool wants_room_ = false;
  bool edge_ = false;
  int error_ = 0;
  std::optional<uint64_t> urgent_sent_;  // These two are offsets of an urgent byte.
  std::optional<uint64_t> mark_;
  bool urgent_taken_ = false;
  bool inline_ = false;
  bool outstanding_ = false;
};

// One end of a queue pair. A request lands in the peer's memory, is polled there and is
// acknowledged here, in three steps.
class FakeLink final : public Link {
 public:
  FakeLink(Wire& wire, FakeLink& peer, size_t depth) : wire_(wire), peer_(peer), depth_(depth) {}

  size_t first_ring_size() const override { return kSmallestRing; }
  size_t inline_limit() const override { return 2; }
  std::unique_ptr<Block> allocate(size_t size, Use use) override;
  void retire(std::unique_ptr<Block> block) override;
  bool write(std::span<const std::byte> bytes, uint32_t key, RemoteRing ring, size_t position,
             ImmData imm) override;
  bool shares_rings() const override { return claims_to_share; }
  bool fetches() const override { return true; }
  std::unique_ptr<Block> pin(std::span<std::byte> bytes, Use use) override;
  bool fetch(const Block& into, RemoteRing from) override;
  void send(const RecordFrame& control) override;
  bool acknowledged() const override;
  bool backed_up() const override;
  void close() override;

  bool can_land() const;
  void land();
  bool can_poll() const;
  void poll(Stream& stream);
  bool can_acknowledge() const;
  void acknowledge(Stream& stream);
  // This end asked for it, or the peer's disconnect got through.
  bool can_end() const;
  bool close_asked() const { return close_asked_; }
  bool stopped() const { return stopped_; }
  // Only an end with a request under way learns of a fault.
  bool can_fail() const;
  void stop();
  // Stops it, and tells the peer.
  void hang_up();
  // Nothing more gets through, either way.
  void cut();
  void describe(Digest& digest) const;
  size_t count_sent(RecordFrame::Type type) const;

  std::function<void()> before_effect = [] {};  // As FakeAnchor's.
  int allocations_left = 1000;
  bool copies = true;
  // The sender acts as on a shared ring, though its bytes are still copied when they land.
  bool claims_to_share = false;
  // A write of the peer's missed the memory that was offered to it.
  bool trespassed = false;
  uint64_t bytes_written = 0;
  uint64_t bytes_fetched = 0;

 private:
  struct Request {
    std::span<const std::byte> bytes;  // Read when it lands, as an adapter would.
    RemoteRing target;
    ImmData imm;
    std::optional<RecordFrame> control;
    std::array<std::byte, 2> inlined;
    std::optional<uint32_t> fetch_into;  // The key of the memory that `bytes` lie in.
  };
  struct Memory;

  bool connected() const { return !cut_ && !stopped_ && !peer_.stopped_; }
  bool land_fetch(const Request& request);
  std::byte* find(RemoteRing target, size_t size) const;

  Wire& wire_;
  FakeLink& peer_;
  size_t depth_;
  std::vector<Request> requests_;
  size_t landed_ = 0;
  size_t polled_ = 0;
  size_t completed_ = 0;
  size_t posted_at_close_ = SIZE_MAX;
  bool close_asked_ = false;
  bool stopped_ = false;
  bool hung_up_ = false;
  bool cut_ = false;
  std::vector<std::span<std::byte>> exposed_;  // By key.
  std::vector<std::unique_ptr<Block>> retired_;
};

}  // namespace ibwsd::test
