#include "provider/transport/rdma/verbs/completion_pool.hpp"

#include "provider/runtime/progress.hpp"
#include "provider/transport/rdma/verbs/queue_pair.hpp"

namespace ibwsd {
namespace {

// A queue pair, its standby, and the one that it has left.
constexpr int kSmallestQueue = std::bit_ceil(3U * QueuePair::kMostCompletions) - 1;

}  // namespace

Status CompletionPool::prepare(EventLoop& loop) {
  if (least_used() == nullptr) {
    IBWSD_TRY(add_larger(loop, 0));
  }
  return {};
}

Result<std::shared_ptr<CompletionQueue>> CompletionPool::for_thread(EventLoop& loop,
                                                                    uint32_t thread) {
  // Another device must still find a place for its own.
  constexpr int kSlotsForOthers = Progress::kMostQueues / 2;
  Entry* unused = nullptr;
  bool has_full_queue = false;
  for (Entry& entry : entries_) {
    if (entry.queue->queue_pairs() == 0) {
      unused = unused != nullptr ? unused : &entry;
    } else if (entry.thread == thread && entry.queue->has_room()) {
      return entry.queue;
    } else if (entry.thread == thread) {
      has_full_queue = true;
    }
  }
  if (unused != nullptr) {
    unused->thread = thread;
    return unused->queue;
  }
  if (!has_full_queue && entries_.size() < kMostThreads &&
      Progress::free_slots() > kSlotsForOthers) {
    if (auto added = add(loop, kSmallestQueue, thread)) {
      return added;
    }
  }
  auto shared = least_used();
  return shared != nullptr ? shared : add_larger(loop, thread);
}

void CompletionPool::release_unused() {
  for (size_t index = entries_.size(); index-- > 1;) {
    if (const CompletionQueue& queue = *entries_[index].queue; queue.queue_pairs() == 0) {
      Progress::remove(queue);
      entries_.erase(entries_.begin() + static_cast<ptrdiff_t>(index));
    }
  }
}

void CompletionPool::stop_events() {
  for (const Entry& entry : entries_) {
    Progress::remove(*entry.queue);
  }
}

std::shared_ptr<CompletionQueue> CompletionPool::least_used() const {
  std::shared_ptr<CompletionQueue> best;
  for (const auto& [queue, thread] : entries_) {
    if (queue->has_room() && (best == nullptr || queue->queue_pairs() < best->queue_pairs())) {
      best = queue;
    }
  }
  return best;
}

Result<std::shared_ptr<CompletionQueue>> CompletionPool::add_larger(EventLoop& loop,
                                                                    uint32_t thread) {
  int size = kSmallestQueue;
  for (const Entry& entry : entries_) {
    size = std::max(size, 4 * entry.queue->cq()->cqe + 3);
  }
  return add(loop, size, thread);
}

Result<std::shared_ptr<CompletionQueue>> CompletionPool::add(EventLoop& loop, int size,
                                                             uint32_t thread) {
  size = std::min(size, device_.limits().max_cqe);
  const int vector = device_.next_completion_vector();
  entries_.reserve(entries_.size() + 1);
  auto queue = IBWSD_TRY(Progress::add<CompletionQueue>(
      [&](CompletionQueue& added) { return added.open(loop, size, vector); }, device_));
  return entries_.emplace_back(Entry{std::move(queue), thread}).queue;
}

}  // namespace ibwsd
