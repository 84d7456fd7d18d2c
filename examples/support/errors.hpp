#pragma once

#include <cerrno>
#include <cstdio>
#include <string>

#include "provider/support/result.hpp"

namespace example {

using ibwsd::Error;
using ibwsd::Failure;
using ibwsd::make_error;
using ibwsd::Result;
using ibwsd::Status;

inline Failure os_error(const std::string& action, int code = errno) {
  return ibwsd::system_error(action.c_str(), code);
}

inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;

inline void print_error(const Error& error) {
  std::fprintf(stderr, "%s: %s\n", program_invocation_short_name, error.message.c_str());
}

// For main(): prints the error and gives the exit status.
inline int fail(const Error& error, int status = kExitFailure) {
  print_error(error);
  return status;
}

}  // namespace example
