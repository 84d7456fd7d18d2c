#pragma once

#include <list>

#include <bit>
#include <vector>
#include "provider/transport/peer_link.hpp"
#include "provider/transport/shm/directory_locks.hpp"
#include "provider/transport/shm/ring_filler.hpp"
#include "provider/transport/shm/shm_hub.hpp"

namespace ibwsd {

// A link between two processes of one host. Its memory has a place for a ring of each size in each
// direction, which both ends use as it is. So a byte is copied in once and out once, and outlives
// its writer.
class ShmLink final : public PeerLink {
 public:
  static constexpr size_t kFirstRing = 64 << 10;
  // The memory starts with the two Sides and the first rings, which are always mapped.
  static constexpr size_t kMappedSize = 3 * kFirstRing;
  static constexpr size_t kMemorySize = 4 * kLargestRing;

  // Both ends use the same `id`, which is not 0. `on_end` asks for stop(), from any thread.
  ShmLink(ShmHub& hub, std::shared_ptr<ShmChannel> channel, uint32_t id, SharedMemory memory,
          LinkUser& user, std::function<void()> on_end, Claims claims = {});
  // These two are for the owner, without the user's lock. The destructor tells the peer.
  ~ShmLink() override;
  // Delivers all that had arrived.
  void stop();

  ibwsd_link kind() const override { return IBWSD_LINK_SHM; }
  void deliver_to(Stream* stream) REQUIRES(user_mutex_) override;
  // Nobody can take down the claims of a process that is stopped, and they would keep the socket's
  // next owner from a link. So they end before the program can see this one in use.
  void on_carrying() REQUIRES(user_mutex_) override { claims_ = {}; }
  uint64_t messages() const REQUIRES(user_mutex_) override { return messages_; }
  std::shared_ptr<ShmFutex> futex() const override { return {memory_, &own_.futex}; }
  bool wakes_directly() const override { return true; }
  void route_wakes(WakeMask whom) REQUIRES(user_mutex_) override;

  size_t first_ring_size() const override { return kFirstRing; }
  size_t resting_ring_size() const override { return first_ring_size(); }
  size_t inline_limit() const override { return 16 << 10; }
  std::unique_ptr<Block> allocate(size_t size, Use use) REQUIRES(user_mutex_) override;
  void retire(std::unique_ptr<Block> block) REQUIRES(user_mutex_) override;
  bool shares_rings() const override { return true; }
  bool fill(std::span<std::byte> part, IoCursor& from) REQUIRES(user_mutex_) override;
  void on_accepted(uint64_t offset) REQUIRES(user_mutex_) override;
  bool tail_visible() const REQUIRES(user_mutex_) override {
    return tail_known_ && !ended_ && peer_.stopped == 0;
  }
  void on_anchor_length(std::optional<uint64_t> length) override;
  std::atomic<uint64_t>* consumed_word() override { return &own_.consumed; }
  void trim() REQUIRES(user_mutex_) override;
  bool write(std::span<const std::byte> bytes, uint32_t key, RemoteRing ring, size_t position,
             ImmData imm) REQUIRES(user_mutex_) override;
  void send(const RecordFrame& frame) REQUIRES(user_mutex_) override;
  bool acknowledged() const REQUIRES(user_mutex_) override {
    return waiting_.empty() && !unheard_ && peer_.rings_mapped >= rings_used_;
  }
  bool backed_up() const REQUIRES(user_mutex_) override { return !waiting_.empty(); }
  void close() REQUIRES(user_mutex_) override;

  // For the channel. These take the user's lock.
  void on_event(const ShmEvent& event);
  void on_room();
  void on_peer_gone();

 private:
  // What one end shows the other, at the start of the memory.
  struct Side {
    alignas(128) std::atomic<uint32_t> stopped;
    ShmFutex futex;
    std::atomic<uint32_t> wakes_service;
    // The WakeSockets that its data is to wake. The peer reads it only while a thread sleeps.
    alignas(128) std::atomic<WakeMask> route;
    // How far its ring is filled, with bits_for() that ring's size; or kUnknown.
    alignas(128) std::atomic<uint64_t> tail;
    // One more than its last on_anchor_length(), or 0.
    std::atomic<uint64_t> anchor_end;
    // How far its program has read.
    std::atomic<uint64_t> consumed;
    // How many rings it has mapped to read from. Mapping one may fail.
    std::atomic<uint64_t> rings_mapped;
    // Its last BUFFERS. The channel drops those that come before the other end has the link.
    std::array<std::byte, RecordFrame::kSize> buffers;
  };
  static constexpr uint64_t kUnknown = UINT64_MAX;
  static constexpr int kTailBits = 58;
  static constexpr uint64_t bits_for(size_t ring_size) {
    return static_cast<uint64_t>(std::countr_zero(ring_size)) << kTailBits;
  }

  struct LargeRing;
  bool post(const ShmEvent& event) REQUIRES(user_mutex_);
  void send_waiting() REQUIRES(user_mutex_);

  ShmHub& hub_;
  std::shared_ptr<ShmChannel> channel_;
  uint32_t id_;
  std::shared_ptr<SharedMemory> memory_;
  Side& own_;
  Side& peer_;
  LinkUser& user_;
  Mutex& user_mutex_ = user_.mutex();
  std::function<void()> on_end_;

  Stream* stream_ GUARDED_BY(user_mutex_) = nullptr;
  Claims claims_ GUARDED_BY(user_mutex_);
  std::list<RecordFrame> waiting_ GUARDED_BY(user_mutex_);
  RingFiller filler_ GUARDED_BY(user_mutex_);
  WakeMask route_ GUARDED_BY(user_mutex_) = 0;
  uint64_t messages_ GUARDED_BY(user_mutex_) = 0;
  uint64_t accepted_ GUARDED_BY(user_mutex_) = 0;
  uint64_t ring_bits_ GUARDED_BY(user_mutex_) = bits_for(kFirstRing);
  uint64_t rings_used_ GUARDED_BY(user_mutex_) = 0;  // For sending.
  // The peer may still read from these.
  std::vector<std::unique_ptr<Block>> retired_ GUARDED_BY(user_mutex_);
  bool tail_known_ GUARDED_BY(user_mutex_) = true;
  bool unheard_ GUARDED_BY(user_mutex_) = false;  // The peer may have stopped before a record.
  bool ended_ GUARDED_BY(user_mutex_) = false;
};

}  // namespace ibwsd
