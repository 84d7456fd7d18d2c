#include "provider/transport/shm/shm_transport.hpp"

#include "provider/support/log.hpp"
#include "provider/support/rules.hpp"
#include "provider/support/runtime_directory.hpp"
#include "provider/support/settings.hpp"

namespace ibwsd {
namespace {

bool finds_by_addresses(const Flow& flow) {
  return flow.role == Role::kClient ? shm_discovery::has_listener(FlowKey::of(flow))
                                    : shm_discovery::find(FlowKey::of(flow)).has_value();
}

// A connection that seems to stay in its network namespace may have been translated out of it.
bool uses_directory(const Flow& flow) {
  return flow.syn && (flow.network == 0 || !finds_by_addresses(flow));
}

void log_unless_shown(const Status& shown) {
  if (!shown) {
    log(Level::kInfo, Part::kSetup, "no shared memory: ", shown.error().message);
  }
}

}  // namespace

PrivateFd ShmTransport::announce_listener(int fd, const Endpoint& local, uint64_t network) {
  if (!local.is_loopback() && runtime_directory::shared_fd() >= 0) {
    saved_syn::enable(fd);
    directory_locks::announce_listener();
  }
  return shm_discovery::announce_listener(local.port, network);
}

bool ShmTransport::may_be_in_container(const Endpoint& server) {
  return settings().shm && runtime_directory::shared_fd() >= 0 && !server.is_loopback() &&
         !rules().offload_nothing() && !rules().leave_out(server, server.port) &&
         directory_locks::has_listener();
}

// Behind NAT, a client cannot tell which listener is its own.
bool ShmTransport::finds_peer(const Flow& flow) {
  if (!uses_directory(flow)) {
    return finds_by_addresses(flow);
  }
  return flow.role == Role::kClient || ClientSearch::has_candidate(flow);
}

void ShmTransport::request_link(const LinkRequest& request) {
  request.flow.role == Role::kServer ? call_client(request) : advertise(request);
}

void ShmTransport::call_client(const LinkRequest& request) {
  if (uses_directory(request.flow)) {
    loop_.post([this, request] { peers_.offer_link_by_directory(request); });
  } else if (const auto address = shm_discovery::find(FlowKey::of(request.flow))) {
    loop_.post([this, request, found = *address] { peers_.offer_link(request, found); });
  }
}

void ShmTransport::advertise(const LinkRequest& request) {
  if (uses_directory(request.flow)) {
    loop_.post(
        [this, request] { log_unless_shown(peers_.directory_listener().advertise(request)); });
  } else {
    log_unless_shown(peers_.listener().advertise(FlowKey::of(request.flow), request.user));
  }
}

void ShmTransport::cancel(const LinkRequest& request) {
  peers_.listener().withdraw(FlowKey::of(request.flow));
  if (request.flow.syn) {
    loop_.post([this, ends = request.flow.ends] { peers_.directory_listener().withdraw(ends); });
  }
}

}  // namespace ibwsd
