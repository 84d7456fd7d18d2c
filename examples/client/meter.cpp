#include "examples/client/meter.hpp"

#include <algorithm>
#include <cinttypes>
#include <cstdio>

namespace example {

namespace {

template <typename Unit = std::ratio<1>>
double in(Clock::duration time) {
  return std::chrono::duration<double, Unit>(time).count();
}

double megabytes_per_second(uint64_t bytes, Clock::duration time) {
  return bytes == 0 ? 0 : static_cast<double>(bytes) / 1e6 / in(time);
}

}  // namespace

Meter::Meter(const ClientOptions& options, Clock::time_point start)
    : options_(options), run_{start}, interval_{start}, last_echo_(start) {}

void Meter::count_echo(uint64_t bytes, Clock::time_point now) {
  for (Period* period : {&run_, &interval_}) {
    period->bytes += bytes;
    period->longest_stall = std::max(period->longest_stall, now - last_echo_);
  }
  last_echo_ = now;
}

Clock::time_point Meter::next_report() const {
  return options_.report_interval ? interval_.start + *options_.report_interval
                                  : Clock::time_point::max();
}

void Meter::print_report(Clock::time_point now) {
  const double seconds = in(now - run_.start);
  const double rate = megabytes_per_second(interval_.bytes, now - interval_.start);
  const double stall = in<std::milli>(std::max(interval_.longest_stall, now - last_echo_));
  if (options_.json) {
    std::printf(R"({"event": "report", "seconds": %.6f, "bytes": %)" PRIu64
                R"(, "megabytes_per_second": %.3f, "longest_stall_ms": %.3f})"
                "\n",
                seconds, run_.bytes, rate, stall);
  } else {
    std::printf("%8.2f s %10.1f MB/s   longest stall %.2f ms\n", seconds, rate, stall);
  }
  std::fflush(stdout);
  interval_ = {now};
}

void Meter::print_summary() const {
  const Clock::duration time = last_echo_ - run_.start;
  const auto percentile = [this](double percent) {
    return in<std::micro>(round_trips_.percentile(percent));
  };
  constexpr const char* kJson =
      R"({"event": "summary", "bytes": %)" PRIu64 R"(, "messages": %)" PRIu64
      R"(, "seconds": %.6f, "megabytes_per_second": %.3f, "longest_stall_ms": %.3f, )"
      R"("round_trip_us": {"p50": %.2f, "p90": %.2f, "p99": %.2f, "p99.9": %.2f, "max": %.2f}})"
      "\n";
  constexpr const char* kText =
      "verified       %" PRIu64 " bytes in %" PRIu64
      " messages, in %.2f s\n"
      "throughput     %.1f MB/s each way\n"
      "longest stall  %.2f ms\n"
      "round trip     p50 %.1f us, p90 %.1f us, p99 %.1f us, p99.9 %.1f us, max %.1f us\n";
  std::printf(options_.json ? kJson : kText, run_.bytes, round_trips_.count(), in(time),
              megabytes_per_second(run_.bytes, time), in<std::milli>(run_.longest_stall),
              percentile(50), percentile(90), percentile(99), percentile(99.9), percentile(100));
}

}  // namespace example
