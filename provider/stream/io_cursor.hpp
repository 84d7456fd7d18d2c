#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <algorithm>
#include <cstddef>
#include <span>

#include "provider/support/guarded_copy.hpp"

namespace ibwsd {

// A count of bytes, or a negated errno value.
using IoResult = ssize_t;

// A position in the program's buffers. Copying a cursor copies the position only.
class IoCursor {
 public:
  explicit IoCursor(std::span<const std::byte> bytes)
      : at_(const_cast<std::byte*>(bytes.data())), left_(bytes.size()), remaining_(bytes.size()) {}
  IoCursor(std::span<const iovec> parts, size_t total) : next_(parts.data()), remaining_(total) {}
  // Takes up to `size` bytes and keeps none, for MSG_TRUNC.
  static IoCursor discarding(size_t size) {
    IoCursor cursor({}, size);
    cursor.left_ = size;
    return cursor;
  }

  size_t remaining() const { return remaining_; }
  bool discards() const { return at_ == nullptr && next_ == nullptr; }

  // Empty unless all that remains lies in one piece.
  std::span<const std::byte> contiguous() const { return {at_, left_ == remaining_ ? left_ : 0}; }

  // The next bytes that lie together. Empty if they are to be discarded.
  std::span<std::byte> piece() {
    if (remaining_ == 0 || discards()) {
      return {};
    }
    enter_part();
    return {at_, std::min(left_, remaining_)};
  }

  // These two give false if the buffers are bad. The position is then lost.
  bool copy_to(std::span<std::byte> into) {
    return walk(into.size(), [&](const std::byte* part, size_t done, size_t size) {
      return guarded_copy(into.data() + done, part, size);
    });
  }
  bool fill_from(std::span<const std::byte> from) {
    return walk(from.size(), [&](std::byte* part, size_t done, size_t size) {
      return guarded_copy(part, from.data() + done, size);
    });
  }
  void skip(size_t size) {
    walk(size, [](std::byte*, size_t, size_t) { return true; });
  }
  // Runs `copy`, and goes back to this position if that gives false.
  template <typename Copy>
  bool all_or_nothing(Copy copy) {
    const IoCursor before = *this;
    if (copy()) [[likely]] {
      return true;
    }
    *this = before;
    return false;
  }

  // Describes the next `limit` bytes, or as many as `parts` can, without moving on.
  std::span<iovec> describe(std::span<iovec> parts, size_t limit) const {
    IoCursor probe = *this;
    size_t count = 0;
    for (limit = std::min(limit, remaining_); limit > 0 && count < parts.size(); ++count) {
      probe.enter_part();
      const size_t size = std::min(limit, probe.left_);
      parts[count] = {probe.at_, size};
      probe.skip(size);
      limit -= size;
    }
    return parts.first(count);
  }

 private:
  void enter_part() {
    for (; left_ == 0; ++next_) {
      at_ = static_cast<std::byte*>(next_->iov_base);
      left_ = next_->iov_len;
    }
  }
  template <typename Visit>
  bool walk(size_t size, Visit visit) {
    remaining_ -= size;
    for (size_t done = 0; done < size;) {
      enter_part();
      const size_t step = std::min(size - done, left_);
      if (at_ != nullptr) {
        if (!visit(at_, done, step)) [[unlikely]] {
          return false;
        }
        at_ += step;
      }
      left_ -= step;
      done += step;
    }
    return true;
  }

  std::byte* at_ = nullptr;
  size_t left_ = 0;
  const iovec* next_ = nullptr;
  size_t remaining_;
};

}  // namespace ibwsd
