#pragma once

#include <rdma/rdma_cma.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "examples/support/errors.hpp"
#include "examples/support/socket.hpp"

namespace ibwsd::bench {

using example::Address;

// The client chooses it, and the server learns it from the connection request.
struct Plan {
  uint32_t message_size;
  uint8_t ping_pong;
  uint8_t signal_every_send;

  static constexpr uint32_t kLargestMessage = 1 << 20;

  // How many messages fit in the receiver's ring.
  uint32_t slots() const;
};

// One RC queue pair. A message is an RDMA WRITE with immediate into the next slot of the peer's
// ring; nothing is copied out of it, and nothing ever sleeps.
class Channel {
 public:
  static Result<Channel> connect(Address server, const Plan& plan);
  // Prints "listening on ADDRESS" when a client may come.
  static Result<Channel> accept_one(Address local);

  const Plan& plan() const { return plan_; }

  // These three give false, or nothing, after a failure, and failure() says why. They are the hot
  // path, so they build no Status.
  bool send(uint32_t immediate, uint32_t length);
  // Waits for one or more messages and gives their immediates, valid until the next call.
  std::span<const uint32_t> receive();
  // Call it after replying, so that its cost is not part of the latency.
  bool replenish_receives();
  Failure failure() const { return Failure(error_); }

  Status disconnect();
  Status await_disconnect();

 private:
  template <auto Destroy>
  struct Deleter {
    void operator()(auto* handle) const { Destroy(handle); }
  };
  template <typename T, auto Destroy>
  using Handle = std::unique_ptr<T, Deleter<Destroy>>;
  using Id = Handle<rdma_cm_id, rdma_destroy_ep>;

  struct Greeting {
    uint64_t ring_address;
    uint32_t ring_key;
    Plan plan;
  };

  static constexpr uint32_t kSendDepth = 256;
  static constexpr uint32_t kSignalInterval = 64;
  static constexpr uint32_t kBatch = 64;

  static Result<Id> create_id();
  static Result<Greeting> read_greeting(const rdma_cm_id& id);
  Status create_resources();
  Status greet(int (*connect_or_accept)(rdma_cm_id*, rdma_conn_param*));
  bool post_receive_batch();
  // Spins until there are completions, all of them successful.
  std::span<const ibv_wc> await(ibv_cq* queue);
  bool failed(Failure failure);

  Plan plan_{};
  Greeting peer_{};
  Error error_;
  uint32_t slots_ = 0;
  uint32_t next_slot_ = 0;
  uint32_t inline_limit_ = 0;
  uint32_t receives_used_ = 0;
  uint64_t sends_posted_ = 0;
  uint64_t sends_completed_ = 0;
  std::array<ibv_wc, kBatch> completions_{};
  std::array<uint32_t, kBatch> immediates_{};

  // The ring, then the one message that is sent. The members below go in reverse order.
  std::vector<std::byte> storage_;
  std::span<std::byte> memory_;
  Id listener_;
  Id id_;
  Handle<ibv_pd, ibv_dealloc_pd> domain_;
  Handle<ibv_mr, ibv_dereg_mr> region_;
  Handle<ibv_cq, ibv_destroy_cq> send_queue_;
  Handle<ibv_cq, ibv_destroy_cq> receive_queue_;
  Handle<rdma_cm_id, rdma_destroy_qp> queue_pair_owner_;
};

}  // namespace ibwsd::bench
