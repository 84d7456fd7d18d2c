#include "provider/transport/rdma/cm/connect_limiter.hpp"

namespace ibwsd {

ConnectLimiter::Turn::~Turn() {
  if (!start_) {
    Lane& lane = limiter_.lanes_.at(peer_);
    --lane.under_way;
    limiter_.admit_soon(peer_, lane);
  }
}

void ConnectLimiter::Turn::note_progress() {
  Lane& lane = limiter_.lanes_.at(peer_);
  lane.stall.cancel();
  limiter_.admit_soon(peer_, lane);
}

void ConnectLimiter::Turn::note_redirect() {
  constexpr size_t kWidthForWorkers = 64;
  note_progress();
  Lane& lane = limiter_.lanes_.at(peer_);
  lane.width = std::max(lane.width - 1, kWidthForWorkers);
}

std::shared_ptr<ConnectLimiter::Turn> ConnectLimiter::queue(const Endpoint& peer,
                                                            EventLoop::Task start) {
  auto turn = std::make_shared<Turn>(*this, peer);
  turn->start_ = std::move(start);
  Lane& lane = lanes_.try_emplace(peer, loop_).first->second;
  lane.waiting.push_back(turn);
  admit_soon(peer, lane);
  return turn;
}

void ConnectLimiter::admit_soon(const Endpoint& peer, Lane& lane) {
  if (!lane.admission.pending()) {
    lane.admission.set({}, [this, peer] { admit(peer); });
  }
}

void ConnectLimiter::admit(const Endpoint& peer) {
  Lane& lane = lanes_.at(peer);
  while (!lane.waiting.empty() && lane.under_way < lane.width) {
    const std::shared_ptr<Turn> turn = lane.waiting.front().lock();
    lane.waiting.pop_front();
    if (turn) {
      ++lane.under_way;
      std::exchange(turn->start_, nullptr)();
    }
  }
  if (lane.waiting.empty() && lane.under_way == 0) {
    lanes_.erase(peer);
  } else if (!lane.waiting.empty() && !lane.stall.pending() && lane.width < kMostUnderWay) {
    // Those under way may wait for a dead path, or for a server that does not accept.
    lane.stall.set(std::chrono::milliseconds(100), [this, peer, &lane] {
      lane.width = std::min(2 * std::max(lane.under_way, lane.width), kMostUnderWay);
      admit(peer);
    });
  }
}

}  // namespace ibwsd
