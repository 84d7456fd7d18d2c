#include "provider/transport/rdma/path/path_resolver.hpp"

#include "provider/support/endpoint.hpp"
#include "provider/support/log.hpp"
#include "provider/transport/rdma/path/rail.hpp"

namespace ibwsd {
namespace {

int timeout_ms() {
  return static_cast<int>(
      std::chrono::ceil<std::chrono::milliseconds>(settings().sa_timeout).count());
}

}  // namespace

PathResolver::Ticket PathResolver::resolve(const Path& ends, Callback callback) {
  auto ticket = std::make_shared<Callback>(std::move(callback));
  const Key key = key_of(ends);
  if (const auto known = known_.find(key); known != known_.end()) {
    answer(ticket, known->second);
    return ticket;
  }
  const auto [query, is_new] = queries_.try_emplace(key);
  query->second.waiting.push_back(ticket);
  if (is_new) {
    ask(key);
  }
  return ticket;
}

Guid PathResolver::sibling_of(const Guid& guid) const {
  const auto known = siblings_.find(guid);
  return known != siblings_.end() ? known->second : guess_sibling(guid);
}

// The umad device is for root. A throwaway identifier between two GIDs makes the kernel ask.
void PathResolver::ask(const Key& key) {
  Query& query = queries_.at(key);
  ++query.attempts;
  auto id = channel_.create_id([this, key](const CmEvent& event) { on_event(key, event); });
  if (!id) {
    finish(key, Failure(id.error()));
    return;
  }
  query.id = std::move(*id);
  const Fabric fabric{.pkey = std::get<2>(key)};
  sockaddr_storage source = fabric.address_of(std::get<0>(key), 0);
  sockaddr_storage destination = fabric.address_of(std::get<1>(key), 0);
  if (rdma.rdma_resolve_addr(query.id->get(), as_sockaddr(source), as_sockaddr(destination),
                             timeout_ms()) != 0) {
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
    finish(key, known_[key] = query.id->path());
  } else if (event.status == -ETIMEDOUT && query.attempts <= settings().sa_retry) {
    ask(key);
  } else if (event.status == -ETIMEDOUT) {
    finish(key, make_error(ETIMEDOUT, concat("no answer to ", query.attempts, " queries of ",
                                             timeout_ms(), " ms")));
  } else if (event.status == -EINVAL) {
    finish(key, make_error(EINVAL, concat("it knows none to ", std::get<1>(key).text())));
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
    log(Level::kDebug, Part::kFabric, std::get<0>(key).text(), " has no subnet manager yet");
    query.id.reset();
    query.pause = std::make_unique<EventLoop::Timer>(loop_);
    query.pause->set(std::min<Duration>(kPause * query.attempts, settings().sa_timeout),
                     [this, key] { ask(key); });
  }
}

void PathResolver::finish(const Key& key, const Result<Path>& result) {
  log(Level::kDebug, Part::kFabric, "path from ", std::get<0>(key).text(), " to ",
      std::get<1>(key).text(), ": ", result ? "found" : result.error().message);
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
