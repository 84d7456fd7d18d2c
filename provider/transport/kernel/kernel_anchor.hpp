#pragma once

#include <optional>

#include "provider/stream/carriers.hpp"
#include "provider/stream/socket_buffers.hpp"
#include "provider/support/clock.hpp"
#include "provider/support/private_fd.hpp"
#include "provider/transport/kernel/anchor_options.hpp"
#include "provider/transport/kernel/kernel_urgent_data.hpp"

// Linux has it from 5.15. RHEL 9's headers are older, and its programs may run on a newer kernel.
#ifndef SO_BUF_LOCK
#define SO_BUF_LOCK 72
#endif

namespace ibwsd {

// The program's own TCP socket, used through one of the program's descriptors.
class KernelAnchor final : public Anchor {
 public:
  // Serves the Anchor's calls of these names, for a socket that other processes may hold.
  class Keeper {
   public:
    virtual bool commit() = 0;
    virtual bool commit_sent() = 0;
    virtual bool commit_read(uint64_t offset) = 0;

   protected:
    ~Keeper() = default;
  };

  explicit KernelAnchor(int fd) : fd_(fd) {}

  int fd() const { return fd_.get(); }
  void use_descriptor(int fd) { fd_.set(fd); }
  // Keeps the socket open when the program has closed it. False if no descriptor is left for that.
  bool keep_open();
  void release();

  IoResult send(IoCursor& from, int flags) override;
  IoResult receive(IoCursor& into, size_t limit, bool peek) override;
  void push() override;
  void acknowledge() override;
  void shut_down(int how) override { fd_.shut_down(how); }
  void reset() override { fd_.disconnect(); }
  void reset_on_close(bool on) override { options_.reset_on_close(on); }
  UrgentData& urgent() override { return urgent_; }
  uint32_t events() override;
  size_t unread() override;
  size_t unsent() override;
  size_t unacknowledged() override;
  bool sends_whole(size_t size) override;
  bool longer_than(uint64_t length) override;
  bool got_fin() override;
  bool commit() override { return keeper_ == nullptr || keeper_->commit(); }
  bool commit_sent() override { return keeper_ == nullptr || keeper_->commit_sent(); }
  bool commit_read(uint64_t offset) override {
    return keeper_ == nullptr || keeper_->commit_read(offset);
  }
  void set_keeper(Keeper* keeper) { keeper_ = keeper; }
  void set_lease(const std::optional<Lease>& lease) { fd_.set_lease(lease); }

  struct Counts {
    uint64_t sent = 0;
    uint64_t read = 0;
    bool established = false;
    bool ended = false;  // By a reset, or by a FIN, which `read` counts as a byte.
  };
  // What has been written to and read from the socket, by any means, as the kernel counts it.
  Counts counts();
  // The same by one system call, where the queues do not matter: `read` is all that has arrived.
  Counts totals() const;
  // Without the size of the peer's window, sends_whole() is never true.
  bool tells_window() const;
  // The kernel counts the SYN of a socket that connected, and not of one that was accepted.
  void set_accepted(bool accepted) { accepted_ = accepted; }
  // What links have changed of the kernel's TCP_INFO.
  struct InfoCorrection {
    int64_t sent = 0;  // These two are added to the kernel's counts.
    int64_t received = 0;
    size_t unsent = 0;  // A part of `sent`.
    // If this is known, the kernel's count is taken without its FIN, which may not be the stream's.
    std::optional<uint64_t> anchor_read;
    std::optional<uint8_t> state;
    Duration since_sent{};
    Duration since_received{};
  };
  // As getsockopt fills it in, and corrected. Gives the size.
  size_t read_info(std::span<std::byte> into, const InfoCorrection& correction) const;
  // How long ago the last segment came.
  Duration silence();

  // SO_RCVTIMEO or SO_SNDTIMEO, if set.
  std::optional<Duration> timeout(int name);
  // The program's SO_LINGER.
  linger lingering() { return options_.programs_linger(); }
  void set_lingering(const linger& value) { options_.set_programs_linger(value); }
  // Its time, if it is on.
  std::optional<Duration> linger_time();
  bool lingers_zero() { return linger_time() == Duration::zero(); }
  bool nonblocking() const;
  // Names the socket in every process that holds it.
  uint64_t inode();
  // Names its network namespace. Never 0.
  uint64_t network();
  size_t low_water() const;
  SocketBuffers buffers() const;
  // How much a socket that polls as writable will almost certainly take at once.
  size_t room_when_writable() const;
  int option(int level, int name) const { return socket_option(fd(), level, name); }
  void set_option(int level, int name, int value) { set_socket_option(fd(), level, name, value); }
  int take_error() { return fd_.take_error(); }

  // A time-out destroys the socket, and its route may be the very one that failed. So while a link
  // carries the stream, the kernel has none. Nor has it a low-water mark, which would hide the
  // peer's fallback probe.
  void suspend_options();
  void resume_options() { options_.restore(); }
  // Has the kernel send keep-alive probes at least this often, so that a firewall on the route does
  // not forget the connection. Needs suspend_options().
  void keep_known(std::chrono::seconds period);
  int programs_option(AnchorOptions::Name name) const { return options_.programs(name); }
  AnchorOptions& options() { return options_; }
  // Another process has the socket now, and will give the program's options back.
  void forget_options() { options_.forget(); }

 private:
  size_t queued(unsigned long request) const;
  void impose(AnchorOptions::Name name, int value);

  AnchorFd fd_;
  bool accepted_ = false;
  uint64_t inode_ = 0;
  PrivateFd kept_;
  AnchorOptions options_{fd_};
  KernelUrgentData urgent_{fd_};
  Keeper* keeper_ = nullptr;
};

}  // namespace ibwsd
