#include "provider/support/result.hpp"

#include <cstring>

namespace ibwsd {

Error system_error(const char* what, int code) {
  const char* text = strerrordesc_np(code);
  return {code, std::string(what) + ": " + (text != nullptr ? text : "unknown error")};
}

}  // namespace ibwsd
