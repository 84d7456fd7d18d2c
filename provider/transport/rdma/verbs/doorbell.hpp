#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <bit>
#include <functional>
#include <vector>

#include "provider/runtime/deferred_wake.hpp"
#include "provider/support/mutex.hpp"

namespace ibwsd {

// Hands a queue pair's requests to the adapter, in order, at once or at a later ring().
//
// A software device runs the peer from within a post, and its poster often loses the CPU there.
// ring() holds no lock that another sender needs, and posts the requests of all who came meanwhile.
class Doorbell final : public DeferredWake::Task {
 public:
  // No queue pair of the library's asks for more.
  static constexpr size_t kMostInline = 220;

  // `extended` may be null. `on_failure` gets the errno of a post that ring() has made.
  Doorbell(ibv_qp* qp, ibv_qp_ex* extended, std::function<void(int)> on_failure)
      : qp_(qp), extended_(extended), on_failure_(std::move(on_failure)) {}

  // Their callers take turns. Each takes a list of requests, of which none has more than one piece.
  // The first gives 0 or an errno. It waits for no ring(), unless earlier requests do.
  [[gnu::always_inline]] int post(ibv_send_wr& first) {
    return state_.load(std::memory_order_acquire) != State::kIdle && hold_if_busy(first)
               ? 0
               : hand_over(first);
  }
  // Its caller must see to a ring().
  void hold(const ibv_send_wr& first);

  // For any thread. If another is at it, that one posts what is held.
  void ring();
  void run() override { ring(); }
  // Drops what is held, and waits for a ring() that has begun. Nothing may be posted afterwards.
  void close();

 private:
  enum class State : uint8_t {
    kIdle,
    kBusy,    // Requests are held or being posted, and no other may pass them.
    kFailed,  // Nothing may be posted past the gap.
  };
  struct Held {
    ibv_send_wr request;
    ibv_sge piece;
    std::array<std::byte, kMostInline> bytes;
  };

  [[gnu::always_inline]] int hand_over(ibv_send_wr& first) const {
    const bool is_lone_write =
        first.opcode == IBV_WR_RDMA_WRITE_WITH_IMM && first.num_sge == 1 && first.next == nullptr;
    ibv_send_wr* refused = nullptr;
    return extended_ != nullptr && is_lone_write ? post_extended(first)
                                                 : ibv_post_send(qp_, &first, &refused);
  }
  [[gnu::always_inline]] int post_extended(const ibv_send_wr& write) const {
    const ibv_sge& piece = *write.sg_list;
    ibv_wr_start(extended_);
    extended_->wr_id = write.wr_id;
    extended_->wr_flags = write.send_flags & ~unsigned{IBV_SEND_INLINE};
    ibv_wr_rdma_write_imm(extended_, write.wr.rdma.rkey, write.wr.rdma.remote_addr, write.imm_data);
    if ((write.send_flags & IBV_SEND_INLINE) != 0) {
      ibv_wr_set_inline_data(extended_, std::bit_cast<void*>(uintptr_t{piece.addr}), piece.length);
    } else {
      ibv_wr_set_sge(extended_, piece.lkey, piece.addr, piece.length);
    }
    return ibv_wr_complete(extended_);
  }
  [[gnu::noinline]] bool hold_if_busy(const ibv_send_wr& first);
  void transition(State to) REQUIRES(mutex_);
  void copy(const ibv_send_wr& first) REQUIRES(mutex_);
  int post_batch() REQUIRES(ringing_);

  ibv_qp* const qp_;
  ibv_qp_ex* const extended_;
  std::atomic<State> state_ = State::kIdle;
  const std::function<void(int)> on_failure_;
  // ring() takes and releases it under `mutex_`, so that no request is left without a poster.
  Mutex ringing_{LockRank::kDoorbell};
  std::vector<Held> batch_ GUARDED_BY(ringing_);
  Mutex mutex_{LockRank::kTransport};
  std::vector<Held> held_ GUARDED_BY(mutex_);
};

}  // namespace ibwsd
