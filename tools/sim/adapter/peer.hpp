#pragma once

#include <bit>
#include <optional>

#include "tools/sim/adapter/inbox.hpp"
#include "tools/sim/adapter/memory.hpp"

namespace ibwsd::sim {

// The QP at the other end, as far as shared memory shows it.
class Peer {
 public:
  enum class Receipt { kTaken, kRefused, kUndecided };

  Peer(Process& process, QpSlot& own, uint32_t qpn);
  Peer(const Peer&) = delete;
  ~Peer();

  // Whether a request sent now would be acknowledged. This is where paths arm and migrate.
  bool is_reachable(uint32_t first_psn) {
    return (acknowledged_ && conditions() == acknowledged_under_) || probe(first_psn);
  }
  // Whether the request of the last is_reachable() got there, acknowledged or not.
  bool was_reached() const { return reached_; }
  // False unless the peer is receiving, and connected to this QP.
  bool attach();

  // The rest needs one of the two above to have succeeded.

  const QpSlot& slot() const { return slot_; }
  const KeyChecker& keys() const { return keys_; }
  InboxWriter& inbox() { return *inbox_; }
  uint64_t largest_receive() const { return receives_->largest_buffer; }

  // False if a message of this length has a packet that either port drops as too large.
  bool fits_ports(uint32_t length) const {
    const QpWord word = own_.word.load(std::memory_order_relaxed);
    return std::min(length, mtu_bytes(own_.mtu)) <=
           mtu_bytes(process_.fabric().mtu_between(word.local, word.remote));
  }
  // Each packet but a message's last must be exactly as long as its receiver's path MTU.
  bool agrees_on_packets(uint32_t length) const {
    return own_.mtu == slot_.mtu || length <= mtu_bytes(std::min<uint8_t>(own_.mtu, slot_.mtu));
  }
  // False if the peer has no receive posted.
  bool claim_receive();
  // Makes sure that the peer's next poll finds what has been published.
  void announce() {
    std::atomic<bool>& watched = inbox_->control().watched;
    if (!watched.load() && !watched.exchange(true)) process_.fabric().cqs[cq_].ring(bell_);
  }
  // Whether the packets so far got in before the peer left for the error state.
  Receipt receipt() const;
  void notify(bool solicited) { process_.notify(cq_, solicited); }
  void wake(uint32_t reason = ProcessSlot::kUrgent) { owner_->wake(reason); }
  void alert(uint32_t alerts);

 private:
  using Conditions = std::array<uint64_t, 4>;

  Conditions conditions() const {
    return {process_.fabric().epoch.load(), std::bit_cast<uint64_t>(own_.word.load()),
            std::bit_cast<uint64_t>(slot_.word.load()), slot_.inbox.load()};
  }
  bool probe(uint32_t first_psn);

  Process& process_;
  QpSlot& own_;
  QpSlot& slot_;
  uint32_t qpn_;
  bool acknowledged_ = false;
  bool reached_ = false;
  bool ever_reached_ = false;
  Conditions acknowledged_under_{};

  std::optional<InboxWriter> inbox_;
  KeyChecker keys_;
  ProcessSlot* owner_ = nullptr;
  ReceiveQueueSlot* receives_ = nullptr;
  uint64_t receives_known_ = 0;
  uint32_t cq_ = 0;
  uint32_t bell_ = 0;
  uint32_t channel_ = 0;
};

}  // namespace ibwsd::sim
