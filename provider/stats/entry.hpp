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
    Cause cause;
    uint32_t moves = 0;
    uint32_t migrations = 0;  // Those of the links that are gone.
    bool inherited = false;
    bool sole_holder = true;
    bool peer_vanished = false;
    bool operator==(const State&) const = default;
  };

  void open(const Endpoint& peer, Origin origin);
  bool is_open() const { return peer_.family != AF_UNSPEC; }
  const Endpoint& peer() const { return peer_; }
  // The child of fork shows the connection in a table of its own.
  void reopen_after_fork();
  // A process does not count what it only passed on, nor a connect that may have failed.
  void close(bool used, bool last_holder);
  // The process ends with the connection open, which only its family's totals need be told.
  void on_exit(bool used, bool last_holder);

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
  void count_by_kernel(uint64_t sent, uint64_t received);
  // Adds what has been counted since the last call to the family's totals. Other processes write
  // those too, so it is not for each message.
  void report_to_family();

 private:
  bool counts_as_closed(bool used, bool last_holder) const;

  Counter* sent_ = nullptr;
  Counter* received_ = nullptr;
  uint64_t sent_before_ = 0;
  uint64_t received_before_ = 0;
  Slot slot_;
  std::optional<State> shown_;
  Endpoint peer_;
  Origin origin_ = Origin::kConnected;
  bool outcome_is_final_ = false;
  bool closed_in_family_ = false;
  Counts reported_{};  // The record's counts, as of the last report to the family.
  uint64_t unreported_weight_ = 0;
};

}  // namespace ibwsd::stats
