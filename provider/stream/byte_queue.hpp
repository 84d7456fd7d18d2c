#pragma once

#include <vector>

#include "provider/stream/io_cursor.hpp"

namespace ibwsd {

// Bytes on the heap, first in, first out. Only moves need them; the data path never does.
class ByteQueue {
 public:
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
  size_t peek(IoCursor& into) const {
    const size_t count = std::min(size(), into.remaining());
    into.fill_from(front().first(count));
    return count;
  }
  size_t pop(IoCursor& into) {
    const size_t count = peek(into);
    drop(count);
    return count;
  }
  void drop(size_t count) {
    head_ += count;
    if (empty()) {
      *this = {};
    }
  }

  template <typename Codec>
  void fields(Codec& codec) {
    codec(bytes_, head_);
  }

 private:
  std::vector<std::byte> bytes_;
  uint64_t head_ = 0;
};

}  // namespace ibwsd
