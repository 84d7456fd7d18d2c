#pragma once

#include <atomic>
#include <memory>

#include "provider/stream/io_cursor.hpp"
#include "provider/stream/records.hpp"
#include "provider/stream/ring.hpp"

// All that a stream knows of the world. No interface here ever blocks, or changes the stream.
namespace ibwsd {

// The urgent data of a TCP connection. Such a byte is left out of what an ordinary read gives.
class UrgentData {
 public:
  // False if one would harm the program, or if the kernel would take the wrong byte for it.
  virtual bool may_arrive() = 0;
  // Whether one has come or is on its way, and nobody has taken it.
  virtual bool is_announced() = 0;
  // As a read with MSG_OOB does, if it has come and has this value.
  virtual void take_if(std::byte value) = 0;
  // SO_OOBINLINE. Gives the former value.
  virtual bool set_inline(bool on) = 0;
  // The client has sent the proof's urgent byte, and the proof has not ended. Every holder of the
  // socket sees this.
  virtual bool is_outstanding() = 0;
  virtual void set_outstanding(bool outstanding) = 0;

 protected:
  ~UrgentData() = default;
};

// The kernel's TCP connection.
class Anchor {
 public:
  virtual ~Anchor() = default;

  // Both move the cursor, and give -EAGAIN where they would block.
  virtual IoResult send(IoCursor& from, int flags) = 0;
  virtual IoResult receive(IoCursor& into, size_t limit, bool peek) = 0;
  // Sends what Nagle's algorithm or a cork holds back.
  virtual void push() = 0;
  // For bytes of the protocol's, which draw no reply that could carry their ACK. Nagle's algorithm
  // would hold the peer's next small write back until the delayed one.
  virtual void acknowledge() = 0;
  virtual void shut_down(int how) = 0;
  virtual void reset() = 0;
  // While this is on, the socket's last close resets the peer, whoever closes it and however.
  virtual void reset_on_close(bool on) = 0;

  virtual UrgentData& urgent() = 0;

  // As poll reports them.
  virtual uint32_t events() = 0;
  virtual size_t unread() = 0;
  virtual size_t unsent() = 0;
  virtual size_t unacknowledged() = 0;
  // Whether the next send of `size` bytes will reach the peer in one piece: TCP has sent all that
  // precedes it, and the peer's window has room.
  virtual bool sends_whole(size_t size) = 0;
  // Whether it has been given more than `length` bytes, by any means.
  virtual bool longer_than(uint64_t length) = 0;
  // For one whose input has ended: whether by a FIN. If not, this may take the pending error.
  virtual bool got_fin() = 0;

  // If other processes hold the socket, saves the stream's StreamCheckpoint for them. A stream
  // calls this before each step that the peer or the kernel would remember after its death, and
  // before any byte counts for the program.
  //
  // One of them may take the stream over at any moment. From then on this gives false and closes
  // the link, and the anchor's other calls change nothing and move no byte.
  virtual bool commit() = 0;
  // The same, where all that has changed is what was written to a ring, or how far the link's bytes
  // are read.
  virtual bool commit_sent() = 0;
  virtual bool commit_read(uint64_t offset) = 0;
};

struct RemoteRing {
  uint64_t address = 0;
  uint32_t key = 0;
};

// A reliable, ordered way to write into a ring in the peer's memory, with control records between
// the writes. When it ends, the peer has got a prefix of what was given to it.
class Link {
 public:
  enum class Use { kSending, kReceiving };

  virtual ~Link() = default;

  virtual size_t first_ring_size() const = 0;
  // What a ring shrinks to while nothing is sent.
  virtual size_t resting_ring_size() const { return kSmallestRing; }
  // A write of up to this size is copied at once, and so may come from any memory.
  virtual size_t inline_limit() const { return 0; }
  // The process's rings take so much memory that none should grow large.
  virtual bool under_memory_pressure() const { return false; }
  // Null if there is no such memory.
  virtual std::unique_ptr<Block> allocate(size_t size, Use use) = 0;
  // Frees the block once no write reads from it any more.
  virtual void retire(std::unique_ptr<Block> block) = 0;

  // The block for sending is the peer's ring itself, so a write only says that bytes are there. The
  // two ends get the same memory for the same size.
  virtual bool shares_rings() const { return false; }
  // For such a link: copies a large piece into the ring.
  virtual bool fill(std::span<std::byte> part, IoCursor& from) { return from.copy_to(part); }
  // For such a link: the ring holds the stream up to `offset`, whether or not a write has said so.
  virtual void on_accepted(uint64_t /*offset*/) {}
  // For such a link: the peer will find all of those, even if this process dies now.
  virtual bool tail_visible() const { return shares_rings(); }
  // For such a link: if this process dies, the anchor has all its bytes once it has `length`, and a
  // reset behind them means nothing. Empty if a reset must be believed.
  virtual void on_anchor_length(std::optional<uint64_t> /*length*/) {}
  // For such a link: where to keep how far this end has read, for the peer to find after its death.
  virtual std::atomic<uint64_t>* consumed_word() { return nullptr; }
  // For such a link: the peer has read all that the blocks for sending hold.
  virtual void trim() {}

  // Copies `bytes`, which lie in the block with `key`, to `position` in the peer's ring. Returns
  // false if the queue is full; Stream::on_link_ready follows.
  virtual bool write(std::span<const std::byte> bytes, uint32_t key, RemoteRing ring,
                     size_t position, ImmData imm) = 0;
  // Whether pin() and fetch() are there.
  virtual bool fetches() const { return false; }
  // Opens the program's memory to the peer's fetch(), or to this end's, while the block lasts.
  // Null if it cannot.
  virtual std::unique_ptr<Block> pin(std::span<std::byte> /*bytes*/, Use /*use*/) {
    return nullptr;
  }
  // Fills the block from the peer's memory. RndvExchange::on_fetched follows, unless this gives
  // false.
  virtual bool fetch(const Block& /*into*/, RemoteRing /*from*/) { return false; }
  // Wakes the peer even if its program is busy elsewhere.
  virtual void send(const RecordFrame& frame) = 0;
  void send_record(const auto& record) { send(record.frame()); }
  // The peer's memory holds everything written and sent so far.
  virtual bool acknowledged() const = 0;
  // Records wait for room in the queue.
  virtual bool backed_up() const = 0;

  // Asks for the link to end. Stream::on_link_closed follows, after all that had arrived.
  virtual void close() = 0;
};

}  // namespace ibwsd
