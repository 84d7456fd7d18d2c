#include "provider/support/result.hpp"

#include <cstring>

namespace ibwsd {

std::string error_text(const char* what, int code) {
  const char* text = strerrordesc_np(code);
  return std::string(what) + ": " + (text != nullptr ? text : "unknown error");
}

}  // namespace ibwsd
