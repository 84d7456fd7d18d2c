#pragma once

#include <cstddef>
#include <cstdint>

#include "provider/support/clock.hpp"

namespace ibwsd {

// Decides which sends are gathered into one write. A send that stands alone, or answers a read,
// goes at once. Only in a run of small sends that come about as fast as a write is acknowledged, so
// that earlier ones are always in flight, do later ones wait for company.
class Autocork {
 public:
  enum class Verdict {
    kSend,
    kGather,
    kGatherAndSetTimer,  // The bytes must go even if the program never calls again.
  };

  // `turn` changes whenever the sending thread reads or waits.
  Verdict on_send(size_t size, size_t gathered, uint32_t turn) {
    if (starts_turn(turn) || size > kLargestSend) {
      end();
      return Verdict::kSend;
    }
    if (++count_ % kSendsPerLook == 0) [[unlikely]] {
      return look_at_clock();
    }
    return fast_ && gathered < kLargestBatch ? Verdict::kGather : Verdict::kSend;
  }
  // Counts the send, if on_send() would gather it without a look at the clock.
  bool joins_batch(size_t size, size_t gathered, uint32_t turn) {
    const bool joins = fast_ && turn == turn_ && size <= kLargestSend && gathered > 0 &&
                       gathered < kLargestBatch && (count_ + 1) % kSendsPerLook != 0;
    count_ += joins ? 1 : 0;
    return joins;
  }

  // True for the first send since a read or a wait, which is never gathered.
  bool starts_turn(uint32_t turn) {
    const bool starts = turn != turn_;
    if (starts) {
      turn_ = turn;
      end();
    }
    return starts;
  }
  void end() {
    count_ = 0;
    fast_ = false;
  }
  Deadline last_look() const { return last_look_; }

 private:
  static constexpr size_t kLargestSend = 2048;
  static constexpr size_t kLargestBatch = 16 << 10;
  static constexpr uint32_t kSendsPerLook = 16;
  static constexpr Duration kSlowestGap = std::chrono::microseconds(2);
  static constexpr Duration kLongestWait = std::chrono::microseconds(10);

  Verdict look_at_clock() {
    const Deadline now = Clock::now();
    const bool was_fast = fast_;
    fast_ = count_ > kSendsPerLook && now - last_look_ < kSendsPerLook * kSlowestGap;
    last_look_ = now;
    if (fast_ && (!was_fast || now - batch_start_ < kLongestWait)) {
      batch_start_ = was_fast ? batch_start_ : now;
      return Verdict::kGatherAndSetTimer;
    }
    batch_start_ = now;
    return Verdict::kSend;
  }

  uint32_t turn_ = 0;
  uint32_t count_ = 0;
  bool fast_ = false;
  Deadline last_look_;
  Deadline batch_start_;
};

}  // namespace ibwsd
