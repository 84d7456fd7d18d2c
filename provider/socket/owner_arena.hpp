#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "provider/support/private_fd.hpp"

namespace ibwsd {

// A file in memory for the OwnerRecords of sockets that were first shared together. Only the slots
// are mapped. Bytes that pass between holders lie behind them, and take no address space.
class OwnerArena {
 public:
  static constexpr size_t kSlotSize = 640;
  struct Extent {
    uint64_t offset = 0;
    uint64_t size = 0;
  };

  // These give null if memory or a descriptor is lacking. The second is for an inherited file, and
  // the third gives only its slots.
  static std::shared_ptr<OwnerArena> create(size_t slots);
  static std::shared_ptr<OwnerArena> open(PrivateFd file);
  static std::shared_ptr<OwnerArena> borrow(int fd);
  explicit OwnerArena(std::span<std::byte> mapped) : mapped_(mapped) {}
  OwnerArena(const OwnerArena&) = delete;
  ~OwnerArena();

  int fd() const { return file_.get(); }
  size_t slots() const { return mapped_.size() / kSlotSize - 1; }
  void* slot(size_t index) const { return &mapped_[(index + 1) * kSlotSize]; }

  // Empty if the file cannot take them.
  std::optional<Extent> store(std::span<const std::byte> bytes);
  // Empty if they cannot be read.
  std::vector<std::byte> load(const Extent& extent) const;
  void free(const Extent& extent);

 private:
  struct Header {
    uint64_t mapped_size;
    std::atomic<uint64_t> end;
  };

  Header& header() const { return *reinterpret_cast<Header*>(mapped_.data()); }

  PrivateFd file_;
  std::span<std::byte> mapped_;
};

}  // namespace ibwsd
