#include "provider/socket/short_flow_filter.hpp"

#include <gtest/gtest.h>

namespace ibwsd {
namespace {

using std::chrono::microseconds;
using std::chrono::seconds;

// A process that makes one connection after another, and takes this long for each message.
constexpr Duration kMessage = microseconds(15);
constexpr Duration kUnit = microseconds(2);

class Flows : public testing::Test {
 protected:
  // Gives the time that links have saved, as a share of `span`.
  double run(Duration span, const std::function<int64_t()>& next_length) {
    int64_t saved = 0;
    for (const Deadline end = now_ + span; now_ < end;) {
      const int64_t length = next_length();
      const int64_t threshold = filter_.threshold(now_);
      now_ += length * kMessage;
      if (length > threshold) {
        filter_.on_closed(now_, length, length - threshold);
        saved += length - threshold - ShortFlowFilter::kSetUp;
      }
    }
    return static_cast<double>((saved * kUnit).count()) / static_cast<double>(span.count());
  }

  ShortFlowFilter filter_;
  Deadline now_ = Deadline() + seconds(1);
};

TEST_F(Flows, OfNoLengthLoseMoreThanAHundredth) {
  for (int64_t length = 2; length < 20'000; length += length / 4 + 1) {
    EXPECT_GT(run(seconds(10), [&] { return length; }), -0.01) << length;
  }
}

TEST_F(Flows, OfMixedLengthsDoNotEither) {
  uint32_t state = 1;
  for (const int longest : {10, 100, 1000, 3000, 10'000}) {
    const auto next_length = [&] { return 1 + (state = state * 1664525 + 1013904223) % longest; };
    EXPECT_GT(run(seconds(10), next_length), -0.01) << longest;
  }
}

TEST_F(Flows, ThatAreLongGetALinkAmongShortOnes) {
  run(seconds(10), [] { return 40; });
  EXPECT_LE(filter_.threshold(now_), 80);
  EXPECT_GT(run(seconds(10), [] { return 100'000; }), 0.12);
  EXPECT_EQ(filter_.threshold(now_), 0);
}

TEST_F(Flows, ThatWereShortAreForgottenInAMinute) {
  for (int i = 0; i < 10'000; ++i) {
    filter_.on_closed(now_, 10, 0);
  }
  EXPECT_GT(filter_.threshold(now_ + seconds(59)), 0);
  EXPECT_EQ(filter_.threshold(now_ + seconds(60)), 0);
}

}  // namespace
}  // namespace ibwsd
