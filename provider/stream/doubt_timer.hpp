#pragma once

#include "provider/stream/carriers.hpp"
#include "provider/stream/tick.hpp"

namespace ibwsd {

// Decides whose some bytes are that look like the start of a token or a header, if nothing follows
// them. The peer's kernel is given such a sign in one piece, and delivers the rest within a few
// retransmissions. So the bytes are the program's once the route has worked for long enough.
class DoubtTimer {
 public:
  static constexpr std::chrono::seconds kSilence{3};
  // A guess with no route could add bytes to the stream or drop some, so the connection fails.
  static constexpr std::chrono::seconds kLongestOutage{60};

  enum class Verdict : uint8_t { kOpen, kProgramsBytes, kTimedOut };

  // The anchor has had `arrived` bytes in all.
  Verdict tick(uint64_t arrived, Anchor::Route route) {
    if (arrived != arrived_) {
      *this = {};
      arrived_ = arrived;
    }
    working_ticks_ += route == Anchor::Route::kWorks ? 1 : 0;
    failing_ticks_ += route == Anchor::Route::kFails ? 1 : 0;
    // After an outage, TCP's next retransmission may be as far off as that has lasted.
    if (working_ticks_ >= ticks_in(kSilence) + 2 * failing_ticks_) {
      return Verdict::kProgramsBytes;
    }
    return failing_ticks_ >= ticks_in(kLongestOutage) ? Verdict::kTimedOut : Verdict::kOpen;
  }

 private:
  uint64_t arrived_ = 0;
  int working_ticks_ = 0;
  int failing_ticks_ = 0;
};

}  // namespace ibwsd
