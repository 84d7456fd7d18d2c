#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "provider/support/settings.hpp"

namespace ibwsd {

// The values are those of IBWSD_DBG_LEVEL and IBWSD_DBG_FLAGS.
enum class Level { kError = 1, kWarning = 2, kInfo = 3, kDebug = 4 };
enum class Part { kSocket = 1, kSetup = 2, kFabric = 4, kLink = 8 };

inline bool logs(Level level, Part part) {
  return static_cast<int>(level) <= settings().dbg_level &&
         (level == Level::kError || (settings().dbg_flags & static_cast<int>(part)) != 0);
}

void log_always(Level level, std::string_view message);

inline void append_text(std::string& text, std::string_view piece) {
  text += piece;
}
inline void append_text(std::string& text, std::integral auto piece) {
  text += std::to_string(piece);
}

template <typename... Pieces>
std::string concat(const Pieces&... pieces) {
  std::string text;
  (append_text(text, pieces), ...);
  return text;
}

template <typename... Pieces>
void log(Level level, Part part, const Pieces&... pieces) {
  if (logs(level, part)) {
    log_always(level, concat(pieces...));
  }
}

}  // namespace ibwsd
