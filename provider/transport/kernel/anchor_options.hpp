#pragma once

#include <sys/socket.h>

#include <array>
#include <functional>
#include <optional>

#include "provider/support/clock.hpp"
#include "provider/transport/kernel/anchor_fd.hpp"

namespace ibwsd {

int socket_option(int fd, int level, int name);
void set_socket_option(int fd, int level, int name, int value);

// Hides from the program the options that the library sets on an anchor. The program goes on
// seeing its own values, which come back when the library is done.
class AnchorOptions {
 public:
  enum class Name : uint8_t { kLowWater, kUserTimeout, kKeepalive, kKeepInterval, kKeepIdle };

  explicit AnchorOptions(const AnchorFd& fd) : fd_(fd) {}
  AnchorOptions(const AnchorOptions&) = delete;

  // Empty for an option that the library leaves alone.
  static std::optional<Name> name_of(int level, int name);

  // Calls `before_change` once fields() knows how to undo the change.
  void impose(Name name, int value, const std::function<void()>& before_change);
  // Gives back all but SO_LINGER.
  void restore();
  int programs(Name name) const;
  // The program's value while the kernel has another; else null.
  int* hidden(Name name);
  // The program has just set the option in the kernel.
  void on_set(Name name);

  // Imposes a linger time of 0, or gives the program's back.
  void reset_on_close(bool on);
  linger programs_linger();
  void set_programs_linger(const linger& value);

  // Leaves the kernel as it is.
  void forget();

  // What another process needs to take the socket over.
  template <typename Codec>
  void fields(Codec& codec) {
    linger_ = programs_linger();
    codec(linger_->l_onoff, linger_->l_linger);
    for (std::optional<Imposed>& imposed : imposed_) {
      bool present = imposed.has_value();
      Imposed values = imposed.value_or(Imposed{});
      codec(present, values.programs, values.value);
      imposed = present ? std::optional(values) : std::nullopt;
    }
  }

 private:
  struct Imposed {
    int programs;
    int value;
  };

  const AnchorFd& fd_;
  std::array<std::optional<Imposed>, 5> imposed_;
  std::optional<linger> linger_;  // The program's, once it has been read.
  bool resets_ = false;
};

}  // namespace ibwsd
