#include "tools/sim/cm/wire.hpp"

namespace ibwsd::sim {

CmWire::CmWire(EventLoop& loop, const Fabric& fabric, Receiver receiver)
    : fabric_(fabric), receiver_(std::move(receiver)), next_turn_(loop, [this] { deliver(); }) {}

void CmWire::send(const CmMessage& message) {
  Lane& own = lane(message.kind);
  ++own.sent;
  const CmFault fault = own.fault;
  if (own.faults_left != 0 && --own.faults_left == 0) own.fault = CmFault::kNone;
  if (fault == CmFault::kHold) {
    own.held.push_back(message);
  } else if (fault == CmFault::kDrop) {
    ++lost_;
  } else {
    in_flight_.emplace_back(message).refused = fault == CmFault::kRefuse;
    next_turn_.start({});
  }
}

void CmWire::deliver() {
  while (!in_flight_.empty()) {
    const CmMessage message = in_flight_.front();
    in_flight_.pop_front();
    if (fabric_.carries(message.from, message.to) &&
        fabric_.ports[message.to].answers_to(message.dlid)) {
      receiver_(message);
    } else {
      ++lost_;
    }
  }
  next_turn_.cancel();
}

void CmWire::set_fault(CmMessageKind kind, CmFault fault, uint32_t count) {
  Lane& own = lane(kind);
  own.fault = fault;
  own.faults_left = count;
  if (fault != CmFault::kNone) return;
  in_flight_.insert(in_flight_.end(), own.held.begin(), own.held.end());
  own.held.clear();
  deliver();
}

}  // namespace ibwsd::sim
