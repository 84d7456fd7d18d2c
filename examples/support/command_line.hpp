#pragma once

#include <cxxopts.hpp>

#include <cstdint>
#include <string>

#include "examples/support/errors.hpp"
#include "examples/support/socket.hpp"

namespace example {

// Options that fill in variables, after the --address, --port and --help that every program has.
class CommandLine {
 public:
  explicit CommandLine(const std::string& summary);

  // The variable's present value is the default.
  void add(const std::string& names, const std::string& help, std::string& variable);
  void add(const std::string& names, const std::string& help, int& variable);
  void add(const std::string& names, const std::string& help, bool& variable);

  // Gives the address. Prints the help and exits if that was asked for.
  Result<Address> parse(int argc, char** argv);

 private:
  cxxopts::Options options_;
  std::string host_ = "127.0.0.1";
  int port_ = 7000;
};

// A count of bytes such as 512, 64K, 16M or 2G. Errors name `option`.
Result<uint64_t> parse_bytes(const std::string& option, const std::string& text);
Result<double> parse_seconds(const std::string& option, const std::string& text);

}  // namespace example
