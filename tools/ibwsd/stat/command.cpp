#include <unistd.h>

#include <cxxopts.hpp>
#include <iostream>
#include <set>
#include <thread>

#include "provider/support/clock.hpp"
#include "provider/support/text.hpp"
#include "tools/ibwsd/commands.hpp"
#include "tools/ibwsd/stat/formats.hpp"
#include "tools/ibwsd/stat/survey.hpp"

namespace ibwsd {
namespace {

using Seconds = std::chrono::duration<double>;

struct StatRequest {
  stats::Filter filter;
  std::optional<Seconds> period;
  bool json = false;
  bool prometheus = false;
};

// Gives each row its rates since the last survey that had it.
class RateMeter {
 public:
  void measure(std::span<stats::Snapshot> processes) {
    const Deadline now = Clock::now();
    const double seconds = Seconds(now - std::exchange(then_, now)).count();
    const auto rate = [&](uint64_t before, uint64_t after) {
      return static_cast<double>(after - std::min(before, after)) / seconds;
    };
    const auto earlier = std::exchange(bytes_, {});
    for (stats::Snapshot& process : processes) {
      for (stats::Row& row : process.rows) {
        const Key key{process.table, row.record, row.shown.serial, row.kernel_bytes.has_value()};
        const auto bytes = bytes_[key] = row.bytes();
        if (const auto last = earlier.find(key); last != earlier.end()) {
          row.rates = {rate(last->second.sent, bytes.sent),
                       rate(last->second.received, bytes.received)};
        }
      }
    }
  }

 private:
  using Key = std::tuple<ino_t, size_t, uint32_t, bool>;

  std::map<Key, stats::Directions<uint64_t>> bytes_;
  Deadline then_;
};

template <typename Number>
Status take_number(const cxxopts::ParseResult& given, const std::string& name,
                   std::optional<Number>& into) {
  constexpr Number kMost = std::numeric_limits<Number>::max();
  if (given.count(name) == 0) {
    return {};
  }
  const auto& text = given[name].as<std::string>();
  const auto number = whole_number(text, 10);
  if (!number || *number < 1 || *number > kMost) {
    return make_error(EINVAL, "--" + name + " takes a number from 1 to " + std::to_string(kMost) +
                                  ", not '" + text + "'");
  }
  into = static_cast<Number>(*number);
  return {};
}

Result<StatRequest> stat_request(const cxxopts::ParseResult& given) {
  StatRequest request{.json = given["json"].as<bool>(),
                      .prometheus = given["prometheus"].as<bool>()};
  for (const Status& taken : {take_number(given, "pid", request.filter.pid),
                              take_number(given, "port", request.filter.port)}) {
    if (!taken) {
      return Failure(taken.error());
    }
  }
  std::span<const std::string> rest = given.unmatched();
  if (given.count("watch") > 0) {
    // cxxopts takes an optional value only after "=".
    const std::string& text = rest.empty() ? given["watch"].as<std::string>() : rest.front();
    rest = rest.subspan(rest.empty() ? 0 : 1);
    char* end = nullptr;
    const double seconds = std::strtod(text.c_str(), &end);
    const bool in_range = seconds >= 0.01 && seconds <= 86'400;
    if (*end != '\0' || !in_range) {
      return make_error(EINVAL, "--watch takes from 0.01 to 86400 seconds, not '" + text + "'");
    }
    request.period = Seconds(seconds);
  }
  if (!rest.empty()) {
    return make_error(EINVAL, "stat takes no argument, but got " + rest.front());
  }
  if (request.prometheus && (request.json || request.period)) {
    return make_error(EINVAL, "--prometheus goes with neither --json nor --watch");
  }
  return request;
}

std::string formatted(const StatRequest& request, std::span<const stats::Snapshot> processes) {
  if (request.json || request.prometheus) {
    return request.json ? stats::as_json(processes) : stats::as_prometheus(processes);
  }
  std::string table = stats::as_table(processes, request.period.has_value());
  if (!request.period) {
    return table;
  }
  constexpr const char* kClearScreen = "\x1b[H\x1b[2J";
  return isatty(STDOUT_FILENO) != 0 ? kClearScreen + table : table + '\n';
}

int show_stats(const StatRequest& request) {
  RateMeter meter;
  std::set<std::string> warned;
  for (;; std::this_thread::sleep_for(*request.period)) {
    auto survey = stats::take_survey(request.filter);
    if (!survey) {
      return complain(EXIT_FAILURE, survey.error().message);
    }
    for (const std::string& warning : survey->warnings) {
      if (warned.insert(warning).second) {
        complain(0, "warning: " + warning);
      }
    }
    meter.measure(survey->processes);
    if (!(std::cout << formatted(request, survey->processes) << std::flush)) {
      return complain(EXIT_FAILURE, error_text("cannot write", errno));
    }
    if (!request.period) {
      return 0;
    }
  }
}

}  // namespace

int stat_command(Arguments arguments) {
  cxxopts::Options options("ibwsd stat",
                           "Shows what carries each connection and, if that is the kernel, why.");
  const auto text = [] { return cxxopts::value<std::string>(); };
  options.add_options()                                                            //
      ("pid", "Only this process", text(), "PID")                                  //
      ("port", "Only connections with this port at either end", text(), "PORT")    //
      ("watch", "Repeat, and show rates", text()->implicit_value("1"), "SECONDS")  //
      ("json", "Write JSON; with --watch, a line each time")                       //
      ("prometheus", "Write each process's totals in the Prometheus text format")  //
      ("h,help", "Show this text");
  const auto given = options.parse(static_cast<int>(arguments.size()), arguments.data());
  if (given.count("help") > 0) {
    std::cout << options.help();
    return 0;
  }
  const auto request = stat_request(given);
  return request ? show_stats(*request) : complain(kUsageError, request.error().message);
}

}  // namespace ibwsd
