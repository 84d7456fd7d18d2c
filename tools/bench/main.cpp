// What the fabric can do with no socket layer above it: the yardstick for ibwsd's overhead.

#include <algorithm>
#include <chrono>
#include <cinttypes>

#include "examples/support/command_line.hpp"
#include "examples/support/histogram.hpp"
#include "tools/bench/channel.hpp"

namespace ibwsd::bench {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Immediates. In a stream, the server's other ones return that many slots to the client.
constexpr uint32_t kData = 0;
constexpr uint32_t kEnd = UINT32_MAX;

constexpr std::chrono::milliseconds kWarmUp{100};

struct Options {
  Address address;
  bool listen = false;
  Plan plan{};
  Clock::duration duration{};
};

Status serve(Channel& channel) {
  const Plan plan = channel.plan();
  const uint32_t credit_batch = std::max(1U, plan.slots() / 4);
  uint32_t owed = 0;
  while (true) {
    const std::span<const uint32_t> messages = channel.receive();
    if (messages.empty()) return channel.failure();
    if (messages.back() == kEnd) break;
    owed += static_cast<uint32_t>(messages.size());
    if (owed >= credit_batch &&
        !channel.send(std::exchange(owed, 0), plan.ping_pong ? plan.message_size : 0)) {
      return channel.failure();
    }
    if (!channel.replenish_receives()) return channel.failure();
  }
  if (!channel.send(kEnd, 0)) return channel.failure();
  return channel.await_disconnect();
}

// Returns once the server has received everything.
Status finish(Channel& channel) {
  if (!channel.send(kEnd, 0)) return channel.failure();
  while (true) {
    const std::span<const uint32_t> replies = channel.receive();
    if (replies.empty()) return channel.failure();
    if (replies.back() == kEnd) return {};
  }
}

Status measure_ping_pong(Channel& channel, Clock::duration duration) {
  example::Histogram round_trips;
  const Clock::time_point start = Clock::now() + kWarmUp;
  for (Clock::time_point sent = Clock::now(); sent < start + duration;) {
    if (!channel.send(kData, channel.plan().message_size) || !channel.replenish_receives() ||
        channel.receive().empty()) {
      return channel.failure();
    }
    const Clock::time_point answered = Clock::now();
    if (sent >= start) round_trips.record(answered - sent);
    sent = answered;
  }
  IBWSD_TRY(finish(channel));
  const auto half_in_us = [&](double percent) {
    return Seconds(round_trips.percentile(percent)).count() * 1e6 / 2;
  };
  std::printf(R"({"messages": %)" PRIu64 R"(, "median_half_round_trip_us": %.4f, "p99_us": %.4f})"
              "\n",
              round_trips.count(), half_in_us(50), half_in_us(99));
  return {};
}

Status measure_stream(Channel& channel, Clock::duration duration) {
  const uint32_t size = channel.plan().message_size;
  uint32_t credits = channel.plan().slots();
  uint64_t messages = 0;
  const Clock::time_point start = Clock::now();
  while (Clock::now() < start + duration) {
    for (messages += credits; credits > 0; --credits) {
      if (!channel.send(kData, size)) return channel.failure();
    }
    const std::span<const uint32_t> returned = channel.receive();
    if (returned.empty() || !channel.replenish_receives()) return channel.failure();
    for (const uint32_t slots : returned) credits += slots;
  }
  IBWSD_TRY(finish(channel));
  const double rate = static_cast<double>(messages) / Seconds(Clock::now() - start).count();
  std::printf(R"({"messages": %)" PRIu64
              R"(, "million_messages_per_second": %.4f, "gigabits_per_second": %.3f})"
              "\n",
              messages, rate / 1e6, rate * size * 8 / 1e9);
  return {};
}

Status run(const Options& options) {
  auto channel = IBWSD_TRY(options.listen ? Channel::accept_one(options.address)
                                          : Channel::connect(options.address, options.plan));
  if (options.listen) return serve(channel);
  const auto measure = options.plan.ping_pong ? measure_ping_pong : measure_stream;
  IBWSD_TRY(measure(channel, options.duration));
  return channel.disconnect();
}

Result<Options> parse_options(int argc, char** argv) {
  bool listen = false;
  bool signal_every_send = false;
  std::string mode = "ping-pong";
  std::string size = "64";
  std::string duration = "1";
  example::CommandLine command_line(
      "Measures RDMA WRITE with immediate on one queue pair, and prints JSON.");
  command_line.add("l,listen", "Be the server, for one client; it chooses the rest", listen);
  command_line.add("m,mode", "ping-pong, or stream: one way, as fast as it goes", mode);
  command_line.add("s,size", "Bytes per message", size);
  command_line.add("t,duration", "Seconds", duration);
  command_line.add("signal-every-send", "Ask for a completion for each send", signal_every_send);
  auto address = IBWSD_TRY(command_line.parse(argc, argv));

  if (mode != "ping-pong" && mode != "stream") {
    return make_error(EINVAL, "--mode takes ping-pong or stream, not '" + mode + "'");
  }
  auto bytes = IBWSD_TRY(example::parse_bytes("--size", size));
  if (bytes == 0 || bytes > Plan::kLargestMessage) {
    return make_error(EINVAL, "--size takes 1 to 1M, not '" + size + "'");
  }
  auto seconds = IBWSD_TRY(example::parse_seconds("--duration", duration));
  if (seconds == 0) return make_error(EINVAL, "--duration cannot be 0");
  return Options{address, listen,
                 Plan{static_cast<uint32_t>(bytes), mode == "ping-pong", signal_every_send},
                 std::chrono::ceil<Clock::duration>(Seconds(seconds))};
}

}  // namespace
}  // namespace ibwsd::bench

int main(int argc, char** argv) {
  auto options = ibwsd::bench::parse_options(argc, argv);
  if (!options) return example::fail(options.error(), example::kExitUsage);
  auto status = ibwsd::bench::run(*options);
  return status ? 0 : example::fail(status.error());
}
