#pragma once

#include "provider/transport/rdma/cm/conn_req_queue.hpp"
#include "provider/transport/transport.hpp"

namespace ibwsd {

// Gets links over RC queue pairs, by passing each call on to the service thread.
class RdmaTransport final : public Transport {
 public:
  explicit RdmaTransport(EventLoop& loop) : channel_(loop), context_(loop, channel_) {}

  // These need the control lock, but for what the classes say.
  CmChannel& channel() { return channel_; }
  CmContext& context() { return context_; }
  ConnReqQueue& request_queue() { return request_queue_; }
  void describe(const TransportUser& user, ibwsd_info& info);

  void request_link(const LinkRequest& request) override;
  void cancel(const LinkRequest& request, ibwsd_reason reason) override;
  void forget(const Flow& flow, const TransportUser& user) override;
  void on_stream_arrived(const LinkRequest& request) override;
  void set_keepalive(const LinkRequest& request, std::optional<Duration> period) override;

 private:
  // The task runs only if the connection has a path manager by then.
  void post(const LinkRequest& request, std::function<void(PathManager&)> task);

  CmChannel channel_;
  CmContext context_;
  ConnReqQueue request_queue_{context_};
};

}  // namespace ibwsd
