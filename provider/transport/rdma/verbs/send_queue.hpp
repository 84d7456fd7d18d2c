#pragma once

#include <deque>

#include "ibwsd/ibwsd.h"
#include "provider/runtime/progress.hpp"
#include "provider/stream/carriers.hpp"
#include "provider/support/settings.hpp"
#include "provider/transport/rdma/verbs/doorbell.hpp"
#include "provider/transport/rdma/verbs/link_messages.hpp"
#include "provider/transport/rdma/verbs/receive_queue.hpp"

namespace ibwsd {

// Posts the requests of all the streams of a queue pair. For any thread.
//
// It never sends more than the peer has receives for, so a stopped peer does not block the queue
// pair itself, and a fence can still pass. Requests are numbered from 1, and a completion frees
// the slots of all requests up to its own.
class SendQueue {
 public:
  static constexpr uint32_t kDepth = 2 * kSendQueueDepth;

  // Hears of the queue's needs, with its lock held.
  class Observer {
   public:
    virtual void on_send_failed(std::string detail) = 0;
    // Something waits for a completion, and the program may not poll. See watch_backlog().
    virtual void on_backlog() = 0;

   protected:
    ~Observer() = default;
  };

  // One stream's use of the queue. It lives from open() to close().
  class Account {
   public:
    explicit Account(StreamId stream) : stream_(stream) {}
    StreamId stream() const { return stream_; }
    // Some of its messages have not been posted, and after a fence never will be.
    bool backed_up() const { return waiting_.load(std::memory_order_acquire) > 0; }
    // The number of its last request, the fence aside.
    uint64_t last() const { return last_.load(std::memory_order_relaxed); }
    // The same for those that went by send().
    uint64_t last_record() const { return last_record_.load(std::memory_order_relaxed); }
    // The number of its fence, or 0 until that is posted.
    uint64_t fence() const { return fence_.load(std::memory_order_relaxed); }

   private:
    friend class SendQueue;
    StreamId stream_;
    std::atomic<uint32_t> waiting_ = 0;
    std::atomic<uint64_t> last_ = 0;
    std::atomic<uint64_t> last_record_ = 0;
    std::atomic<uint64_t> fence_ = 0;
    bool blocked_ = false;
    bool fenced_ = false;
    ibwsd_counters counters_{};
  };

  struct Write {
    std::span<const std::byte> bytes;
    uint32_t key = 0;
    RemoteRing to;
    WriteTag tag;
    bool solicited = false;
  };

  explicit SendQueue(Observer& observer) : observer_(observer) {}

  // `extended` may be null.
  void start(ibv_qp* qp, ibv_qp_ex* extended, size_t inline_limit);
  // Nothing is posted any more.
  void stop();
  // The same, and no thread touches the queue pair from now on.
  void leave_queue_pair();
  // The queue pair is gone, and reads no memory any more.
  void release_blocks();
  bool stopped() const { return stopped_.load(std::memory_order_relaxed); }
  size_t inline_limit() const { return inline_limit_; }

  void open();
  // Drops those of its messages that still wait, but for its fence.
  void close(Account& account);
  ibwsd_counters counters(const Account& account);

  // These three give false if there is no room. next_ready() then names the stream once there is.
  bool write(Account& account, const Write& write);
  bool send_credit(Account& account, ImmData imm);
  bool read(Account& account, const Block& into, RemoteRing from);
  // These wait for room. False if the stream has too many messages waiting.
  bool send(Account& account, std::span<const std::byte> message);
  // Uses the receives that are kept for fences, if it can be posted at once and in order.
  bool send_at_once(Account& account, std::span<const std::byte> message);
  // Goes ahead of the messages that wait, and the stream's own are dropped.
  void send_fence(Account& account, const GroupMessage& fence);
  // For what belongs to no open account. With `may_drop`, it is left out if the queue is backed up.
  void tell(std::span<const std::byte> message, bool may_drop);
  // Puts a packet on the wire even if the peer has no receive left. It is left out if the queue
  // is full.
  void post_empty_write();
  // Frees the block once none of the account's requests reads from it.
  void retire(const Account& account, std::unique_ptr<Block> block);

  // Each takes ReceiveQueue::reposted(): this end's, to tell the peer, or the peer's low bits.
  void on_own_receives(uint32_t reposted);
  void on_peer_receives(uint32_t reposted);
  void on_completed(uint64_t number);
  // All that the peer had sent before it acknowledged that request has been delivered.
  void on_settled(uint64_t number) { settled_.store(number, std::memory_order_relaxed); }
  uint64_t settled() const { return settled_.load(std::memory_order_relaxed); }
  // A stream that has room again, or a signalled request of which has settled.
  std::optional<StreamId> next_ready();
  // Has every completion raise an event while the backlog lasts. Drain the completion queue next.
  void watch_backlog();

 private:
  // Receives that only fences and news of receives may use.
  static constexpr uint32_t kReserve = 64;
  static constexpr uint32_t kWindow = ReceiveQueue::kDepth - kReserve;
  // The peer hears of this many receives at a time.
  static constexpr uint32_t kNewsStep = ReceiveQueue::kDepth / 4;
  static constexpr uint32_t kMostNews = ReceiveQueue::kDepth / kNewsStep + 1;
  static constexpr uint32_t kMostWaitingOfOne = 64;
  // The batch is on the stack of a thread of the program's, which may be small.
  static constexpr size_t kMostInBatch = 8;

  struct Waiting {
    Account* account;
    LinkMessage message;
  };

  bool has_room(uint32_t window) const REQUIRES(mutex_) {
    return posted_ - completed_ < kDepth && receives_used_ - peer_reposted_ < window && !stopped();
  }
  bool has_backlog() const REQUIRES(mutex_) {
    return !waiting_.empty() || !fences_.empty() || !blocked_.empty();
  }
  [[gnu::always_inline]] inline bool admits(Account& account) REQUIRES(mutex_);
  [[gnu::noinline]] void block(Account& account) REQUIRES(mutex_);
  void enqueue(std::deque<Waiting>& queue, Account* account, std::span<const std::byte> message)
      REQUIRES(mutex_);
  void ask_for_watch() REQUIRES(mutex_);
  // Gives the request its number and its place in the queues of both ends.
  [[gnu::always_inline]] inline void enlist(ibv_send_wr& request) REQUIRES(mutex_);
  // Hands a list of enlisted requests to the adapter, with one doorbell. If threads share the
  // queue, that waits until this one has let go of its locks.
  [[gnu::always_inline]] inline bool post(ibv_send_wr& first) REQUIRES(mutex_);
  bool is_shared_by_threads() REQUIRES(mutex_);
  [[gnu::always_inline]] inline void charge(Account& account, const ibv_send_wr& request)
      REQUIRES(mutex_);
  [[gnu::always_inline]] inline bool post_for(Account& account, ibv_send_wr& request)
      REQUIRES(mutex_);
  void post_messages(std::deque<Waiting>& queue, uint32_t window) REQUIRES(mutex_);
  void post_waiting() REQUIRES(mutex_);
  [[gnu::cold, gnu::noinline]] void fail_to_post(int failure) REQUIRES(mutex_);
  [[gnu::cold, gnu::noinline]] void fail(std::string detail) REQUIRES(mutex_);

  Observer& observer_;
  std::shared_ptr<Doorbell> doorbell_;
  size_t inline_limit_ = 0;
  std::atomic<bool> stopped_ = false;
  std::atomic<uint64_t> settled_ = 0;

  Mutex mutex_{LockRank::kSendQueue};
  uint64_t posted_ GUARDED_BY(mutex_) = 0;
  uint64_t completed_ GUARDED_BY(mutex_) = 0;
  uint64_t last_signalled_ GUARDED_BY(mutex_) = 0;
  uint32_t receives_used_ GUARDED_BY(mutex_) = 0;
  uint32_t peer_reposted_ GUARDED_BY(mutex_) = 0;
  uint32_t own_reposted_ GUARDED_BY(mutex_) = 0;
  uint32_t own_reposted_told_ GUARDED_BY(mutex_) = 0;
  size_t accounts_ GUARDED_BY(mutex_) = 0;
  uint32_t poster_ GUARDED_BY(mutex_) = 0;  // The number of the last thread to post.
  uint64_t shared_until_ GUARDED_BY(mutex_) = 0;
  std::deque<Waiting> waiting_ GUARDED_BY(mutex_);
  std::deque<Waiting> fences_ GUARDED_BY(mutex_);
  std::deque<Account*> blocked_ GUARDED_BY(mutex_);
  // By the number of the request that each waits for.
  std::deque<std::pair<uint64_t, StreamId>> signalled_ GUARDED_BY(mutex_);
  std::deque<std::pair<uint64_t, std::unique_ptr<Block>>> retired_ GUARDED_BY(mutex_);
  bool watch_asked_ GUARDED_BY(mutex_) = false;
  std::optional<Progress::Interest> interest_ GUARDED_BY(mutex_);
};

}  // namespace ibwsd
