#include "examples/client/options.hpp"

#include "examples/support/command_line.hpp"

namespace example {

namespace {

// Zero seconds mean "none".
Status parse_period(const std::string& option, const std::string& text,
                    std::optional<Clock::duration>& period) {
  auto seconds = IBWSD_TRY(parse_seconds(option, text));
  if (seconds > 0) {
    period = std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(seconds));
  }
  return {};
}

}  // namespace

Result<ClientOptions> parse_client_options(int argc, char** argv) {
  ClientOptions options;
  std::string mode = "stream";
  std::string size;
  std::string bytes;
  std::string duration;
  std::string interval = "0";
  std::string timeout = "30";

  CommandLine command_line(
      "Sends a pattern to an echo server and checks every byte that comes back.\n"
      "SIGINT or SIGTERM ends the sending; what is in flight is still checked.");
  command_line.add("m,mode", "stream, or ping-pong: await each message's echo", mode);
  command_line.add("s,size", "Bytes per message (default: 64K, or 64 for ping-pong)", size);
  command_line.add("n,bytes", "Stop after this many bytes, such as 100M", bytes);
  command_line.add("t,duration",
                   "Stop after this many seconds; 0: never (default: 3, or 0 with -n)", duration);
  command_line.add("i,interval", "Seconds between reports; 0: none", interval);
  command_line.add("timeout", "Fail after this many seconds with no echo; 0: never", timeout);
  command_line.add("json", "Print one JSON object per line", options.json);
  options.server = IBWSD_TRY(command_line.parse(argc, argv));

  options.ping_pong = mode == "ping-pong";
  if (!options.ping_pong && mode != "stream") {
    return make_error(EINVAL, "--mode takes stream or ping-pong, not '" + mode + "'");
  }

  if (size.empty()) size = options.ping_pong ? "64" : "64K";
  auto message_size = IBWSD_TRY(parse_bytes("--size", size));
  constexpr uint64_t kLargestMessage = 1 << 30;
  if (message_size == 0 || message_size > kLargestMessage) {
    return make_error(EINVAL, "--size takes 1 to 1G, not '" + size + "'");
  }
  options.message_size = message_size;

  if (!bytes.empty()) {
    options.total_bytes = IBWSD_TRY(parse_bytes("--bytes", bytes));
  }

  if (duration.empty()) duration = options.total_bytes ? "0" : "3";
  for (const Status& status : {parse_period("--duration", duration, options.duration),
                               parse_period("--interval", interval, options.report_interval),
                               parse_period("--timeout", timeout, options.stall_limit)}) {
    IBWSD_TRY(status);
  }
  return options;
}

}  // namespace example
