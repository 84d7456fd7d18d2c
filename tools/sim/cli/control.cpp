// The subcommands that act on a running fabric from inside it.

#include <algorithm>
#include <charconv>

#include "tools/sim/cli/commands.hpp"
#include "tools/sim/common/session.hpp"
#include "tools/sim/common/topology.hpp"

namespace ibwsd::sim {
namespace {

constexpr std::array<std::string_view, 2> kDownUp{"down", "up"};

std::optional<size_t> index_of(std::string_view word, std::span<const std::string_view> choices) {
  const auto found = std::ranges::find(choices, word);
  if (found == choices.end()) return std::nullopt;
  return found - choices.begin();
}

template <typename Number>
std::optional<Number> parse_number(std::string_view text, Number least = 0) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || number < least) return std::nullopt;
  return number;
}

int copy_to_stdout(int fd) {
  std::array<char, 4096> buffer{};
  ssize_t size = 0;
  while ((size = read(fd, buffer.data(), buffer.size())) > 0) {
    std::fwrite(buffer.data(), 1, size, stdout);
  }
  if (size == 0 && std::fflush(stdout) == 0) return 0;
  return complain(kFailure, std::string("cannot print the answer: ") + std::strerror(errno));
}

int ask_manager(const Request& request) {
  const char* address = std::getenv(kFabricVariable);
  if (address == nullptr) {
    return complain(kFailure, "no fabric here: this command works under `ibwsd-sim run`");
  }
  Session session;
  if (const int error = session.join(address); error != 0) {
    return complain(kFailure, std::string("cannot reach the fabric: ") + std::strerror(error));
  }
  const Session::Answer answer = session.call(request);
  if (answer.error != 0) {
    return complain(kFailure, std::string("the fabric refused: ") + std::strerror(answer.error));
  }
  return answer.attachment ? copy_to_stdout(answer.attachment.get()) : 0;
}

// For COMMAND HOST PORT CHOICE. The request's argument is the choice's place in `choices`.
int act_on_port(Arguments arguments, Operation operation, std::span<const std::string_view> choices,
                const char* usage) {
  constexpr std::array<std::string_view, kRails> kNumbers{"1", "2"};
  if (arguments.size() == 4) {
    const auto host = parse_host(arguments[1]);
    const auto rail = index_of(arguments[2], kNumbers);
    const auto choice = index_of(arguments[3], choices);
    if (host && rail && choice) {
      return ask_manager({.operation = operation,
                          .subject = port_id(*host, static_cast<unsigned>(*rail)),
                          .argument = *choice});
    }
  }
  return complain(kUsageError, usage);
}

}  // namespace

int port_command(Arguments arguments) {
  return act_on_port(arguments, Operation::kSetPort, kDownUp,
                     "usage: ibwsd-sim port a|b 1|2 up|down");
}

int loss_command(Arguments arguments) {
  return act_on_port(arguments, Operation::kSetLoss, kLossNames,
                     "usage: ibwsd-sim loss a|b 1|2 in|out|both|none");
}

int device_command(Arguments arguments) {
  // In the order of DeviceChange.
  constexpr std::array<std::string_view, 3> kChanges{"fatal", "remove", "add"};
  return act_on_port(arguments, Operation::kChangeDevice, kChanges,
                     "usage: ibwsd-sim device a|b 1|2 fatal|remove|add");
}

int bond_command(Arguments arguments) {
  constexpr std::array<std::string_view, 1> kActive{"active"};
  return act_on_port(arguments, Operation::kFailBondOver, kActive,
                     "usage: ibwsd-sim bond a|b 1|2 active");
}

int limit_command(Arguments arguments) {
  if (arguments.size() == 4) {
    const auto host = parse_host(arguments[1]);
    const auto kind = index_of(arguments[2], kLimitNames);
    const std::string_view word = arguments[3];
    const std::optional<uint64_t> amount =
        word == "none" ? kUnlimited : parse_number<uint64_t>(word);
    if (host && kind && amount) {
      Request request{.operation = Operation::kSetLimit, .subject = *host, .argument = *kind};
      request.payload.append_value(*amount);
      return ask_manager(request);
    }
  }
  return complain(kUsageError, "usage: ibwsd-sim limit a|b qps|memory N|none");
}

int rate_command(Arguments arguments) {
  const std::string_view word = arguments.size() == 2 ? arguments[1] : "";
  if (const std::optional<uint32_t> rate = word == "none" ? 0 : parse_number<uint32_t>(word, 1)) {
    return ask_manager({.operation = Operation::kSetLineRate, .argument = *rate});
  }
  return complain(kUsageError, "usage: ibwsd-sim rate MBITS|none");
}

int sm_command(Arguments arguments) {
  if (arguments.size() != 2 || std::string_view(arguments[1]) != "restart") {
    return complain(kUsageError, "usage: ibwsd-sim sm restart");
  }
  return ask_manager({.operation = Operation::kRestartSm});
}

int sa_command(Arguments arguments) {
  if (const auto up = index_of(arguments.size() == 2 ? arguments[1] : "", kDownUp)) {
    return ask_manager({.operation = Operation::kSetSa, .argument = *up});
  }
  if (arguments.size() == 3 && std::string_view(arguments[1]) == "delay") {
    if (const auto delay = parse_number<uint32_t>(arguments[2])) {
      return ask_manager({.operation = Operation::kSetSaDelay, .argument = *delay});
    }
  }
  return complain(kUsageError, "usage: ibwsd-sim sa up|down, or sa delay MS");
}

int cm_command(Arguments arguments) {
  // In the order of CmFault.
  constexpr std::array<std::string_view, 4> kFaults{"release", "drop", "hold", "refuse"};
  if (arguments.size() == 3 || arguments.size() == 4) {
    const auto fault = index_of(arguments[1], kFaults);
    const auto kind = index_of(arguments[2], kCmMessageNames);
    const bool counted = arguments.size() == 4;
    const std::optional<uint32_t> count = counted ? parse_number<uint32_t>(arguments[3], 1) : 0;
    const auto is = [&](CmFault which) { return fault && static_cast<CmFault>(*fault) == which; };
    if (fault && kind && count && !(counted && is(CmFault::kNone)) &&
        (!is(CmFault::kRefuse) || static_cast<CmMessageKind>(*kind) == CmMessageKind::kReq)) {
      Request request{.operation = Operation::kSetCmFault, .subject = *kind, .argument = *fault};
      request.payload.append_value(*count);
      return ask_manager(request);
    }
  }
  return complain(kUsageError,
                  "usage: ibwsd-sim cm drop|hold MESSAGE [COUNT], cm refuse req [COUNT],\n"
                  "or cm release MESSAGE, where MESSAGE is req, rep, rtu, rej, dreq or drep");
}

int status_command(Arguments arguments) {
  if (arguments.size() != 1) return complain(kUsageError, "usage: ibwsd-sim status");
  return ask_manager({.operation = Operation::kStatus});
}

}  // namespace ibwsd::sim
