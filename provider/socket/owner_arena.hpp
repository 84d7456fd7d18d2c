#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "provider/support/private_fd.hpp"

namespace ibwsd {

// A file in memory for the OwnerRecords of sockets that were first shared together. Only the slots
// are mapped by all. The bytes of checkpoints lie behind them, and only their writer maps them.
class OwnerArena {
 public:
  // A slot has two parts. The first parts lie together, since a program that inherits many sockets
  // and uses none touches only those.
  static constexpr size_t kRecordSize = 192;
  static constexpr size_t kCheckpointSize = 1088;
  static constexpr size_t kSlotSize = kRecordSize + kCheckpointSize;
  struct Extent {
    uint64_t offset = 0;
    uint64_t size = 0;
  };
  struct Unmap {
    void operator()(std::byte* address) const;
    Extent extent;
  };
  // Its end leaves the extent in the file.
  using Mapping = std::unique_ptr<std::byte, Unmap>;

  // These give null if memory or a descriptor is lacking. The second is for an inherited file, and
  // the third gives only its slots.
  static std::shared_ptr<OwnerArena> create(size_t slots);
  static std::shared_ptr<OwnerArena> open(PrivateFd file);
  static std::shared_ptr<OwnerArena> borrow(int fd);
  // The one that another process has open. That must be of the same user and PID namespace.
  static std::shared_ptr<OwnerArena> open_in(pid_t process, int fd);
  // Each takes a descriptor, which may count against the program's limit.
  static bool may_open_another();
  explicit OwnerArena(std::span<std::byte> mapped) : mapped_(mapped) { ++count_; }
  OwnerArena(const OwnerArena&) = delete;
  ~OwnerArena();

  int fd() const { return file_.get(); }
  size_t slots() const { return mapped_.size() / kSlotSize - 1; }
  void* record(size_t slot) const { return &mapped_[kSlotSize + slot * kRecordSize]; }
  void* checkpoint(size_t slot) const {
    return &mapped_[kSlotSize + slots() * kRecordSize + slot * kCheckpointSize];
  }

  // At least that many bytes. Null if the file cannot take them.
  Mapping allocate(size_t size);
  bool read(uint64_t offset, std::span<std::byte> into) const;
  void free(const Extent& extent);

 private:
  struct Header {
    uint64_t mapped_size;
    uint64_t version;
    std::atomic<uint64_t> end;
  };

  static inline constinit std::atomic<int> count_ = 0;

  Header& header() const { return *reinterpret_cast<Header*>(mapped_.data()); }

  PrivateFd file_;
  std::span<std::byte> mapped_;
};

}  // namespace ibwsd
