#pragma once

#include <cstdint>

#include "examples/client/options.hpp"
#include "examples/support/histogram.hpp"

namespace example {

// Measures the echo and prints the figures. A stall is a time in which no byte came back.
class Meter {
 public:
  Meter(const ClientOptions& options, Clock::time_point start);

  void count_echo(uint64_t bytes, Clock::time_point now);
  void count_round_trip(Clock::duration time) { round_trips_.record(time); }

  Clock::time_point last_echo() const { return last_echo_; }
  // The end of time if there are no reports.
  Clock::time_point next_report() const;

  void print_report(Clock::time_point now);
  void print_summary() const;

 private:
  struct Period {
    Clock::time_point start;
    uint64_t bytes = 0;
    Clock::duration longest_stall{};
  };

  const ClientOptions& options_;
  Period run_;
  Period interval_;
  Clock::time_point last_echo_;
  Histogram round_trips_;
};

}  // namespace example
