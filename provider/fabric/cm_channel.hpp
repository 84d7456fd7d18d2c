#pragma once

#include <functional>
#include <vector>

#include "provider/fabric/path.hpp"
#include "provider/fabric/rdma_api.hpp"
#include "provider/support/event_loop.hpp"

namespace ibwsd {

struct CmEvent;

// An rdma_cm identifier, and who gets its events. A handler may destroy the identifier.
class CmId {
 public:
  using Handler = std::function<void(CmEvent&)>;

  explicit CmId(rdma_cm_id* id) : id_(id) { id->context = this; }
  CmId(const CmId&) = delete;

  rdma_cm_id* get() const { return id_.get(); }
  void set_handler(Handler handler) { handler_ = std::move(handler); }
  // Once the address is resolved: the GIDs and the partition. Once the route is: all of it.
  Path path() const;
  // Gives the identifier a path in place of a query. RDMA_CM_EVENT_ROUTE_RESOLVED follows.
  Status set_path(const Path& path);
  Status set_option(int name, int value);

 private:
  friend class CmChannel;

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

// The process's channel to the kernel's connection manager. Needs the control lock.
class CmChannel {
 public:
  static Result<std::unique_ptr<CmChannel>> open(EventLoop& loop);
  Result<std::unique_ptr<CmId>> create_id(CmId::Handler handler);

 private:
  void read_events();

  RdmaHandle<rdma_event_channel, &RdmaApi::rdma_destroy_event_channel> channel_;
  AdoptedFd descriptor_;
  std::unique_ptr<EventLoop::Watch> watch_;
};

}  // namespace ibwsd
