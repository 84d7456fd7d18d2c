#pragma once

#include <map>
#include <set>

#include "provider/transport/rdma/path/rail.hpp"
#include "provider/transport/rdma/path/rail_choice.hpp"
#include "provider/transport/rdma/verbs/cm_channel.hpp"
#include "provider/transport/rdma/verbs/completion_pool.hpp"

namespace ibwsd {

// A device with what its queue pairs share.
struct Adapter {
  explicit Adapter(std::shared_ptr<Device> opened) : device(std::move(opened)) {}

  const std::shared_ptr<Device> device;
  CompletionPool completions{*device};
};

// Tracks the host's RDMA devices, with their rails. A device that has failed is let go of, and
// opened anew when it is back. Service thread only.
class Adapters {
 public:
  // `qp_number` is 0 if the event is not a queue pair's. rail_up() knows of the event already.
  using Handler = std::function<void(const Adapter&, ibv_event_type type, uint32_t qp_number)>;

  Adapters(EventLoop& loop, Handler handler) : loop_(loop), handler_(std::move(handler)) {}

  // The device to which the identifier is bound, ready for links.
  Result<std::shared_ptr<Adapter>> of(const CmId& id);
  void prepare_all();
  bool is_open(const Adapter& adapter) const;
  // A device has gone, and may come back.
  bool any_lost();

  // The rail on which `route` starts, followed by the likeliest others of its kind.
  std::vector<Gid> rails_beside(const Device& device, const Route& route, size_t most);
  bool rail_up(const Gid& rail) const;

 private:
  Result<std::shared_ptr<Adapter>> open(const std::string& name);
  Result<std::shared_ptr<Adapter>> prepare(const std::string& name);
  void survey(const Device& device);
  void look_for_rails_beside(const std::string& failed);
  void on_event(const std::string& name, ibv_event_type type, uint32_t qp_number);
  void let_go(const std::string& name);
  void look_for_lost(Duration pause);

  EventLoop& loop_;
  Handler handler_;
  std::map<std::string, std::shared_ptr<Adapter>> open_;
  std::shared_ptr<PinnedMemory> pinned_ = std::make_shared<PinnedMemory>();
  std::set<std::string> lost_;
  std::map<Gid, HostRail> rails_;
  Deadline all_there_until_;
  bool surveyed_all_ = false;
  EventLoop::Timer search_{loop_};
};

}  // namespace ibwsd
