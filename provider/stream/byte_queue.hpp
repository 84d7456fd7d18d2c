#pragma once

#include <cerrno>
#include <new>
#include <vector>

#include "provider/stream/byte_window.hpp"
#include "provider/stream/io_cursor.hpp"

namespace ibwsd {

// Bytes on the heap, first in, first out. Only moves need them; the data path never does.
class ByteQueue {
 public:
  ByteQueue() = default;
  explicit ByteQueue(std::vector<std::byte> bytes) : bytes_(std::move(bytes)) {}

  bool empty() const { return size() == 0; }
  size_t size() const { return bytes_.size() - head_; }
  std::span<const std::byte> front() const { return std::span(bytes_).subspan(head_); }

  void push(std::span<const std::byte> bytes) {
    if (head_ > size()) {
      bytes_.erase(bytes_.begin(), bytes_.begin() + static_cast<ptrdiff_t>(head_));
      head_ = 0;
    }
    bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
  }
  // False if there is no memory. Otherwise pushing that much more cannot fail.
  bool reserve(size_t more) {
    const size_t needed = bytes_.size() + more;
    try {
      bytes_.reserve(needed > bytes_.capacity() ? std::max(needed, 2 * size()) : needed);
      return true;
    } catch (const std::bad_alloc&) {
      return false;
    }
  }
  // For the program's bytes. False, with nothing added, if they are bad or there is no memory.
  bool try_push(std::span<const std::byte> bytes) {
    const size_t before = bytes_.size();
    if (!reserve(bytes.size())) {
      return false;
    }
    bytes_.resize(before + bytes.size());
    const bool copied = guarded_copy(bytes_.data() + before, bytes.data(), bytes.size());
    bytes_.resize(copied ? bytes_.size() : before);
    return copied;
  }
  // These two give a count, or -EFAULT.
  IoResult peek(IoCursor& into) const {
    const size_t count = std::min(size(), into.remaining());
    const bool copied = into.all_or_nothing([&] { return into.fill_from(front().first(count)); });
    return copied ? static_cast<IoResult>(count) : -EFAULT;
  }
  IoResult pop(IoCursor& into) {
    const IoResult count = peek(into);
    drop(std::max<IoResult>(count, 0));
    return count;
  }
  void drop(size_t count) {
    head_ += count;
    dropped_ += count;
    if (empty()) {
      bytes_ = std::vector<std::byte>();
      head_ = 0;
    }
  }
  void clear() { drop(size()); }
  void take_back(size_t count) { bytes_.resize(bytes_.size() - count); }
  // Its offsets count from the first byte that was ever pushed.
  ByteWindow window(size_t skipped = 0) const {
    return {dropped_ + skipped, {front().subspan(skipped)}};
  }

 private:
  std::vector<std::byte> bytes_;
  uint64_t head_ = 0;
  uint64_t dropped_ = 0;
};

}  // namespace ibwsd
