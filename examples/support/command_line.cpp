#include "examples/support/command_line.hpp"

#include <charconv>
#include <cstdlib>
#include <string_view>

namespace example {

namespace {
constexpr size_t kHelpColumns = 100;
// Any more would overflow a clock that counts nanoseconds.
constexpr double kMostSeconds = 1e9;
}  // namespace

CommandLine::CommandLine(const std::string& summary)
    : options_(program_invocation_short_name, summary) {
  options_.set_width(kHelpColumns).add_options()("h,help", "Print this help");
  add("a,address", "The server's name, or IPv4 or IPv6 address", host_);
  add("p,port", "The server's port; a server given 0 picks one", port_);
}

void CommandLine::add(const std::string& names, const std::string& help, std::string& variable) {
  auto value = cxxopts::value(variable);
  options_.add_options()(names, help, variable.empty() ? value : value->default_value(variable));
}

void CommandLine::add(const std::string& names, const std::string& help, int& variable) {
  options_.add_options()(names, help,
                         cxxopts::value(variable)->default_value(std::to_string(variable)));
}

void CommandLine::add(const std::string& names, const std::string& help, bool& variable) {
  options_.add_options()(names, help, cxxopts::value(variable));
}

Result<Address> CommandLine::parse(int argc, char** argv) {
  try {
    const cxxopts::ParseResult parsed = options_.parse(argc, argv);
    if (parsed.count("help") != 0) {
      std::fputs(options_.help().c_str(), stdout);
      std::exit(EXIT_SUCCESS);
    }
    if (!parsed.unmatched().empty()) {
      return make_error(EINVAL,
                        "unexpected argument '" + parsed.unmatched().front() + "'; try --help");
    }
  } catch (const cxxopts::exceptions::exception& error) {
    return make_error(EINVAL, std::string(error.what()) + "; try --help");
  }
  return resolve(host_, port_);
}

Result<uint64_t> parse_bytes(const std::string& option, const std::string& text) {
  const char* const last = text.data() + text.size();
  uint64_t count = 0;
  const auto [rest, code] = std::from_chars(text.data(), last, count);
  int shift = 0;
  for (const std::string_view suffix : {"", "K", "M", "G"}) {
    if (code == std::errc{} && suffix == rest && count <= UINT64_MAX >> shift) {
      return count << shift;
    }
    shift += 10;
  }
  return make_error(EINVAL,
                    option + " takes a count of bytes such as 512, 64K or 2G, not '" + text + "'");
}

Result<double> parse_seconds(const std::string& option, const std::string& text) {
  const char* const last = text.data() + text.size();
  double seconds = 0;
  const auto [rest, code] = std::from_chars(text.data(), last, seconds);
  if (code == std::errc{} && rest == last && seconds >= 0 && seconds <= kMostSeconds) {
    return seconds;
  }
  return make_error(EINVAL, option + " takes seconds such as 3 or 0.5, not '" + text + "'");
}

}  // namespace example
