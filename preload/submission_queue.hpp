#pragma once

#include <liburing.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <span>

namespace ibwsd {

// The library's own mapping of the queue in which a program leaves requests for an io_uring.
class SubmissionQueue {
 public:
  // `layout` is what io_uring_setup has returned. Null for a kind of ring that cannot be read.
  static std::shared_ptr<SubmissionQueue> map(int ring, const io_uring_params& layout);
  SubmissionQueue(const io_uring_params& layout, std::span<std::byte> header,
                  std::span<std::byte> requests)
      : layout_(layout), header_(header), requests_(requests) {}
  SubmissionQueue(const SubmissionQueue&) = delete;
  ~SubmissionQueue();

  // A kernel thread takes the requests, and the program makes a call only to wake that.
  bool has_kernel_thread() const { return (layout_.flags & IORING_SETUP_SQPOLL) != 0; }
  // Whether any such thread is awake, or has ever had a request. For the service thread.
  static bool any_is_polled();

  // Visits up to `most` of the requests that the kernel has yet to take.
  void each_pending(uint32_t most, auto visit) const {
    const uint32_t head = word(layout_.sq_off.head);
    const uint32_t count = std::min({word(layout_.sq_off.tail) - head, most, layout_.sq_entries});
    for (uint32_t position = head; position != head + count; ++position) {
      if (io_uring_sqe* request = request_at(position)) {
        visit(*request);
      }
    }
  }

 private:
  uint32_t word(size_t offset) const {
    return std::atomic_ref(*reinterpret_cast<uint32_t*>(&header_[offset])).load();
  }
  io_uring_sqe* request_at(uint32_t position) const;
  bool enlist();

  io_uring_params layout_;
  std::span<std::byte> header_;
  std::span<std::byte> requests_;
  std::atomic<const SubmissionQueue*>* listed_at_ = nullptr;
};

}  // namespace ibwsd
