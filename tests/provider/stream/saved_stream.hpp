#pragma once

#include "provider/stream/stream_checkpoint.hpp"
#include "tests/provider/stream/fakes.hpp"

namespace ibwsd::test {

// A stream's last checkpoint, kept as Checkpointer keeps it.
class SavedStream {
 public:
  void save(Stream& stream) {
    StreamCheckpoint checkpoint(stream);
    Encoder encoder(state_);
    valid_ = checkpoint.save(encoder);
    for (uint8_t which = 0; which < StreamCheckpoint::kWindows; ++which) {
      windows_[which] = copy_of(checkpoint.window(StreamCheckpoint::Window{which}));
    }
    consumed_ = 0;
    was_settled_ = false;
  }
  void commit(Stream& stream, FakeAnchor::Commit what, uint64_t offset) {
    if (what == FakeAnchor::Commit::kRead) {
      consumed_ = offset;
    } else if (what == FakeAnchor::Commit::kSent && was_settled_) {
      save_kept(stream);
    } else {
      save(stream);
    }
  }
  // At the end of a hold of the socket's lock.
  void follow(Stream& stream, bool only_bytes_moved) {
    const StreamCheckpoint checkpoint(stream);
    if (only_bytes_moved && was_settled_ && checkpoint.is_settled()) {
      save_kept(stream);
    } else {
      save(stream);
      was_settled_ = checkpoint.is_settled();
    }
  }
  // False if the stream is lost.
  bool recover(Stream& stream, const FakeAnchor& anchor) {
    Decoder decoder(state_);
    auto windows = windows_;
    if (valid_) {
      StreamCheckpoint(stream).recover(
          decoder, {windows, consumed_, anchor.sent, anchor.read_with_fin(), anchor.ended()});
    }
    return valid_;
  }

  void describe(Digest& digest) const {
    digest.add(valid_, was_settled_, consumed_);
    for (const std::byte byte : state_) {
      digest.add(byte);
    }
    for (const SavedWindow& each : windows_) {
      digest.add(each.begin, each.end());
    }
  }

 private:
  void save_kept(Stream& stream) {
    constexpr auto kKept = StreamCheckpoint::kKept;
    windows_[kKept] = copy_of(StreamCheckpoint(stream).window(kKept));
  }
  static SavedWindow copy_of(const ByteWindow& window) {
    SavedWindow copy{window.begin};
    for (const std::span<const std::byte> part : window.parts) {
      copy.bytes.insert(copy.bytes.end(), part.begin(), part.end());
    }
    return copy;
  }

  bool valid_ = false;
  bool was_settled_ = false;
  std::array<std::byte, StreamCheckpoint::kLargestState> state_{};
  uint64_t consumed_ = 0;
  std::array<SavedWindow, StreamCheckpoint::kWindows> windows_;
};

}  // namespace ibwsd::test
