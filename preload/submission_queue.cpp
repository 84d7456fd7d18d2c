#include "preload/submission_queue.hpp"

#include <sched.h>
#include <sys/mman.h>

#include <array>

namespace ibwsd {
namespace {

// Newer than some supported kernels' headers.
constexpr uint32_t kNoSqArray = 1U << 16;
constexpr uint32_t kHybridIoPoll = 1U << 17;
constexpr uint32_t kMixedCompletions = 1U << 18;
// All up to IORING_SETUP_DEFER_TASKRUN, and those. The rest may change where requests lie.
constexpr uint32_t kKnownFlags = ((1U << 14) - 1) | kNoSqArray | kHybridIoPoll | kMixedCompletions;

// The queues that have a kernel thread. A place holds `being_read` while its queue must stay.
constinit std::array<std::atomic<const SubmissionQueue*>, 256> polled{};
const SubmissionQueue* being_read() {
  return reinterpret_cast<const SubmissionQueue*>(&polled);
}

size_t size_of_request(const io_uring_params& layout) {
  return sizeof(io_uring_sqe) * ((layout.flags & IORING_SETUP_SQE128) != 0 ? 2 : 1);
}

std::span<std::byte> map_part(int ring, size_t size, off_t offset) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, ring, offset);
  return start != MAP_FAILED ? std::span(static_cast<std::byte*>(start), size)
                             : std::span<std::byte>();
}

}  // namespace

std::shared_ptr<SubmissionQueue> SubmissionQueue::map(int ring, const io_uring_params& layout) {
  if ((layout.flags & ~kKnownFlags) != 0) {
    return nullptr;
  }
  const io_sqring_offsets& at = layout.sq_off;
  const size_t header_size =
      std::max({at.head, at.tail, at.flags, at.array}) + layout.sq_entries * sizeof(uint32_t);
  const auto queue = std::make_shared<SubmissionQueue>(
      layout, map_part(ring, header_size, IORING_OFF_SQ_RING),
      map_part(ring, layout.sq_entries * size_of_request(layout), IORING_OFF_SQES));
  const bool mapped = !queue->header_.empty() && !queue->requests_.empty();
  return mapped && (!queue->has_kernel_thread() || queue->enlist()) ? queue : nullptr;
}

SubmissionQueue::~SubmissionQueue() {
  for (const SubmissionQueue* self = this;
       listed_at_ != nullptr && !listed_at_->compare_exchange_strong(self, nullptr); self = this) {
    sched_yield();
  }
  for (const std::span<std::byte> part : {header_, requests_}) {
    if (!part.empty()) {
      munmap(part.data(), part.size());
    }
  }
}

bool SubmissionQueue::enlist() {
  for (auto& place : polled) {
    if (const SubmissionQueue* none = nullptr; place.compare_exchange_strong(none, this)) {
      listed_at_ = &place;
      return true;
    }
  }
  return false;
}

bool SubmissionQueue::any_is_polled() {
  bool found = false;
  for (auto& place : polled) {
    const SubmissionQueue* queue = place;
    if (queue != nullptr && place.compare_exchange_strong(queue, being_read())) {
      const io_sqring_offsets& at = queue->layout_.sq_off;
      found |= (queue->word(at.flags) & IORING_SQ_NEED_WAKEUP) == 0 || queue->word(at.tail) != 0;
      place = queue;
    }
  }
  return found;
}

io_uring_sqe* SubmissionQueue::request_at(uint32_t position) const {
  uint32_t index = position % layout_.sq_entries;
  if ((layout_.flags & kNoSqArray) == 0) {
    index = word(layout_.sq_off.array + index * sizeof(uint32_t));
  }
  return index < layout_.sq_entries
             ? reinterpret_cast<io_uring_sqe*>(&requests_[index * size_of_request(layout_)])
             : nullptr;
}

}  // namespace ibwsd
