#pragma once

#include <infiniband/sa.h>
#include <rdma/rdma_user_cm.h>

#include <deque>

#include "tools/sim/cm/address.hpp"
#include "tools/sim/common/event_loop.hpp"
#include "tools/sim/common/protocol.hpp"

namespace ibwsd::sim {

struct CmMessage {
  CmMessageKind kind{};
  PortId from = kNoPort;
  PortId to = kNoPort;
  uint16_t dlid = 0;
  uint32_t sender = 0;
  uint32_t receiver = 0;  // Zero until the sender has heard from it.
  rdma_ucm_conn_param parameters{};
  uint32_t psn = 0;
  uint32_t reject_reason = 0;

  // A REQ has these too.
  uint16_t port_space = 0;
  Address source;
  Address destination;
  ibv_path_record path{};
  uint8_t ack_timeout = 0;
  bool refused = false;  // By the receiver's kernel, whoever listens.
};

// Carries CM messages between ports, and loses or delays them on demand.
class CmWire {
 public:
  using Receiver = std::function<void(const CmMessage&)>;

  CmWire(EventLoop& loop, const Fabric& fabric, Receiver receiver);

  // The message arrives at the next deliver(), or at the loop's next turn.
  void send(const CmMessage& message);
  void deliver();

  // A count of zero means until further notice. kNone also lets held messages go.
  void set_fault(CmMessageKind kind, CmFault fault, uint32_t count);

  uint64_t sent(CmMessageKind kind) const { return lane(kind).sent; }
  uint64_t lost() const { return lost_; }
  CmFault fault(CmMessageKind kind) const { return lane(kind).fault; }
  size_t held(CmMessageKind kind) const { return lane(kind).held.size(); }

 private:
  struct Lane {
    CmFault fault = CmFault::kNone;
    uint32_t faults_left = 0;
    uint64_t sent = 0;
    std::deque<CmMessage> held;
  };

  Lane& lane(CmMessageKind kind) { return lanes_.at(static_cast<size_t>(kind)); }
  const Lane& lane(CmMessageKind kind) const { return lanes_.at(static_cast<size_t>(kind)); }

  const Fabric& fabric_;
  Receiver receiver_;
  std::array<Lane, kCmMessageNames.size()> lanes_;
  std::deque<CmMessage> in_flight_;
  uint64_t lost_ = 0;
  Alarm next_turn_;
};

}  // namespace ibwsd::sim
