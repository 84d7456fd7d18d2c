#include "provider/transport/shm/shm_peer_table.hpp"

#include <unistd.h>

#include <algorithm>

#include "provider/runtime/progress.hpp"
#include "provider/support/log.hpp"
#include "provider/transport/shm/directory_peer.hpp"
#include "provider/transport/shm/host_peer.hpp"

namespace ibwsd {

template <typename Peer, typename... Arguments>
Status ShmPeerTable::add(const Key& key, Status (ShmPeer::*start)(PrivateFd), PrivateFd line,
                         Arguments&... arguments) {
  if (execs_ > 0) {
    return make_error(ECANCELED, "this process is starting another program");
  }
  // Each takes a descriptor, which may count against the program's limit.
  if (peers_.size() >= static_cast<size_t>(getdtablesize()) / 8) {
    return make_error(EMFILE,
                      "this process has as many local peers as its descriptor limit allows");
  }
  if (!hub_) {
    auto hub = IBWSD_TRY(Progress::add<ShmHub>([](ShmHub& /*made*/) { return Status(); }));
    hub_ = std::move(hub);
  }
  const std::shared_ptr<ShmPeer> peer = std::make_shared<Peer>(
      ShmPeer::Context{loop_, *hub_, [this, key] { remove(key); }}, arguments...);
  IBWSD_TRY(((*peer).*start)(std::move(line)));
  peers_[key] = peer;
  return {};
}

// The client may have been killed. Its locks end a moment after its sockets do.
void ShmPeerTable::remove(Key key) {
  peers_.erase(key);
  if (std::get<Kind>(key) == Kind::kDirectoryClient && !leftovers_timer_.pending()) {
    leftovers_timer_.set(std::chrono::seconds(1), DirectorySocket::remove_leftovers);
  }
}

void ShmPeerTable::before_exec() {
  ++execs_;
  listener_.close();
  directory_listener_.close();
  std::erase_if(peers_, [](const auto& entry) { return !entry.second->has_channel(); });
  for (const auto& [key, peer] : peers_) {
    peer->stop_reading();
  }
  WakeSocket::shut_down_exposed();
}

void ShmPeerTable::after_failed_exec() {
  if (--execs_ == 0) {
    for (const auto& [key, peer] : peers_) {
      peer->resume_reading();
    }
  }
}

void ShmPeerTable::offer_link(const LinkRequest& request, const ShmAddress& address) {
  const Key key{Kind::kHostClient, address.id, address.process};
  offer_to<HostPeer>(key, request, [&]() -> Status {
    PrivateFd line = ShmListener::call(FlowKey::of(request.flow), address);
    return line ? add<HostPeer>(key, &ShmPeer::call, std::move(line), listener_)
                : system_error("reaching the peer's process", errno);
  });
}

void ShmPeerTable::offer_link_by_directory(const LinkRequest& request) {
  const std::optional<ClientSearch::Candidate> client = search_.next(request.flow);
  if (!client) {
    return;
  }
  const Key key{Kind::kDirectoryClient, client->address.name, client->address.inode};
  const auto call = [&]() -> Status {
    PrivateFd line = IBWSD_TRY(DirectorySocket::call(client->address));
    return add<DirectoryPeer>(key, &ShmPeer::call, std::move(line), locks_, search_,
                              client->address);
  };
  offer_to<DirectoryPeer>(key, request, call, client->port);
}

template <typename Peer, typename... Arguments>
void ShmPeerTable::offer_to(const Key& key, const LinkRequest& request,
                            const std::function<Status()>& call, Arguments... arguments) {
  // The server may have looked again while its first call was waiting its turn.
  if (request.user->has_link()) {
    return;
  }
  Status offered = peers_.contains(key) ? Status() : call();
  if (offered) {
    auto& client = static_cast<Peer&>(*peers_.at(key));
    offered = client.connected() ? client.offer(request, arguments...)
                                 : make_error(ECONNRESET, "the peer's process has hung up");
  }
  if (!offered) {
    log(Level::kInfo, Part::kSetup, request.flow.ends.text(),
        ": no shared memory: ", offered.error().message);
  }
}

template <typename Peer, typename Listener>
void ShmPeerTable::on_caller(Kind kind, PrivateFd line, Listener& listener) {
  if (const Status added =
          add<Peer>({kind, ++callers_, 0}, &ShmPeer::answer, std::move(line), listener);
      !added) {
    log(Level::kInfo, Part::kSetup, "turned a server of this host away: ", added.error().message);
  }
}

void ShmPeerTable::on_host_caller(PrivateFd line) {
  on_caller<HostPeer>(Kind::kHostServer, std::move(line), listener_);
}

void ShmPeerTable::on_directory_caller(PrivateFd line) {
  // Any container can call, and must not use the program's descriptors up.
  constexpr int kMostUnproven = 16;
  const auto is_unproven = [](const auto& entry) {
    return std::get<Kind>(entry.first) == Kind::kDirectoryServer && !entry.second->has_channel();
  };
  if (std::ranges::count_if(peers_, is_unproven) < kMostUnproven && !descriptors_are_scarce()) {
    on_caller<DirectoryPeer>(Kind::kDirectoryServer, std::move(line), directory_listener_);
  }
}

}  // namespace ibwsd
