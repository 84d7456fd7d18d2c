#pragma once

#include <span>

#include "ibwsd/ibwsd.h"
#include "provider/transport/rdma/path/path_resolver.hpp"
#include "provider/transport/rdma/verbs/device.hpp"

namespace ibwsd {

// What the two ends of a queue pair say about its paths.
struct PathMessage {
  enum class Type : uint8_t {
    kProbe = 0x80,  // Answer me.
    kOffer,         // I have loaded `path` as the alternate; do the same, and answer me.
    kAnswer,
  };
  static constexpr size_t kSize = 29;

  Type type{};
  uint32_t migrations = 0;  // The asker's count, which the answer echoes.
  Path path;

  std::array<std::byte, kSize> encode() const;
  static std::optional<PathMessage> decode(std::span<const std::byte> bytes);
};

// "mlx4_0 port 1, LID 3 -> 7"
std::string describe(const Device& device, const Route& route);

// Completes a path that came from the peer. Empty unless it leaves from the active `port` of this
// device and could carry a queue pair that was set up on `primary`.
std::optional<Route> usable_alternate(const Device& device, uint8_t port, Path path,
                                      const Path& primary);

// Keeps a queue pair ready to migrate. It loads and arms the alternate, migrates when the active
// port goes down, and arms the old path again once it is back. Service thread only.
class Apm {
 public:
  struct Context {
    EventLoop& loop;
    Device& device;
    PathResolver& resolver;
    Service service;
    ibv_qp* qp;
    uint8_t ack_timeout;
    std::string label;
    std::function<void(const PathMessage&)> tell_peer;
    std::function<void()> send_packet;  // Which, unlike a message, needs no receive at the peer.
    std::function<void()> on_change;    // Of the state or the paths.
  };

  Apm(Context context, const Route& active, const Route& standby)
      : context_(std::move(context)), active_(active), standby_(standby), timer_(context_.loop) {}

  // Call once the queue pair is ready to send.
  bool load(const Route& standby);
  // Call once the peer can be told things, and on every event of the device or the queue pair.
  void review();
  void on_message(const PathMessage& message);

  ibwsd_apm state();
  const Route& active() const { return active_; }
  const Route& standby() const { return standby_; }
  uint32_t migrations() const { return migrations_; }

 private:
  void refresh();
  void migrate_if_cut_off();
  void step();
  void make_peer_follow();
  void ask_for_standby();

  Context context_;
  Route active_;
  Route standby_;
  ibv_mig_state state_ = IBV_MIG_MIGRATED;
  uint32_t migrations_ = 0;
  bool peer_followed_ = true;
  Duration delay_{};
  EventLoop::Timer timer_;
  PathResolver::Ticket query_;
};

}  // namespace ibwsd
