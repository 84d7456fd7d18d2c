#include "provider/transport/shm/directory_listener.hpp"

#include "provider/transport/shm/timestamp_offset.hpp"

namespace ibwsd {
namespace {

// More than twice the longest pause between a busy client's looks for its server.
constexpr Duration kAdvertisementLife = std::chrono::seconds(10);

}  // namespace

Status DirectoryListener::advertise(const LinkRequest& request) {
  // The kernel keeps all the directory's locks in one list.
  constexpr size_t kMostAdvertisements = 512;
  const Key key{request.flow.ends.local.port, request.flow.ends};
  if (waiting_.size() >= kMostAdvertisements && !waiting_.contains(key)) {
    return make_error(ENOSPC, "too many of this process's connections wait for their servers");
  }
  auto socket = IBWSD_TRY(reachable_socket());
  auto claim = IBWSD_TRY(locks_.claim_port(key.first, socket->address()));
  std::shared_ptr<DirectoryLock> by_timestamp;
  if (has_timestamp_offset_per_connection()) {
    auto posted = IBWSD_TRY(locks_.advertise_timestamp(request.flow.syn, key.first));
    by_timestamp = std::move(posted);
  }
  Waiting& waiting = waiting_.try_emplace(key, loop_).first->second;
  waiting.user = request.user;
  waiting.mark = request.flow.syn;
  waiting.claim = std::move(claim);
  waiting.timestamp_advertisement = std::move(by_timestamp);
  waiting.socket = std::move(socket);
  waiting.expiry.set(kAdvertisementLife, [this, key] { waiting_.erase(key); });
  return {};
}

// Claims for a lost socket would only stand in the way. Each client renews its own at its next
// look.
Result<std::shared_ptr<DirectorySocket>> DirectoryListener::reachable_socket() {
  std::shared_ptr<DirectorySocket> socket = socket_.lock();
  if (!socket || !socket->is_reachable()) {
    waiting_.clear();
    auto opened = IBWSD_TRY(DirectorySocket::open(loop_, on_caller_));
    socket_ = socket = std::move(opened);
  }
  return socket;
}

void DirectoryListener::withdraw(const Ends& ends) {
  waiting_.erase({ends.local.port, ends});
}

void DirectoryListener::close() {
  if (const std::shared_ptr<DirectorySocket> socket = std::exchange(socket_, {}).lock()) {
    socket->close();
  }
  waiting_.clear();
}

Result<DirectoryListener::Candidate> DirectoryListener::take_turn(uint16_t port,
                                                                  uint8_t timestamp_byte,
                                                                  FoundBy found_by) {
  // Other connections' servers find this one by its timestamp too, and must leave its own a turn.
  const int most_guesses = found_by == FoundBy::kPort ? 8 : 6;
  for (auto entry = waiting_.lower_bound({port, Ends{}});
       entry != waiting_.end() && entry->first.first == port; ++entry) {
    Waiting& waiting = entry->second;
    const std::optional<SynMark> mark = waiting.mark.narrowed(timestamp_byte);
    const std::shared_ptr<TransportUser> user = waiting.user.lock();
    if (!mark || !user || waiting.guesses >= most_guesses ||
        (found_by == FoundBy::kTimestamp && !waiting.timestamp_advertisement)) {
      continue;
    }
    if (const ibwsd_reason obstacle = user->obstacle(); obstacle != IBWSD_REASON_NONE) {
      return make_error(ECONNREFUSED, ibwsd_reason_text(obstacle));
    }
    auto claims = IBWSD_TRY(Claims::post(locks_, waiting.socket->address(), port, waiting.mark));
    ++waiting.guesses;
    return Candidate{user, entry->first.second, *mark, std::move(claims), waiting.socket};
  }
  return make_error(ENOENT, "no connection of this process has sent that SYN");
}

}  // namespace ibwsd
