#pragma once

#include <sys/socket.h>

#include <atomic>
#include <optional>

#include "provider/socket/autocork.hpp"
#include "provider/socket/blocking_call.hpp"
#include "provider/socket/owner_record.hpp"
#include "provider/socket/socket_lock.hpp"
#include "provider/stream/stream.hpp"

namespace ibwsd {

// Results of a send or a read besides a count or an errno value.
inline constexpr IoResult kAskKernel = -1000;  // Nothing was done: the kernel has it for good.
inline constexpr IoResult kRestart = -1001;    // A signal came first; SA_RESTART applies.

// Serves the program's I/O calls on a socket, blocking as Linux would.
class SocketIo {
 public:
  SocketIo(Socket& socket, bool nonblocking) : socket_(socket), own_nonblocking_(nonblocking) {}

  IoResult send(IoCursor& from, int flags);
  IoResult receive(IoCursor& into, int flags);
  // The common cases of those two with no flags, which never sleep and so need no hold on the
  // descriptor. They give 0 if the full call is needed.
  IoResult send_at_once(std::span<const std::byte> bytes);
  IoResult receive_at_once(std::span<std::byte> bytes);
  // These are empty where the kernel has the answer.
  std::optional<uint32_t> events();
  // The same, but perhaps only those that are `wanted`, and the errors.
  std::optional<uint32_t> events(uint32_t wanted);
  std::optional<int> shut_down(int how);
  std::optional<size_t> unread();
  std::optional<size_t> unsent();
  void set_nonblocking(bool nonblocking) { *nonblocking_ = nonblocking; }
  bool nonblocking() const { return *nonblocking_; }
  // Any holder of a shared socket may change it for all. With null it is this process's own again.
  void keep_nonblocking_in(std::atomic<bool>* flag) {
    nonblocking_ = flag != nullptr ? flag : &own_nonblocking_;
  }
  // For Services: posts what the autocork has gathered.
  void flush();

  // ---- For the socket's other parts.
  // `sent_before` bytes of the call have gone already.
  IoResult send_by_copy(IoCursor& from, int flags, size_t sent_before);
  // For a call that moves bytes. It may drop the lock, and its result must go before the lock does.
  [[nodiscard, gnu::always_inline]] inline OwnerRecord::Call prepare_for_transfer(
      OwnerRecord::CallKind kind) SOCKET_LOCKED;
  [[gnu::noinline]] IoResult try_send(IoCursor& from, int flags) SOCKET_LOCKED;
  [[gnu::noinline]] IoResult try_receive(IoCursor& into, bool peek) SOCKET_LOCKED;
  // Whether another holder's going on explains a step's result, so that it is to be repeated.
  bool was_overtaken(IoResult result) const SOCKET_LOCKED;
  bool polls_after_send() const SOCKET_LOCKED;
  // As BlockingCall::wait().
  IoResult wait_for_room(BlockingCall& blocking, int flags) SOCKET_LOCKED;
  void make_recent();
  // See LinkUser.
  void after_link_events() SOCKET_LOCKED;
  bool serve_spinning_read(size_t size, ImmData imm) SOCKET_LOCKED;

 private:
  // For a socket that has no stream.
  IoResult call_anchor(const auto& call) SOCKET_LOCKED;
  bool never_waits(int flags) const { return nonblocking() || (flags & MSG_DONTWAIT) != 0; }
  bool is_large(size_t size, int flags) const;
  [[gnu::always_inline]] inline void prepare_for_use() SOCKET_LOCKED;
  std::optional<uint32_t> events_of_stream() SOCKET_LOCKED;
  std::optional<int> try_shut_down(int how) SOCKET_LOCKED;
  IoResult post_at_once(std::span<const std::byte> bytes) RELEASE(socket_lock);
  IoResult poll_and_receive(std::span<std::byte> bytes);
  [[gnu::always_inline]] inline IoResult receive_from_ring(std::span<std::byte> bytes);
  bool reads_from_ring() const SOCKET_LOCKED;

  Socket& socket_;
  std::atomic<bool> own_nonblocking_;
  std::atomic<std::atomic<bool>*> nonblocking_ = &own_nonblocking_;

  Autocork autocork_ SOCKET_GUARDED;
};

}  // namespace ibwsd
