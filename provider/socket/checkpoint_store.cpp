#include "provider/socket/checkpoint_store.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace ibwsd {
namespace {

using StateWords = std::array<uint64_t, sizeof(CheckpointStore::State) / sizeof(uint64_t)>;

// Copies the window's bytes from offset `from` on.
void copy_into(const OwnerArena::Mapping& ring, const ByteWindow& window, uint64_t from) {
  const size_t capacity = ring.get_deleter().extent.size;
  uint64_t offset = window.begin;
  for (std::span<const std::byte> part : window.parts) {
    while (!part.empty()) {
      const size_t position = offset % capacity;
      const size_t size =
          std::min(part.size(), offset < from ? from - offset : capacity - position);
      if (offset >= from) {
        std::memcpy(ring.get() + position, part.data(), size);
      }
      part = part.subspan(size);
      offset += size;
    }
  }
}

}  // namespace

// The current version's bytes must stay as they are until the next one has taken its place.
bool CheckpointStore::can_keep_ring(size_t index, const ByteWindow& window) const {
  // The bytes that the peer has yet to read come and go with each message.
  constexpr size_t kLargestIdleRing = 64 << 10;
  if (!rings_[index]) {
    return false;
  }
  if (window.size() == 0) {
    return index == StreamCheckpoint::kKept &&
           (capacity(index) <= kLargestIdleRing || window.end() != kept_end_at_commit_);
  }
  const Range& last = ranges_[index];
  const uint64_t oldest = last.begin < last.end ? last.begin : window.begin;
  return window.begin >= last.begin && window.end() - oldest <= capacity(index);
}

CheckpointStore::Version* CheckpointStore::version_of(const Head& head) const {
  return head.current < Current::kFirst
             ? nullptr
             : &shared_.versions[head.current == Current::kFirst ? 0 : 1];
}

// As it would be if the current version were not withdrawn.
CheckpointStore::Head CheckpointStore::own_head() const {
  Head head = shared_.head;
  head.current = withdrawn_.value_or(head.current);
  return head;
}

// They are to be trusted only if the lease is still held afterwards.
CheckpointStore::Extents CheckpointStore::rings_of(const Head& head) const {
  Extents rings;
  if (const Version* version = version_of(head)) {
    std::ranges::transform(version->windows, rings.begin(), [&](const Window& window) {
      return OwnerArena::Extent{window.ring_offset.read(head.serial),
                                window.ring_size.read(head.serial)};
    });
  }
  return rings;
}

CheckpointStore::Current CheckpointStore::claim() {
  lease_.update(shared_.head, [](Head head) {
    ++head.claims;
    return head;
  });
  return shared_.head.load().current;
}

bool CheckpointStore::publish(const Head& head) {
  return lease_.update(shared_.head, [&](Head /*last*/) { return head; });
}

bool CheckpointStore::write_version(const Head& head, const State& state,
                                    const std::array<ByteWindow, kWindows>& windows,
                                    const Extents& rings) {
  Version& version = *version_of(head);
  bool written = true;
  const auto write = [&](FencedWord& word, uint64_t value) {
    written = written && word.write(lease_, head.serial, value);
  };
  write(version.read, 0);
  for (size_t index = 0; index < kWindows; ++index) {
    write(version.windows[index].ring_offset, rings[index].offset);
    write(version.windows[index].ring_size, rings[index].size);
    write(version.windows[index].begin, windows[index].begin);
    write(version.windows[index].end, windows[index].end());
  }
  const auto words = std::bit_cast<StateWords>(state);
  for (size_t index = 0; index < words.size(); ++index) {
    write(version.state[index], words[index]);
  }
  return written;
}

bool CheckpointStore::commit(const State& state, const std::array<ByteWindow, kWindows>& windows) {
  const Head last = own_head();
  const Extents former = rings_of(last);
  Extents rings;
  std::array<OwnerArena::Mapping, kWindows> new_rings;
  bool has_memory = true;
  for (size_t index = 0; index < kWindows && has_memory; ++index) {
    const ByteWindow& window = windows[index];
    if (can_keep_ring(index, window)) {
      rings[index] = rings_[index].get_deleter().extent;
      copy_into(rings_[index], window, ranges_[index].end);
    } else if (window.size() > 0) {
      // One that has outgrown its ring is likely to grow again.
      new_rings[index] = arena_.allocate(window.size() * (rings_[index] ? 2 : 1));
      has_memory = new_rings[index] != nullptr;
      if (has_memory) {
        rings[index] = new_rings[index].get_deleter().extent;
        copy_into(new_rings[index], window, 0);
      }
    }
  }
  const Head next{++shared_.last_serial, last.claims,
                  last.current == Current::kFirst ? Current::kSecond : Current::kFirst};
  if (!has_memory || !write_version(next, state, windows, rings) || !publish(next)) {
    for (const OwnerArena::Mapping& ring : new_rings) {
      arena_.free(ring.get_deleter().extent);
    }
    return false;
  }
  written_ = version_of(next);
  withdrawn_.reset();
  serial_ = next.serial;
  read_ = 0;
  kept_end_at_commit_ = windows[StreamCheckpoint::kKept].end();
  for (size_t index = 0; index < kWindows; ++index) {
    ranges_[index] = {windows[index].begin, windows[index].end()};
    if (former[index].offset != rings[index].offset) {
      rings_[index] = std::move(new_rings[index]);
      arena_.free(former[index]);
    }
  }
  return true;
}

// The bytes that have left the window are given up first, since the new ones may take their place.
bool CheckpointStore::move_window(size_t index, const ByteWindow& window) {
  Window& saved = written_->windows[index];
  Range& last = ranges_[index];
  if (window.size() > capacity(index) || window.begin < last.begin ||
      (window.begin != last.begin && !saved.begin.advance(serial_, last.begin, window.begin))) {
    return false;
  }
  last.begin = window.begin;
  if (window.end() != last.end) {
    copy_into(rings_[index], window, last.end);
    if (!saved.end.advance(serial_, last.end, window.end())) {
      return false;
    }
    last.end = window.end();
  }
  return true;
}

bool CheckpointStore::move_read(uint64_t offset) {
  const bool moved = written_->read.advance(serial_, read_, offset);
  read_ = moved ? offset : read_;
  return moved;
}

void CheckpointStore::discard(Current instead) {
  const Head last = own_head();
  const Extents former = rings_of(last);
  written_ = nullptr;
  withdrawn_.reset();
  rings_ = {};
  if (publish({last.serial, last.claims, instead})) {
    for (const OwnerArena::Extent& ring : former) {
      arena_.free(ring);
    }
  }
}

bool CheckpointStore::withdraw() {
  const Head head = own_head();
  withdrawn_ = head.current;
  return publish({head.serial, head.claims, Current::kLost});
}

bool CheckpointStore::restore() {
  const Head head = own_head();
  withdrawn_.reset();
  return publish(head);
}

std::optional<CheckpointStore::Saved> CheckpointStore::load() const {
  const Head head = shared_.head;
  Version* const version = version_of(head);
  if (version == nullptr) {
    return std::nullopt;
  }
  StateWords words{};
  std::ranges::transform(version->state, words.begin(),
                         [&](const FencedWord& word) { return word.read(head.serial); });
  Saved saved{std::bit_cast<State>(words), version->read.fence(lease_, head.serial)};
  const Extents rings = rings_of(head);
  for (size_t index = 0; index < kWindows; ++index) {
    const OwnerArena::Extent& ring = rings[index];
    // The writer advances the start first, so in this order the window never outgrows its ring.
    const uint64_t end = version->windows[index].end.fence(lease_, head.serial);
    const uint64_t begin = version->windows[index].begin.fence(lease_, head.serial);
    if (!lease_.held()) {
      return std::nullopt;
    }
    SavedWindow& window = saved.windows[index];
    window.begin = begin;
    if (begin < end) {
      window.bytes.resize(end - begin);
      const std::span bytes(window.bytes);
      const size_t position = begin % ring.size;
      const size_t first = std::min(bytes.size(), ring.size - position);
      if (!arena_.read(ring.offset + position, bytes.first(first)) ||
          !arena_.read(ring.offset, bytes.subspan(first))) {
        return std::nullopt;
      }
    }
  }
  // A later owner may have freed the rings meanwhile.
  return lease_.held() ? std::optional(std::move(saved)) : std::nullopt;
}

}  // namespace ibwsd
