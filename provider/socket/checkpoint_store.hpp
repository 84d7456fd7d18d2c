#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "provider/socket/fenced_word.hpp"
#include "provider/socket/owner_arena.hpp"
#include "provider/stream/stream_checkpoint.hpp"

namespace ibwsd {

// Keeps a socket's checkpoint in an OwnerArena, so that it is whole wherever its writer is killed
// or stopped. A writer that has lost its lease changes nothing that the next one has seen.
//
// Of two versions the spare one is written, and then one store makes it the current one. Each
// window's bytes lie in a ring in the arena, which has one writer for all its life, and to which a
// later version only adds. The current version's offsets may advance until another process loads
// it.
class CheckpointStore {
 public:
  // The stream's windows, and then the held sends.
  static constexpr size_t kWindows = StreamCheckpoint::kWindows + 1;
  // The anchor's options and the held sends' flags take the rest.
  using State = std::array<std::byte, StreamCheckpoint::kLargestState + 56>;
  enum class Current : uint16_t {
    kOnKernel,  // There is no stream.
    kLost,      // There is one, but only its owner has it.
    kFirst,
    kSecond,
  };
  struct alignas(uint64_t) Head {
    uint32_t serial;  // The current version's.
    uint16_t claims;
    Current current;
  };
  struct Window {
    FencedWord ring_offset;
    FencedWord ring_size;
    FencedWord begin;
    FencedWord end;  // The window is empty if this is lower.
  };
  struct Version {
    FencedWord read;  // How far the program has read, if that is further than the state says.
    std::array<Window, kWindows> windows;
    std::array<FencedWord, sizeof(State) / sizeof(uint64_t)> state;
  };
  // The part that lies in the OwnerRecord.
  struct Shared {
    std::atomic<Head> head;
    std::atomic<uint32_t> last_serial;
    std::array<Version, 2> versions;
  };
  struct Saved {
    State state;
    uint64_t consumed;
    std::array<SavedWindow, kWindows> windows;
  };

  CheckpointStore(OwnerArena& arena, Shared& shared, const Lease& lease)
      : arena_(arena), shared_(shared), lease_(lease) {}

  // Comes first under a new lease. From here on, no commit of the last owner's succeeds.
  Current claim();
  // Also stops that owner's offsets. Empty if there is no checkpoint, if it cannot be read, or if
  // the lease is lost.
  std::optional<Saved> load() const;

  // False, with the checkpoint as it was, if there is no memory or the lease is lost.
  bool commit(const State& state, const std::array<ByteWindow, kWindows>& windows);
  // This store has written the current version.
  bool has_written() const { return written_ != nullptr; }
  // These two change only a part of that version. They give false if that takes a commit(), or if
  // the version has been loaded, and have then added nothing to it.
  bool move_window(size_t index, const ByteWindow& window);
  bool move_read(uint64_t offset);
  // `instead` is one of the first two.
  void discard(Current instead);
  // The first makes it kLost for the other processes, but keeps it for the second to make current
  // again. Its offsets may lag meanwhile. They give false if the lease is lost.
  bool withdraw();
  bool restore();
  bool is_withdrawn() const { return has_written() && withdrawn_.has_value(); }

 private:
  using Extents = std::array<OwnerArena::Extent, kWindows>;

  Version* version_of(const Head& head) const;
  Head own_head() const;
  Extents rings_of(const Head& head) const;
  bool write_version(const Head& head, const State& state,
                     const std::array<ByteWindow, kWindows>& windows, const Extents& rings);
  bool publish(const Head& head);
  size_t capacity(size_t index) const {
    return rings_[index] ? rings_[index].get_deleter().extent.size : 0;
  }
  bool can_keep_ring(size_t index, const ByteWindow& window) const;

  OwnerArena& arena_;
  Shared& shared_;
  Lease lease_;
  // What this wrote last. A writer that has lost the socket cannot trust the shared copy.
  struct Range {
    uint64_t begin;
    uint64_t end;
  };
  Version* written_ = nullptr;
  std::optional<Current> withdrawn_;  // Which version that is.
  uint32_t serial_ = 0;
  uint64_t read_ = 0;
  uint64_t kept_end_at_commit_ = 0;
  std::array<Range, kWindows> ranges_{};
  std::array<OwnerArena::Mapping, kWindows> rings_;
};

}  // namespace ibwsd
