#pragma once

#include <vector>

#include <chrono>
#include "tools/sim/adapter/process.hpp"
#include "tools/sim/adapter/queue_memory.hpp"

// The wire into one QP: a queue of packets in shared memory, with one writer and one reader.
// It is a chain of chunks rather than a ring, so that it holds megabytes for a stopped reader
// yet keeps to the same two chunks, and so to the cache, for one that keeps up.
namespace ibwsd::sim {

enum class PacketKind : uint8_t { kSend, kWrite, kReadRequest, kReadResponse, kNextChunk };

struct PacketHeader {
  static constexpr uint8_t kLast = 1;
  static constexpr uint8_t kImmediate = 2;

  // Remote memory for a write or a read request; otherwise the offset in the message.
  uint64_t address;
  uint32_t key;
  uint32_t immediate;
  uint32_t message_length;
  uint16_t length;
  PacketKind kind;
  uint8_t flags;
};

struct Packet {
  static constexpr size_t kMaxPayload = 16384 - 32;

  // Counts up from a random 64-bit start, so that old payload cannot pass for a new packet.
  std::atomic<uint64_t> stamp;
  PacketHeader header;

  std::byte* payload() { return reinterpret_cast<std::byte*>(this + 1); }
};

struct InboxControl {
  static constexpr uint64_t kClosed = uint64_t{1} << 63;

  // Zero when the reader needs its CQ's bell rung to notice a packet.
  alignas(kCacheLine) std::atomic<bool> watched;
  std::atomic<bool> has_writer;
  uint64_t first_stamp;
  // Once closed and drained: the stamp of the first packet that the reader did not take.
  std::atomic<uint64_t> final_stamp;
  // How many receives the writer has claimed, and kClosed.
  alignas(kCacheLine) std::atomic<uint64_t> gate;
  alignas(kCacheLine) std::atomic<uint64_t> chunks_read;
};

// The start of an inbox, mapped. The address range stays readable afterwards and is reused for
// other inboxes, because a poll may look at it without the lock.
class InboxMapping {
 public:
  InboxMapping(Process& process, size_t size) : process_(process), size_(size) {}
  InboxMapping(const InboxMapping&) = delete;
  ~InboxMapping();

  // False if there is no address space for it.
  bool map(uint64_t inbox);
  std::byte* base() const { return base_; }

 private:
  std::vector<std::byte*>& spares() const;

  Process& process_;
  size_t size_;
  std::byte* base_ = nullptr;
};

// An inbox, as one of its ends sees it. A real wire takes none of a process's memory, so all but
// the first chunks are mapped only when they are needed.
class InboxWindow {
 public:
  static constexpr size_t kChunkBytes = 2 * (sizeof(Packet) + Packet::kMaxPayload) + kCacheLine;
  static constexpr size_t kChunks = (kInboxBytes - sizeof(InboxControl)) / kChunkBytes;
  static constexpr size_t kFirstChunks = 4;

  InboxWindow(Process& process, uint64_t inbox);

  bool mapped() const { return first_.base() != nullptr; }
  uint64_t inbox() const { return inbox_; }
  InboxControl& control() const { return *reinterpret_cast<InboxControl*>(first_.base()); }
  // Null if it cannot be mapped now.
  std::byte* chunk(size_t index);

  static constexpr size_t footprint(size_t payload) {
    return (sizeof(Packet) + payload + kCacheLine - 1) / kCacheLine * kCacheLine;
  }

 protected:
  // Takes the later chunks out of this process's resident memory. What they hold stays.
  void unload();

 private:
  uint64_t inbox_;
  InboxMapping first_;
  InboxMapping whole_;
};

class InboxReader : public InboxWindow {
 public:
  // Makes a new inbox.
  explicit InboxReader(Process& process);

  const std::atomic<uint64_t>& next_stamp_location() const { return next()->stamp; }
  uint64_t next_stamp() const { return stamp_; }
  uint64_t chunks_read() const { return chunks_read_; }

  // Null if there is none.
  Packet* front() {
    if (next()->stamp.load() != stamp_) return nullptr;
    if (next()->header.kind != PacketKind::kNextChunk) return next();
    return enter_chunk(next()->header.key) && next()->stamp.load() == stamp_ ? next() : nullptr;
  }
  void pop() {
    cursor_ += footprint(next()->header.length);
    ++stamp_;
  }

 private:
  Packet* next() const { return reinterpret_cast<Packet*>(cursor_); }
  bool enter_chunk(size_t index);

  std::byte* cursor_ = nullptr;
  uint64_t stamp_ = 0;
  uint64_t chunks_read_ = 0;
};

class InboxWriter : public InboxWindow {
 public:
  InboxWriter(Process& process, uint64_t inbox);

  // Where the next packet's payload goes, or null if the inbox is full.
  std::byte* reserve(size_t payload) {
    // Each chunk keeps a line for the packet that names the next.
    const bool fits = footprint(payload) + kCacheLine <= static_cast<size_t>(chunk_end_ - cursor_);
    return fits || start_chunk() ? next()->payload() : nullptr;
  }
  // A message's last packet is a full fence, so that the writer's look at `watched` and at the
  // CQ's arming cannot pass the reader's look at the inbox.
  void publish(const PacketHeader& header) {
    Packet& packet = *next();
    packet.header = header;
    if ((header.flags & PacketHeader::kLast) != 0) {
      packet.stamp.store(stamp_++);
    } else {
      packet.stamp.store(stamp_++, std::memory_order_release);
    }
    cursor_ += footprint(header.length);
    if (ran_deep_ && header.kind == PacketKind::kSend) [[unlikely]] {
      unload_if_quiet();
    }
  }
  uint64_t next_stamp() const { return stamp_; }

 private:
  Packet* next() const { return reinterpret_cast<Packet*>(cursor_); }
  bool start_chunk();
  void unload_if_quiet();

  std::byte* cursor_ = nullptr;
  std::byte* chunk_end_ = nullptr;
  uint64_t stamp_ = 0;
  uint64_t chunks_reclaimed_ = 0;
  bool ran_deep_ = false;  // It has used a later chunk, last at `deep_at_`.
  std::chrono::steady_clock::time_point deep_at_;
  QueueVector<uint16_t> chunks_in_use_{0};  // Oldest first.
  QueueVector<uint16_t> free_chunks_;
};

}  // namespace ibwsd::sim
