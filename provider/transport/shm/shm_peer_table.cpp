#include "provider/transport/shm/shm_peer_table.hpp"

#include <unistd.h>

#include "provider/runtime/progress.hpp"
#include "provider/support/log.hpp"

namespace ibwsd {

void ShmPeerTable::offer_link(const LinkRequest& request, const FlowKey& flow,
                              const ShmAddress& address) {
  // The server may have looked again while its first call was waiting its turn.
  if (request.user->obstacle() == IBWSD_REASON_SETTING_UP) {
    return;
  }
  const auto client = client_at(flow, address);
  if (const Status offered =
          client ? (*client)->offer(request.user, flow) : Failure(client.error());
      !offered) {
    log(Level::kInfo, Part::kSetup, request.flow.ends.text(),
        ": no shared memory: ", offered.error().message);
  }
}

Result<ShmPeer*> ShmPeerTable::client_at(const FlowKey& flow, const ShmAddress& address) {
  const Key key{address.id, address.process, 0};
  if (const auto known = peers_.find(key); known != peers_.end()) {
    return known->second->connected() ? Result<ShmPeer*>(known->second.get())
                                      : make_error(ECONNRESET, "the peer's process has hung up");
  }
  PrivateFd line = ShmListener::call(flow, address);
  if (!line) {
    return system_error("reaching the peer's process", errno);
  }
  return add(key, &ShmPeer::call, std::move(line));
}

void ShmPeerTable::on_caller(PrivateFd line) {
  if (const auto added = add({0, 0, ++callers_}, &ShmPeer::answer, std::move(line)); !added) {
    log(Level::kInfo, Part::kSetup, "turned a server of this host away: ", added.error().message);
  }
}

Result<ShmPeer*> ShmPeerTable::add(const Key& key, Status (ShmPeer::*start)(PrivateFd),
                                   PrivateFd line) {
  // Each takes two descriptors, which may count against the program's limit.
  if (peers_.size() >= static_cast<size_t>(getdtablesize()) / 8) {
    return make_error(EMFILE,
                      "this process has as many local peers as its descriptor limit allows");
  }
  if (!hub_) {
    auto hub = IBWSD_TRY(Progress::add<ShmHub>([this](ShmHub& made) { return made.open(loop_); }));
    hub_ = std::move(hub);
  }
  const auto neighbour = std::make_shared<ShmPeer>(
      ShmPeer::Context{loop_, *hub_, listener_, [this, key] { peers_.erase(key); }});
  IBWSD_TRY(((*neighbour).*start)(std::move(line)));
  return (peers_[key] = neighbour).get();
}

}  // namespace ibwsd
