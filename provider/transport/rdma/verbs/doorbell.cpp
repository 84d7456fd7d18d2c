#include "provider/transport/rdma/verbs/doorbell.hpp"

#include <cstring>
#include <optional>

namespace ibwsd {

void Doorbell::transition(State to) {
  IBWSD_ASSERT(state_ == (to == State::kBusy ? State::kIdle : State::kBusy));
  state_.store(to, std::memory_order_release);
}

void Doorbell::hold(const ibv_send_wr& first) {
  const Guard guard(mutex_);
  copy(first);
  if (state_ == State::kIdle) {
    transition(State::kBusy);
  }
}

// The last ring() may have ended since the caller looked.
bool Doorbell::hold_if_busy(const ibv_send_wr& first) {
  const Guard guard(mutex_);
  if (state_ == State::kIdle) {
    return false;
  }
  copy(first);
  return true;
}

// The caller may reuse an inline request's bytes at once, as after a post.
void Doorbell::copy(const ibv_send_wr& first) {
  size_t size = held_.size();
  for (const ibv_send_wr* request = &first; request != nullptr; request = request->next) {
    ++size;
  }
  // A lack of memory must not leave a part of the list behind.
  held_.reserve(std::bit_ceil(size));
  for (const ibv_send_wr* request = &first; request != nullptr; request = request->next) {
    Held& held = held_.emplace_back();
    held.request = *request;
    held.piece = request->num_sge > 0 ? *request->sg_list : ibv_sge{};
    if ((request->send_flags & IBV_SEND_INLINE) != 0) {
      IBWSD_ASSERT(held.piece.length <= held.bytes.size());
      std::memcpy(held.bytes.data(), std::bit_cast<void*>(uintptr_t{held.piece.addr}),
                  held.piece.length);
    }
  }
}

void Doorbell::ring() NO_THREAD_SAFETY_ANALYSIS {
  // The last of these keeps the others out, or they could keep this thread posting for ever.
  constexpr int kMostBatches = 4;
  Lock lock(mutex_);
  if (held_.empty() || state_ == State::kFailed || !ringing_.try_lock()) {
    return;
  }
  const Lock ringing(ringing_, std::adopt_lock);
  int failure = 0;
  for (int batches = 1; !held_.empty() && failure == 0; ++batches) {
    batch_.swap(held_);
    std::optional<Unlocked> unlocked;
    if (batches < kMostBatches) {
      unlocked.emplace(mutex_);
    }
    failure = post_batch();
  }
  transition(failure == 0 ? State::kIdle : State::kFailed);
  if (failure != 0) {
    lock.unlock();
    on_failure_(failure);
  }
}

int Doorbell::post_batch() {
  ibv_send_wr* next = nullptr;
  for (auto held = batch_.rbegin(); held != batch_.rend(); ++held) {
    held->request.next = std::exchange(next, &held->request);
    held->request.sg_list = &held->piece;
    if ((held->request.send_flags & IBV_SEND_INLINE) != 0) {
      held->piece.addr = reinterpret_cast<uintptr_t>(held->bytes.data());
    }
  }
  const int failure = hand_over(batch_.front().request);
  batch_.clear();
  return failure;
}

void Doorbell::close() {
  const Guard ringing(ringing_);
  const Guard guard(mutex_);
  held_.clear();
}

}  // namespace ibwsd
