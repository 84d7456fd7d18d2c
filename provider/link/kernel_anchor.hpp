#pragma once

#include <optional>

#include "provider/stream/carriers.hpp"
#include "provider/support/clock.hpp"
#include "provider/support/private_fd.hpp"

namespace ibwsd {

// The program's own TCP socket, used through one of the program's descriptors.
class KernelAnchor final : public Anchor {
 public:
  explicit KernelAnchor(int fd) : fd_(fd) {}

  int fd() const { return fd_; }
  void use_descriptor(int fd) { fd_ = fd; }
  // Keeps the socket open when the program has closed it. False if no descriptor is left for that.
  bool keep_open();
  void release();

  IoResult send(IoCursor& from, int flags) override;
  IoResult receive(IoCursor& into, size_t limit, bool peek) override;
  void push() override;
  void acknowledge() override;
  void shut_down(int how) override;
  void reset() override;
  uint32_t events() override;
  size_t unread() override;
  size_t unacknowledged() override;

  struct Counts {
    uint64_t sent = 0;
    uint64_t read = 0;
    bool established = false;
  };
  // What has been written to and read from the socket, by any means, as the kernel counts it.
  Counts counts(bool connected_by_us);

  // SO_RCVTIMEO or SO_SNDTIMEO, if set.
  std::optional<Duration> timeout(int name);
  // SO_LINGER, if it is on.
  std::optional<Duration> linger_time();
  bool lingers_zero() { return linger_time() == Duration::zero(); }
  void stop_lingering();
  bool nonblocking() const;
  // Names its network namespace. Never 0.
  uint64_t network();
  size_t low_water();
  int option(int level, int name);
  void set_option(int level, int name, int value);

  // A time-out destroys the socket, and its route may be the very one that failed. So while a link
  // carries the stream, SO_KEEPALIVE and TCP_USER_TIMEOUT are kept here and not in the kernel. So
  // is SO_RCVLOWAT, which would hide the peer's knock.
  void suspend_options();
  void resume_options();
  // Until then, bytes that get no answer do not destroy the socket either.
  void outlast_silence();
  // How long the program would have TCP wait for an answer.
  Duration patience() const;
  // For the child of fork: the parent will resume them.
  void forget_suspension() { suspended_.reset(); }
  // The program's value of one of those while they are suspended; else null.
  int* suspended_option(int level, int name);

 private:
  struct Suspended {
    int keepalive;
    int user_timeout;
    int low_water;
  };

  size_t queued(unsigned long request);

  int fd_;
  PrivateFd kept_;
  std::optional<Suspended> suspended_;
};

}  // namespace ibwsd
