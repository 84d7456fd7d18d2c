#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "provider/runtime/event_loop.hpp"
#include "provider/transport/rdma/path/path.hpp"
#include "provider/transport/rdma/verbs/pinned_memory.hpp"
#include "provider/transport/rdma/verbs/rdma_api.hpp"

namespace ibwsd {

struct Port {
  bool active = false;
  bool infiniband = false;
  uint16_t lid = 0;
  uint8_t lid_mask_bits = 0;
  uint8_t mtu = 0;  // The active one, as InfiniBand's code.
  Gid gid;
  int gid_count = 0;

  bool has_lid(uint16_t other) const { return other >> lid_mask_bits == lid >> lid_mask_bits; }
};

// This process's own context on a device. librdmacm's is no use: after fork it is the parent's.
class Device {
 public:
  // Gets each event after it has been acknowledged. `qp_number` is 0 if it is not a queue pair's.
  using Handler = std::function<void(ibv_event_type type, uint32_t qp_number)>;

  static Result<std::unique_ptr<Device>> open(EventLoop& loop, const std::string& name,
                                              std::shared_ptr<PinnedMemory> pinned,
                                              Handler handler);

  const std::string& name() const { return name_; }
  ibv_context* context() const { return context_.get(); }

  const ibv_device_attr& limits() const { return limits_; }

  // The process could run on its NUMA node when it opened the device.
  bool is_near() const { return near_; }

  PinnedMemory& pinned() const { return *pinned_; }
  // The interrupt for the next completion queue.
  int next_completion_vector();

  void stop_events() { watch_.reset(); }

  // By IBWSD_DEVICES.
  bool may_use(uint8_t port) const;
  // As of the last event, since a query costs some adapters several commands to their firmware.
  Port port(uint8_t number) const;
  Port query_port(uint8_t number) const;
  // Brings port() up to date ahead of an event.
  void query_ports();
  // The GIDs by which another host can ask the connection manager for the port.
  std::vector<Gid> addresses(uint8_t number) const;
  // The other port to which a queue pair on `number` could migrate.
  std::optional<uint8_t> sibling_of(uint8_t number) const;
  std::optional<uint16_t> pkey_index(uint8_t port, uint16_t pkey) const;
  uint8_t best_mtu() const;

 private:
  void read_events();
  void report(ibv_event_type type, uint32_t qp_number);

  std::string name_;
  RdmaHandle<ibv_context, &RdmaApi::ibv_close_device> context_;
  AdoptedFd commands_;
  AdoptedFd events_;

  ibv_device_attr limits_{};
  bool near_ = true;
  Handler handler_;
  std::unique_ptr<EventLoop::Watch> watch_;
  std::shared_ptr<PinnedMemory> pinned_;
  std::vector<Port> ports_;
  uint64_t vector_turn_ = 0;
};

}  // namespace ibwsd
