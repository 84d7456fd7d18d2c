#pragma once

#include <optional>

#include "provider/stats/table.hpp"

namespace ibwsd::stats {

// What one connection shows of itself. Needs the connection's lock, and makes no system call
// unless the table has to grow.
class Entry {
 public:
  enum class Origin : uint8_t { kConnected, kConnecting, kAccepted };
  struct State {
    int fd = -1;
    uint32_t send_link = IBWSD_LINK_KERNEL;
    uint32_t receive_link = IBWSD_LINK_KERNEL;
    uint32_t reason = IBWSD_REASON_NONE;
    uint32_t moves = 0;
    uint32_t migrations = 0;  // Those of the links that are gone.
    bool inherited = false;
    bool peer_vanished = false;
    bool operator==(const State&) const = default;
  };

  void open(const Endpoint& peer, Origin origin);
  bool is_open() const { return peer_.family != AF_UNSPEC; }
  // The child of fork shows the connection in a table of its own.
  void reopen_after_fork();
  // A process does not count what it only passed on, nor a connect that may have failed.
  void close(bool used, bool last_holder);

  void show(const State& state, const Endpoint* local);
  void show_paths(const ibwsd_info& info);

  // From a stream's first link until its last. The offsets are that stream's.
  void start_counting(ibwsd_link link);
  void stop_counting() { sent_ = received_ = nullptr; }
  void count(uint64_t written, uint64_t received) {
    if (sent_ != nullptr) [[likely]] {
      sent_->raise_to(sent_before_ + written);
      received_->raise_to(received_before_ + received);
    }
  }
  void count_read_by_rdma(uint64_t bytes) { slot_.add(kReadByRdma, bytes); }

 private:
  Counter* sent_ = nullptr;
  Counter* received_ = nullptr;
  uint64_t sent_before_ = 0;
  uint64_t received_before_ = 0;
  Slot slot_;
  std::optional<State> shown_;
  Endpoint peer_;
  Origin origin_ = Origin::kConnected;
  bool outcome_is_final_ = false;
};

}  // namespace ibwsd::stats
