#include "provider/transport/rdma/rdma_transport.hpp"

#include "provider/transport/rdma/path/path_manager.hpp"

namespace ibwsd {

void RdmaTransport::request_link(const LinkRequest& request) {
  if (request.flow.role == Role::kClient) {
    return context_.loop().post([this, request] { context_.path_manager_for(request).connect(); });
  }
  request_queue_.expect(request);
  if (request.redirect_from) {
    context_.loop().post([this, address = *request.redirect_from, ends = request.flow.ends] {
      request_queue_.ask_for_redirect(address, ends);
    });
  }
}

void RdmaTransport::cancel(const LinkRequest& request, ibwsd_reason reason) {
  post(request, [reason](PathManager& manager) { manager.cancel(reason); });
}

void RdmaTransport::forget(const Flow& flow, const TransportUser& user) {
  request_queue_.forget(flow.ends, user);
}

void RdmaTransport::on_stream_arrived(const LinkRequest& request) {
  post(request, &PathManager::on_stream_arrived);
}

void RdmaTransport::set_keepalive(const LinkRequest& request, std::optional<Duration> period) {
  post(request, [period](PathManager& manager) { manager.set_keepalive(period); });
}

void RdmaTransport::post(const LinkRequest& request, std::function<void(PathManager&)> task) {
  context_.loop().post([this, user = request.user, task = std::move(task)] {
    if (PathManager* manager = context_.path_manager_of(*user)) {
      task(*manager);
    }
  });
}

void RdmaTransport::describe(const TransportUser& user, ibwsd_info& info) {
  if (PathManager* manager = context_.path_manager_of(user)) {
    manager->describe(info);
  }
}

}  // namespace ibwsd
