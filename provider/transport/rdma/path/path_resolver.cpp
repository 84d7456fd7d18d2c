#include "provider/transport/rdma/path/path_resolver.hpp"

#include "provider/support/log.hpp"
#include "provider/transport/rdma/path/rail.hpp"

namespace ibwsd {
namespace {

int timeout_ms() {
  return static_cast<int>(
      std::chrono::ceil<std::chrono::milliseconds>(settings().sa_timeout).count());
}

}  // namespace

PathResolver::Ticket PathResolver::resolve(const Path& ends, const Service& service,
                                           Callback callback,
                                           const std::optional<Ends>& addresses) {
  auto ticket = std::make_shared<Callback>(
      [callback = std::move(callback), level = service.level](Result<Path> path) {
        if (path && level) {
          path->service_level = *level;
        }
        callback(path);
      });
  const bool by_address = service.tos != 0 && addresses && addresses->local.family == AF_INET;
  const Key key{ends.local, ends.remote, ends.pkey, service.port, service.tos, by_address};
  if (const auto known = known_.find(key); known != known_.end()) {
    answer(ticket, known->second);
    return ticket;
  }
  const auto [query, is_new] = queries_.try_emplace(key);
  query->second.waiting.push_back(ticket);
  if (is_new) {
    query->second.addresses = by_address ? addresses : std::nullopt;
    ask(key);
  }
  return ticket;
}

void PathResolver::forget(const Path& ends) {
  std::erase_if(known_, [&](const auto& entry) {
    return entry.first.local == ends.local && entry.first.remote == ends.remote;
  });
}

Guid PathResolver::sibling_of(const Guid& guid) const {
  const auto known = siblings_.find(guid);
  return known != siblings_.end() ? known->second : guess_sibling(guid);
}

// The umad device is for root. A throwaway identifier makes the kernel ask.
void PathResolver::ask(const Key& key) {
  Query& query = queries_.at(key);
  ++query.attempts;
  auto id = channel_.create_id([this, key](const CmEvent& event) { on_event(key, event); });
  if (!id) {
    finish(key, Failure(id.error()));
    return;
  }
  query.id = std::move(*id);
  query.id->set_tos(key.tos);
  const Fabric fabric{.pkey = key.pkey};
  const sockaddr_storage source = query.addresses
                                      ? query.addresses->local.with_port(0).to_sockaddr()
                                      : fabric.address_of(key.local, 0);
  const sockaddr_storage destination = query.addresses
                                           ? query.addresses->peer.with_port(key.port).to_sockaddr()
                                           : fabric.address_of(key.remote, key.port);
  if (!query.id->resolve_address(source, destination, timeout_ms())) {
    finish(key, system_error("addressing the path query", errno));
  }
}

void PathResolver::on_event(const Key& key, const CmEvent& event) {
  Query& query = queries_.at(key);
  if (event.type == RDMA_CM_EVENT_ADDR_RESOLVED) {
    if (const Status sent = query.id->resolve_route(timeout_ms()); !sent) {
      on_query_refused(key, sent.error().code);
    }
  } else if (event.type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
    // Each port that a server has ever listened on has its own entries.
    constexpr size_t kMostKnown = 4096;
    if (known_.size() == kMostKnown) {
      forget_all();
    }
    finish(key, known_[key] = query.id->path());
  } else if (event.status == -ETIMEDOUT && query.attempts <= settings().sa_retry) {
    ask(key);
  } else if (event.status == -ETIMEDOUT) {
    finish(key, make_error(ETIMEDOUT, concat("no answer to ", query.attempts, " queries of ",
                                             timeout_ms(), " ms")));
  } else if (event.status == -EINVAL) {
    finish(key, make_error(EINVAL, concat("it knows none to ", key.remote.text())));
  } else {
    finish(key, make_error(EHOSTUNREACH, event.text()));
  }
}

// After every event of a port, the kernel needs a moment to find its subnet manager again.
void PathResolver::on_query_refused(const Key& key, int error) {
  constexpr Duration kPause = std::chrono::milliseconds(20);
  Query& query = queries_.at(key);
  if (error != EAGAIN) {
    finish(key, system_error("sending the path query", error));
  } else if (query.attempts > settings().sa_retry) {
    finish(key, make_error(EAGAIN, "the port has no subnet manager"));
  } else {
    log(Level::kDebug, Part::kFabric, key.local.text(), " has no subnet manager yet");
    query.id.reset();
    query.pause = std::make_unique<EventLoop::Timer>(loop_);
    query.pause->set(std::min<Duration>(kPause * query.attempts, settings().sa_timeout),
                     [this, key] { ask(key); });
  }
}

void PathResolver::finish(const Key& key, const Result<Path>& result) {
  log(Level::kDebug, Part::kFabric, "path from ", key.local.text(), " to ", key.remote.text(), ": ",
      result ? "found" : result.error().message);
  const auto query = queries_.extract(key);
  for (const auto& callback : query.mapped().waiting) {
    answer(callback, result);
  }
}

void PathResolver::answer(std::weak_ptr<Callback> callback, const Result<Path>& result) {
  loop_.post([callback = std::move(callback), result] {
    if (const Ticket held = callback.lock()) {
      (*held)(result);
    }
  });
}

}  // namespace ibwsd
