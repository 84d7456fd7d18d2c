#include "provider/transport/kernel/anchor_options.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <utility>

namespace ibwsd {
namespace {

struct Option {
  int level;
  int name;
};

// In the order of AnchorOptions::Name.
constexpr std::array<Option, 5> kOptions{{{SOL_SOCKET, SO_RCVLOWAT},
                                          {IPPROTO_TCP, TCP_USER_TIMEOUT},
                                          {SOL_SOCKET, SO_KEEPALIVE},
                                          {IPPROTO_TCP, TCP_KEEPINTVL},
                                          {IPPROTO_TCP, TCP_KEEPIDLE}}};

size_t index_of(AnchorOptions::Name name) {
  return static_cast<size_t>(name);
}

int read_option(const AnchorFd& fd, size_t index) {
  return socket_option(fd.get(), kOptions[index].level, kOptions[index].name);
}

void write_option(const AnchorFd& fd, size_t index, int value) {
  fd.set_option(kOptions[index].level, kOptions[index].name, value);
}

}  // namespace

int socket_option(int fd, int level, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  getsockopt(fd, level, name, &value, &size);
  return value;
}

void set_socket_option(int fd, int level, int name, int value) {
  setsockopt(fd, level, name, &value, sizeof value);
}

std::optional<AnchorOptions::Name> AnchorOptions::name_of(int level, int name) {
  for (size_t index = 0; index < kOptions.size(); ++index) {
    if (kOptions[index].level == level && kOptions[index].name == name) {
      return static_cast<Name>(index);
    }
  }
  return std::nullopt;
}

void AnchorOptions::impose(Name name, int value, const std::function<void()>& before_change) {
  std::optional<Imposed>& imposed = imposed_[index_of(name)];
  if (!imposed) {
    const int programs = read_option(fd_, index_of(name));
    imposed = {programs, programs};
  }
  if (std::exchange(imposed->value, value) != value) {
    before_change();
    write_option(fd_, index_of(name), value);
  }
}

// The time-out comes back last, so that it never meets the library's own probes.
void AnchorOptions::restore() {
  for (size_t index = imposed_.size(); index-- > 0;) {
    const auto imposed = std::exchange(imposed_[index], std::nullopt);
    if (imposed && imposed->value != imposed->programs) {
      write_option(fd_, index, imposed->programs);
    }
  }
}

int AnchorOptions::programs(Name name) const {
  const std::optional<Imposed>& imposed = imposed_[index_of(name)];
  return imposed ? imposed->programs : read_option(fd_, index_of(name));
}

int* AnchorOptions::hidden(Name name) {
  std::optional<Imposed>& imposed = imposed_[index_of(name)];
  return imposed ? &imposed->programs : nullptr;
}

void AnchorOptions::on_set(Name name) {
  if (std::optional<Imposed>& imposed = imposed_[index_of(name)]) {
    imposed->programs = read_option(fd_, index_of(name));
    write_option(fd_, index_of(name), imposed->value);
  }
}

void AnchorOptions::forget() {
  imposed_ = {};
  linger_.reset();
  resets_ = false;
}

void AnchorOptions::reset_on_close(bool on) {
  if (std::exchange(resets_, on) != on) {
    const linger programs = programs_linger();
    fd_.set_linger(on ? linger{1, 0} : programs);
  }
}

linger AnchorOptions::programs_linger() {
  if (!linger_) {
    socklen_t size = sizeof(linger);
    getsockopt(fd_.get(), SOL_SOCKET, SO_LINGER, &linger_.emplace(), &size);
  }
  return *linger_;
}

void AnchorOptions::set_programs_linger(const linger& value) {
  if (resets_) {
    // As Linux stores it.
    linger_ =
        value.l_onoff != 0 ? linger{1, value.l_linger} : linger{0, programs_linger().l_linger};
  } else {
    fd_.set_linger(value);
    linger_.reset();
  }
}

}  // namespace ibwsd
