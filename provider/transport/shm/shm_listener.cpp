#include "provider/transport/shm/shm_listener.hpp"

#include <fcntl.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <bit>

#include "provider/support/cancellation.hpp"
#include "provider/support/local_socket.hpp"
#include "provider/support/log.hpp"
#include "provider/transport/wire.hpp"

namespace ibwsd {
namespace {

LocalName name_of(uint32_t id) {
  return LocalName::abstract(concat("ibwsd-shm-listener-", kWireVersion, "/", id));
}

Result<uint64_t> random_number() {
  const Token token = IBWSD_TRY(random_token());
  return std::bit_cast<std::array<uint64_t, 2>>(token)[0];
}

}  // namespace

PrivateFd ShmListener::call(const FlowKey& flow, const ShmAddress& address) {
  PrivateFd line = name_of(address.id).connect();
  if (line || flow.network != 0) {
    return line;
  }
  return LocalName::path(concat("/proc/", address.process, "/fd/", address.handle)).connect();
}

Status ShmListener::open_by_name() {
  constexpr int kMostTries = 8;
  for (int tries = 0; tries < kMostTries; ++tries) {
    const uint64_t number = IBWSD_TRY(random_number());
    const auto id = static_cast<uint32_t>(number % ShmAddress::kIds);
    if (PrivateFd socket = name_of(id).bind()) {
      id_ = id;
      return admit_callers(std::move(socket));
    }
  }
  return system_error("naming a socket for this host's servers", errno);
}

// An abstract name does not reach beyond its network namespace. A file does, and /proc leads to it
// even when it has been unlinked.
Status ShmListener::open_by_handle() {
  const uint64_t number = IBWSD_TRY(random_number());
  for (const char* directory : {"/dev/shm", "/tmp"}) {
    const std::string path = concat(directory, "/.ibwsd-", number);
    if (PrivateFd socket = LocalName::path(path).bind()) {
      handle_ = PrivateFd(open(path.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
      unlink(path.c_str());
      return admit_callers(std::move(socket));
    }
  }
  return system_error("making a socket in /dev/shm or /tmp", errno);
}

Status ShmListener::admit_callers(PrivateFd socket) {
  const int listener = socket.get();
  if (listen(listener, SOMAXCONN) != 0) {
    return system_error("listening for this host's servers", errno);
  }
  auto watched = IBWSD_TRY(
      EventLoop::Watched::start(loop_, std::move(socket), EPOLLIN | EPOLLET, [this, listener] {
        while (PrivateFd line = accept_local(listener)) {
          on_caller_(std::move(line));
        }
      }));
  sockets_.push_back(std::move(watched));
  return {};
}

Status ShmListener::advertise(const FlowKey& flow, std::weak_ptr<TransportUser> user) {
  constexpr size_t kMostAdvertisements = 64;
  const NoCancellation no_cancellation;
  const Guard guard(mutex_);
  IBWSD_TRY(id_ ? Status() : open_by_name());
  IBWSD_TRY(handle_ || flow.network != 0 ? Status() : open_by_handle());
  Waiting& waiting = waiting_[flow];
  waiting.user = std::move(user);
  if (!waiting.advertisement) {
    if (advertisements_.size() == kMostAdvertisements) {
      join_wildcard(advertisements_.front());
      take_down(waiting_.at(advertisements_.front()));
    }
    waiting.advertisement = advertisements_.insert(advertisements_.end(), flow);
  }
  shm_discovery::post(flow, address_for(flow));
  return {};
}

ShmAddress ShmListener::address_for(const FlowKey& flow) const {
  return {.id = *id_, .handle = flow.network != 0 ? 0 : handle_.get()};
}

void ShmListener::join_wildcard(const FlowKey& flow) {
  const FlowKey wildcard = shm_discovery::wildcard_of(flow);
  if (wildcards_.insert_or_assign(wildcard, true).second) {
    shm_discovery::post_wildcard(wildcard, address_for(wildcard));
    end_wildcard_later(wildcard);
  }
}

// Its advertisement draws calls for other processes' connections too, so it is not left up.
void ShmListener::end_wildcard_later(const FlowKey& wildcard) {
  loop_.post_after(std::chrono::seconds(1), [this, wildcard] {
    const Guard guard(mutex_);
    if (std::exchange(wildcards_[wildcard], false)) {
      end_wildcard_later(wildcard);
    } else {
      wildcards_.erase(wildcard);
      shm_discovery::take_down_wildcard(wildcard);
    }
  });
}

void ShmListener::withdraw(const FlowKey& flow) {
  const Guard guard(mutex_);
  if (const auto entry = waiting_.extract(flow)) {
    take_down(entry.mapped());
  }
}

void ShmListener::close() {
  const Guard guard(mutex_);
  for (auto& [flow, waiting] : waiting_) {
    take_down(waiting);
  }
  for (const auto& [wildcard, has_grown] : std::exchange(wildcards_, {})) {
    shm_discovery::take_down_wildcard(wildcard);
  }
  sockets_.clear();
  handle_ = {};
  id_.reset();
}

void ShmListener::take_down(Waiting& waiting) {
  if (const auto advertisement = std::exchange(waiting.advertisement, std::nullopt)) {
    shm_discovery::take_down(**advertisement);
    advertisements_.erase(*advertisement);
  }
}

std::shared_ptr<TransportUser> ShmListener::find(const FlowKey& flow) {
  const Guard guard(mutex_);
  const auto found = waiting_.find(flow);
  return found != waiting_.end() ? found->second.user.lock() : nullptr;
}

}  // namespace ibwsd
