#pragma once

#include <cerrno>
#include <cstdio>
#include <optional>
#include <string>
#include <system_error>
#include <utility>

namespace example {

struct Error {
  std::string message;
};

inline Error os_error(const std::string& action, int code = errno) {
  return {action + ": " + std::generic_category().message(code)};
}

// A value, or the reason why there is none.
template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}
  Result(Error error) : error_(std::move(error)) {}

  explicit operator bool() const { return value_.has_value(); }
  T& operator*() { return *value_; }
  T* operator->() { return &*value_; }
  const Error& error() const { return error_; }

 private:
  std::optional<T> value_;
  Error error_;
};

struct Ok {};
using Status = Result<Ok>;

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
