#include "provider/transport/rdma/cm/conn_req_queue.hpp"

#include <unistd.h>

#include <algorithm>

#include "provider/support/log.hpp"
#include "provider/support/rules.hpp"
#include "provider/transport/rdma/cm/acceptor.hpp"
#include "provider/transport/rdma/cm/shared_key.hpp"

namespace ibwsd {
namespace {

using Cause = Rejection::Cause;

constexpr int kLongestQueue = 4096;

}  // namespace

CmListener& ConnReqQueue::open_listener(const ListenAddress& address, int backlog) {
  const Endpoint& at = address.endpoint;
  UsedListener& used = listeners_[at];
  if (!used.port) {
    used.port = std::make_unique<PortListeners>(
        context_.channel(), context_.host(), address,
        CmListener::Handlers{[this, at](CmEvent& event) { on_request(at, event); },
                             [this](const RedirectRequest& redirect_request) {
                               on_redirect_request(redirect_request);
                             },
                             [this, at] { turn_away(at); }});
  }
  ++used.users;
  // The kernel queues one connection more than the backlog, and takes a negative one as the most.
  used.backlog = backlog < 0 ? kLongestQueue : std::min(backlog, kLongestQueue) + 1;
  has_listeners_ = true;
  used.port->primary().attend();
  return used.port->primary();
}

void ConnReqQueue::close_listener(const ListenAddress& address) {
  const auto used = listeners_.find(address.endpoint);
  if (used != listeners_.end() && --used->second.users == 0) {
    used->second.port->step_down();
    listeners_.erase(used);
    has_listeners_ = !listeners_.empty();
  }
}

void ConnReqQueue::leave_listeners(bool even_for_good) {
  for (auto& [endpoint, used] : listeners_) {
    if (even_for_good || !used.port->primary().address().needs_privilege() || geteuid() == 0) {
      used.port->step_down();
    }
  }
}

// Their senders ask again in a moment, and then find the CM listener's next holder.
void ConnReqQueue::turn_away(const Endpoint& cm_listener) {
  std::erase_if(waiting_, [&](const auto& entry) {
    if (entry.second.cm_listener == cm_listener) {
      entry.second.request->refuse({Cause::kElsewhere});
    }
    return entry.second.cm_listener == cm_listener;
  });
  anyone_waits_ = !waiting_.empty();
}

// A redirect listener has no queue: its requests come by redirect, for sockets that are accepted
// already.
std::optional<Rejection> ConnReqQueue::obstacle_to_waiting(const Endpoint& cm_listener) const {
  const auto held = listeners_.find(cm_listener);
  if (held == listeners_.end() || !held->second.port->hears_workers()) {
    return Rejection{Cause::kElsewhere};
  }
  const auto waits_there = [&](const auto& entry) {
    return entry.second.cm_listener == cm_listener;
  };
  const bool has_room =
      std::ssize(waiting_) < held->second.backlog ||
      std::count_if(waiting_.begin(), waiting_.end(), waits_there) < held->second.backlog;
  return has_room ? std::nullopt : std::optional(Rejection{Cause::kFull});
}

void ConnReqQueue::ask_for_redirect(const ListenAddress& address, const Ends& ends) {
  const auto used = listeners_.find(address.endpoint);
  if (used == listeners_.end()) {
    return;
  }
  const Endpoint local = ends.local.with_port(0);
  auto redirect_listener = redirect_listeners_.find(local);
  if (redirect_listener == redirect_listeners_.end()) {
    auto id = RequestListener::open(context_.channel(), context_.host(), {local.to_sockaddr()},
                                    [this, local](CmEvent& event) { on_request(local, event); });
    if (!id) {
      log(Level::kWarning, Part::kSetup, id.error().message);
      return;
    }
    redirect_listener = redirect_listeners_.emplace(local, std::move(*id)).first;
  }
  used->second.port->ask_for_redirect({ends, redirect_listener->second->port()});
}

void ConnReqQueue::decline(const ListenAddress& address, const Ends& ends, ibwsd_reason reason) {
  const auto used = listeners_.find(address.endpoint);
  if (used == listeners_.end()) {
    return;
  }
  const RedirectRequest request{.ends = ends, .refusal = static_cast<uint16_t>(reason)};
  CmListener& cm_listener = used->second.port->primary();
  cm_listener.state() == CmListener::State::kHeld ? on_redirect_request(request)
                                                  : cm_listener.ask_for_redirect(request);
}

void ConnReqQueue::on_redirect_request(const RedirectRequest& redirect_request) {
  if (redirects_.size() < kLongestQueue || redirects_.contains(redirect_request.ends)) {
    Redirect& redirect =
        redirects_.try_emplace(redirect_request.ends, context_.loop()).first->second;
    redirect.rdma_port = redirect_request.rdma_port;
    redirect.refusal = redirect_request.refusal;
    redirect.used = false;
    redirect.expiry.set(2 * kRequestTimeout,
                        [this, ends = redirect_request.ends] { redirects_.erase(ends); });
    fetch(redirect_request.ends);
  }
}

void ConnReqQueue::expect(const LinkRequest& request) {
  const Ends& ends = request.flow.ends;
  {
    const Guard guard(mutex_);
    accepted_[ends] = {request.user.get(), request.user, request.strict};
  }
  if (anyone_waits_) {
    context_.loop().post([this, ends] { fetch(ends); });
  }
}

void ConnReqQueue::forget(const Ends& ends, const TransportUser& user) {
  const Guard guard(mutex_);
  const auto found = accepted_.find(ends);
  if (found != accepted_.end() && found->second.identity == &user) {
    accepted_.erase(found);
  }
}

void ConnReqQueue::on_request(const Endpoint& cm_listener, CmEvent& event) {
  const rdma_addr& addresses = event.request->get()->route.addr;
  const auto local = Endpoint::from(addresses.src_storage);
  const auto peer = Endpoint::from(addresses.dst_storage);
  const auto request = decode<Request>(event.private_data);
  if (!request || !local || !peer) {
    log(Level::kInfo, Part::kSetup, "rejected a request from ", peer ? peer->text() : "?", ": ",
        request ? "it has no IP address" : request.error().message);
    const bool other_version = !request && request.error().code == EPROTONOSUPPORT;
    reject(*event.request, other_version ? Rejection{Cause::kVersion, kWireVersion}
                                         : Rejection{Cause::kDeclined, IBWSD_REASON_PLAIN_PEER});
    return;
  }

  // The addresses are the connection manager's, so a request from elsewhere matches no socket.
  const Ends ends{local->with_port(request->server_port), peer->with_port(request->client_port)};
  // Without a key here, a client that has one refuses the reply.
  const Token mac = mac_of(*request, {ends.peer, ends.local});
  if (request->spare || (mac != Token{} && !same_secret(mac, request->mac))) {
    log(Level::kWarning, Part::kSetup, "rejected a request from ", peer->text(),
        ": it is not signed with this host's IBWSD_KEY_FILE");
    reject(*event.request, {Cause::kDeclined, IBWSD_REASON_WRONG_KEY});
    return;
  }
  submit(cm_listener, ends, make_request_(cm_listener, std::move(event.request), *request));
}

void ConnReqQueue::submit(const Endpoint& cm_listener, const Ends& ends,
                          std::unique_ptr<PendingRequest> request) {
  if (rules().leave_out(ends.peer, ends.local.port)) {
    return request->refuse({Cause::kDeclined, IBWSD_REASON_RULES});
  }
  if (waiting_.contains(ends)) {
    return request->refuse({Cause::kDuplicate});
  }
  // Set first: a socket that is accepted during answer() must find the request.
  anyone_waits_ = true;
  if (answer(ends, *request)) {
    return stop_waiting(ends);
  }
  if (const std::optional<Rejection> obstacle = obstacle_to_waiting(cm_listener)) {
    request->refuse(*obstacle);
    return stop_waiting(ends);
  }
  request->watch([this, ends] { stop_waiting(ends); });
  Waiting waiting{std::move(request), cm_listener,
                  std::make_unique<EventLoop::Timer>(context_.loop())};
  waiting.expiry->set(2 * kRequestTimeout, [this, ends] { stop_waiting(ends); });
  waiting_.emplace(ends, std::move(waiting));
  if (const auto task = on_waiting_.load()) {
    context_.loop().post(task);
  }
}

void ConnReqQueue::stop_waiting(const Ends& ends) {
  waiting_.erase(ends);
  anyone_waits_ = !waiting_.empty();
}

// The request is taken out first, since to answer it may end others.
void ConnReqQueue::fetch(const Ends& ends) {
  if (auto entry = waiting_.extract(ends); entry && !answer(ends, *entry.mapped().request)) {
    waiting_.insert(std::move(entry));
  }
  anyone_waits_ = !waiting_.empty();
}

bool ConnReqQueue::answer(const Ends& ends, PendingRequest& request) {
  Lock lock(mutex_);
  const auto found = accepted_.find(ends);
  const Accepted accepted = found != accepted_.end() ? found->second : Accepted{};
  lock.unlock();

  const auto user = accepted.user.lock();
  if (user && (user->has_link() || !user->owned_elsewhere())) {
    request.answer({user, {Role::kServer, ends}, accepted.strict});
    return true;
  }

  const auto redirect_request = redirects_.find(ends);
  if (redirect_request == redirects_.end()) {
    return false;
  }
  Redirect& redirect = redirect_request->second;
  request.refuse(redirect.refusal != IBWSD_REASON_NONE
                     ? Rejection{Cause::kDeclined, redirect.refusal}
                     : Rejection{Cause::kRedirect, redirect.rdma_port});
  // The client may fork before it follows, and its child asks before the server has renewed the
  // redirect.
  if (!std::exchange(redirect.used, true)) {
    redirect.expiry.set(kFirstRedirectPeriod, [this, ends] { redirects_.erase(ends); });
  }
  return true;
}

}  // namespace ibwsd
