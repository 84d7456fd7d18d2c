#pragma once

namespace ibwsd {

class Stream;

// The part of a Stream that keeps its end from being false. It makes the death of this process
// reset the anchor, for as long as it has bytes that the peer may lack. The kernel is the one party
// that outlives a killed writer, and so a FIN on the anchor means that nothing is missing.
class ResetGuard {
 public:
  explicit ResetGuard(Stream& stream) : stream_(stream) {}

  bool armed() const { return armed_; }
  void set(bool armed) {
    if (armed != armed_) [[unlikely]] {
      armed_ = armed;
      tell_anchor();
    }
  }
  // Arms or disarms it, by what has arrived.
  void review();
  // Linux also resets the peer of a socket that is closed with bytes unread.
  bool armed_for_unread() const { return for_unread_; }
  void review_unread();
  // The program has sent bytes that the stream has yet to be given.
  void set_bytes_elsewhere(bool any);
  // Call before an end is announced.
  void reset_if_written_unseen();
  // Shows a peer that shares the link's memory whether a reset of the anchor would mean a loss.
  void tell_anchor_length();

 private:
  void tell_anchor();

  Stream& stream_;
  bool armed_ = false;
  bool for_unread_ = false;
  bool bytes_elsewhere_ = false;
};

}  // namespace ibwsd
