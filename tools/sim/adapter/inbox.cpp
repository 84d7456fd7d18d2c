#include "tools/sim/adapter/inbox.hpp"

#include <sys/mman.h>

namespace ibwsd::sim {
namespace {

uint64_t first_stamp_of(uint64_t inbox) {
  constexpr uint64_t kGoldenRatio = 0x9e37'79b9'7f4a'7c15;
  const auto now = static_cast<uint64_t>(Clock::now().time_since_epoch().count());
  // The top bits keep the count from ever reaching zero, which is what fresh memory holds.
  return ((now + inbox) * kGoldenRatio >> 2) | uint64_t{1} << 62;
}

}  // namespace

std::vector<std::byte*>& InboxMapping::spares() const {
  return process_.spare_inbox_mappings[size_ == kInboxBytes ? 1 : 0];
}

bool InboxMapping::map(uint64_t inbox) {
  if (base_ != nullptr) return true;
  std::byte* spare = spares().empty() ? nullptr : spares().back();
  base_ = map_unlocked(spare, size_, process_.session().fabric_file(), inbox_offset(inbox));
  if (base_ != nullptr && spare != nullptr) spares().pop_back();
  return base_ != nullptr;
}

InboxMapping::~InboxMapping() {
  if (base_ == nullptr) return;
  constexpr int kBlank = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  if (mmap(base_, size_, PROT_READ, kBlank, -1, 0) == MAP_FAILED) return;
  try {
    spares().push_back(base_);
  } catch (const std::bad_alloc&) {
    // Only address space is lost.
  }
}

InboxWindow::InboxWindow(Process& process, uint64_t inbox)
    : inbox_(inbox),
      first_(process, sizeof(InboxControl) + kFirstChunks * kChunkBytes),
      whole_(process, kInboxBytes) {
  first_.map(inbox);
}

std::byte* InboxWindow::chunk(size_t index) {
  InboxMapping& mapping = index < kFirstChunks ? first_ : whole_;
  return mapping.map(inbox_) ? mapping.base() + sizeof(InboxControl) + index * kChunkBytes
                             : nullptr;
}

void InboxWindow::unload() {
  madvise(whole_.base(), kInboxBytes, MADV_DONTNEED);
}

InboxReader::InboxReader(Process& process) : InboxWindow(process, ++process.fabric().inboxes_made) {
  if (!mapped()) return;
  cursor_ = chunk(0);
  stamp_ = control().first_stamp = first_stamp_of(inbox());
}

bool InboxReader::enter_chunk(size_t index) {
  std::byte* const start = chunk(index % kChunks);
  if (start == nullptr) return false;
  cursor_ = start;
  ++stamp_;
  control().chunks_read.store(++chunks_read_, std::memory_order_release);
  return true;
}

InboxWriter::InboxWriter(Process& process, uint64_t inbox) : InboxWindow(process, inbox) {
  if (!mapped()) return;
  cursor_ = chunk(0);
  chunk_end_ = cursor_ + kChunkBytes;
  stamp_ = control().first_stamp;
}

bool InboxWriter::start_chunk() {
  // An inbox that its reader has freed reads as zeroes.
  const uint64_t read =
      std::max(control().chunks_read.load(std::memory_order_acquire), chunks_reclaimed_);
  const auto still_in_use = chunks_in_use_.begin() + static_cast<long>(read - chunks_reclaimed_);
  free_chunks_.insert(free_chunks_.end(), chunks_in_use_.begin(), still_in_use);
  chunks_in_use_.erase(chunks_in_use_.begin(), still_in_use);
  chunks_reclaimed_ = read;

  if (chunks_in_use_.size() == kChunks) return false;
  if (free_chunks_.empty()) free_chunks_.push_back(static_cast<uint16_t>(chunks_in_use_.size()));
  const uint16_t index = free_chunks_.back();
  if (chunk(index) == nullptr) return false;
  if (index >= kFirstChunks) {
    ran_deep_ = true;
    deep_at_ = std::chrono::steady_clock::now();
  }
  chunks_in_use_.push_back(index);
  free_chunks_.pop_back();

  publish({.key = index, .kind = PacketKind::kNextChunk});
  cursor_ = chunk(index);
  chunk_end_ = cursor_ + kChunkBytes;
  return true;
}

void InboxWriter::unload_if_quiet() {
  if (std::chrono::steady_clock::now() - deep_at_ > std::chrono::milliseconds(500)) {
    ran_deep_ = false;
    unload();
  }
}

}  // namespace ibwsd::sim
