#pragma once

#include <algorithm>

#include "provider/support/clock.hpp"

namespace ibwsd {

// Spaces out a socket's set-ups while its links keep ending before the stream has come onto them,
// as when a server declines each proof.
class LinkBackoff {
 public:
  void on_link_closed(bool was_used) { unused_ = was_used ? 0 : std::min(unused_ + 1, kMost); }
  Duration pause() const {
    return unused_ > kFree ? kFirstPause * (1 << (unused_ - kFree - 1)) : Duration{};
  }
  // More have ended so than even a hand-over that is interrupted would explain.
  bool is_hopeless() const { return unused_ > kMostInAHandOver; }

 private:
  static constexpr Duration kFirstPause = std::chrono::milliseconds(4);
  static constexpr int kFree = 2;  // Any hand-over may end so many.
  static constexpr int kMostInAHandOver = 8;
  static constexpr int kMost = 13;  // The pause is then 4 s.

  int unused_ = 0;  // In a row.
};

}  // namespace ibwsd
