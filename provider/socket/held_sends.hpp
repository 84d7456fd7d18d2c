#pragma once

#include "provider/socket/socket_lock.hpp"
#include "provider/stream/stream.hpp"

namespace ibwsd {

// The send buffer of a socket that may not use the kernel, until it has a link. A shutdown waits
// here too, behind the bytes.
class HeldSends {
 public:
  explicit HeldSends(Socket& socket) : socket_(socket) {}

  // Whether sends and shutdowns come here, and not to the stream.
  bool takes_sends(const Stream& stream) const SOCKET_LOCKED {
    return any() || stream.awaits_link();
  }
  IoResult send(IoCursor& from) SOCKET_LOCKED;
  int shut_down(int how) SOCKET_LOCKED;
  // The stream's poll events, as the program is to see them.
  uint32_t amend(uint32_t events) const SOCKET_LOCKED;

  bool any() const SOCKET_LOCKED { return !bytes_.empty() || input_shut_ || output_shut_; }
  size_t size() const SOCKET_LOCKED { return bytes_.size(); }
  size_t room() const SOCKET_LOCKED;
  bool input_shut() const SOCKET_LOCKED { return input_shut_; }
  bool output_shut() const SOCKET_LOCKED { return output_shut_; }
  // Gives it to the stream now, unless bytes are ahead of it.
  void stop_holding_shutdown() SOCKET_LOCKED;

  // Gives the stream what it will take by now.
  void follow(Stream& stream) SOCKET_LOCKED;
  // Another process has them now.
  void forget() SOCKET_LOCKED;
  // For the checkpoint.
  void fields(auto& codec) SOCKET_LOCKED { codec(input_shut_, output_shut_); }
  ByteWindow window() const SOCKET_LOCKED;
  void recover(std::vector<std::byte> bytes) SOCKET_LOCKED { bytes_ = ByteQueue(std::move(bytes)); }

 private:
  IoResult pass_on(Stream& stream) SOCKET_LOCKED;

  Socket& socket_;
  ByteQueue bytes_ SOCKET_GUARDED;
  std::optional<uint64_t> written_before_ SOCKET_GUARDED;  // The stream's count, in pass_on().
  bool input_shut_ SOCKET_GUARDED = false;
  bool output_shut_ SOCKET_GUARDED = false;
};

}  // namespace ibwsd
