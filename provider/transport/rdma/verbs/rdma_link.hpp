#pragma once

#include <list>

#include "provider/support/settings.hpp"
#include "provider/transport/peer_link.hpp"
#include "provider/transport/rdma/verbs/adapters.hpp"

namespace ibwsd {

// Whoever manages the link's queue pair. Called on the service thread.
class LinkOwner {
 public:
  virtual void on_link_failed(const std::string& detail) = 0;
  virtual void on_close_asked() = 0;
  virtual void on_first_message() = 0;
  // Records have come for a stream that the link does not have yet.
  virtual void on_records_held() = 0;
  // A message that is the owner's and not the stream's: its first byte has the top bit set.
  virtual void on_path_layer_message(std::span<const std::byte> bytes) = 0;

 protected:
  ~LinkOwner() = default;
};

// A link over an RC queue pair. Data goes by RDMA WRITE with immediate data; records go by
// SEND, solicited, and so need no memory key.
class RdmaLink final : public PeerLink {
 public:
  static Result<std::unique_ptr<RdmaLink>> create(EventLoop& loop, std::shared_ptr<Adapter> adapter,
                                                  LinkUser& user, std::weak_ptr<LinkOwner> owner);
  ~RdmaLink() override;

  // For the owner, without the user's lock.
  ibv_qp* qp() const { return qp_.get(); }
  // With `may_drop`, the message is left out if the queue is backed up.
  void tell(std::span<const std::byte> message, bool may_drop);
  // Records are held until the RTU, or the peer's first message. Before that its queue pair may
  // drop one, and the resend would take an ack time-out.
  void release_records();
  // Stops the queue pair and delivers all that had arrived.
  void stop();
  // After stop(). The link itself may stay with a stream that has found no other yet.
  void drop_qp();

  // For the user, with its lock.
  ibwsd_link kind() const override { return IBWSD_LINK_RDMA; }
  void deliver_to(Stream* stream) REQUIRES(user_mutex_) override;
  void add_counters(ibwsd_counters& counters) const REQUIRES(user_mutex_) override;
  // Most sends have an answer, and receives are not counted.
  uint64_t messages() const REQUIRES(user_mutex_) override { return 2 * posted_; }

  size_t first_ring_size() const override;
  size_t inline_limit() const override { return inline_limit_; }
  std::unique_ptr<Block> allocate(size_t size, Use use) override;
  void retire(std::unique_ptr<Block> block) REQUIRES(user_mutex_) override;
  bool write(std::span<const std::byte> bytes, uint32_t key, RemoteRing ring, size_t position,
             ImmData imm) REQUIRES(user_mutex_) override;
  bool fetches() const override { return !settings().no_read; }
  std::unique_ptr<Block> pin(std::span<std::byte> bytes, Use use) override;
  bool fetch(const Block& into, RemoteRing from) REQUIRES(user_mutex_) override;
  void send(const RecordFrame& frame) REQUIRES(user_mutex_) override {
    send_message(frame.encode());
  }
  bool acknowledged() const REQUIRES(user_mutex_) override {
    return completed_ == posted_ && waiting_.empty();
  }
  bool backed_up() const REQUIRES(user_mutex_) override { return !waiting_.empty(); }
  void close() REQUIRES(user_mutex_) override;

  // For a lone completion. False if it takes a Delivery.
  bool serve_spinning_read(const ibv_wc& completion) {
    if (completion.status != IBV_WC_SUCCESS || completion.opcode != IBV_WC_RECV_RDMA_WITH_IMM) {
      return false;
    }
    const Guard guard(user_mutex_);
    return stream_ != nullptr &&
           user_.serve_spinning_read(completion.byte_len,
                                     ImmData::unpack(be32toh(completion.imm_data)));
  }

  // A run of completions for one link, or for none if the queue pair is gone.
  class Delivery {
   public:
    explicit Delivery(RdmaLink* link) NO_THREAD_SAFETY_ANALYSIS : link_(link) {
      if (link_ != nullptr) {
        link_->user_mutex_.lock();
      }
    }
    Delivery(const Delivery&) = delete;
    ~Delivery() NO_THREAD_SAFETY_ANALYSIS {
      if (link_ != nullptr) {
        if (link_->stream_ != nullptr) [[likely]] {
          link_->user_.after_link_events();
        }
        link_->user_mutex_.unlock();
      }
    }
    void sent(const ibv_wc& completion) const NO_THREAD_SAFETY_ANALYSIS {
      if (link_ != nullptr && link_->succeeded(completion)) {
        link_->on_sent(completion.wr_id);
      }
    }
    void received(const ibv_wc& completion,
                  std::span<const std::byte> buffer) const NO_THREAD_SAFETY_ANALYSIS {
      if (link_ != nullptr && link_->succeeded(completion)) {
        link_->on_received(completion, buffer);
      }
    }

   private:
    RdmaLink* link_;
  };

 private:
  RdmaLink(EventLoop& loop, std::shared_ptr<Adapter> adapter, LinkUser& user,
           std::weak_ptr<LinkOwner> owner)
      : loop_(loop), adapter_(std::move(adapter)), user_(user), owner_(std::move(owner)) {}

  Status create_qp();
  bool has_room() const REQUIRES(user_mutex_);
  [[gnu::always_inline]] inline bool post(ibv_send_wr& request, bool signalled)
      REQUIRES(user_mutex_);
  [[gnu::cold, gnu::noinline]] void on_post_failed(int error) REQUIRES(user_mutex_);
  void send_message(std::span<const std::byte> bytes) REQUIRES(user_mutex_);
  void post_message(std::span<const std::byte> bytes) REQUIRES(user_mutex_);
  void post_waiting() REQUIRES(user_mutex_);
  bool succeeded(const ibv_wc& completion) REQUIRES(user_mutex_) {
    if (completion.status != IBV_WC_SUCCESS) [[unlikely]] {
      on_failed(completion.status);
      return false;
    }
    return true;
  }
  [[gnu::cold, gnu::noinline]] void on_failed(ibv_wc_status status) REQUIRES(user_mutex_);
  [[gnu::noinline]] void on_sent(uint64_t number) REQUIRES(user_mutex_);
  void on_received(const ibv_wc& completion, std::span<const std::byte> buffer)
      REQUIRES(user_mutex_) {
    if (completion.opcode != IBV_WC_RECV_RDMA_WITH_IMM) [[unlikely]] {
      on_message(buffer.first(std::min<size_t>(completion.byte_len, buffer.size())));
    } else if (stream_ != nullptr) [[likely]] {
      stream_->on_data(completion.byte_len, ImmData::unpack(be32toh(completion.imm_data)));
    }
  }
  [[gnu::noinline]] void on_message(std::span<const std::byte> bytes) REQUIRES(user_mutex_);
  void fail(std::string detail) REQUIRES(user_mutex_);
  void tell_owner(std::function<void(LinkOwner&)> call);

  EventLoop& loop_;
  std::shared_ptr<Adapter> adapter_;
  LinkUser& user_;
  Mutex& user_mutex_ = user_.mutex();
  std::weak_ptr<LinkOwner> owner_;
  Stream* stream_ GUARDED_BY(user_mutex_) = nullptr;
  // Blocks that a request up to the given number may still read. They outlive the queue pair.
  std::list<std::pair<uint64_t, std::unique_ptr<Block>>> retired_ GUARDED_BY(user_mutex_);
  RdmaHandle<ibv_qp, &RdmaApi::ibv_destroy_qp> qp_;
  size_t inline_limit_ = 0;

  // Requests are numbered from 1. A completion frees the slots of all requests up to its own.
  uint64_t posted_ GUARDED_BY(user_mutex_) = 0;
  uint64_t completed_ GUARDED_BY(user_mutex_) = 0;
  uint64_t last_signalled_ GUARDED_BY(user_mutex_) = 0;
  uint64_t fetch_ GUARDED_BY(user_mutex_) = 0;  // The RDMA READ that is under way.
  std::list<std::vector<std::byte>> waiting_ GUARDED_BY(user_mutex_);
  std::vector<RecordFrame> held_ GUARDED_BY(user_mutex_);
  bool heard_ GUARDED_BY(user_mutex_) = false;
  bool peer_ready_ GUARDED_BY(user_mutex_) = false;
  bool ended_ GUARDED_BY(user_mutex_) = false;

  uint64_t inline_sends_ GUARDED_BY(user_mutex_) = 0;
  uint64_t signalled_sends_ GUARDED_BY(user_mutex_) = 0;
  uint64_t flushes_ GUARDED_BY(user_mutex_) = 0;
};

}  // namespace ibwsd
