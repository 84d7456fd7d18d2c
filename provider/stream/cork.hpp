#pragma once

#include <sys/socket.h>

#include <cstddef>

namespace ibwsd {

// Decides when TCP_CORK or MSG_MORE holds bytes back from a link.
class Cork {
 public:
  void set(bool on) { on_ = on; }
  // A write might be held, or bytes are.
  bool matters() const { return on_ || holds(); }
  bool holds() const { return ticks_left_ > 0; }
  void release() { ticks_left_ = 0; }
  void tick() { ticks_left_ -= holds() ? 1 : 0; }

  // Call before a write of `size` bytes. Others that wait for the link are never held up.
  void on_write(int flags, size_t size, size_t unposted) {
    if ((!on_ && (flags & MSG_MORE) == 0) || (unposted > 0 && !holds()) ||
        unposted + size >= kSegment) {
      release();
    } else if (!holds()) {
      ticks_left_ = on_ ? kTicksForCork : kTicksForMore;
    }
  }

 private:
  static constexpr size_t kSegment = 16 << 10;
  // Linux holds corked bytes for 200 ms. Those of MSG_MORE go with the next ACK, which takes 40 ms
  // if it is delayed.
  static constexpr int kTicksForCork = 50;
  static constexpr int kTicksForMore = 10;

  bool on_ = false;
  int ticks_left_ = 0;
};

}  // namespace ibwsd
