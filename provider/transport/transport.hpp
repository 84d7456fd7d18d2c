// All that a socket and a transport know of each other.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "provider/support/clock.hpp"
#include "provider/support/endpoint.hpp"
#include "provider/support/private_fd.hpp"
#include "provider/transport/peer_link.hpp"
#include "provider/transport/syn_mark.hpp"

namespace ibwsd {

// How long a client waits for the answer to one request.
inline constexpr Duration kRequestTimeout = std::chrono::seconds(2);
// A server that needs its request redirected asks again after this long, and then ever more rarely.
inline constexpr Duration kFirstRedirectPeriod = std::chrono::milliseconds(200);

// ---- The events. A transport raises them on the service thread, without the socket's lock.

// The peer is known to be reachable, though there is no link yet.
struct PathFound {};
// Set-up has failed. The transport tries again by itself if `retries`. Shared memory never raises
// this, since the socket looks for its peer again until it gives up.
struct SetupFailed {
  ibwsd_reason reason;
  std::string detail;
  bool retries = false;
  ibwsd_reason peer_reason = IBWSD_REASON_NONE;  // If it has declined, and said why.
};
// The transport is about to try again. Answer: false if it is to wait for another request.
struct SetupResumes {};
// A first link, for the stream to leave the anchor by. Answer: the obstacle, if there is one.
struct LinkUp {
  PeerLink& link;
  Secrets secrets;
  std::string route;
};
// For a client: the link takes records now, so the proof can begin.
struct LinkReady {
  Proof::Order order = Proof::Order::kClientFirst;
};
struct ProofTimedOut {};
// The link has stopped, and the transport looks for another. Answer: false if the stream cannot
// move, and LinkClosed must follow.
struct LinkLost {};
// No other link has been found so far, so the anchor's route is worth a try.
struct FailoverStalled {};
// Another link to the same peer takes the place of the last. Answer: as for LinkLost.
struct LinkReplaced {
  PeerLink& link;
  std::string route;
  uint32_t earlier_migrations;
};
// The link has stopped for good, and all that had arrived is delivered. `reason` counts unless the
// stream has a better one. Answer: false if both ends chose this, and nothing was lacking.
struct LinkClosed {
  ibwsd_reason reason;
  std::string detail;
  bool fault = false;
  uint32_t migrations = 0;
};

struct PathsChanged {
  ibwsd_info info;
};

// A socket, as a transport sees it. Call these without its lock.
class TransportUser : public LinkUser {
 public:
  enum class Carrier { kAnchor, kLink, kBetweenLinks };

  virtual void handle(const PathFound& event) = 0;
  virtual void handle(const SetupFailed& event) = 0;
  virtual bool handle(const SetupResumes& event) = 0;
  virtual ibwsd_reason handle(const LinkUp& event) = 0;
  virtual void handle(const LinkReady& event) = 0;
  virtual void handle(const ProofTimedOut& event) = 0;
  virtual bool handle(const LinkLost& event) = 0;
  virtual void handle(const FailoverStalled& event) = 0;
  virtual bool handle(const LinkReplaced& event) = 0;
  virtual bool handle(const LinkClosed& event) = 0;

  virtual void handle(const PathsChanged& event) = 0;

  // Why LinkUp would be refused now, or IBWSD_REASON_NONE.
  virtual ibwsd_reason obstacle() = 0;
  // Whether that obstacle is only the socket's passing to another process, which may want a link.
  virtual bool changes_owner(ibwsd_reason obstacle) = 0;
  virtual bool owned_elsewhere() = 0;
  // From LinkUp to LinkClosed.
  virtual bool has_link() = 0;
  virtual Carrier carrier() = 0;
  // Whether LinkReplaced would be taken now.
  virtual bool can_move() = 0;
  // A fallback probe or a replay has begun to arrive.
  virtual bool peer_writes_to_anchor() = 0;
  // The program's IP_TOS or IPV6_TCLASS, without the bits of ECN.
  virtual uint8_t tos() = 0;
  // How long the stream may go without any way to its peer.
  virtual Duration user_timeout() = 0;
  // The number of the program's thread that has last used the socket on the kernel.
  virtual uint32_t thread() = 0;
  // See make_ownership_fd().
  virtual PrivateFd ownership_fd() = 0;

 protected:
  ~TransportUser() = default;
};

struct ListenAddress {
  bool needs_privilege() const { return endpoint.port < 1024; }
  Endpoint endpoint;
  bool ipv6_only = false;
};

// A listening socket, as the sockets that it has accepted see it.
class RequestSource {
 public:
  virtual const ListenAddress& address() const = 0;
  // Whether requests for links come to this process, and not to another that shares the address.
  // It may wait for the service thread.
  virtual bool receives_requests() = 0;
  // The same as of the last call. It neither waits nor takes a lock.
  virtual bool holds_cm_listener() const = 0;

 protected:
  ~RequestSource() = default;
};

// One TCP connection, seen from this end.
struct Flow {
  Role role = Role::kClient;
  Ends ends;
  // Names the network namespace if both ends are in it; else 0.
  uint64_t network = 0;
  SynMark syn;
};

struct LinkRequest {
  std::shared_ptr<TransportUser> user;
  Flow flow;
  // There is no falling back, so the transport is to give up soon and not try again.
  bool strict = false;
  // For a server whose peer's request will reach another process, at this address.
  std::optional<ListenAddress> redirect_from;
  // For a client: the number of the program's thread that has connected the socket, or used it
  // since.
  uint32_t thread = 0;
  // One end's sends wait for the link, so no hold-down is to delay it.
  bool is_awaited = false;
  // The last link ended with the peer's owner, and so says nothing about the path.
  bool peer_has_new_owner = false;
};

// Why one end takes no link, for a peer that would otherwise wait in vain for a word from it.
struct Refusal {
  Flow flow;
  ibwsd_reason reason;
  // For a server that an RDMA request would not find: where that request will go.
  std::optional<ListenAddress> listener;
  bool goes_to_program = false;  // The socket is being given to another program.
};

// A way to get links. For any thread, with the socket's lock held; no call blocks or calls back.
class Transport {
 public:
  // Events follow for `request.user`. A server may repeat its request.
  virtual void request_link(const LinkRequest& request) = 0;
  // Unless the socket has a link now: ends the set-up, and drops all that is kept for the socket.
  virtual void cancel(const LinkRequest& request) = 0;
  // The socket is closed. Until then a peer that asks is told why it gets no link.
  virtual void forget(const Flow& /*flow*/, const TransportUser& /*user*/) {}
  // The link of the last LinkUp or LinkReplaced now carries both directions.
  virtual void on_stream_arrived(const LinkRequest& /*request*/) {}
  // How often to probe an idle link, if at all.
  virtual void set_keepalive(const LinkRequest& /*request*/, std::optional<Duration> /*period*/) {}

 protected:
  ~Transport() = default;
};

}  // namespace ibwsd
