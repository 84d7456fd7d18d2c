#pragma once

#include <map>

#include "provider/transport/rdma/cm/cm_context.hpp"
#include "provider/transport/rdma/cm/pending_request.hpp"
#include "provider/transport/rdma/cm/port_listeners.hpp"

namespace ibwsd {

// Where requests meet the accepted sockets that they are for. A request that comes first waits
// here, with no queue pair or ring of its own, until a process has its socket.
class ConnReqQueue {
 public:
  // Gets a REQ that has passed the checks, with the address of the listener that it came to.
  using MakeRequest = std::function<std::unique_ptr<PendingRequest>(
      const Endpoint& cm_listener, std::unique_ptr<CmId> id, const Request& request)>;

  ConnReqQueue(CmContext& context, MakeRequest make_request)
      : context_(context), make_request_(std::move(make_request)) {}

  // For the service thread. Each open_listener() is matched by a close_listener(), and the CM
  // listener lives until then.
  CmListener& open_listener(const ListenAddress& address, int backlog);
  void close_listener(const ListenAddress& address);
  // Lets other processes have the CM listeners. Those that this one could not open again it may
  // keep.
  void leave_listeners(bool even_for_good);
  // Has the CM listener's holder, another process, send the request for `ends` here.
  void ask_for_redirect(const ListenAddress& address, const Ends& ends);
  // Has the CM listener's holder decline the request for `ends`, if that comes soon.
  void decline(const ListenAddress& address, const Ends& ends, ibwsd_reason reason);

  // Answers the request, now or once a process has the socket.
  void submit(const Endpoint& cm_listener, const Ends& ends,
              std::unique_ptr<PendingRequest> request);

  // For any thread, with a connection's lock held or not.
  bool has_listeners() const { return has_listeners_; }
  // From the first of these to the second, a request that reaches this process finds the socket.
  void expect(const LinkRequest& request);
  void forget(const Ends& ends, const TransportUser& user);
  // For accepted sockets that do not expect() yet. From now on the service thread runs `task` after
  // a request has begun to wait. True if one may be waiting already.
  bool call_when_one_waits(void (*task)()) {
    if (on_waiting_ != task) {
      on_waiting_ = task;
    }
    return anyone_waits_;
  }

 private:
  struct UsedListener {
    std::unique_ptr<PortListeners> port;
    int users = 0;
    int backlog = 0;
  };
  struct Waiting {
    std::unique_ptr<PendingRequest> request;
    Endpoint cm_listener;
    std::unique_ptr<EventLoop::Timer> expiry;
  };
  struct Accepted {
    const TransportUser* identity;
    std::weak_ptr<TransportUser> user;
    bool strict;
  };
  struct Redirect {
    explicit Redirect(EventLoop& loop) : expiry(loop) {}
    uint16_t rdma_port = 0;
    uint16_t refusal = IBWSD_REASON_NONE;
    bool used = false;
    EventLoop::Timer expiry;
  };

  void turn_away(const Endpoint& cm_listener);
  void on_request(const Endpoint& cm_listener, CmEvent& event);
  void on_redirect_request(const RedirectRequest& redirect_request);
  void fetch(const Ends& ends);
  // False if the request has to wait.
  bool answer(const Ends& ends, PendingRequest& request);
  std::optional<Rejection> obstacle_to_waiting(const Endpoint& cm_listener) const;
  void stop_waiting(const Ends& ends);

  CmContext& context_;
  MakeRequest make_request_;
  std::map<Endpoint, UsedListener> listeners_;
  std::map<Endpoint, std::unique_ptr<RequestListener>> redirect_listeners_;
  std::map<Ends, Waiting> waiting_;
  std::map<Ends, Redirect> redirects_;
  std::atomic<bool> has_listeners_ = false;
  std::atomic<bool> anyone_waits_ = false;
  std::atomic<void (*)()> on_waiting_ = nullptr;

  Mutex mutex_{LockRank::kTransport};
  std::map<Ends, Accepted> accepted_ GUARDED_BY(mutex_);
};

}  // namespace ibwsd
