#include "provider/cm/reception.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <bit>

#include "provider/cm/wire.hpp"
#include "provider/support/cancellation.hpp"
#include "provider/support/local_socket.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {
namespace {

LocalName name_of(uint32_t id) {
  return LocalName::abstract(concat("ibwsd-reception-", kWireVersion, "/", id));
}

Result<uint64_t> random_number() {
  const Result<Token> token = random_token();
  if (!token) {
    return token.error();
  }
  return std::bit_cast<std::array<uint64_t, 2>>(*token)[0];
}

}  // namespace

PrivateFd Reception::call(const Venue& venue, const Whereabouts& address) {
  PrivateFd line = name_of(address.id).connect();
  if (line || venue.network != 0) {
    return line;
  }
  return LocalName::path(concat("/proc/", address.process, "/fd/", address.handle)).connect();
}

Status Reception::open_by_name() {
  constexpr int kMostTries = 8;
  for (int tries = 0; tries < kMostTries; ++tries) {
    const Result<uint64_t> number = random_number();
    if (!number) {
      return number.error();
    }
    const auto id = static_cast<uint32_t>(*number % Whereabouts::kIds);
    if (PrivateFd socket = name_of(id).bind()) {
      id_ = id;
      return admit_callers(std::move(socket));
    }
  }
  return system_error("naming a socket for this host's servers", errno);
}

// An abstract name does not reach beyond its network namespace. A file does, and /proc leads to it
// even when it has been unlinked.
Status Reception::open_by_handle() {
  const Result<uint64_t> number = random_number();
  if (!number) {
    return number.error();
  }
  for (const char* directory : {"/dev/shm", "/tmp"}) {
    const std::string path = concat(directory, "/.ibwsd-", *number);
    if (PrivateFd socket = LocalName::path(path).bind()) {
      handle_ = PrivateFd(open(path.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
      unlink(path.c_str());
      return admit_callers(std::move(socket));
    }
  }
  return system_error("making a socket in /dev/shm or /tmp", errno);
}

Status Reception::admit_callers(PrivateFd socket) {
  const int listener = socket.get();
  if (listen(listener, SOMAXCONN) != 0) {
    return system_error("listening for this host's servers", errno);
  }
  auto watched =
      EventLoop::Watched::start(loop_, std::move(socket), EPOLLIN | EPOLLET, [this, listener] {
        while (PrivateFd line = accept_local(listener)) {
          on_caller_(std::move(line));
        }
      });
  if (!watched) {
    return watched.error();
  }
  sockets_.push_back(std::move(*watched));
  return kOk;
}

Status Reception::show(const Venue& venue, std::weak_ptr<Connection> connection) {
  constexpr size_t kMostNotices = 64;
  const NoCancellation no_cancellation;
  const Guard guard(mutex_);
  if (Status opened = id_ ? kOk : open_by_name(); !opened) {
    return opened;
  }
  if (Status opened = handle_ || venue.network != 0 ? kOk : open_by_handle(); !opened) {
    return opened;
  }
  Guest& guest = guests_[venue];
  guest.connection = std::move(connection);
  if (!guest.notice) {
    if (notices_.size() == kMostNotices) {
      join_crowd(notices_.front());
      take_down(guests_.at(notices_.front()));
    }
    guest.notice = notices_.insert(notices_.end(), venue);
  }
  noticeboard::post(venue, whereabouts_for(venue));
  return kOk;
}

Whereabouts Reception::whereabouts_for(const Venue& venue) const {
  return {.id = *id_, .handle = venue.network != 0 ? 0 : handle_.get()};
}

void Reception::join_crowd(const Venue& venue) {
  const Venue crowd = noticeboard::crowd_of(venue);
  if (crowds_.insert_or_assign(crowd, true).second) {
    noticeboard::post_crowd(crowd, whereabouts_for(crowd));
    end_crowd_later(crowd);
  }
}

// Its notice draws calls for other processes' connections too, so it is not left up.
void Reception::end_crowd_later(const Venue& crowd) {
  loop_.post_after(std::chrono::seconds(1), [this, crowd] {
    const Guard guard(mutex_);
    if (std::exchange(crowds_[crowd], false)) {
      end_crowd_later(crowd);
    } else {
      crowds_.erase(crowd);
      noticeboard::take_down_crowd(crowd);
    }
  });
}

void Reception::withdraw(const Venue& venue) {
  const Guard guard(mutex_);
  if (const auto entry = guests_.extract(venue)) {
    take_down(entry.mapped());
  }
}

void Reception::take_down(Guest& guest) {
  if (const auto notice = std::exchange(guest.notice, std::nullopt)) {
    noticeboard::take_down(**notice);
    notices_.erase(*notice);
  }
}

std::shared_ptr<Connection> Reception::find(const Venue& venue) {
  const Guard guard(mutex_);
  const auto found = guests_.find(venue);
  return found != guests_.end() ? found->second.connection.lock() : nullptr;
}

}  // namespace ibwsd
