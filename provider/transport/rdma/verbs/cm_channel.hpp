#pragma once

#include <functional>
#include <unordered_set>
#include <vector>

#include "provider/runtime/event_loop.hpp"
#include "provider/transport/rdma/path/path.hpp"
#include "provider/transport/rdma/verbs/rdma_api.hpp"

namespace ibwsd {

class CmId;
struct CmEvent;

// An open rdma_cm device. Closing it destroys its identifiers, so each of them keeps it open.
struct CmFile {
  RdmaHandle<rdma_event_channel, &RdmaApi::rdma_destroy_event_channel> channel;
  AdoptedFd descriptor;
  std::unordered_set<CmId*> ids;
};

// An rdma_cm identifier, with the handler of its events. A handler may destroy the identifier.
class CmId {
 public:
  using Handler = std::function<void(CmEvent&)>;

  CmId(std::shared_ptr<CmFile> file, rdma_cm_id* id) : file_(std::move(file)), id_(id) {
    id->context = this;
    file_->ids.insert(this);
  }
  CmId(const CmId&) = delete;
  ~CmId() { file_->ids.erase(this); }

  rdma_cm_id* get() const { return id_.get(); }
  void set_handler(Handler handler) { handler_ = std::move(handler); }
  // In these two, a source with port 0 gets a port that no TCP listener is likely to need. They
  // give false, and set errno, on failure. An event follows a resolution that has begun.
  bool bind(const sockaddr_storage& source);
  bool resolve_address(const sockaddr_storage& source, sockaddr_storage destination,
                       int timeout_ms);
  // Once the address is resolved: the GIDs and the partition. Once the route is: all of it.
  Path path() const;
  // Has the kernel find the path, and never asks ibacm. An event follows unless this fails.
  Status resolve_route(int timeout_ms);
  // Gives the identifier a path in place of a query. RDMA_CM_EVENT_ROUTE_RESOLVED follows.
  Status set_path(const Path& path);
  Status set_option(int name, int value);
  // Call before the route is resolved. With 0 the port's default stays in force.
  void set_tos(uint8_t tos);

 private:
  friend class CmChannel;

  std::shared_ptr<CmFile> file_;
  RdmaHandle<rdma_cm_id, &RdmaApi::rdma_destroy_id> id_;
  Handler handler_;
};

// A copy of an event, which has been acknowledged.
struct CmEvent {
  rdma_cm_event_type type{};
  int status = 0;
  std::vector<std::byte> private_data;
  std::unique_ptr<CmId> request;  // For RDMA_CM_EVENT_CONNECT_REQUEST.

  std::string text() const;
};

// The process's channel to the kernel's connection manager. The kernel serves only a thread with
// the credentials of the one that opened it, so after the start it is for the service thread alone.
class CmChannel {
 public:
  explicit CmChannel(EventLoop& loop) : loop_(loop) {}

  EventLoop& loop() { return loop_; }
  // Call again after a change of credentials. The identifiers move to the new descriptor.
  Status open();
  Result<std::unique_ptr<CmId>> create_id(CmId::Handler handler,
                                          rdma_port_space space = RDMA_PS_TCP);

 private:
  void read_events();

  EventLoop& loop_;
  std::shared_ptr<CmFile> file_;
  std::unique_ptr<EventLoop::Watch> watch_;
};

}  // namespace ibwsd
