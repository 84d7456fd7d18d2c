#pragma once

#include <string>
#include <utility>

// Debian's release of it lacks the attribute.
namespace tl {
template <class T, class E>
class [[nodiscard]] expected;
}

#include <tl/expected.hpp>

namespace ibwsd {

struct Error {
  int code = 0;  // An errno value.
  std::string message;
};

template <typename T>
using Result = tl::expected<T, Error>;
using Status = Result<void>;
using Failure = tl::unexpected<Error>;

[[gnu::cold, gnu::noinline]] inline Failure make_error(int code, std::string message) {
  return Failure(Error{code, std::move(message)});
}

// "what: the text of `code`".
std::string error_text(const char* what, int code);
inline Failure system_error(const char* what, int code) {
  return make_error(code, error_text(what, code));
}

template <typename T>
T unwrap(Result<T> result) {
  if constexpr (!std::is_void_v<T>) {
    return std::move(*result);
  }
}

}  // namespace ibwsd

// Gives the value of a Result, or returns its error from the calling function.
#define IBWSD_TRY(...)                                         \
  ({                                                           \
    auto ibwsd_tried = (__VA_ARGS__);                          \
    if (!ibwsd_tried) {                                        \
      return ::ibwsd::Failure(std::move(ibwsd_tried.error())); \
    }                                                          \
    ::ibwsd::unwrap(std::move(ibwsd_tried));                   \
  })
